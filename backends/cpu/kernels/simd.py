"""The inner loops of matrix products, as LLVM vector code so that their values stay in registers.

Each function here runs at compile time, and emits the instructions that its docstring describes.
Addresses and pitches count bytes.
"""

from collections.abc import Callable
from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic

LANES, VECTOR_BYTES = 16, 64
# The most rows of `b` in a packed panel.
PANEL_DEPTH = 512

I32, I64, FLOAT = ir.IntType(32), ir.IntType(64), ir.FloatType()
VECTOR, LANE_NUMBERS = ir.VectorType(FLOAT, LANES), ir.VectorType(I32, LANES)
ZEROS = VECTOR(None)


class Emitter:
    def __init__(self, builder: Any) -> None:
        self.builder = builder

    def call(self, name: str, result: Any, *args: Any) -> Any:
        prototype = ir.FunctionType(result, [arg.type for arg in args])
        function = cgutils.get_or_insert_function(self.builder.module, prototype, name)
        return self.builder.call(function, args)

    def step(self, address: Any, count: Any, pitch: Any) -> Any:
        """`address + count * pitch`"""
        count, pitch = (I64(x) if isinstance(x, int) else x for x in (count, pitch))
        return self.builder.add(address, self.builder.mul(count, pitch))

    def pointer(self, address: Any, kind: Any = VECTOR) -> Any:
        return self.builder.inttoptr(address, kind.as_pointer())

    def below(self, index: int, count: Any) -> Any:
        return self.builder.icmp_signed("<", I64(index), count)

    def when(self, flag: Any) -> Any:
        """A block that runs unless `flag` is 0."""
        return self.builder.if_then(self.builder.icmp_unsigned("!=", flag, I64(0)))

    def splat(self, value: Any) -> Any:
        empty = ir.VectorType(value.type, LANES)(None)
        first = self.builder.insert_element(empty, value, I32(0))
        return self.builder.shuffle_vector(first, empty, LANE_NUMBERS(None))

    def mask(self, first: int, count: Any) -> Any:
        """Which of the lanes numbered from `first` are below `count`."""
        lanes = LANE_NUMBERS(list(range(first, first + LANES)))
        return self.builder.icmp_signed("<", lanes, self.splat(self.builder.trunc(count, I32)))

    def load(self, address: Any, mask: Any) -> Any:
        args = self.pointer(address), I32(4), mask, ZEROS
        return self.call("llvm.masked.load.v16f32.p0", VECTOR, *args)

    def store(self, value: Any, address: Any, mask: Any = None) -> None:
        if mask is None:
            self.builder.store(value, self.pointer(address), align=4)
        else:
            args = value, self.pointer(address), I32(4), mask
            self.call("llvm.masked.store.v16f32.p0", ir.VoidType(), *args)

    def prefetch(self, address: Any) -> None:
        self.call("llvm.prefetch.p0", ir.VoidType(), self.pointer(address), I32(0), I32(3), I32(1))


def emitted(emit: Callable[..., Any]) -> Any:
    """Makes `emit(emitter, *integers)` a function of integers that kernels can call."""

    def typing(_context: Any, *_arguments: Any) -> tuple[Any, Any]:
        given = types.StarArgTuple.from_types(_arguments)

        def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
            pairs = zip(cgutils.unpack_tuple(builder, args[0]), given, strict=True)
            integers = [context.cast(builder, value, kind, types.int64) for value, kind in pairs]
            return emit(Emitter(builder), *integers) or I64(0)

        return types.int64(given), generate

    return intrinsic(typing)


@emitted
def stack_panel(code: Emitter) -> Any:
    """The address of room for a panel, in the calling function's frame."""
    room = cgutils.alloca_once(code.builder, VECTOR, size=PANEL_DEPTH * 4)
    return code.builder.ptrtoint(room, I64)


@emitted
def copy_vector(code: Emitter, target: Any, source: Any, count: Any) -> None:
    """Copy `count` floats, padded with zeros to a vector."""
    code.store(code.load(source, code.mask(0, count)), target)


