"""Convolution as an implicit GEMM: `indirect.product` reads the patches where they lie.

The output's lines are counted through the whole batch, and a thread takes a band of them at a time.
It first copies what their windows cover to a canvas, which has the padding and stays in the cache.
"""

from typing import Any

import numpy as np
from numba import prange

from minitorch_ut.backends.cpu.kernels.indirect import product
from minitorch_ut.backends.cpu.kernels.jit import (
    Floats,
    Integers,
    called_by_name,
    inline,
    parallel,
    serial,
    share,
    strided,
)
from minitorch_ut.backends.cpu.kernels.scalar import ZERO, floats_at
from minitorch_ut.backends.cpu.kernels.simd import LANES
from minitorch_ut.backends.cpu.kernels.windows import (
    DILATION,
    KERNEL,
    OUT,
    PADDING,
    STRIDE,
    as_pairs,
)

# About how many windows a band has.
BAND_PLACES = 512


@inline
def _reach(window: Integers, axis: int, places: int) -> Any:
    """The length that so many windows cover."""
    span = (window[KERNEL, axis] - 1) * window[DILATION, axis] + 1
    return (places - 1) * window[STRIDE, axis] + span


@inline
def _top(line: int, window: Integers) -> Any:
    """Where a line's windows start, if the padded images lie one below another."""
    image, down = divmod(line, window[OUT, 0])
    return image * _reach(window, 0, window[OUT, 0]) + down * window[STRIDE, 0]


@inline
def _pixel_pitch(channels: int) -> Any:
    """An odd number of cache lines, or one channel of many pixels would share a few cache sets."""
    return channels + LANES * (channels % (4 * LANES) == 0)


@serial
def _canvas(x: Floats, window: Integers, first: int, stop: int) -> Floats:
    """What the windows of those lines cover, as [lines, pixels x their pitch]."""
    height, length = _reach(window, 0, window[OUT, 0]), _reach(window, 1, window[OUT, 1])
    top, channels, pitch = _top(first, window), x.shape[3], _pixel_pitch(x.shape[3])
    lines = _top(stop - 1, window) + _reach(window, 0, 1) - top
    canvas, margin = np.empty((lines, length * pitch), np.float32), window[PADDING, 1]
    left = min(max(margin, 0), length)
    pixels = max(min(margin + x.shape[2], length) - left, 0)
    # Pixels with no gap between them are copied as one run.
    runs, run = (1, pixels * channels) if pitch == channels else (pixels, channels)
    for line in range(lines):
        image, row = divmod(top + line, height)
        row -= window[PADDING, 0]
        address = np.int64(x.ctypes.data) + image * x.strides[0] + row * x.strides[1]
        is_inside = 0 <= row < x.shape[1]
        for pixel in range(runs * is_inside):
            source = floats_at(address + 4 * channels * (left - margin + pixel), run)
            target = canvas[line, (left + pixel) * pitch :]
            for i in range(run):
                target[i] = source[i]
        right = left + pixels * is_inside
        for padding in (canvas[line, : left * pitch], canvas[line, right * pitch :]):
            for i in range(len(padding)):
                padding[i] = ZERO
    return canvas


@serial
def _patches(
    canvas: Floats, window: Integers, first: int, stop: int, groups: int, channels: int
) -> Any:
    """The address of each window; and for each group, the offsets from there of a patch."""
    step, pitch = 4 * _pixel_pitch(channels), canvas.strides[0]
    places = np.empty((stop - first, window[OUT, 1]), np.int64)
    for line in range(len(places)):
        top = _top(first + line, window) - _top(first, window)
        for across in range(places.shape[1]):
            left = step * window[STRIDE, 1] * across
            places[line, across] = np.int64(canvas.ctypes.data) + top * pitch + left
    width, count = channels // groups, window[KERNEL, 0] * window[KERNEL, 1]
    offsets = np.empty((groups, count * width), np.int64)
    for tap in range(count):
        down, across = divmod(tap, window[KERNEL, 1])
        start = down * window[DILATION, 0] * pitch + step * across * window[DILATION, 1]
        for group in range(groups):
            for i in range(width):
                offsets[group, tap * width + i] = start + 4 * (group * width + i)
    return places.reshape(places.size), offsets


