"""Random tensors and dropout, drawn from one counter for each device."""

import numbers
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from minitorch_ut.backends import get_backend
from minitorch_ut.backends.composite import Backend
from minitorch_ut.backends.dtypes import (
    FLOATS,
    INTEGERS,
    DType,
    arithmetic_dtype,
    as_dtype,
)
from minitorch_ut.core import dispatch, tracing
from minitorch_ut.core.ops.checks import as_gradient, as_number
from minitorch_ut.core.ops.creation import as_floats, check_fits
from minitorch_ut.core.ops.dense import check_residual
from minitorch_ut.core.ops.elementwise import minimum
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.core.views import ShapeLike, as_ints, as_shape
from minitorch_ut.errors import ArgumentError, DTypeError

LARGEST_BFLOAT16_BELOW_ONE = 1 - 2**-8

_seed = secrets.randbits(63)
# Each rank adds a multiple of this to the seed.
RANK_STRIDE = 0x1E3779B97F4A7C15
_rank = 0
# [seed, draws so far], kept on the device so that a captured step advances it.
_states: dict[Backend, Tensor] = {}


def seed(value: int) -> None:
    """Fix all of the framework's randomness, on every device."""
    global _seed
    tracing.forbid("mt.seed")
    if not isinstance(value, numbers.Integral) or not 0 <= int(value) < 2**63:
        raise ArgumentError(f"the seed must be an integer from 0 to 2**63 - 1, got {value!r}")
    _seed = int(value)
    for state in _states.values():
        state.assign(np.array([for_this_rank(_seed), 0]))


def for_this_rank(value: int) -> int:
    return (value + _rank * RANK_STRIDE) % 2**63


def set_rank(rank: int) -> None:
    """From now on, draw differently from the other ranks, whatever the seed."""
    global _rank
    _rank = rank
    for state in _states.values():
        state[0] = for_this_rank(_seed)


def random_state(backend: Backend) -> Tensor:
    if backend not in _states:
        with tracing.recording(None):
            _states[backend] = dispatch.upload(backend, np.array([for_this_rank(_seed), 0]))
    return _states[backend]


@contextmanager
def drawing_from(stream: int) -> Iterator[None]:
    """Draw on the CPU from a fixed seed, and then carry on as if nothing had been drawn."""
    state = random_state(get_backend("cpu"))
    before = state.numpy()
    state.assign(np.array([stream, 0]))
    try:
        yield
    finally:
        state.assign(before)


def next_key(backend: Backend) -> Tensor:
    state = random_state(backend)
    key: Tensor = dispatch.run("next_key", state, updates=[state])
    return key


def _draw(op: str, distribution: str, shape: ShapeLike, dtype: DType, device: str) -> Tensor:
    if dtype not in FLOATS:
        raise DTypeError(f"{op}: needs a float dtype, got {dtype}")
    shape = as_shape(shape)
    key = next_key(get_backend(device))
    values: Tensor = dispatch.run("random", distribution, key, shape, arithmetic_dtype(dtype))
    return values


def rand(shape: ShapeLike, dtype: Any = "float32", device: str = "cpu") -> Tensor:
    """Uniform on [0, 1)."""
    dtype = as_dtype(dtype)
    values = _draw("rand", "uniform", shape, dtype, device)
    if values.dtype != dtype:
        values = minimum(values, LARGEST_BFLOAT16_BELOW_ONE)
    return values.astype(dtype)


def randn(shape: ShapeLike, dtype: Any = "float32", device: str = "cpu") -> Tensor:
    """Standard normal."""
    return _draw("randn", "normal", shape, as_dtype(dtype), device).astype(dtype)


def randint(
    low: int, high: int, shape: ShapeLike, dtype: Any = "int64", device: str = "cpu"
) -> Tensor:
    """Uniform on the integers from `low` up to, and without, `high`; at most 2**32 of them."""
    (low, high), dtype = as_ints((low, high), "randint: low and high"), as_dtype(dtype)
    if dtype not in INTEGERS:
        raise DTypeError(f"randint: needs an integer dtype, got {dtype}")
    if not 0 < high - low <= 2**32:
        raise ArgumentError(f"randint: high - low must be from 1 to 2**32, got {high} - {low}")
    for extreme in (low, high - 1):
        check_fits(extreme, dtype)
    # 63 random bits from three float32 draws, since Metal has no float64.
    parts = (rand((3, *as_shape(shape)), device=device) * 2**21).astype("int64")
    bits = (parts[0] * 2**21 + parts[1]) * 2**21 + parts[2]
    return (bits % (high - low) + low).astype(dtype)


def as_seed(owner: str, given: Any) -> int:
    """For a generator on the host. Without one, it is drawn, so that `mt.seed` fixes it."""
    if given is None:
        return int(randint(0, 2**32, ()))
    if not isinstance(given, numbers.Integral) or given < 0:
        raise ArgumentError(f"{owner}: seed must be an integer of 0 or more, got {given!r}")
    return int(given)


class DropoutSaved(NamedTuple):
    """The mask is drawn again from its key, not kept."""

    key: Tensor
    p: float
    shape: tuple[int, ...]


def dropout(x: Any, p: float, *, residual: Any = None) -> tuple[Tensor, DropoutSaved]:
    """Zero each element with probability `p`, divide the rest by `1 - p`, and add `residual`."""
    x, residual = as_floats("dropout", x, residual)
    check_residual(residual, x.shape)
    p = as_number("dropout", "p", p, high=1)
    key = next_key(x._backend)
    return dispatch.run("dropout", x, key, p, residual), DropoutSaved(key, p, x.shape)


def dropout_backward(grad: Any, saved: DropoutSaved) -> Tensor:
    (grad,) = as_floats("dropout_backward", grad)
    grad = as_gradient("dropout_backward", grad, grad, saved.shape)
    dx: Tensor = dispatch.run("dropout", grad, saved.key, saved.p, None)
    return dx
