"""Matrix products, cut into one piece for each thread."""

import functools

from numba import int64, prange
from numpy import float32 as f32

from minitorch_ut.backends.cpu.kernels.blas import gemm
from minitorch_ut.backends.cpu.kernels.jit import Floats, share, strided_parallel, workers_for

# Multiply-adds that take as long as an element-wise op takes over one element.
PRODUCTS_PER_ELEMENT = 32


@functools.lru_cache(maxsize=1024)
def tile_grid(rows: int, columns: int, depth: int) -> tuple[int, int]:
    """How to cut the result so that threads read the least, preferring whole rows."""
    workers = workers_for(rows * columns * depth // PRODUCTS_PER_ELEMENT)
    grids = [(down, workers // down) for down in range(workers, 0, -1) if workers % down == 0]
    return min(grids, key=lambda grid: rows / grid[0] + columns / grid[1])


@strided_parallel("void(f4[:, :], f4[:, :], f4[:, :], f4, i8, i8)")
def tiled(out: Floats, a: Floats, b: Floats, keep: f32, down: int, across: int) -> None:
    """`out = a @ b + keep * out`."""
    for tile in prange(down * across):
        top, bottom = share(out.shape[0], tile // across, down)
        left, right = share(out.shape[1], tile % across, across)
        if top < bottom and left < right:
            gemm(out[top:bottom, left:right], a[top:bottom], b[:, left:right], keep)


@strided_parallel("void(f4[:, ::1], f4[:, :], f4[:, :], f4[::1], f4[:, ::1], i8, i8)")
def tiled_linear(
    out: Floats, a: Floats, b: Floats, bias: Floats, residual: Floats, down: int, across: int
) -> None:
    """`out = a @ b + bias + residual`: the sum starts from the last two."""
    for tile in prange(down * across):
        top, bottom = share(out.shape[0], tile // across, down)
        left, right = share(out.shape[1], tile % across, across)
        bias_part = bias[left:right]
        for row in range(top, bottom):
            seed = out[row][left:right]
            if len(residual):
                skip = residual[row][left:right]
                for i in range(len(seed)):
                    seed[i] = bias_part[i] + skip[i]
            else:
                for i in range(len(seed)):
                    seed[i] = bias_part[i]
        if top < bottom and left < right:
            gemm(out[top:bottom, left:right], a[top:bottom], b[:, left:right], f32(1))


@strided_parallel("void(f4[:, :, :, :], f4[:, :, :, :], f4[:, :, :, :])")
def batched(out: Floats, a: Floats, b: Floats) -> None:
    inner = out.shape[1]
    for index in prange(out.shape[0] * inner):
        i, j = divmod(int64(index), inner)
        gemm(out[i, j], a[i, j], b[i, j], f32(0))
