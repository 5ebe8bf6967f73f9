"""Gradient buffers that hold part of a step which an error or Ctrl-C cut short."""

import threading
import warnings
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from minitorch_ut.core.storage import Storage
from minitorch_ut.errors import OrderError

if TYPE_CHECKING:
    from minitorch_ut.core.layer import Layer
    from minitorch_ut.core.parameter import Parameter

# Backward stopped midway, so these are wrong; or a forward failed after whole backwards, which
# is fine if the program only goes on to its next batch.
_partial: "weakref.WeakSet[Storage]" = weakref.WeakSet()
_doubtful: "weakref.WeakSet[Storage]" = weakref.WeakSet()


class _Backwards(threading.local):
    """This thread's latest run of outermost backward calls."""

    def __init__(self) -> None:
        self.layers: list[weakref.ref[Layer]] = []
        self.started_at = self.finished_at = 0
        self.is_over = True

    def gradients(self, until: float) -> list[Storage]:
        """Those that it added to, and that nothing has written after `until`."""
        layers = [layer for reference in self.layers if (layer := reference()) is not None]
        storages = _gradients(x for layer in layers for x in layer.parameters())
        return [x for x in storages if self.started_at < x.written_at <= until]


_backwards = _Backwards()


def _gradients(parameters: Iterable["Parameter"]) -> list[Storage]:
    return [x._grad._storage for x in parameters if x._grad is not None]


def forward_started() -> None:
    _backwards.is_over = True


def forward_failed() -> None:
    _doubtful.update(_backwards.gradients(_backwards.finished_at))


def backward_started(layer: "Layer", now: int) -> None:
    if _backwards.is_over:
        _backwards.layers, _backwards.started_at, _backwards.is_over = [], now, False
    _backwards.layers.append(weakref.ref(layer))


def backward_finished(now: int) -> None:
    _backwards.finished_at = now


def backward_failed(now: int) -> None:
    _partial.update(_backwards.gradients(now))


def mark_partial(gradients: Iterable[Storage]) -> None:
    _partial.update(gradients)


def cleared(gradient: Storage) -> None:
    if _partial or _doubtful:
        _partial.discard(gradient)
        _doubtful.discard(gradient)


def moved(gradient: Storage, to: Storage) -> None:
    if gradient in _partial:
        _partial.add(to)


def check_whole(owner: str, parameters: Sequence["Parameter"]) -> None:
    if not (_partial or _doubtful):
        return
    gradients = _gradients(parameters)
    if any(x in _partial for x in gradients):
        raise OrderError(
            f"{owner}: the gradients hold part of an earlier step, which an error or Ctrl-C cut "
            "short; call zero_grad(), and run the step again"
        )
    if any(x in _doubtful for x in gradients):
        _doubtful.difference_update(gradients)
        warnings.warn(
            f"{owner}: the gradients include batches from before a forward that failed; to start "
            "the step afresh after an error, call zero_grad()",
            stacklevel=2,
        )
