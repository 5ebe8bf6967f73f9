"""Attention, a head and a block of queries at a time, so that its weights stay in cache.

Arrays are [batch, heads, length, head width]. A block's weights are held as [keys, BLOCK]: each
query is then a vector lane, and the softmax needs no sums across lanes. Backward computes the
weights again. Each run of `group` query heads shares one head of keys and values.
"""

import numpy as np
from numba import prange
from numpy import float32 as f32

from minitorch_ut.backends.cpu.kernels.dropout import dropped
from minitorch_ut.backends.cpu.kernels.gemm import multiply
from minitorch_ut.backends.cpu.kernels.jit import Floats, Integers, inline, serial, share, strided
from minitorch_ut.backends.cpu.kernels.scalar import NEGATIVE_INFINITY, ONE, ZERO, exp

BLOCK = 64
LOWEST = np.finfo(f32).min
HEADS = "f4[:, :, :, :], "
OPTIONS = "b1[:, :, :, :], f4, b1, Tuple((i8[::1], i8, f4)), f4[:, :, :, ::1]"
# The key (empty for no dropout), the threshold and the scale.
Dropout = tuple[Integers, int, f32]


@inline
def _span(top: int, queries: int, keys: int, causal: bool) -> tuple[int, int, int]:
    """For the queries from `top`: their end, the keys that they see, and the first's last key."""
    end, last = min(top + BLOCK, queries), top + keys - queries if causal else keys
    return end, max(1, min(last + end - top, keys)), last


@serial
def _weigh(
    weights: Floats, lanes: Floats, q: Floats, k: Floats, allow: Integers, scale: f32, last: int
) -> None:
    """`lanes` is room for two values for each query. Lanes past the last query hold zeros."""
    peak, total = lanes[0], lanes[1]
    multiply(weights[:, : len(q)], k[: len(weights)], q.T, False)
    if allow.size:
        for query in range(len(q)):
            for key in range(len(weights)):
                if not allow[query, key]:
                    weights[key, query] = NEGATIVE_INFINITY
    # Finite, so that a query that sees no key makes no NaN.
    peak[:], total[:] = LOWEST, ZERO
    for key in range(len(weights)):
        row, first, end = weights[key], np.int32(key - last), np.int32(len(q))
        for i in range(BLOCK):
            score = row[i]
            seen = (np.int32(i) >= first) & (np.int32(i) < end) & (score != NEGATIVE_INFINITY)
            score = score * scale if seen else NEGATIVE_INFINITY
            row[i], peak[i] = score, max(peak[i], score)
    for key in range(len(weights)):
        row = weights[key]
        for i in range(BLOCK):
            row[i] = exp(row[i] - peak[i])
            total[i] += row[i]
    for i in range(BLOCK):
        total[i] = ZERO if total[i] == ZERO else ONE / total[i]
    for key in range(len(weights)):
        row = weights[key]
        for i in range(BLOCK):
            row[i] *= total[i]


@serial
def _pull_back(grad: Floats, weights: Floats, dot: Floats, scale: f32) -> None:
    """Turns the weights' gradient into the scores', in place."""
    dot[:] = ZERO
    for key in range(len(weights)):
        for i in range(BLOCK):
            dot[i] += grad[key, i] * weights[key, i]
    for key in range(len(weights)):
        for i in range(BLOCK):
            grad[key, i] = (grad[key, i] - dot[i]) * weights[key, i] * scale


@serial
def _drop(weights: Floats, spare: Floats, first: int, keys: int, dropout: Dropout) -> Floats:
    """`first` is the number of the block's first query, counted through all heads."""
    words, threshold, scale = dropout
    if len(words) == 0:
        return weights
    low, high = words[0], words[1]
    for key in range(len(weights)):
        for i in range(BLOCK):
            index = (first + i) * keys + key
            spare[key, i] = dropped(weights[key, i], index, low, high, threshold, scale)
    return spare[: len(weights)]


@strided(f"void({HEADS * 4}{OPTIONS})", parallel=True)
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
    keys, group = k.shape[2], heads // k.shape[1]
    for worker in prange(len(scratch)):
        start, stop = share(batch * heads, worker, len(scratch))
        spare = scratch[worker, 1]
        for index in range(start, stop):
            b, h = divmod(index, heads)
            g = h // group
            for top in range(0, queries, BLOCK):
                end, seen, last = _span(top, queries, keys, causal)
                weights, block = scratch[worker, 0][:seen], slice(top, end)
                _weigh(weights, spare, q[b, h, block], k[b, g], allow[b, h, block], scale, last)
                kept = _drop(weights, spare, index * queries + top, keys, dropout)
                multiply(out[b, h, block], kept.T[: end - top], v[b, g, :seen], False)


@strided(f"void({HEADS * 7}{OPTIONS})", parallel=True)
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
    keys, group = k.shape[2], heads // k.shape[1]
    for worker in prange(len(scratch)):
        # Whole groups, since their heads add to the same dk and dv.
        start, stop = share(batch * k.shape[1], worker, len(scratch))
        spare, lanes = scratch[worker, 1], scratch[worker, 3]
        for index in range(start * group, stop * group):
            b, h = divmod(index, heads)
            g = h // group
            # The last block sees every key, so it goes first and sets dk and dv; the rest add.
            for top in range((queries - 1) // BLOCK * BLOCK, -1, -BLOCK):
                end, seen, last = _span(top, queries, keys, causal)
                block, count, adds = slice(top, end), end - top, end < queries or h % group > 0
                weights, first = scratch[worker, 0][:seen], index * queries + top
                _weigh(weights, lanes, q[b, h, block], k[b, g], allow[b, h, block], scale, last)
                kept = _drop(weights, spare, first, keys, dropout)
                multiply(dv[b, g, :seen], kept[:, :count], grad[b, h, block], adds)

                kept_grad = scratch[worker, 2][:seen]
                multiply(kept_grad[:, :count], v[b, g, :seen], grad[b, h, block].T, False)
                scores_grad = _drop(kept_grad, spare, first, keys, dropout)
                _pull_back(scores_grad, weights, lanes[0], scale)
                multiply(dq[b, h, block], scores_grad.T[:count], k[b, g, :seen], False)
                multiply(dk[b, g, :seen], scores_grad[:, :count], q[b, h, block], adds)
