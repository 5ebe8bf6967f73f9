"""Losses. Each returns `(loss, grad)`: the mean, left on the device, and its gradient.

In a data-parallel job, a loss that awaits backward is over all the ranks' targets. Each rank
divides by the ranks' mean count, so that the mean of their gradients is that of the whole batch.
"""

import functools
from collections.abc import Callable
from typing import Any, ParamSpec

from minitorch_ut import ops
from minitorch_ut.backends.dtypes import arithmetic_dtype
from minitorch_ut.backends.views import as_ints
from minitorch_ut.core import dispatch
from minitorch_ut.core.layer import Layer, as_input
from minitorch_ut.core.ops.checks import as_flag, as_number, check_shape, check_sizes
from minitorch_ut.core.ops.creation import as_floats, as_indices, as_tensors, widened
from minitorch_ut.core.ops.linalg import as_matrix
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ArgumentError, DTypeError, ShapeError
from minitorch_ut.layers import Linear, TiedHead
from minitorch_ut.training import parallel

Arguments = ParamSpec("Arguments")
CHUNK_LOGITS = 1 << 29


def _over_ranks(
    loss_of: Callable[Arguments, tuple[Tensor, Tensor]],
) -> Callable[Arguments, tuple[Tensor, Tensor]]:
    @functools.wraps(loss_of)
    def averaged(*args: Arguments.args, **options: Arguments.kwargs) -> tuple[Tensor, Tensor]:
        loss, grad = loss_of(*args, **options)
        if (world := parallel.current())._awaits_backward():
            world._average([loss])
        grad._storage.is_gradient = True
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
    op = "cross_entropy"
    overwrite = as_flag(op, "overwrite", overwrite)
    logits, targets, ignored, smoothing = _classified(
        op, "logits [..., classes]", logits, targets, ignore_index, label_smoothing
    )
    count = _denominator(op, denominator, logits, lambda: _count(targets, ignored))
    loss, grad = _cross_entropy(as_matrix(logits), targets, ignored, count, overwrite, smoothing)
    return loss, grad.reshape(logits.shape)


def chunked_cross_entropy(
    head: Layer,
    hidden: Any,
    targets: Any,
    ignore_index: int = -100,
    *,
    denominator: Any = None,
    label_smoothing: float = 0.0,
    rows: int | None = None,
) -> tuple[Tensor, Tensor | None]:
    """`cross_entropy(head(hidden), targets)`, `rows` at a time, so the logits never exist whole.

    It also runs `head.backward`, and gives the gradient of `hidden` [..., width]; or `None`, when
    `head` saves nothing, as in eval mode. `head` must treat each row by itself. By default, a chunk
    has up to 2 ** 29 logits.
    """
    op = "chunked_cross_entropy"
    if not isinstance(head, Layer):
        raise DTypeError(f"{op}: head must be an mt.Layer, got {type(head).__name__}")
    rows = rows_in_a_chunk(head) if rows is None else rows
    check_sizes(op, rows=rows)
    hidden, targets, ignored, smoothing = _classified(
        op, "hidden [..., width]", as_input(head, hidden), targets, ignore_index, label_smoothing
    )
    inputs, waiting, losses, grads = as_matrix(hidden), len(head.__calls__.calls), [], []
    for start in range(0, max(len(inputs), 1), rows):
        part = slice(start, start + rows)
        logits = head(inputs[part])
        if not isinstance(logits, Tensor) or logits.shape[:-1] != targets[part].shape:
            raise ShapeError(f"{op}: head must give one tensor, [rows, classes] for [rows, width]")
        if start == 0:
            is_shared = parallel.current()._awaits_backward()
            count = _denominator(op, denominator, logits, lambda: _count(targets, ignored))
            if count is None and len(inputs) > rows:
                count = ops.maximum(_count(targets, ignored), 1).astype(
                    arithmetic_dtype(logits.dtype)
                )
        # Any other head may have saved its output, or given back its input.
        overwrite = type(head) in (Linear, TiedHead) and not getattr(head, "activation", None)
        loss, grad = _cross_entropy(logits, targets[part], ignored, count, overwrite, smoothing)
        losses.append(loss)
        if len(head.__calls__.calls) > waiting:
            grads.append(head.backward(grad))
        del logits, grad

    loss = sum(losses[1:], losses[0])
    if is_shared:
        parallel.current()._average([loss])
    if not grads:
        return loss, None
    return loss, (grads[0] if len(grads) == 1 else ops.concatenate(grads)).reshape(hidden.shape)


def rows_in_a_chunk(head: Layer) -> int:
    """A power of two. The head's longest axis is taken for its number of classes."""
    classes = max((max(x.shape, default=1) for x in head.parameters()), default=1)
    return 1 << max((CHUNK_LOGITS // max(classes, 1)).bit_length() - 1, 0)


def _classified(
    op: str, expected: str, x: Any, targets: Any, ignore_index: int, label_smoothing: float
) -> tuple[Tensor, Tensor, int, float]:
    """The arguments, checked, with the targets in one row."""
    (x,) = as_floats(op, as_tensors(op, x, targets)[0])
    targets = as_indices(op, "targets", targets, x)
    if x.ndim == 0 or x.shape[-1] == 0 or targets.shape != x.shape[:-1]:
        raise ShapeError(
            f"{op}: expected {expected} and targets [...], got {x.shape} and {targets.shape}"
        )
    dtype = "int32" if targets.dtype == "uint8" else targets.dtype
    (ignored,) = as_ints((ignore_index,), f"{op}: ignore_index")
    smoothing = as_number(op, "label_smoothing", label_smoothing, high=1)
    return x, targets.reshape(targets.size).astype(dtype), ignored, smoothing


def _count(targets: Tensor, ignored: int) -> Tensor:
    count: Tensor = dispatch.run("count_targets", targets, ignored)
    return count


def _cross_entropy(
    rows: Tensor,
    targets: Tensor,
    ignored: int,
    count: Tensor | None,
    overwrite: bool,
    smoothing: float,
) -> tuple[Tensor, Tensor]:
    arguments = rows, targets, ignored, count
    if overwrite and rows._storage.master is None:
        return dispatch.run("cross_entropy", *arguments, True, smoothing, updates=[rows]), rows
    loss, grad = dispatch.run("cross_entropy", *arguments, False, smoothing)
    return loss, grad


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
