"""Rotary positions, and attention over a cache, on [batch, length, heads, head width]."""

from numba import prange
from numpy import float32 as f32

from minitorch_ut.backends.cpu.kernels.jit import Floats, Integers, parallel, serial, share
from minitorch_ut.backends.cpu.kernels.scalar import ZERO
from minitorch_ut.backends.cpu.kernels.softmax import exponentiate


@serial
def _turn(y: Floats, x: Floats, turn: Floats, heads: int, direction: f32) -> None:
    """All the heads of one token."""
    half = len(turn) // 2
    cos, sin = turn[:half], turn[half:]
    for head in range(heads):
        low, high = x[head, :half], x[head, half:]
        new_low, new_high = y[head, :half], y[head, half:]
        for i in range(half):
            new_low[i] = low[i] * cos[i] - high[i] * sin[i] * direction
        for i in range(half):
            new_high[i] = high[i] * cos[i] + low[i] * sin[i] * direction
    for head in range(heads, len(x)):
        for i in range(len(turn)):
            y[head, i] = x[head, i]


@parallel
def rotary(
    y: Floats, x: Floats, turns: Floats, start: Integers, heads: int, direction: f32, workers: int
) -> None:
    batch, length, _, _ = x.shape
    first = start[0] if len(start) else 0
    for worker in prange(workers):
        begin, end = share(batch * length, worker, workers)
        for token in range(begin, end):
            b, t = divmod(token, length)
            _turn(y[b, t], x[b, t], turns[first + t], heads, direction)


@serial
def _attend(
    out: Floats, query: Floats, keys: Floats, values: Floats, weights: Floats, scale: f32
) -> None:
    for key in range(len(weights)):
        score = ZERO
        for i in range(len(query)):
            score += query[i] * keys[key, i]
        weights[key] = score * scale
    total = exponentiate(weights)[1]
    out[:] = ZERO
    for key in range(len(weights)):
        weight = weights[key] / total
        for i in range(len(out)):
            out[i] += weight * values[key, i]


@serial
def append(keys: Floats, values: Floats, qkv: Floats, start: Integers) -> None:
    shared = keys.shape[1]
    for b in range(len(qkv)):
        for t in range(qkv.shape[1]):
            for g in range(shared):
                for i in range(qkv.shape[3]):
                    keys[b, g, start[0] + t, i] = qkv[b, t, g - 2 * shared, i]
                    values[b, g, start[0] + t, i] = qkv[b, t, g - shared, i]


@parallel
def attend(
    out: Floats,
    qkv: Floats,
    keys: Floats,
    values: Floats,
    start: Integers,
    scale: f32,
    scratch: Floats,
) -> None:
    batch, length, heads, _ = out.shape
    group = heads // keys.shape[1]
    for worker in prange(len(scratch)):
        begin, end = share(batch * heads, worker, len(scratch))
        for index in range(begin, end):
            b, h = divmod(index, heads)
            for t in range(length):
                weights, g = scratch[worker, : start[0] + t + 1], h // group
                _attend(out[b, t, h], qkv[b, t, h], keys[b, g], values[b, g], weights, scale)
