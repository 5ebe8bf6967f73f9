"""SGD and AdamW, with PyTorch's formulas.

Both take parameters, or groups such as `{"params": [...], "lr": ..., "weight_decay": ...}`.
`clip_norm` scales all the gradients down together so that their norm is at most that.
"""

from collections.abc import Iterable
from typing import Any

from minitorch_ut.backends.options import AdamWOptions, SgdOptions
from minitorch_ut.core import dispatch
from minitorch_ut.core.ops.checks import as_number
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ArgumentError
from minitorch_ut.training.optimizer import Optimizer


class SGD(Optimizer):
    """`velocity = momentum * velocity + grad + weight_decay * w`, then `w -= lr * velocity`."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float,
        momentum: float = 0.0,
        *,
        weight_decay: float = 0.0,
        clip_norm: float | None = None,
    ) -> None:
        super().__init__(
            params, lr, clip_norm, {"momentum": momentum, "weight_decay": weight_decay}
        )

    def _group_options(self, lr_scale: float, clip_norm: float, **given: Any) -> SgdOptions:
        momentum = as_number("SGD", "momentum", given["momentum"], high=1)
        decay = as_number("SGD", "weight_decay", given["weight_decay"])
        return SgdOptions(lr_scale, clip_norm, momentum, decay)

    def _moment_count(self, options: SgdOptions) -> int:
        return 1 if options.momentum else 0

    def _update(self, positions: list[int], norm: Tensor, options: SgdOptions) -> None:
        operands = self._operands(positions, self._moment_count(options))
        if not options.momentum:
            operands.append([None] * len(positions))
        updates = [tensor for tensors in operands for tensor in tensors]
        dispatch.run("sgd", *operands, self._rate, norm, options, updates=updates)


class AdamW(Optimizer):
    """Adam with decoupled decay: `w -= lr * (mean / (sqrt(square) + eps) + weight_decay * w)`."""

    def __init__(
        self,
        params: Iterable[Any],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.01,
        *,
        clip_norm: float | None = None,
    ) -> None:
        defaults = {"betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__(params, lr, clip_norm, defaults)

    def _group_options(self, lr_scale: float, clip_norm: float, **given: Any) -> AdamWOptions:
        betas = given["betas"]
        if not isinstance(betas, tuple | list) or len(betas) != 2 or 1 in betas:
            raise ArgumentError(f"AdamW: betas must be two numbers below 1, got {betas!r}")
        beta1, beta2 = (as_number("AdamW", "each of betas", beta, high=1) for beta in betas)
        eps, decay = (as_number("AdamW", name, given[name]) for name in ("eps", "weight_decay"))
        return AdamWOptions(lr_scale, clip_norm, beta1, beta2, eps, decay)

    def _moment_count(self, options: AdamWOptions) -> int:
        return 2

    def _update(self, positions: list[int], norm: Tensor, options: AdamWOptions) -> None:
        operands = self._operands(positions, 2)
        updates = [tensor for tensors in operands for tensor in tensors]
        rest = self._counts, tuple(positions), self._rate, norm, options
        dispatch.run("adamw", *operands, *rest, updates=updates)
