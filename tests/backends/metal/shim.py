"""Runs a Metal kernel on Linux: the whole source that MLX generates for it, compiled as C++."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np

from minitorch_ut.backends.metal.launch import LANES, launch
from minitorch_ut.backends.metal.primitives import DTYPES, mx

ENTRY = """
extern "C" bool run(void** buffers, uint groups) {{
  [[maybe_unused]] const uint3 threads_per_grid{{{lanes}, groups, 1}};
  for (uint group = 0; group < groups; ++group) {{
    const auto thread = [&](uint lane) {{
      const uint3 thread_position_in_grid{{lane, group, 0}};
      {kernel}({arguments});
    }};
    if (!shim::run_group(thread)) return false;
  }}
  return true;
}}
"""


def primitives_of(function, *inputs):
    """What MLX would run for `function`, without running it."""
    found = []
    # The one primitive that MLX cannot export. It only ever copies.
    with mock.patch.object(mx, "contiguous", lambda x: x):
        mx.export_function(found.append, function, *inputs)
    return [item for item in found if item["type"] == "primitive"]


@functools.cache
def _compile(source):
    """The entry point, and the names of its buffers."""
    source, _, instance = source.partition("template [[host_name")
    signature = source[source.index("[[kernel]]") :].partition("{")[0]
    buffers, arguments = [], []
    for kind, name, role in re.findall(r"^  (.+) (\w+) \[\[(\w+)", signature, re.MULTILINE):
        arguments.append(f"({kind})buffers[{len(buffers)}]" if role == "buffer" else name)
        buffers += [name] * (role == "buffer")
    kernel = re.search(r"decltype\((.*?)\)", instance)[1]
    entry = ENTRY.format(lanes=LANES, kernel=kernel, arguments=", ".join(arguments))
    with tempfile.TemporaryDirectory() as folder:
        library, header = Path(folder, "kernel.so"), Path(__file__).with_name("shim.h")
        flags = "-std=c++17 -O1 -shared -fPIC -Wall -Wdouble-promotion -Werror -Wno-attributes"
        command = ["g++", *flags.split(), "-include", header, "-o", library, "-x", "c++", "-"]
        result = subprocess.run(command, input=source + entry, text=True, capture_output=True)
        if result.returncode:
            raise RuntimeError(result.stderr)
        return ctypes.CDLL(library).run, buffers


def launch_as_cpp(name, inputs, outputs, groups, edit=str):
    """`launch`, with `edit` applied to the source."""
    traced = primitives_of(lambda *arrays: launch(name, arrays, outputs, groups), *inputs)
    (kernel,) = (item for item in traced if item["name"] == "CustomKernel")
    run, names = _compile(edit(kernel["arguments"][1]))
    # NaN shows an element that is never written, or one read before it is.
    results = [np.full(shape, np.nan, DTYPES[dtype]) for shape, dtype in outputs]
    arrays, buffers = iter([*map(_to_numpy, inputs), *results]), []
    for each in names:
        is_shape = each.endswith("_shape")
        buffers.append(np.array(buffers[-1].shape, np.int32) if is_shape else next(arrays))
    addresses = (ctypes.c_void_p * len(buffers))(*(x.ctypes.data for x in buffers))
    run.restype = ctypes.c_bool
    assert run(addresses, groups), "the lanes of a SIMD group parted ways"
    return [mx.array(x) for x in results]


def _to_numpy(x):
    wide = x.astype(mx.float32) if x.dtype == mx.bfloat16 else x
    return np.array(wide).astype(DTYPES[x.dtype], order="C")
