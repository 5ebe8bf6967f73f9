"""A small GPT with RoPE, QK-norm, squared ReLU, learned skips and a mixture of experts.

Only the leaves, which hold new mathematics, have a backward. The rest is `mt.Network`s.

    minitorch-ut train --model examples/modern_gpt.py:build --out runs/modern
    minitorch-ut generate runs/modern --model examples/modern_gpt.py:build --prompt "The"
"""

import numpy as np

import minitorch_ut as mt
from minitorch_ut import init, layers, ops

# The weight of the loss that spreads tokens evenly over the experts.
BALANCE_WEIGHT = 0.01


class Normalize(mt.Layer):
    """RMSNorm without a gain: x / sqrt(mean(x^2))."""

    def forward(self, x: mt.Tensor) -> mt.Tensor:
        scale = ops.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6)
        y = x * scale
        self.save(y, scale)
        return y

    def backward(self, grad: mt.Tensor) -> mt.Tensor:
        y, scale = self.saved()
        return scale * (grad - y * (grad * y).mean(-1, keepdims=True))


class SquaredReLU(mt.Layer):
    def forward(self, x: mt.Tensor) -> mt.Tensor:
        positive = ops.relu(x)
        self.save(positive)
        return positive * positive

    def backward(self, grad: mt.Tensor) -> mt.Tensor:
        (positive,) = self.saved()
        return 2 * positive * grad


class Attend(mt.Layer):
    """Causal attention with RoPE, on q, k and v of [batch, heads, length, head width]."""

    def forward(
        self, q: mt.Tensor, k: mt.Tensor, v: mt.Tensor, cache: layers.KVCache | None = None
    ) -> mt.Tensor:
        if cache is not None:
            return cache.attend(cache.rotary(q), cache.rotary(k), v)
        mixed, saved = ops.attention(ops.rotary(q), ops.rotary(k), v, causal=True)
        self.save(saved)
        return mixed

    def backward(self, grad: mt.Tensor) -> tuple[mt.Tensor, mt.Tensor, mt.Tensor]:
        (saved,) = self.saved()
        q_grad, k_grad, v_grad = ops.attention_backward(grad, saved)
        return ops.rotary_backward(q_grad), ops.rotary_backward(k_grad), v_grad


class Route(mt.Layer):
    """Scores [batch, length, experts] to gates of that shape, and the load-balancing loss.

    A gate is the softmax of the scores for a token's `chosen` best experts, and 0 for the others.
    The loss is `experts * sum(load * mean softmax)`, where `load` is each expert's share of the
    choices. It is 1 when they are even.
    """

    def __init__(self, chosen: int) -> None:
        super().__init__()
        self.chosen = chosen

    def forward(self, scores: mt.Tensor) -> tuple[mt.Tensor, mt.Tensor]:
        batch, length, experts = scores.shape
        shares = ops.softmax(scores)
        rivals_ahead = (scores[..., None, :] > scores[..., None]).sum(-1)
        is_chosen = (rivals_ahead < self.chosen).astype(scores.dtype)
        # The choices are steps, with no slope, so the loss is linear in the shares.
        slopes = is_chosen.mean((0, 1)) * (experts / (self.chosen * batch * length))
        self.save(shares, is_chosen, slopes)
        return shares * is_chosen, (shares * slopes).sum()

    def backward(self, gate_grad: mt.Tensor, loss_grad: mt.Tensor) -> mt.Tensor:
        shares, is_chosen, slopes = self.saved()
        return ops.softmax_backward(gate_grad * is_chosen + loss_grad * slopes, shares)


class Attention(mt.Network):
    def __init__(self, width: int, heads: int) -> None:
        super().__init__()
        self.heads = heads
        self.qkv = layers.Linear(width, 3 * width, bias=False)
        self.norm, self.attend = Normalize(), Attend()
        self.out = layers.Linear(width, width, bias=False)

    def forward(self, x: mt.Tensor, cache: layers.KVCache | None = None) -> mt.Tensor:
        batch, length, _ = x.shape
        heads = self.qkv(x).reshape(batch, length, 3 * self.heads, -1)
        q, k, v = (part.swapaxes(1, 2) for part in ops.split(heads, 3, axis=2))
        mixed = self.attend(self.norm(q), self.norm(k), v, cache=cache)
        return self.out(mixed.swapaxes(1, 2).reshape(x.shape))


class Experts(mt.Network):
    """Each token gets the gated sum of its chosen MLPs. Also gives the load-balancing loss.

    Every expert runs on every token. That keeps shapes fixed and drops no token, and is cheap while
    the experts are few.
    """

    def __init__(self, width: int, experts: int, chosen: int) -> None:
        super().__init__()
        self.scores, self.route = layers.Linear(width, experts, bias=False), Route(chosen)
        self.experts = [
            layers.Sequential(
                layers.Linear(width, width, bias=False),
                SquaredReLU(),
                layers.Linear(width, width, bias=False),
            )
            for _ in range(experts)
        ]

    def forward(self, x: mt.Tensor) -> tuple[mt.Tensor, mt.Tensor]:
        gates, balance = self.route(self.scores(x))
        return sum(gates[..., i, None] * mlp(x) for i, mlp in enumerate(self.experts)), balance


class Block(mt.Network):
    def __init__(self, width: int, heads: int, experts: int, chosen: int) -> None:
        super().__init__()
        self.norm = Normalize()
        self.attention = Attention(width, heads)
        self.experts = Experts(width, experts, chosen)

    def forward(
        self, x: mt.Tensor, cache: layers.KVCache | None = None
    ) -> tuple[mt.Tensor, mt.Tensor]:
        x = x + self.attention(self.norm(x), cache=cache)
        update, balance = self.experts(self.norm(x))
        return x + update, balance


class ModernGPT(mt.Network):
    """Ids [batch, length] to logits [batch, length, vocab_size], and the auxiliary loss."""

    def __init__(
        self,
        vocab_size: int,
        depth: int = 4,
        width: int = 128,
        heads: int = 4,
        experts: int = 4,
        chosen: int = 2,
    ) -> None:
        super().__init__()
        self.tokens, self.norm = layers.Embedding(vocab_size, width), Normalize()
        self.blocks = [Block(width, heads, experts, chosen) for _ in range(depth)]
        self.skip_gains = mt.Parameter(np.ones(depth // 2))
        self.head = layers.Linear(width, vocab_size, bias=False)
        init.normal_(self.head.weight, std=0.02)

    def forward(
        self, ids: mt.Tensor, cache: layers.KVCache | None = None
    ) -> tuple[mt.Tensor, mt.Tensor]:
        x = self.tokens(ids)  # [batch, length, width]
        skips, balances = [], []
        for i, block in enumerate(self.blocks):
            # As in a U-Net, the last blocks also get the inputs of the first, in reverse order.
            remaining = len(self.blocks) - 1 - i
            if i < len(self.skip_gains):
                skips.append(x)
            elif remaining < len(self.skip_gains):
                x = x + self.skip_gains[remaining] * skips.pop()
            x, balance = block(x, cache=cache)
            balances.append(balance)
        return self.head(self.norm(x)), sum(balances) * (BALANCE_WEIGHT / len(balances))


def build(vocab_size: int, context: int) -> mt.Layer:
    """What `train --model` calls. With RoPE, no weight depends on the context."""
    return ModernGPT(vocab_size)
