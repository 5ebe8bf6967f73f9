"""Attention over a KV cache, by kernels/cached_attention.cu."""

import math

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.fused.base import FusedOps, has_kernel
from minitorch_ut.backends.cuda.launch import WARP, pack_size


class PositionOps(FusedOps):
    def cached_attention(
        self,
        qkv: Array,
        keys: Array,
        values: Array,
        start: Array,
        scale: float,
        window: int,
        bias: Array | None,
    ) -> Arrays:
        """float32, bfloat16, float16; head width up to 32 or 4n up to 128"""
        qkv, (batch, shared, capacity, width) = self.pack(qkv), keys.shape
        pack = pack_size(width, qkv, keys, values)
        lanes = 1 << (width // pack - 1).bit_length()
        in_place = keys.flags.c_contiguous and values.flags.c_contiguous
        if not (has_kernel(qkv) and lanes <= WARP and in_place):
            return super().cached_attention(qkv, keys, values, start, scale, window, bias)
        length, heads = qkv.shape[1], qkv.shape[2] - 2 * shared
        out = self.empty((batch, length, heads, width), qkv.dtype)
        strides = [0, 0, 0]
        if bias is not None:
            bias = self.pack(bias)
            strides = [math.prod(bias.shape[i + 1 :]) * (bias.shape[i] > 1) for i in range(3)]
        sizes = length, heads, shared, capacity, window
        self.launch(
            "cached_attention.cached_attention",
            (qkv.dtype, width, pack, lanes, "false" if bias is None else "true"),
            batch * length * heads,
            (out, qkv, keys, values, start, *sizes, scale, bias, *strides),
        )
        return out, None, None
