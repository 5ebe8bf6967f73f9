"""Which products kernels/small_matmul.cu takes from cuBLASLt, and how it is launched for them."""

import functools
import struct
from typing import Any, NamedTuple

from minitorch_ut.backends.dtypes import HALF_FLOATS, DType
from minitorch_ut.backends.layout import Shape

# These must match the kernel. It moves 8 elements at a time.
TILE, PACK, SIZES = 32, 8, struct.Struct("=6i")
# The kernel reuses little of what it loads, so on an H100 it loses its lead over cuBLASLt at these
# limits: the inner length, and the steps along it of all of one multiprocessor's tiles together.
MAX_INNER, MAX_STEPS = 512, 16
MAX_PITCH = 2**31 - 1


class SmallMatmul(NamedTuple):
    """A launch: its template arguments, its grid, its warps in a block, and its `Sizes`."""

    template: tuple[Any, ...]
    grid: tuple[int, int]
    warps: int
    sizes: bytes


def _pitch(strides: Shape) -> int | None:
    """The pitch of a row-major 16-bit matrix with these strides in bytes, if it keeps alignment."""
    pitch = strides[0] // 2
    return pitch if strides[1] == 2 and pitch % PACK == 0 and 0 <= pitch <= MAX_PITCH else None


@functools.lru_cache(maxsize=1024)
def small_matmul_of(
    dtype: DType, shape: Shape, inner: int, strides: tuple[Shape, Shape, Shape], processors: int
) -> SmallMatmul | None:
    """The launch for a product of `shape`, or `None` if the kernel does not suit it.

    `strides` are those of the result and of the two factors, in bytes.
    """
    if dtype not in HALF_FLOATS or len(shape) != 2 or shape[1] % PACK or inner % PACK:
        return None
    down, across, steps = (-(-length // TILE) for length in (*shape, inner))
    if inner > MAX_INNER or not 0 < down * across * steps <= MAX_STEPS * processors:
        return None
    is_column_major = strides[2][1] != 2
    pitches = [_pitch(x) for x in (*strides[:2], strides[2][:: -1 if is_column_major else 1])]
    if None in pitches:
        return None
    warps = 2 if steps <= 2 else 4 if steps <= 8 else 8
    sizes = SIZES.pack(shape[0], inner, shape[1], *pitches)
    return SmallMatmul((dtype, int(is_column_major), warps), (down, across), warps, sizes)
