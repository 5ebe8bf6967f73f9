"""A recorded list of back-end ops, for a back end to compile."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from minitorch_ut.backends.contract import Array, Primitives
from minitorch_ut.backends.dtypes import DType
from minitorch_ut.backends.layout import Layout

# The op that talks to other ranks.
AVERAGE = "average"


class Ref(NamedTuple):
    """The array in a numbered slot, or a view of it."""

    slot: int
    layout: Layout | None


class Slot(NamedTuple):
    layout: Layout
    dtype: DType


@dataclass
class Instruction:
    op: str
    # Plain values, `Ref`s and lists of them.
    args: tuple[Any, ...]
    results: list[int | None]
    updates: list[Ref | None]
    # The temporary slots that no later instruction uses.
    releases: list[int] = field(default_factory=list)
    # The paths of the layers whose work this is.
    layers: tuple[str, ...] = ()

    def slots_read(self) -> Iterator[int]:
        for arg in self.args:
            for item in arg if type(arg) is list else (arg,):
                if type(item) is Ref:
                    yield item.slot

    def slots_written(self) -> Iterator[int]:
        yield from (slot for slot in self.results if slot is not None)
        yield from (ref.slot for ref in self.updates if ref is not None)

    def slots(self) -> set[int]:
        return {*self.slots_read(), *self.slots_written()}

    def resolve(self, backend: Primitives, arrays: dict[int, Array]) -> list[Any]:
        """The op's arguments."""
        return _resolve(self.args, backend, arrays)

    def run(self, backend: Primitives, arrays: dict[int, Array]) -> None:
        self.compute(backend, arrays)
        self.release(arrays)

    def compute(self, backend: Primitives, arrays: dict[int, Array]) -> None:
        values = getattr(backend, self.op)(*self.resolve(backend, arrays))
        if type(values) is not tuple:
            values = (
                (values,) if self.results or values is not None else (None,) * len(self.updates)
            )
        for slot, value in zip(self.results, values, strict=False):
            if slot is not None:
                arrays[slot] = value
        for ref, value in zip(self.updates, values[len(self.results) :], strict=True):
            if ref is not None and value is not None:
                arrays[ref.slot] = backend.write(arrays[ref.slot], ref.layout, value)

    def release(self, arrays: dict[int, Array]) -> None:
        for slot in self.releases:
            del arrays[slot]


def _resolve(args: Iterable[Any], backend: Primitives, arrays: dict[int, Array]) -> list[Any]:
    resolved = []
    for arg in args:
        if type(arg) is Ref:
            base = arrays[arg.slot]
            arg = base if arg.layout is None else backend.view(base, arg.layout)
        elif type(arg) is list:
            arg = _resolve(arg, backend, arrays)
        resolved.append(arg)
    return resolved


def _with_early_averages(instructions: list[Instruction]) -> list[Instruction]:
    """Moves each average up to the last instruction that uses its arrays, to overlap the rest.

    Averages keep their own order: another rank may be running this step without a program.
    """
    ordered: list[Instruction] = []
    for instruction in instructions:
        place = len(ordered)
        if instruction.op == AVERAGE:
            own = instruction.slots()
            while (
                place
                and ordered[place - 1].op != AVERAGE
                and own.isdisjoint(ordered[place - 1].slots())
            ):
                place -= 1
        ordered.insert(place, instruction)
    return ordered


class Program:
    """A function from argument and state slots to output slots and the new state."""

    def __init__(
        self,
        instructions: list[Instruction],
        arguments: list[int],
        state: list[int],
        outputs: list[int],
        slots: dict[int, Slot] | None = None,
    ) -> None:
        # What each slot holds, for a program that was traced.
        self.slots = slots or {}
        self.instructions = instructions = _with_early_averages(instructions)
        self.arguments, self.state, self.outputs = arguments, state, outputs
        needed_later = {*arguments, *state, *outputs}
        for instruction in reversed(instructions):
            used = instruction.slots()
            instruction.releases = sorted(used - needed_later)
            needed_later |= used

    def bind(self, arguments: list[Array], state: list[Array]) -> dict[int, Array]:
        return dict(zip(self.arguments + self.state, arguments + state, strict=True))
