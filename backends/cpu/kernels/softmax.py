"""Softmax over rows, for its own layer, for attention and for the loss."""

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


@inline
def normalize(row: Floats) -> None:
    """Softmax in place. A row that is all -inf becomes zeros."""
    total = exponentiate(row)[1]
    inverse = ZERO if total == ZERO else ONE / total
    for i in range(len(row)):
        row[i] *= inverse


@inline
def pull_back(grad: Floats, y: Floats, scale: f32) -> None:
    """Turns the gradient of the softmax `y` into that of its input, in place."""
    dot = ZERO
    for i in range(len(y)):
        dot += grad[i] * y[i]
    for i in range(len(y)):
        grad[i] = (grad[i] - dot) * y[i] * scale


@parallel
def forward(y: Floats, x: Floats, scale: f32) -> None:
    for row in prange(len(x)):
        for i in range(x.shape[1]):
            y[row, i] = x[row, i] * scale
        normalize(y[row])


@parallel
def backward(dx: Floats, grad: Floats, y: Floats, scale: f32) -> None:
    for row in prange(len(y)):
        for i in range(y.shape[1]):
            dx[row, i] = grad[row, i]
        pull_back(dx[row], y[row], scale)
