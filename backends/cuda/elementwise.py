"""Describes strided operands to `kernels/elementwise.cu`."""

import functools
import math
import struct
from collections.abc import Sequence
from typing import Any

import numpy as np

from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.launch import BLOCK, Launcher, address, blocks_for
from minitorch_ut.backends.dtypes import FLOATS, DType, arithmetic_dtype
from minitorch_ut.backends.layout import Shape, merge_axes

MAX_AXES, PER_THREAD = 6, 4
OPERANDS = struct.Struct("=" + f"Q{MAX_AXES}qdq" * 4 + f"{MAX_AXES}qq")


@functools.lru_cache(maxsize=4096)
def _geometry(
    shape: Shape, layouts: tuple[tuple[Shape, Shape, int], ...]
) -> tuple[Shape, list[Shape]]:
    """The merged shape and each operand's strides in elements, innermost axis first."""
    broadcast = [
        (0,) * (len(shape) - len(own))
        + tuple(0 if n == 1 else step // itemsize for n, step in zip(own, steps, strict=True))
        for own, steps, itemsize in layouts
    ]
    merged, strides = merge_axes(shape, broadcast)
    return merged[::-1], [each[::-1] for each in strides]


def _padded(values: Shape) -> Shape:
    return values + (0,) * (MAX_AXES - len(values))


def _moves_by_packs(x: Array, shape: Shape, strides: Shape) -> bool:
    starts = address(x) // x.itemsize, shape[0], *strides[1:]
    return strides[0] == 0 or (strides[0] == 1 and math.gcd(*starts) % PER_THREAD == 0)


def launch_elementwise(
    launch: Launcher, out: Array, op: str, operands: Sequence[Any], dtype: DType
) -> None:
    if out.size == 0:
        return
    everything: list[Any] = [out, *operands, 0, 0][:4]
    is_array = [hasattr(x, "shape") for x in everything]
    layouts = tuple(
        (x.shape, x.strides, x.itemsize) if hasattr(x, "shape") else ((), (), 1) for x in everything
    )
    shape, strides = _geometry(out.shape, layouts)
    if len(shape) > MAX_AXES:
        for index in range(len(out)):
            parts = [
                x[min(index, len(x) - 1)] if getattr(x, "ndim", 0) == out.ndim else x
                for x in operands
            ]
            launch_elementwise(launch, out[index], op, parts, dtype)
        return

    fields: list[float] = []
    for x, array, steps in zip(everything, is_array, strides, strict=True):
        number = (0.0, 0) if array else (float(x), 0) if dtype in FLOATS else (0.0, int(x))
        fields += (address(x) if array else 0, *_padded(steps), *number)
    packed = OPERANDS.pack(*fields, *_padded(shape), out.size)
    types = [x.dtype if array else "Number" for x, array in zip(everything, is_array, strict=True)]
    by_packs = strides[0][0] == 1 and all(
        _moves_by_packs(x, shape, steps)
        for x, array, steps in zip(everything, is_array, strides, strict=True)
        if array
    )
    launch(
        "elementwise.elementwise_by_packs" if by_packs else "elementwise.elementwise",
        (f"op_{op}", len(shape), arithmetic_dtype(dtype), *types),
        blocks_for(out.size, BLOCK * PER_THREAD),
        [np.frombuffer(packed, f"V{OPERANDS.size}")],
    )
