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


class ActivationOps(Copies):
    @coarse
    def activation(self, x: Array, kind: str) -> Array:
        """`kind` is "relu", "tanh", "sigmoid", or one that is `x` times a gate."""
        wide, kind = self.widen(x), known_activation(kind)
        if kind in ("relu", "tanh"):
            y = self.xp.maximum(wide, 0) if kind == "relu" else self.xp.tanh(wide)
        elif kind == "sigmoid":
            y = self._gate(wide, kind)
        else:
            y = self._gate(wide, kind) * self.xp.maximum(wide, -SATURATED)
        return self.cast(y, self.dtype_of(x))

    @coarse
    def activation_backward(
        self, grad: Array, x: Array, kind: str, bias_grad: Array | None
    ) -> Arrays:
        """The gradient of the 2-D input `x`, which is also summed into `bias_grad`."""
        xp, g, kind = self.xp, self.widen(grad), known_activation(kind)
        wide = xp.clip(self.widen(x), -SATURATED, SATURATED)
        if kind == "relu":
            dx = xp.where(wide <= 0, xp.zeros_like(g), g)
        elif kind == "tanh":
            dx = g * (1 - xp.tanh(wide) ** 2)
        else:
            gate = self._gate(wide, kind)
            slope = gate * (1 - gate)
            if kind == "gelu":
                slope = 2 * GELU_SCALE * slope * (1 + 3 * GELU_CUBIC * wide * wide)
            elif kind == "gelu_exact":
                slope = xp.exp(-0.5 * wide * wide) / math.sqrt(2 * math.pi)
            dx = g * (slope if kind == "sigmoid" else gate + wide * slope)
        summed = None if bias_grad is None else bias_grad + self._sum(dx, 0)[0]
        return self.cast(dx, self.dtype_of(x)), summed

    def _gate(self, x: Array, kind: str) -> Array:
        if kind in ("sigmoid", "silu"):
            return 1 / (1 + self.xp.exp(-x))
        if kind == "gelu":
            return 0.5 + 0.5 * self.xp.tanh(GELU_SCALE * (x + GELU_CUBIC * x * x * x))
        dtype = self.dtype_of(x)
        return 0.5 + 0.5 * self.elementwise("erf", [x * math.sqrt(0.5)], dtype, dtype)

    @coarse
    def swiglu(self, x: Array) -> Array:
        """`silu(gate) * value`, where those are the two halves of each row."""
        gate, value, opened = self._swiglu_parts(x)
        return self.cast(gate * opened * value, self.dtype_of(x))

    @coarse
    def swiglu_backward(self, grad: Array, x: Array) -> Array:
        g, (gate, value, opened) = self.widen(grad), self._swiglu_parts(x)
        slope = opened * (1 + self.xp.minimum(gate, SATURATED) * (1 - opened))
        return self.concatenate([g * slope * value, g * (gate * opened)], 1, self.dtype_of(x))

    def _swiglu_parts(self, x: Array) -> tuple[Array, Array, Array]:
        wide, half = self.widen(x), x.shape[1] // 2
        gate = self.xp.maximum(wide[:, :half], -SATURATED)
        return gate, wide[:, half:], self._gate(gate, "silu")
