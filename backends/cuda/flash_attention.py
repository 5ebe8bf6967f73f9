"""Launches flash_attention.cu and short_attention.cu, on [batch, heads, length, head width]."""

import math
import struct
from collections.abc import Sequence
from typing import Any

import cupy

from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.launch import Launcher, address, blocks_for
from minitorch_ut.backends.cuda.tensor_maps import (
    BOX,
    BOX_BYTES,
    WARPGROUP,
    as_struct,
    strided_map,
    tensor_map,
)
from minitorch_ut.backends.dtypes import BFLOAT16, FLOAT32, HALF_FLOATS, INT32
from minitorch_ut.backends.options import AttentionOptions, Masks, dropout_scale, dropout_threshold

# From attention_masks.cuh: `Masking`, `PerScore`, and the fields of `Problem` that follow those.
CAUSAL, SPARSE, DENSE = range(3)
PER_SCORE, FIELDS = struct.Struct("=Q4q"), struct.Struct("=4Q11i2f")
WIDEST_HEAD = 2 * BOX
# Room for what `Stages` holds on Hopper besides its panels: mbarriers and the queries' statistics.
BARRIER_BYTES = 2048
# The last blocks of a grid, this many for each multiprocessor, are ordered longest first (see
# `own_corner`). More would balance the load better, but their heads would not fit the cache
# together.
TAIL_BOXES = 8
# From short_attention.cu: the longest sequence, and the size of `HeadStages`.
SHORT_LENGTH, SHORT_BYTES = 4 * BOX, 8 * BOX_BYTES + 3072


def takes(capability: int, q: Any, k: Any, v: Any, options: AttentionOptions) -> bool:
    """Whether the kernels can run it, with any masks. It reads only shapes and dtypes."""
    keys, width = k.shape[2:]
    return bool(
        q.dtype in HALF_FLOATS
        and capability >= (80 if q.dtype == BFLOAT16 else 75)
        and 0 not in q.shape
        and width == v.shape[3] <= WIDEST_HEAD
        and width % 8 == 0
        and options.scale > 0
        # Dropout numbers the weights in 32 bits.
        and (math.prod(q.shape[:3]) * keys < 2**32 or not options.dropout)
    )


