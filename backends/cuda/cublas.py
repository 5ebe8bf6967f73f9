"""Matrix products through cuBLASLt.

cuBLASLt is column-major, so the row-major `out = a @ b` is given to it as `out.T = b.T @ a.T`.
"""

import functools
import itertools
import weakref
from ctypes import addressof, c_int32, c_int64, c_uint32, c_uint64, sizeof
from typing import Any, NamedTuple

import cupy
import numpy as np
from nvmath.bindings import cublasLt as lt  # noqa: N813

from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.launch import address
from minitorch_ut.backends.dtypes import BFLOAT16, FLOAT16, FLOAT32, FLOAT64, DType
from minitorch_ut.backends.layout import Shape, leading_dimension, merge_axes
from minitorch_ut.backends.settings import settings
from minitorch_ut.errors import DeviceError

WORKSPACE_BYTES = 32 << 20
# The library's codes: cudaDataType_t and cublasComputeType_t.
DATA_TYPES = {FLOAT32: 0, FLOAT64: 1, FLOAT16: 2, BFLOAT16: 14}
COMPUTE_32F, COMPUTE_64F, COMPUTE_TF32 = 68, 70, 77
FULL_ALIGNMENT = 256
# The library gives each matrix of a batch one layer of its grid, which has at most this many.
MAX_BATCH = 65535
# A product this large is autotuned: its first call times the heuristic's first few algorithms.
TIMED_FLOPS, CANDIDATES, TRIALS = 1 << 35, 8, 3
MAX_PLANS = 1024
BIAS_POINTER = lt.MatmulDescAttribute.BIAS_POINTER
AUX_POINTER = lt.MatmulDescAttribute.EPILOGUE_AUX_POINTER

# cuBLASLt's epilogue for each activation, with and without a bias. GELU also stores its input,
# which backward needs.
EPILOGUES = {
    (None, False): lt.Epilogue.DEFAULT,
    (None, True): lt.Epilogue.BIAS,
    ("gelu", False): lt.Epilogue.GELU_AUX,
    ("gelu", True): lt.Epilogue.GELU_AUX_BIAS,
}


class NoAlgorithm(DeviceError):  # noqa: N818
    """cuBLASLt has no kernel for this product."""


class Matrix(NamedTuple):
    """One operand as it lies in memory. `pitch` is its leading dimension, in elements."""

    dtype: DType
    rows: int
    columns: int
    pitch: int
    transposed: bool
    batch_stride: int
    alignment: int


class Problem(NamedTuple):
    a: Matrix
    b: Matrix
    out: Matrix
    batch: int
    epilogue: int
    allow_tf32: bool
    deterministic: bool


class Operand(NamedTuple):
    """What a plan needs to know of an array.

    Strides count bytes, and `start` is the low bits of the address, which give its alignment.
    """

    dtype: DType
    shape: Shape
    strides: Shape
    start: int


def _split(
    arrays: list[Operand], options: tuple[int, bool, bool]
) -> list[tuple[Problem, list[int]]]:
    """Splits a batched product of a, b and out into the library's calls.

    Each call comes with the offsets of its three matrices, in bytes.
    """
    lengths, strides = merge_axes(arrays[2].shape[:-2], [x.strides[:-2] for x in arrays])
    # The library can step along one batch axis, so it gets the longest. We loop over the others.
    inner = lengths.index(max(lengths))
    a, b, out = (_describe(x, steps, inner) for x, steps in zip(arrays, strides, strict=True))
    starts = [range(0, n, MAX_BATCH if i == inner else 1) for i, n in enumerate(lengths)]
    return [
        (
            Problem(a, b, out, min(MAX_BATCH, lengths[inner] - index[inner]), *options),
            [sum(map(int.__mul__, index, steps)) for steps in strides],
        )
        for index in itertools.product(*starts)
    ]


