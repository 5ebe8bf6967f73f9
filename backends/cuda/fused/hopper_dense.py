"""Large matmuls on Hopper with a group fused as their epilogue, by kernels/hopper_dense.cuh."""

import functools
from collections.abc import Sequence
from typing import Any

from minitorch_ut.backends.composite import Arrays
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.epilogue_source import KERNEL
from minitorch_ut.backends.cuda.epilogues import (
    ITEMSIZE,
    TILE_SIDE,
    Epilogue,
    Place,
    epilogue_of,
    keeps_input,
    linear_group,
    matmul_of,
)
from minitorch_ut.backends.cuda.fused.dense import DenseOps
from minitorch_ut.backends.cuda.launch import address
from minitorch_ut.backends.cuda.tensor_maps import BOX_BYTES, WARPGROUP, struct_of_places
from minitorch_ut.backends.dtypes import FLOAT32, HALF_FLOATS, DType
from minitorch_ut.backends.group import Group
from minitorch_ut.backends.layout import Layout, Shape, packed
from minitorch_ut.backends.options import known_activation
from minitorch_ut.errors import DeviceError

# These must match the kernel: three warpgroups, and the size of `Shared`.
THREADS, SHARED_BYTES = 3 * WARPGROUP, 28 * BOX_BYTES + 1024


def _layout(x: Array) -> Layout:
    """The layout of a 16-bit matrix."""
    return _in_elements(x.shape, x.strides)


@functools.lru_cache(maxsize=1024)
def _in_elements(shape: Shape, byte_strides: Shape) -> Layout:
    return Layout(shape, tuple(stride // ITEMSIZE for stride in byte_strides))


@functools.lru_cache(maxsize=1024)
def _problem(epilogue: Epilogue, factors: tuple[Place, ...], addresses: tuple[int, ...]) -> Any:
    """The kernel's argument, or `None` if it cannot run at these addresses.

    This is cached, since one step after another tends to have the same addresses.
    """
    if not epilogue.can_run_at(factors, addresses):
        return None
    return struct_of_places([*factors, *epilogue.places(addresses)], epilogue.fields(addresses))


def _fitted(a: Layout, b: Layout, group: Group) -> Epilogue:
    if (epilogue := epilogue_of(a, b, group)) is None:
        raise DeviceError(f"this group cannot be the epilogue of {a.shape} @ {b.shape}")
    return epilogue


class HopperDenseOps(DenseOps):
    def linear(
        self,
        x: Array,
        weight: Array,
        bias: Array | None,
        activation: str | None,
        residual: Array | None,
    ) -> Arrays:
        """float32, bfloat16, float16"""
        if residual is None and self._beats_cublas(x, weight, bias, activation):
            shape = len(x), weight.shape[1]
            y = self.empty(shape, x.dtype)
            kept = self.empty(shape, x.dtype) if keeps_input(activation) else None
            arrays = [z for z in (y, kept, self.pack_aligned(bias)) if z is not None]
            kind = None if activation is None else known_activation(activation)
            group = linear_group(*shape, bias is not None, kind, x.dtype)
            if self._try_epilogue(x, weight, group, [None, *arrays]):
                return y, kept
        return super().linear(x, weight, bias, activation, residual)

    def absorbs(
        self, op: str, x: Layout, weight: Layout, dtype: DType, activation: str | None
    ) -> bool:
        """Leaves an activation to our epilogue where it can, since that also fuses what follows."""
        has_epilogue = op == "linear" and dtype in HALF_FLOATS and self.suits_hopper(x, weight)
        return super().absorbs(op, x, weight, dtype, activation) and not (
            activation and has_epilogue
        )

    def suits_hopper(self, a: Layout, b: Layout) -> bool:
        """Whether this 16-bit product is worth our kernel, if there is an epilogue to fuse."""
        matmul = matmul_of(a, b) if self.capability == 90 else None
        return matmul is not None and matmul.is_worthwhile(self.processors)

    def takes_epilogue(self, a: Layout, b: Layout, group: Group) -> bool:
        epilogue = epilogue_of(a, b, group) if self.suits_hopper(a, b) else None
        return epilogue is not None and epilogue.is_worthwhile

    def matmul_group(self, a: Array, b: Array, group: Group, arrays: list[Array]) -> None:
        if not self._try_epilogue(a, b, group, arrays):
            super().matmul_group(a, b, group, arrays)

    def prepare_epilogues(self, epilogues: Sequence[tuple[Layout, Layout, Group]]) -> None:
        self.launch.prepare([(_fitted(*x).source, KERNEL) for x in epilogues])

    def epilogue_source(self, a: Layout, b: Layout, group: Group) -> str:
        return _fitted(a, b, group).source

    def _beats_cublas(self, a: Array, b: Array, bias: Array | None, activation: str | None) -> bool:
        if bias is None and activation is None:
            return False
        if len(a) * b.shape[1] < self.processors * TILE_SIDE**2 or not self._multiplies(a, b):
            return False
        matmul = matmul_of(_layout(a), _layout(b))
        if matmul is None or not matmul.is_worthwhile(self.processors):
            return False
        return activation is not None or matmul.widens

    def _multiplies(self, a: Array, b: Array) -> bool:
        return bool(self.capability == 90 and a.dtype == b.dtype and a.dtype in HALF_FLOATS)

    def _try_epilogue(self, a: Array, b: Array, group: Group, arrays: list[Array]) -> bool:
        """Launches the kernel if it can take these arrays, and says whether it did."""
        epilogue = epilogue_of(_layout(a), _layout(b), group) if self._multiplies(a, b) else None
        if epilogue is None or epilogue.dtype != a.dtype:
            return False
        step = -1 if epilogue.matmul.transposed else 1
        factors = (address(a), a.shape, a.strides), (address(b), b.shape[::step], b.strides[::step])
        tile_sums = [self.full(epilogue.tile_sums_shape, 0, FLOAT32) for _ in epilogue.partials]
        problem = _problem(epilogue, factors, tuple(map(address, (*arrays, *tile_sums))))
        if problem is None:
            return False
        kernel = self.launch.generated(epilogue.source, KERNEL, SHARED_BYTES)
        self.launch.run(kernel, epilogue.blocks(self.processors), [problem], THREADS, SHARED_BYTES)
        for (array, _, offset), sums in zip(epilogue.partials, tile_sums, strict=True):
            # The group expects partial sums for several sets of rows. The first set gets the whole
            # sum, and the others zeros.
            sets, shape = arrays[array or 0], (group.partials, group.width)
            self.write(sets, packed(shape)._replace(offset=offset), 0)
            first = packed((1, group.width))._replace(offset=offset)
            self.write(sets, first, self.reduce("sum", sums, (0,), FLOAT32))
        return True
