"""Four built-in layers, as a user would write them from `ops`. Nothing here is tuned for speed."""

import math

import numpy as np

import minitorch_ut as mt
from minitorch_ut import ops

GELU_SCALE, GELU_CUBIC = math.sqrt(2 / math.pi), 0.044715


class RMSNorm(mt.Layer):
    def __init__(self, width: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = mt.Parameter(np.ones(width))

    def forward(self, x: mt.Tensor) -> mt.Tensor:
        scale = 1 / ops.sqrt((x * x).mean(-1, keepdims=True) + self.eps)
        normed = x * scale
        self.save(normed, scale)
        return normed * self.weight

    def backward(self, grad: mt.Tensor) -> mt.Tensor:
        normed, scale = self.saved()
        self.weight.accumulate((grad * normed).sum_to(self.weight.shape))
        grad = grad * self.weight
        return scale * (grad - normed * (grad * normed).mean(-1, keepdims=True))


class LayerNorm(mt.Layer):
    def __init__(self, width: int, eps: float = 1e-5) -> None:
        super().__init__()
        self.eps = eps
        self.weight = mt.Parameter(np.ones(width))
        self.bias = mt.Parameter(np.zeros(width))

    def forward(self, x: mt.Tensor) -> mt.Tensor:
        centred = x - x.mean(-1, keepdims=True)
        scale = 1 / ops.sqrt((centred * centred).mean(-1, keepdims=True) + self.eps)
        normed = centred * scale
        self.save(normed, scale)
        return normed * self.weight + self.bias

    def backward(self, grad: mt.Tensor) -> mt.Tensor:
        normed, scale = self.saved()
        self.weight.accumulate((grad * normed).sum_to(self.weight.shape))
        self.bias.accumulate(grad.sum_to(self.bias.shape))
        grad = grad * self.weight
        centred = grad - grad.mean(-1, keepdims=True)
        return scale * (centred - normed * (grad * normed).mean(-1, keepdims=True))


class GELU(mt.Layer):
    """The tanh form."""

    def forward(self, x: mt.Tensor) -> mt.Tensor:
        tanh = ops.tanh(GELU_SCALE * (x + GELU_CUBIC * x**3))
        self.save(x, tanh)
        return 0.5 * x * (1 + tanh)

    def backward(self, grad: mt.Tensor) -> mt.Tensor:
        x, tanh = self.saved()
        inner_slope = GELU_SCALE * (1 + 3 * GELU_CUBIC * x**2)
        return grad * (0.5 * (1 + tanh) + 0.5 * x * (1 - tanh**2) * inner_slope)


class SwiGLU(mt.Layer):
    def forward(self, x: mt.Tensor) -> mt.Tensor:
        gate, value = ops.split(x, 2, axis=-1)
        sigmoid = ops.sigmoid(gate)
        self.save(gate, value, sigmoid)
        return gate * sigmoid * value

    def backward(self, grad: mt.Tensor) -> mt.Tensor:
        gate, value, sigmoid = self.saved()
        gate_grad = grad * value * sigmoid * (1 + gate * (1 - sigmoid))
        return ops.concatenate([gate_grad, grad * gate * sigmoid], axis=-1)
