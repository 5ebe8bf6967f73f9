"""Module: an owner of parameters, buffers and other modules."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any, Self

from minitorch_ut.backends import get_backend
from minitorch_ut.backends.composite import Backend
from minitorch_ut.backends.dtypes import FLOAT32, FLOAT64, FLOATS, DType, as_dtype
from minitorch_ut.core import tracing
from minitorch_ut.core.ops import creation
from minitorch_ut.core.parameter import Owned, Parameter, Structure
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ArgumentError, CaptureError, DTypeError


class Module:
    """Finds modules, Parameters and Buffers in its attributes and in lists, tuples and dicts."""

    training = True
    # A wrapper's `layer` goes by the wrapper's own name.
    _is_wrapper = False
    # Where `to` last put it; this matters only to a module that has no tensor to go by.
    _home_device = "cpu"
    _home_dtype = FLOAT32

    def __setattr__(self, name: str, value: Any) -> None:
        old = self.__dict__.get(name)
        if old is not value:
            if isinstance(old, Owned) and value is not None and not isinstance(value, Owned):
                raise DTypeError(
                    f"{type(self).__name__}.{name} is a {type(old).__name__}, which this would "
                    f"drop from the model; set its values with .{name}.assign(...)"
                )
            trace = tracing.active()
            if trace is not None and isinstance(old, Tensor) and old._storage.serial in trace.state:
                raise CaptureError(
                    f"a captured function replaced {type(self).__name__}.{name}, which a replay "
                    "cannot do; make it an mt.Buffer and write to it with .assign(...)"
                )
            Structure.touch()
        super().__setattr__(name, value)

    def _members(self) -> Iterator[tuple[str, Any]]:
        """Itself and every module and owned tensor beneath it, each once, under its first name."""
        seen: set[int] = set()
        pending: list[tuple[str, Any]] = [("", self)]
        while pending:
            name, value = pending.pop()
            if id(value) in seen:
                continue
            seen.add(id(value))
            if isinstance(value, Module | Owned):
                yield name, value
            if not isinstance(value, Owned):
                inner = vars(value) if isinstance(value, Module) else value
                items = inner.items() if isinstance(inner, dict) else enumerate(inner)
                prefix = f"{name}." if name else ""
                found = [(f"{prefix}{key}", x) for key, x in items if isinstance(x, _SEARCHED)]
                if isinstance(value, Module) and value._is_wrapper:
                    found = [(name if x is inner["layer"] else key, x) for key, x in found]
                pending += reversed(found)

    def _modules(self) -> list["Module"]:
        return [member for _, member in self._members() if isinstance(member, Module)]

    def _tensors(self) -> dict[str, Owned]:
        return {name: member for name, member in self._members() if isinstance(member, Owned)}

    def _placement(self) -> tuple[Backend, DType]:
        """The device and float dtype that host inputs are converted to."""
        for _, member in self._members():
            if isinstance(member, Owned) and member.dtype in FLOATS:
                return member._backend, member.dtype
        return get_backend(self._home_device), self._home_dtype

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        return [(name, x) for name, x in self._members() if isinstance(x, Parameter)]

    def parameters(self) -> list[Parameter]:
        """Each once, even if it is shared."""
        return [parameter for _, parameter in self.named_parameters()]

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the parameters and buffers; for bfloat16 ones, of their float32 values."""
        return {name: tensor._precise().copy() for name, tensor in self._tensors().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Set every parameter and buffer, from tensors or arrays; on a mismatch, set none."""
        tracing.forbid("load_state_dict")
        own = self._tensors()
        values = matched_state(type(self).__name__, own, state)
        for name, x in values.items():
            own[name].assign(x.to(own[name].device) if isinstance(x, Tensor) else x)

    def zero_grad(self) -> None:
        """Zero the gradients, and discard calls that have had no backward."""
        modules = self._modules()

        def discard_calls() -> None:
            for module in modules:
                module._discard_calls()

        tracing.check_now_and_on_replay(discard_calls)
        for parameter in self.parameters():
            parameter.grad.assign(0)

    def _discard_calls(self) -> None:
        """Only layers have calls."""

    def train(self, mode: bool = True) -> Self:
        tracing.forbid("switching between train() and eval()")
        for module in self._modules():
            module.training = bool(mode)
        return self

    def eval(self) -> Self:
        """Turn dropout off. Called from outside any layer, it then saves nothing for backward."""
        return self.train(False)

    @contextmanager
    def _in_eval_mode(self) -> Iterator[None]:
        modes = [(module, module.training) for module in self._modules()]
        self.eval()
        try:
            yield
        finally:
            for module, training in modes:
                module.training = training

    def freeze(self) -> Self:
        for parameter in self.parameters():
            parameter.frozen = True
        return self

    def unfreeze(self) -> Self:
        for parameter in self.parameters():
            parameter.frozen = False
        return self

    def to(self, device: str | None = None, dtype: Any = None) -> Self:
        """Move in place. "bfloat16" keeps float32 master values, gradients and moments."""
        tracing.forbid("moving a module")
        backend = None if device is None else get_backend(device)
        dtype = None if dtype is None else as_dtype(dtype)
        if dtype is not None and dtype not in FLOATS:
            raise DTypeError(f"a module's dtype must be a float, got {dtype}")
        # Copy everything first: running out of memory must leave the module as it was.
        for move in [x._prepare_move(backend, dtype) for x in self._tensors().values()]:
            move()
        for module in self._modules():
            module._home_device = module._home_device if backend is None else backend.device
            module._home_dtype = module._home_dtype if dtype is None else dtype
        Structure.touch()
        return self

    def __repr__(self) -> str:
        lines = [
            f"  {name}: {member.shape if isinstance(member, Owned) else type(member).__name__}"
            for name, member in self._members()
            if name
        ]
        return "\n".join([type(self).__name__, *lines])


def matched_state(owner: str, own: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` as tensors and arrays, if it has just the names and shapes of `own`."""
    values = {
        name: x._precise() if isinstance(x, Tensor) else creation.host_array(x, None, _kept(x))
        for name, x in state.items()
    }
    problems = [f"{name} is missing" for name in own if name not in values]
    for name, x in values.items():
        if name not in own:
            problems.append(f"{name} is extra")
        elif x.shape != own[name].shape:
            problems.append(f"{name} has shape {x.shape}, expected {own[name].shape}")
        elif x.dtype in FLOATS and own[name].dtype not in FLOATS:
            problems.append(f"{name} holds floats, expected {own[name].dtype}")
    if problems:
        raise ArgumentError(f"cannot load into {owner}: {'; '.join(problems)}")
    return values


def _kept(x: Any) -> DType:
    """A float dtype that holds the values of `x`."""
    return FLOAT32 if getattr(x, "itemsize", 8) <= 4 else FLOAT64


_SEARCHED = (Module, Owned, list, tuple, dict)
