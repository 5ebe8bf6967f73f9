"""Sorting and running sums, along the rows of a matrix."""

from minitorch_ut.backends.composite.base import Copies, coarse
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.dtypes import FLOAT64, FLOATS, INT64


class OrderingOps(Copies):
    @coarse
    def argsort(self, x: Array) -> Array:
        """Ascending and stable, with NaN last."""
        return self.cast(self._stable_order(self.widen(x)), INT64)

    def _stable_order(self, x: Array) -> Array:
        return self.xp.argsort(x, 1, kind="stable")

    @coarse
    def cumsum(self, x: Array) -> Array:
        x, dtype = self.widen(x), self.dtype_of(x)
        return self.cast(self._running_sums(x) if dtype in FLOATS else self.xp.cumsum(x, 1), dtype)

    def _running_sums(self, x: Array) -> Array:
        """In float64: a float32 total would stop growing at 2^24 times the size of its terms."""
        return self.xp.cumsum(self.cast(x, FLOAT64), 1)
