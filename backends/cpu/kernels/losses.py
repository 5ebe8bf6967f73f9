"""Cross-entropy with its gradient."""

import numpy as np
from numba import prange
from numpy import float32 as f32

from minitorch_ut.backends.cpu.kernels.jit import Floats, Integers, parallel
from minitorch_ut.backends.cpu.kernels.softmax import exponentiate


@parallel
def cross_entropy(
    losses: Floats, logits: Floats, targets: Integers, ignore: int, share: f32
) -> None:
    """Writes each row's loss, and replaces `logits` by their gradient."""
    for index in prange(len(logits)):
        row, target = logits[index], targets[index]
        if target == ignore:
            losses[index] = 0
            row[:] = 0
            continue
        chosen = row[target]
        peak, total = exponentiate(row)
        losses[index] = np.log(np.float64(total)) - (np.float64(chosen) - peak)
        scale = share / total
        for i in range(len(row)):
            row[i] *= scale
        row[target] -= share
