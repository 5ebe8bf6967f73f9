"""Cross-entropy with its gradient."""

import numpy as np
from numba import prange
from numpy import float32 as f32

from minitorch_ut.backends.cpu.kernels.jit import Floats, Integers, parallel, serial
from minitorch_ut.backends.cpu.kernels.softmax import exponentiate
from minitorch_ut.backends.cpu.kernels.sums import row_mean


@serial
def count_targets(targets: Integers, classes: int, ignore: int) -> tuple[int, int]:
    """How many are not ignored, and the position of the first that is out of range, or -1."""
    count = 0
    for index, target in enumerate(targets):
        if target != ignore and not 0 <= target < classes:
            return count, index
        count += target != ignore
    return count, -1


@parallel
def cross_entropy(
    losses: Floats, logits: Floats, targets: Integers, ignore: int, share: f32, smoothing: f32
) -> None:
    """Writes each row's loss, and replaces `logits` by their gradient."""
    for index in prange(len(logits)):
        row, target = logits[index], targets[index]
        if target == ignore:
            losses[index] = 0
            row[:] = 0
            continue
        chosen = np.float64(row[target])
        if smoothing:
            chosen += smoothing * (row_mean(row) - chosen)
        peak, total = exponentiate(row)
        losses[index] = np.log(np.float64(total)) - (chosen - peak)
        scale, spread = share / total, share * smoothing / f32(len(row))
        for i in range(len(row)):
            row[i] = row[i] * scale - spread
        row[target] -= share - share * smoothing
