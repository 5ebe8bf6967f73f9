"""The coming steps' batches and learning rates, kept on the device.

A tiny model's step on a GPU is shorter than the host needs to upload one batch. So they go up many
at a time, and the captured step fetches its own.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from minitorch_ut.core.module import Module
from minitorch_ut.core.parameter import Buffer
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.training.windows import Batch

STEPS_AHEAD = 32


class Feed(Module):
    """A step has `parts` batches of [rows, context], and `rates` learning rates."""

    def __init__(self, parts: int, rows: int, context: int, rates: int) -> None:
        self.batches = Buffer(np.zeros((STEPS_AHEAD, parts, 2, rows, context), np.int32))
        self.rates = Buffer(np.zeros((STEPS_AHEAD, rates), np.float32))
        self.place = Buffer(np.zeros((), np.int64))

    def fill(self, batches: Sequence[Sequence[Batch]], rates: Sequence[Sequence[float]]) -> None:
        """With up to `STEPS_AHEAD` steps."""
        self.batches[: len(batches)] = np.array(batches)
        self.rates[: len(rates)] = np.array(rates)
        self.place.assign(0)

    def take(self) -> tuple[Any, Tensor]:
        """The next step's pairs of inputs and targets, and its rates."""
        found = self.batches[self.place], self.rates[self.place]
        self.place.assign(self.place + 1)
        return found
