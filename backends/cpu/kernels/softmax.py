"""Softmax over rows, for its own layer and for the loss."""

from numba import prange
from numpy import float32 as f32

from minitorch_ut.backends.cpu.kernels.jit import Floats, inline, parallel
from minitorch_ut.backends.cpu.kernels.scalar import NEGATIVE_INFINITY, ONE, ZERO, exp, row_max


@inline
def exponentiate(row: Floats) -> tuple[f32, f32]:
    """Replaces `row` by `exp(row - peak)`, and gives the peak and the sum."""
    peak = row_max(row)
    shift, total = ZERO if peak == NEGATIVE_INFINITY else peak, ZERO
    for i in range(len(row)):
        row[i] = exp(row[i] - shift)
        total += row[i]
    return peak, total


@parallel
def forward(y: Floats, x: Floats, scale: f32) -> None:
    """A row that is all -inf gives zeros."""
    for row in prange(len(x)):
        for i in range(x.shape[1]):
            y[row, i] = x[row, i] * scale
        total = exponentiate(y[row])[1]
        inverse = ZERO if total == ZERO else ONE / total
        for i in range(x.shape[1]):
            y[row, i] *= inverse


@parallel
def backward(dx: Floats, grad: Floats, y: Floats, scale: f32) -> None:
    for row in prange(len(y)):
        dot = ZERO
        for i in range(y.shape[1]):
            dot += grad[row, i] * y[row, i]
        for i in range(y.shape[1]):
            dx[row, i] = (grad[row, i] - dot) * y[row, i] * scale
