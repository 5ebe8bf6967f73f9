"""The model of the `own` workloads, as a user would write it. Nothing here is tuned for speed."""

import numpy as np

import minitorch_ut as mt
from benchmarks.workloads import HandWritten
from minitorch_ut import layers, ops


class Normalize(mt.Layer):
    """RMSNorm without a gain."""

    def __init__(self, eps: float) -> None:
        super().__init__()
        self.eps = eps

    def forward(self, x: mt.Tensor) -> mt.Tensor:
        scale = 1 / ops.sqrt((x * x).mean(-1, keepdims=True) + self.eps)
        normed = x * scale
        self.save(normed, scale)
        return normed

    def backward(self, grad: mt.Tensor) -> mt.Tensor:
        normed, scale = self.saved()
        return scale * (grad - normed * (grad * normed).mean(-1, keepdims=True))


class SquaredReLU(mt.Layer):
    def forward(self, x: mt.Tensor) -> mt.Tensor:
        positive = ops.relu(x)
        self.save(positive)
        return positive * positive

    def backward(self, grad: mt.Tensor) -> mt.Tensor:
        (positive,) = self.saved()
        return 2 * grad * positive


class SoftCap(mt.Layer):
    """Keeps its output between `-cap` and `cap`."""

    def __init__(self, cap: float) -> None:
        super().__init__()
        self.cap = cap

    def forward(self, x: mt.Tensor) -> mt.Tensor:
        squashed = ops.tanh(x / self.cap)
        self.save(squashed)
        return self.cap * squashed

    def backward(self, grad: mt.Tensor) -> mt.Tensor:
        (squashed,) = self.saved()
        return grad * (1 - squashed * squashed)


class Gain(mt.Layer):
    def __init__(self, width: int) -> None:
        super().__init__()
        self.weight = mt.Parameter(np.ones(width))

    def forward(self, x: mt.Tensor) -> mt.Tensor:
        self.save(x)
        return x * self.weight

    def backward(self, grad: mt.Tensor) -> mt.Tensor:
        (x,) = self.saved()
        self.weight.accumulate((grad * x).sum_to(self.weight.shape))
        return grad * self.weight


class Attention(mt.Layer):
    """Causal self-attention, whose queries and keys get rotary positions and are then normed."""

    def __init__(self, width: int, heads: int, eps: float) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = layers.Linear(width, 3 * width, bias=False)
        self.out = layers.Linear(width, width, bias=False)
        self.norm = Normalize(eps)

    def forward(self, x: mt.Tensor) -> mt.Tensor:
        q, k, v = map(self.split_heads, ops.split(self.qkv(x), 3, axis=-1))
        q = self.norm(ops.rotary(q))
        k = self.norm(ops.rotary(k))
        mixed, saved = ops.attention(q, k, v, causal=True)
        self.save(saved)
        return self.out(self.join_heads(mixed))

    def backward(self, grad: mt.Tensor) -> mt.Tensor:
        (saved,) = self.saved()
        mixed_grad = self.split_heads(self.out.backward(grad))
        q_grad, k_grad, v_grad = ops.attention_backward(mixed_grad, saved)
        # The norm's two calls are undone in reverse order.
        k_grad = ops.rotary_backward(self.norm.backward(k_grad))
        q_grad = ops.rotary_backward(self.norm.backward(q_grad))
        parts = [self.join_heads(part) for part in (q_grad, k_grad, v_grad)]
        return self.qkv.backward(ops.concatenate(parts, axis=-1))

    def split_heads(self, x: mt.Tensor) -> mt.Tensor:
        """[batch, length, width] to [batch, heads, length, head width]."""
        batch, length, _ = x.shape
        return x.reshape(batch, length, self.heads, -1).swapaxes(1, 2)

    def join_heads(self, x: mt.Tensor) -> mt.Tensor:
        batch, _, length, _ = x.shape
        return x.swapaxes(1, 2).reshape(batch, length, -1)


def block(width: int, heads: int, eps: float) -> mt.Layer:
    attention = layers.Sequential(Normalize(eps), Attention(width, heads, eps), Gain(width))
    mlp = layers.Sequential(
        Normalize(eps),
        layers.Linear(width, 4 * width, bias=False),
        SquaredReLU(),
        layers.Linear(4 * width, width, bias=False),
        Gain(width),
    )
    return layers.Sequential(layers.Residual(attention), layers.Residual(mlp))


def decoder(work: HandWritten) -> mt.Layer:
    return layers.Sequential(
        layers.Embedding(work.vocab_size, work.width),
        *[block(work.width, work.heads, work.eps) for _ in range(work.layers)],
        Normalize(work.eps),
        layers.Linear(work.width, work.vocab_size, bias=False),
        SoftCap(work.logit_cap),
    )
