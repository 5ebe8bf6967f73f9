"""What GPT and Llama share."""

import math
from dataclasses import dataclass

from minitorch_ut import ops
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.ops.checks import as_number, check_sizes

INITIAL_STD = 0.02

# By each parameter's name. A config gives them, so that files are checked before a model is built.
Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class Sizes:
    vocab_size: int
    context: int
    layers: int
    heads: int
    width: int
    dropout: float = 0.0

    def __post_init__(self) -> None:
        owner, sizes = type(self).__name__, ("vocab_size", "context", "layers", "heads", "width")
        check_sizes(owner, **{name: getattr(self, name) for name in sizes})
        as_number(owner, "dropout", self.dropout, high=1)

    def _with_blocks(self, block: Shapes) -> Shapes:
        blocks = {f"blocks.{i}.{name}": block[name] for i in range(self.layers) for name in block}
        return {"tokens.weight": (self.vocab_size, self.width), **blocks}


def initialize(model: Layer, blocks: int) -> None:
    for name, parameter in model.named_parameters():
        if name.endswith("bias"):
            parameter.assign(0)
        elif parameter.ndim == 2:
            # Each block adds to the residual stream twice; this keeps its variance level.
            adds = 2 * blocks if name.endswith(("out.weight", "down.weight")) else 1
            parameter.assign(ops.randn(parameter.shape) * (INITIAL_STD / math.sqrt(adds)))


def initialize_by_fan_in(model: Layer, tied: bool) -> None:
    """Each matrix keeps its input's variance, and each block starts as the identity."""
    for name, parameter in model.named_parameters():
        if name.endswith(("out.weight", "down.weight")):
            parameter.assign(0)
        elif name.startswith(("tokens", "positions")):
            # A table that is also the head must not make large logits.
            parameter.assign(
                ops.randn(parameter.shape) * (parameter.shape[1] ** -0.5 if tied else 1)
            )
        elif parameter.ndim == 2:
            parameter.assign(ops.randn(parameter.shape) * len(parameter) ** -0.5)
