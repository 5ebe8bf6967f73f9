"""Rotary positions."""

import functools
from typing import Any

import numpy as np

from minitorch_ut.backends.dtypes import DType, arithmetic_dtype
from minitorch_ut.core import dispatch, tracing
from minitorch_ut.core.ops.checks import as_number
from minitorch_ut.core.ops.creation import as_floats, tensor
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ArgumentError, ShapeError

FORWARDS, BACKWARDS = 1.0, -1.0


def rotary(x: Any, base: float = 10000.0) -> Tensor:
    """For x [batch, heads, length, width]: turns elements i and i + width / 2 together.

    The angle is `position * base ** (-2 * i / width)`, as in transformers' Llama.
    """
    return _turn_all("rotary", x, base, FORWARDS)


def rotary_backward(grad: Any, base: float = 10000.0) -> Tensor:
    return _turn_all("rotary_backward", grad, base, BACKWARDS)


def _turn_all(op: str, x: Any, base: float, direction: float) -> Tensor:
    (x,) = as_floats(op, x)
    if x.ndim != 4 or x.shape[3] % 2:
        raise ShapeError(f"{op}: expected [batch, heads, length, even width], got {x.shape}")
    return turn(x.swapaxes(1, 2), x.shape[1], as_base(op, base), direction).swapaxes(1, 2)


def as_base(owner: str, base: Any) -> float:
    if as_number(owner, "the rotary base", base) == 0:
        raise ArgumentError(f"{owner}: the rotary base must be more than 0")
    return float(base)


def turn(
    x: Tensor, heads: int, base: float, direction: float, start: Tensor | None = None, end: int = 0
) -> Tensor:
    """Turns the first `heads` of [batch, length, heads, width], at positions below `end`."""
    # A power of two, so that one table serves many lengths.
    positions = 1 << (max(end, x.shape[1]) - 1).bit_length()
    turns = _turns(positions, x.shape[3], base, arithmetic_dtype(x.dtype), x.device)
    turned: Tensor = dispatch.run("rotary", x, turns, start, heads, direction)
    return turned


@functools.lru_cache(maxsize=16)
def _turns(positions: int, width: int, base: float, dtype: DType, device: str) -> Tensor:
    angles = np.outer(np.arange(positions), base ** (-np.arange(0, width, 2) / width))
    with tracing.recording(None):
        return tensor(np.hstack([np.cos(angles), np.sin(angles)]), dtype, device)
