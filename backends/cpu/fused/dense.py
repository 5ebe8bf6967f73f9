"""Matrix products, Linear, Embedding and the activations."""

import numpy as np

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cpu.fused.base import (
    NO_MATRIX,
    FusedOps,
    all_float32,
    fused,
    writable_in_place,
)
from minitorch_ut.backends.cpu.primitives import check_range
from minitorch_ut.backends.dtypes import FLOAT32, INT64, DType
from minitorch_ut.backends.layout import leading_dimension
from minitorch_ut.backends.options import known_activation


def _is_matrix(x: Array) -> bool:
    """Whether it is row-major or column-major."""
    strides = tuple(stride // x.itemsize for stride in x.strides)
    return any(leading_dimension(x.shape[::way], strides[::way]) for way in (1, -1))


class DenseOps(FusedOps):
    def _gemm(
        self,
        out: Array,
        a: Array,
        b: Array,
        addend: Array = NO_MATRIX,
        bias: Array = NO_MATRIX,
        relu: bool = False,
    ) -> None:
        matrices = self.as_matrices(a), self.as_matrices(b)
        grid = self.kernels.matmul.piece_grid(*out.shape, len(b))
        with self.kernels.single_threaded:
            self.launch(self.kernels.matmul.shared, out, *matrices, addend, bias, relu, *grid)

    def matmul(self, a: Array, b: Array, dtype: DType) -> Array:
        if not all_float32(a, b):
            return super().matmul(a, b, dtype)
        out = self.empty((*a.shape[:-1], b.shape[-1]), FLOAT32)
        if a.ndim == 2:
            self._gemm(out, a, b)
        else:
            operands = out, self.as_matrices(a), self.as_matrices(b)
            with self.kernels.single_threaded:
                for outer in np.ndindex(a.shape[:-4]):
                    index = (None,) if a.ndim == 3 else outer
                    self.launch(self.kernels.matmul.batched, *(x[index] for x in operands))
        return self.cast(out, dtype)

    def scatter_add(self, table: Array, ids: Array, rows: Array, what: str) -> Array | None:
        if not (writable_in_place(table) and all_float32(rows)):
            return super().scatter_add(table, ids, rows, what)
        self.launch(check_range, ids, len(table), what)
        self.launch(self.kernels.sums.scatter_add, table, self.cast(ids, INT64), self.pack(rows))
        return None

    @fused(lambda x, weight, *_: all_float32(x, weight))
    def linear(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        activation: str | None,
        residual: Array | None,
    ) -> Arrays:
        """float32"""
        y = self.empty((len(x), weight.shape[1]), FLOAT32)
        self._gemm(y, x, weight, self._rows(residual), self._rows(bias), activation == "relu")
        return self._activate_output(y, None if activation == "relu" else activation)

    @fused(lambda total, a, b: all_float32(total, a, b) and _is_matrix(total))
    def accumulate_matmul(self, total: Array, a: Array, b: Array) -> Array | None:
        """float32"""
        if not self.row_pitch(total):
            total, a, b = total.T, b.T, a.T
        self._gemm(total, a, b, total)
        return None

    @fused(lambda total, rows: writable_in_place(total) and all_float32(rows))
    def accumulate_rows(self, total: Array, rows: Array) -> Array | None:
        """float32"""
        self.launch(self.kernels.sums.accumulate_rows, total, self.pack(rows), self._workers(rows))
        return None

    @fused(lambda x, _: all_float32(x))
    def activation(self, x: Array, kind: str) -> Array:
        """float32"""
        y, family = self.empty(x.shape, FLOAT32), self.kernels.activations
        code = family.KINDS[known_activation(kind)]
        self.launch(family.forward, self._flat(y), self._flat(x), code, self._workers(x))
        return y

    @fused(lambda grad, x, kind, sums: all_float32(x) and writable_in_place(sums))
    def activation_backward(
        self, grad: Array, x: Array, kind: str, bias_grad: Array | None
    ) -> Arrays:
        """float32"""
        dx, family = self.empty(x.shape, FLOAT32), self.kernels.activations
        sums = self._flat(bias_grad)
        self.launch(
            family.backward,
            dx,
            self.pack(grad),
            self.pack(x),
            family.KINDS[known_activation(kind)],
            sums,
            self._workers(x),
        )
        return dx, None

    @fused(all_float32)
    def swiglu(self, x: Array) -> Array:
        """float32"""
        y = self.empty((len(x), x.shape[1] // 2), FLOAT32)
        self.launch(self.kernels.activations.swiglu, y, self.pack(x), self._workers(x))
        return y

    @fused(all_float32)
    def swiglu_backward(self, grad: Array, x: Array) -> Array:
        """float32"""
        dx, inputs = self.empty(x.shape, FLOAT32), map(self.pack, (grad, x))
        self.launch(self.kernels.activations.swiglu_backward, dx, *inputs, self._workers(x))
        return dx
