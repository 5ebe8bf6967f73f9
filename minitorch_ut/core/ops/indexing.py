"""Gathering by index, and its backward. Indices run from 0; negative ones are an error."""

import math
from typing import Any

from minitorch_ut.backends.composite.sums import RUN
from minitorch_ut.backends.dtypes import arithmetic_dtype
from minitorch_ut.backends.views import as_axis
from minitorch_ut.core import dispatch
from minitorch_ut.core.ops.checks import check_sizes
from minitorch_ut.core.ops.creation import arange, as_floats, as_indices, as_tensors, zeros
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ShapeError

# Up to this many rows, as in a batch of tokens, are added straight to their table.
LONGEST_SCATTER = 1 << 16


def _move(x: Tensor, start: int, count: int, to: int) -> Tensor:
    """`x` with `count` axes from `start` moved to position `to`."""
    rest = [axis for axis in range(x.ndim) if not start <= axis < start + count]
    return x.transpose([*rest[:to], *range(start, start + count), *rest[to:]])


def _as_table(x: Tensor) -> Tensor:
    return x.reshape(len(x), math.prod(x.shape[1:]))


def gather_rows(table: Tensor, ids: Any, op: str, what: str) -> Tensor:
    """`table[ids]`; a bad index is reported as a bad `what`."""
    ids = as_indices(op, f"each {what}", ids, table)
    rows: Tensor = dispatch.run("gather", _as_table(table), ids.reshape(ids.size), what)
    return rows.reshape(ids.shape + table.shape[1:])


def add_to_rows(table: Tensor, ids: Any, rows: Tensor, op: str, what: str) -> None:
    """`table[ids] += rows` for a packed table, counting repeated ids."""
    ids = as_indices(op, f"each {what}", ids, table)
    expected = ids.shape + table.shape[1:]
    if rows.shape != expected:
        raise ShapeError(f"{op}: values have shape {rows.shape}, expected {expected}")
    flat = _as_table(table)
    ids, rows = ids.reshape(ids.size), rows.reshape(ids.size, flat.shape[1])
    copies = len(ids) // max(len(flat), RUN)
    if len(ids) <= LONGEST_SCATTER or copies < 2 or flat.size == 0:
        dispatch.run("scatter_add", flat, ids, rows, what, updates=[flat])
        return
    # So many terms could overwhelm one row's precision, so they are dealt among copies of it.
    spread = zeros((len(flat) * copies, flat.shape[1]), flat.dtype, flat.device)
    firsts = gather_rows(arange(len(flat), device=flat.device), ids, op, what) * copies
    places = firsts + arange(len(ids), device=flat.device) % copies
    dispatch.run("scatter_add", spread, places, rows, what, updates=[spread])
    flat += spread.reshape(len(flat), copies, flat.shape[1]).sum(1)


def take(x: Any, indices: Any, axis: int = 0) -> Tensor:
    """The entries of `x` at `indices` along `axis`, which the indices' axes replace."""
    x, indices = as_tensors("take", x, indices)
    axis = as_axis(axis, x.ndim, "take")
    taken = gather_rows(_move(x, axis, 1, 0), indices, "take", "index")
    return _move(taken, 0, indices.ndim, axis).copy() if axis else taken


def scatter_add(x: Any, indices: Any, values: Any, axis: int = 0) -> Tensor:
    """A copy of `x` with `values` added where `take(x, indices, axis)` reads: its backward."""
    x, indices, values = as_tensors("scatter_add", x, indices, values)
    x, values = as_floats("scatter_add", x, values)
    axis = as_axis(axis, x.ndim, "scatter_add")
    values = values.broadcast_to(x.shape[:axis] + indices.shape + x.shape[axis + 1 :])
    total: Tensor = dispatch.run("copy", _move(x, axis, 1, 0), arithmetic_dtype(x.dtype))
    add_to_rows(total, indices, _move(values, axis, indices.ndim, 0), "scatter_add", "index")
    return (_move(total, 0, 1, axis).copy() if axis else total).astype(x.dtype)


def one_hot(ids: Any, num_classes: int, dtype: Any = "int64") -> Tensor:
    """Ids [...] to [..., num_classes], with a 1 at each id."""
    (ids,) = as_tensors("one_hot", ids)
    check_sizes("one_hot", num_classes=num_classes)
    classes = arange(num_classes, device=ids.device)
    # Looking each id up checks its range on the device.
    matches: Tensor = gather_rows(classes, ids, "one_hot", "id")[..., None] == classes
    return matches.astype(dtype)
