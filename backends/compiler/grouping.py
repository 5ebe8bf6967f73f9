"""Fuses loops that use the same arrays, so that values pass between them in registers.

Inlining has already fused each unstored value into its readers. This pass fuses the loops that are
left, such as a norm's sum along a row and the loop that divides by it. Between two library kernels,
each loop moves up as far as its dependences allow, and is fused with a loop there if their axes can
be aligned. Then each store that nothing reads any longer is dropped.
"""

import dataclasses
import itertools

from minitorch_ut.backends.compiler.inlining import instruction_of
from minitorch_ut.backends.compiler.loops import Loop, Nodes, Place, aligned, appended
from minitorch_ut.backends.composite import Backend
from minitorch_ut.backends.dtypes import HALF_FLOATS
from minitorch_ut.backends.group import MAX_ACCESSES, MAX_NODES, REDUCTIONS, Node
from minitorch_ut.backends.program import Instruction, Program

# How many earlier loops are tried as partners.
LOOK_BACK = 16
# A loop up to this size spends most of its time on being launched.
MAX_SMALL_POINTS = 1 << 16
# Each of these takes registers for the whole of a row.
MAX_FULL_PLACES, MAX_COLUMN_REDUCTIONS = 14, 4


def grouped(program: Program, target: Backend) -> Program:
    instructions: list[Instruction] = []
    for are_loops, run in itertools.groupby(program.instructions, lambda x: x.op == "loop"):
        if not are_loops:
            instructions += run
            continue
        loops: list[Loop] = []
        for instruction in run:
            _insert(program, loops, instruction.args[0], len(loops))
        instructions += map(instruction_of, loops)
    return without_dead_stores(program.having(instructions))


def without_dead_stores(program: Program) -> Program:
    needed, kept = {*program.outputs, *program.state}, []
    for instruction in reversed(program.instructions):
        if instruction.op == "loop":
            loop: Loop = instruction.args[0]
            writes = tuple(write for write in loop.writes if write.place.slot in needed)
            if not writes:
                continue
            loop = dataclasses.replace(loop, writes=writes).trimmed()
            instruction = instruction_of(loop.merged())
        needed |= instruction.slots()
        kept.append(instruction)
    return program.having(kept[::-1])


def _insert(program: Program, loops: list[Loop], loop: Loop, position: int) -> None:
    """Puts `loop` at `position`, or fuses it with an earlier one, which may then move up too."""
    partners: list[int] = []
    for earlier in reversed(range(max(position - LOOK_BACK, 0), position)):
        if _depends_on(loop, loops[earlier]):
            partners.insert(0, earlier)
            break
        if _share_work(loop, loops[earlier]):
            partners.append(earlier)
    for earlier in partners:
        if (both := fused(program, loops[earlier], loop)) is not None:
            del loops[earlier]
            _insert(program, loops, both, earlier)
            return
    loops.insert(position, loop)


def _slots(loop: Loop) -> tuple[set[int | None], set[int | None]]:
    return {place.slot for place in loop.loads()}, {write.place.slot for write in loop.writes}


def _depends_on(later: Loop, earlier: Loop) -> bool:
    (reads, writes), (earlier_reads, earlier_writes) = _slots(later), _slots(earlier)
    return bool(earlier_writes & (reads | writes) or writes & earlier_reads)


def _share_work(first: Loop, second: Loop) -> bool:
    """Whether fusion saves a pass over an array that both read, or for small loops, a launch."""
    if max(first.size, second.size) <= MAX_SMALL_POINTS:
        return not _slots(first)[0].isdisjoint(_slots(second)[0])
    full = [{x.slot for x in y.loads() if y.touched(x) == y.size} for y in (first, second)]
    return first.size == second.size and not full[0].isdisjoint(full[1])


def fused(program: Program, first: Loop, second: Loop) -> Loop | None:
    """One loop with the effect of both, if there is one."""
    own = [write.place for write in first.writes] + first.loads()
    pairs = [(a, b) for a, b in itertools.product(own, second.places()) if a.slot == b.slot]
    # The best guide to how the axes match is an array that `first` writes, and then a large one.
    written = _slots(first)[1]
    pairs.sort(key=lambda pair: (pair[0].slot not in written, -first.touched(pair[0])))
    for shared in [*pairs[:3], None]:
        loops = aligned(first, second, shared)
        if loops is not None and (both := _fused_bodies(program, *loops)) is not None:
            return both.merged()
    return None


def _fused_bodies(program: Program, first: Loop, second: Loop) -> Loop | None:
    """Fuses loops over the same axes. What `first` stores is forwarded to the loads of `second`.

    In the result, a point makes all its loads before any store, and points may run in any order.
    """
    nodes = Nodes()
    positions = nodes.extend(first.nodes)
    writes = [write._replace(node=positions[write.node]) for write in first.writes]
    forwarded: dict[Place, int] = {}
    for load, (value, place, how) in itertools.product(second.loads(), writes):
        if load == place and how == "write":
            assert place.slot is not None
            dtype = program.slots[place.slot].dtype
            rounds = dtype in HALF_FLOATS
            forwarded[load] = nodes.add(Node("copy", dtype, (value,))) if rounds else value
        elif load.slot == place.slot and not (how == "write" and first.are_disjoint([load, place])):
            return None
    for new, old in itertools.product(second.writes, list(writes)):
        if new.place.slot == old.place.slot:
            if {new.how, old.how} != {"write"}:
                return None
            if new.place == old.place:
                writes.remove(old)
            elif not first.are_disjoint([new.place, old.place]):
                return None

    both = appended(first, second, nodes, forwarded)
    counts = {x.partials for x in (first, second) if any(y.how in REDUCTIONS for y in x.writes)}
    both = dataclasses.replace(
        both, writes=(*writes, *both.writes), partials=max(counts, default=1)
    )
    return both if len(counts) < 2 and _is_race_free(both) and _fits_registers(both) else None


def _is_race_free(loop: Loop) -> bool:
    """Whether no point can store what another has yet to load."""
    is_by_rows = all(x.how == "write" and 0 in x.place.strides for x in loop.writes)
    for load, (_, place, how) in itertools.product(loop.loads(), loop.writes):
        if load.slot == place.slot:
            # With one store for a whole row, nothing but such stores may depend on the old value.
            is_own = load == place and (0 not in place.strides or is_by_rows)
            if how != "write" or not (is_own or loop.are_disjoint([load, place])):
                return False
    return True


def _fits_registers(loop: Loop) -> bool:
    places = loop.places()
    return (
        len(loop.nodes) <= MAX_NODES
        and len(places) <= MAX_ACCESSES
        and sum(loop.touched(place) == loop.size for place in places) <= MAX_FULL_PLACES
        and sum(write.how != "write" for write in loop.writes) <= MAX_COLUMN_REDUCTIONS
    )
