"""What a layer's forward leaves for its backward, and the calls that are still waiting for one."""

import warnings
import weakref
from typing import TYPE_CHECKING, Any, NamedTuple

from minitorch_ut.backends.composite import Backend
from minitorch_ut.backends.dtypes import DType
from minitorch_ut.backends.layout import Shape
from minitorch_ut.core.storage import tick
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import OrderError

if TYPE_CHECKING:
    from minitorch_ut.core.layer import Layer

# Outermost calls without a backward that a layer may hold before it warns.
PILE_UP = 256
_NESTING = (tuple, list, dict)


class Spec(NamedTuple):
    """What a gradient must match, without keeping the tensor alive."""

    shape: Shape
    dtype: DType
    backend: Backend

    @staticmethod
    def of(x: Any) -> "Spec | None":
        if not isinstance(x, Tensor):
            return None
        return Spec(x._layout.shape, x._storage.dtype, x._storage.backend)


class Call:
    def __init__(self, stack: "CallStack", inputs: tuple[Any, ...], parent: "Call | None") -> None:
        # Weak, so that dropping a layer frees what it saved at once.
        self.stack = weakref.ref(stack)
        self.started_at = self.finished_at = tick()
        # When the outermost call around this one started.
        self.root_started_at: int = self.started_at if parent is None else parent.root_started_at
        self.inputs = [Spec.of(x) for x in inputs]
        self.outputs: list[Spec | None] = []
        self.in_eval_mode = False
        self.saves: list[tuple[int, tuple[Any, ...]]] = []
        self.children: list[Call] = []
        if parent is not None:
            parent.children.append(self)

    def push(self, values: tuple[Any, ...]) -> None:
        self.saves.append((tick(), values))

    def pop(self) -> tuple[Any, ...]:
        if not self.saves:
            raise OrderError(
                "saved() has nothing to give; forward must call self.save(...) once "
                "for each self.saved() in backward"
            )
        saved_at, values = self.saves.pop()
        for tensor in tensors_in(values):
            if tensor._storage.written_at > saved_at:
                raise OrderError(
                    f"a saved tensor of shape {tensor.shape} was written between forward and "
                    "backward; write to a .copy() of it, or after backward"
                )
        return values

    def discard(self) -> None:
        """Forget this call, and those that it made."""
        for child in self.children:
            child.discard()
        self.saves, self.children = [], []
        if (stack := self.stack()) is not None:
            stack.remove(self)


class CallStack:
    """One layer's calls that have had no backward yet, the latest last."""

    def __init__(self, layer: "Layer") -> None:
        self.layer = weakref.ref(layer)
        self.calls: list[Call] = []
        self._warned = False

    def push(self, call: Call) -> None:
        self.calls.append(call)
        _waiting.add(self)

    def remove(self, call: Call) -> None:
        if self.calls and self.calls[-1] is call:
            self.calls.pop()
        elif call in self.calls:
            self.calls.remove(call)
        if not self.calls:
            _waiting.discard(self)

    def discard_since(self, time: int = 0) -> None:
        while self.calls and self.calls[-1].started_at >= time:
            self.calls[-1].discard()

    def warn_of_pile_up(self) -> None:
        """Calls made within one outermost call, as an unrolled cell's are, count once."""
        if self._warned or len(self.calls) % PILE_UP:
            return
        if len({call.root_started_at for call in self.calls}) >= PILE_UP:
            warnings.warn(
                f"{type(self.layer()).__name__} has {len(self.calls)} calls without a backward, "
                "and each holds its saved tensors; for inference use .eval() or mt.no_grad()",
                stacklevel=4,
            )
            # Those beneath it pile up for the same reason.
            for stack in _waiting:
                stack._warned = True


_waiting: "weakref.WeakSet[CallStack]" = weakref.WeakSet()


def waiting_layers() -> list["Layer"]:
    """The layers with a call that has had no backward, the earliest first."""
    if not _waiting:
        return []
    stacks = sorted(_waiting, key=lambda stack: stack.calls[0].started_at)
    return [layer for stack in stacks if (layer := stack.layer()) is not None]


def tensors_in(value: Any) -> list[Tensor]:
    if not isinstance(value, _NESTING):
        return [value] if isinstance(value, Tensor) else []
    found = []
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, _NESTING):
            found += tensors_in(item)
    return found
