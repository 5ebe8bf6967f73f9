"""The primitives of the op contract, on CuPy arrays. Ops are queued on CuPy's current stream."""

import functools
import gc
import itertools
import weakref
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import cupy
import numpy as np
from numpy.typing import NDArray
from nvmath.bindings import cublasLt

from minitorch_ut.backends.composite.sums import RUN, sum_in_runs
from minitorch_ut.backends.contract import Array, Replay, Scalar
from minitorch_ut.backends.cuda.cards import card_of
from minitorch_ut.backends.cuda.compiler import nvrtc_version
from minitorch_ut.backends.cuda.cublas import Cublas
from minitorch_ut.backends.cuda.elementwise import launch_elementwise
from minitorch_ut.backends.cuda.graphs import Graph, captured_launches
from minitorch_ut.backends.cuda.launch import (
    WARP,
    WIDEST_ACCESS_BYTES,
    Launcher,
    address,
    blocks_for,
    pack_size,
)
from minitorch_ut.backends.cuda.loader import name_of
from minitorch_ut.backends.cuda.small_matmul import small_matmul_of
from minitorch_ut.backends.custom import CustomCall
from minitorch_ut.backends.dtypes import (
    BFLOAT16,
    FLOAT32,
    FLOAT64,
    HALF_FLOATS,
    DType,
    arithmetic_dtype,
)
from minitorch_ut.backends.layout import Layout, Shape, leading_dimension, packed
from minitorch_ut.backends.program import Program
from minitorch_ut.backends.settings import settings
from minitorch_ut.backends.strided import StridedBackend
from minitorch_ut.errors import CaptureError, out_of_range

# Uploads up to this size are staged in pinned memory, so that the host need not wait for the GPU.
MAX_STAGED_BYTES = 16 << 20
WORTH_COLLECTING_BYTES = 128 << 20
WORDS = {1: "u8", 2: "short", 4: "int", 8: "i64"}
ROW_PADDING = 64
# The GPU spins for about a millisecond, in which the host queues the work that is to be timed.
HEAD_START_CYCLES = 2_000_000
# CuPy divides a sum this long among at least 16 threads, so each adds at most `RUN` terms.
SHARED_RUN = 16 * RUN


def _is_ragged(length: int) -> bool:
    """Whether a length is long and not a multiple of 8, which cuBLASLt's quick kernels need."""
    return length > 1024 and length % 8 != 0


@functools.lru_cache(maxsize=4096)
def _has_ragged(*lengths: int) -> bool:
    return any(map(_is_ragged, lengths))


def _aligned_parts(length: int) -> list[slice]:
    end = length // 8 * 8
    return [slice(end), slice(end, length)] if _is_ragged(length) else [slice(length)]


@functools.lru_cache(maxsize=4096)
def _in_bytes(strides: Shape, itemsize: int) -> Shape:
    return tuple(stride * itemsize for stride in strides)


