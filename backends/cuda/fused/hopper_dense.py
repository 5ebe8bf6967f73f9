"""Large Linears with their activation in the same kernel, by kernels/hopper_dense.cu."""

import struct
from typing import Any

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.chains import activation_name
from minitorch_ut.backends.cuda.fused.base import can_add_into
from minitorch_ut.backends.cuda.fused.dense import DenseOps
from minitorch_ut.backends.cuda.launch import blocks_for
from minitorch_ut.backends.cuda.tensor_maps import (
    BOX_BYTES,
    GROUP,
    has_aligned_rows,
    struct_of_maps,
)
from minitorch_ut.backends.dtypes import BFLOAT16
from minitorch_ut.backends.options import known_activation
from minitorch_ut.backends.settings import settings

# As in the kernels.
PATCH, PAIR, SHARED_BYTES = 128, 2, 28 * BOX_BYTES + 1024
# An activation this large is worth the time that backward's kernel takes to store it again.
RECOMPUTED_BYTES = 64 << 20
# With no activation, it beats cuBLASLt only from this many outputs for each input.
MIN_WIDENING = 2


class HopperDenseOps(DenseOps):
    def linear(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        activation: str | None,
        residual: Array | None,
    ) -> Arrays:
        """float32, bfloat16"""
        widens = residual is None and weight.shape[1] >= MIN_WIDENING * len(weight)
        if not ((activation or widens) and self._suits_patches(x, weight, weight.shape[1])):
            return super().linear(x, weight, bias, activation, residual)
        y, bias = self.empty((len(x), weight.shape[1]), BFLOAT16), self.pack_aligned(bias)
        kept = None if activation in (None, "relu") else self.empty(y.shape, BFLOAT16)
        self._launch_patches("linear_activation", activation, (x, weight, y, kept, None), bias)
        return y, kept

    def matmul_and_activation_backward(
        self, a: Array, b: Array, x: Array, kind: str, recomputes: bool, bias_grad: Array | None
    ) -> Arrays:
        """large bfloat16, on sm_90"""
        adds = bias_grad is None or (can_add_into(bias_grad) and not settings.deterministic)
        if not (adds and self._suits_patches(a, b.T, x.shape[1]) and has_aligned_rows(x)):
            return super().matmul_and_activation_backward(a, b, x, kind, recomputes, bias_grad)
        dx = self.empty(x.shape, BFLOAT16)
        y = self.empty(x.shape, BFLOAT16) if recomputes else None
        self._launch_patches("linear_activation_backward", kind, (a, b.T, dx, y, x), bias_grad)
        return dx, y, None

    def recomputes_activation(self, y: Array) -> bool:
        return bool(self.capability == 90 and y.dtype == BFLOAT16 and y.nbytes >= RECOMPUTED_BYTES)

    def _suits_patches(self, rows: Array, weights: Array, width: int) -> bool:
        """With fewer patches than multiprocessors, cuBLASLt's smaller ones are quicker."""
        return bool(
            self.capability == 90
            and len(rows) * width >= self.processors * PATCH * PATCH
            and rows.dtype == BFLOAT16
            and rows.size
            and len(rows) < 2**30
            and width >= PATCH
            and width % 8 == 0
            and has_aligned_rows(rows)
            and has_aligned_rows(weights)
        )

    def _launch_patches(
        self, name: str, kind: str | None, arrays: tuple[Any, ...], bias: Array | None
    ) -> None:
        """`arrays` are those of `Product`. The last two may be absent."""
        rows, _, result, extra, _ = arrays
        sizes = struct.pack("=3i", *rows.shape, result.shape[1])
        product = struct_of_maps([result if x is None else x for x in arrays], sizes)
        pairs = blocks_for(len(rows), PAIR * PATCH) * blocks_for(result.shape[1], PATCH)
        grid = PAIR * min(pairs, self.processors // PAIR)
        template = (
            activation_name(None if kind is None else known_activation(kind)),
            1 if extra is None else 2,
        )
        self.launch(
            f"hopper_dense.{name}", template, grid, (product, bias), 3 * GROUP, SHARED_BYTES
        )
