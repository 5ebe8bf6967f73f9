"""Matrix products, Linear, Embedding and the activations."""

import numpy as np

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cpu.fused.base import FusedOps, all_float32, writable_in_place
from minitorch_ut.backends.cpu.primitives import check_range
from minitorch_ut.backends.dtypes import FLOAT32, INT64, DType


class DenseOps(FusedOps):
    def _gemm(self, out: Array, a: Array, b: Array, keep: float) -> None:
        grid = self.kernels.matmul.tile_grid(*out.shape, a.shape[1])
        with self.kernels.single_threaded:
            self.kernels.matmul.tiled(out, self.as_matrices(a), self.as_matrices(b), keep, *grid)

    def matmul(self, a: Array, b: Array, dtype: DType) -> Array:
        if not all_float32(a, b):
            return super().matmul(a, b, dtype)
        out = self.empty((*a.shape[:-1], b.shape[-1]), FLOAT32)
        if a.ndim == 2:
            self._gemm(out, a, b, 0)
        else:
            operands = out, self.as_matrices(a), self.as_matrices(b)
            with self.kernels.single_threaded:
                for outer in np.ndindex(a.shape[:-4]):
                    index = (None,) if a.ndim == 3 else outer
                    self.kernels.matmul.batched(*(x[index] for x in operands))
        return self.cast(out, dtype)

    def scatter_add(self, table: Array, ids: Array, rows: Array, what: str) -> Array | None:
        if not (writable_in_place(table) and all_float32(rows)):
            return super().scatter_add(table, ids, rows, what)
        check_range(ids, len(table), what)
        self.kernels.sums.scatter_add(table, self.cast(ids, INT64), self.pack(rows))
        return None

    def linear(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        activation: str | None,
        residual: Array | None,
    ) -> Arrays:
        """float32"""
        if (bias is None and residual is None) or not all_float32(x, weight):
            return super().linear(x, weight, bias, activation, residual)
        y = self.empty((len(x), weight.shape[1]), FLOAT32)
        matrices = self.as_matrices(x), self.as_matrices(weight)
        terms = self._bias(bias, y.shape[1]), self._rows(residual)
        grid = self.kernels.matmul.tile_grid(*y.shape, len(weight))
        with self.kernels.single_threaded:
            self.kernels.matmul.tiled_linear(y, *matrices, *terms, *grid)
        return self._activate_output(y, activation)

    def accumulate_matmul(self, total: Array, a: Array, b: Array) -> Array | None:
        """float32"""
        if all_float32(total, a, b):
            for out, left, right in ((total, a, b), (total.T, b.T, a.T)):
                if self.row_pitch(out):
                    self._gemm(out, left, right, 1)
                    return None
        return super().accumulate_matmul(total, a, b)

    def accumulate_rows(self, total: Array, rows: Array) -> Array | None:
        """float32"""
        if not (writable_in_place(total) and all_float32(rows)):
            return super().accumulate_rows(total, rows)
        self.kernels.sums.accumulate_rows(total, self.pack(rows), self._workers(rows))
        return None

    def activation(self, x: Array, kind: str) -> Array:
        """float32"""
        if not all_float32(x):
            return super().activation(x, kind)
        y, family = self.empty(x.shape, FLOAT32), self.kernels.activations
        family.forward(self._flat(y), self._flat(x), family.KINDS[kind], self._workers(x))
        return y

    def activation_backward(
        self, grad: Array, x: Array, kind: str, bias_grad: Array | None
    ) -> Arrays:
        """float32"""
        if not (all_float32(x) and writable_in_place(bias_grad)):
            return super().activation_backward(grad, x, kind, bias_grad)
        dx, family = self.empty(x.shape, FLOAT32), self.kernels.activations
        sums = self._flat(bias_grad)
        family.backward(
            dx, self.pack(grad), self.pack(x), family.KINDS[kind], sums, self._workers(x)
        )
        return dx, None
