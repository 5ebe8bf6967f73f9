"""The plain values that configure coarse ops."""

from typing import NamedTuple


class AttentionOptions(NamedTuple):
    scale: float
    causal: bool = False
    dropout: float = 0.0


class SgdOptions(NamedTuple):
    """`lr_scale` is the group's share of the learning rate; `clip_norm` is infinite for none."""

    lr_scale: float
    clip_norm: float
    momentum: float
    weight_decay: float


class AdamWOptions(NamedTuple):
    lr_scale: float
    clip_norm: float
    beta1: float
    beta2: float
    eps: float
    weight_decay: float


def dropout_threshold(p: float) -> int:
    """An element is kept when the top 24 of its random bits are at least this."""
    return round(p * 2**24)


def dropout_scale(p: float) -> float:
    return 1 / (1 - p) if p < 1 else 0.0
