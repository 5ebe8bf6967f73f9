"""What convolution and pooling share: where each tap of a window falls in an image."""

from typing import Any

import numpy as np

from minitorch_ut.backends.cpu.kernels.jit import Floats, Integers, inline
from minitorch_ut.backends.cpu.kernels.scalar import floats_at

# The fields of `Window`.
KERNEL, STRIDE, PADDING, DILATION, OUT = range(5)


@inline
def as_pairs(table: Integers) -> Any:
    """A parallel loop takes no nested tuple, and an array would be read again after each store."""
    kernel, stride, padding, dilation, out = table
    return (
        (kernel[0], kernel[1]),
        (stride[0], stride[1]),
        (padding[0], padding[1]),
        (dilation[0], dilation[1]),
        (out[0], out[1]),
    )


@inline
def corner(place: int, window: Any) -> tuple[int, int, int]:
    """The image, row and column of the first tap of a window, counted through the whole batch."""
    line, across = divmod(place, window[OUT][1])
    image, down = divmod(line, window[OUT][0])
    top = down * window[STRIDE][0] - window[PADDING][0]
    return image, top, across * window[STRIDE][1] - window[PADDING][1]


@inline
def pixel(
    x: Floats, start: tuple[int, int, int], down: int, across: int, window: Any, channels: Any
) -> Floats:
    """A run of channels under one tap, as (first, count); empty, if the tap is in the padding."""
    row, column = start[1] + down * window[DILATION][0], start[2] + across * window[DILATION][1]
    inside = 0 <= row < x.shape[1] and 0 <= column < x.shape[2]
    offset = start[0] * x.strides[0] + row * x.strides[1] + column * x.strides[2] + 4 * channels[0]
    run: Floats = floats_at(np.int64(x.ctypes.data) + offset, channels[1] if inside else 0)
    return run
