"""Finding what a module holds.

These are functions, not private methods, so that they cannot clash with a subclass's own names.
"""

import functools
import warnings
from collections import deque
from collections.abc import Iterator, Mapping, MutableSequence, Set
from typing import Any

import numpy as np

from minitorch_ut.backends import get_backend
from minitorch_ut.backends.composite import Backend
from minitorch_ut.backends.dtypes import FLOAT32, FLOATS, DType
from minitorch_ut.core import tracing
from minitorch_ut.core.parameter import Owned, Parameter
from minitorch_ut.core.storage import Storage
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.core.watching import ATOMS, CODE, Guard, GuardedTrace, Watched, attributes_of
from minitorch_ut.errors import ArgumentError


class Holder(Watched):
    """The base of `Module`, with the attributes that this file reads."""

    # The name of an attribute that is left out of its members' names, as a wrapper's layer is.
    __wraps__ = ""
    # The device and dtype of the latest `to`. They matter only if the module holds no tensor.
    _last_moved_to = "cpu", FLOAT32


class Kept:
    """A value that a module keeps only to save time, and that may refer to the module's tensors.

    It is no member. A copy of the module lacks it, and `Module.to` drops it.
    """

    def __init__(self, value: Any = None) -> None:
        self.value = value

    def __reduce__(self) -> tuple[Any, ...]:
        return Kept, ()

    def give_to(self, module: Holder) -> None:
        vars(module)["__kept__"] = self

    @staticmethod
    def take_from(module: Holder) -> Any:
        """The value, or `None`. The module then has none, so two threads never get the same one."""
        return vars(module).pop("__kept__", Kept()).value


_PLAIN = (Kept, float, Tensor, bytearray, *ATOMS, *CODE)
_LISTS = (list, tuple, deque, MutableSequence)


def _walk(module: Any, unsearched: list[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    """Yields named members, depth first. Objects that it does not look into go in `unsearched`."""
    seen: set[int] = set()
    pending: list[tuple[str, Any]] = [("", module)]
    while pending:
        name, value = pending.pop()
        if id(value) in seen:
            continue
        seen.add(id(value))
        if isinstance(value, Owned):
            yield name, value
            continue
        wrapped = None
        if isinstance(value, Holder):
            yield name, value
            attributes = attributes_of(value)
            attributes.pop("__calls__", None)
            items: Any = attributes.items()
            wrapped = attributes.get(value.__wraps__)
        elif isinstance(value, _LISTS):
            items = enumerate(value)
        elif isinstance(value, Mapping):
            items = value.items()
        else:
            unsearched.append((name, value))
            continue
        prefix = f"{name}." if name else ""
        pending += [
            (name if x is wrapped else f"{prefix}{key}", x)
            for key, x in items
            if not isinstance(x, _PLAIN) or isinstance(x, Owned)
        ][::-1]


def members_of(module: Holder) -> list[tuple[str, Any]]:
    """The module and each module, Parameter and Buffer beneath it, under the first name found."""
    trace, unsearched = tracing.active(), list[tuple[str, Any]]()
    with tracing.recording(None):
        if isinstance(trace, GuardedTrace) and trace.guards.is_new("members", id(module)):
            read = functools.partial(_all_members, module)
            trace.guards.announced.append(Guard(f"what {type(module).__name__} holds", read))
        found = list(_walk(module, unsearched))
        for name, value in unsearched:
            _warn_of_hidden_parameters(name, value, found)
    return found


def _all_members(module: Holder) -> tuple[Any, ...]:
    return tuple([member for _, member in _walk(module, [])])


def _warn_of_hidden_parameters(name: str, value: Any, found: list[tuple[str, Any]]) -> None:
    if isinstance(value, Watched) or any(part.startswith("_") for part in name.split(".")):
        return
    if isinstance(value, np.ndarray):
        inside = list(value.flat) if value.dtype == object else []
    else:
        inside = list(value if isinstance(value, Set) else attributes_of(value).values())
    hidden = {x for _, x in _walk(inside, []) if isinstance(x, Parameter) and not x.frozen}
    if hidden and hidden - {member for _, member in found if isinstance(member, Parameter)}:
        warnings.warn(
            f"{type(found[0][1]).__name__}.{name} is a {type(value).__name__}, so the parameters "
            "in it are not trained, moved or saved with the model; keep them in a list, a dict or "
            "an mt.Module, or start the name with an underscore if that is meant",
            stacklevel=1,
        )


def modules_of(module: Holder) -> list[Any]:
    """The module itself, and then every Module beneath it."""
    return [member for _, member in members_of(module) if isinstance(member, Holder)]


def tensors_of(module: Holder) -> list[Owned]:
    """All its Parameters and Buffers."""
    return [member for _, member in members_of(module) if isinstance(member, Owned)]


def storages_of(module: Holder) -> list[Storage]:
    """The storages of all its tensors, with their float32 masters and their gradients."""
    return [storage for x in tensors_of(module) for storage in x._storages()]


def named_tensors_of(module: Holder) -> dict[str, Owned]:
    """All its Parameters and Buffers, by the names that a checkpoint gives them."""
    named: dict[str, Owned] = {}
    for name, member in members_of(module):
        if isinstance(member, Owned) and named.setdefault(name, member) is not member:
            raise ArgumentError(
                f"{type(module).__name__} has two tensors named {name!r}, so one would be lost; "
                "give the attributes and dict keys on the way to them different names"
            )
    return named


def changing_tensors_of(module: Holder) -> dict[str, Owned]:
    """All that training may change: the buffers, and the parameters that are not frozen."""
    named = named_tensors_of(module).items()
    return {name: x for name, x in named if not (isinstance(x, Parameter) and x.frozen)}


def has_trained_parameter(module: Holder) -> bool:
    return any(isinstance(x, Parameter) and not x.frozen for _, x in _walk(module, []))


def placement_of(module: Holder) -> tuple[Backend, DType]:
    """The device and float dtype that host inputs are converted to."""
    for _, member in _walk(module, []):
        if isinstance(member, Owned) and member.dtype in FLOATS:
            return member._backend, member.dtype
    return get_backend(module._last_moved_to[0]), module._last_moved_to[1]
