"""What a forward may change, kept so that the call can be undone or repeated."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from minitorch_ut.backends import get_backend
from minitorch_ut.core import tracing
from minitorch_ut.core.calls import tensors_in
from minitorch_ut.core.module import Module
from minitorch_ut.core.ops.random import random_state
from minitorch_ut.core.parameter import Buffer
from minitorch_ut.core.storage import tick
from minitorch_ut.core.tensor import Tensor


def side_state(module: Module, inputs: Any) -> list[Tensor]:
    """The module's buffers, and the random counters that a call on `inputs` may advance."""
    buffers = [x for x in module._tensors().values() if isinstance(x, Buffer)]
    if (trace := tracing.active()) is not None:
        return [random_state(trace.backend), *buffers]
    backends = [get_backend("cpu"), module._placement()[0]]
    backends += [x._backend for x in tensors_in(inputs)]
    return [*map(random_state, dict.fromkeys(backends)), *buffers]


class Snapshot:
    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.copies = [(x, x._precise().copy()) for x in tensors]
        self.taken_at = tick()

    def keep_changed(self) -> "Snapshot":
        self.copies = [pair for pair in self.copies if pair[0]._storage.written_at > self.taken_at]
        return self

    def restore(self) -> None:
        for tensor, values in self.copies:
            tensor.assign(values)

    @contextmanager
    def revisited(self) -> Iterator[None]:
        """The old values within the context, and the present ones after it."""
        present = Snapshot(tensor for tensor, _ in self.copies)
        self.restore()
        try:
            yield
        finally:
            present.restore()


@contextmanager
def undoing(module: Module, inputs: Any) -> Iterator[None]:
    """Afterwards, the side state is as it was."""
    before = Snapshot(side_state(module, inputs))
    try:
        yield
    finally:
        before.keep_changed().restore()
