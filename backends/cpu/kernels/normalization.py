"""LayerNorm over the rows of a matrix; without `centres`, RMSNorm."""

import numpy as np
from numba import prange
from numpy import float32 as f32

from minitorch_ut.backends.cpu.kernels.jit import Floats, inline, parallel, serial, share
from minitorch_ut.backends.cpu.kernels.scalar import ZERO, centred
from minitorch_ut.backends.cpu.kernels.sums import (
    ROW_RUN,
    add_partials,
    row_mean,
    run_count,
    square_sum,
)


@serial
def _forward(
    y: Floats, stats: Floats, x: Floats, weight: Floats, bias: Floats, eps: f32, centres: bool
) -> None:
    rows, width = x.shape
    for row in range(rows):
        mean = f32(row_mean(x[row])) if centres else ZERO
        variance = square_sum(x[row], mean) / width
        # Dividing by infinity would quietly give zeros.
        inverse = f32(1 / np.sqrt(variance + eps) if variance < np.inf else np.nan)
        for i in range(width):
            y[row, i] = centred(x[row, i], mean) * inverse * weight[i] + bias[i]
        stats[row, 0], stats[row, 1] = mean, inverse


@parallel
def forward(
    y: Floats,
    stats: Floats,
    x: Floats,
    weight: Floats,
    bias: Floats,
    eps: f32,
    centres: bool,
    workers: int,
) -> None:
    for worker in prange(workers):
        start, stop = share(len(x), worker, workers)
        _forward(y[start:stop], stats[start:stop], x[start:stop], weight, bias, eps, centres)


@inline
def _row_means(grad: Floats, x: Floats, weight: Floats, mean: f32) -> tuple[f32, f32]:
    """Of `grad * weight`, and of that times `x - mean`."""
    plain = along = 0.0
    for start in range(0, len(x), ROW_RUN):
        run, grads, gains = x[start : start + ROW_RUN], grad[start:], weight[start:]
        run_plain = run_along = ZERO
        for i in range(len(run)):
            scaled = grads[i] * gains[i]
            run_plain += scaled
            run_along += scaled * centred(run[i], mean)
        plain, along = plain + np.float64(run_plain), along + np.float64(run_along)
    return f32(plain / len(x)), f32(along / len(x))


@serial
def _backward(
    dx: Floats,
    grad: Floats,
    x: Floats,
    weight: Floats,
    stats: Floats,
    centres: bool,
    residual_grad: Floats,
    weight_sums: Floats,
    bias_sums: Floats,
) -> None:
    rows, width = x.shape
    weight_sums[:] = 0
    bias_sums[:] = 0
    for row in range(rows):
        mean, inverse = stats[row, 0], stats[row, 1]
        plain, along = _row_means(grad[row], x[row], weight, mean)
        along_mean, along_normal = plain if centres else ZERO, along * inverse
        for i in range(width):
            g, normal = grad[row, i], centred(x[row, i], mean) * inverse
            dx[row, i] = (g * weight[i] - along_mean - normal * along_normal) * inverse
            weight_sums[i] += g * normal
            bias_sums[i] += g
        if len(residual_grad):
            for i in range(width):
                dx[row, i] += residual_grad[row, i]


@parallel
def backward(
    dx: Floats,
    grad: Floats,
    x: Floats,
    weight: Floats,
    stats: Floats,
    centres: bool,
    residual_grad: Floats,
    weight_grad: Floats,
    bias_grad: Floats,
    workers: int,
) -> None:
    runs = run_count(len(x), workers)
    weight_sums = np.empty((runs, len(weight)), np.float32)
    bias_sums = np.empty((runs, len(weight)), np.float32)
    for run in prange(runs):
        start, stop = share(len(x), run, runs)
        _backward(
            dx[start:stop],
            grad[start:stop],
            x[start:stop],
            weight,
            stats[start:stop],
            centres,
            residual_grad[start:stop],
            weight_sums[run],
            bias_sums[run],
        )
    add_partials(weight_grad, weight_sums)
    add_partials(bias_grad, bias_sums)
