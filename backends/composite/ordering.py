"""Sorting and running sums, along the rows of a matrix."""

from minitorch_ut.backends.composite.base import Copies, coarse
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.dtypes import INT64


class OrderingOps(Copies):
    @coarse
    def argsort(self, x: Array) -> Array:
        """Ascending and stable, with NaN last."""
        return self.cast(self._stable_order(self.widen(x)), INT64)

    def _stable_order(self, x: Array) -> Array:
        return self.xp.argsort(x, 1, kind="stable")

    @coarse
    def cumsum(self, x: Array) -> Array:
        return self.cast(self.xp.cumsum(self.widen(x), 1), self.dtype_of(x))
