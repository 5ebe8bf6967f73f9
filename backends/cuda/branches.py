"""Parallel branches of a CUDA graph, for kernels whose results are not needed soon.

While a graph is captured, work on another stream becomes a branch of it, and events become its
edges. So a weight's gradient, or NCCL's all-reduce, can overlap with the rest of backward.
"""

import itertools
from dataclasses import dataclass

import cupy

from minitorch_ut.backends.contract import Array, Primitives
from minitorch_ut.backends.program import AVERAGE, Instruction

# These ops may write only to state, such as a gradient buffer that nothing reads until the
# optimizer runs. If they read no more than so many bytes, they leave much of the GPU idle, so they
# go on a branch. A weight's gradient has few tiles, so it leaves some idle at larger sizes too.
BRANCHING_BYTES = {
    **dict.fromkeys(("accumulate_rows", "scatter_add", "group"), 4 << 20),
    "accumulate_conv": 40 << 20,
    "accumulate_matmul": 96 << 20,
}
STREAMS = 3
# The memory that a branch reads cannot be reused until the branch rejoins. These limit how much.
MAX_OPEN, MAX_HELD_BYTES = 3, 96 << 20


@dataclass(eq=False)
class Branch:
    """An instruction on a side stream, which the main stream has not yet waited for."""

    done: cupy.cuda.Event
    reads: set[int]
    writes: set[int]
    arrays: list[Array]
    held_bytes: int


class Branches:
    """Runs each instruction on the capturing stream or a side stream, keeping its dependencies."""

    def __init__(self, backend: Primitives, main: cupy.cuda.Stream, state: set[int]) -> None:
        self.backend, self.main, self.state = backend, main, state
        self.turns = itertools.cycle([cupy.cuda.Stream(non_blocking=True) for _ in range(STREAMS)])
        # NCCL has a stream to itself.
        self.network = cupy.cuda.Stream(non_blocking=True)
        self.open: list[Branch] = []

    def run(self, instruction: Instruction, arrays: dict[int, Array]) -> None:
        used, writes = instruction.slots(), set(instruction.slots_written())
        # These branches must finish first: one of the two writes what the other uses.
        earlier = [x for x in self.open if x.writes & used or x.reads & writes]
        size = sum(arrays[slot].nbytes for slot in used - writes)
        is_aside = writes <= self.state and size <= BRANCHING_BYTES.get(instruction.op, -1)
        if instruction.op != AVERAGE and not is_aside:
            self.join(earlier)
            instruction.run(self.backend, arrays)
            return
        holding = [x for x in self.open if x.held_bytes]
        while (
            len(holding) >= MAX_OPEN or sum(x.held_bytes for x in holding) + size > MAX_HELD_BYTES
        ):
            self.join([holding.pop(0)])
        stream = self.network if instruction.op == AVERAGE else next(self.turns)
        for event in (self.main.record(), *(x.done for x in earlier)):
            stream.wait_event(event)
        held = [arrays[slot] for slot in used]
        try:
            with stream:
                instruction.run(self.backend, arrays)
        finally:
            self.open.append(Branch(stream.record(), used, writes, held, size))

    def join(self, branches: list[Branch]) -> None:
        """Makes the main stream wait for these branches."""
        for branch in branches:
            self.main.wait_event(branch.done)
        self.open = [x for x in self.open if x not in branches]
