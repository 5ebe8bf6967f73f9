"""The gradient norm, SGD and AdamW, over up to 64 parameters a launch."""

import itertools
from collections.abc import Iterator
from typing import Any

import numpy as np

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.fused.base import FusedOps
from minitorch_ut.backends.cuda.launch import WIDE_BLOCK, address, blocks_for
from minitorch_ut.backends.dtypes import FLOAT32
from minitorch_ut.backends.layout import Shape
from minitorch_ut.backends.options import AdamWOptions, SgdOptions

# As in optimizers.cu.
MAX_TENSORS, CHUNK = 64, 4096
TENSOR = np.dtype([("arrays", "u8", 5), ("size", "i8"), ("first_block", "i4"), ("position", "i4")])


def _tables(
    grads: list[Array], *others: list[Any], positions: Shape = ()
) -> Iterator[tuple[Any, int]]:
    """Each launch's `Tensors` and number of blocks. `others` follow the order of its fields."""
    for start in range(0, len(grads), MAX_TENSORS):
        part = slice(start, start + MAX_TENSORS)
        sizes = [grad.size for grad in grads[part]]
        firsts = [0, *itertools.accumulate(blocks_for(size, CHUNK) for size in sizes)]
        table = np.zeros(MAX_TENSORS, TENSOR)
        table["first_block"] = firsts[-1]
        used = table[: len(sizes)]
        used["size"], used["first_block"], used["position"] = (
            sizes,
            firsts[:-1],
            positions[part] or 0,
        )
        for field, arrays in enumerate((grads, *others)):
            used["arrays"][:, field] = [address(x) for x in arrays[part]]
        yield table.view(np.uint8).view(f"V{table.nbytes}"), firsts[-1]


class OptimizerOps(FusedOps):
    def begin_step(self, grads: list[Array], counts: Array, active: Array) -> Arrays:
        """float32 masters"""
        if grads[0].dtype != FLOAT32:
            return super().begin_step(grads, counts, active)
        tables = list(_tables(grads))
        partials, done = self.empty((sum(grid for _, grid in tables),), FLOAT32), 0
        for table, grid in tables:
            self.launch("optimizers.square_sums", (), grid, (partials[done:], table))
            done += grid
        norm = self.empty((), FLOAT32)
        args = norm, counts, active, len(counts), partials, len(partials)
        self.launch("optimizers.begin_step", (), 1, args, WIDE_BLOCK)
        return norm, None

    def sgd(
        self,
        weights: list[Array],
        rounded: list[Array | None],
        grads: list[Array],
        velocities: list[Array | None],
        lr: Array,
        norm: Array,
        options: SgdOptions,
    ) -> Arrays:
        """float32 masters"""
        if grads[0].dtype != FLOAT32:
            return super().sgd(weights, rounded, grads, velocities, lr, norm, options)
        for table, grid in _tables(grads, weights, rounded, velocities):
            self.launch("optimizers.sgd", (), grid, (table, lr, norm, *options))
        return (None,) * (4 * len(weights))

    def adamw(
        self,
        weights: list[Array],
        rounded: list[Array | None],
        grads: list[Array],
        means: list[Array],
        squares: list[Array],
        counts: Array,
        positions: Shape,
        lr: Array,
        norm: Array,
        options: AdamWOptions,
    ) -> Arrays:
        """float32 masters"""
        if grads[0].dtype != FLOAT32:
            return super().adamw(
                weights, rounded, grads, means, squares, counts, positions, lr, norm, options
            )
        gains = options._replace(beta1=1 - options.beta1, beta2=1 - options.beta2)
        for table, grid in _tables(grads, weights, rounded, means, squares, positions=positions):
            self.launch("optimizers.adamw", (), grid, (table, counts, lr, norm, *gains))
        return (None,) * (5 * len(weights))
