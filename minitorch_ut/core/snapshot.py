"""What a forward may change, kept so that the call can be undone or repeated."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from minitorch_ut.core.members import tensors_of
from minitorch_ut.core.module import Module
from minitorch_ut.core.ops.random import drawing_from
from minitorch_ut.core.parameter import Buffer
from minitorch_ut.core.storage import tick
from minitorch_ut.core.tensor import Tensor


def buffers_of(module: Module) -> list[Tensor]:
    return [x for x in tensors_of(module) if isinstance(x, Buffer)]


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
def undoing(module: Module) -> Iterator[None]:
    """Afterwards, its buffers and the random state are as they were."""
    before = Snapshot(buffers_of(module))
    try:
        with drawing_from(None):
            yield
    finally:
        before.keep_changed().restore()
