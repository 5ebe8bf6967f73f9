"""SciPy's BLAS, called from inside Numba's threads.

Two thread pools that both spin while they wait are many times slower than either, so BLAS is held
to one thread while a kernel runs and the kernels split the work themselves.
"""

from typing import Any

import llvmlite.binding
import scipy.linalg.cython_blas  # noqa: F401  Loads the library, so that threadpoolctl sees it.
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import get_cython_function_address, intrinsic
from numpy import float32 as f32
from threadpoolctl import ThreadpoolController

from minitorch_ut.backends.cpu.kernels.jit import Floats, serial

# Called by name: an address would keep Numba from caching the kernels.
SYMBOL = "minitorch_ut_sgemm"
llvmlite.binding.add_symbol(
    SYMBOL, get_cython_function_address("scipy.linalg.cython_blas", "sgemm")
)
AS_IT_IS, TRANSPOSED = ord("N"), ord("T")


class _SingleThreaded:
    """A context that may nest; the outermost one restores the thread counts."""

    def __init__(self) -> None:
        self._libraries = ThreadpoolController().select(user_api="blas").lib_controllers
        self._depth = 0
        self._counts: list[int] = []

    def __enter__(self) -> None:
        self._depth += 1
        if self._depth == 1:
            self._counts = [library.get_num_threads() for library in self._libraries]
            for library in self._libraries:
                library.set_num_threads(1)

    def __exit__(self, *_: object) -> None:
        self._depth -= 1
        if self._depth == 0:
            for library, count in zip(self._libraries, self._counts, strict=True):
                library.set_num_threads(count)


single_threaded = _SingleThreaded()


@intrinsic
def _sgemm(_typing: Any, *_arguments: Any) -> tuple[Any, Any]:
    """Fortran's sgemm, which takes every argument by address."""
    flag, size, factor, matrix = types.uint8, types.int32, types.float32, types.uintp
    kinds = [flag, flag, size, size, size, factor, matrix, size, matrix, size, factor, matrix, size]
    given = types.StarArgTuple.from_types(_arguments)

    def generate(context: Any, builder: Any, _signature: Any, args: Any) -> Any:
        addresses = []
        values = cgutils.unpack_tuple(builder, args[0])
        for value, source, kind in zip(values, given, kinds, strict=True):
            value = context.cast(builder, value, source, kind)
            if kind is matrix:
                addresses.append(builder.inttoptr(value, cgutils.voidptr_t))
            else:
                slot = cgutils.alloca_once_value(builder, value)
                addresses.append(builder.bitcast(slot, cgutils.voidptr_t))
        prototype = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t] * len(kinds))
        builder.call(cgutils.get_or_insert_function(builder.module, prototype, SYMBOL), addresses)
        return context.get_dummy_value()

    return types.void(given), generate


@serial
def _describe(matrix: Floats) -> tuple[int, int]:
    """The transpose flag and leading dimension of a row-major or column-major matrix."""
    rows, columns = matrix.shape
    row_stride, column_stride = matrix.strides[0] // 4, matrix.strides[1] // 4
    if (column_stride == 1 or columns == 1) and (row_stride >= columns or rows == 1):
        return AS_IT_IS, max(row_stride if rows > 1 else 0, columns, 1)
    return TRANSPOSED, max(column_stride if columns > 1 else 0, rows, 1)


@serial
def gemm(out: Floats, a: Floats, b: Floats, keep: f32) -> None:
    """`out = a @ b + keep * out` for a row-major `out`. BLAS, column-major, sees b.T @ a.T."""
    a_flag, a_pitch = _describe(a)
    b_flag, b_pitch = _describe(b)
    rows, columns = out.shape
    _sgemm(
        b_flag, a_flag, columns, rows, a.shape[1],
        f32(1), b.ctypes.data, b_pitch, a.ctypes.data, a_pitch,
        keep, out.ctypes.data, _describe(out)[1],
    )  # fmt: skip
