"""Optimizer updates over one flat parameter. Each also zeroes the gradient."""

import numpy as np
from numba import prange
from numpy import float32 as f32

from minitorch_ut.backends.cpu.kernels.jit import Floats, parallel, serial, share
from minitorch_ut.backends.cpu.kernels.scalar import ZERO

# Moments below this are flushed to zero: arithmetic on subnormal floats is many times slower.
SMALLEST = f32(1e-36)


@serial
def _square_sum(x: Floats) -> float:
    total = 0.0
    for i in range(len(x)):
        total += np.float64(x[i]) * np.float64(x[i])
    return total


@parallel
def square_sum(x: Floats, workers: int) -> float:
    partials = np.empty(workers)
    for worker in prange(workers):
        start, stop = share(len(x), worker, workers)
        partials[worker] = _square_sum(x[start:stop])
    total = 0.0
    for worker in range(workers):
        total += partials[worker]
    return total


@serial
def _sgd(weight: Floats, grad: Floats, velocity: Floats, factors: Floats) -> None:
    clip, rate, momentum, decay = factors
    for i in range(len(weight)):
        change = grad[i] * clip + decay * weight[i]
        if len(velocity):
            change += momentum * velocity[i]
            velocity[i] = ZERO if abs(change) < SMALLEST else change
        weight[i] -= rate * change
        grad[i] = ZERO


@parallel
def sgd(weight: Floats, grad: Floats, velocity: Floats, factors: Floats, workers: int) -> None:
    for worker in prange(workers):
        start, stop = share(len(weight), worker, workers)
        _sgd(weight[start:stop], grad[start:stop], velocity[start:stop], factors)


@serial
def _adamw(weight: Floats, grad: Floats, mean: Floats, square: Floats, factors: Floats) -> None:
    clip, rate, mean_gain, square_gain, mean_unbias, square_unbias, eps, decay = factors
    for i in range(len(weight)):
        g = grad[i] * clip
        m = mean[i] + mean_gain * (g - mean[i])
        s = square[i] + square_gain * (g * g - square[i])
        weight[i] -= rate * (
            m * mean_unbias / (np.sqrt(s * square_unbias) + eps) + decay * weight[i]
        )
        mean[i] = ZERO if abs(m) < SMALLEST else m
        square[i] = ZERO if s < SMALLEST else s
        grad[i] = ZERO


@parallel
def adamw(
    weight: Floats, grad: Floats, mean: Floats, square: Floats, factors: Floats, workers: int
) -> None:
    for worker in prange(workers):
        start, stop = share(len(weight), worker, workers)
        _adamw(weight[start:stop], grad[start:stop], mean[start:stop], square[start:stop], factors)
