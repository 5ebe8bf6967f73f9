"""The holder through which every tensor reads and writes its memory."""

import itertools

from minitorch_ut.backends.composite import Backend
from minitorch_ut.backends.contract import Array

# Counts creations and writes, so that "was this written since then?" is one comparison.
tick = itertools.count().__next__


class Origin:
    """A layer's call, as the values that were computed from its output remember it."""

    __slots__ = ("backward_at", "called_at")

    def __init__(self, called_at: int) -> None:
        self.called_at, self.backward_at = called_at, -1


NO_ORIGIN = Origin(-1)


class Storage:
    """One native array. Views share the holder, so a back end may replace the array on a write."""

    __slots__ = (
        "__weakref__", "activation_of", "array", "backend", "dtype", "is_gradient", "layout",
        "master", "origin", "serial", "weak", "written_at",
    )  # fmt: skip

    def __init__(self, backend: Backend, array: Array, weak: bool = False) -> None:
        self.backend = backend
        self.array = array
        self.dtype = backend.dtype_of(array)
        self.layout = backend.layout_of(array)
        self.serial = self.written_at = tick()
        # The float32 values behind a bfloat16 Parameter or Buffer.
        self.master: Storage | None = None
        # A host value (a NumPy array, or a captured float): it takes the float dtype it meets.
        self.weak = weak
        # The latest call that these values depend on; for a gradient, that the values which it is
        # the gradient of depend on. It tells a backward which of a layer's calls is meant.
        self.origin = NO_ORIGIN
        self.is_gradient = False
        # An activation's input and kind, from which a Linear's backward can make this again.
        self.activation_of: tuple[Storage, str] | None = None

    def descend_from(self, source: "Storage") -> None:
        if source.origin.called_at > self.origin.called_at:
            self.origin = source.origin
        self.is_gradient |= source.is_gradient
