"""Running a language model a few tokens at a time."""

from typing import Any

from minitorch_ut.core import modes
from minitorch_ut.core.capture import capture
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.members import members_of, placement_of
from minitorch_ut.core.ops.checks import check_sizes
from minitorch_ut.core.ops.creation import host_array
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ArgumentError, ShapeError
from minitorch_ut.layers import MultiHeadAttention, PositionEmbedding, SinusoidalPositions
from minitorch_ut.layers.cache import KVCache


class CachedDecoder:
    """Each call takes the ids [batch, length] that follow the last call's, and gives their logits.

    Keys and values for `capacity` tokens are allocated once, and a one-token call is replayed as a
    graph. The model is in eval mode, is made of causal `MultiHeadAttention` and layers that treat
    each token alone, and passes the option `cache` on, as containers do.
    """

    def __init__(self, model: Layer, capacity: int) -> None:
        check_sizes("CachedDecoder", capacity=capacity)
        self.model, self.capacity, self.length = model, capacity, 0
        kinds = MultiHeadAttention, PositionEmbedding, SinusoidalPositions
        self._users = [(name, x) for name, x in members_of(model) if isinstance(x, kinds)]
        if not any(isinstance(x, MultiHeadAttention) for _, x in self._users):
            raise ArgumentError(f"{type(model).__name__} has no MultiHeadAttention to cache")
        self._cache = KVCache(capacity, placement_of(model)[0].device)
        self._step = capture(model, self._cache)(self._run)

    def reset(self) -> None:
        """Start again from the first position."""
        self.length = 0
        self._cache.start.assign(0)

    def __call__(self, ids: Any) -> Tensor:
        ids, entries = ids if isinstance(ids, Tensor) else host_array(ids), self._cache.entries
        if ids.ndim != 2 or 0 in ids.shape or (entries and len(ids) != len(entries[0][0])):
            raise ShapeError(
                f"CachedDecoder: expected ids [batch, length] of one batch size, got {ids.shape}"
            )
        if self.length + ids.shape[1] > self.capacity:
            raise ShapeError(
                f"CachedDecoder: {self.length} + {ids.shape[1]} tokens are past its capacity of "
                f"{self.capacity}; call reset(), and give it the latest ones again"
            )
        if self.model.training:
            raise ArgumentError("CachedDecoder: the model is in training mode; call .eval()")
        with modes.no_grad():
            # The first call allocates the cache, which a graph cannot do.
            logits: Tensor = self._step(ids) if entries and ids.shape[1] == 1 else self._run(ids)
        self.length += ids.shape[1]
        return logits

    def _run(self, ids: Any) -> Tensor:
        cache = self._cache
        cache.attended.clear()
        cache.positioned.clear()
        logits: Tensor = self.model(ids, cache=cache)
        for name, layer in self._users:
            if id(layer) not in cache.attended + cache.positioned:
                raise ArgumentError(
                    f"CachedDecoder: {name} did not get the option `cache`; pass it on in forward"
                )
        cache.start.assign(cache.start + ids.shape[1])
        return logits
