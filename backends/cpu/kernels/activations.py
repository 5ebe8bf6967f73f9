"""The activations."""

import math

import numpy as np
from numba import prange
from numpy import float32 as f32

from minitorch_ut.backends.composite.activations import GELU_CUBIC, GELU_SCALE
from minitorch_ut.backends.cpu.kernels.jit import Floats, inline, parallel, serial, share
from minitorch_ut.backends.cpu.kernels.scalar import HALF, ONE, ZERO, exp
from minitorch_ut.backends.cpu.kernels.sums import add_row, add_rows

KINDS = {x: i for i, x in enumerate(("relu", "gelu", "gelu_exact", "silu", "sigmoid", "tanh"))}
RELU, GELU, GELU_EXACT, SILU, SIGMOID, TANH = KINDS.values()
# The tanh form is x * sigmoid(LINEAR x + CUBIC x^3).
LINEAR, CUBIC = f32(2 * GELU_SCALE), f32(2 * GELU_SCALE * GELU_CUBIC)
ROOT_HALF, NORMAL_PEAK = f32(math.sqrt(0.5)), f32(1 / math.sqrt(2 * math.pi))


@inline
def _sigmoid(x: f32) -> f32:
    y: f32 = ONE / (ONE + exp(-x))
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
def _gate(x: f32) -> f32:
    gate: f32 = _sigmoid(x * (LINEAR + CUBIC * x * x))
    return gate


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
            y[i] = x[i] * _gate(x[i])
    elif kind == SILU:
        for i in range(len(x)):
            y[i] = x[i] * _sigmoid(x[i])
    elif kind == SIGMOID:
        for i in range(len(x)):
            y[i] = _sigmoid(x[i])
    elif kind == TANH:
        for i in range(len(x)):
            y[i] = _tanh(x[i])
    else:
        for i in range(len(x)):
            y[i] = x[i] * _exact_gate(x[i])


@inline
def _backward(dx: Floats, grad: Floats, x: Floats, kind: int) -> None:
    if kind == RELU:
        for i in range(len(x)):
            passed = grad[i]
            dx[i] = ZERO if x[i] <= ZERO else passed
    elif kind == GELU:
        for i in range(len(x)):
            gate = _gate(x[i])
            slope = gate * (ONE - gate) * (LINEAR + f32(3) * CUBIC * x[i] * x[i])
            dx[i] = grad[i] * (gate + x[i] * slope)
    elif kind in (SILU, SIGMOID):
        for i in range(len(x)):
            gate = _sigmoid(x[i])
            slope = gate * (ONE - gate)
            dx[i] = grad[i] * (slope if kind == SIGMOID else gate + x[i] * slope)
    elif kind == TANH:
        for i in range(len(x)):
            gate = _sigmoid(x[i] + x[i])
            dx[i] = grad[i] * f32(4) * gate * (ONE - gate)
    else:
        for i in range(len(x)):
            slope = NORMAL_PEAK * exp(-HALF * x[i] * x[i])
            dx[i] = grad[i] * (_exact_gate(x[i]) + x[i] * slope)


@parallel
def forward(y: Floats, x: Floats, kind: int, workers: int) -> None:
    for worker in prange(workers):
        start, stop = share(len(x), worker, workers)
        _forward(y[start:stop], x[start:stop], kind)


@parallel
def backward(
    dx: Floats, grad: Floats, x: Floats, kind: int, bias_grad: Floats, workers: int
) -> None:
    partials = np.empty((workers, len(bias_grad)), np.float32)
    for worker in prange(workers):
        start, stop = share(len(x), worker, workers)
        partials[worker][:] = 0
        for row in range(start, stop):
            _backward(dx[row], grad[row], x[row], kind)
            add_row(partials[worker], dx[row])
    add_rows(bias_grad, partials)


@serial
def _swiglu(y: Floats, gate: Floats, value: Floats) -> None:
    for i in range(len(y)):
        y[i] = gate[i] * value[i] / (ONE + exp(-gate[i]))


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
        gate_grad[i] = grad[i] * value[i] * opened * (ONE + gate[i] * (ONE - opened))
        value_grad[i] = grad[i] * gate[i] * opened


@parallel
def swiglu_backward(dx: Floats, grad: Floats, x: Floats, workers: int) -> None:
    half = grad.shape[1]
    for worker in prange(workers):
        start, stop = share(len(x), worker, workers)
        for i in range(start, stop):
            _swiglu_backward(dx[i, :half], dx[i, half:], grad[i], x[i, :half], x[i, half:])
