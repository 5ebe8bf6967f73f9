"""A user's file for `train --model`. test_own_model.py edits copies of its text."""

from __future__ import annotations

import dataclasses

import minitorch_ut as mt
from minitorch_ut import layers


@dataclasses.dataclass
class Sizes:
    width: int = 16
    dropout: float = 0.0


class Penalty(mt.Layer):
    def forward(self, x):
        self.save(x)
        return (x * x).mean()

    def backward(self, grad):
        (x,) = self.saved()
        return grad * 2 * x / x.size


class Model(mt.Network):
    def __init__(self, vocab_size, sizes):
        super().__init__()
        self.tokens = layers.Embedding(vocab_size, sizes.width)
        self.blocks = [layers.MultiHeadAttention(sizes.width, 2, causal=True)]
        self.blocks.append(layers.Dropout(sizes.dropout))
        self.head = layers.Linear(sizes.width, vocab_size)
        self.penalty = Penalty()

    def forward(self, ids):
        x = self.tokens(ids)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x), self.penalty(x)


def build(vocab_size, context):
    return Model(vocab_size, Sizes())