@inline
def _bands(lines: int, window: Integers) -> Any:
    return min(lines, -(-lines * window[OUT, 1] // BAND_PLACES))


@called_by_name
@strided("void(f4[:, :, :, :], f4[:, :, :, :], f4[:, :, :], f4[:, :], b1, i8[:, ::1], i8, i8)")
def _forward(
    y: Floats,
    x: Floats,
    filters: Floats,
    bias: Floats,
    relu: bool,
    window: Any,
    first: int,
    stop: int,
) -> None:
    (groups, _, outputs), canvas = filters.shape, _canvas(x, window, first, stop)
    places, offsets = _patches(canvas, window, first, stop, groups, x.shape[3])
    targets = np.empty_like(places)
    for line in range(stop - first):
        image, down = divmod(first + line, y.shape[1])
        address = np.int64(y.ctypes.data) + image * y.strides[0] + down * y.strides[1]
        for across in range(y.shape[2]):
            targets[line * y.shape[2] + across] = address + across * y.strides[2]
    for group in range(groups):
        own = filters[group], bias[:, group * outputs :]
        product(targets, places, offsets[group], *own, False, relu, canvas)
        for i in range(len(targets)):
            targets[i] += 4 * outputs


@strided(
    "void(f4[:, :, :, :], f4[:, :, :, :], f4[:, :, :], f4[:, :], b1, i8[:, ::1], i8)", parallel=True
)
def forward(
    y: Floats, x: Floats, filters: Floats, bias: Floats, relu: bool, window: Integers, workers: int
) -> None:
    """`filters` is [groups, taps x inputs of a group, outputs of a group].

    `x` is packed, but the pixels of `y` may lie apart. The padding may be negative.
    """
    lines = y.shape[0] * y.shape[1]
    for worker in prange(workers):
        start, end = share(lines, worker, workers)
        bands = _bands(end - start, window)
        for band in range(bands):
            first, stop = share(end - start, band, bands)
            _forward(y, x, filters, bias, relu, window, start + first, start + stop)


@serial
def _fold(image: Floats, patches: Floats, window: Any) -> None:
    (height, length, channels), (lines, places) = image.shape, window[OUT]
    pixels, values = image.reshape(image.size), patches.reshape(patches.size)
    step, depth = window[STRIDE][1], patches.shape[1]
    pixels[:] = 0
    for line in range(lines):
        for down in range(window[KERNEL][0]):
            row = line * window[STRIDE][0] + down * window[DILATION][0] - window[PADDING][0]
            for across in range(window[KERNEL][1] if 0 <= row < height else 0):
                left = across * window[DILATION][1] - window[PADDING][1]
                tap = down * window[KERNEL][1] + across
                # The places at which this tap is not in the padding.
                first, stop = max(-(left // step), 0), min(-((left - length) // step), places)
                for i in range(channels):
                    target = (row * length + left) * channels + i
                    source = line * places * depth + tap * channels + i
                    for place in range(first, stop):
                        # An unsigned index is spared the check for counting from the end.
                        term = values[np.uint64(source + place * depth)]
                        pixels[np.uint64(target + place * step * channels)] += term


@parallel
def fold(dx: Floats, patches: Floats, window: Integers, workers: int) -> None:
    """Adds each window's patch to the pixels that it covers (col2im), an image at a time."""
    places = len(patches) // len(dx)
    for worker in prange(workers):
        start, stop = share(len(dx), worker, workers)
        for image in range(start, stop):
            _fold(dx[image], patches[image * places : (image + 1) * places], as_pairs(window))


@called_by_name
@strided("void(f4[:, :, :], f4[:, :], f4[:, :, :, :], i8[:, ::1], i8, i8, b1)")
def _filter_grad(
    total: Floats, grad: Floats, x: Floats, window: Integers, first: int, stop: int, adds: bool
) -> None:
    (groups, depth, outputs), canvas = total.shape, _canvas(x, window, first, stop)
    places, offsets = _patches(canvas, window, first, stop, groups, x.shape[3])
    rows, targets = grad[first * window[OUT, 1] : stop * window[OUT, 1]], np.empty(depth, np.int64)
    for group in range(groups):
        for i in range(depth):
            targets[i] = np.int64(total.ctypes.data) + 4 * outputs * (group * depth + i)
        own = rows[:, group * outputs : (group + 1) * outputs]
        product(targets, offsets[group], places, own, own[:0], adds, False, canvas)


@serial
def _add_transposed(total: Floats, partials: Floats, first: int, stop: int) -> None:
    """For those outputs, which are few enough that the cache holds the lines in use."""
    _, height, width, inputs = total.shape
    for i in range(inputs):
        for down in range(height):
            for across in range(width):
                row = (down * width + across) * inputs + i
                group, column = divmod(first, partials.shape[3])
                for output in range(first, stop):
                    term = ZERO
                    for worker in range(len(partials)):
                        term += partials[worker, group, row, column]
                    total[output, down, across, i] += term
                    column += 1
                    if column == partials.shape[3]:
                        group, column = group + 1, 0


@strided(
    "void(f4[:, :, :, :], f4[:, :, :, ::1], f4[:, :], f4[:, :, :, :], i8[:, ::1])", parallel=True
)
def filter_grad(total: Floats, partials: Floats, grad: Floats, x: Floats, window: Integers) -> None:
    """Adds to `total`, which has a weight's shape.

    `partials` has room for each thread's sum, shaped as `filters` is. There are no more threads
    than lines.
    """
    lines, workers = len(x) * window[OUT, 0], len(partials)
    for worker in prange(workers):
        start, end = share(lines, worker, workers)
        bands = _bands(end - start, window)
        for band in range(bands):
            first, stop = share(end - start, band, bands)
            _filter_grad(partials[worker], grad, x, window, start + first, start + stop, band > 0)
    for block in prange(-(-len(total) // LANES)):
        first = np.int64(block) * LANES
        _add_transposed(total, partials, first, min(first + LANES, len(total)))
