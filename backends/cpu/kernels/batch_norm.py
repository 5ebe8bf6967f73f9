"""BatchNorm. Columns are long, so their sums are float64."""

import numpy as np
from numba import prange
from numpy import float32 as f32

from minitorch_ut.backends.cpu.kernels.jit import Floats, parallel, serial, share
from minitorch_ut.backends.cpu.kernels.scalar import centred


@serial
def _sums(sums: Floats, first: Floats, first_centre: Floats, x: Floats, centre: Floats) -> None:
    """Down each column, the sums of `a = first - first_centre` and of `a * (x - centre)`."""
    sums[:] = 0
    for row in range(len(x)):
        for i in range(x.shape[1]):
            a = np.float64(centred(first[row, i], first_centre[i]))
            sums[0, i] += a
            sums[1, i] += a * centred(x[row, i], centre[i])


@parallel
def _shared_sums(
    first: Floats, first_centre: Floats, x: Floats, centre: Floats, workers: int
) -> Floats:
    partials = np.empty((workers, 2, x.shape[1]))
    for worker in prange(workers):
        start, stop = share(len(x), worker, workers)
        _sums(partials[worker], first[start:stop], first_centre, x[start:stop], centre)
    return partials


@serial
def _combine(out: Floats, x: Floats, centre: Floats, factors: Floats, grad: Floats) -> None:
    """`out = (x - centre) * factors[0] + factors[1]`, plus `grad * factors[2]` if there is one."""
    for row in range(len(x)):
        for i in range(x.shape[1]):
            out[row, i] = centred(x[row, i], centre[i]) * factors[0, i] + factors[1, i]
        for i in range(grad.shape[1]):
            out[row, i] += grad[row, i] * factors[2, i]


@parallel
def _shared_combine(
    out: Floats, x: Floats, centre: Floats, factors: Floats, grad: Floats, workers: int
) -> None:
    for worker in prange(workers):
        start, stop = share(len(x), worker, workers)
        _combine(out[start:stop], x[start:stop], centre, factors, grad[start:stop])


def moments(
    out: Floats, x: Floats, mean: Floats | None, var: Floats | None, momentum: float, workers: int
) -> None:
    # Measured from the first row, so that a large mean does not swamp the spread.
    shift, square = _shared_sums(x, x[0], x, x[0], workers).sum(0) / len(x)
    out[0], out[1] = x[0] + shift, np.maximum(square - shift * shift, 0)
    # Dividing by infinity would quietly give zeros.
    out[1, np.isinf(out[1])] = np.nan
    unbiased = out[1] * (len(x) / (len(x) - 1))
    for running, new in ((mean, out[0]), (var, unbiased)):
        if running is not None and np.isfinite(unbiased).all():
            running += momentum * (new - running)


def forward(
    y: Floats, x: Floats, stats: Floats, weight: Floats, bias: Floats, eps: float, workers: int
) -> None:
    factors = np.array([weight / np.sqrt(stats[1] + eps), bias], f32)
    _shared_combine(y, x, stats[0], factors, np.empty((0, 0), f32), workers)


def backward(
    dx: Floats,
    sums: Floats,
    grad: Floats,
    x: Floats,
    stats: Floats,
    weight: Floats,
    eps: float,
    of_batch: bool,
    workers: int,
) -> None:
    inverse = 1 / np.sqrt(stats[1] + eps)
    sums[:] = _shared_sums(grad, np.zeros_like(inverse), x, stats[0], workers).sum(0)
    sums[1] *= inverse
    gain = weight * inverse
    through = -gain * sums / len(x) if of_batch else np.zeros_like(sums)
    factors = np.array([through[1] * inverse, through[0], gain], f32)
    _shared_combine(dx, x, stats[0], factors, grad, workers)
