"""Removes work that need not be done, in three steps.

1. Dead-code elimination drops each op whose results nothing uses.
2. Copy propagation makes the readers of a needless copy read its source.
3. Common-subexpression elimination computes a repeated result, such as a mask, only once.
"""

import functools
from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np

from minitorch_ut.backends.compiler.ops import OPS, Kind, arguments_of
from minitorch_ut.backends.compiler.usage import Usage
from minitorch_ut.backends.composite import Backend
from minitorch_ut.backends.dtypes import FLOATS
from minitorch_ut.backends.program import Instruction, Program, Ref

# A float result up to this size is worth keeping for a repeat, if it comes from state alone.
MAX_KEPT_BYTES = 1 << 20
# A source up to this size may be kept alive for the sake of a view of a part of it.
SMALL_BYTES = 4096

# The slot that replaces a removed one, and the offset in it at which the removed one starts.
Source = tuple[int, int]


def pruned(program: Program, target: Backend) -> Program:
    return without_common_subexpressions(without_copies(without_dead_code(program)))


def without_dead_code(program: Program) -> Program:
    needed, kept = {*program.outputs, *program.state}, []
    for instruction in reversed(program.instructions):
        has_effect = OPS[instruction.op].kind is Kind.CHECKED or any(instruction.updates)
        if has_effect or not needed.isdisjoint(instruction.results):
            needed |= instruction.slots()
            kept.append(instruction)
    return program.having(kept[::-1])


def without_copies(program: Program) -> Program:
    """A copy of a packed array is a view of it, unless one of the two changes."""
    usage, slots = Usage(program), program.slots
    sources: dict[int, Source] = {}
    shared: set[int] = set()
    kept = []
    for position, instruction in enumerate(program.instructions):
        if instruction.op == "copy":
            ref, slot = arguments_of(instruction).x, instruction.result
            layout, (source, start) = program.layout(ref), sources.get(ref.slot, (ref.slot, 0))
            whole, own = slots[source], slots[slot]
            is_alone = usage.only_reader(ref.slot) == position and source not in shared
            if usage.is_value(slot) and slot not in usage.outputs:
                # A view of a part would keep all of its source alive.
                wastes_little = whole.nbytes <= max(own.nbytes, SMALL_BYTES)
                is_given = source not in usage.producer
                may_share = not usage.writers[ref.slot] and (wastes_little or is_given)
            else:
                # A copy that is written or returned needs its memory to itself.
                may_share = is_alone and whole == own
            if may_share and whole.dtype == own.dtype and layout.is_packed and own.layout.is_packed:
                sources[slot] = source, start + layout.offset
                if not is_alone:
                    shared.add(source)
                continue
        kept.append(instruction)
    return _renamed(program, kept, sources)


def without_common_subexpressions(program: Program) -> Program:
    usage, state = Usage(program), set(program.state)
    earlier: dict[Hashable, Instruction] = {}
    sources: dict[int, Source] = {}
    kept = []
    for position, instruction in enumerate(program.instructions):
        results = instruction.slots_made()
        if any(instruction.updates) or not all(
            usage.is_value(slot) and slot not in usage.outputs for slot in results
        ):
            kept.append(instruction)
            continue
        same = _with_sources(program, sources, instruction)
        versions = [usage.version(slot, position) for slot in same.slots_read()]
        key = same.op, _as_key(same.args), *versions
        # `Recompute` repeats work on purpose, to save memory. So the first result is reused only
        # if it is cheap to keep, or is still alive here anyway.
        if (first := earlier.get(key)) is not None and (
            _is_cheap_to_keep(program, state, same)
            or all(max(usage.readers[x], default=0) > position for x in first.slots_made())
        ):
            sources |= {x: (y, 0) for x, y in zip(results, first.slots_made(), strict=True)}
        else:
            earlier[key] = instruction
            kept.append(instruction)
    return _renamed(program, kept, sources)


def _as_key(args: Sequence[Any]) -> Hashable:
    """Plain values become text, where 1 and 1.0 differ, and so do 0.0 and -0.0."""
    return tuple(
        [
            x if isinstance(x, (Ref, np.dtype)) else _as_key(x) if type(x) is list else repr(x)
            for x in args
        ]
    )


def _is_cheap_to_keep(program: Program, state: set[int], instruction: Instruction) -> bool:
    results = instruction.slots_made()
    floats = {slot for slot in instruction.slots() if program.slots[slot].dtype in FLOATS}
    is_small = sum(program.slots[slot].nbytes for slot in results) <= MAX_KEPT_BYTES
    return not floats or (is_small and floats.difference(results) <= state)


def _with_sources(program: Program, sources: dict[int, Source], old: Instruction) -> Instruction:
    if not sources or sources.keys().isdisjoint(old.slots()):
        return old
    return old.with_refs(functools.partial(_renamed_ref, program, sources))


def _renamed_ref(program: Program, sources: dict[int, Source], ref: Ref) -> Ref:
    if ref.slot not in sources:
        return ref
    (source, start), layout = sources[ref.slot], program.layout(ref)
    layout = layout._replace(offset=layout.offset + start)
    return Ref(source, None if layout == program.slots[source].layout else layout)


def _renamed(program: Program, kept: list[Instruction], sources: dict[int, Source]) -> Program:
    outputs = [_renamed_ref(program, sources, Ref(slot, None)).slot for slot in program.outputs]
    return program.having([_with_sources(program, sources, x) for x in kept], outputs=outputs)
