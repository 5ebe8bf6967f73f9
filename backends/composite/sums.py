"""Long sums that keep their precision.

A float total that takes in one term after another rounds each to its own last place, and from 2^24
times their size it stops growing. NumPy, CuPy and MLX all sum that way along some axes.
"""

import math
from typing import Any

from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.layout import Shape

# A float32 sum of this many terms of one sign is typically within 1e-6, and always within 2e-5.
RUN = 256


def sum_in_runs(x: Array, axes: Shape, run: int = RUN, **options: Any) -> Array:
    """`x.sum(axes, keepdims=True, **options)`, as sums of `run` terms, sums of those, and so on."""
    if math.prod(x.shape[axis] for axis in axes) <= run:
        return x.sum(axes, keepdims=True, **options)
    axis = max(axes, key=x.shape.__getitem__)
    runs, left_over = divmod(x.shape[axis], run)
    if runs == 0:
        return sum_in_runs(x.sum(axis, keepdims=True, **options), axes, run)
    before, split = (slice(None),) * axis, (*x.shape[:axis], runs, run, *x.shape[axis + 1 :])
    total = sum_in_runs(x[*before, : runs * run].reshape(split).sum(axis + 1, **options), axes, run)
    if left_over:
        total = total + sum_in_runs(x[*before, runs * run :], axes, run, **options)
    return total
