"""Launches kernels by name or from generated source, compiling each when it is first used."""

import ctypes
import functools
import os
import struct
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import cupy
from cupy.cuda import driver

from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.cards import Card
from minitorch_ut.backends.cuda.compiler import (
    GENERATED,
    Compiled,
    cached_kernel,
    instance_of,
    with_generated,
)
from minitorch_ut.backends.cuda.machine import driver_library
from minitorch_ut.errors import DeviceError

WARP, BLOCK, WIDE_BLOCK = 32, 256, 1024
WIDEST_ACCESS_BYTES = 16
# The driver's codes for these attributes of a function (CUfunction_attribute).
STATIC_SHARED_SIZE, MAX_DYNAMIC_SHARED_SIZE = 1, 8
WORD = struct.Struct("=q")
# The driver's CUlaunchConfig: grid, block, shared bytes, stream, and a counted list of attributes.
LAUNCH_CONFIG = struct.Struct("=7I4x2QI4x")
# The CUlaunchAttribute for programmatic dependent launch. See `wait_for_prior_grids` in common.cuh.
DEPENDENT_LAUNCH = (ctypes.c_uint64 * 9)(6, 1)


def address(x: Array | None) -> int:
    return 0 if x is None else x.data.ptr


def blocks_for(items: int, per_block: int = BLOCK) -> int:
    return -(-items // per_block)


def pack_size(length: int, *arrays: Array | None) -> int:
    """The most elements that one vectorised access can move, in these arrays' rows of `length`."""
    present = [x for x in arrays if x is not None]
    itemsize: int = present[0].itemsize
    offsets = WIDEST_ACCESS_BYTES | length * itemsize
    for x in present:
        offsets |= address(x)
    return (offsets & -offsets) // itemsize


def _argument(value: Any) -> bytes:
    """A kernel argument's bytes.

    Bytes are a struct, passed by value. An int has 64 bits and a float 32. An array is passed as
    its address, and `None` as a null pointer.
    """
    if (kind := type(value)) is bytes:
        return value  # type: ignore[no-any-return]
    if kind is float:
        return bytes(ctypes.c_float(value))
    return WORD.pack(value if kind is int else 0 if value is None else value.data.ptr)


@functools.cache
def _pointer_array(length: int) -> Any:
    """This is cached, since ctypes would make the type anew after each garbage collection."""
    return ctypes.c_char_p * length


def _loaded(compiled: Compiled) -> Any:
    module = cupy.cuda.Module()
    module.load(compiled.cubin)
    return module.get_function(compiled.symbol)


class Launcher:
    """Compiles, loads and launches kernels for one card, on CuPy's current stream."""

    def __init__(self, card: Card) -> None:
        self.capability, self.shared_limit = card.capability, card.shared_bytes
        self.arch = f"sm_{card.capability}"
        # To emulate an older card, we compile to its PTX, which the driver compiles for this one.
        self._target = f"compute_{card.capability}" if card.is_emulated else self.arch
        # A graph can capture a dependent launch from CUDA 12.3 on.
        starts_early = card.capability >= 90 and cupy.cuda.runtime.driverGetVersion() >= 12030
        self._attributes = ctypes.addressof(DEPENDENT_LAUNCH), int(starts_early)
        self._launch = driver_library().cuLaunchKernelEx
        self._functions: dict[tuple[Any, ...], Any] = {}
        self._generated: dict[tuple[str, str], Any] = {}

    def __call__(
        self,
        kernel: str,
        template: tuple[Any, ...],
        grid: int | tuple[int, int],
        args: Sequence[Any],
        block: int = BLOCK,
        shared_bytes: int = 0,
    ) -> None:
        """Launches "family.name", from `kernels/family.cu`. `template` may hold dtypes."""
        if grid != 0:
            function = self._function(kernel, template, shared_bytes)
            self.run(function, grid, args, block, shared_bytes)

    def prepare(self, kernels: Iterable[tuple[str, str]]) -> None:
        """Compiles generated kernels in parallel. Each is given as its source and its name."""

        def compiled(kernel: tuple[str, str]) -> Compiled:
            return cached_kernel(GENERATED, kernel[1], self._target, with_generated(kernel[0]))

        if missing := [x for x in dict.fromkeys(kernels) if x not in self._generated]:
            with ThreadPoolExecutor(os.cpu_count()) as threads:
                results = list(threads.map(compiled, missing))
            self._generated.update(zip(missing, map(_loaded, results), strict=True))

    def generated(self, source: str, name: str, shared_bytes: int = 0) -> Any:
        """The kernel `name` of `source`, which may include any file of `kernels/`.

        `shared_bytes` is the most dynamic shared memory that it will be launched with.
        """
        if (function := self._functions.get((source, name))) is None:
            self.prepare([(source, name)])
            function = self._functions[source, name] = self._generated[source, name]
            self._allow_shared_memory(function, shared_bytes)
        return function

    def run(
        self,
        function: Any,
        grid: int | tuple[int, int],
        args: Sequence[Any],
        block: int = BLOCK,
        shared_bytes: int = 0,
    ) -> None:
        """Launches a loaded kernel through the driver. CuPy's own call takes twice as long."""
        columns, rows = grid if isinstance(grid, tuple) else (grid, 1)
        pointers = _pointer_array(len(args))(*map(_argument, args))
        config = LAUNCH_CONFIG.pack(
            columns or 1, rows or 1, 1, block, 1, 1, shared_bytes,
            cupy.cuda.get_current_stream().ptr, *self._attributes,
        )  # fmt: skip
        if status := self._launch(config, ctypes.c_void_p(function.ptr), pointers, None):
            raise driver.CUDADriverError(status)

    def blocks_at_once(
        self, kernel: str, template: tuple[Any, ...], block: int, shared_bytes: int
    ) -> int:
        """The kernel's occupancy: how many of its blocks one multiprocessor holds."""
        address = self._function(kernel, template, shared_bytes).ptr
        count: int = driver.occupancyMaxActiveBlocksPerMultiprocessor(address, block, shared_bytes)
        return count

    def _function(self, kernel: str, template: tuple[Any, ...], shared_bytes: int) -> Any:
        if (function := self._functions.get((kernel, template))) is None:
            compiled = cached_kernel(*instance_of(kernel, template), self._target)
            function = self._functions[kernel, template] = _loaded(compiled)
            self._allow_shared_memory(function, shared_bytes)
        return function

    def _allow_shared_memory(self, function: Any, size: int) -> None:
        """A kernel must opt in to more than 48 KiB of dynamic shared memory."""
        if size + driver.funcGetAttribute(STATIC_SHARED_SIZE, function.ptr) > self.shared_limit:
            raise DeviceError(
                f"a kernel needs more than the {self.shared_limit} bytes of shared memory that an "
                f"{self.arch} gives a block"
            )
        if size:
            driver.funcSetAttribute(function.ptr, MAX_DYNAMIC_SHARED_SIZE, size)