def _describe(x: Operand, batch_strides: Shape, inner: int) -> Matrix:
    size = x.dtype.itemsize
    shape, strides = x.shape[-2:], tuple(step // size for step in x.strides[-2:])
    pitch = leading_dimension(shape, strides)
    transposed = pitch is None
    if pitch is None:
        shape = shape[::-1]
        pitch = leading_dimension(shape, strides[::-1])
        assert pitch is not None
    # This has every bit that may be set in the address of a row, so its lowest is their alignment.
    offsets = functools.reduce(int.__or__, batch_strides, x.start | FULL_ALIGNMENT | pitch * size)
    batch_stride = batch_strides[inner] // size
    return Matrix(x.dtype, shape[0], shape[1], pitch, transposed, batch_stride, offsets & -offsets)


def _set(setter: Any, target: int, attribute: int, value: int, kind: Any) -> None:
    boxed = kind(value)
    setter(target, attribute, addressof(boxed), sizeof(boxed))


class Plan:
    """The descriptors of one problem, and the algorithm chosen for it."""

    def __init__(self, handle: int, problem: Problem, pointers: dict[int, int]) -> None:
        self.handle = handle
        wide = problem.out.dtype == FLOAT64
        tf32 = problem.allow_tf32 and problem.a.dtype == FLOAT32
        scale_dtype = FLOAT64 if wide else FLOAT32
        self.factors = np.array([0, 1], scale_dtype)
        self.zero = self.factors.ctypes.data
        self.one = self.zero + self.factors.itemsize

        compute = COMPUTE_64F if wide else COMPUTE_TF32 if tf32 else COMPUTE_32F
        self.operation = lt.matmul_desc_create(compute, DATA_TYPES[scale_dtype])
        weakref.finalize(self, lt.matmul_desc_destroy, self.operation)
        describe = functools.partial(_set, lt.matmul_desc_set_attribute, self.operation)
        describe(lt.MatmulDescAttribute.TRANSA, problem.b.transposed, c_int32)
        describe(lt.MatmulDescAttribute.TRANSB, problem.a.transposed, c_int32)
        describe(lt.MatmulDescAttribute.EPILOGUE, problem.epilogue, c_uint32)
        if AUX_POINTER in pointers:
            describe(lt.MatmulDescAttribute.EPILOGUE_AUX_LD, problem.out.columns, c_int64)
        self.point(pointers)
        self.a, self.b, self.out = (self._layout(x, problem.batch) for x in problem[:3])
        flops = 2 * problem.a.rows * problem.a.columns * problem.out.columns * problem.batch
        self.out_bytes = problem.out.rows * problem.out.pitch * problem.out.dtype.itemsize
        is_timed = flops >= TIMED_FLOPS and problem.batch == 1 and not problem.deterministic
        self.candidates = self._candidates(problem, CANDIDATES if is_timed else 1)
        self._take(0)

    def _take(self, index: int) -> None:
        self.algorithm = self.candidates[index:].ctypes.data
        self.workspace_bytes = int(self.candidates["workspace_size"][index])

    def point(self, pointers: dict[int, int]) -> None:
        """Sets the addresses of the epilogue's bias and auxiliary output."""
        for attribute, pointer in pointers.items():
            _set(lt.matmul_desc_set_attribute, self.operation, attribute, pointer, c_uint64)

    def _layout(self, x: Matrix, batch: int) -> int:
        layout: int = lt.matrix_layout_create(DATA_TYPES[x.dtype], x.columns, x.rows, x.pitch)
        weakref.finalize(self, lt.matrix_layout_destroy, layout)
        if batch > 1:
            describe = functools.partial(_set, lt.matrix_layout_set_attribute, layout)
            describe(lt.MatrixLayoutAttribute.BATCH_COUNT, batch, c_int32)
            describe(lt.MatrixLayoutAttribute.STRIDED_BATCH_OFFSET, x.batch_stride, c_int64)
        return layout

    def _candidates(self, problem: Problem, most: int) -> Any:
        choice, found = np.zeros(most, lt.matmul_heuristic_result_dtype), np.zeros(1, np.int32)
        preference, wish = lt.matmul_preference_create(), lt.MatmulPreferenceAttribute
        prefer = functools.partial(_set, lt.matmul_preference_set_attribute, preference)
        try:
            prefer(wish.MAX_WORKSPACE_BYTES, WORKSPACE_BYTES, c_uint64)
            # Without this, split-K may add its partial sums in 16 bits.
            prefer(wish.REDUCTION_SCHEME_MASK, lt.ReductionScheme.COMPUTE_TYPE, c_uint32)
            prefer(wish.MIN_ALIGNMENT_A_BYTES, problem.b.alignment, c_uint32)
            prefer(wish.MIN_ALIGNMENT_B_BYTES, problem.a.alignment, c_uint32)
            prefer(wish.MIN_ALIGNMENT_C_BYTES, problem.out.alignment, c_uint32)
            prefer(wish.MIN_ALIGNMENT_D_BYTES, problem.out.alignment, c_uint32)
            lt.matmul_algo_get_heuristic(
                self.handle, self.operation, self.b, self.a, self.out, self.out,
                preference, most, choice.ctypes.data, found.ctypes.data,
            )  # fmt: skip
        except lt.cuBLASLtError as error:
            raise NoAlgorithm(f"cuBLASLt refused {problem}: {error}") from None
        finally:
            lt.matmul_preference_destroy(preference)
        if not found[0]:
            raise NoAlgorithm(f"cuBLASLt has no kernel for {problem}")
        return choice[: found[0]]

    def run(self, a: int, b: int, out: int, addend: int) -> None:
        if len(self.candidates) > 1 and not cupy.cuda.get_current_stream().is_capturing():
            # A product that accumulates in place must write its trials elsewhere.
            spare = cupy.cuda.alloc(self.out_bytes if addend == out else 0)
            self._keep_quickest(a, b, spare.ptr or out, addend)
        self._launch(a, b, out, addend)

    def _keep_quickest(self, *addresses: int) -> None:
        stream, count = cupy.cuda.get_current_stream(), len(self.candidates)
        marks = [stream.record(cupy.cuda.Event())]
        for trial in range(TRIALS * count):
            self._take(trial % count)
            self._launch(*addresses)
            marks.append(stream.record(cupy.cuda.Event()))
        stream.synchronize()
        times = [cupy.cuda.get_elapsed_time(*pair) for pair in itertools.pairwise(marks)]
        best = int(np.reshape(times, (TRIALS, count)).min(0).argmin())
        self.candidates = self.candidates[best : best + 1]
        self._take(0)

    def _launch(self, a: int, b: int, out: int, addend: int) -> None:
        # The workspace comes from the pool at each launch, so streams and graphs never share one.
        workspace: Any = cupy.cuda.alloc(size) if (size := self.workspace_bytes) else None
        lt.matmul(
            self.handle, self.operation, self.one, b, self.b, a, self.a,
            self.one if addend else self.zero, addend or out, self.out, out, self.out,
            self.algorithm, workspace.ptr if size else 0, size, cupy.cuda.get_current_stream().ptr,
        )  # fmt: skip


class Cublas:
    """A cuBLASLt handle, with a cache of plans."""

    def __init__(self) -> None:
        self.handle = lt.create()
        self._plans: dict[Problem, Plan] = {}
        # For the operands and options of a product, each call that `_split` found, with its plan.
        self._calls: dict[tuple[Any, ...], list[tuple[Plan, list[int]]]] = {}

    def matmul(
        self,
        out: Array,
        a: Array,
        b: Array,
        addend: Array | None = None,
        bias: Array | None = None,
        gelu_input: Array | None = None,
    ) -> None:
        """Computes `out = a @ b + addend + bias`.

        Given `gelu_input`, that sum goes there, and `out` gets its GELU. `a` and `b` are row-major
        or column-major. `out` is row-major, and `addend` has the same layout as `out`.
        """
        pointers = {}
        if bias is not None:
            pointers[BIAS_POINTER] = bias.data.ptr
        if gelu_input is not None:
            pointers[AUX_POINTER] = gelu_input.data.ptr
        epilogue = EPILOGUES[None if gelu_input is None else "gelu", bias is not None]

        left, right, target, added = a.data.ptr, b.data.ptr, out.data.ptr, address(addend)
        key = (
            (a.dtype, a.shape, a.strides, left % FULL_ALIGNMENT),
            (b.dtype, b.shape, b.strides, right % FULL_ALIGNMENT),
            (out.dtype, out.shape, out.strides, (target | added) % FULL_ALIGNMENT),
            (epilogue, settings.allow_tf32, settings.deterministic),
        )
        if (calls := self._calls.get(key)) is None:
            problems = _split([Operand(*x) for x in key[:3]], key[3])
            calls = [(self._plan(problem, pointers), offsets) for problem, offsets in problems]
            _keep(self._calls, key, calls)
        for plan, offsets in calls:
            if pointers:
                plan.point(pointers)
            start = added and added + offsets[2]
            plan.run(left + offsets[0], right + offsets[1], target + offsets[2], start)

    def _plan(self, problem: Problem, pointers: dict[int, int]) -> Plan:
        if problem not in self._plans:
            _keep(self._plans, problem, Plan(self.handle, problem, pointers))
        return self._plans[problem]


def _keep(cache: dict[Any, Any], key: Any, value: Any) -> None:
    """Adds to a bounded cache, from which the oldest entry is evicted first."""
    if len(cache) >= MAX_PLANS:
        del cache[next(iter(cache))]
    cache[key] = value
