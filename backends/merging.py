"""Merges the ops of neighbouring layers in a recorded program, to save passes over memory.

A rule starts from one instruction, and pulls a later one that uses its result up into it. So it
serves any model that makes these calls, however its layers are written.
"""

import dataclasses
import itertools
from collections import defaultdict, deque
from collections.abc import Callable, Iterator
from typing import Any

from minitorch_ut.backends.layout import Layout, Shape, packed
from minitorch_ut.backends.program import Instruction, Program, Ref

# How many instructions ahead a rule looks.
REACH = 8
# By op, the place among its arguments of a term that it can add to its result.
ADDENDS = {"linear": 4, "layer_norm_backward": 5}


def merged(program: Program) -> Program:
    merger = _Merger(program)
    merger.apply_rules()
    return Program(merger.done, program.arguments, program.state, program.outputs, program.slots)


class _Merger:
    def __init__(self, program: Program) -> None:
        self.slots, self.outputs = program.slots, set(program.outputs)
        self.done: list[Instruction] = []
        self.ahead = deque(dataclasses.replace(x) for x in program.instructions)
        self.users: dict[int, list[Instruction]] = defaultdict(list)
        for instruction in self.ahead:
            for slot in instruction.slots():
                self.users[slot].append(instruction)

    def apply_rules(self) -> None:
        rules: dict[str, list[Callable[[Instruction], Instruction | None]]] = {
            "linear": [self.with_addition],
            "matmul": [self.with_activation_backward],
            "layer_norm_backward": [self.with_addition, self.with_row_sums],
            "attention_backward": [self.with_row_sums],
        }
        while self.ahead:
            first = self.ahead.popleft()
            for rule in rules.get(first.op, ()):
                first = rule(first) or first
            self.done.append(first)

    def with_addition(self, first: Instruction) -> Instruction | None:
        """A residual connection, forward or backward."""
        place, result = ADDENDS[first.op], _result(first)
        has_activation = first.op == "linear" and first.args[3] is not None
        if first.args[place] is not None or has_activation:
            return None
        shape, dtype = self.slots[result].layout.shape, self.slots[result].dtype
        for later in self.movable("elementwise"):
            name, terms, *dtypes = later.args
            others = [x for x in terms if type(x) is not Ref or x.slot != result]
            if name != "add" or len(others) != 1 or type(other := others[0]) is not Ref:
                continue
            total = _result(later)
            whole = packed(self.slots[total].layout.shape)
            if (
                all(self.layout(x)._replace(offset=0) == whole for x in terms)
                and self.slots[result].layout == packed(shape)
                and whole.size == packed(shape).size
                and {*dtypes, self.slots[other.slot].dtype} == {dtype}
                and other.slot not in first.slots_written()
                and total not in self.outputs
                and self.is_used_once(result)
            ):
                self.take(later)
                self.rename(total, result, whole)
                addend = Ref(other.slot, packed(shape)._replace(offset=self.layout(other).offset))
                args = (*first.args[:place], addend, *first.args[place + 1 :])
                return dataclasses.replace(first, args=args)
        return None

    def with_activation_backward(self, first: Instruction) -> Instruction | None:
        result = _result(first)
        for later in self.movable("activation_backward"):
            grad, x, kind, bias_grad = later.args
            dtypes = {self.slots[ref.slot].dtype for ref in (first.args[0], grad, x)}
            if (
                grad == Ref(result, None)
                and x.slot != result
                and len(dtypes) == 1
                and self.is_used_once(result)
            ):
                again = [each for each in self.movable("activation") if each.args == (x, kind)]
                for each in (later, *again[:1]):
                    self.take(each)
                args = *first.args[:2], x, kind, bool(again), bias_grad
                results = [_result(later), _result(again[0]) if again else None]
                return Instruction("matmul_and_activation_backward", args, results, later.updates)
        return None

    def with_row_sums(self, first: Instruction) -> Instruction | None:
        """The gradient of the bias of the Linear that comes before."""
        result = _result(first)
        shape = self.slots[result].layout.shape
        for later in self.movable("accumulate_rows"):
            total, rows = later.args
            if (
                len(first.results) == 1
                and rows.slot == result
                and self.layout(rows) == packed(_as_rows(shape))
                and total.slot not in first.slots()
            ):
                self.take(later)
                args, updates = (list(first.args), total), first.updates + later.updates
                return Instruction(f"{first.op}_and_sum", args, first.results, updates)
        return None

    def movable(self, op: str) -> Iterator[Instruction]:
        """The coming instructions of `op` that could as well run next."""
        used: set[int] = set()
        written: set[int] = set()
        for later in list(itertools.islice(self.ahead, REACH)):
            reads, writes = later.slots_read(), set(later.slots_written())
            if later.op == op and written.isdisjoint(reads) and used.isdisjoint(writes):
                yield later
            used |= later.slots()
            written |= writes

    def is_used_once(self, slot: int) -> bool:
        """By one instruction, besides the one that makes it."""
        return slot not in self.outputs and len(self.users[slot]) == 2

    def layout(self, ref: Ref) -> Layout:
        return ref.layout or self.slots[ref.slot].layout

    def take(self, instruction: Instruction) -> None:
        del self.ahead[next(i for i, x in enumerate(self.ahead) if x is instruction)]

    def rename(self, old: int, new: int, whole: Layout) -> None:
        def renamed(arg: Any) -> Any:
            if type(arg) is list:
                return [renamed(item) for item in arg]
            return Ref(new, arg.layout or whole) if type(arg) is Ref and arg.slot == old else arg

        for later in self.users[old]:
            later.args, later.updates = tuple(map(renamed, later.args)), renamed(later.updates)


def _result(instruction: Instruction) -> int:
    slot = instruction.results[0]
    assert slot is not None
    return slot


def _as_rows(shape: Shape) -> Shape:
    """Attention's [batch, length, heads, head width] has a row for each token."""
    return shape if len(shape) == 2 else (shape[0] * shape[1], shape[2] * shape[3])
