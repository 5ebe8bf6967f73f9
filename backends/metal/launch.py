"""Runs the kernels in `kernels/`. A file is a kernel's body; MLX writes its signature."""

import functools
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import mlx.core as mx

from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.layout import Shape

SOURCES = Path(__file__).with_name("kernels")
# The threads of a SIMD group on every Apple GPU. One group works on a row, so that it can sum
# across its lanes with no barrier and no threadgroup memory.
LANES = 32
GROUPS_PER_THREADGROUP = 4


@functools.cache
def _kernel(name: str) -> Any:
    source = (SOURCES / f"{name}.metal").read_text()
    listed = dict(re.findall(r"^// (Inputs|Outputs): (.*)$", source, re.MULTILINE))
    inputs, outputs = (listed[kind].split(", ") for kind in ("Inputs", "Outputs"))
    header = f"constant constexpr int LANES = {LANES};\n"
    return mx.fast.metal_kernel(name, inputs, outputs, source, header)


def launch(
    name: str, inputs: Sequence[Array], outputs: Sequence[tuple[Shape, Any]], groups: int
) -> list[Array]:
    """Run `groups` SIMD groups. `T` in the kernel is the dtype of its first input."""
    results: list[Array] = _kernel(name)(
        inputs=inputs,
        template=[("T", inputs[0].dtype)],
        grid=(LANES, groups, 1),
        threadgroup=(LANES, min(groups, GROUPS_PER_THREADGROUP), 1),
        output_shapes=[shape for shape, _ in outputs],
        output_dtypes=[dtype for _, dtype in outputs],
        stream=mx.gpu,
    )
    return results
