"""Attention over a cache, on [batch, length, heads, head width]."""

from numba import prange
from numpy import float32 as f32

from minitorch_ut.backends.cpu.kernels.jit import Floats, Integers, parallel, serial, share
from minitorch_ut.backends.cpu.kernels.scalar import ZERO
from minitorch_ut.backends.cpu.kernels.softmax import exponentiate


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
