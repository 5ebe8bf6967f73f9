"""Running a language model a few tokens at a time."""

import inspect
import warnings
from typing import Any

import numpy as np

from minitorch_ut import ops
from minitorch_ut.core import modes
from minitorch_ut.core.bookkeeping import written_since
from minitorch_ut.core.capture import capture
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.members import placement_of, tensors_of
from minitorch_ut.core.ops.checks import check_shape, check_sizes
from minitorch_ut.core.ops.creation import as_indices, host_array
from minitorch_ut.core.storage import tick
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ArgumentError, CaptureError, DTypeError, ShapeError
from minitorch_ut.layers.cache import KVCache, NotCacheableError, store_of
from minitorch_ut.layers.options import takes
from minitorch_ut.models import probing
from minitorch_ut.models.bert import Bert, BertClassifier
from minitorch_ut.models.probing import Trial


class CachedDecoder:
    """Each call takes the ids [batch, length] that follow the last call's, and gives their logits.

    The model is any Layer in eval mode from ids to logits, or to a tuple that starts with them. If
    it takes the option `cache`, keys and values for `capacity` tokens are allocated once, and a
    one-token call is replayed as a graph. If not, each call runs all the tokens so far.

    A model with layers of your own is first tried on random ids. If a cache would change its
    logits, it runs without one too, after a warning that names the layer.

    A call's `documents` [batch, length] numbers its tokens' documents, as in `ops.attention`.
    Without it, each row stays in its last document, which is 0 at first.
    """

    def __init__(self, model: Layer, capacity: int) -> None:
        check_sizes("CachedDecoder", capacity=capacity)
        if not isinstance(model, Layer):
            raise DTypeError(f"CachedDecoder: expected an mt.Layer, got {type(model).__name__}")
        if isinstance(model, Bert | BertClassifier):
            raise DTypeError(f"{type(model).__name__} is an encoder, and predicts no next token")
        self.model, self.capacity, self.length = model, capacity, 0
        self._cache = KVCache(capacity, placement_of(model)[0].device)
        self._store = store_of(self._cache)
        self._step = capture(model, self._cache)(self._run)
        # The ids of each call since the last reset.
        self._history: list[Any] = []
        # [batch, capacity], once a call has given any. The model gets all of it with a cache.
        self._documents: Tensor | None = None
        self._forget_trials()

    def _forget_trials(self) -> None:
        self._is_caching = takes(self.model, "cache")
        self._needs_trials = self._may_pad = not probing.needs_no_trial(self.model)
        # The length at which the model has passed each trial, and when its weights were last seen.
        self._passed: dict[Trial, int] = {}
        self._seen_at = tick()

    def reset(self) -> None:
        """Start again from the first position."""
        self.length, self._documents = 0, None
        self._history.clear()
        self._store.start.assign(0)
        # A layer that starts at zero mixes nothing until it is trained.
        if any(written_since(x, self._seen_at) for x in tensors_of(self.model)):
            self._passed, self._seen_at = {}, tick()

    def __call__(self, ids: Any, *, documents: Any = None) -> Tensor:
        ids = (ids if isinstance(ids, Tensor) else host_array(ids)).copy()
        earlier = self._store.entries[0] if self._store.entries else self._history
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
        if documents is not None or self._documents is not None:
            self._add_documents(documents, ids.shape)
        with modes.no_grad():
            logits = self._logits(ids)
        self._history.append(ids)
        self.length += ids.shape[1]
        return logits

    def _add_documents(self, documents: Any, shape: tuple[int, ...]) -> None:
        if not takes(self.model, "documents"):
            raise ArgumentError("CachedDecoder: the model does not take the option 'documents'")
        known, start = self._documents, self.length
        if known is None:
            known = ops.zeros((shape[0], self.capacity), "int64", self._store.start.device)
        if documents is not None:
            documents = as_indices("CachedDecoder", "documents", documents, known)
            check_shape("CachedDecoder", "documents", documents, shape)
        else:
            documents = known[:, start - 1 : start].copy() if start else 0
        known[:, start : start + shape[1]] = documents
        self._documents = known

    def _logits(self, ids: Any) -> Tensor:
        if not self._is_caching:
            return self._run_whole(ids)
        try:
            if fault := self._tried(probing.cache_fault, ids):
                raise NotCacheableError(fault)
            if self._documents is not None and (fault := self._tried(probing.documents_fault, ids)):
                raise NotCacheableError(fault)
            # A first call allocates the cache, which a graph cannot do. One after a reset runs the
            # same way, so that it rounds the same.
            is_step = self.length and self._store.entries and ids.shape[1] == 1
            return (self._replay if is_step else self._run)(ids, self._documents)
        except NotCacheableError as error:
            reason = str(error)
        # If the ids or the model are at fault, and not the cache, this raises.
        logits = self._run_whole(ids)
        self._is_caching = False
        _warn(f"{reason}, so each call runs the whole sequence, which is slower")
        return logits

    def _tried(self, trial: Trial, ids: Any) -> str | None:
        """The fault that it finds, unless the model has passed it at this call's length."""
        length = self.length + ids.shape[1]
        if not self._needs_trials or length <= self._passed.get(trial, 0):
            return None
        length = min(self.capacity, max(probing.SHORTEST_TRIAL, 2 * length))
        fault = probing.fault_of(trial, self.model, self._whole(ids), length)
        if fault is None:
            self._passed[trial] = length
        return fault

    def _run(self, ids: Any, documents: Tensor | None) -> Tensor:
        logits = probing.logits_of(self.model, ids, self._cache, documents)
        self._store.start.assign(self._store.start + ids.shape[1])
        return logits

    def _replay(self, ids: Any, documents: Tensor | None) -> Tensor:
        try:
            logits: Tensor = self._step(ids, documents)
        except CaptureError as error:
            logits, self._step = self._run(ids, documents), self._run
            _warn(f"its steps are not captured, which is slower, because of this: {error}")
        return logits

    def _whole(self, ids: Any) -> Any:
        return np.concatenate([np.asarray(x) for x in (*self._history, ids)], axis=1)

    def _run_whole(self, ids: Any) -> Tensor:
        """Runs all the tokens so far, with no cache and no graph.

        They are padded to one of a few lengths, since a GPU's libraries make a plan for each
        length.
        """
        self._may_pad = self._may_pad and not self._tried(probing.padding_fault, ids)
        whole = self._whole(ids)
        length = whole.shape[1]
        if self._may_pad:
            # Four lengths from each power of two to the next.
            step = max(32, 1 << length.bit_length() >> 3)
            padding = min(-length % step, self._passed[probing.padding_fault] - length)
            whole = np.pad(whole, [(0, 0), (0, padding)], "edge")
        documents = None if self._documents is None else self._documents[:, : whole.shape[1]]
        return probing.logits_of(self.model, whole, None, documents)[:, self.length : length]


class RewindingDecoder(CachedDecoder):
    """A decoder that can go back, as a chat must when its template rewrites an earlier turn."""

    def rewind(self, length: int) -> None:
        """Forget all but the first `length` tokens. Later calls overwrite their keys and values."""
        self._history = [self._whole(self._history.pop())[:, :length]] if length else []
        self.length = length
        self._store.start.assign(length)


def _warn(problem: str) -> None:
    """Warns at the user's own line, however deep in `generate` this is."""
    level, frame = 1, inspect.currentframe()
    while frame and frame.f_globals.get("__name__", "").startswith("minitorch_ut.models"):
        level, frame = level + 1, frame.f_back
    warnings.warn(f"CachedDecoder: {problem}", stacklevel=level)
