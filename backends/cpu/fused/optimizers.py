"""The gradient norm, SGD and AdamW."""

import numpy as np
from numpy import float32 as f32

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cpu.fused.base import FusedOps, all_float32
from minitorch_ut.backends.layout import Shape
from minitorch_ut.backends.options import (
    AdamWOptions,
    SgdOptions,
)


class OptimizerOps(FusedOps):
    def begin_step(self, grads: list[Array], counts: Array, active: Array) -> Arrays:
        """float32 masters"""
        if not all_float32(*grads):
            return super().begin_step(grads, counts, active)
        square_sum = self.kernels.optimizers.square_sum
        total = sum(square_sum(self._flat(grad), self._workers(grad)) for grad in grads)
        # Squares that overflow float32 would overflow Adam's moments too.
        norm = np.array(np.sqrt(f32(total)))
        if np.isfinite(norm):
            counts += active
        else:
            counts[-1] += 1
        return norm, None

    def sgd(
        self,
        weights: list[Array],
        rounded: list[Array | None],
        grads: list[Array],
        velocities: list[Array | None],
        lr: Array,
        norm: Array,
        options: SgdOptions,
    ) -> Arrays:
        """float32 masters"""
        if not (all_float32(*weights) and np.isfinite(norm)):
            return super().sgd(weights, rounded, grads, velocities, lr, norm, options)
        clip, rate = self._clipped(1.0, norm, options.clip_norm), float(lr) * options.lr_scale
        factors = np.array([clip, rate, options.momentum, options.weight_decay], f32)
        for arrays in zip(weights, grads, velocities, strict=True):
            self.kernels.optimizers.sgd(*map(self._flat, arrays), factors, self._workers(arrays[0]))
        return self._round_only(weights, rounded, 4)

    def adamw(
        self,
        weights: list[Array],
        rounded: list[Array | None],
        grads: list[Array],
        means: list[Array],
        squares: list[Array],
        counts: Array,
        positions: Shape,
        lr: Array,
        norm: Array,
        options: AdamWOptions,
    ) -> Arrays:
        """float32 masters"""
        if not (all_float32(*weights) and np.isfinite(norm)):
            return super().adamw(
                weights, rounded, grads, means, squares, counts, positions, lr, norm, options
            )
        clip, rate = self._clipped(1.0, norm, options.clip_norm), float(lr) * options.lr_scale
        betas, steps = (options.beta1, options.beta2), counts.tolist()
        factors = {
            step: np.array(
                [clip, rate]
                + [1 - beta for beta in betas]
                + [1 / (1 - beta**step) for beta in betas]
                + [options.eps, options.weight_decay],
                f32,
            )
            for step in {steps[position] for position in positions}
        }
        for position, *arrays in zip(positions, weights, grads, means, squares, strict=True):
            self.kernels.optimizers.adamw(
                *map(self._flat, arrays), factors[steps[position]], self._workers(arrays[0])
            )
        return self._round_only(weights, rounded, 5)

    def _round_only(self, weights: list[Array], rounded: list[Array | None], lists: int) -> Arrays:
        """An optimizer's updates, when its kernel has written all but the bfloat16 copies."""
        copies = [None if copy is None else x for x, copy in zip(weights, rounded, strict=True)]
        return (*[None] * len(weights), *copies, *[None] * (len(weights) * (lists - 2)))
