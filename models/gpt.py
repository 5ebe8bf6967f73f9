"""GPT-2's architecture."""

from dataclasses import KW_ONLY, dataclass

from minitorch_ut.core.ops.checks import as_number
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
from minitorch_ut.layers.attention import check_heads
from minitorch_ut.layers.starting import matrices_drawn_later
from minitorch_ut.models.language import Shapes, Sizes, initialize


@dataclass(frozen=True)
class GPTConfig(Sizes):
    _: KW_ONLY
    eps: float = 1e-5

    def __post_init__(self) -> None:
        super().__post_init__()
        check_heads("GPTConfig", self.width, self.heads, self.heads, None)
        as_number("GPTConfig", "eps", self.eps)

    def _shapes(self) -> Shapes:
        width = self.width
        norm: Shapes = {"norm.weight": (width,), "norm.bias": (width,)}
        block = {
            f"{part}.layer.{name}": norm[name] for part in ("attention", "mlp") for name in norm
        }
        for name, inputs, outputs in (
            ("attention.layer.heads.qkv", width, 3 * width),
            ("attention.layer.heads.out", width, width),
            ("mlp.layer.up", width, 4 * width),
            ("mlp.layer.down", 4 * width, width),
        ):
            block |= {f"{name}.weight": (inputs, outputs), f"{name}.bias": (outputs,)}
        return self._with_blocks(block) | {"positions.weight": (self.context, width)} | norm


class GPT(Sequential):
    """Ids [batch, length] to the next token's logits [batch, length, vocab_size]."""

    @matrices_drawn_later()
    def __init__(self, config: GPTConfig) -> None:
        tokens = Embedding(config.vocab_size, config.width)
        super().__init__(
            {
                "tokens": tokens,  # [batch, length, width] from here to the head
                "positions": PositionEmbedding(config.context, config.width),
                "dropout": Dropout(config.dropout),
                "blocks": Sequential(*[_block(config) for _ in range(config.layers)]),
                "norm": LayerNorm(config.width, config.eps),
                "head": TiedHead(tokens),
            }
        )
        self.config = config
        initialize(self, config.layers)


def _block(config: GPTConfig) -> Sequential:
    width, dropout = config.width, config.dropout
    attention = {
        "norm": LayerNorm(width, config.eps),
        "heads": MultiHeadAttention(width, config.heads, causal=True, dropout=dropout),
        "dropout": Dropout(dropout),
    }
    mlp = {
        "norm": LayerNorm(width, config.eps),
        "up": Linear(width, 4 * width),
        "gelu": GELU(),
        "down": Linear(4 * width, width),
        "dropout": Dropout(dropout),
    }
    return Sequential(
        {"attention": Residual(Sequential(attention)), "mlp": Residual(Sequential(mlp))}
    )
