"""Whether all that a layer depends on is in its Parameters and Buffers, to be moved and saved."""

import contextlib
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from minitorch_ut.backends.dtypes import FLOAT32
from minitorch_ut.core import checkpoint
from minitorch_ut.core.bookkeeping import storage_of
from minitorch_ut.core.calls import CallStack, tensors_in
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.members import Kept, members_of, storages_of
from minitorch_ut.core.modes import no_grad
from minitorch_ut.core.module import Module
from minitorch_ut.core.ops.random import drawing_from
from minitorch_ut.core.parameter import Owned
from minitorch_ut.core.snapshot import undoing
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.core.watching import attributes_of, fingerprint
from minitorch_ut.testing.cases import Case, as_tuple, placed, traced
from minitorch_ut.testing.precision import Point, step_of


def tensor_left_out(case: Case) -> str | None:
    """A tensor that the layer uses, but that `to` and `mt.save` do not find. Nothing is run."""
    layer = case.copied()
    own = set(storages_of(layer))
    plain = {
        storage_of(x): place
        for place, value in _attributes(layer)
        for x in tensors_in(value)
        if not isinstance(x, Owned)
    }
    for storage in traced(case, layer)[0].state.values():
        if storage.is_owned and storage not in own:
            return (
                f"it uses a Parameter or a Buffer of shape {storage.layout.shape} that it does not "
                "hold, so that is not trained, moved or saved with it; keep it in an attribute, "
                "not in a closure, a global or a plain object"
            )
        if storage in plain and not _is_made_again(case, plain[storage]):
            return (
                f"{case.path}.{plain[storage]} is a plain tensor, so it is not moved or saved with "
                "the model; make it an mt.Buffer, or an mt.Parameter to train it"
            )
    return None


def _attributes(layer: Layer) -> Iterator[tuple[str, Any]]:
    """The attributes of all the layer's modules, by their paths."""
    for path, module in members_of(layer):
        for name, value in attributes_of(module).items() if isinstance(module, Module) else ():
            if not isinstance(value, CallStack | Kept):
                yield f"{path}.{name}".lstrip("."), value


def _is_made_again(case: Case, place: str) -> bool:
    """Whether the attribute is only a cache, which forward fills with the same values."""
    layer, (path, _, name) = case.copied(), place.rpartition(".")
    module = next(x for each, x in members_of(layer) if each == path)
    expected = _outputs(case, layer)
    setattr(module, name, {} if isinstance(getattr(module, name), dict) else None)
    with contextlib.suppress(Exception):
        return _are_close(_outputs(case, layer), expected)
    return False


def lost_by_saving(case: Case, device: str) -> str | None:
    """After two steps, a fresh copy that loads the layer's file must give the layer's outputs."""
    used, fresh = (case.copied(device, FLOAT32).train() for _ in range(2))
    before = {place: fingerprint(value) for place, value in _attributes(used)}
    point = Point(case, FLOAT32, 1)
    for seed in range(2):
        point.results(used, step_of(used, seed))
    changed = [place for place, x in _attributes(used) if before.get(place) != fingerprint(x)]
    with tempfile.TemporaryDirectory() as folder:
        checkpoint.save(used, path := Path(folder, "layer.safetensors"))
        checkpoint.load(fresh, path)
    for mode in ("eval", "train"):
        if not _are_close(*(_outputs(case, x.train(mode == "train")) for x in (fresh, used))):
            names = ", ".join(f"{case.path}.{place}" for place in changed[:3])
            return (
                f"a copy that loaded its file gives other outputs in {mode} mode, since training "
                f"changed {names or 'something'} and that is not saved; keep such state in an "
                "mt.Buffer, and write to it with .assign(...)"
            )
    return None


def _outputs(case: Case, layer: Layer) -> tuple[Tensor, ...]:
    with no_grad(), undoing(layer), drawing_from(0):
        return as_tuple(layer(*placed(case.inputs, layer), **placed(case.options, layer)))


def _are_close(found: tuple[Tensor, ...], expected: tuple[Tensor, ...]) -> bool:
    """Compares with a tolerance, since a GPU may add the terms of a sum in any order."""
    for x, y in zip(found, expected, strict=True):
        first, second = (each.numpy().astype(np.float64) for each in (x, y))
        largest = np.abs(second[np.isfinite(second)]).max(initial=0)
        if not np.allclose(first, second, 0, 1e-4 * largest, equal_nan=True):
            return False
    return True
