"""The keys and values that attention layers keep while a model decodes."""

from minitorch_ut import ops
from minitorch_ut.core import dispatch, tracing
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.module import Module
from minitorch_ut.core.parameter import Buffer
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ArgumentError


class NotCacheableError(ArgumentError):
    """A call that is right only over the whole sequence, which `CachedDecoder` then runs."""


class KVCache(Module):
    """The `cache` option of layers. `models.CachedDecoder` owns one, and keeps it in range."""

    def __init__(self, capacity: int, device: str) -> None:
        super().__init__()
        self.capacity = capacity
        # The position of the call's first token.
        self.start = Buffer(ops.zeros((), "int64", device))
        # Keys and values, by the order of the calls, since one layer may be called twice.
        self.entries: list[tuple[Buffer, Buffer]] = []
        # The layers that have used it in this call of the model.
        self.attended: list[int] = []
        self.positioned: list[int] = []

    def positions(self, layer: Layer, length: int) -> Tensor:
        self.positioned.append(id(layer))
        return (
            self.start if length == 1 else self.start + ops.arange(length, device=self.start.device)
        )

    def attend(self, layer: Layer, qkv: Tensor, kv_heads: int) -> Tensor:
        """[batch, length, the heads of q, k and v, width] to [batch, length, q's heads, width]."""
        width, index = qkv.shape[3], len(self.attended)
        if index == len(self.entries):
            tracing.forbid("growing a cache")
            empty = ops.zeros((len(qkv), kv_heads, self.capacity, width), qkv.dtype, qkv.device)
            self.entries = [*self.entries, (Buffer(empty), Buffer(empty))]
        self.attended.append(id(layer))
        entry = self.entries[index]
        out: Tensor = dispatch.run(
            "cached_attention", qkv, *entry, self.start, width**-0.5, updates=entry
        )
        return out
