"""Rotary positions, and attention over a cache."""

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.fused.base import FusedOps, has_kernel
from minitorch_ut.backends.cuda.launch import WARP, blocks_for, pack_size


class PositionOps(FusedOps):
    def rotary(
        self, x: Array, turns: Array, start: Array | None, heads: int, direction: float
    ) -> Array:
        """float32, bfloat16"""
        if not has_kernel(x):
            return super().rotary(x, turns, start, heads, direction)
        x, y, half = self.pack(x), self.empty(x.shape, x.dtype), x.shape[3] // 2
        pack, pairs = pack_size(half, x), x.size // 2
        args = y, x, turns, start, pairs, *x.shape[1:3], heads, half, direction
        self.launch("positions.rotary", (x.dtype, pack), blocks_for(pairs // pack), args)
        return y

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
            "positions.cached_attention",
            (qkv.dtype, width, pack, lanes),
            batch * length * heads,
            (out, qkv, keys, values, start, length, heads, shared, capacity, scale),
        )
        return out, None, None
