"""Cross-entropy."""

from collections.abc import Callable

import numpy as np
from numpy import float32 as f32

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cpu.fused.base import FusedOps, all_float32, fused
from minitorch_ut.backends.cpu.primitives import check_range
from minitorch_ut.backends.dtypes import FLOAT32, FLOAT64, INT64


class LossOps(FusedOps):
    @fused(lambda logits, *_: all_float32(logits))
    def cross_entropy(
        self,
        logits: Array,
        targets: Array,
        ignore_index: int,
        denominator: Array | None,
        overwrite: bool,
        smoothing: float,
    ) -> Arrays:
        """float32"""
        in_place = overwrite and logits.flags.c_contiguous
        grad = logits if in_place else self.copy(logits, FLOAT32)
        loss, losses = self.empty((), FLOAT32), self.empty(targets.shape, FLOAT64)
        arrays = loss, losses, grad, self.cast(targets, INT64), denominator
        kernel = self.kernels.losses.cross_entropy
        self.launch(_cross_entropy, kernel, *arrays, ignore_index, smoothing)
        return loss, None if in_place else grad


def _cross_entropy(
    kernel: Callable[..., None],
    loss: Array,
    losses: Array,
    logits: Array,
    targets: Array,
    denominator: Array | None,
    ignore_index: int,
    smoothing: float,
) -> None:
    counted = targets[targets != ignore_index]
    check_range(counted, logits.shape[1], "target")
    share = 1 / np.float64(max(len(counted), 1) if denominator is None else denominator)
    kernel(losses, logits, targets, ignore_index, f32(share), f32(smoothing))
    loss[...] = losses.sum() * share
