"""What the fused families share."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from minitorch_ut.backends.composite.sums import RUN, sum_in_runs
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.cudnn_graphs import Cudnn
from minitorch_ut.backends.cuda.launch import WIDEST_ACCESS_BYTES, address, blocks_for, pack_size
from minitorch_ut.backends.cuda.primitives import CupyBackend
from minitorch_ut.backends.dtypes import BFLOAT16, FLOAT32, FLOATS, DType, arithmetic_dtype
from minitorch_ut.backends.layout import Shape
from minitorch_ut.backends.settings import settings

# Threads along each side of a block that sums columns: `TILE` of columns.cuh.
TILE = 16
# CuPy shares a sum this long among at least 16 threads.
SHARED_RUN = 16 * RUN


def has_kernel(*arrays: Array) -> bool:
    return all(x.size and x.dtype in (FLOAT32, BFLOAT16) for x in arrays)


def can_add_into(*buffers: Array | None) -> bool:
    return all(x is None or (x.dtype == FLOAT32 and x.flags.c_contiguous) for x in buffers)


def _column_sums(total: Array | None, partials: Array | None) -> Any:
    return np.array([address(total), address(partials)], np.uint64).view("V16")


class FusedOps(CupyBackend):
    @functools.cached_property
    def cudnn(self) -> Cudnn:
        return Cudnn()

    def versions(self) -> dict[str, str]:
        return super().versions() | {"cuDNN": self.cudnn.version}

    def reduce(self, op: str, x: Array, axes: Shape, dtype: DType) -> Array:
        if op != "sum" or not axes or dtype not in FLOATS:
            return super().reduce(op, x, axes, dtype)
        wide = self.cast(x, arithmetic_dtype(dtype))
        return self.cast(sum_in_runs(wide, axes, SHARED_RUN), dtype)

    def pack_optional(self, x: Array | None) -> Array | None:
        return None if x is None else self.pack(x)

    def pack_aligned(self, x: Array | None) -> Any:
        """Packed, and starting where the widest access may."""
        if x is not None and address(x) % WIDEST_ACCESS_BYTES:
            return self.copy(x, x.dtype)
        return self.pack_optional(x)

    def column_grid(self, x: Array, pack: int) -> tuple[int, int]:
        """Enough blocks to fill the GPU, each with several rows for each thread."""
        rows, width = x.shape
        across = blocks_for(width, TILE * pack)
        return across, max(1, min(blocks_for(rows, 2 * TILE), 8 * self.processors // across))

    @contextmanager
    def column_sums(self, total: Array | None, row_blocks: int) -> Iterator[Any]:
        """The `ColumnSums` argument of a kernel whose `row_blocks` blocks each add to `total`."""
        if total is None or row_blocks == 1 or not settings.deterministic:
            yield _column_sums(total, None)
            return
        partials = self.empty((row_blocks, len(total)), FLOAT32)
        yield _column_sums(total, partials)
        self.sum_rows(total, partials, in_one_block=True)

    def sum_rows(self, total: Array, rows: Array, in_one_block: bool = False) -> None:
        pack = pack_size(len(total), rows)
        across, down = self.column_grid(rows, pack)
        grid = across, 1 if in_one_block else down
        with self.column_sums(total, grid[1]) as sums:
            self.launch("sums.sum_rows", (rows.dtype, pack), grid, (sums, rows, *rows.shape))
