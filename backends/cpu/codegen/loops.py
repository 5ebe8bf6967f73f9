"""A form's kernel, as LLVM IR. In outline:

    for each of this worker's tiles:
        compute what is the same in every row, and clear the column sums
        for each row:
            for each phase:
                compute what is the same along the row
                sweep along the row, a vector at a time, to reduce it
            (the last sweep also writes, and adds to the column sums)
        write the column sums

Everything is placed here where it should run, so LLVM needs no optimising passes.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeAlias

import numpy as np

from minitorch_ut.backends.cpu.codegen import ops
from minitorch_ut.backends.cpu.codegen.ir import Code, Value
from minitorch_ut.backends.cpu.codegen.memory import Cursor
from minitorch_ut.backends.cpu.codegen.ops import COMBINE, MEMORY, REGISTER
from minitorch_ut.backends.cpu.codegen.plan import Form
from minitorch_ut.backends.cpu.codegen.schedule import PROLOGUE, Schedule
from minitorch_ut.backends.group import REDUCTIONS

# Where the loops have come to: by an access's number, or by the name of a row of scratch memory.
Places: TypeAlias = dict[int | str, Value]
Values: TypeAlias = dict[int, Value]


def source(form: Form) -> str:
    """`arrays` points to NumPy's array objects."""
    code = Kernel(form).code
    head = "define void @kernel(i64* %words, i8*** %arrays, i64 %worker, i64 %workers) nounwind {"
    return "\n".join([head, *code.lines, "  ret void", "}", *code.declarations, ""])


