"""Dropout."""

from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cpu.fused.base import FusedOps, all_float32, fused
from minitorch_ut.backends.dtypes import FLOAT32


class RandomOps(FusedOps):
    @fused(lambda x, *_: all_float32(x))
    def dropout(self, x: Array, key: Array, p: float, residual: Array | None) -> Array:
        """float32"""
        y = self.empty(x.shape, FLOAT32)
        arrays = map(self._flat, (y, x, residual))
        self.launch(
            self.kernels.dropout.forward, *arrays, *self._dropout_options(key, p), self._workers(x)
        )
        return y
