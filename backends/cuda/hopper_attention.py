"""Launches kernels/hopper_attention.cu, on arrays of [batch, heads, length, head width]."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import cupy

from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.launch import Launcher, address, blocks_for
from minitorch_ut.backends.cuda.tensor_maps import BOX, BOX_BYTES, GROUP, struct_of_maps, tensor_map
from minitorch_ut.backends.dtypes import BFLOAT16, FLOAT32
from minitorch_ut.backends.options import AttentionOptions, dropout_scale, dropout_threshold

# What follows the maps in `Problem`, and the size of `Shared`.
PROBLEM = struct.Struct("=2Q2q8i2f")
SHARED_BYTES = 6 * BOX_BYTES + 2048


def _mask_strides(allow: Array) -> list[int]:
    return [0 if n == 1 else step for n, step in zip(allow.shape, allow.strides, strict=True)]


def takes(q: Array, k: Array, v: Array, allow: Array | None, options: AttentionOptions) -> bool:
    keys, width = k.shape[2:]
    return bool(
        q.dtype == BFLOAT16
        and q.size
        and width == v.shape[3] <= BOX
        and width % 8 == 0
        and options.scale > 0
        and (allow is None or _mask_strides(allow)[1:3] == [0, 0])
        # The causal mask must leave each query a key, and dropout numbers the weights in 32 bits.
        and (q.shape[2] <= keys or not options.causal)
        and (math.prod(q.shape[:3]) * keys < 2**32 or not options.dropout)
    )


class Attention:
    def __init__(
        self,
        launch: Launcher,
        inputs: Sequence[Array],
        allow: Array | None,
        key: Array | None,
        options: AttentionOptions,
    ) -> None:
        # Held, because the problem has only their addresses.
        self.launch, self.inputs = launch, inputs
        self.template = int(key is not None), int(allow is not None)
        mask = address(allow), *((0, 0) if allow is None else _mask_strides(allow)[::3])
        (_, heads, queries, width), (_, shared_heads, keys, _) = inputs[0].shape, inputs[1].shape
        sizes = heads, shared_heads, heads // shared_heads, queries, keys, width
        lookahead = keys - queries if options.causal else keys
        threshold, factor = dropout_threshold(options.dropout), dropout_scale(options.dropout)
        numbers = *sizes, lookahead, threshold, options.scale, factor
        fields = PROBLEM.pack(address(key), *mask, *numbers)
        self.problem = struct_of_maps(inputs, fields)

    def forward(self, out: Array) -> Array:
        """Gives log2 of each query's denominator."""
        log_totals = cupy.ndarray(out.shape[:3], FLOAT32)
        self._run("attention", out, tensor_map(out), log_totals)
        return log_totals

    def backward(
        self, grad: Array, out: Array, log_totals: Array, grads: list[Array], totals: list[Any]
    ) -> None:
        """Fills dq, dk and dv, and adds the rows of each to its total, if it has one."""
        batch, heads, queries, _ = out.shape
        stats = cupy.ndarray((batch, heads, blocks_for(queries, BOX), 2, BOX), FLOAT32)
        given, mixed, dq, dk, dv = map(tensor_map, (grad, out, *grads))
        self._run("query_gradients", grads[0], given, mixed, dq, log_totals, stats, totals[0])
        self._run("key_gradients", grads[1], given, dk, dv, stats, *totals[1:])

    def _run(self, name: str, result: Array, *args: Any) -> None:
        batch, heads, length, _ = result.shape
        grid = batch * heads * blocks_for(length, BOX)
        kernel = f"hopper_attention.{name}"
        self.launch(kernel, self.template, grid, (self.problem, *args), GROUP, SHARED_BYTES)