class Kernel:
    def __init__(self, form: Form) -> None:
        self.form, self.code, self.schedule = form, Code(), Schedule(form)
        # Of the nodes that are the same along a row.
        self.scalars: Values = {}
        worker, workers = (Value(self.code, name, "i64") for name in ("%worker", "%workers"))
        with self._scratch() as scratch:
            tiles = self._word("sets") * self._word("blocks")
            with self.code.loop("tile", *_share(tiles, worker, workers)) as tile:
                self._tile(tile, scratch)

    def _word(self, name: str) -> Value:
        place = Value(self.code, "%words", "i64*").step(self.form.words.index(name))
        return self.code.emit(f"load i64, {place}", "i64", label=name)

    @contextmanager
    def _scratch(self) -> Iterator[Places]:
        """A row of it for each value that waits and for each column sum."""
        nodes = {f"kept.{i}": i for i in self.schedule.kept}
        nodes |= {f"total.{x.access}": x.node for x in self.schedule.column_stores}
        if not nodes:
            yield {}
            return
        # The spare cache line serves to align the first row, and keeps the rest in different sets.
        pitch = self._word("scratch") * 8 + 64
        memory = self.code.call("malloc", [pitch * len(nodes)], "i8*")
        first = memory.step(-memory.cast("ptrtoint", "i64") & 63)
        kinds = {name: REGISTER[self.form.nodes[i].dtype] for name, i in nodes.items()}
        yield {
            name: first.step(pitch * i).cast("bitcast", f"{'i8' if kind == 'i1' else kind}*")
            for i, (name, kind) in enumerate(kinds.items())
        }
        self.code.call("free", [memory])

    def _origin(self, access: int) -> Value:
        code, array, offset = (
            self.code,
            self.form.walks[access].array,
            self._word(f"offset.{access}"),
        )
        if array is None:
            return offset
        owner = code.emit(f"load i8**, {Value(code, '%arrays', 'i8***').step(array)}", "i8**")
        # In NumPy's ABI, an array's address is the first field after the header of every object.
        field = owner.step(object.__basicsize__ // np.dtype(np.intp).itemsize)
        address = code.emit(f"load i8*, {field}", "i8*", label=f"array.{array}")
        return address.cast("bitcast", f"{MEMORY[self.form.dtypes[array]]}*").step(offset)

    def _moved(self, places: Places, axis: int, coordinate: Value) -> Places:
        moved, is_row = dict(places), axis < self.form.row_axes
        for key, place in places.items():
            if isinstance(key, str):
                if not is_row:
                    moved[key] = place.step(coordinate * self._word(f"stride.scratch.{axis}"))
            elif self.form.walks[key].along_rows if is_row else self.form.walks[key].along_columns:
                by = coordinate * self._word(f"stride.{key}.{axis}")
                moved[key] = place + by if place.kind == "i64" else place.step(by)
        return moved

    def _tile(self, tile: Value, scratch: Places) -> None:
        form, schedule = self.form, self.schedule
        blocks, span = self._word("blocks"), self._word("span")
        row_set = tile // blocks
        start = (tile - row_set * blocks) * span
        self.span = (self._word(f"length.{form.row_axes}") - start).at_most(span)
        origins: Places = {i: self._origin(i) for i in range(len(form.walks))}
        places = self._moved(origins, form.row_axes, start) | scratch

        self._compute_scalars(places, (i for i, x in enumerate(schedule.by_row) if not x))
        if schedule.sweeps[PROLOGUE] or schedule.column_stores:
            self._sweep(places, PROLOGUE)
        with self._rows(places, row_set) as row:
            for phase in range(max(*form.phases, schedule.last) + 1):
                self._compute_scalars(row, (i for i, x in enumerate(form.phases) if x == phase))
                if phase <= schedule.last:
                    self._sweep(row, phase)
            for store in schedule.row_stores:
                self._store(Cursor(), row, store.access, self.scalars[store.node])
        if schedule.column_stores:
            self._write_column_totals(places, row_set)

    @contextmanager
    def _rows(self, places: Places, row_set: Value) -> Iterator[Places]:
        last = self.form.row_axes - 1
        if last < 0:
            yield places
            return
        start, stop = _share(self._word("height"), row_set, self._word("sets"))
        with ExitStack() as loops:
            if last > 0:
                # Coordinates are found by division, once for each run along the last axis.
                length = self._word(f"length.{last}")
                runs = self.code.loop("run", start // length, (stop + length - 1) // length)
                rest = loops.enter_context(runs)
                first = rest * length
                start, stop = (start - first).at_least(0), (stop - first).at_most(length)
                for axis in range(last - 1, 0, -1):
                    length = self._word(f"length.{axis}")
                    outer = rest // length
                    places, rest = self._moved(places, axis, rest - outer * length), outer
                places = self._moved(places, 0, rest)
            yield self._moved(places, last, loops.enter_context(self.code.loop("row", start, stop)))

    def _columns(self, places: Places, totals: Values) -> Iterator[tuple[Cursor, Places]]:
        """Gives the body of each innermost loop in turn, for the caller to fill."""
        code, form, length = self.code, self.form, self.span
        last = form.row_axes + form.column_axes - 1
        with ExitStack() as loops:
            for axis in range(form.row_axes, last):
                coordinate = loops.enter_context(code.loop("segment", 0, length, 1, totals))
                places = self._moved(places, axis, coordinate)
                length = self._word(f"length.{axis + 1}")
            whole = length.like(0)
            if form.has_whole:
                whole = length // form.lanes * form.lanes if form.has_masked else length
                with code.loop("column", 0, whole, form.lanes, totals) as column:
                    yield Cursor(column, form.lanes), places
            if form.has_masked:
                with code.loop("tail", whole, length, form.lanes, totals) as column:
                    left = ops.convert((length - column).at_most(form.lanes), "i32")
                    yield Cursor(column, form.lanes, code.count("i32", form.lanes) < left), places

    def _compute_scalars(self, places: Places, nodes: Iterable[int]) -> None:
        for i in nodes:
            if not self.form.varies[i] and i not in self.scalars:
                self.scalars[i] = self._evaluate(i, self.scalars, Cursor(), places)

    def _sweep(self, start: Places, sweep: int) -> None:
        form, schedule, lanes = self.form, self.schedule, self.form.lanes
        needed = sorted(schedule.sweeps[sweep])
        outside = {i: self._broadcast(i) for i in needed if not form.varies[i]}
        totals = {
            i: self._identity(node.op, i)
            for i, node in enumerate(form.nodes)
            if node.op in REDUCTIONS and form.phases[i] == sweep + 1
        }
        self.code.do(f"; {'prologue' if sweep == PROLOGUE else f'sweep {sweep}'}")
        for cursor, places in self._columns(start, totals):
            values = dict(outside)
            for i in needed:
                if schedule.kept.get(i, sweep) < sweep:
                    values[i] = cursor.recall(places[f"kept.{i}"], REGISTER[form.nodes[i].dtype])
                elif form.varies[i]:
                    values[i] = self._evaluate(i, values, cursor, places).splat(lanes)
                    if i in schedule.kept:
                        cursor.keep(places[f"kept.{i}"], values[i])
            for i, total in totals.items():
                op, _, (arg,), _ = form.nodes[i]
                combined = COMBINE[op](total, ops.convert(values[arg], total.kind))
                totals[i] = cursor.mask.select(combined, total) if cursor.mask else combined
            for node, access, how in schedule.column_stores * (sweep == PROLOGUE):
                cursor.keep(places[f"total.{access}"], self._identity(how, node))
            for node, access, how in schedule.point_stores * (PROLOGUE < sweep == schedule.last):
                if how == "write":
                    self._store(cursor, places, access, values[node])
                else:
                    place, x = places[f"total.{access}"], values[node]
                    cursor.keep(place, COMBINE[how](cursor.recall(place, x.kind), x))
        for i, total in totals.items():
            self.scalars[i] = ops.across_lanes(form.nodes[i].op, total)

    def _write_column_totals(self, start: Places, row_set: Value) -> None:
        start, stores = dict(start), self.schedule.column_stores
        for _, access, how in stores:
            if how != "accumulate":
                start[access] = start[access].step(row_set * self._word("width"))
        for cursor, places in self._columns(start, {}):
            for node, access, how in stores:
                x = cursor.recall(places[f"total.{access}"], REGISTER[self.form.nodes[node].dtype])
                x = x + self._load(cursor, places, access) if how == "accumulate" else x
                self._store(cursor, places, access, x)

    def _identity(self, reduction: str, node: int) -> Value:
        kind = REGISTER[self.form.nodes[node].dtype]
        return self.code.constant(ops.identity(reduction, kind), kind, self.form.lanes)

    def _constant(self, i: int, lanes: int) -> Value:
        bits, kind = self.form.nodes[i].detail, REGISTER[self.form.nodes[i].dtype]
        number = float(np.int32(bits).view(np.float32)) if kind == "float" else bits
        return self.code.constant(number, kind, lanes)

    def _broadcast(self, i: int) -> Value:
        is_constant, lanes = self.form.nodes[i].op == "constant", self.form.lanes
        return self._constant(i, lanes) if is_constant else self.scalars[i].splat(lanes)

    def _evaluate(self, i: int, values: Values, cursor: Cursor, places: Places) -> Value:
        node = self.form.nodes[i]
        kind = REGISTER[node.dtype]
        self.code.do(f"; node {i}: {node.op} {' '.join(map(str, node.args))}".rstrip())
        if node.op == "constant":
            return self._constant(i, 1)
        if node.op == "number":
            bits = ops.convert(self._word(f"number.{i}"), "i32" if kind == "float" else kind)
            return bits.cast("bitcast", kind)
        if node.op == "load":
            return ops.convert(self._load(cursor, places, node.detail), kind)
        if node.op == "index":
            working = "i32" if self.form.walks[node.detail].is_short else "i64"
            index = cursor.index(places[node.detail], self._stride(node.detail), working)
            return ops.convert(index, kind)
        return ops.apply(node, [values[x] for x in node.args])

    def _stride(self, access: int) -> Value | int:
        last = self.form.row_axes + self.form.column_axes - 1
        known = self.form.walks[access].stride
        return self._word(f"stride.{access}.{last}") if known is None else known

    def _dtype(self, access: int) -> np.dtype:
        array = self.form.walks[access].array
        assert array is not None
        return self.form.dtypes[array]

    def _load(self, cursor: Cursor, places: Places, access: int) -> Value:
        x = cursor.load(places[access], self._stride(access))
        return ops.from_memory(x, self._dtype(access))

    def _store(self, cursor: Cursor, places: Places, access: int, x: Value) -> None:
        self.code.do(f"; store to access {access}")
        cursor.store(places[access], self._stride(access), ops.to_memory(x, self._dtype(access)))


def _share(count: Value, part: Value, parts: Value) -> tuple[Value, Value]:
    """The start and end of one part of `range(count)`."""
    return count * part // parts, count * (part + 1) // parts
