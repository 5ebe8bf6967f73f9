"""Muon, with PyTorch's formulas."""

import math
from collections import defaultdict
from collections.abc import Iterable
from typing import Any, NamedTuple

from minitorch_ut import ops
from minitorch_ut.backends.dtypes import DType
from minitorch_ut.core.ops.checks import as_number, check_sizes
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ArgumentError, ShapeError
from minitorch_ut.training.optimizer import Common, Optimizer

# Of the quintic that pushes singular values towards 1.
COEFFICIENTS = 3.4445, -4.7750, 2.0315
SMALLEST_NORM = 1e-7
# The rate's factor, from a matrix's inputs and outputs.
ADJUSTMENTS = {
    "original": lambda inputs, outputs: math.sqrt(max(1, outputs / inputs)),
    "match_rms_adamw": lambda inputs, outputs: 0.2 * math.sqrt(max(inputs, outputs)),
}


class MuonOptions(NamedTuple):
    lr_scale: float
    clip_norm: float
    clip_value: float
    weight_decay: float
    momentum: float
    nesterov: bool
    ns_steps: int
    adjust_lr_fn: str


class Muon(Optimizer):
    """Momentum, whose step is made nearly orthogonal. It is for the matrices of hidden Linears.

    Train embeddings, heads, gains and biases with an `AdamW` beside it. `adjust_lr_fn` may be
    "match_rms_adamw", which lets it take AdamW's rate.
    """

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        weight_decay: float = 0.1,
        momentum: float = 0.95,
        nesterov: bool = True,
        *,
        ns_steps: int = 5,
        adjust_lr_fn: str | None = None,
        clip_norm: float | None = None,
        clip_value: float | None = None,
    ) -> None:
        defaults = dict(weight_decay=weight_decay, momentum=momentum, nesterov=nesterov)
        iteration = {"ns_steps": ns_steps, "adjust_lr_fn": adjust_lr_fn}
        super().__init__(params, lr, clip_norm, clip_value, defaults | iteration)
        for parameter in self._parameters:
            if parameter.ndim != 2 or parameter.size == 0:
                raise ShapeError(
                    f"Muon trains matrices, but got a parameter of shape {parameter.shape}; "
                    "give the others to an AdamW"
                )

    def _group_options(self, common: Common, **given: Any) -> MuonOptions:
        check_sizes("Muon", ns_steps=given["ns_steps"])
        if (adjustment := given["adjust_lr_fn"] or "original") not in ADJUSTMENTS:
            raise ArgumentError(
                f"Muon: adjust_lr_fn must be one of {[*ADJUSTMENTS]}, got {adjustment!r}"
            )
        decay = as_number("Muon", "weight_decay", given["weight_decay"])
        momentum = as_number("Muon", "momentum", given["momentum"], high=1)
        return MuonOptions(
            *common, decay, momentum, given["nesterov"], given["ns_steps"], adjustment
        )

    def _moment_count(self, options: MuonOptions) -> int:
        return 1

    def _update(self, positions: list[int], norm: Tensor, options: MuonOptions) -> None:
        # Matrices of one shape are stacked, so that each op serves them all.
        alike = defaultdict(list)
        for position in positions:
            parameter = self._parameters[position]
            alike[parameter.shape, parameter.dtype].append(position)
        for (shape, dtype), same in alike.items():
            masters, _, grads, moments = self._operands(same, 1)
            proceeds, rate = ops.isfinite(norm), self._rate * options.lr_scale
            grad, old = _clipped(ops.stack(grads), norm, options), ops.stack(moments)
            mean = ops.where(proceeds, old + (1 - options.momentum) * (grad - old), old)
            ahead = grad + options.momentum * (mean - grad) if options.nesterov else mean
            change = _orthogonalized(ahead, options.ns_steps, dtype)
            change = change * (rate * ADJUSTMENTS[options.adjust_lr_fn](*shape))
            weights = ops.stack(masters)
            stepped = weights * (1 - rate * options.weight_decay) - change
            weights = ops.where(proceeds, stepped, weights)
            for index, position in enumerate(same):
                self._parameters[position].assign(weights[index])
                moments[index].assign(mean[index])
                grads[index].assign(0)


def _clipped(grad: Tensor, norm: Tensor, options: MuonOptions) -> Tensor:
    if math.isfinite(options.clip_norm):
        grad = grad * ops.minimum(options.clip_norm / (norm + 1e-6), 1)
    limit = options.clip_value
    return ops.clip(grad, -limit, limit) if math.isfinite(limit) else grad


def _orthogonalized(x: Tensor, steps: int, dtype: DType) -> Tensor:
    """Newton-Schulz iterations on a stack of matrices, in the precision of the model."""
    (a, b, c), is_tall = COEFFICIENTS, x.shape[1] > x.shape[2]
    x = (x / ops.maximum(ops.sqrt((x * x).sum((1, 2), keepdims=True)), SMALLEST_NORM)).astype(dtype)
    for _ in range(steps):
        gram = x.swapaxes(1, 2) @ x if is_tall else x @ x.swapaxes(1, 2)
        series = b * gram + c * (gram @ gram)
        x = a * x + (x @ series if is_tall else series @ x)
    return x
