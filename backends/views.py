"""The arithmetic of views: each function maps a layout to another over the same memory."""

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from minitorch_ut.backends.layout import Layout, Shape, merge_axes, packed
from minitorch_ut.errors import DTypeError, IndexRangeError, ShapeError

ShapeLike = int | Sequence[int]
PLAIN_BOUNDS = {int, type(None)}
# A step makes the same few views again and again.
remembered = functools.lru_cache(maxsize=4096)


def as_ints(values: Any, what: str) -> Shape:
    try:
        return tuple(map(operator.index, values if isinstance(values, tuple | list) else (values,)))
    except TypeError:
        raise DTypeError(f"{what} must be integers, got {values!r}") from None


def as_shape(shape: ShapeLike) -> Shape:
    lengths = as_ints(shape, "a shape")
    if any(length < 0 for length in lengths):
        raise ShapeError(f"a shape cannot have a negative length, got {lengths}")
    return lengths


def as_axes(axes: ShapeLike, ndim: int, op: str) -> Shape:
    given = as_ints(axes, f"{op}: axes")
    for axis in given:
        if not -ndim <= axis < ndim:
            raise ShapeError(f"{op}: axis {axis} is out of range for a tensor of {ndim} axes")
    resolved = tuple(axis % ndim for axis in given)
    if len(set(resolved)) < len(resolved):
        raise ShapeError(f"{op}: an axis is repeated in {given}")
    return resolved


def as_axis(axis: int, ndim: int, op: str) -> int:
    return as_axes((axis,), ndim, op)[0]


def broadcast_shapes(op: str, *shapes: Shape) -> Shape:
    try:
        return shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise ShapeError(f"{op}: shapes {listed} do not broadcast together") from None


def broadcasts_to(shape: Shape, target: Shape) -> bool:
    return len(shape) <= len(target) and all(
        length in (1, wanted) for length, wanted in zip(shape[::-1], target[::-1], strict=False)
    )


def broadcast(layout: Layout, shape: Shape) -> Layout:
    if layout.shape == shape:
        return layout
    if not broadcasts_to(layout.shape, shape):
        raise ShapeError(f"cannot broadcast shape {layout.shape} to {shape}")
    added = len(shape) - len(layout.shape)
    kept = zip(layout.shape, layout.strides, shape[added:], strict=True)
    strides = [stride if length == wanted else 0 for length, stride, wanted in kept]
    return Layout(shape, (0,) * added + tuple(strides), layout.offset)


@remembered
def permute(layout: Layout, axes: Shape | range) -> Layout:
    shape, strides, offset = layout
    return Layout(tuple([shape[i] for i in axes]), tuple([strides[i] for i in axes]), offset)


@remembered
def swapped_order(ndim: int, first: int, second: int) -> Shape:
    order = list(range(ndim))
    first, second = (as_axis(axis, ndim, "swapaxes") for axis in (first, second))
    order[first], order[second] = second, first
    return tuple(order)


def resolve_shape(current: Shape, wanted: Shape) -> Shape:
    """`wanted` with its -1 worked out."""
    size, known = math.prod(current), math.prod(length for length in wanted if length != -1)
    shape = wanted
    if wanted.count(-1) == 1 and known > 0:
        shape = tuple(size // known if length == -1 else length for length in wanted)
    if math.prod(shape) != size or any(length < 0 for length in shape):
        raise ShapeError(f"reshape: cannot turn shape {current} into {wanted}")
    return shape


@remembered
def reshape(layout: Layout, wanted: Shape) -> Layout | None:
    """`None` if no strides give that shape."""
    shape = resolve_shape(layout.shape, wanted)
    if layout.is_packed or 0 in shape:
        # The very object that a whole array has, which `dispatch` then knows at a glance.
        return packed(shape)._replace(offset=layout.offset) if layout.offset else packed(shape)
    # Each new axis must lie within one run of evenly spaced elements.
    lengths, (steps,) = merge_axes(layout.shape, [layout.strides])
    runs = list(zip(lengths, steps, strict=True))
    strides, left, stride = [], 1, 1
    for length in reversed(shape):
        if left == 1 and length > 1:
            left, stride = runs.pop()
        if left % length:
            return None
        strides.append(stride)
        left, stride = left // length, stride * length
    return Layout(shape, tuple(reversed(strides)), layout.offset)


@remembered
def as_matrix(layout: Layout) -> Layout | None:
    return reshape(layout, (math.prod(layout.shape[:-1]), layout.shape[-1]))


def index(layout: Layout, key: Any) -> Layout:
    """NumPy's basic indexing: integers, slices, `None` and `...`."""
    items = list(key) if isinstance(key, tuple) else [key]
    bounds = [(x.start, x.stop, x.step) for x in items if type(x) is slice]
    if len(bounds) == len(items) and {type(x) for each in bounds for x in each} <= PLAIN_BOUNDS:
        return _sliced(layout, tuple(bounds))
    return _indexed(layout, items)


@remembered
def _sliced(layout: Layout, bounds: tuple[tuple[int | None, ...], ...]) -> Layout:
    return _indexed(layout, [slice(*each) for each in bounds])


def _indexed(layout: Layout, items: list[Any]) -> Layout:
    ellipses = [position for position, item in enumerate(items) if item is Ellipsis]
    unnamed = len(layout.shape) - sum(item is not None and item is not Ellipsis for item in items)
    if unnamed < 0 or len(ellipses) > 1:
        raise IndexRangeError(f"too many indices for a tensor of shape {layout.shape}")
    position = ellipses[0] if ellipses else len(items)
    items[position : position + 1] = [slice(None)] * unnamed

    shape, strides, offset = [], [], layout.offset
    axes = zip(layout.shape, layout.strides, strict=True)
    for item in items:
        if item is None:
            shape.append(1)
            strides.append(1)
            continue
        length, stride = next(axes)
        if isinstance(item, slice):
            picked = range(length)[item]
            shape.append(len(picked))
            strides.append(stride * picked.step)
            offset += picked.start * stride if picked else 0
        elif isinstance(item, int | np.integer) and not isinstance(item, bool):
            if not -length <= item < length:
                raise IndexRangeError(f"index {item} is out of range for an axis of {length}")
            offset += int(item) % length * stride
        else:
            raise DTypeError(
                f"cannot index here with a {type(item).__name__}; use integers and slices, "
                "ops.take to gather, ops.scatter_add to scatter, or ops.where for a mask"
            )
    return Layout(tuple(shape), tuple(strides), offset)
