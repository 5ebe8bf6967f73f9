"""Def-use chains: which instructions make, read and write each slot."""

import bisect
from collections import defaultdict
from collections.abc import Iterable

from minitorch_ut.backends.program import Program


class Usage:
    """It names each instruction by its position in the program."""

    def __init__(self, program: Program) -> None:
        self.instructions, self.outputs = program.instructions, set(program.outputs)
        self.producer: dict[int, int] = {}
        self.readers: dict[int, list[int]] = defaultdict(list)
        self.writers: dict[int, list[int]] = defaultdict(list)
        for position, instruction in enumerate(program.instructions):
            for slot in instruction.results:
                if slot is not None:
                    self.producer[slot] = position
            for slot in set(instruction.slots_read()):
                self.readers[slot].append(position)
            if instruction.updates:
                for slot in {ref.slot for ref in instruction.updates if ref is not None}:
                    self.writers[slot].append(position)

    def is_value(self, slot: int) -> bool:
        """Whether the program makes it and never changes it."""
        return slot in self.producer and not self.writers[slot]

    def only_reader(self, slot: int) -> int | None:
        """The one instruction that reads a value, if it has just one and is not an output."""
        alone = self.is_value(slot) and len(self.readers[slot]) == 1 and slot not in self.outputs
        return self.readers[slot][0] if alone else None

    def version(self, slot: int, position: int) -> int:
        """How many times it was written before the instruction at `position`."""
        return bisect.bisect_left(self.writers[slot], position)

    def unchanged(self, slots: Iterable[int], start: int, end: int) -> bool:
        """Whether the instructions at `start` and at `end` would read the same from them."""
        return all(self.version(slot, start) == self.version(slot, end) for slot in slots)
