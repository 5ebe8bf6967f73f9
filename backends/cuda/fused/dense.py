"""Linear as one matmul, whose epilogue adds the bias and the residual and can apply GELU."""

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.cublas import NoAlgorithm
from minitorch_ut.backends.cuda.fused.base import FusedOps, has_kernel
from minitorch_ut.backends.dtypes import HALF_FLOATS, DType
from minitorch_ut.backends.layout import Layout


def _has_gelu(width: int, dtype: DType) -> bool:
    """Whether the epilogue applies GELU. Only a 16-bit result hides its approximate tanh."""
    return dtype in HALF_FLOATS and width % 8 == 0


class DenseOps(FusedOps):
    def absorbs(
        self, op: str, x: Layout, weight: Layout, dtype: DType, activation: str | None
    ) -> bool:
        has_gelu = activation == "gelu" and _has_gelu(weight.shape[1], dtype)
        return op == "linear" and (activation is None or has_gelu)

    def linear(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        activation: str | None,
        residual: Array | None,
    ) -> Arrays:
        """float32, bfloat16, float16"""
        if not (has_kernel(x, weight) and self.multiplies_into(x.dtype, x.dtype)):
            return super().linear(x, weight, bias, activation, residual)
        shape = len(x), weight.shape[1]
        if bias is None and activation is None and residual is None:
            y = self.empty_rows(*shape, x.dtype)
            self.multiply(y, x, weight)
            return y, None

        bias = self.pack_aligned(bias)
        y = self.empty(shape, x.dtype)
        in_epilogue = activation == "gelu" and _has_gelu(shape[1], x.dtype)
        gelu_input = self.empty(shape, x.dtype) if in_epilogue else None
        matrices = self.as_matrices(x), self.as_matrices(weight)
        try:
            self.launch_matmul(y, *matrices, self.pack_optional(residual), bias, gelu_input)
        except NoAlgorithm:
            return super().linear(x, weight, bias, activation, residual)
        return (y, gelu_input) if in_epilogue else self._activate_output(y, activation)

    def accumulate_matmul(self, total: Array, a: Array, b: Array) -> Array | None:
        """float32, bfloat16, float16"""
        if a.size and b.size and self.multiplies_into(a.dtype, total.dtype):
            if total.flags.c_contiguous or self.row_pitch(total):
                self.multiply(total, a, b, total)
                return None
            if self.row_pitch(turned := total.T):
                self.multiply(turned, b.T, a.T, turned)
                return None
        return super().accumulate_matmul(total, a, b)
