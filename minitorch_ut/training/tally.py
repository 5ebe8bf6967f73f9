"""How a trainer learns what a step's loss divided by, so that it can weigh the parts of a batch."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from minitorch_ut.core.tensor import Tensor


@dataclass
class Tally:
    # Of the first mean. In a data-parallel job, it is the mean of the ranks' own.
    denominator: Tensor | None = None
    saw_a_sum: bool = False


_current: ContextVar[Tally | None] = ContextVar("tally", default=None)


def current() -> Tally | None:
    return _current.get()


@contextmanager
def kept() -> Iterator[Tally]:
    """Our losses report to it while it is open."""
    token = _current.set(tally := Tally())
    try:
        yield tally
    finally:
        _current.reset(token)
