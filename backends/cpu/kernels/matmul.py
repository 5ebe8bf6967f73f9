"""Matrix products, cut into one piece for each thread."""

import functools

from numba import int64, prange

from minitorch_ut.backends.cpu.kernels.gemm import gemm, multiply, rectify
from minitorch_ut.backends.cpu.kernels.jit import Floats, share, strided, workers_for

# Multiply-adds that take as long as an element-wise op takes over one element.
PRODUCTS_PER_ELEMENT = 32


def piece_grid(rows: int, columns: int, depth: int) -> tuple[int, int]:
    return _best_grid(rows, columns, workers_for(rows * columns * depth // PRODUCTS_PER_ELEMENT))


@functools.lru_cache(maxsize=1024)
def _best_grid(rows: int, columns: int, workers: int) -> tuple[int, int]:
    """How to cut the result so that threads read the least, preferring whole rows."""
    grids = [(down, workers // down) for down in range(workers, 0, -1) if workers % down == 0]
    return min(grids, key=lambda grid: rows / grid[0] + columns / grid[1])


@strided("void(f4[:, :], f4[:, :], f4[:, :], f4[:, :], f4[:, :], b1, i8, i8)", parallel=True)
def shared(
    out: Floats,
    a: Floats,
    b: Floats,
    addend: Floats,
    bias: Floats,
    relu: bool,
    down: int,
    across: int,
) -> None:
    """`gemm`, with `out` cut into `down` x `across` pieces."""
    for piece in prange(down * across):
        top, bottom = share(out.shape[0], piece // across, down)
        left, right = share(out.shape[1], piece % across, across)
        rows, columns = slice(top, bottom), slice(left, right)
        gemm(out[rows, columns], a[rows], b[:, columns], addend[rows, columns], bias[:, columns])
        if relu:
            rectify(out[rows, columns])


@strided("void(f4[:, :, :, :], f4[:, :, :, :], f4[:, :, :, :])", parallel=True)
def batched(out: Floats, a: Floats, b: Floats) -> None:
    inner = out.shape[1]
    for index in prange(out.shape[0] * inner):
        i, j = divmod(int64(index), inner)
        multiply(out[i, j], a[i, j], b[i, j], False)
