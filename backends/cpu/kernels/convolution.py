"""Convolution as matrix products, over as many patches at a time as stay in the cache.

`filters` is [groups, outputs of a group, taps x inputs of a group].
"""

from typing import Any

import numpy as np
from numba import prange

from minitorch_ut.backends.cpu.kernels.gemm import gemm, multiply, rectify
from minitorch_ut.backends.cpu.kernels.jit import Floats, Integers, inline, parallel, serial, share
from minitorch_ut.backends.cpu.kernels.scalar import ZERO, floats_at
from minitorch_ut.backends.cpu.kernels.sums import add_row, add_rows
from minitorch_ut.backends.cpu.kernels.windows import KERNEL, as_pairs, corner, pixel

PATCH_ELEMENTS = 64 * 1024
FEWEST_PATCHES, MOST_PATCHES = 96, 480


@inline
def _scratch(depth: int) -> Floats:
    count = min(max(PATCH_ELEMENTS // depth, FEWEST_PATCHES), MOST_PATCHES)
    return np.empty((count, depth), np.float32)


@serial
def _move(patches: Floats, x: Floats, first: int, group: int, window: Any, folds: bool) -> None:
    """Copy the patches from place `first` on out of `x`; or, with `folds`, add them into it."""
    width = patches.shape[1] // (window[KERNEL][0] * window[KERNEL][1])
    address = np.int64(patches.ctypes.data)
    for place in range(first, first + len(patches)):
        start = corner(place, window)
        for down in range(window[KERNEL][0]):
            for across in range(window[KERNEL][1]):
                under = pixel(x, start, down, across, window, (group * width, width))
                tap = floats_at(address, width)
                address += 4 * width
                if folds:
                    add_row(under, tap)
                elif len(under):
                    for i in range(width):
                        tap[i] = under[i]
                else:
                    for i in range(width):
                        tap[i] = ZERO


@serial
def _forward(
    y: Floats, x: Floats, filters: Floats, bias: Floats, relu: bool, window: Any, part: Any
) -> None:
    scratch, outputs = _scratch(filters.shape[2]), filters.shape[1]
    for first in range(part[0], part[1], len(scratch)):
        rows = y[first : min(first + len(scratch), part[1])]
        patches = scratch[: len(rows)]
        for group in range(len(filters)):
            own = slice(group * outputs, (group + 1) * outputs)
            _move(patches, x, first, group, window, False)
            gemm(rows[:, own], patches, filters[group].T, rows[:0], bias[:, own])
        if relu:
            rectify(rows)


@parallel
def forward(
    y: Floats, x: Floats, filters: Floats, bias: Floats, relu: bool, window: Integers, workers: int
) -> None:
    for worker in prange(workers):
        _forward(y, x, filters, bias, relu, as_pairs(window), share(len(y), worker, workers))


@serial
def _backward(dx: Floats, grad: Floats, filters: Floats, window: Any) -> None:
    scratch, outputs = _scratch(filters.shape[2]), filters.shape[1]
    dx[:] = 0
    for first in range(0, len(grad), len(scratch)):
        rows = grad[first : first + len(scratch)]
        patches = scratch[: len(rows)]
        for group in range(len(filters)):
            multiply(
                patches, rows[:, group * outputs : (group + 1) * outputs], filters[group], False
            )
            _move(patches, dx, first, group, window, True)


@parallel
def backward(dx: Floats, grad: Floats, filters: Floats, window: Integers, workers: int) -> None:
    """Windows overlap, so each thread takes whole images."""
    places = len(grad) // len(dx)
    for worker in prange(workers):
        start, stop = share(len(dx), worker, workers)
        _backward(dx[start:stop], grad[start * places : stop * places], filters, as_pairs(window))


@serial
def _filter_grad(total: Floats, grad: Floats, x: Floats, window: Any, part: Any) -> None:
    scratch, outputs = _scratch(total.shape[2]), total.shape[1]
    total[:] = 0
    for first in range(part[0], part[1], len(scratch)):
        rows = grad[first : min(first + len(scratch), part[1])]
        patches = scratch[: len(rows)]
        for group in range(len(total)):
            _move(patches, x, first, group, window, False)
            multiply(
                total[group], rows[:, group * outputs : (group + 1) * outputs].T, patches, True
            )


@parallel
def filter_grad(partials: Floats, grad: Floats, x: Floats, window: Integers) -> None:
    """`partials` has room for each thread's sum, and the first gets their total."""
    workers = len(partials)
    for worker in prange(workers):
        _filter_grad(partials[worker], grad, x, as_pairs(window), share(len(grad), worker, workers))
    flat = partials.reshape(workers, -1)
    add_rows(flat[0], flat[1:])
