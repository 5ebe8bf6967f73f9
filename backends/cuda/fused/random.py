"""Random keys and dropout."""

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.fused.base import FusedOps, has_kernel
from minitorch_ut.backends.cuda.launch import blocks_for, pack_size
from minitorch_ut.backends.dtypes import INT64
from minitorch_ut.backends.options import dropout_scale, dropout_threshold


class RandomOps(FusedOps):
    def next_key(self, state: Array) -> Arrays:
        """always"""
        key = self.empty((2,), INT64)
        self.launch("random.next_key", (), 1, (key, state), block=1)
        return key, None

    def dropout(self, x: Array, key: Array, p: float, residual: Array | None) -> Array:
        """float32, bfloat16"""
        if not has_kernel(x):
            return super().dropout(x, key, p, residual)
        x, residual, y = self.pack(x), self.pack_optional(residual), self.empty(x.shape, x.dtype)
        pack = pack_size(x.size, x, residual)
        args = y, x, residual, key, dropout_threshold(p), dropout_scale(p), x.size
        self.launch("random.dropout", (x.dtype, pack), blocks_for(x.size // pack), args)
        return y
