"""Chooses the kernel for a chain of narrow Linears, and knows which chains fit. It needs no GPU.

A chain is a fully fused MLP; kernels/chain.cuh describes it.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

from minitorch_ut.backends.cuda.compiler import C_TYPES
from minitorch_ut.backends.dtypes import BFLOAT16, FLOAT16, FLOAT32, HALF_FLOATS, DType
from minitorch_ut.backends.options import Link

# These must match chain.cuh, fragments.cuh, chain_fma.cu and chain_mma.cu.
MAX_LINKS, TILE_ROWS, SIDE, SPARE = 8, 128, 16, 8
WIDEST = {FLOAT32: 16, BFLOAT16: 128, FLOAT16: 128}
# How many of a thread's 255 registers may hold the values that backward keeps.
REGISTERS = {FLOAT32: 144, BFLOAT16: 204, FLOAT16: 204}
# The names in activations.cuh that differ from Python's.
ACTIVATION_NAMES = {None: "unchanged", "tanh": "tanh_unit"}


def activation_name(activation: str | None) -> str:
    return ACTIVATION_NAMES.get(activation) or str(activation)


class Chain(NamedTuple):
    links: tuple[Link, ...]
    dtype: DType

    @property
    def on_tensor_cores(self) -> bool:
        return self.dtype in HALF_FLOATS

    @property
    def threads(self) -> int:
        return 2 * TILE_ROWS if self.on_tensor_cores else TILE_ROWS

    def kernel(
        self, backward: bool = False, input_grad: bool = True
    ) -> tuple[str, tuple[str, ...]]:
        """The kernel's name as "family.name", and its template arguments."""
        unit, element = ("mma", (C_TYPES[self.dtype],)) if self.on_tensor_cores else ("fma", ())
        template = tuple(
            f"Linear<{x.inputs}, {x.outputs}, {int(x.has_bias)}, {activation_name(x.activation)}>"
            for x in self.links
        )
        if backward:
            return f"chain_{unit}.{unit}_chain_backward", (
                *element,
                str(int(input_grad)),
                *template,
            )
        return f"chain_{unit}.{unit}_chain", element + template

    def padded(self, width: int) -> int:
        """On tensor cores, a width is rounded up to whole 16 x 16 fragments."""
        return -(-width // SIDE) * SIDE if self.on_tensor_cores else width

    def partial_offsets(self) -> list[int]:
        """Where each Linear's gradients start among a block's partial sums, and then their end."""
        sizes = ((1 + self.padded(x.inputs)) * self.padded(x.outputs) for x in self.links)
        return [0, *itertools.accumulate(sizes)]

    def shared_bytes(self, backward: bool) -> int:
        """The dynamic shared memory of a launch: the parameters, and backward's staging buffer."""
        if not self.on_tensor_cores:
            return 0
        sides = [(self.padded(x.inputs), self.padded(x.outputs)) for x in self.links]
        weights = sum(2 * inputs * (outputs + SPARE) + 4 * outputs for inputs, outputs in sides)
        staged = 2 * TILE_ROWS * (max(map(sum, sides)) + 2 * SPARE)
        return weights + staged * backward

    def fits(self, shared_limit: int) -> bool:
        """Whether its backward fits in a thread's registers and a block's shared memory."""
        widest = max(max(x.inputs, x.outputs) for x in self.links)
        if len(self.links) > MAX_LINKS or widest > WIDEST.get(self.dtype, 0):
            return False
        # Backward keeps every Linear's input, two gradients at a time, and the input of each
        # activation other than ReLU.
        kept = [x.inputs for x in self.links] + [widest, widest]
        kept += [x.outputs for x in self.links if x.activation not in (None, "relu")]
        # On tensor cores, four lanes share a row. Each has two rows, at two values to a register.
        registers = sum(map(self.padded, kept)) // (4 if self.on_tensor_cores else 1)
        return registers <= REGISTERS[self.dtype] and self.shared_bytes(True) <= shared_limit


def longest_chain(links: Sequence[Link], dtype: DType, shared_limit: int) -> int:
    """How many of the first `links` fit in one kernel."""
    counts = range(min(len(links), MAX_LINKS), 0, -1)
    return next((n for n in counts if Chain(tuple(links[:n]), dtype).fits(shared_limit)), 0)


def is_quicker(links: Sequence[Link], rows: int) -> bool:
    """Whether a chain beats cuBLASLt over forward and backward together.

    The thresholds come from benchmarks/chains.py on an H100.
    """
    widest = max(max(x.inputs, x.outputs) for x in links)
    if len(links) == 1:
        return widest <= 16 and rows >= 2**10
    is_large, is_deep = rows >= 2**14, len(links) >= 4
    if widest <= 64:
        return widest <= 32 or is_large or is_deep
    return is_large and is_deep and min(links[0].inputs, links[-1].outputs) <= 32
