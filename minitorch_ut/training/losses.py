"""Losses. Each returns `(loss, grad)`: the mean, left on the device, and its gradient."""

from typing import Any

from minitorch_ut.backends.dtypes import arithmetic_dtype
from minitorch_ut.core import dispatch
from minitorch_ut.core.ops.checks import as_number, check_shape
from minitorch_ut.core.ops.creation import as_floats, as_indices, as_tensors
from minitorch_ut.core.ops.linalg import as_matrix
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.core.views import as_ints
from minitorch_ut.errors import ArgumentError, ShapeError


def cross_entropy(
    logits: Any,
    targets: Any,
    ignore_index: int = -100,
    overwrite: bool = False,
    *,
    denominator: Any = None,
) -> tuple[Tensor, Tensor]:
    """The mean of `-log softmax(logits)[target]`, for logits [..., classes] and targets [...].

    Targets equal to `ignore_index` count for nothing. `denominator` replaces the number of the
    others. With `overwrite`, the gradient takes the logits' memory.
    """
    (logits,) = as_floats("cross_entropy", as_tensors("cross_entropy", logits, targets)[0])
    targets = as_indices("cross_entropy", "targets", targets, logits)
    if logits.ndim == 0 or logits.shape[-1] == 0 or targets.shape != logits.shape[:-1]:
        raise ShapeError(
            "cross_entropy: expected logits [..., classes] and targets [...], "
            f"got {logits.shape} and {targets.shape}"
        )
    rows = as_matrix(logits)
    arguments = (
        rows,
        targets.reshape(targets.size).astype(
            "int32" if targets.dtype == "uint8" else targets.dtype
        ),
        *as_ints((ignore_index,), "cross_entropy: ignore_index"),
        None if denominator is None else _as_denominator("cross_entropy", denominator, logits),
    )
    if overwrite and rows._storage.master is None:
        loss, grad = dispatch.run("cross_entropy", *arguments, True, updates=[rows]), rows
    else:
        loss, grad = dispatch.run("cross_entropy", *arguments, False)
    return loss, grad.reshape(logits.shape)


def mse(x: Any, y: Any, *, denominator: Any = None) -> tuple[Tensor, Tensor]:
    """The mean of `(x - y) ** 2` over equal shapes, and its gradient for `x`."""
    x, y = as_tensors("mse", x, y)
    (x,) = as_floats("mse", x)
    check_shape("mse", "y", y, x.shape)
    count = max(x.size, 1) if denominator is None else _as_denominator("mse", denominator, x)
    error = x.astype(arithmetic_dtype(x.dtype)) - y
    return (error * error).sum() / count, (error * (2 / count)).astype(x.dtype)


def _as_denominator(op: str, denominator: Any, like: Tensor) -> Tensor:
    if not isinstance(denominator, Tensor) and as_number(op, "denominator", denominator) == 0:
        raise ArgumentError(f"{op}: denominator must be more than 0")
    _, number = as_tensors(op, like, denominator)
    check_shape(op, "denominator", number, ())
    return number.astype(arithmetic_dtype(like.dtype))
