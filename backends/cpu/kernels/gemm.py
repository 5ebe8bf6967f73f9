"""One thread's matrix product: by our own register tiles with AVX-512, and otherwise by BLAS.

BLAS copies both operands into a layout of its own, which is a large share of a small product. The
tiles mostly read `a` where it lies, and add the bias and the residual on the way out.
"""

import numpy as np
from numba.core.registry import cpu_target

from minitorch_ut.backends.cpu.kernels import blas, gemv, simd
from minitorch_ut.backends.cpu.kernels.jit import Floats, called_by_name, inline, strided
from minitorch_ut.backends.cpu.kernels.scalar import ZERO, floats_at
from minitorch_ut.backends.cpu.kernels.simd import LANES, PANEL_DEPTH, VECTOR_BYTES

HAS_AVX512 = "+avx512f" in cpu_target.target_context.codegen().magic_tuple()[2]
# Of `a`, which must stay in the second-level cache while every panel of `b` passes by.
BLOCK_ELEMENTS = 128 * 1024
# With fewer rows or columns than this, copying `b` into panels does not pay.
SMALLEST_SIDE = 8
# Columns this far apart fall on so few cache sets that `a` is better copied, as in a weight's
# gradient. A strip of the copy holds whole tiles of either height.
FAR_APART_BYTES, STRIP = 512, 24

on_matrices = strided(f"void({', '.join(['f4[:, :]'] * 5)})")
WIDE_ROWS, NARROW_ROWS = 6, 8
_wide_tile, _narrow_tile = simd.tile_product(WIDE_ROWS, 4), simd.tile_product(NARROW_ROWS, 2)


@inline
def _address(x: Floats, row: int, column: int) -> np.int64 | int:
    """0 if `x` is empty, which stands for absent."""
    return np.int64(x.ctypes.data) + row * x.strides[0] + column * x.strides[1] if x.size else 0


@inline
def pack_panel(panel: int, vectors: int, b: Floats) -> None:
    """Copy `b` to rows of `vectors` x 16 floats, padded with zeros."""
    depth, columns = b.shape
    pitch = vectors * VECTOR_BYTES
    if b.strides[1] == 4:
        for row in range(depth):
            for vector in range(vectors):
                target, first = panel + row * pitch + vector * VECTOR_BYTES, vector * LANES
                simd.copy_vector(target, _address(b, row, first), columns - first)
        return
    for vector in range(vectors):
        for row in range(0, depth, LANES):
            target, first = panel + row * pitch + vector * VECTOR_BYTES, vector * LANES
            source = _address(b, row, first)
            simd.transpose_square(target, pitch, source, b.strides[1], columns - first, depth - row)


@inline
def _gather_strips(strips: Floats, a: Floats) -> None:
    """Copy a column-major `a` to [strip, depth, STRIP], from where tiles read it in order."""
    rows, depth = a.shape
    for column in range(depth):
        for top in range(0, rows, STRIP):
            target = _address(strips[top // STRIP], column, 0)
            # The second vector ends in the next column's place, which is written afterwards.
            for first in (0, LANES):
                source, count = _address(a, top + first, column), rows - top - first
                simd.copy_vector(target + 4 * first, source, count)


@on_matrices
def by_tiles(out: Floats, a: Floats, b: Floats, addend: Floats, bias: Floats) -> None:
    (rows, columns), depth = out.shape, len(b)
    panel, panel_depth = simd.stack_panel(), -(-depth // -(-depth // PANEL_DEPTH))
    block_rows = BLOCK_ELEMENTS // panel_depth // STRIP * STRIP
    block_rows = -(-rows // (-(-rows // block_rows) * STRIP)) * STRIP
    gathers = a.strides[1] >= FAR_APART_BYTES
    strips = np.empty((block_rows // STRIP * gathers, panel_depth + 1, STRIP), np.float32)
    for start in range(0, depth, panel_depth):
        stop = min(start + panel_depth, depth)
        term = out if start else addend
        for top in range(0, rows, block_rows):
            bottom = min(top + block_rows, rows)
            if gathers:
                _gather_strips(strips, a[top:bottom, start:stop])
            for left in range(0, columns, 4 * LANES):
                width = min(columns - left, 4 * LANES)
                is_wide = width > 2 * LANES
                pack_panel(panel, 4 if is_wide else 2, b[start:stop, left : left + width])
                for row in range(top, bottom, WIDE_ROWS if is_wide else NARROW_ROWS):
                    source = _address(a, row, start), a.strides[0], a.strides[1]
                    if gathers:
                        strip, lane = divmod(row - top, STRIP)
                        source = _address(strips[strip], 0, lane), 4, 4 * STRIP
                    arguments = (
                        _address(out, row, left), out.strides[0],
                        _address(term, row, left), term.strides[0],
                        0 if start else _address(bias, 0, left), bottom - row, width,
                        *source, panel, stop - start,
                    )  # fmt: skip
                    if is_wide:
                        _wide_tile(*arguments)
                    else:
                        _narrow_tile(*arguments)


@on_matrices
def by_blas(out: Floats, a: Floats, b: Floats, addend: Floats, bias: Floats) -> None:
    if addend.size and addend.ctypes.data != out.ctypes.data:
        for row in range(len(out)):
            for column in range(out.shape[1]):
                out[row, column] = addend[row, column]
    blas.gemm(out, a, b, np.float32(addend.size > 0))
    if bias.size:
        for row in range(len(out)):
            for column in range(out.shape[1]):
                out[row, column] += bias[0, column]


@on_matrices
def by_streams(out: Floats, a: Floats, b: Floats, addend: Floats, bias: Floats) -> None:
    """For one row, where copying `b` would take longer than the product."""
    row, x = floats_at(np.int64(out.ctypes.data), out.shape[1]), np.ascontiguousarray(a[0])
    for i in range(len(row)):
        row[i] = (addend[0, i] if addend.size else ZERO) + (bias[0, i] if bias.size else ZERO)
    if b.strides[1] == 4:
        gemv.add_weighted_rows(row, x, b)
    else:
        gemv.add_dot_products(row, x, b.T)


@called_by_name
@on_matrices
def gemm(out: Floats, a: Floats, b: Floats, addend: Floats, bias: Floats) -> None:
    """`out = a @ b + addend + bias`. `addend` may be `out`, and `bias` has one row.

    `a` and `b` are row-major or column-major, and the others row-major.
    """
    if HAS_AVX512 and min(out.shape) >= SMALLEST_SIDE:
        by_tiles(out, a, b, addend, bias)
    elif len(out) == 1 and out.shape[1] >= SMALLEST_SIDE:
        by_streams(out, a, b, addend, bias)
    elif out.size:
        by_blas(out, a, b, addend, bias)


@inline
def multiply(out: Floats, a: Floats, b: Floats, accumulate: bool) -> None:
    """`out = a @ b`, or `out += a @ b`."""
    gemm(out, a, b, out[: len(out) if accumulate else 0], out[:0])


@strided("void(f4[:, :])")
def rectify(out: Floats) -> None:
    """ReLU in place, while a product is still in its thread's cache."""
    for index in range(len(out)):
        row = floats_at(_address(out, index, 0), out.shape[1])
        for i in range(len(row)):
            row[i] = ZERO if row[i] < ZERO else row[i]
