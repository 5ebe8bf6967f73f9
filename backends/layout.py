"""Where an array's elements lie in its storage."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

Shape: TypeAlias = tuple[int, ...]


class Layout(NamedTuple):
    """Strides and offset count elements, from the first element of the storage's array."""

    shape: Shape
    strides: Shape
    offset: int = 0

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_packed(self) -> bool:
        """Whether the elements follow each other in row-major order, with no gaps."""
        expected = packed(self.shape).strides
        return self.strides == expected or all(
            length == 1 or stride == wanted
            for length, stride, wanted in zip(self.shape, self.strides, expected, strict=True)
        )

    @property
    def repeats_elements(self) -> bool:
        return 0 in self.strides and any(
            length > 1 and stride == 0
            for length, stride in zip(self.shape, self.strides, strict=True)
        )


@functools.lru_cache(maxsize=4096)
def packed(shape: Shape) -> Layout:
    strides, stride = [], 1
    for length in reversed(shape):
        strides.append(stride)
        stride *= max(length, 1)
    return Layout(shape, tuple(reversed(strides)))


def leading_dimension(shape: Shape, strides: Shape) -> int | None:
    """The row pitch under which BLAS reads the last two axes as row-major, if there is one."""
    (rows, columns), (row_stride, column_stride) = shape[-2:], strides[-2:]
    if columns > 1 and column_stride != 1:
        return None
    if rows == 1:
        return max(columns, 1)
    return row_stride if row_stride >= max(columns, 1) else None


def merge_axes(shape: Shape, strides: Sequence[Shape]) -> tuple[Shape, list[Shape]]:
    """The fewest axes (but at least one) that step through several arrays in the same order."""
    axes: list[tuple[int, list[int]]] = []
    for length, *steps in zip(shape, *strides, strict=True):
        if length == 1:
            continue
        if axes and axes[-1][1] == [step * length for step in steps]:
            length *= axes.pop()[0]
        axes.append((length, steps))
    lengths, columns = zip(*(axes or [(1, [0] * len(strides))]), strict=True)
    return lengths, list(zip(*columns, strict=True))
