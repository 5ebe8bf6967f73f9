"""The built-in layers."""

from minitorch_ut.layers.activations import GELU, ReLU, Softmax, SwiGLU
from minitorch_ut.layers.attention import MultiHeadAttention
from minitorch_ut.layers.containers import Residual, Sequential
from minitorch_ut.layers.dropout import Dropout
from minitorch_ut.layers.embedding import Embedding, TiedHead
from minitorch_ut.layers.linear import Linear
from minitorch_ut.layers.normalization import LayerNorm, RMSNorm
from minitorch_ut.layers.positions import PositionEmbedding, Rotary
from minitorch_ut.layers.recompute import Recompute

__all__ = [
    "GELU",
    "Dropout",
    "Embedding",
    "LayerNorm",
    "Linear",
    "MultiHeadAttention",
    "PositionEmbedding",
    "RMSNorm",
    "ReLU",
    "Recompute",
    "Residual",
    "Rotary",
    "Sequential",
    "Softmax",
    "SwiGLU",
    "TiedHead",
]
