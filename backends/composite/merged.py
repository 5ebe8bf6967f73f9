"""Neighbouring ops as one, which only `merging.py` asks for."""

import math
from typing import Any

from minitorch_ut.backends.composite.attention import AttentionOps
from minitorch_ut.backends.composite.base import Arrays, coarse
from minitorch_ut.backends.composite.dense import DenseOps
from minitorch_ut.backends.composite.normalization import NormalizationOps
from minitorch_ut.backends.contract import Array


class MergedOps(AttentionOps, DenseOps, NormalizationOps):
    @coarse
    def matmul_and_activation_backward(
        self, a: Array, b: Array, x: Array, kind: str, recomputes: bool, bias_grad: Array | None
    ) -> Arrays:
        """`activation_backward` of `a @ b`; and if it `recomputes`, the activation of `x`."""
        grad = self.matmul(a, b, self.dtype_of(x))
        dx, summed = self.activation_backward(grad, x, kind, bias_grad)
        return dx, self.activation(x, kind) if recomputes else None, summed

    def recomputes_activation(self, y: Array) -> bool:
        """Whether a Linear should let go of this input, as the op above gives it again cheaply."""
        return False

    @coarse
    def layer_norm_backward_and_sum(self, inputs: list[Any], total: Array) -> Arrays:
        """`layer_norm_backward(*inputs)`, which also adds its result's rows to `total`."""
        return self._and_sum(self.layer_norm_backward(*inputs), total)

    @coarse
    def attention_backward_and_sum(self, inputs: list[Any], total: Array) -> Arrays:
        """The same for a joined `attention_backward`, with a row for each token."""
        return self._and_sum(self.attention_backward(*inputs), total)

    def _and_sum(self, results: Arrays, total: Array) -> Arrays:
        dx: Array = results[0]
        rows = dx if dx.ndim == 2 else dx.reshape(math.prod(dx.shape[:2]), len(total))
        return *results, self.accumulate_rows(total, rows)
