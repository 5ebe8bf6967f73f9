"""Learning-rate schedules: functions from the step, counted from 0, to the rate.

Each first rises in a line to `lr` over `warmup` steps. Past `steps`, it stays at `min_lr`.
"""

import functools
import math
from collections.abc import Callable

from minitorch_ut.core.ops.checks import as_number, check_sizes
from minitorch_ut.errors import ArgumentError

Schedule = Callable[[int], float]


def warmup_constant(lr: float, warmup: int = 0) -> Schedule:
    """Warm up, and stay at `lr`."""
    return _schedule("warmup_constant", lr, 1, warmup, lr, warmup, _line)


def warmup_linear(lr: float, steps: int, warmup: int = 0, min_lr: float = 0.0) -> Schedule:
    """Warm up, and fall in a line to `min_lr` at `steps`."""
    return _schedule("warmup_linear", lr, steps, warmup, min_lr, warmup, _line)


def warmup_cosine(lr: float, steps: int, warmup: int = 0, min_lr: float = 0.0) -> Schedule:
    """Warm up, and fall by a cosine to `min_lr` at `steps`."""
    return _schedule("warmup_cosine", lr, steps, warmup, min_lr, warmup, _cosine)


def warmup_stable_decay(
    lr: float, steps: int, warmup: int = 0, min_lr: float = 0.0, *, decay: int | None = None
) -> Schedule:
    """Warm up, stay at `lr`, and fall in a line over the last `decay` steps (or fifth)."""
    owner = "warmup_stable_decay"
    check_sizes(owner, steps=steps)
    if decay is None:
        decay = min(steps // 5, max(steps - int(as_number(owner, "warmup", warmup)), 0))
    elif as_number(owner, "decay", decay) + as_number(owner, "warmup", warmup) > steps:
        raise ArgumentError(f"{owner}: warmup {warmup} and decay {decay} are over {steps} steps")
    return _schedule(owner, lr, steps, warmup, min_lr, steps - decay, _line)


def _line(progress: float) -> float:
    return 1 - progress


def _cosine(progress: float) -> float:
    return (1 + math.cos(math.pi * progress)) / 2


def _schedule(
    owner: str,
    lr: float,
    steps: int,
    warmup: int,
    min_lr: float,
    falls_from: int,
    fall: Callable[[float], float],
) -> Schedule:
    check_sizes(owner, steps=steps)
    for name, value in (("lr", lr), ("warmup", warmup), ("min_lr", min_lr)):
        as_number(owner, name, value)
    # Not a closure, which could not be pickled.
    return functools.partial(_rate, lr, steps, warmup, min_lr, falls_from, fall)


def _rate(
    lr: float,
    steps: int,
    warmup: int,
    min_lr: float,
    falls_from: int,
    fall: Callable[[float], float],
    step: int,
) -> float:
    if step < warmup:
        return lr * (step + 1) / warmup
    if step >= steps:
        return min_lr
    progress = (step - falls_from) / (steps - falls_from) if step > falls_from else 0.0
    return min_lr + (lr - min_lr) * fall(progress)
