"""The `reduce` primitive in NumPy."""

import numpy as np

from minitorch_ut.backends.composite.sums import sum_in_runs
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.layout import Shape


def reduce_into(out: Array, op: str, x: Array, axes: Shape) -> None:
    if op != "sum":
        getattr(x, op)(axes[0] if op.startswith("arg") else axes, out=out, keepdims=True)
    elif axes == (x.ndim - 1,) and x.flags.c_contiguous and x.dtype == out.dtype:
        # Along packed rows, NumPy's own sum is pairwise.
        x.sum(axes, out.dtype, out, keepdims=True)
    else:
        np.copyto(out, sum_in_runs(x, axes, dtype=out.dtype))
