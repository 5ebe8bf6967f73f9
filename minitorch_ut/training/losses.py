"""Losses. Each returns `(loss, grad)`: the mean, left on the device, and its gradient.

In a data-parallel job, a loss that awaits backward is over all the ranks' targets. Each rank
divides by the ranks' mean count, so that the mean of their gradients is that of the whole batch.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from minitorch_ut import ops
from minitorch_ut.backends.dtypes import arithmetic_dtype
from minitorch_ut.core import dispatch
from minitorch_ut.core.ops.checks import as_number, check_shape
from minitorch_ut.core.ops.creation import as_floats, as_indices, as_tensors, widened
from minitorch_ut.core.ops.linalg import as_matrix
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.core.views import as_ints
from minitorch_ut.errors import ArgumentError, ShapeError
from minitorch_ut.training import parallel

Arguments = ParamSpec("Arguments")


def _over_ranks(
    loss_of: Callable[Arguments, tuple[Tensor, Tensor]],
) -> Callable[Arguments, tuple[Tensor, Tensor]]:
    @functools.wraps(loss_of)
    def averaged(*args: Arguments.args, **options: Arguments.kwargs) -> tuple[Tensor, Tensor]:
        loss, grad = loss_of(*args, **options)
        if (world := parallel.current())._awaits_backward():
            world._average([loss])
        return loss, grad

    return averaged


@_over_ranks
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
    targets = targets.reshape(targets.size).astype(
        "int32" if targets.dtype == "uint8" else targets.dtype
    )
    (ignored,) = as_ints((ignore_index,), "cross_entropy: ignore_index")
    count = _denominator(
        "cross_entropy",
        denominator,
        logits,
        lambda: dispatch.run("count_targets", targets, ignored),
    )
    arguments = rows, targets, ignored, count
    smoothing = as_number("cross_entropy", "label_smoothing", label_smoothing, high=1)
    if overwrite and rows._storage.master is None:
        loss, grad = (
            dispatch.run("cross_entropy", *arguments, True, smoothing, updates=[rows]),
            rows,
        )
    else:
        loss, grad = dispatch.run("cross_entropy", *arguments, False, smoothing)
    return loss, grad.reshape(logits.shape)


@_over_ranks
def mse(x: Any, y: Any, *, denominator: Any = None) -> tuple[Tensor, Tensor]:
    """The mean of `(x - y) ** 2` over equal shapes, and its gradient for `x`."""
    x, y, count = _pair("mse", x, y, denominator)
    loss, grad = dispatch.run("squared_error", x, y, count if isinstance(count, Tensor) else None)
    return loss, grad


@_over_ranks
def l1(x: Any, y: Any, *, denominator: Any = None) -> tuple[Tensor, Tensor]:
    """The mean of `abs(x - y)`."""
    x, y, count = _pair("l1", x, y, denominator)
    error = widened(x) - y
    return abs(error).sum() / count, (ops.sign(error) / count).astype(x.dtype)


@_over_ranks
def huber(x: Any, y: Any, delta: float = 1.0, *, denominator: Any = None) -> tuple[Tensor, Tensor]:
    """The mean of `(x - y) ** 2 / 2`, which goes on as a straight line past `delta`."""
    x, y, count = _pair("huber", x, y, denominator)
    if as_number("huber", "delta", delta) == 0:
        raise ArgumentError("huber: delta must be more than 0")
    error = widened(x) - y
    slope = ops.clip(error, -delta, delta)
    return (slope * (error - slope / 2)).sum() / count, (slope / count).astype(x.dtype)


@_over_ranks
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
    count = _denominator(op, denominator, x, lambda: ops.full((), x.size, "float32", x.device))
    return x, y, max(x.size, 1) if count is None else count


def _denominator(op: str, given: Any, like: Tensor, count: Callable[[], Tensor]) -> Tensor | None:
    """`None` stands for the plain count."""
    dtype, world = arithmetic_dtype(like.dtype), parallel.current()
    number: Tensor | None = None
    if given is not None:
        if (
            not isinstance(given, Tensor)
            and as_number(op, "denominator", given) == 0
            and world.size == 1
        ):
            raise ArgumentError(f"{op}: denominator must be more than 0")
        number = as_tensors(op, like, given)[1].astype(dtype)
        check_shape(op, "denominator", number, ())
    if not world._awaits_backward():
        return number
    shared = count().astype(dtype) if number is None else number.copy()
    world._average([shared])
    return ops.maximum(shared, 1 / world.size) if number is None else shared
