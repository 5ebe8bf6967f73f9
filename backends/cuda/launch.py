"""Launches kernels by name, compiling each instance when it is first used."""

from collections.abc import Sequence
from typing import Any

import cupy
import numpy as np
from cupy.cuda import driver

from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.compiler import cached_kernel, instance_of

WARP, BLOCK, WIDE_BLOCK = 32, 256, 1024
WIDEST_ACCESS_BYTES = 16
# The driver's code for that attribute of a function.
MAX_DYNAMIC_SHARED_SIZE = 8


def address(x: Array | None) -> int:
    return 0 if x is None else int(x.data.ptr)


def blocks_for(items: int, per_block: int = BLOCK) -> int:
    return -(-items // per_block)


def pack_size(length: int, *arrays: Array | None) -> int:
    """The most neighbours that one access can move, given the arrays' alignment and `length`."""
    present = [x for x in arrays if x is not None]
    itemsize: int = present[0].itemsize
    offsets = WIDEST_ACCESS_BYTES | length * itemsize
    for x in present:
        offsets |= address(x)
    return (offsets & -offsets) // itemsize


def _argument(value: Any) -> Any:
    if type(value) is int:
        return np.int64(value)
    if type(value) is float:
        return np.float32(value)
    # A NumPy array of one element is a struct, passed by value.
    return value if isinstance(value, np.ndarray) else np.uint64(address(value))


class Launcher:
    def __init__(self, arch: str) -> None:
        self.arch = arch
        self._functions: dict[tuple[Any, ...], Any] = {}

    def __call__(
        self,
        kernel: str,
        template: tuple[Any, ...],
        grid: int | tuple[int, int],
        args: Sequence[Any],
        block: int = BLOCK,
        shared_bytes: int = 0,
    ) -> None:
        """`kernel` is "family.name", from `kernels/family.cu`. `template` may hold dtypes."""
        if grid == 0:
            return
        function = self._function(kernel, template, shared_bytes)
        grid_shape = grid if isinstance(grid, tuple) else (grid,)
        function(grid_shape, (block,), tuple([_argument(arg) for arg in args]), shared_bytes)

    def blocks_at_once(
        self, kernel: str, template: tuple[Any, ...], block: int, shared_bytes: int
    ) -> int:
        """How many of its blocks one multiprocessor holds."""
        address = self._function(kernel, template, shared_bytes).ptr
        count: int = driver.occupancyMaxActiveBlocksPerMultiprocessor(address, block, shared_bytes)
        return count

    def _function(self, kernel: str, template: tuple[Any, ...], shared_bytes: int) -> Any:
        if (function := self._functions.get((kernel, template))) is None:
            compiled = cached_kernel(*instance_of(kernel, template), self.arch)
            module = cupy.cuda.Module()
            module.load(compiled.cubin)
            function = self._functions[kernel, template] = module.get_function(compiled.symbol)
            if shared_bytes:
                driver.funcSetAttribute(function.ptr, MAX_DYNAMIC_SHARED_SIZE, shared_bytes)
        return function
