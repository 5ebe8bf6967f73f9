"""Describes 16-bit arrays to kernels, as the `TensorMap` of kernels/hopper.cuh or ampere.cuh.

On Hopper that is a TMA descriptor (CUtensorMap), which the driver encodes for 64 x 64 boxes with
the 128-byte swizzle. On other cards it is a plain address, strides and lengths.
"""

import ctypes
import functools
import struct
from collections.abc import Sequence

import numpy as np

from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.launch import WIDEST_ACCESS_BYTES, address
from minitorch_ut.backends.cuda.loader import driver_library
from minitorch_ut.backends.layout import Shape
from minitorch_ut.errors import DeviceError

# These must match boxes.cuh. `WARPGROUP` counts threads.
BOX, BOX_BYTES, WARPGROUP = 64, 8192, 128
AXES, MAP_BYTES, MAP_ALIGNMENT = 4, 128, 64
# The driver's codes for the data type, interleave, swizzle, L2 promotion and out-of-bounds fill.
# TMA converts nothing, so one data type serves both floats.
UINT16, NOT_INTERLEAVED, SWIZZLE_128_BYTES, FETCH_128_BYTES, FILL_ZEROS = 1, 0, 3, 2, 0


def has_aligned_rows(x: Array) -> bool:
    """Whether its rows are contiguous and start at multiples of 16 bytes, as TMA and cuDNN need."""
    return address(x) % WIDEST_ACCESS_BYTES == 0 and _keeps_aligned(x.shape, x.strides, x.itemsize)


@functools.lru_cache(maxsize=1024)
def _keeps_aligned(shape: Shape, strides: Shape, itemsize: int) -> bool:
    return strides[-1] == itemsize and all(
        n == 1 or (step > 0 and step % WIDEST_ACCESS_BYTES == 0)
        for step, n in zip(strides[:-1], shape, strict=False)
    )


def tensor_map(x: Array) -> bytes:
    """The TMA descriptor of an array of up to four axes that `has_aligned_rows`."""
    return _encode(address(x), x.shape, x.strides)


def strided_map(x: Array) -> bytes:
    """What stands in for `tensor_map` on a card without TMA. The array must have four axes."""
    return as_struct(struct.pack("=Q3q2i", address(x), *x.strides[:3], *x.shape[2:]))


def struct_of_places(places: Sequence[tuple[int, Shape, Shape]], other_fields: bytes) -> bytes:
    """A struct that starts with tensor maps, from each one's address, shape and byte strides."""
    return as_struct(*[_encode(*place) for place in places], other_fields)


def as_struct(*fields: bytes) -> bytes:
    """Joins the fields of a struct that holds a tensor map, and pads it to that map's alignment."""
    whole = b"".join(fields)
    return whole + bytes(-len(whole) % MAP_ALIGNMENT)


@functools.lru_cache(maxsize=4096)
def _encode(start: int, shape: Shape, strides: Shape) -> bytes:
    spare = AXES - len(shape)
    lengths = shape[::-1] + (1,) * spare
    # The stride of an axis of length 1 is never used, but the driver checks it.
    steps = [
        step if n > 1 else WIDEST_ACCESS_BYTES
        for n, step in zip(lengths[1:], strides[-2::-1] + (0,) * spare, strict=True)
    ]
    memory = np.zeros(MAP_BYTES + MAP_ALIGNMENT, np.uint8)
    encoded = memory[-memory.ctypes.data % MAP_ALIGNMENT :][:MAP_BYTES]
    wide, narrow = ctypes.c_uint64 * AXES, ctypes.c_uint32 * AXES
    status = driver_library().cuTensorMapEncodeTiled(
        ctypes.c_void_p(encoded.ctypes.data), UINT16, AXES, ctypes.c_void_p(start),
        wide(*lengths), wide(*steps), narrow(BOX, BOX, 1, 1), narrow(1, 1, 1, 1),
        NOT_INTERLEAVED, SWIZZLE_128_BYTES, FETCH_128_BYTES, FILL_ZEROS,
    )  # fmt: skip
    if status:
        raise DeviceError(f"the driver refused an array of {shape}, {strides}: CUDA error {status}")
    return encoded.tobytes()
