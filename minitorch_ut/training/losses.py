"""Losses. Each returns `(loss, grad)`: the mean, left on the device, and its gradient."""

from typing import Any

from minitorch_ut import ops
from minitorch_ut.backends.dtypes import arithmetic_dtype
from minitorch_ut.core import dispatch
from minitorch_ut.core.ops.checks import as_number, check_shape
from minitorch_ut.core.ops.creation import as_floats, as_indices, as_tensors, widened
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
    label_smoothing: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The mean of `-log softmax(logits)[target]`, for logits [..., classes] and targets [...].

    Targets equal to `ignore_index` count for nothing. `denominator` replaces the number of the
    others. With `overwrite`, the gradient takes the logits' memory. `label_smoothing` spreads
    that share of each target evenly over the classes.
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
    smoothing = as_number("cross_entropy", "label_smoothing", label_smoothing, high=1)
    if overwrite and rows._storage.master is None:
        loss, grad = (
            dispatch.run("cross_entropy", *arguments, True, smoothing, updates=[rows]),
            rows,
        )
    else:
        loss, grad = dispatch.run("cross_entropy", *arguments, False, smoothing)
    return loss, grad.reshape(logits.shape)


def mse(x: Any, y: Any, *, denominator: Any = None) -> tuple[Tensor, Tensor]:
    """The mean of `(x - y) ** 2` over equal shapes, and its gradient for `x`."""
    x, y, count = _pair("mse", x, y, denominator)
    loss, grad = dispatch.run("squared_error", x, y, count if isinstance(count, Tensor) else None)
    return loss, grad


def l1(x: Any, y: Any, *, denominator: Any = None) -> tuple[Tensor, Tensor]:
    """The mean of `abs(x - y)`."""
    x, y, count = _pair("l1", x, y, denominator)
    error = widened(x) - y
    return abs(error).sum() / count, (ops.sign(error) / count).astype(x.dtype)


def huber(x: Any, y: Any, delta: float = 1.0, *, denominator: Any = None) -> tuple[Tensor, Tensor]:
    """The mean of `(x - y) ** 2 / 2`, which goes on as a straight line past `delta`."""
    x, y, count = _pair("huber", x, y, denominator)
    if as_number("huber", "delta", delta) == 0:
        raise ArgumentError("huber: delta must be more than 0")
    error = widened(x) - y
    slope = ops.clip(error, -delta, delta)
    return (slope * (error - slope / 2)).sum() / count, (slope / count).astype(x.dtype)


def binary_cross_entropy_with_logits(
    logits: Any, targets: Any, *, pos_weight: Any = None, denominator: Any = None
) -> tuple[Tensor, Tensor]:
    """The mean of `-t log sigmoid(x) - (1 - t) log sigmoid(-x)`, for targets from 0 to 1.

    `pos_weight`, which broadcasts to the logits, multiplies the first term.
    """
    op = "binary_cross_entropy_with_logits"
    logits, targets, count = _pair(op, logits, targets, denominator)
    x = widened(logits)
    positive = targets.astype(x.dtype)
    negative = 1 - positive
    if pos_weight is not None:
        positive = positive * as_tensors(op, x, pos_weight)[1].broadcast_to(x.shape)
    # A term with no weight is 0, even beside an infinite logit.
    losses = sum(
        ops.where(weight == 0, 0.0, weight * ops.softplus(wrong))
        for weight, wrong in ((positive, -x), (negative, x))
    )
    grad = negative * ops.sigmoid(x) - positive * ops.sigmoid(-x)
    return ops.sum(losses) / count, (grad / count).astype(logits.dtype)


def _pair(op: str, x: Any, y: Any, denominator: Any) -> tuple[Tensor, Tensor, Any]:
    """A prediction and a target of one shape, and what the loss's sum is divided by."""
    x, y = as_tensors(op, x, y)
    (x,) = as_floats(op, x)
    check_shape(op, "the target", y, x.shape)
    return x, y, max(x.size, 1) if denominator is None else _as_denominator(op, denominator, x)


def _as_denominator(op: str, denominator: Any, like: Tensor) -> Tensor:
    if not isinstance(denominator, Tensor) and as_number(op, "denominator", denominator) == 0:
        raise ArgumentError(f"{op}: denominator must be more than 0")
    _, number = as_tensors(op, like, denominator)
    check_shape(op, "denominator", number, ())
    return number.astype(arithmetic_dtype(like.dtype))
