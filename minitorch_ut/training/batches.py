"""Batches of rows from arrays."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from minitorch_ut.core.ops.checks import as_flag, check_sizes
from minitorch_ut.core.ops.random import as_seed
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ArgumentError, ShapeError


class Batches:
    """Each pass over it is an epoch: tuples with the same rows of each array or tensor.

    Every epoch has a new order, fixed by `seed` and `epoch`; without a seed, one is drawn that
    `mt.seed` fixes. A last, smaller batch is kept unless `drop_last`. A captured function gives it
    a graph of its own, so nothing is padded, and each row counts once.
    """

    def __init__(
        self,
        *arrays: Any,
        batch_size: int,
        shuffle: bool = True,
        seed: int | None = None,
        drop_last: bool = False,
    ) -> None:
        check_sizes("Batches", batch_size=batch_size)
        shuffle = as_flag("Batches", "shuffle", shuffle)
        drop_last = as_flag("Batches", "drop_last", drop_last)
        self._arrays = [x if isinstance(x, Tensor) else np.asarray(x) for x in arrays]
        lengths = {x.shape[:1] for x in self._arrays}
        if len(lengths) != 1 or () in lengths:
            shapes = ", ".join(str(x.shape) for x in self._arrays) or "none"
            raise ShapeError(f"Batches: expected arrays with equally many rows, got {shapes}")
        self._rows, self._size = len(self._arrays[0]), batch_size
        self._count = self._rows // batch_size if drop_last else -(-self._rows // batch_size)
        if self._count == 0:
            raise ArgumentError(f"Batches: {self._rows} rows make no batch of {batch_size}")
        self._seed = as_seed("Batches", seed) if shuffle else None
        # The next epoch. Set it to continue a run.
        self.epoch = 0

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("batch_size", "shuffle", "seed", "drop_last") and type(self) is Batches:
            raise ArgumentError(f"Batches: {name} is fixed once it is made; make another Batches")
        super().__setattr__(name, value)

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[tuple[Any, ...]]:
        starts = range(0, self._count * self._size, self._size)
        parts: list[Any] = [slice(start, start + self._size) for start in starts]
        if self._seed is not None:
            order = np.random.default_rng([self._seed, self.epoch]).permutation(self._rows)
            parts = [order[part] for part in parts]
        self.epoch += 1
        return (tuple(x[part] for x in self._arrays) for part in parts)