@emitted
def transpose_square(
    code: Emitter, target: Any, target_pitch: Any, source: Any, pitch: Any, rows: Any, columns: Any
) -> None:
    """Write the transpose of `rows` x `columns` floats, padded with zeros to 16 x 16."""
    vectors = []
    for row in range(LANES):
        count = code.builder.select(code.below(row, rows), columns, I64(0))
        vectors.append(code.load(code.step(source, row, pitch), code.mask(0, count)))
    # Interleaving row i with row i + 8, four times over, transposes the square.
    half = LANES // 2
    for _ in range(4):
        vectors = [
            code.builder.shuffle_vector(
                vectors[row],
                vectors[row + half],
                LANE_NUMBERS([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]),
            )
            for row in range(half)
            for start in (0, half)
        ]
    for row, vector in enumerate(vectors):
        code.store(vector, code.step(target, row, target_pitch))


# Emits the address of a tile's vector, from its row and its place in that row.
Cell = Callable[[int, int], Any]


class Tile:
    """The sums of up to `height` rows and `vectors` x 16 columns of a product, all in registers."""

    def __init__(self, code: Emitter, height: int, vectors: int, rows: Any, columns: Any) -> None:
        self.code, self.vectors, self.rows = code, vectors, rows
        builder = code.builder
        # Rows past the end repeat the first, and are not stored.
        self.numbers = [builder.select(code.below(i, rows), I64(i), I64(0)) for i in range(height)]
        self.masks = [code.mask(vector * LANES, columns) for vector in range(vectors)]
        cells = [(row, vector) for row in range(height) for vector in range(vectors)]
        self.sums = {place: cgutils.alloca_once_value(builder, ZEROS) for place in cells}

    def prefetch(self, cell: Cell) -> None:
        for place in self.sums:
            self.code.prefetch(cell(*place))

    def multiply(
        self, a_rows: list[Any], offset_of: Callable[[Any], Any], panel: Any, depth: Any
    ) -> None:
        """Adds `a @ panel`, where element (i, k) of `a` is at `a_rows[i] + offset_of(k)`."""
        code, builder = self.code, self.code.builder
        with cgutils.for_range(builder, depth) as loop:
            b_row = code.step(panel, loop.index, self.vectors * VECTOR_BYTES)
            b = [
                builder.load(code.pointer(code.step(b_row, i, VECTOR_BYTES)))
                for i in range(self.vectors)
            ]
            offset = offset_of(loop.index)
            for row, a_row in enumerate(a_rows):
                factor = code.splat(builder.load(code.pointer(builder.add(a_row, offset), FLOAT)))
                for vector in range(self.vectors):
                    total = self.sums[row, vector]
                    args = factor, b[vector], builder.load(total)
                    builder.store(code.call("llvm.fmuladd.v16f32", VECTOR, *args), total)

    def add(self, cell: Cell) -> None:
        builder = self.code.builder
        for (row, vector), total in self.sums.items():
            value = self.code.load(cell(row, vector), self.masks[vector])
            builder.store(builder.fadd(builder.load(total), value), total)

    def rectify(self) -> None:
        builder = self.code.builder
        for total in self.sums.values():
            is_negative = builder.fcmp_ordered("<", value := builder.load(total), ZEROS)
            builder.store(builder.select(is_negative, ZEROS, value), total)

    def store(self, cell: Cell) -> None:
        code, builder = self.code, self.code.builder
        for row in range(len(self.numbers)):
            with builder.if_then(code.below(row, self.rows), likely=True):
                places = [cell(row, vector) for vector in range(self.vectors)]
                for vector, place in enumerate(places):
                    code.store(builder.load(self.sums[row, vector]), place, self.masks[vector])


def tile_product(height: int, vectors: int) -> Any:
    """`out = a @ panel + addend + bias` for one `Tile`. An absent `addend` or `bias` is 0."""

    def emit(code: Emitter, *arguments: Any) -> None:
        out, out_pitch, addend, addend_pitch, bias, rows, columns = arguments[:7]
        a, a_row_pitch, a_step, panel, depth = arguments[7:]
        tile = Tile(code, height, vectors, rows, columns)

        def cells(base: Any, pitch: Any) -> Cell:
            return lambda row, i: code.step(
                code.step(base, tile.numbers[row], pitch), i, VECTOR_BYTES
            )

        tile.prefetch(cells(out, out_pitch))
        with code.when(addend):
            tile.prefetch(cells(addend, addend_pitch))
        a_rows = [code.step(a, number, a_row_pitch) for number in tile.numbers]
        tile.multiply(a_rows, lambda k: code.builder.mul(k, a_step), panel, depth)
        for term, pitch in ((addend, addend_pitch), (bias, 0)):
            with code.when(term):
                tile.add(cells(term, pitch))
        tile.store(cells(out, out_pitch))

    return emitted(emit)
