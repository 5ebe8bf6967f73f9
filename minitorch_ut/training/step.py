"""What a trainer does with a batch: it cuts it into parts, and takes the mean over them."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from minitorch_ut import ops
from minitorch_ut.backends.dtypes import arithmetic_dtype
from minitorch_ut.core import tracing
from minitorch_ut.core.graphs import map_leaves
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.members import placement_of
from minitorch_ut.core.module import Module
from minitorch_ut.core.ops.creation import is_host_array
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ArgumentError, DTypeError, ShapeError
from minitorch_ut.training import parallel

# The arguments of a step: a tuple, or a dict of keywords.
Batch = Any
Function = Callable[..., Any]
Values = dict[str, Tensor]
# The weight of a part that has no targets. Gradients are divided by it, so it cannot be 0.
LEAST_WEIGHT = 2.0**-40


def supervised(model: Any, loss: Function, metrics: Mapping[str, Function]) -> Function:
    """The step for batches of the model's inputs and then the targets."""

    def step(*batch: Any, **named: Any) -> dict[str, Any]:
        if named or len(batch) < 2:
            raise ArgumentError(
                "Trainer: with loss=, a batch is a tuple of the model's inputs and then the "
                "targets; for any other batch, pass step="
            )
        outputs, targets = model(*batch[:-1]), batch[-1]
        wanted = {} if model.training else metrics
        # Before the loss, which may overwrite the outputs.
        found = {name: _followed(metric)(outputs, targets) for name, metric in wanted.items()}
        returned = _followed(loss)(outputs, targets)
        if not isinstance(returned, tuple) or len(returned) < 2:
            raise DTypeError(
                "Trainer: loss must return the loss and then a gradient for each of the model's "
                f"outputs, as mt.mse does; got {type(returned).__name__}"
            )
        if model.training:
            grads = returned[1:]
            model.backpropagate(*grads[0] if isinstance(grads[0], tuple) else grads)
        return {"loss": returned[0]} | found

    return step


def _followed(function: Function) -> Function:
    """Has the step traced again when a variable that a user's function reads has changed."""
    trace, module = tracing.active(), str(getattr(function, "__module__", ""))
    if trace is not None and not module.startswith("minitorch_ut."):
        trace.guards.follow(function)
    return function


def as_batch(item: Any) -> Batch:
    if isinstance(item, Mapping):
        return dict(item)
    return tuple(item) if isinstance(item, tuple | list) else (item,)


def is_array(x: Any) -> bool:
    return isinstance(x, Tensor) or is_host_array(x)


def arrays_in(batch: Batch) -> list[Any]:
    leaves: list[Any] = []
    map_leaves(leaves.append, batch)
    return [x for x in leaves if is_array(x)]


def rows_of(batch: Batch) -> int:
    return next((len(x) for x in arrays_in(batch) if x.ndim), 1)


