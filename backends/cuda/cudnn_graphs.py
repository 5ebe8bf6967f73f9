"""cuDNN's graph API: a handle, and a plan for each problem."""

import functools
import importlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import cupy
from cuda.pathfinder import load_nvidia_dynamic_lib

from minitorch_ut.backends.layout import Shape
from minitorch_ut.errors import DeviceError

BF16, FLOAT, INT64 = "BFLOAT16", "FLOAT", "INT64"
# A shape, and strides in elements.
Geometry = tuple[Shape, Shape]


@functools.cache
def _library() -> Any:
    """Loaded on first use: a model that needs none of it should not wait for it."""
    try:
        # The front end looks for the library as it is imported.
        load_nvidia_dynamic_lib("cudnn")
        return importlib.import_module("cudnn")
    except (ImportError, OSError, RuntimeError) as error:
        raise DeviceError(
            f"cuDNN failed to load ({error}); it comes with the cuda12 and cuda13 extras, "
            'as in `pip install ".[cuda13]"`'
        ) from error


def _type(name: str) -> Any:
    return getattr(_library().data_type, name)


class Refused(DeviceError):  # noqa: N818
    """cuDNN has no kernel for this problem."""


class Plan:
    def __init__(self, handle: Any, data_type: str) -> None:
        self.handle = handle
        self.graph = _library().pygraph(
            io_data_type=_type(data_type),
            intermediate_data_type=_type(FLOAT),
            compute_data_type=_type(FLOAT),
            handle=handle,
        )
        # In the order of `run`'s addresses.
        self.ports: list[Any] = []

    def _input(self, geometry: Geometry, data_type: str) -> Any:
        return self.graph.tensor(
            dim=list(geometry[0]), stride=list(geometry[1]), data_type=_type(data_type)
        )

    def _add_output(self, output: Any, geometry: Geometry, data_type: str) -> None:
        output.set_output(True).set_dim(list(geometry[0])).set_stride(list(geometry[1]))
        output.set_data_type(_type(data_type))
        self.ports.append(output)

    def _build(
        self, problem: Any, modes: Sequence[str] = ("A",), without: Sequence[str] = ()
    ) -> None:
        """`without` names the numerical notes that a kernel must not have."""
        try:
            self.graph.validate()
            self.graph.build_operation_graph()
            self.graph.create_execution_plans([getattr(_library().heur_mode, x) for x in modes])
            if without:
                notes = [getattr(_library().numerical_note, x) for x in without]
                self.graph.deselect_numeric_notes(notes)
            self.graph.check_support()
            self.graph.build_plans()
        except _library().cudnnGraphNotSupportedError as error:
            raise Refused(f"cuDNN refused {problem}: {error}") from None
        self.workspace_bytes = max(self.graph.get_workspace_size(), 1)

    def run(self, addresses: Sequence[int]) -> None:
        workspace = cupy.cuda.alloc(self.workspace_bytes)
        bound = dict(zip(self.ports, addresses, strict=True))
        self.graph.execute(bound, workspace.ptr, handle=self.handle)


class Cudnn:
    def __init__(self) -> None:
        self.version: str = _library().backend_version_string()
        self._handle = _library().create_handle()
        # Plans are never dropped: a captured graph may hold their kernels.
        self._plans: dict[Hashable, Plan | Refused] = {}

    def run(self, kind: Callable[..., Plan], problem: Hashable, addresses: Sequence[int]) -> None:
        # Before planning too, which asks about the handle's stream: the last one may be gone.
        _library().set_stream(self._handle, cupy.cuda.get_current_stream().ptr)
        if problem not in self._plans:
            try:
                self._plans[problem] = kind(self._handle, problem)
            except Refused as error:
                self._plans[problem] = Refused(*error.args)
        if isinstance(plan := self._plans[problem], Refused):
            raise Refused(*plan.args)
        plan.run(addresses)
