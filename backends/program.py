"""The compiler's intermediate representation: a straight list of back-end ops on numbered arrays.

Each array has a slot, which gives its layout and dtype. An instruction reads slots or views of
them, makes new slots as its results, and may update existing ones in place.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from minitorch_ut.backends.contract import Array, Primitives
from minitorch_ut.backends.dtypes import UINT8, DType
from minitorch_ut.backends.layout import Layout

# The all-reduce, which is the one op that talks to other ranks.
AVERAGE = "average"


class Ref(NamedTuple):
    """The array in a numbered slot, or a view of it."""

    slot: int
    layout: Layout | None


class Slot(NamedTuple):
    layout: Layout
    dtype: DType

    @property
    def nbytes(self) -> int:
        return self.layout.size * self.dtype.itemsize


# A result whose shape only the back end knows, such as what attention saves for its backward.
OPAQUE = Slot(Layout((0,), (0,)), UINT8)


def map_arguments(args: Iterable[Any], kind: type, convert: Callable[[Any], Any]) -> list[Any]:
    """`args` with each value of that `kind` converted, inside lists too."""
    mapped = []
    for arg in args:
        if isinstance(arg, kind):
            arg = convert(arg)
        elif type(arg) is list:
            arg = map_arguments(arg, kind, convert)
        mapped.append(arg)
    return mapped


def _refs_in(args: Iterable[Any]) -> list[Ref]:
    refs = []
    for arg in args:
        if type(arg) is Ref:
            refs.append(arg)
        elif type(arg) is list:
            refs += _refs_in(arg)
    return refs


@dataclass
class Instruction:
    op: str
    # Plain values, `Ref`s and lists of them.
    args: tuple[Any, ...]
    results: list[int | None]
    updates: list[Ref | None]
    # The paths of the layers whose work this is.
    layers: tuple[str, ...] = ()
    # Once it is scheduled: the temporary slots that no later instruction uses, and the layouts that
    # views of its results assume.
    releases: list[int] = field(default_factory=list)
    layouts: dict[int, Layout] = field(default_factory=dict)

    @property
    def result(self) -> int:
        """The slot of its first result."""
        assert self.results[0] is not None
        return self.results[0]

    def refs(self) -> list[Ref]:
        """All that it reads or updates."""
        return _refs_in((*self.args, *self.updates))

    def with_refs(self, convert: Callable[[Ref], Ref]) -> "Instruction":
        args, updates = (map_arguments(each, Ref, convert) for each in (self.args, self.updates))
        return Instruction(self.op, tuple(args), self.results, updates, self.layers)

    def slots_read(self) -> list[int]:
        return [ref.slot for ref in _refs_in(self.args)]

    def slots_made(self) -> list[int]:
        return [slot for slot in self.results if slot is not None]

    def slots_written(self) -> list[int]:
        return self.slots_made() + [ref.slot for ref in self.updates if ref is not None]

    def slots(self) -> set[int]:
        return {*self.slots_read(), *self.slots_written()}

    def resolve(self, backend: Primitives, arrays: dict[int, Array]) -> list[Any]:
        """The op's arguments."""

        def array(ref: Ref) -> Array:
            base = arrays[ref.slot]
            return base if ref.layout is None else backend.view(base, ref.layout)

        return map_arguments(self.args, Ref, array)

    def run(self, backend: Primitives, arrays: dict[int, Array]) -> None:
        self.compute(backend, arrays)
        self.release(arrays)

    def compute(self, backend: Primitives, arrays: dict[int, Array]) -> None:
        values = getattr(backend, self.op)(*self.resolve(backend, arrays))
        if values is None:
            return
        if type(values) is not tuple:
            values = (values,)
        for slot, value in zip(self.results, values, strict=False):
            if slot is not None:
                layout = self.layouts.get(slot)
                arrays[slot] = value if layout is None else laid_out(backend, value, layout)
        for ref, value in zip(self.updates, values[len(self.results) :], strict=True):
            if ref is not None and value is not None:
                arrays[ref.slot] = backend.write(arrays[ref.slot], ref.layout, value)

    def release(self, arrays: dict[int, Array]) -> None:
        for slot in self.releases:
            del arrays[slot]


def laid_out(backend: Primitives, x: Array, layout: Layout) -> Array:
    """`x`, or a copy of it if its elements do not lie as `layout` says."""
    own = backend.layout_of(x)
    assert own.shape == layout.shape, f"an op gave {own.shape}, but its type says {layout.shape}"
    if own == layout or (own.is_packed and layout.is_packed):
        return x
    memory = backend.empty((layout.shape[0] * layout.strides[0],), backend.dtype_of(x))
    return backend.view(backend.write(memory, layout, x), layout)


def hoisted(instructions: list[Instruction], op: str) -> list[Instruction]:
    """Moves each `op` up to the last instruction that uses its slots, keeping their own order."""
    ordered: list[Instruction] = []
    for instruction in instructions:
        place = len(ordered)
        if instruction.op == op:
            own = instruction.slots()
            while place and (x := ordered[place - 1]).op != op and own.isdisjoint(x.slots()):
                place -= 1
        ordered.insert(place, instruction)
    return ordered


@dataclass(frozen=True)
class Program:
    """A function from argument and state slots to output slots and the new state."""

    instructions: list[Instruction]
    arguments: list[int]
    state: list[int]
    outputs: list[int]
    slots: dict[int, Slot]

    def layout(self, ref: Ref) -> Layout:
        return ref.layout or self.slots[ref.slot].layout

    def having(self, instructions: list[Instruction], **changes: Any) -> "Program":
        return replace(self, instructions=instructions, **changes)

    def replacing(self, new: dict[int, list[Instruction]], slots: dict[int, Slot]) -> "Program":
        """The program with the instruction at each position in `new` replaced by a list."""
        runs = (new.get(position, [old]) for position, old in enumerate(self.instructions))
        return self.having([each for run in runs for each in run], slots=slots)

    def scheduled(self) -> "Program":
        """Ready to run: each temporary is released after its last use."""
        needed_later, backwards = {*self.arguments, *self.state, *self.outputs}, []
        # An early all-reduce overlaps the work after it. They keep their order among themselves,
        # since another rank may be running uncaptured.
        for instruction in reversed(hoisted(self.instructions, AVERAGE)):
            used = instruction.slots()
            made = {slot: self.slots[slot] for slot in instruction.slots_made()}
            layouts = {slot: x.layout for slot, x in made.items() if x != OPAQUE}
            releases = sorted(used - needed_later)
            backwards.append(replace(instruction, releases=releases, layouts=layouts))
            needed_later |= used
        return self.having(backwards[::-1])

    def bind(self, arguments: list[Array], state: list[Array]) -> dict[int, Array]:
        return dict(zip(self.arguments + self.state, arguments + state, strict=True))

    def run(self, backend: Primitives, arguments: list[Array], state: list[Array]) -> list[Array]:
        """Op by op, on a back end that writes in place. Gives the outputs."""
        arrays = self.bind(arguments, state)
        for instruction in self.instructions:
            instruction.run(backend, arrays)
        return [arrays[slot] for slot in self.outputs]
