"""Sums of rows: the gradients of biases and of embedding tables."""

import numpy as np
from numba import prange

from minitorch_ut.backends.cpu.kernels.jit import Floats, Integers, inline, parallel, serial, share


@inline
def add_row(total: Floats, row: Floats) -> None:
    for i in range(len(total)):
        total[i] += row[i]


@serial
def add_rows(total: Floats, rows: Floats) -> None:
    for row in range(len(rows)):
        add_row(total, rows[row])


@parallel
def accumulate_rows(total: Floats, rows: Floats, workers: int) -> None:
    partials = np.empty((workers, len(total)), np.float32)
    for worker in prange(workers):
        start, stop = share(len(rows), worker, workers)
        partials[worker][:] = 0
        add_rows(partials[worker], rows[start:stop])
    add_rows(total, partials)


@serial
def scatter_add(table: Floats, ids: Integers, rows: Floats) -> None:
    for row in range(len(ids)):
        add_row(table[ids[row]], rows[row])
