"""Loads and stores of one vector of a row, at any stride and alignment."""

from dataclasses import dataclass, replace

from minitorch_ut.backends.cpu.codegen.ir import Value
from minitorch_ut.backends.cpu.codegen.ops import convert


@dataclass(frozen=True)
class Cursor:
    """`lanes` columns from `column`, of which those in `mask` exist. By default, a row's first."""

    column: Value | int = 0
    lanes: int = 1
    mask: Value | None = None

    def index(self, start: Value, stride: Value | int, kind: str) -> Value:
        if stride == 0:
            return convert(start, kind)
        (step,) = start.code.alike(stride, kind="i64")
        steps = start.code.count(kind, self.lanes) * convert(step, kind)
        return convert(start + step * self.column, kind) + steps

    def load(self, row: Value, stride: Value | int) -> Value:
        code, kind = row.code, row.kind[:-1]
        if stride == 0:
            return code.emit(f"load {kind}, {row}, align 1", kind)
        x = code.constant(0, kind, self.lanes)
        if self.mask:
            name, place = self._masked("load" if stride == 1 else "gather", row, stride, x)
            return code.call(name, [place, code.constant(1, "i32"), self.mask, x], kind, x.lanes)
        if stride == 1 or self.lanes == 1:
            text = f"load {x.type}, {self._vector(row, stride, x)}, align 1"
            return code.emit(text, kind, x.lanes)
        # On most CPUs, this is quicker than their gather instruction.
        for lane, place in enumerate(self._each(row, stride)):
            element = self.load(place, 0)
            x = code.emit(f"insertelement {x}, {element}, i32 {lane}", kind, x.lanes)
        return x

    def store(self, row: Value, stride: Value | int, x: Value) -> None:
        code = row.code
        if self.mask:
            name, place = self._masked("store" if stride == 1 else "scatter", row, stride, x)
            code.call(name, [x, place, code.constant(1, "i32"), self.mask])
        elif stride == 1 or self.lanes == 1:
            code.do(f"store {x}, {self._vector(row, stride, x)}, align 1")
        else:
            for lane, place in enumerate(self._each(row, stride)):
                code.do(f"store {x.part(lane, 1)}, {place}, align 1")

    def keep(self, scratch: Value, x: Value) -> None:
        """Scratch memory is packed, and has room for whole vectors."""
        replace(self, mask=None).store(scratch, 1, convert(x, scratch.kind[:-1]))

    def recall(self, scratch: Value, kind: str) -> Value:
        return convert(replace(self, mask=None).load(scratch, 1), kind)

    def _vector(self, row: Value, stride: Value | int, x: Value) -> Value:
        first = row.step(self.column if stride == 1 else self.column * stride)
        return first.cast("bitcast", f"{x.type}*")

    def _each(self, row: Value, stride: Value | int) -> list[Value]:
        places = [row.step(self.column * stride)]
        for _ in range(1, self.lanes):
            places.append(places[-1].step(stride))
        return places

    def _masked(self, op: str, row: Value, stride: Value | int, x: Value) -> tuple[str, Value]:
        """The intrinsic's name, and its pointer or pointers."""
        name = f"llvm.masked.{op}.{x.suffix}"
        if stride == 1:
            return f"{name}.p0{x.suffix}", self._vector(row, 1, x)
        places = row.step((row.code.count("i64", self.lanes) + self.column) * stride)
        return f"{name}.v{self.lanes}p0{replace(x, lanes=1).suffix}", places
