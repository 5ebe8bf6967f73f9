"""Attention over a cache."""

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.fused.base import FusedOps, has_kernel
from minitorch_ut.backends.cuda.launch import WARP, pack_size


class PositionOps(FusedOps):
    def cached_attention(
        self, qkv: Array, keys: Array, values: Array, start: Array, scale: float
    ) -> Arrays:
        """float32, bfloat16, head width up to 32 or 4n up to 128"""
        qkv, (batch, shared, capacity, width) = self.pack(qkv), keys.shape
        pack = pack_size(width, qkv, keys, values)
        lanes = 1 << (width // pack - 1).bit_length()
        in_place = keys.flags.c_contiguous and values.flags.c_contiguous
        if not (has_kernel(qkv) and lanes <= WARP and in_place):
            return super().cached_attention(qkv, keys, values, start, scale)
        length, heads = qkv.shape[1], qkv.shape[2] - 2 * shared
        out = self.empty((batch, length, heads, width), qkv.dtype)
        self.launch(
            "cached_attention.cached_attention",
            (qkv.dtype, width, pack, lanes),
            batch * length * heads,
            (out, qkv, keys, values, start, length, heads, shared, capacity, scale),
        )
        return out, None, None
