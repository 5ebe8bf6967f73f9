"""Linear, and the sums that make its gradients."""

from minitorch_ut.backends.composite.activations import ActivationOps
from minitorch_ut.backends.composite.base import Arrays, coarse
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.dtypes import arithmetic_dtype


class DenseOps(ActivationOps):
    @coarse
    def linear(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        activation: str | None,
        residual: Array | None,
    ) -> Arrays:
        """`activation(x @ weight + bias)`, or `x @ weight + bias + residual`, for a 2-D `x`.

        The second result is the activation's input, unless the output serves as well (ReLU).
        """
        dtype = self.dtype_of(x)
        y = self.matmul(x, weight, arithmetic_dtype(dtype))
        for term in (bias, residual):
            if term is not None:
                y = y + self.widen(term)
        return self._activate_output(self.cast(y, dtype), activation)

    def _activate_output(self, y: Array, activation: str | None) -> Arrays:
        if activation is None:
            return y, None
        return self.activation(y, activation), None if activation == "relu" else y

    @coarse
    def accumulate_matmul(self, total: Array, a: Array, b: Array) -> Array | None:
        """Update `total += a @ b`: a weight's gradient."""
        return total + self.matmul(a, b, self.dtype_of(total))

    @coarse
    def accumulate_rows(self, total: Array, rows: Array) -> Array | None:
        """Update `total += rows.sum(0)`: a bias's gradient."""
        return total + self._sum(rows, 0)[0]
