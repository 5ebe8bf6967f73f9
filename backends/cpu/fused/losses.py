"""Cross-entropy."""

import numpy as np
from numpy import float32 as f32

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cpu.fused.base import FusedOps, all_float32
from minitorch_ut.backends.cpu.primitives import check_range
from minitorch_ut.backends.dtypes import FLOAT32, FLOAT64, INT64


class LossOps(FusedOps):
    def cross_entropy(
        self,
        logits: Array,
        targets: Array,
        ignore_index: int,
        denominator: Array | None,
        overwrite: bool,
    ) -> Arrays:
        """float32"""
        if not all_float32(logits):
            return super().cross_entropy(logits, targets, ignore_index, denominator, overwrite)
        targets = self.cast(targets, INT64)
        counted = targets[targets != ignore_index]
        check_range(counted, logits.shape[1], "target")
        share = 1 / np.float64(max(len(counted), 1) if denominator is None else denominator)
        in_place = overwrite and logits.flags.c_contiguous
        grad = logits if in_place else self.copy(logits, FLOAT32)
        losses = self.empty(targets.shape, FLOAT64)
        self.kernels.losses.cross_entropy(losses, grad, targets, ignore_index, f32(share))
        return np.array(losses.sum() * share, f32), None if in_place else grad
