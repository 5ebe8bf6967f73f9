"""LayerNorm over the rows of a matrix; without `centres`, RMSNorm."""

import numpy as np
from numba import prange
from numpy import float32 as f32

from minitorch_ut.backends.cpu.kernels.jit import Floats, parallel, serial, share
from minitorch_ut.backends.cpu.kernels.scalar import ONE, ZERO, centred
from minitorch_ut.backends.cpu.kernels.sums import add_rows


@serial
def _forward(
    y: Floats, stats: Floats, x: Floats, weight: Floats, bias: Floats, eps: f32, centres: bool
) -> None:
    rows, width = x.shape
    for row in range(rows):
        total = spread = ZERO
        for i in range(width if centres else 0):
            total += x[row, i]
        mean = total / f32(width)
        for i in range(width):
            spread += centred(x[row, i], mean) * centred(x[row, i], mean)
        inverse = ONE / np.sqrt(spread / f32(width) + eps)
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
        total = along_normal = ZERO
        for i in range(width):
            scaled = grad[row, i] * weight[i]
            total += scaled
            along_normal += scaled * centred(x[row, i], mean)
        total = total / f32(width) if centres else ZERO
        along_normal *= inverse / f32(width)
        for i in range(width):
            g, normal = grad[row, i], centred(x[row, i], mean) * inverse
            dx[row, i] = (g * weight[i] - total - normal * along_normal) * inverse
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
    weight_sums = np.empty((workers, len(weight)), np.float32)
    bias_sums = np.empty((workers, len(weight)), np.float32)
    for worker in prange(workers):
        start, stop = share(len(x), worker, workers)
        _backward(
            dx[start:stop],
            grad[start:stop],
            x[start:stop],
            weight,
            stats[start:stop],
            centres,
            residual_grad[start:stop],
            weight_sums[worker],
            bias_sums[worker],
        )
    add_rows(weight_grad, weight_sums)
    add_rows(bias_grad, bias_sums)
