"""capture: run a function once while recording its ops, and from then on replay the record."""

import functools
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Protocol, runtime_checkable

import numpy as np
from numpy.typing import NDArray

from minitorch_ut.backends import get_backend
from minitorch_ut.backends.composite import Backend
from minitorch_ut.backends.contract import Array, Replay
from minitorch_ut.backends.dtypes import FLOAT32, FLOAT64, DType
from minitorch_ut.backends.program import Program
from minitorch_ut.backends.settings import settings
from minitorch_ut.core import dispatch, modes, observers, tracing
from minitorch_ut.core.calls import waiting_layers
from minitorch_ut.core.module import Module
from minitorch_ut.core.ops import creation
from minitorch_ut.core.ops.random import random_state
from minitorch_ut.core.parameter import Owned, Structure
from minitorch_ut.core.storage import Storage, tick
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import CaptureError, DeviceError, DTypeError

# Graphs kept for one function; the least recently used goes first.
MAX_GRAPHS = 8


@runtime_checkable
class HoldsState(Protocol):
    """An optimizer, as capture sees it."""

    def _state_tensors(self) -> list[Tensor]: ...


def capture(*state: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function of tensors so that it replays as one graph, with the same results.

    `state` is every module, optimizer and tensor that the function writes to. Its Python runs only
    when it is traced: once for each set of shapes, dtypes, modes and other arguments. Tensors,
    arrays and floats among the arguments are read anew on every call.
    """
    for item in state:
        if not isinstance(item, Module | Tensor | HoldsState):
            raise DTypeError(
                f"capture takes modules, optimizers and tensors, got {type(item).__name__}; "
                "write @mt.capture(model, optimizer)"
            )

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        graphs = GraphCache(function, state)

        @functools.wraps(function)
        def captured(*args: Any, **kwargs: Any) -> Any:
            if tracing.active() is not None:
                return function(*args, **kwargs)
            return graphs.call(args, kwargs)

        return captured

    return decorate


def _map_leaves(convert: Callable[[Any], Any], tree: Any) -> Any:
    if isinstance(tree, dict):
        return {name: _map_leaves(convert, item) for name, item in tree.items()}
    if isinstance(tree, tuple | list):
        items = [_map_leaves(convert, item) for item in tree]
        return type(tree)(*items) if hasattr(tree, "_fields") else type(tree)(items)
    return convert(tree)


class Output(int):
    """Stands for a returned tensor: its position among the program's outputs."""


class Graph:
    """One trace of the function, compiled when it is first repeated."""

    def __init__(self, trace: tracing.Trace, returned: Any) -> None:
        outputs: list[int] = []

        def stand_in(value: Any) -> Any:
            if value is None or isinstance(value, bool | int | float | str):
                return value
            if not isinstance(value, Tensor):
                raise CaptureError(
                    "a captured function returns tensors, numbers and strings, in tuples, lists "
                    f"and dicts; got {type(value).__name__}"
                )
            if value._storage.serial not in trace.temporaries:
                return value
            outputs.append(value._storage.serial)
            return Output(len(outputs) - 1)

        self.returned = _map_leaves(stand_in, returned)
        self.backend, self.checks = trace.backend, trace.checks
        self.state, self.written = list(trace.state.values()), set(trace.written.values())
        self.program = Program(
            trace.instructions, trace.arguments, list(trace.state), outputs, trace.slots
        )
        self.replay: Replay | None = None

    def run(self, arguments: list[Array]) -> Any:
        for check in self.checks:
            check()
        state = [storage.array for storage in self.state]
        if self.replay is None:
            self.replay = self.backend.compile(self.program, arguments, state)
        now = tick()
        for storage in self.written:
            storage.written_at = now
        outputs, new_state = self.replay(arguments, state)
        if new_state is not state:
            for storage, array in zip(self.state, new_state, strict=True):
                storage.array = array
        tensors = [Tensor._of(Storage(self.backend, array)) for array in outputs]
        return _map_leaves(lambda x: tensors[x] if type(x) is Output else x, self.returned)


class GraphCache:
    def __init__(self, function: Callable[..., Any], declared: tuple[Any, ...]) -> None:
        self.function, self.declared = function, declared
        # Modules whose modes select a graph: those declared, and any that a trace called.
        self.watched = [item for item in declared if isinstance(item, Module)]
        self.graphs: OrderedDict[Hashable, Graph] = OrderedDict()
        # Modules and optimizers are large, so they are looked over only when one has changed.
        self.surveyed_at = -1
        self.modes = b""
        self.storages: dict[int, Storage] = {}
        self.home: tuple[Backend, DType] | None = None

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        self._survey()
        live: list[Tensor | NDArray[Any]] = []
        described = self._describe((args, kwargs), live)
        backend = self._backend(live)
        key = (described, backend, modes.forced_saving(), Structure.era, *vars(settings).values())
        with dispatch.running_on(backend):
            arrays = [
                backend.cast(dispatch.native(x), x.dtype)
                if isinstance(x, Tensor)
                else backend.upload(x)
                for x in live
            ]
            graph = self.graphs.get((key, self.modes))
            if graph is not None and not observers.active():
                self.graphs.move_to_end((key, self.modes))
                return graph.run(arrays)

        weak = [not isinstance(x, Tensor) or x._storage.weak for x in live]
        storages = [Storage(backend, *pair) for pair in zip(arrays, weak, strict=True)]
        graph, returned = self._trace(backend, (args, kwargs), storages)
        self._survey()
        self.graphs.setdefault((key, self.modes), graph)
        if len(self.graphs) > MAX_GRAPHS:
            self.graphs.popitem(last=False)
        return returned

    def _survey(self) -> None:
        if self.surveyed_at == Structure.changed_at:
            return
        tensors = [item for item in self.declared if isinstance(item, Tensor)]
        for item in self.declared:
            if isinstance(item, HoldsState):
                tensors += item._state_tensors()
            elif isinstance(item, Module):
                tensors += item._tensors().values()
        self.storages = {
            storage.serial: storage
            for x in tensors
            for storage in (
                x._storages() if isinstance(x, Owned) else (x._storage, x._precise()._storage)
            )
        }
        members = [member for module in self.watched for _, member in module._members()]
        facts = [
            (x._storage.serial, getattr(x, "frozen", False))
            if isinstance(x, Tensor)
            else (id(x), x.training)
            for x in members + tensors
        ]
        self.modes = np.array(facts, np.int64).tobytes()
        if tensors:
            wide = any(x.dtype == FLOAT64 for x in tensors)
            self.home = tensors[0]._backend, FLOAT64 if wide else FLOAT32
        elif modules := [item for item in self.declared if isinstance(item, Module)]:
            self.home = modules[0]._placement()
        self.surveyed_at = Structure.changed_at

    def _is_live(self, value: Any) -> bool:
        if isinstance(value, Tensor):
            return value._storage.serial not in self.storages
        return isinstance(value, np.ndarray | float | np.floating)

    def _describe(self, value: Any, live: list[Tensor | NDArray[Any]]) -> Hashable:
        """What selects a graph for this argument. Its live values are added to `live`."""
        if isinstance(value, dict):
            return tuple([(name, self._describe(item, live)) for name, item in value.items()])
        if isinstance(value, tuple | list):
            return type(value), *[self._describe(item, live) for item in value]
        if isinstance(value, Tensor) and not self._is_live(value):
            return dispatch.reference(value)
        if self._is_live(value):
            if not isinstance(value, Tensor):
                wide = self.home is not None and self.home[1] == FLOAT64
                value = creation.host_array(value, None, FLOAT64 if wide else FLOAT32)
            live.append(value)
            return isinstance(value, Tensor), value.shape, value.dtype
        if not isinstance(value, Hashable):
            raise CaptureError(
                f"an argument of type {type(value).__name__} cannot select a graph, "
                "because it is not hashable; pass tensors, arrays, numbers or strings"
            )
        return type(value), value

    def _backend(self, live: list[Tensor | NDArray[Any]]) -> Backend:
        backends = {x._backend for x in live if isinstance(x, Tensor)}
        if self.home is not None and (self.storages or not backends):
            backends.add(self.home[0])
        if len(backends) > 1:
            devices = " and ".join(sorted(backend.device for backend in backends))
            raise DeviceError(
                f"a captured function's state and arguments are on two devices, {devices}; "
                "move one with .to(device)"
            )
        return backends.pop() if backends else get_backend("cpu")

    def _trace(self, backend: Backend, given: Any, arguments: list[Storage]) -> tuple[Graph, Any]:
        trace = tracing.Trace(backend, [*self.storages.values(), random_state(backend)._storage])
        trace.arguments = [storage.serial for storage in arguments]
        tensors = map(Tensor._of, arguments)
        args, kwargs = _map_leaves(lambda x: next(tensors) if self._is_live(x) else x, given)

        def own_copy(x: Any) -> Any:
            """A replay's outputs are whole, packed arrays that nothing else refers to."""
            if not isinstance(x, Tensor):
                return x
            serial = x._storage.serial
            whole = x._layout == x._storage.layout and x._layout.is_packed
            if serial in trace.arguments or (serial in trace.temporaries and not whole):
                x = x.copy()
            if x._storage.serial in trace.temporaries:
                x._storage.weak = False
            return x

        try:
            with tracing.recording(trace):
                returned = _map_leaves(own_copy, self.function(*args, **kwargs))
        finally:
            # No replay would make these calls again, so a later backward must not find them.
            for layer in waiting_layers():
                layer._stack.discard_since(trace.started_at)
        self.watched += [x for x in dict.fromkeys(trace.layers) if x not in self.watched]
        self.surveyed_at = -1
        return Graph(trace, returned), returned
