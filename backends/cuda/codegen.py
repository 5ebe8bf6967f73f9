"""Generates the CUDA C++ kernel for a group, which is a fused loop of ops. It needs no GPU.

backends/group.py defines groups, and kernels/groups.cuh draws the layout of the threads.

A thread first issues all its loads. It then sweeps over the values that it holds, once for each
round of row reductions and once more for what follows the last. Every sweep spells out the values
that it needs, and NVRTC computes a repeated one only once. Threads past the last row or column
repeat that one and store nothing, so that all threads reach every shuffle and barrier. Lengths and
strides are arguments, so that other sizes can share the kernel.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import NamedTuple

import numpy as np

from minitorch_ut.backends.cuda.arguments import Arguments
from minitorch_ut.backends.cuda.compiler import C_TYPES
from minitorch_ut.backends.cuda.expressions import expression, literal, register_type
from minitorch_ut.backends.cuda.tiling import (
    BLOCK,
    BLOCKS_PER_PROCESSOR,
    MAX_ROWS_IN_SET,
    WARP,
    Tiling,
    ceil_divide,
    choose_tiling,
    is_per_row,
    needed_nodes,
    overwrites_within_row,
    run_length,
)
from minitorch_ut.backends.dtypes import BOOL, FLOATS, INT32, INT64, DType, arithmetic_dtype
from minitorch_ut.backends.group import REDUCTIONS, Access, Group, Store

NAME = "group"
COMBINERS = {"sum": "op_add", "accumulate": "op_add", "max": "op_maximum", "min": "op_minimum"}


class Kernel(NamedTuple):
    source: str
    arguments: Arguments
    tiling: Tiling


def generate(group: Group, addresses: Sequence[int] | None = None) -> Kernel:
    """The kernel for arrays that are aligned as `addresses` are; by default, fully aligned."""
    addresses = addresses or [0] * len(group.dtypes)
    shape = group.rows + group.columns

    def plain(access: Access) -> Access:
        strides = zip(access.strides, shape, strict=True)
        return access._replace(strides=tuple(x * (length > 1) for x, length in strides))

    group = dataclasses.replace(group, accesses=tuple(map(plain, group.accesses)), plans={})
    writer = _Writer(group, addresses, choose_tiling(group, addresses))
    return Kernel(writer.source(), writer.arguments, writer.tiling)


def block_count(group: Group, tiling: Tiling, processors: int, blocks_at_once: int) -> int:
    """The size of the grid. `blocks_at_once` is the kernel's occupancy, in blocks on one SM."""
    tiles = ceil_divide(group.width, tiling.tile_width)
    sets = ceil_divide(group.height, tiling.slots * tiling.batch)
    if any(store.how in REDUCTIONS for store in group.stores):
        sets = group.partials
    elif group.reduces_columns():
        each = min(blocks_at_once, BLOCKS_PER_PROCESSOR * (1 if tiling.whole_rows else 2))
        fewest = ceil_divide(group.height, MAX_ROWS_IN_SET)
        sets = min(sets, max(each * processors // tiles, fewest))
    return tiles * sets


def _identity(how: str, dtype: DType) -> str:
    """The identity of a reduction, from which it starts."""
    if how not in ("max", "min"):
        return literal(0, dtype)
    if dtype in FLOATS or dtype == BOOL:
        lowest, highest = (False, True) if dtype == BOOL else (-np.inf, np.inf)
    else:
        lowest, highest = np.iinfo(dtype).min, np.iinfo(dtype).max
    return literal(lowest if how == "max" else highest, dtype)


def _index_dtype(group: Group) -> DType:
    """int32 if every index fits in it, since its arithmetic is quicker, and otherwise int64."""
    shape = group.rows + group.columns
    reaches = [
        sum(abs(stride) * (length - 1) for stride, length in zip(x.strides, shape, strict=True))
        for x in group.accesses
    ]
    # Threads count somewhat past the last row and column.
    return INT32 if max(2 * group.height, 2 * group.width, *reaches) < 2**31 else INT64


class _Writer:
    """Writes one kernel's source.

    In it, `v3` is the value of node 3, `x3` holds the packs that node 3 loaded, and `a3` is the
    address of access 3.
    """

    def __init__(self, group: Group, addresses: Sequence[int], tiling: Tiling) -> None:
        self.group, self.addresses, self.tiling = group, addresses, tiling
        self.arguments, self.index = Arguments(), _index_dtype(group)
        self.lines: list[str] = []
        self.depth = 1
        self.is_flat = not group.rows and tiling.lanes == BLOCK and not group.reduces_columns()
        self.is_ragged = not tiling.whole_rows or tiling.tile_width != group.width
        # `by_column` and `by_row` say of each node whether it varies between columns, and rows.
        self.phases, self.by_column = group.phases(), group.varies_along_row()
        self.by_row: list[bool] = []
        for node in group.nodes:
            strides = group.accesses[node.detail].strides if node.op in ("load", "index") else ()
            inherited = node.op in REDUCTIONS or any(self.by_row[x] for x in node.args)
            self.by_row.append(inherited or any(strides[: len(group.rows)]))
        self.needed = needed_nodes(group, [store.node for store in group.stores])
        self.loads = [x for x in self.needed if group.nodes[x].op == "load"]
        self.column_stores = [store for store in group.stores if store.how != "write"]

    def source(self) -> str:
        self.place_thread()
        self.line("wait_for_prior_grids();")
        self.load([x for x in self.loads if not self.by_row[x]])
        self.define([x for x in self.needed if not self.by_row[x] and not self.by_column[x]])
        for store in self.column_stores:
            dtype = self.group.nodes[store.node].dtype
            self.line(f"{register_type(dtype)} total{store.access}[PACKS][PACK];")
            start = _identity(store.how, dtype)
            self.line(f"EACH(p, PACKS) EACH(i, PACK) total{store.access}[p][i] = {start};")
        if self.column_stores:
            step = f"Index(int(gridDim.x){self.per_tile('/')}) * (SLOTS * BATCH)"
            with self.block(f"for (; first_row >= 0; first_row -= {step})"):
                self.rows()
        else:
            self.rows()
        for store in self.column_stores:
            self.flush(store)

        pack, lanes, packs, batch = self.tiling[:4]
        return "\n".join(
            [
                '#include "groups.cuh"\n',
                "// A row has LANES threads. Each takes PACKS packs of PACK columns of BATCH rows.",
                f"constexpr int LANES = {lanes}, PACKS = {packs}, PACK = {pack}, BATCH = {batch};",
                "constexpr int SLOTS = BLOCK / LANES;",
                f"using Index = {C_TYPES[self.index]};\n",
                "struct Arguments {",
                *(f"  {field}" for field in self.arguments.close()),
                "};\n",
                f"__global__ void __launch_bounds__(BLOCK) {NAME}(const Arguments args) {{",
                *self.lines,
                "}\n",
            ]
        )

    def line(self, text: str) -> None:
        self.lines.append("  " * self.depth + text)

    @contextmanager
    def block(self, opening: str, closing: str = "}") -> Iterator[None]:
        self.line(f"{opening} {{")
        self.depth += 1
        yield
        self.depth -= 1
        self.line(closing)

    def integer(self, name: str, value: int) -> str:
        return self.arguments.number(name, self.index, value)

    def per_tile(self, operator: str) -> str:
        """C++ that takes a block's number to its set of rows ("/") or its tile of columns ("%")."""
        if self.tiling.whole_rows:
            return ""
        tiles = ceil_divide(self.group.width, self.tiling.tile_width)
        return f" {operator} {self.arguments.divisor('tiles', tiles)}"

    def place_thread(self) -> None:
        """Defines the thread's lane and slot, and its block's first row and column."""
        tiling = self.tiling
        lane, slot = ("/ SLOTS", "% SLOTS") if tiling.transposed else ("% LANES", "/ LANES")
        self.line(f"const int lane = threadIdx.x {lane}, slot = threadIdx.x {slot};")
        self.line("// From the end, which the kernel before this one has left in the cache.")
        self.line("const int block = gridDim.x - 1 - blockIdx.x;")
        tile = "block" if self.is_flat else f"block{self.per_tile('%')}"
        first = "0" if tiling.whole_rows else f"Index({tile}) * (LANES * PACKS * PACK)"
        self.line(f"const Index first_column = {first};")
        if self.column_stores:
            rows = tiling.slots * tiling.batch
            last = self.integer("last_batch", (self.group.height - 1) // rows * rows)
            self.line(f"const Index set = block{self.per_tile('/')};")
            self.line(f"Index first_row = {last} - set * (SLOTS * BATCH);")
        elif not self.is_flat:
            first = f"Index(block{self.per_tile('/')}) * (SLOTS * BATCH)"
            self.line(f"const Index first_row = {first};")

    def split(self, name: str, lengths: Sequence[int]) -> None:
        """Defines the coordinates of `row` or `column`, if it has several axes."""
        rest = name
        for axis in reversed(range(1, len(lengths))):
            field = f"{name}s{axis}", lengths[axis]
            by = self.arguments.divisor(*field) if self.index == INT32 else self.integer(*field)
            self.line(f"const Index {name}{axis} = {rest} % {by};")
            rest += f" / {by}"
        if len(lengths) > 1:
            self.line(f"const Index {name}0 = {rest};")

    @contextmanager
    def each_row(self) -> Iterator[None]:
        with self.block("EACH(r, BATCH)"):
            if not self.is_flat:
                height = self.integer("height", self.group.height)
                self.line(f"const bool is_row = first_row + r * SLOTS + slot < {height};")
                self.line(f"const Index row = min(first_row + r * SLOTS + slot, {height} - 1);")
                self.split("row", self.group.rows)
            yield

    @contextmanager
    def each_pack(self) -> Iterator[None]:
        with self.block("EACH(p, PACKS)"):
            column = "first_column + (p * LANES + lane) * PACK"
            if self.is_ragged:
                width = self.integer("width", self.group.width)
                self.line(f"const bool is_column = {column} < {width};")
                column = f"min({column}, {width} - PACK)"
            self.line(f"const Index column = {column};")
            self.split("column", self.group.columns)
            yield

    def guard(self, row: bool, column: bool, *others: str) -> str:
        """An `if` that keeps out the threads past the last row or column, where there are any."""
        tests = ["is_row"] * (row and not self.is_flat)
        tests += ["is_column"] * (column and self.is_ragged) + list(others)
        return f"if ({' && '.join(tests)}) " if tests else ""

    def stride(self, access: Access, axis: int) -> str:
        """A stride in C++. Accesses with equal strides share their index arithmetic."""
        if access.strides[axis] in (0, 1):
            return str(access.strides[axis])
        owner = [x.strides for x in self.group.accesses].index(access.strides)
        return self.integer(f"stride{owner}_{axis}", access.strides[axis])

    def position(self, access: Access) -> str:
        """The offset of the current pack, or of the row if the access has one value for each."""
        names = [
            f"{name}{axis if len(lengths) > 1 else ''}"
            for name, lengths in (("row", self.group.rows), ("column", self.group.columns))
            for axis in range(len(lengths))
        ]
        strides = [(name, self.stride(access, axis)) for axis, name in enumerate(names)]
        terms = [name if x == "1" else f"{name} * {x}" for name, x in strides if x != "0"]
        return " + ".join(terms) or "0"

    def element(self, number: int) -> str:
        access = self.group.accesses[number]
        return f"{self.pointer(number)}[{self.position(access)}]"

    def pointer(self, number: int) -> str:
        array, _, offset = self.group.accesses[number]
        assert array is not None
        return self.arguments.pointer(f"a{number}", self.group.dtypes[array], array, offset)

    def stored_type(self, number: int) -> str:
        array = self.group.accesses[number].array
        assert array is not None
        return C_TYPES[self.group.dtypes[array]]

    def run(self, number: int) -> int:
        access = self.group.accesses[number]
        return min(self.tiling.pack, run_length(self.group, access, self.addresses))

    def pack_place(self, number: int) -> str:
        """The arguments that tell `read` or `write` where a pack lies."""
        access = self.group.accesses[number]
        step = self.stride(access, len(access.strides) - 1)
        return f"&{self.element(number)}" + f", {step}" * (step != "1")

    def held(self, position: int) -> str:
        return f"x{position}" + "[r]" * self.by_row[position] + "[p]" * self.by_column[position]

    def load(self, nodes: list[int]) -> None:
        """Issues the loads of `nodes`. Either all of them vary between rows, or none does."""
        access = {x: self.group.nodes[x].detail for x in nodes}
        for x in nodes:
            kind = self.stored_type(access[x])
            if self.by_column[x]:
                kind = f"Packed<{kind}, PACK, {self.run(access[x])}>"
            self.line(f"{kind} {self.held(x).replace('[r]', '[BATCH]').replace('[p]', '[PACKS]')};")

        def read() -> None:
            for x in nodes:
                if not self.by_column[x]:
                    self.line(f"{self.held(x)} = {self.element(access[x])};")
            if packed := [x for x in nodes if self.by_column[x]]:
                with self.each_pack():
                    for x in packed:
                        self.line(f"{self.held(x)}.read({self.pack_place(access[x])});")

        if nodes and self.by_row[nodes[0]]:
            with self.each_row():
                read()
        else:
            read()

    def define(self, nodes: Sequence[int]) -> None:
        for position in nodes:
            node, by_column = self.group.nodes[position], self.by_column[position]
            if node.op == "load":
                value = self.held(position) + "[i]" * by_column
            elif node.op == "index":
                access = self.group.accesses[node.detail]
                start = self.arguments.number(f"start{node.detail}", INT64, access.offset)
                value = f"{start} + ({self.position(access)})"
                if (step := self.stride(access, len(access.strides) - 1)) != "0":
                    value += " + i" + f" * {step}" * (step != "1")
            elif node.op == "number":
                number = self.group.numbers[node.detail]
                value = self.arguments.number(f"n{position}", arithmetic_dtype(node.dtype), number)
            elif node.op in REDUCTIONS:
                apart = ", SLOTS" * self.tiling.transposed
                value = f"along_row<{COMBINERS[node.op]}, LANES{apart}>(own{position})"
            else:
                value = expression(node, [f"v{x}" for x in node.args])
            self.line(f"const {register_type(node.dtype)} v{position} = {value};")

    def rows(self) -> None:
        """Writes the work on one batch of rows: its loads, and then its sweeps."""
        self.load([x for x in self.loads if self.by_row[x]])
        if overwrites_within_row(self.group):
            in_warp = self.tiling.lanes <= WARP and not self.tiling.transposed
            self.line("__syncwarp();" if in_warp else "__syncthreads();")
        with self.each_row():
            for phase in range(max(self.phases[x] for x in self.needed) + 1):
                known = [x for x in self.needed if self.phases[x] == phase]
                self.define([x for x in known if self.by_row[x] and not self.by_column[x]])
                self.sweep(phase)

    def sweep(self, phase: int) -> None:
        """Writes the stores whose values are known in this phase, and the next reductions' sums."""
        nodes, stores = self.group.nodes, []
        for store in (x for x in self.group.stores if self.phases[x.node] == phase):
            if store.how == "write" and is_per_row(self.group, self.group.accesses[store.access]):
                stored = f"{self.stored_type(store.access)}(v{store.node})"
                guard = self.guard(True, False, "first_column + lane == 0")
                self.line(f"{guard}{self.element(store.access)} = {stored};")
            else:
                stores.append(store)
        writes = [store for store in stores if store.how == "write"]
        later = [x for x in self.needed if self.phases[x] == phase + 1]
        reductions = {x: nodes[x] for x in later if nodes[x].op in REDUCTIONS}
        if not stores and not reductions:
            return

        def combine(guard: str, total: str, how: str, value: int) -> None:
            self.line(f"{guard}fold<{COMBINERS[how]}>({total}, v{value});")

        for x, node in reductions.items():
            self.line(f"{register_type(node.dtype)} own{x} = {_identity(node.op, node.dtype)};")
        wanted = [x.node for x in stores] + [x.args[0] for x in reductions.values()]
        with self.each_pack():
            for store in writes:
                self.line(f"{register_type(nodes[store.node].dtype)} y{store.access}[PACK];")
            with self.block("EACH(i, PACK)"):
                self.define(self.within_sweep(wanted))
                for x, node in reductions.items():
                    combine(self.guard(False, True), f"own{x}", node.op, node.args[0])
                for value, access, how in stores:
                    if how == "write":
                        self.line(f"y{access}[i] = v{value};")
                    else:
                        combine(self.guard(True, False), f"total{access}[p][i]", how, value)
            for _, access, _ in writes:
                call = f"write<{self.run(access)}>(y{access}, {self.pack_place(access)});"
                self.line(self.guard(True, True) + call)

    def within_sweep(self, wanted: list[int]) -> list[int]:
        """The nodes that a sweep must compute for `wanted`: those that vary along the row.

        The search stops at a node that has one value for the row, since that is already defined.
        """
        found = set(wanted)
        for position in reversed(self.needed):
            if position in found and self.by_column[position]:
                found.update(self.group.nodes[position].args)
        return sorted(x for x in found if self.by_column[x])

    def flush(self, store: Store) -> None:
        """Combines a column reduction over the block, and stores it or adds it atomically."""
        width = self.integer("width", self.group.width)
        call = f"down_columns<{COMBINERS[store.how]}, LANES>(total{store.access}[p]"
        with self.block(f"EACH(p, PACKS) {call}, [&](int offset, auto result)", "});"):
            self.line("const Index column = first_column + p * LANES * PACK + offset;")
            self.line(f"if (column >= {width}) return;")
            self.split("column", self.group.columns)
            position = self.position(self.group.accesses[store.access])
            if store.how == "accumulate":
                self.line(f"atomicAdd(&{self.element(store.access)}, result);")
            else:
                place = f"{self.pointer(store.access)}[i64(set) * {width} + {position}]"
                self.line(f"{place} = {self.stored_type(store.access)}(result);")