def _strides(x: Array) -> list[int]:
    """Its strides in elements, with zero along the axes that broadcast."""
    return [0 if n == 1 else step // x.itemsize for n, step in zip(x.shape, x.strides, strict=True)]


def _per_score(x: Array | None) -> bytes:
    return PER_SCORE.pack(address(x), *([0] * 4 if x is None else _strides(x)))


def _masking(masks: Masks, options: AttentionOptions, queries: int, keys: int) -> int:
    """The cheapest level of `Masking` that supports these masks."""
    if masks.bias is not None or (masks.allow is not None and any(_strides(masks.allow)[1:3])):
        return DENSE
    # The CAUSAL kernels need every query to see at least one key.
    is_blind = options.causal and queries > keys
    return SPARSE if is_blind or options.window or any(x is not None for x in masks) else CAUSAL


def one_pass_is_quicker(length: int, load: float, masks: Masks, options: AttentionOptions) -> bool:
    """Whether short_attention.cu beats the two kernels, given `load` heads for each multiprocessor.

    Its blocks take whole heads, so it needs many, and it skips only what a causal mask hides. It
    gains most with dropout, whose mask it computes once. Past two tiles, it gains so little
    otherwise that a second wave of blocks, after the first three to a multiprocessor, undoes that.
    """
    if length <= BOX:
        return True
    if load < 2 or options.window or masks.documents is not None:
        return False
    return length <= 2 * BOX or options.dropout > 0 or (options.causal and load <= 3)


class FlashAttention:
    """One attention problem, packed as the kernels' argument.

    `inputs` are q, k and v, with aligned rows. Lengths and documents must be packed, and a bias
    must be float32. `key` is dropout's random key.
    """

    def __init__(
        self,
        launch: Launcher,
        processors: int,
        inputs: Sequence[Array],
        masks: Masks,
        key: Array | None,
        options: AttentionOptions,
        bias_grad: Array | None = None,
    ) -> None:
        batch, heads, queries, width = inputs[0].shape
        _, shared_heads, keys, _ = inputs[1].shape
        self.launch, self.masking = launch, _masking(masks, options, queries, keys)
        boxes = blocks_for(width, BOX)
        self.template = int(key is not None), self.masking, inputs[0].dtype, boxes
        on_hopper, stages = launch.capability == 90, 2 if launch.capability >= 80 else 1
        self.describe = tensor_map if on_hopper else strided_map
        self.shared_bytes = (2 + 2 * stages) * boxes * BOX_BYTES + on_hopper * BARRIER_BYTES
        self.is_short = (
            on_hopper
            and self.masking != DENSE
            and (queries, heads, boxes) == (keys, shared_heads, 1)
            and keys <= SHORT_LENGTH
            and one_pass_is_quicker(keys, batch * heads / processors, masks, options)
        )

        spans = None if masks.documents is None else self._document_spans(masks.documents)
        # The packed argument holds only addresses, so this keeps the arrays alive.
        self.held = inputs, masks, spans
        lookbehind = options.window - 1 - (keys - queries) if options.window else queries
        lookahead = keys - queries if options.causal else keys
        is_triangle = options.causal and not options.window and masks.documents is None
        rows = TAIL_BOXES * processors * BOX // boxes if is_triangle else 0
        sides = (heads, queries), (shared_heads, keys)
        tails = [max(1, min(rows // length, batch * count)) for count, length in sides]
        fields = FIELDS.pack(
            *map(address, (key, masks.key_lengths, masks.documents, spans)),
            *(heads, shared_heads, heads // shared_heads, queries, keys, width),
            *(lookbehind, lookahead, dropout_threshold(options.dropout), *tails),
            *(options.scale, dropout_scale(options.dropout)),
        )
        maps = map(self.describe, inputs)
        self.problem = as_struct(
            *maps, *map(_per_score, (masks.allow, masks.bias, bias_grad)), fields
        )

    def forward(self, out: Array) -> Array:
        """Fills `out`, and returns each query's log-sum-exp, in three axes."""
        batch, heads, queries, _ = out.shape
        lse = cupy.ndarray((batch, heads, queries * (2 if self.masking == DENSE else 1)), FLOAT32)
        self._run("attention", out, self.describe(out), lse)
        return lse

    def backward(
        self,
        grad: Array,
        out: Array,
        lse: Array,
        grads: list[Array],
        table: Array | None,
        column_sums: list[Any],
    ) -> None:
        """Fills `grads`, which are dq, dk and dv.

        Given RoPE's packed `table`, it also applies RoPE's backward to dq and dk. It then adds each
        gradient's sum over the tokens to its entry of `column_sums`, unless that is `None`.
        """
        batch, heads, queries, _ = out.shape
        boxes = batch, heads, blocks_for(queries, BOX)
        given, output, dq, dk, dv = map(self.describe, (grad, out, *grads))
        rope = table, _strides(table)[0] if table is not None and table.ndim == 3 else 0
        if self.is_short:
            partials = cupy.ndarray((*boxes, BOX, BOX), FLOAT32) if queries > BOX else None
            args = self.problem, given, output, dq, dk, dv, lse, partials, *rope, *column_sums
            kernel = "short_attention.head_gradients"
            self.launch(kernel, self.template[:3], batch * heads, args, WARPGROUP, SHORT_BYTES)
            return
        stats = cupy.ndarray((*boxes, 3 if self.masking == DENSE else 2, BOX), FLOAT32)
        self._run("query_gradients", grads[0], given, output, dq, lse, stats, *rope, column_sums[0])
        self._run("key_gradients", grads[1], given, dk, dv, stats, *rope, *column_sums[1:])

    def _document_spans(self, documents: Array) -> Array:
        batch, length = documents.shape
        spans = cupy.ndarray((batch * blocks_for(length, BOX), 2), INT32)
        args = spans, documents, length
        self.launch("flash_attention.document_spans", (documents.dtype,), len(spans), args)
        return spans

    def _run(self, name: str, result: Array, *args: Any) -> None:
        """Launches one block for each 64 rows of each head of `result`."""
        batch, heads, length, _ = result.shape
        grid = batch * heads * blocks_for(length, BOX)
        kernel = f"flash_attention.{name}"
        self.launch(
            kernel, self.template, grid, (self.problem, *args), WARPGROUP, self.shared_bytes
        )
