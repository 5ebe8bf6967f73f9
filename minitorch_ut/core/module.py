"""Module: an owner of parameters, buffers and other modules."""

import sys
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple, Self

from minitorch_ut.backends import get_backend
from minitorch_ut.backends.dtypes import FLOAT32, FLOAT64, FLOATS, as_dtype
from minitorch_ut.core import interruptions, tracing
from minitorch_ut.core.members import (
    Holder,
    Kept,
    changing_tensors_of,
    members_of,
    modules_of,
    named_tensors_of,
    placement_of,
    tensors_of,
)
from minitorch_ut.core.ops import creation
from minitorch_ut.core.ops.checks import as_flag
from minitorch_ut.core.parameter import Owned, Parameter
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ArgumentError, CaptureError, DTypeError

# Attributes that freeze a layer in other frameworks, and what to call here instead.
FOREIGN_SETTINGS = {
    "requires_grad": ".freeze() or .unfreeze()",
    "trainable": ".freeze() or .unfreeze()",
}


class Mismatches(NamedTuple):
    """The names that loading left out. It is false if there are none."""

    # The model has these, and the state does not.
    missing: list[str]
    # The state has these, and the model does not.
    unexpected: list[str]
    # Both have these, but in different shapes, or as floats where the model has integers.
    mismatched: list[str]

    def __bool__(self) -> bool:
        return any(self)


class Module(Holder):
    """An owner of Parameters, Buffers and other modules.

    It finds them in its attributes, also within sequences and dicts.
    """

    training = True

    def __setattr__(self, name: str, value: Any) -> None:
        old = self.__dict__.get(name)
        if isinstance(value, bool) and (name == "frozen" or name in FOREIGN_SETTINGS):
            # A subclass may keep a flag of its own under such a name.
            is_own = name in self.__dict__ or hasattr(type(self), name) or _is_set_by(self)
            if name == "frozen" and not is_own:
                (self.freeze if value else self.unfreeze)()
                return
            if not is_own:
                raise ArgumentError(
                    f"setting {type(self).__name__}.{name} would do nothing; "
                    f"call {FOREIGN_SETTINGS[name]}"
                )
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
        super().__setattr__(name, value)

    def named_parameters(self) -> list[tuple[str, Parameter]]:
        """`(name, parameter)` for each, with a dotted name such as "blocks.0.norm.weight"."""
        return [(name, x) for name, x in members_of(self) if isinstance(x, Parameter)]

    def parameters(self) -> list[Parameter]:
        """Its own parameters and those of the modules within it; a shared one only once."""
        return [parameter for _, parameter in self.named_parameters()]

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the parameters and buffers; for 16-bit ones, of their float32 values."""
        return {name: x._precise_to_read().copy() for name, x in named_tensors_of(self).items()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> Mismatches:
        """Set every parameter and buffer from `state`'s tensors or arrays; on a mismatch, none.

        With `strict=False`, set those whose names and shapes match, and leave the others as they
        are. Their names are in the result's lists `missing`, `unexpected` and `mismatched`.
        """
        tracing.forbid("load_state_dict")
        own = named_tensors_of(self)
        values, mismatches = matching_state(type(self).__name__, own, state, strict)
        for name, x in values.items():
            own[name].assign(x.to(own[name].device) if isinstance(x, Tensor) else x)
            # Parking reads the values, which is too slow for a copy within the device: a target
            # network takes one of those at every step.
            if not (isinstance(x, Tensor) and x.device == own[name].device):
                own[name]._park()
        return mismatches

    def zero_grad(self) -> None:
        """Zero the gradients, and discard calls that have had no backward."""
        modules = modules_of(self)

        def discard_calls() -> None:
            for module in modules:
                module.__discard_calls__()

        tracing.check_now_and_on_replay(discard_calls)
        zero_gradients(self.parameters())

    def __discard_calls__(self) -> None:
        """A Layer overrides this, to drop what its forwards have saved."""

    def train(self, mode: bool = True) -> Self:
        """Put it and the modules within it in training mode, or if `mode` is false in eval mode."""
        tracing.forbid("switching between train() and eval()")
        for module in modules_of(self):
            module.training = as_flag("train", "mode", mode)
        return self

    def eval(self) -> Self:
        """Turn dropout off. Called from outside any layer, it then saves nothing for backward."""
        return self.train(False)

    def freeze(self) -> Self:
        """Set `frozen` on all its parameters, so that they get no gradient and no update."""
        for parameter in self.parameters():
            parameter.frozen = True
        return self

    def unfreeze(self) -> Self:
        """Clear `frozen` on all its parameters, so that they train again."""
        for parameter in self.parameters():
            parameter.frozen = False
        return self

    def to(self, device: str | None = None, dtype: Any = None) -> Self:
        """Move to `device` in place. A 16-bit `dtype` keeps float32 masters, gradients and moments.

        `dtype="auto"` chooses the dtype in which the device trains fastest.
        """
        tracing.forbid("moving a module")
        backend = None if device is None else get_backend(device)
        if isinstance(dtype, str) and dtype == "auto":
            dtype = (backend or placement_of(self)[0]).training_dtype
        dtype = None if dtype is None else as_dtype(dtype)
        if dtype is not None and dtype not in FLOATS:
            raise DTypeError(f"a module's dtype must be a float, got {dtype}")
        # Copy everything first: running out of memory must leave the module as it was.
        for move in [x._prepare_move(backend, dtype) for x in tensors_of(self)]:
            move()
        for module in modules_of(self):
            Kept.take_from(module)
            old_device, old_dtype = module._last_moved_to
            module._last_moved_to = (
                old_device if backend is None else backend.device,
                old_dtype if dtype is None else dtype,
            )
        return self

    def __repr__(self) -> str:
        lines = [
            f"  {name}: {member.shape if isinstance(member, Owned) else type(member).__name__}"
            for name, member in members_of(self)
            if name
        ]
        return "\n".join([type(self).__name__, *lines])


@contextmanager
def in_eval_mode(model: Module) -> Iterator[None]:
    """Puts the model in eval mode, and afterwards gives each of its modules its own mode back."""
    modes = [(module, module.training) for module in modules_of(model)]
    model.eval()
    try:
        yield
    finally:
        for module, training in modes:
            module.training = training


def _is_set_by(module: Module) -> bool:
    """Whether the assignment that is running is in one of the module's own methods."""
    frame: Any = sys._getframe(1)
    while frame.f_code.co_name == "__setattr__":
        frame = frame.f_back
    first = frame.f_code.co_varnames[:1]
    return bool(first == ("self",) and frame.f_locals.get("self") is module)


