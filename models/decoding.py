"""Running a language model a few tokens at a time."""

import sys
import warnings
from typing import Any

import numpy as np

from minitorch_ut.core import modes
from minitorch_ut.core.capture import capture
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.members import members_of, placement_of
from minitorch_ut.core.ops.checks import check_sizes
from minitorch_ut.core.ops.creation import host_array
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ArgumentError, ShapeError
from minitorch_ut.layers import MultiHeadAttention, PositionEmbedding, Rotary, SinusoidalPositions
from minitorch_ut.layers.cache import KVCache, NotCacheableError
from minitorch_ut.layers.convolution import Convolution

# Built-in layers whose result depends on a token's place, with a cache and without one.
CACHING = MultiHeadAttention, PositionEmbedding, SinusoidalPositions
NOT_CACHING = Rotary, Convolution


class CachedDecoder:
    """Each call takes the ids [batch, length] that follow the last call's, and gives their logits.

    Keys and values for `capacity` tokens are allocated once, and a one-token call is replayed as a
    graph. The model is in eval mode, is made of causal `MultiHeadAttention` and layers that treat
    each token alone, and passes the option `cache` on, as containers do.

    If the model masks its attention, or holds a `Rotary` or a convolution, no cache can serve it.
    After one warning, each call then runs all the tokens so far, with `cache=None`.
    """

    def __init__(self, model: Layer, capacity: int) -> None:
        check_sizes("CachedDecoder", capacity=capacity)
        self.model, self.capacity, self.length = model, capacity, 0
        members = members_of(model)
        self._users = [(name, x) for name, x in members if isinstance(x, CACHING)]
        if not any(isinstance(x, MultiHeadAttention) for _, x in self._users):
            raise ArgumentError(f"{type(model).__name__} has no MultiHeadAttention to cache")
        self._cache = KVCache(capacity, placement_of(model)[0].device)
        self._step = capture(model, self._cache)(self._run)
        # The ids of each call since the last reset.
        self._history: list[Any] = []
        self._is_caching = True
        for name, layer in members:
            if self._is_caching and isinstance(layer, NOT_CACHING):
                self._stop_caching(f"{name} ({type(layer).__name__}) keeps no cache")

    def reset(self) -> None:
        """Start again from the first position."""
        self.length = 0
        self._history.clear()
        self._cache.start.assign(0)

    def __call__(self, ids: Any) -> Tensor:
        ids = (ids if isinstance(ids, Tensor) else host_array(ids)).copy()
        earlier = self._cache.entries[0] if self._cache.entries else self._history
        if ids.ndim != 2 or 0 in ids.shape or (earlier and len(ids) != len(earlier[0])):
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
            logits: Tensor = self._logits(ids)
        self._history.append(ids)
        self.length += ids.shape[1]
        return logits

    def _logits(self, ids: Any) -> Any:
        if self._is_caching:
            try:
                # The first call allocates the cache, which a graph cannot do.
                is_step = self._cache.entries and ids.shape[1] == 1
                return self._step(ids) if is_step else self._run(ids)
            except NotCacheableError as error:
                self._stop_caching(str(error))
        whole = np.concatenate([np.asarray(x) for x in (*self._history, ids)], axis=1)
        return self.model(whole, cache=None)[:, self.length :]

    def _run(self, ids: Any) -> Tensor:
        cache = self._cache
        try:
            logits: Tensor = self.model(ids, cache=cache)
            reached = cache.attended + cache.positioned
        finally:
            cache.attended.clear()
            cache.positioned.clear()
        for name, layer in self._users:
            if id(layer) not in reached:
                raise ArgumentError(
                    f"CachedDecoder: {name} did not get the option `cache`; pass it on in forward"
                )
        cache.start.assign(cache.start + ids.shape[1])
        return logits

    def _stop_caching(self, reason: str) -> None:
        self._is_caching = False
        # The warning points at the caller's line, however deep in `generate` this is.
        level = 1
        while (
            sys._getframe(level - 1).f_globals.get("__name__", "").startswith("minitorch_ut.models")
        ):
            level += 1
        warnings.warn(
            f"CachedDecoder: {reason}, so each call runs the whole sequence, which is slower",
            stacklevel=level,
        )
