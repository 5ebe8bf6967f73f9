"""GPT-2's architecture."""

import math
from dataclasses import dataclass

from minitorch_ut import ops
from minitorch_ut.core.ops.checks import as_number, check_sizes
from minitorch_ut.errors import ArgumentError
from minitorch_ut.layers import (
    GELU,
    Dropout,
    Embedding,
    LayerNorm,
    Linear,
    MultiHeadAttention,
    PositionEmbedding,
    Residual,
    Sequential,
    TiedHead,
)

INITIAL_STD = 0.02


@dataclass(frozen=True)
class GPTConfig:
    vocab_size: int
    context: int
    layers: int
    heads: int
    width: int
    dropout: float = 0.0

    def __post_init__(self) -> None:
        sizes = ("vocab_size", "context", "layers", "heads", "width")
        check_sizes("GPTConfig", **{name: getattr(self, name) for name in sizes})
        as_number("GPTConfig", "dropout", self.dropout, high=1)
        if self.width % self.heads:
            raise ArgumentError(f"GPTConfig: {self.heads} heads do not divide width {self.width}")


class GPT(Sequential):
    """Ids [batch, length] to the next token's logits [batch, length, vocab_size]."""

    def __init__(self, config: GPTConfig) -> None:
        tokens = Embedding(config.vocab_size, config.width)
        super().__init__(
            {
                "tokens": tokens,  # [batch, length, width] from here to the head
                "positions": PositionEmbedding(config.context, config.width),
                "dropout": Dropout(config.dropout),
                "blocks": Sequential(*[_block(config) for _ in range(config.layers)]),
                "norm": LayerNorm(config.width),
                "head": TiedHead(tokens),
            }
        )
        self.config = config
        for name, parameter in self.named_parameters():
            if name.endswith("bias"):
                parameter.assign(0)
            elif parameter.ndim == 2:
                # Each block adds to the residual stream twice; this keeps its variance level.
                adds = 2 * config.layers if name.endswith(("out.weight", "down.weight")) else 1
                parameter.assign(ops.randn(parameter.shape) * (INITIAL_STD / math.sqrt(adds)))


def _block(config: GPTConfig) -> Sequential:
    width, dropout = config.width, config.dropout
    attention = {
        "norm": LayerNorm(width),
        "heads": MultiHeadAttention(width, config.heads, causal=True, dropout=dropout),
        "dropout": Dropout(dropout),
    }
    mlp = {
        "norm": LayerNorm(width),
        "up": Linear(width, 4 * width),
        "gelu": GELU(),
        "down": Linear(4 * width, width),
        "dropout": Dropout(dropout),
    }
    return Sequential(
        {"attention": Residual(Sequential(attention)), "mlp": Residual(Sequential(mlp))}
    )
