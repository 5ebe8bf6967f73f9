"""Averaging arrays over the ranks of a job."""

import itertools
from typing import Any, Protocol

from numpy.typing import NDArray

from minitorch_ut.backends.composite.base import Arrays, Copies
from minitorch_ut.backends.contract import Array


class Communicator(Protocol):
    """All ranks call each method together, in one order."""

    rank: int
    size: int

    def average(self, values: NDArray[Any]) -> None:
        """In place."""

    def gather(self, value: Any) -> list[Any]:
        """Each rank's, which JSON must hold."""


class RankOps(Copies):
    def join_ranks(self, communicator: Communicator) -> Any:
        """What `average` needs on this device."""
        return communicator

    def average(self, arrays: list[Array], channel: Any) -> Arrays:
        """Updates each of these packed arrays to its mean over the ranks."""
        flat = [x.reshape(x.size) for x in arrays]
        whole = self._average_on_host(self.concatenate(flat, 0, self.dtype_of(flat[0])), channel)
        ends = itertools.accumulate(x.size for x in arrays)
        return tuple(
            whole[end - x.size : end].reshape(x.shape) for x, end in zip(arrays, ends, strict=True)
        )

    def _average_on_host(self, x: Array, communicator: Communicator) -> Array:
        values = self.download(x)
        communicator.average(values)
        return self.upload(values)