class Step:
    """A user's step, whose loss and gradients are means over the targets of the batch it is given.

    A part's weight is what the first of our losses divided by; or, with none of ours, its rows.
    """

    def __init__(self, model: Module, function: Function, accumulate: int) -> None:
        self.model, self.function, self.accumulate = model, function, accumulate

    def cut(self, batch: Batch) -> list[Batch]:
        """This rank's rows, in up to `accumulate` parts. Every rank gets as many parts."""
        world = parallel.current()
        if self.accumulate == world.size == 1:
            return [batch]
        shapes = [tuple(x.shape) for x in arrays_in(batch) if x.ndim]
        if not shapes and self.accumulate == 1:
            return [batch]
        if len({shape[0] for shape in shapes}) != 1:
            raise ShapeError(
                "Trainer: to be cut into parts or shared among ranks, a batch needs arrays with "
                f"equally many rows; got {', '.join(map(str, shapes)) or 'none'}"
            )
        rows = shapes[0][0]
        count = max(min(self.accumulate, rows // world.size), 1)

        def part(position: int) -> Batch:
            start, stop = (rows * i // (world.size * count) for i in (position, position + 1))
            return map_leaves(lambda x: x[start:stop] if is_array(x) and x.ndim else x, batch)

        return [part(world.rank * count + i) for i in range(count)]

    def train(self, parts: Sequence[Batch]) -> Values:
        """Leaves the gradients of the whole batch, and gives its loss and other values."""
        world = parallel.current()
        if len(parts) == world.size == 1:
            return {name: x.mean() if x.ndim else x for name, x in self._call(parts[0]).items()}
        weights: list[Tensor] = []
        sums: Values = {}
        is_counted = True

        def begin_part(count: Tensor) -> None:
            # The buffers hold the weighted sum so far, divided by the weight of the part that
            # adds to them next. So a step needs to know nothing of the other parts.
            weights.append(ops.maximum(count, LEAST_WEIGHT))
            if len(weights) > 1:
                self._scale_gradients(weights[-2] / weights[-1])

        for position, part in enumerate(parts):
            if not is_counted:
                begin_part(self._number(rows_of(part)))
            with parallel.counting(begin_part if is_counted else lambda _: None):
                values = self._call(part)
            if len(weights) == position:
                if position:
                    raise ArgumentError("Trainer: step must use the same losses for every part")
                is_counted = False
                begin_part(self._number(rows_of(part)))
            for name, x in values.items():
                share = x.mean() * weights[-1] if rows_of(part) else self._number(0)
                sums[name] = sums[name] + share if name in sums else share

        totals = ops.stack([sum(weights[1:], weights[0]), *sums.values()])
        if world.size > 1:
            world._average([totals])
        # Our losses have weighed the ranks already, and this would delay the averaging.
        if len(parts) > 1 or not is_counted:
            self._scale_gradients(weights[-1] / totals[0])
        return {name: total / totals[0] for name, total in zip(sums, totals[1:], strict=True)}

    def evaluate(self, part: Batch) -> Values:
        """For each value, a sum and what to divide it by."""
        counts: list[Tensor] = []
        with parallel.counting(counts.append):
            values = self._call(part)
        weight = counts[0] if counts else self._number(rows_of(part))
        return {
            name: ops.stack(
                [x.sum(), self._number(x.size)]
                if x.ndim
                else [ops.where(weight > 0, x * weight, 0.0), weight]
            )
            for name, x in values.items()
        }

    def _call(self, batch: Batch) -> Values:
        function = _followed(self.function)
        returned = function(**batch) if isinstance(batch, dict) else function(*batch)
        values = dict(returned) if isinstance(returned, Mapping) else {"loss": returned}
        if not isinstance(values.get("loss"), Tensor):
            raise DTypeError(
                "Trainer: step must return the loss as a tensor, or a dict that has it under "
                f"'loss'; got {type(returned).__name__}"
            )
        for name, x in values.items():
            if not (isinstance(name, str) and isinstance(x, Tensor)):
                raise DTypeError(f"Trainer: {name!r} must name a tensor, got {type(x).__name__}")
        dtype = self._number(0).dtype
        return {name: x.astype(dtype) for name, x in values.items()}

    @property
    def _number(self) -> Callable[[int], Tensor]:
        backend, dtype = placement_of(self.model)
        return functools.partial(ops.full, (), dtype=arithmetic_dtype(dtype), device=backend.device)

    def _scale_gradients(self, factor: Tensor) -> None:
        for parameter in self.model.parameters():
            if not parameter.frozen:
                parameter.grad.assign(parameter.grad * factor)


def as_step(model: Any, loss: Any, metrics: Any, step: Any, accumulate: int) -> Step:
    """From a trainer's arguments."""
    if not isinstance(model, Module if loss is None else Layer):
        raise DTypeError(
            "Trainer: the model must be an mt.Layer, or with step= any mt.Module; "
            f"got {type(model).__name__}"
        )
    if (loss is None) == (step is None):
        raise ArgumentError("Trainer: pass either loss=, such as mt.cross_entropy, or step=")
    if step is not None and metrics:
        raise ArgumentError("Trainer: with step=, return the metrics from it in a dict")
    if isinstance(step, Step):
        return step
    if not isinstance(metrics := metrics or {}, Mapping) or "loss" in metrics:
        raise DTypeError("Trainer: metrics must be a dict of functions, by names other than 'loss'")
    for function in (step if loss is None else loss, *metrics.values()):
        if not callable(function):
            raise DTypeError(f"Trainer: expected a function, got {function!r:.60}")
    return Step(model, step if loss is None else supervised(model, loss, metrics), accumulate)