@functools.lru_cache(maxsize=4096)
def _layout(shape: Shape, byte_strides: Shape, itemsize: int) -> Layout:
    layout = Layout(shape, tuple(stride // itemsize for stride in byte_strides))
    return packed(shape) if 0 in shape or layout.is_packed else layout


@functools.lru_cache(maxsize=4096)
def _are_matrices(shape: Shape, byte_strides: Shape, itemsize: int) -> bool:
    """Whether cuBLASLt can read them: row-major or column-major, and with no negative stride."""
    lengths, steps = shape[-2:], tuple(stride // itemsize for stride in byte_strides[-2:])
    pitch = leading_dimension(lengths, steps) or leading_dimension(lengths[::-1], steps[::-1])
    return pitch is not None and min(byte_strides) >= 0


class CupyBackend(StridedBackend):
    xp = cupy

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index = index
        self.device = name_of(index)
        self.activate()
        self.properties = cupy.cuda.runtime.getDeviceProperties(index)
        self.card = card_of(self.properties)
        self.capability = self.card.capability
        self.processors: int = self.properties["multiProcessorCount"]
        self.memory_bytes = self.properties["totalGlobalMem"]
        self.has_bfloat16_matmul = self.capability >= 80
        self.training_dtype = self.card.training_dtype
        self.launch = Launcher(self.card)
        self.cublas = Cublas()
        self._graphs: weakref.WeakSet[Graph] = weakref.WeakSet()
        # The `Fault` of common.cuh. Its `what` is 0, or one more than an index into the names.
        self._fault = self.upload(np.zeros(3, np.int64))
        self._fault_names: list[str] = []

    def hardware(self) -> str:
        return f"{self.card}, {self.memory_bytes / 2**30:.0f} GiB"

    def versions(self) -> dict[str, str]:
        driver = cupy.cuda.runtime.driverGetVersion()
        return {
            "CUDA driver": f"{driver // 1000}.{driver % 1000 // 10}",
            "CuPy": cupy.__version__,
            "NVRTC": nvrtc_version(),
            "cuBLASLt": str(cublasLt.get_version()),
        } | {package: version(package) for package in ("nvmath-python", "nvidia-cudnn-frontend")}

    def activate(self) -> None:
        self.refuse_if_forked()
        cupy.cuda.runtime.setDevice(self.index)

    def synchronize(self) -> None:
        """Waits for the current stream, and raises if a kernel has reported a bad index."""
        what, value, count = self._fetch(self._fault).tolist()
        if what:
            self.write(self._fault, None, 0)
            raise out_of_range(self._fault_names[what - 1], value, count)

    def time(self, launch: Callable[[], None]) -> float:
        """The GPU's seconds for `launch`, by events, less the time between two adjacent events."""
        events = [cupy.cuda.Event() for _ in range(3)]
        self.launch("timing.spin", (), 1, (HEAD_START_CYCLES,), 1)
        events[0].record()
        events[1].record()
        launch()
        events[2].record()
        events[2].synchronize()
        idle, busy = (cupy.cuda.get_elapsed_time(*x) for x in itertools.pairwise(events))
        return float(max(busy - idle, 0)) / 1e3

    def fault_arguments(self, what: str) -> tuple[Array, int]:
        """The two arguments with which a kernel reports a bad index, which is called `what`."""
        if what not in self._fault_names:
            self._fault_names.append(what)
        return self._fault, self._fault_names.index(what) + 1

    def reserved_bytes(self) -> int:
        shared: int = cupy.get_default_memory_pool().total_bytes()
        return shared + sum(graph.reserved_bytes for graph in self._graphs)

    def release_idle_memory(self) -> None:
        cupy.get_default_memory_pool().free_all_blocks()

    def compile(self, program: Program, arguments: list[Array], state: list[Array]) -> Replay:
        self.prepare_groups([x.args[0] for x in program.instructions if x.op == "group"])
        layout = program.layout
        products = [x.args for x in program.instructions if x.op == "matmul_group"]
        self.prepare_epilogues([(layout(a), layout(b), group) for a, b, group, _ in products])
        graph = Graph(self, program, arguments, self._make_room)
        self._graphs.add(graph)
        return graph

    def _make_room(self) -> None:
        # A dropped graph in a reference cycle can hold much GPU memory, which Python cannot see.
        if sum(graph.reserved_bytes for graph in self._graphs) > WORTH_COLLECTING_BYTES:
            gc.collect()
        # A graph has memory of its own, so what its first run left in the pool would lie idle.
        self.release_idle_memory()

    def custom(self, call: CustomCall, inputs: list[Array]) -> tuple[Array, ...]:
        def launch(fill: Callable[..., None], *arrays: list[Array]) -> None:
            before = captured_launches()
            fill(*arrays)
            if before is not None and captured_launches() == before:
                raise CaptureError(
                    f"{call.name}: its kernel launched nothing on CuPy's current stream, so a "
                    "replay would leave it out; launch it on cupy.cuda.get_current_stream()"
                )

        return call.run(self, inputs, launch)

    def empty(self, shape: Shape, dtype: DType) -> Array:
        return cupy.ndarray(shape, dtype)

    def upload(self, values: NDArray[Any]) -> Array:
        raw = np.ascontiguousarray(values).reshape(-1).view(np.uint8)
        if raw.size <= MAX_STAGED_BYTES:
            memory = cupy.array(raw).data
        else:
            memory = cupy.cuda.alloc(raw.size)
            memory.copy_from_host_async(raw.ctypes.data, raw.size)
            cupy.cuda.get_current_stream().synchronize()
        return cupy.ndarray(values.shape, values.dtype, memory)

    def download(self, x: Array) -> NDArray[Any]:
        self.synchronize()
        return self._fetch(self.pack(x))

    def _fetch(self, x: Array) -> NDArray[Any]:
        values = np.empty(x.shape, x.dtype)
        x.data.copy_to_host_async(values.ctypes.data, values.nbytes)
        cupy.cuda.get_current_stream().synchronize()
        return values

    def to_dlpack(self, x: Array, options: dict[str, Any]) -> Any:
        return x.__dlpack__(**options)

    def from_dlpack(self, source: Any) -> Array:
        return cupy.from_dlpack(source)

    def layout_of(self, x: Array) -> Layout:
        """This avoids `x.flags`, which CuPy builds anew each time that it is read."""
        return _layout(x.shape, x.strides, x.itemsize)

    def view(self, base: Array, layout: Layout) -> Array:
        shape, strides, offset = layout
        if 0 in shape:
            return self.empty(shape, base.dtype)
        size = base.itemsize
        start = base.data + offset * size if offset else base.data
        return cupy.ndarray(shape, base.dtype, start, _in_bytes(strides, size))

    def elementwise_into(
        self, out: Array, op: str, operands: Sequence[Array | Scalar], dtype: DType
    ) -> None:
        launch_elementwise(self.launch, out, op, operands, dtype)

    def reduce(self, op: str, x: Array, axes: Shape, dtype: DType) -> Array:
        if not axes:
            return self.copy(x, dtype)
        x = self.cast(x, arithmetic_dtype(dtype if op == "sum" else x.dtype))
        if op == "sum" and dtype == FLOAT64:
            return self.cast(sum_in_runs(x, axes, SHARED_RUN), dtype)
        axis = axes[0] if op.startswith("arg") else axes
        return self.cast(getattr(x, op)(axis=axis, keepdims=True), dtype)

    def multiplies_into(self, dtype: DType, out_dtype: DType) -> bool:
        """Whether cuBLASLt multiplies matrices of `dtype` into `out_dtype` on this card."""
        if dtype == BFLOAT16 and not self.has_bfloat16_matmul:
            return False
        return dtype == out_dtype or (dtype in HALF_FLOATS and out_dtype == FLOAT32)

    def as_matrices(self, x: Array) -> Array:
        return x if _are_matrices(x.shape, x.strides, x.itemsize) else self.copy(x, x.dtype)

    def matmul(self, a: Array, b: Array, dtype: DType) -> Array:
        shape = (*a.shape[:-1], b.shape[-1])
        if a.size == 0 or b.size == 0:
            return self.full(shape, 0, dtype)
        if not self.multiplies_into(a.dtype, dtype):
            a, b = self.widen(a), self.widen(b)
            return self.cast(self.matmul(a, b, a.dtype), dtype)
        out = self.empty(shape, dtype)
        self.multiply(out, a, b)
        return out

    def rows_layout(self, rows: int, width: int, dtype: DType) -> Layout:
        """Pads long, ragged rows, such as GPT-2's logits, so that each starts aligned."""
        pitch = blocks_for(width, ROW_PADDING) * ROW_PADDING
        pads = _is_ragged(width) and rows > 1 and dtype != FLOAT64
        return Layout((rows, width), (pitch, 1)) if pads else packed((rows, width))

    def empty_rows(self, rows: int, width: int, dtype: DType) -> Array:
        pitch = self.rows_layout(rows, width, dtype).strides[0]
        padded = self.empty((rows, pitch), dtype)
        return padded if pitch == width else padded[:, :width]

    def multiply(self, out: Array, a: Array, b: Array, addend: Array | None = None) -> None:
        """Computes `out = a @ b + addend`.

        cuBLASLt's quick kernels need lengths that are multiples of 8, so the remainder of a long,
        ragged length gets a product of its own.
        """
        a, b = self.as_matrices(a), self.as_matrices(b)
        if out.ndim > 2 or not _has_ragged(*out.shape, len(b)):
            self.launch_matmul(out, a, b, addend)
            return
        for rows, columns in itertools.product(*map(_aligned_parts, out.shape)):
            part = out[rows, columns]
            start = None if addend is None else addend[rows, columns]
            # The remainder goes first, as the addend of the long part, which is then rounded once.
            for inner in reversed(_aligned_parts(len(b))):
                self.launch_matmul(part, a[rows, inner], b[inner, columns], start)
                start = part

    def launch_matmul(
        self,
        out: Array,
        a: Array,
        b: Array,
        addend: Array | None = None,
        bias: Array | None = None,
        gelu_input: Array | None = None,
    ) -> None:
        """Does what `Cublas.matmul` does, by our own kernel if the product is small."""
        arrays, strides = (out, a, b, addend, bias, gelu_input), (out.strides, a.strides, b.strides)
        if self.capability >= 80 and out.dtype == a.dtype:
            small = small_matmul_of(out.dtype, out.shape, a.shape[-1], strides, self.processors)
            if small and not any(address(x) % WIDEST_ACCESS_BYTES for x in arrays):
                args, threads = (small.sizes, *arrays), small.warps * WARP
                self.launch("small_matmul.small_matmul", small.template, small.grid, args, threads)
                return
        self.cublas.matmul(*arrays)

    def gather(self, table: Array, ids: Array, what: str) -> Array:
        table, (count, width) = self.pack(table), table.shape
        out = self.empty((len(ids), width), table.dtype)
        pack = pack_size(width, table)
        self.launch(
            "embedding.gather",
            (WORDS[table.itemsize], pack, ids.dtype),
            blocks_for(out.size // pack),
            (out, table, self.pack(ids), out.size, width, count, *self.fault_arguments(what)),
        )
        return out

    def scatter_add(self, table: Array, ids: Array, rows: Array, what: str) -> Array | None:
        total, rows, (count, width) = self.pack(table), self.pack(rows), table.shape
        template: tuple[Any, ...] = total.dtype, rows.dtype, ids.dtype
        if settings.deterministic:
            kernel, grid = "scatter_add_in_order", max(1, min(count, 4 * self.processors))
        else:
            by_fours = self.capability >= 90 and total.dtype == FLOAT32 and rows.itemsize <= 4
            pack = 4 if by_fours and pack_size(width, total, rows) == 4 else 1
            kernel, grid, template = "scatter_add", blocks_for(rows.size // pack), (*template, pack)
        inputs = rows, self.pack(ids), len(ids), width, count
        self.launch(
            f"embedding.{kernel}", template, grid, (total, *inputs, *self.fault_arguments(what))
        )
        return None if total is table else total

    def random(self, distribution: str, key: Array, shape: Shape, dtype: DType) -> Array:
        out = self.empty(shape, dtype)
        self.launch(f"random.{distribution}", (dtype,), blocks_for(out.size), (out, key, out.size))
        return out
