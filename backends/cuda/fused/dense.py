"""Linear and the activations."""

from typing import Any

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.chains import activation_name
from minitorch_ut.backends.cuda.cublas import NoAlgorithm
from minitorch_ut.backends.cuda.fused.base import FusedOps, can_add_into, has_kernel
from minitorch_ut.backends.cuda.launch import blocks_for, pack_size
from minitorch_ut.backends.dtypes import BFLOAT16
from minitorch_ut.backends.options import known_activation


def _template(x: Array, pack: int, kind: str) -> tuple[Any, ...]:
    return x.dtype, pack, activation_name(known_activation(kind))


class DenseOps(FusedOps):
    def linear(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        activation: str | None,
        residual: Array | None,
    ) -> Arrays:
        """float32, bfloat16"""
        if not (has_kernel(x, weight) and self.multiplies_into(x.dtype, x.dtype)):
            return super().linear(x, weight, bias, activation, residual)
        shape = len(x), weight.shape[1]
        if bias is None and activation is None and residual is None:
            y = self.empty_rows(*shape, x.dtype)
            self.multiply(y, x, weight)
            return y, None

        bias = self.pack_aligned(bias)
        y = self.empty(shape, x.dtype)
        # The library's GELU uses the hardware's rough tanh, which only bfloat16 hides.
        in_epilogue = activation == "gelu" and x.dtype == BFLOAT16 and shape[1] % 8 == 0
        gelu_input = self.empty(shape, x.dtype) if in_epilogue else None
        matrices = self.as_matrices(x), self.as_matrices(weight)
        try:
            self.cublas.matmul(y, *matrices, self.pack_optional(residual), bias, gelu_input)
        except NoAlgorithm:
            return super().linear(x, weight, bias, activation, residual)
        return (y, gelu_input) if in_epilogue else self._activate_output(y, activation)

    def accumulate_matmul(self, total: Array, a: Array, b: Array) -> Array | None:
        """float32, bfloat16"""
        if a.size and b.size and self.multiplies_into(a.dtype, total.dtype):
            for out, left, right in ((total, a, b), (total.T, b.T, a.T)):
                if self.row_pitch(out):
                    self.multiply(out, left, right, out)
                    return None
        return super().accumulate_matmul(total, a, b)

    def accumulate_rows(self, total: Array, rows: Array) -> Array | None:
        """float32, bfloat16"""
        if not (has_kernel(rows) and can_add_into(total)):
            return super().accumulate_rows(total, rows)
        self.sum_rows(total, self.pack(rows))
        return None

    def activation(self, x: Array, kind: str) -> Array:
        """float32, bfloat16"""
        if not has_kernel(x):
            return super().activation(x, kind)
        x, y = self.pack(x), self.empty(x.shape, x.dtype)
        pack = pack_size(x.size, x)
        grid = blocks_for(x.size // pack)
        self.launch("activations.activation", _template(x, pack, kind), grid, (y, x, x.size))
        return y

    def activation_backward(
        self, grad: Array, x: Array, kind: str, bias_grad: Array | None
    ) -> Arrays:
        """float32, bfloat16"""
        if not (has_kernel(x) and can_add_into(bias_grad)):
            return super().activation_backward(grad, x, kind, bias_grad)
        grad, x, dx = self.pack(grad), self.pack(x), self.empty(x.shape, x.dtype)
        pack = pack_size(x.shape[1], grad, x)
        grid = self.column_grid(x, pack)
        with self.column_sums(bias_grad, grid[1]) as sums:
            args = sums, dx, grad, x, *x.shape
            self.launch("activations.activation_backward", _template(x, pack, kind), grid, args)
        return dx, None

    def swiglu(self, x: Array) -> Array:
        """float32, bfloat16"""
        if not has_kernel(x):
            return super().swiglu(x)
        x, half = self.pack(x), x.shape[1] // 2
        y, pack = self.empty((len(x), half), x.dtype), pack_size(half, x)
        grid = blocks_for(y.size // pack)
        self.launch("activations.swiglu", (x.dtype, pack), grid, (y, x, y.size, half))
        return y

    def swiglu_backward(self, grad: Array, x: Array) -> Array:
        """float32, bfloat16"""
        if not has_kernel(x):
            return super().swiglu_backward(grad, x)
        grad, x, dx = self.pack(grad), self.pack(x), self.empty(x.shape, x.dtype)
        pack, args = pack_size(grad.shape[1], grad, x), (dx, grad, x, grad.size, grad.shape[1])
        grid = blocks_for(grad.size // pack)
        self.launch("activations.swiglu_backward", (x.dtype, pack), grid, args)
        return dx
