"""A matrix product whose first factor is never built: its element (i, k) lies at the address
`starts[i] + offsets[k]`.

A convolution's patches have that form, and so has their transpose. Otherwise this is `gemm.py`'s
method: `b` is copied into panels, and a tile of the result stays in registers.
"""

from typing import Any

import numpy as np

from minitorch_ut.backends.cpu.kernels import simd
from minitorch_ut.backends.cpu.kernels.gemm import HAS_AVX512, pack_panel
from minitorch_ut.backends.cpu.kernels.jit import Floats, Integers, called_by_name, strided
from minitorch_ut.backends.cpu.kernels.simd import I64, LANES, VECTOR_BYTES

# A tile's rows, by its width in vectors: as many as there are registers for.
HEIGHTS = (8, 8, 8, 6) if HAS_AVX512 else (6,)
# A panel of so many vectors stays in the first-level cache.
PANEL_VECTORS = 512


def _tile(vectors: int) -> Any:
    """Emits up to a tile's `rows` and `columns`. `targets`, `starts` and `offsets` are tables."""

    def emit(code: simd.Emitter, *arguments: Any) -> None:
        targets, left, rows, columns, starts, offsets, depth, panel, bias, adds, relu = arguments
        builder, tile = code.builder, simd.Tile(code, HEIGHTS[vectors - 1], vectors, rows, columns)

        def entry(table: Any, index: Any) -> Any:
            return builder.load(code.pointer(code.step(table, index, 8), I64))

        def cell(row: int, vector: int) -> Any:
            start = builder.add(entry(targets, tile.numbers[row]), left)
            return code.step(start, vector, VECTOR_BYTES)

        tile.prefetch(cell)
        a_rows = [entry(starts, number) for number in tile.numbers]
        tile.multiply(a_rows, lambda k: entry(offsets, k), panel, depth)
        with code.when(adds):
            tile.add(cell)
        with code.when(bias):
            tile.add(lambda _, vector: code.step(bias, vector, VECTOR_BYTES))
        with code.when(relu):
            tile.rectify()
        tile.store(cell)

    return simd.emitted(emit)


_tile1, _tile2, _tile3, _tile4 = (_tile(min(i, len(HEIGHTS))) for i in (1, 2, 3, 4))


@called_by_name
@strided("void(i8[::1], i8[::1], i8[::1], f4[:, :], f4[:, :], b1, b1, f4[:, :])")
def product(
    targets: Integers,
    starts: Integers,
    offsets: Integers,
    b: Floats,
    bias: Floats,
    adds: bool,
    relu: bool,
    _memory: Floats,
) -> None:
    """Row i of `a @ b + bias` is written at the address `targets[i]`, or added to what is there.

    `b` is row-major or column-major, and `bias` has one row. `_memory` is the array that `a` lies
    in, which Numba would otherwise free after the caller's last mention of it.
    """
    (depth, columns), panel = b.shape, simd.stack_panel()
    tables = np.int64(targets.ctypes.data), np.int64(starts.ctypes.data)
    left = 0
    while left < columns:
        # Five vectors are better cut into three and two than into four and one.
        remaining = -(-(columns - left) // LANES)
        vectors = -(-remaining // -(-remaining // len(HEIGHTS)))
        width, height = min(columns - left, vectors * LANES), HEIGHTS[vectors - 1]
        panel_depth = -(-depth // -(-depth // (PANEL_VECTORS // vectors)))
        for start in range(0, depth, panel_depth):
            stop = min(start + panel_depth, depth)
            pack_panel(panel, vectors, b[start:stop, left : left + width])
            own_bias = np.int64(bias.ctypes.data) + 4 * left if bias.size and not start else 0
            for row in range(0, len(starts), height):
                arguments = (
                    tables[0] + 8 * row, 4 * left, len(starts) - row, width,
                    tables[1] + 8 * row, np.int64(offsets.ctypes.data) + 8 * start, stop - start,
                    panel, own_bias, np.int64(adds or start > 0), np.int64(relu and stop == depth),
                )  # fmt: skip
                if vectors == 1:
                    _tile1(*arguments)
                elif vectors == 2:
                    _tile2(*arguments)
                elif vectors == 3:
                    _tile3(*arguments)
                else:
                    _tile4(*arguments)
        left += width
