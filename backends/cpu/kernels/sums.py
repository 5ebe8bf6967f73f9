"""Sums down columns, as the gradients of biases and embedding tables are, and along rows.

A long float32 sum loses its later terms, so each is cut into short ones, whose results are added
in pairs or in float64.
"""

import numpy as np
from numba import prange
from numpy import float32 as f32

from minitorch_ut.backends.composite.sums import RUN
from minitorch_ut.backends.cpu.kernels.jit import Floats, Integers, inline, parallel, serial, share
from minitorch_ut.backends.cpu.kernels.scalar import ZERO, centred

# How much of a row is summed in float32. Each vector lane takes only its share of that.
ROW_RUN = 2048


@inline
def square_sum(row: Floats, centre: f32) -> float:
    """Of `row - centre`. A run that overflows float32 is summed again in float64."""
    total = 0.0
    for start in range(0, len(row), ROW_RUN):
        run, subtotal = row[start : start + ROW_RUN], ZERO
        for i in range(len(run)):
            subtotal += centred(run[i], centre) * centred(run[i], centre)
        if subtotal == np.inf:
            for i in range(len(run)):
                wide = np.float64(centred(run[i], centre))
                total += wide * wide
        else:
            total += np.float64(subtotal)
    return total


@inline
def row_mean(row: Floats) -> float:
    total = 0.0
    for i in range(len(row)):
        total += np.float64(row[i])
    return total / len(row)


@inline
def add_row(total: Floats, row: Floats) -> None:
    for i in range(len(total)):
        total[i] += row[i]


@serial
def add_rows(total: Floats, rows: Floats) -> None:
    for row in range(len(rows)):
        add_row(total, rows[row])


@inline
def run_count(rows: int, workers: int) -> int:
    """Into how many runs to cut `rows`, so that each is short and the workers get equal numbers."""
    return workers * max(1, -(-rows // (workers * RUN)))


@serial
def add_partials(total: Floats, partials: Floats) -> None:
    """Adds the runs' sums to `total` pairwise, which overwrites them."""
    count = len(partials)
    while count > 1:
        pairs = count // 2
        count -= pairs
        for row in range(pairs):
            add_row(partials[row], partials[count + row])
    add_row(total, partials[0])


@parallel
def accumulate_rows(total: Floats, rows: Floats, workers: int) -> None:
    runs = run_count(len(rows), workers)
    partials = np.empty((runs, len(total)), np.float32)
    for run in prange(runs):
        start, stop = share(len(rows), run, runs)
        partials[run][:] = 0
        add_rows(partials[run], rows[start:stop])
    add_partials(total, partials)


@serial
def scatter_add(table: Floats, ids: Integers, rows: Floats) -> None:
    for row in range(len(ids)):
        add_row(table[ids[row]], rows[row])
