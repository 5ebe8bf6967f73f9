"""The activations."""

import math

import numpy as np
from numba import prange
from numpy import float32 as f32

from minitorch_ut.backends.composite.activations import GELU_CUBIC, GELU_SCALE, SATURATED
from minitorch_ut.backends.cpu.kernels.jit import Floats, inline, ordered, parallel, serial, share
from minitorch_ut.backends.cpu.kernels.scalar import HALF, ONE, ZERO, exp
from minitorch_ut.backends.cpu.kernels.sums import add_partials, add_row, run_count
from minitorch_ut.backends.options import ACTIVATIONS

KINDS = {kind: code for code, kind in enumerate(ACTIVATIONS)}
RELU, GELU, GELU_EXACT, SILU, SIGMOID, TANH = KINDS.values()
# The tanh form is x * sigmoid(LINEAR x + CUBIC x^3).
LINEAR, CUBIC = f32(2 * GELU_SCALE), f32(2 * GELU_SCALE * GELU_CUBIC)
ROOT_HALF, NORMAL_PEAK = f32(math.sqrt(0.5)), f32(1 / math.sqrt(2 * math.pi))
LOWEST, HIGHEST = f32(-SATURATED), f32(SATURATED)


@inline
def _floored(x: f32) -> f32:
    return LOWEST if x < LOWEST else x


@inline
def _clamped(x: f32) -> f32:
    floored: f32 = _floored(x)
    return HIGHEST if floored > HIGHEST else floored


@inline
def _times_sigmoid(factor: f32, x: f32) -> f32:
    """`exp` is capped, so the quotient alone would never reach 0."""
    y: f32 = factor / (ONE + exp(-x))
    return ZERO if x < f32(-87) else y


@inline
def _sigmoid(x: f32) -> f32:
    y: f32 = _times_sigmoid(ONE, x)
    return y


@inline
def _tanh(x: f32) -> f32:
    """Near zero, the sigmoid form would cancel, so a series takes over."""
    s = x * x
    series = x * (ONE + s * (f32(-1 / 3) + s * (f32(2 / 15) + s * f32(-17 / 315))))
    far = f32(2) * _sigmoid(x + x) - ONE
    y: f32 = series if s < f32(0.04) else far
    return y


@inline
def _cubic(x: f32) -> f32:
    return x * (LINEAR + CUBIC * x * x)


@inline
def _exact_gate(x: f32) -> f32:
    return HALF + HALF * f32(math.erf(x * ROOT_HALF))


@serial
def _forward(y: Floats, x: Floats, kind: int) -> None:
    if kind == RELU:
        for i in range(len(x)):
            y[i] = ZERO if x[i] < ZERO else x[i]
    elif kind == GELU:
        for i in range(len(x)):
            y[i] = _times_sigmoid(x[i], _cubic(x[i]))
    elif kind == SILU:
        for i in range(len(x)):
            y[i] = _times_sigmoid(x[i], x[i])
    elif kind == SIGMOID:
        for i in range(len(x)):
            y[i] = _sigmoid(x[i])
    elif kind == TANH:
        for i in range(len(x)):
            y[i] = _tanh(x[i])
    else:
        for i in range(len(x)):
            y[i] = _floored(x[i]) * _exact_gate(x[i])


@inline
def _backward(dx: Floats, grad: Floats, x: Floats, kind: int) -> None:
    if kind == RELU:
        for i in range(len(x)):
            passed = grad[i]
            dx[i] = ZERO if x[i] <= ZERO else passed
    elif kind == GELU:
        for i in range(len(x)):
            near = _clamped(x[i])
            gate = _sigmoid(_cubic(near))
            slope = gate * (ONE - gate) * (LINEAR + f32(3) * CUBIC * near * near)
            dx[i] = grad[i] * (gate + near * slope)
    elif kind in (SILU, SIGMOID):
        for i in range(len(x)):
            gate = _sigmoid(x[i])
            slope = gate * (ONE - gate)
            dx[i] = grad[i] * (slope if kind == SIGMOID else gate + _clamped(x[i]) * slope)
    elif kind == TANH:
        for i in range(len(x)):
            gate = _sigmoid(x[i] + x[i])
            dx[i] = grad[i] * f32(4) * gate * (ONE - gate)
    else:
        for i in range(len(x)):
            slope = NORMAL_PEAK * exp(-HALF * x[i] * x[i])
            dx[i] = grad[i] * (_exact_gate(x[i]) + _clamped(x[i]) * slope)


@parallel
def forward(y: Floats, x: Floats, kind: int, workers: int) -> None:
    for worker in prange(workers):
        start, stop = share(len(x), worker, workers)
        _forward(y[start:stop], x[start:stop], kind)


@parallel
def backward(
    dx: Floats, grad: Floats, x: Floats, kind: int, bias_grad: Floats, workers: int
) -> None:
    runs = run_count(len(x), workers)
    partials = np.empty((runs, len(bias_grad)), np.float32)
    for run in prange(runs):
        start, stop = share(len(x), run, runs)
        partials[run][:] = 0
        for row in range(start, stop):
            _backward(dx[row], grad[row], x[row], kind)
            add_row(partials[run], dx[row])
    add_partials(bias_grad, partials)


@ordered
def _scaled_silu(x: f32, opened: f32, factor: f32) -> f32:
    """In another order, the product could overflow before a shut gate zeroes it."""
    y: f32 = _floored(x) * opened * factor
    return y


@serial
def _swiglu(y: Floats, gate: Floats, value: Floats) -> None:
    for i in range(len(y)):
        y[i] = _scaled_silu(gate[i], _sigmoid(gate[i]), value[i])


@parallel
def swiglu(y: Floats, x: Floats, workers: int) -> None:
    half = y.shape[1]
    for worker in prange(workers):
        start, stop = share(len(x), worker, workers)
        for row in range(start, stop):
            _swiglu(y[row], x[row, :half], x[row, half:])


@serial
def _swiglu_backward(
    gate_grad: Floats, value_grad: Floats, grad: Floats, gate: Floats, value: Floats
) -> None:
    for i in range(len(grad)):
        opened = _sigmoid(gate[i])
        gate_grad[i] = grad[i] * value[i] * opened * (ONE + _clamped(gate[i]) * (ONE - opened))
        value_grad[i] = _scaled_silu(gate[i], opened, grad[i])


@parallel
def swiglu_backward(dx: Floats, grad: Floats, x: Floats, workers: int) -> None:
    half = grad.shape[1]
    for worker in prange(workers):
        start, stop = share(len(x), worker, workers)
        for i in range(start, stop):
            _swiglu_backward(dx[i, :half], dx[i, half:], grad[i], x[i, :half], x[i, half:])
