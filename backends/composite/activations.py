"""Element-wise activations."""

import math

from minitorch_ut.backends.composite.base import Arrays, Copies, coarse
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.options import known_activation

GELU_SCALE = math.sqrt(2 / math.pi)
GELU_CUBIC = 0.044715
# Past this, every gate is exactly 0 or 1. Inputs are clamped to it where they multiply a gate or
# its slope, since a product that has overflowed, times 0, is NaN.
SATURATED = 1000.0


def _halves(x: Array) -> tuple[Array, Array]:
    half = x.shape[1] // 2
    return x[:, :half], x[:, half:]


class ActivationOps(Copies):
    @coarse
    def activation(self, x: Array, kind: str) -> Array:
        """`kind` is "relu", "tanh", "sigmoid", or one that is `x` times a gate."""
        return self.cast(self._activated(x, kind), self.dtype_of(x))

    @coarse
    def activation_backward(
        self, grad: Array, x: Array, kind: str, bias_grad: Array | None
    ) -> Arrays:
        """The gradient of the 2-D input `x`, which is also summed into `bias_grad`."""
        dx = self._through_activation(grad, x, kind)
        summed = None if bias_grad is None else bias_grad + self._sum(dx, 0)[0]
        return self.cast(dx, self.dtype_of(x)), summed

    @coarse
    def swiglu(self, x: Array) -> Array:
        """`silu(gate) * value`, where those are the two halves of each row."""
        gate, value = _halves(x)
        return self.cast(self._activated(gate, "silu") * self.widen(value), self.dtype_of(x))

    @coarse
    def swiglu_backward(self, grad: Array, x: Array) -> Array:
        g, (gate, value) = self.widen(grad), _halves(x)
        gate_grad = self._through_activation(g, gate, "silu") * self.widen(value)
        return self.concatenate([gate_grad, g * self._activated(gate, "silu")], 1, self.dtype_of(x))

    def _activated(self, x: Array, kind: str) -> Array:
        wide, kind = self.widen(x), known_activation(kind)
        if kind in ("relu", "tanh"):
            return self.xp.maximum(wide, 0) if kind == "relu" else self.xp.tanh(wide)
        gate = self._gate(wide, kind)
        return gate if kind == "sigmoid" else gate * self.xp.maximum(wide, -SATURATED)

    def _through_activation(self, grad: Array, x: Array, kind: str) -> Array:
        xp, g, kind = self.xp, self.widen(grad), known_activation(kind)
        wide = xp.clip(self.widen(x), -SATURATED, SATURATED)
        if kind == "relu":
            return xp.where(wide <= 0, xp.zeros_like(g), g)
        if kind == "tanh":
            return g * (1 - xp.tanh(wide) ** 2)
        gate = self._gate(wide, kind)
        slope = gate * (1 - gate)
        if kind == "gelu":
            slope = 2 * GELU_SCALE * slope * (1 + 3 * GELU_CUBIC * wide * wide)
        elif kind == "gelu_exact":
            slope = xp.exp(-0.5 * wide * wide) / math.sqrt(2 * math.pi)
        return g * (slope if kind == "sigmoid" else gate + wide * slope)

    def _gate(self, x: Array, kind: str) -> Array:
        if kind in ("sigmoid", "silu"):
            return 1 / (1 + self.xp.exp(-x))
        if kind == "gelu":
            return 0.5 + 0.5 * self.xp.tanh(GELU_SCALE * (x + GELU_CUBIC * x * x * x))
        dtype = self.dtype_of(x)
        return 0.5 + 0.5 * self.elementwise("erf", [x * math.sqrt(0.5)], dtype, dtype)
