"""Fused attention through cuDNN's graph API, read from and written to strided views."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import cupy
from cuda.pathfinder import load_nvidia_dynamic_lib

from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.cuda.launch import address
from minitorch_ut.backends.layout import Shape
from minitorch_ut.backends.options import AttentionOptions
from minitorch_ut.errors import DeviceError

# The front end looks for the library as it is imported.
load_nvidia_dynamic_lib("cudnn")
import cudnn  # noqa: E402

BF16, FLOAT, INT64 = cudnn.data_type.BFLOAT16, cudnn.data_type.FLOAT, cudnn.data_type.INT64
Geometry = tuple[Shape, Shape]


class Problem(NamedTuple):
    # q, k, v, out and stats; for backward also the gradient of out, dq, dk and dv.
    arrays: tuple[Geometry, ...]
    bias: Geometry | None
    options: AttentionOptions
    deterministic: bool


def _geometry(x: Array) -> Geometry:
    """An axis of length 1 has no stride to speak of, but cuDNN checks it; give it a packed one."""
    strides = [step // x.itemsize for step in x.strides]
    for axis in reversed(range(x.ndim)):
        if x.shape[axis] == 1:
            strides[axis] = strides[axis + 1] * x.shape[axis + 1] if axis + 1 < x.ndim else 1
    return x.shape, tuple(strides)


class Plan:
    def __init__(self, handle: Any, problem: Problem) -> None:
        self.handle = handle
        self.graph = cudnn.pygraph(
            io_data_type=BF16, intermediate_data_type=FLOAT, compute_data_type=FLOAT, handle=handle
        )
        # In the order of `run`'s addresses: the arrays, the bias, and dropout's seed and offset.
        self.ports: list[Any] = []
        extra_ports: list[Any] = []
        options: dict[str, Any] = {
            "attn_scale": problem.options.scale,
            "use_causal_mask": problem.options.causal,
        }
        if problem.bias is not None:
            extra_ports.append(self._input(problem.bias, BF16))
            options["bias"] = extra_ports[0]
        if problem.options.dropout:
            words = [self._input(((1,) * 4,) * 2, INT64) for _ in range(2)]
            options["dropout"] = (problem.options.dropout, *words)
            extra_ports += words

        q, k, v = (self._input(x, BF16) for x in problem.arrays[:3])
        if len(problem.arrays) == 5:
            outputs = self.graph.sdpa(q=q, k=k, v=v, generate_stats=True, **options)
            self.ports = [q, k, v]
        else:
            out, stats, grad = map(self._input, problem.arrays[3:6], (BF16, FLOAT, BF16))
            outputs = self.graph.sdpa_backward(
                q=q, k=k, v=v, o=out, dO=grad, stats=stats,
                use_deterministic_algorithm=problem.deterministic, **options,
            )  # fmt: skip
            self.ports = [q, k, v, out, stats, grad]
        for output, (shape, strides) in zip(
            outputs, problem.arrays[len(self.ports) :], strict=True
        ):
            output.set_output(True).set_dim(list(shape)).set_stride(list(strides))
            output.set_data_type(FLOAT if len(self.ports) == 4 else BF16)
            self.ports.append(output)
        self.ports += extra_ports
        self._build(problem)

    def _input(self, geometry: Geometry, data_type: Any) -> Any:
        return self.graph.tensor(
            dim=list(geometry[0]), stride=list(geometry[1]), data_type=data_type
        )

    def _build(self, problem: Problem) -> None:
        try:
            self.graph.validate()
            self.graph.build_operation_graph()
            self.graph.create_execution_plans([cudnn.heur_mode.A])
            self.graph.check_support()
            self.graph.build_plans()
        except cudnn.cudnnGraphNotSupportedError as error:
            raise DeviceError(f"cuDNN refused attention {problem}: {error}") from None
        self.workspace_bytes = max(self.graph.get_workspace_size(), 1)

    def run(self, addresses: Sequence[int]) -> None:
        workspace = cupy.cuda.alloc(self.workspace_bytes)
        bound = dict(zip(self.ports, addresses, strict=True))
        self.graph.execute(bound, workspace.ptr, handle=self.handle)


class CudnnAttention:
    def __init__(self) -> None:
        self.version: str = cudnn.backend_version_string()
        self._handle = cudnn.create_handle()
        # Plans are never dropped: a captured graph may hold their kernels.
        self._plan = functools.cache(functools.partial(Plan, self._handle))

    def run(
        self,
        arrays: Sequence[Array],
        bias: Array | None,
        key: Array | None,
        options: AttentionOptions,
        deterministic: bool = False,
    ) -> None:
        """Forward or backward, by the number of `arrays`, which `Problem` lists."""
        addresses = [address(x) for x in (*arrays, bias) if x is not None]
        if key is not None:
            addresses += [address(key), address(key) + key.itemsize]
        bias_geometry = None if bias is None else _geometry(bias)
        problem = Problem(tuple(map(_geometry, arrays)), bias_geometry, options, deterministic)
        # Before planning too, which asks about the handle's stream: the last one may be gone.
        cudnn.set_stream(self._handle, cupy.cuda.get_current_stream().ptr)
        self._plan(problem).run(addresses)