def zero_gradients(parameters: Sequence[Parameter]) -> None:
    """Zeroes their gradient buffers, without bringing a parked one back to the device."""
    gradients = [x.grad for x in parameters if not (x.frozen and _is_parked(x.grad))]
    # These are zero, unless something writes to one before a replay.
    parked = [x.grad for x in parameters if x.frozen and _is_parked(x.grad)]

    def prepare() -> None:
        for gradient in gradients:
            interruptions.cleared(gradient._storage)
        for gradient in parked:
            if not _is_parked(gradient):
                gradient.assign(0)

    tracing.check_now_and_on_replay(prepare)
    for gradient in gradients:
        gradient.assign(0)


def _is_parked(x: Tensor) -> bool:
    """A pinned storage does not count: a trace has used it, and is about to fetch it."""
    return x._storage.fetch is not None and not x._storage.is_pinned


def load_changing_tensors(module: Module, state: Mapping[str, Any]) -> None:
    """Loads a `state` that has all the module's tensors except its frozen parameters."""
    own = changing_tensors_of(module)
    for name, x in matched_state(type(module).__name__, own, state).items():
        own[name].assign(x)


def matched_state(owner: str, own: Mapping[str, Any], state: Mapping[str, Any]) -> dict[str, Any]:
    """`state` as tensors and arrays, if it has exactly the names and shapes of `own`."""
    return matching_state(owner, own, state, strict=True)[0]


def matching_state(
    owner: str, own: Mapping[str, Any], state: Mapping[str, Any], strict: bool
) -> tuple[dict[str, Any], Mismatches]:
    """The entries of `state` that fit `own`, as tensors and arrays, and the names of the rest."""
    values = {name: _as_values(x) for name, x in state.items() if name in own}
    missing = [name for name in own if name not in state]
    unexpected = [name for name in state if name not in own]
    misfits = {}
    for name, x in values.items():
        if x.shape != own[name].shape:
            misfits[name] = f"{name} has shape {x.shape}, expected {own[name].shape}"
        elif x.dtype in FLOATS and own[name].dtype not in FLOATS:
            misfits[name] = f"{name} holds floats, expected {own[name].dtype}"
    mismatches = Mismatches(missing, unexpected, list(misfits))
    if as_flag("load", "strict", strict) and mismatches:
        problems = [f"{name} is missing" for name in missing] + list(misfits.values())
        problems += [f"{name} is extra" for name in unexpected]
        raise ArgumentError(f"cannot load into {owner}: {'; '.join(problems)}")
    if own and len(misfits) == len(values):
        warnings.warn(
            f"nothing was loaded into {owner}: it has names such as {next(iter(own))!r}, and the "
            f"state has none of them in the same shape, but such as {next(iter(state), None)!r}",
            stacklevel=3,
        )
    return {name: x for name, x in values.items() if name not in misfits}, mismatches


def _as_values(x: Any) -> Any:
    """`x` as a tensor or an array, in a dtype that loses none of its precision."""
    if isinstance(x, Tensor):
        return x._precise()
    return creation.host_array(x, None, FLOAT32 if getattr(x, "itemsize", 8) <= 4 else FLOAT64)
