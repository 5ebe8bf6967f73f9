"""Learning-rate schedules: functions from the step, counted from 0, to the rate."""

import math
from collections.abc import Callable

from minitorch_ut.core.ops.checks import as_number, check_sizes


def warmup_cosine(
    lr: float, steps: int, warmup: int = 0, min_lr: float = 0.0
) -> Callable[[int], float]:
    """Rise in a line to `lr` over `warmup` steps, then fall by a cosine to `min_lr` at `steps`."""
    check_sizes("warmup_cosine", steps=steps)
    for name, value in (("lr", lr), ("warmup", warmup), ("min_lr", min_lr)):
        as_number("warmup_cosine", name, value)

    def rate(step: int) -> float:
        if step < warmup:
            return lr * (step + 1) / warmup
        progress = 1.0 if step >= steps else (step - warmup) / (steps - warmup)
        return min_lr + (lr - min_lr) * (1 + math.cos(math.pi * progress)) / 2

    return rate
