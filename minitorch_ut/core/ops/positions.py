"""Rotary and sinusoidal positions."""

import functools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from minitorch_ut.backends.dtypes import DType, arithmetic_dtype
from minitorch_ut.core import dispatch, tracing
from minitorch_ut.core.ops.checks import as_number
from minitorch_ut.core.ops.creation import as_floats, tensor
from minitorch_ut.core.ops.indexing import gather_rows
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
    if as_number(owner, "the base", base) == 0:
        raise ArgumentError(f"{owner}: the base must be more than 0")
    return float(base)


def turn(
    x: Tensor,
    heads: int,
    base: float,
    direction: float,
    positions: Tensor | None = None,
    end: int = 0,
) -> Tensor:
    """Turns the first `heads` of [batch, length, heads, width].

    The tokens are at 0, 1 and so on, or at `positions` [length], which are below `end`.
    """
    turns = _turns(
        _rounded_up(max(end, x.shape[1])), x.shape[3], base, arithmetic_dtype(x.dtype), x.device
    )
    if positions is not None:
        turns = gather_rows(turns, positions, "rotary", "position")
    turned: Tensor = dispatch.run("rotary", x, turns, heads, direction)
    return turned


def waves(length: int, width: int, base: float, like: Tensor) -> Tensor:
    """[at least `length`, width], with sines and cosines in turn."""
    return _waves(_rounded_up(length), width, base, as_floats("waves", like)[0].dtype, like.device)


def _rounded_up(length: int) -> int:
    """To a power of two, so that one table serves many lengths."""
    return 1 << (length - 1).bit_length()


def _angles(positions: int, width: int, base: float) -> NDArray[Any]:
    return np.outer(np.arange(positions), base ** (-np.arange(0, width, 2) / width))


@functools.lru_cache(maxsize=16)
def _turns(positions: int, width: int, base: float, dtype: DType, device: str) -> Tensor:
    angles = _angles(positions, width, base)
    with tracing.recording(None):
        return tensor(np.hstack([np.cos(angles), np.sin(angles)]), dtype, device)


@functools.lru_cache(maxsize=16)
def _waves(positions: int, width: int, base: float, dtype: DType, device: str) -> Tensor:
    angles = _angles(positions, width, base)
    pairs = np.stack([np.sin(angles), np.cos(angles)], 2).reshape(positions, -1)
    with tracing.recording(None):
        return tensor(pairs[:, :width], dtype, device)
