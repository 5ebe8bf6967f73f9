"""The built-in layers."""

from minitorch_ut.layers.activations import GELU, ReLU, Softmax
from minitorch_ut.layers.attention import MultiHeadAttention
from minitorch_ut.layers.containers import Residual, Sequential
from minitorch_ut.layers.dropout import Dropout
from minitorch_ut.layers.embedding import Embedding, PositionEmbedding, TiedHead
from minitorch_ut.layers.linear import Linear
from minitorch_ut.layers.normalization import LayerNorm

__all__ = [
    "GELU",
    "Dropout",
    "Embedding",
    "LayerNorm",
    "Linear",
    "MultiHeadAttention",
    "PositionEmbedding",
    "ReLU",
    "Residual",
    "Sequential",
    "Softmax",
    "TiedHead",
]
