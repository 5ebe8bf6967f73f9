"""Chains of narrow Linears as one kernel, by kernels/chain_fma.cu and chain_mma.cu."""

import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.chains import (
    MAX_LINKS,
    TILE_ROWS,
    WIDEST,
    Chain,
    is_quicker,
    longest_chain,
)
from minitorch_ut.backends.cuda.fused.base import FusedOps, can_add_into
from minitorch_ut.backends.cuda.launch import WARP, address, blocks_for
from minitorch_ut.backends.dtypes import FLOAT16, FLOAT32, DType
from minitorch_ut.backends.options import ACTIVATIONS, Link

# `Link` and `Pass` of chain.cuh.
LINK, PASS = struct.Struct("=4Q4i"), struct.Struct("=3QqQq")


def _links(chain: Chain, *lists: Sequence[Array | None]) -> bytes:
    """Packs `Chain` of chain.cuh, from the weights, the biases and the gradients of each."""
    packed = b"".join(
        LINK.pack(*map(address, arrays), x.inputs, x.outputs, offset, chain.padded(x.outputs))
        for x, offset, *arrays in zip(chain.links, chain.partial_offsets(), *lists, strict=False)
    )
    return packed.ljust(MAX_LINKS * LINK.size, b"\0")


class ChainOps(FusedOps):
    widest_chain = max(WIDEST.values())

    def _longest_chain(self, links: Sequence[Link], dtype: DType, rows: int) -> int:
        # The composite refuses an unknown activation by name.
        is_known = all(link.activation in (None, *ACTIVATIONS) for link in links)
        # Volta's tensor cores lack the instructions of fragments.cuh.
        has_mma = self.capability >= 75 if dtype == FLOAT16 else self.multiplies_into(dtype, dtype)
        if rows == 0 or not (is_known and has_mma):
            return 0
        return longest_chain(links, dtype, self.card.shared_bytes)

    def chain_length(self, links: Sequence[Link], dtype: DType, rows: int) -> int:
        count = self._longest_chain(links, dtype, rows)
        return count if count and is_quicker(links[:count], rows) else 0

    def _resident_blocks(
        self, chain: Chain, kernel: tuple[str, Any], backward: bool, rows: int
    ) -> int:
        """A persistent grid: as many blocks as the GPU holds, up to one for each tile."""
        each = self.launch.blocks_at_once(*kernel, chain.threads, chain.shared_bytes(backward))
        return min(blocks_for(rows, TILE_ROWS), each * self.processors)

    def linear_chain(
        self, x: Array, weights: list[Array], biases: list[Array | None], links: tuple[Link, ...]
    ) -> Array:
        """float32 to 16 wide, bfloat16 and float16 to 128"""
        if self._longest_chain(links, x.dtype, len(x)) < len(links):
            return super().linear_chain(x, weights, biases, links)
        chain, none = Chain(links, x.dtype), [None] * len(links)
        x, *weights = map(self.pack_aligned, (x, *weights))
        biases = list(map(self.pack_aligned, biases))
        y, kernel = self.empty((len(x), links[-1].outputs), x.dtype), chain.kernel()
        if chain.on_tensor_cores:
            grid = self._resident_blocks(chain, kernel, False, len(x))
        else:
            grid = blocks_for(len(x), TILE_ROWS)
        args = y, x, len(x), _links(chain, weights, biases, none, none)
        self.launch(*kernel, grid, args, chain.threads, chain.shared_bytes(False))
        return y

    def linear_chain_backward(
        self,
        grad: Array,
        x: Array,
        weights: list[Array],
        biases: list[Array | None],
        links: tuple[Link, ...],
        weight_grads: list[Array | None],
        bias_grads: list[Array | None],
        input_grad: bool,
    ) -> Arrays:
        """float32 to 16 wide, bfloat16 and float16 to 128"""
        totals = weight_grads + bias_grads
        if not can_add_into(*totals) or self._longest_chain(links, x.dtype, len(x)) < len(links):
            return super().linear_chain_backward(
                grad, x, weights, biases, links, weight_grads, bias_grads, input_grad
            )
        chain = Chain(links, x.dtype)
        grad, x, *weights = map(self.pack_aligned, (grad, x, *weights))
        biases = list(map(self.pack_aligned, biases))
        table, kernel = (
            _links(chain, weights, biases, weight_grads, bias_grads),
            chain.kernel(True, input_grad),
        )
        grid, offsets = self._resident_blocks(chain, kernel, True, len(x)), chain.partial_offsets()
        partials = self.empty((grid, offsets[-1]), FLOAT32)
        dx = self.empty(x.shape, x.dtype) if input_grad else None
        moved = PASS.pack(*map(address, (dx, grad, x)), len(x), address(partials), offsets[-1])
        self.launch(*kernel, grid, (moved, table), chain.threads, chain.shared_bytes(True))
        places_grid = blocks_for(int(np.diff(offsets).max()), WARP), len(links)
        self.launch("chain_sums.sum_partials", (), places_grid, (table, partials, *partials.shape))
        return dx, *[None] * len(totals)
