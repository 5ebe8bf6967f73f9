"""Attention, a head and a block of queries at a time, so that its weights stay in cache.

Backward computes the weights again. Arrays are [batch, heads, length, head width].
"""

import numpy as np
from numba import prange
from numpy import float32 as f32

from minitorch_ut.backends.cpu.kernels.blas import gemm
from minitorch_ut.backends.cpu.kernels.dropout import drop
from minitorch_ut.backends.cpu.kernels.jit import (
    Floats,
    Integers,
    inline,
    serial,
    share,
    strided_parallel,
)
from minitorch_ut.backends.cpu.kernels.scalar import NEGATIVE_INFINITY, ONE, ZERO
from minitorch_ut.backends.cpu.kernels.softmax import normalize, pull_back

BLOCK = 64
HEADS = "f4[:, :, :, :], "
OPTIONS = "b1[:, :, :, :], f4, b1, Tuple((i8[::1], i8, f4)), f4[:, :, ::1]"
# The key (empty for no dropout), the threshold and the scale.
Dropout = tuple[Integers, int, f32]


@inline
def _block(scratch: Floats, top: int, queries: int, keys: int, causal: bool) -> Floats:
    """Room for the weights of the queries from `top`, over the keys that any of them sees."""
    rows = min(BLOCK, queries - top)
    seen = max(1, top + rows + keys - queries) if causal else keys
    return scratch[: rows * seen].reshape(rows, seen)


@serial
def _weigh(weights: Floats, q: Floats, k: Floats, allow: Integers, scale: f32, last: int) -> None:
    """The first query sees keys up to `last`, and each later query one more."""
    rows, seen = weights.shape
    gemm(weights, q, k[:seen].T, ZERO)
    for row in range(rows):
        limit = np.int32(last + row)
        for i in range(seen):
            scaled = weights[row, i] * scale
            weights[row, i] = scaled if np.int32(i) <= limit else NEGATIVE_INFINITY
        if allow.size:
            for i in range(seen):
                if not allow[row, i]:
                    weights[row, i] = NEGATIVE_INFINITY
        normalize(weights[row])


@serial
def _dropped(weights: Floats, scratch: Floats, first: int, keys: int, dropout: Dropout) -> Floats:
    key, threshold, scale = dropout
    if len(key) == 0:
        return weights
    kept = scratch[: weights.size].reshape(weights.shape)
    for row in range(len(weights)):
        drop(kept[row], weights[row], (first + row) * keys, key, threshold, scale)
    return kept


@strided_parallel(f"void({HEADS * 4}{OPTIONS})")
def forward(
    out: Floats,
    q: Floats,
    k: Floats,
    v: Floats,
    allow: Integers,
    scale: f32,
    causal: bool,
    dropout: Dropout,
    scratch: Floats,
) -> None:
    batch, heads, queries, _ = q.shape
    keys = k.shape[2]
    for worker in prange(len(scratch)):
        start, stop = share(batch * heads, worker, len(scratch))
        for index in range(start, stop):
            b, h = divmod(index, heads)
            for top in range(0, queries, BLOCK):
                weights = _block(scratch[worker, 0], top, queries, keys, causal)
                end, seen = top + len(weights), weights.shape[1]
                last = top + keys - queries if causal else keys
                _weigh(weights, q[b, h, top:end], k[b, h], allow[b, h, top:end], scale, last)
                kept = _dropped(weights, scratch[worker, 1], index * queries + top, keys, dropout)
                gemm(out[b, h, top:end], kept, v[b, h, :seen], ZERO)


@strided_parallel(f"void({HEADS * 7}{OPTIONS})")
def backward(
    dq: Floats,
    dk: Floats,
    dv: Floats,
    grad: Floats,
    q: Floats,
    k: Floats,
    v: Floats,
    allow: Integers,
    scale: f32,
    causal: bool,
    dropout: Dropout,
    scratch: Floats,
) -> None:
    batch, heads, queries, _ = q.shape
    keys = k.shape[2]
    for worker in prange(len(scratch)):
        start, stop = share(batch * heads, worker, len(scratch))
        spare = scratch[worker, 1]
        for index in range(start, stop):
            b, h = divmod(index, heads)
            # The last block sees every key, so it goes first and sets dk and dv; the rest add.
            keep = ZERO
            for top in range((queries - 1) // BLOCK * BLOCK, -1, -BLOCK):
                weights = _block(scratch[worker, 0], top, queries, keys, causal)
                end, seen, first = top + len(weights), weights.shape[1], index * queries + top
                last = top + keys - queries if causal else keys
                _weigh(weights, q[b, h, top:end], k[b, h], allow[b, h, top:end], scale, last)
                kept = _dropped(weights, spare, first, keys, dropout)
                gemm(dv[b, h, :seen], kept.T, grad[b, h, top:end], keep)

                kept_grad = _block(scratch[worker, 2], top, queries, keys, causal)
                gemm(kept_grad, grad[b, h, top:end], v[b, h, :seen].T, ZERO)
                scores_grad = _dropped(kept_grad, spare, first, keys, dropout)
                for row in range(len(weights)):
                    pull_back(scores_grad[row], weights[row], scale)
                gemm(dq[b, h, top:end], scores_grad, k[b, h, :seen], ZERO)
                gemm(dk[b, h, :seen], scores_grad.T, q[b, h, top:end], keep)
                keep = ONE
