"""Sequential and Residual."""

import functools
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any

from minitorch_ut.backends.dtypes import FLOATS
from minitorch_ut.core.calls import Spec
from minitorch_ut.core.layer import Layer, discard_call
from minitorch_ut.core.ops.checks import as_flag
from minitorch_ut.core.ops.creation import zeros
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ArgumentError, DTypeError
from minitorch_ut.layers import fusion
from minitorch_ut.layers.fusion import Fusion, as_tuple
from minitorch_ut.layers.narrow import leading_chain


class Chain(Layer):
    """Runs layers one after another. Built-in neighbours share kernels, with equal results."""

    # Whether narrow Linears may run as one kernel.
    _fuses = True

    def _children(self) -> list[Layer]:
        raise NotImplementedError

    def _run_forward(self, values: Any, options: dict[str, Any], residual: Tensor | None) -> Any:
        for name in options:
            if not _takes(self, name):
                raise ArgumentError(f"no layer in it takes the option {name!r}")
        stages, ran, outputs = fusion.plan(self._children()), [], []
        while stages:
            chain = leading_chain(stages, as_tuple(values)) if self._fuses else None
            layer, activation = stages[0] if chain is None else fusion.Stage(chain)
            del stages[: 1 if chain is None else len(chain.links)]
            taken = {name: value for name, value in options.items() if _takes(layer, name)}
            if activation is not None:
                taken["_activation"] = activation
            values = fusion.call_and_add(
                layer, as_tuple(values), taken, None if stages else residual
            )
            ran.append(layer)
            outputs.append([Spec.of(x) for x in as_tuple(values)])
        self.save(ran, outputs)
        if ran:
            return values
        values = values[0] if len(values) == 1 else values
        return values if residual is None else fusion.add_residual(values, residual)

    def _run_backward(self, grads: Any, residual_grad: Tensor | None) -> Any:
        layers, outputs = self.saved()
        if not layers:
            return grads if residual_grad is None else grads[0] + residual_grad
        # With no input gradient wanted, backward ends at the first layer that has other work.
        first = 0 if self.needs_input_grad else fusion.leading_passive(layers[:-1])
        for position in range(len(layers) - 1, first, -1):
            grads = _zeros_for_none(layers[position].backward(*grads), outputs[position - 1])
        if self.needs_input_grad:
            return fusion.backward_and_add(layers[0], grads, residual_grad)
        layers[first].backpropagate(*grads)
        for layer in reversed(layers[:first]):
            discard_call(layer)
        return None


class Sequential(Chain):
    """Layers in order, or one dict of named layers. A tuple that one returns is the next's inputs.

    Each keyword option goes to the layers whose `forward` declares it. On CUDA, runs of narrow
    Linears become one kernel each way, unless `fuse` is false.
    """

    _fusions = frozenset({Fusion.CHAIN})

    def __init__(self, *layers: Layer | Mapping[str, Layer], fuse: bool = True) -> None:
        super().__init__()
        self._fuses = as_flag("Sequential", "fuse", fuse)
        if len(layers) == 1 and isinstance(layers[0], Mapping):
            named: dict[str, Any] = dict(layers[0])
        else:
            named = {str(position): layer for position, layer in enumerate(layers)}
        self._names = tuple(named)
        for name, layer in named.items():
            if not isinstance(name, str) or "." in name or hasattr(self, name):
                raise ArgumentError(f"Sequential: {name!r} cannot be a layer's name")
            setattr(self, name, checked_layer("Sequential", layer))

    def __len__(self) -> int:
        return len(self._names)

    def __iter__(self) -> Iterator[Layer]:
        return iter(self._children())

    def __getitem__(self, position: int | slice) -> Any:
        if isinstance(position, slice):
            named = {name: getattr(self, name) for name in self._names[position]}
            return Sequential(named, fuse=self._fuses)
        return getattr(self, self._names[position])

    def __setitem__(self, position: int, layer: Layer) -> None:
        setattr(self, self._names[position], checked_layer("Sequential", layer))

    def _children(self) -> list[Layer]:
        return [getattr(self, name) for name in self._names]

    def forward(self, *inputs: Any, **options: Any) -> Any:
        return self._run_forward(inputs, options, None)

    def backward(self, *grads: Any) -> Any:
        return self._run_backward(grads, None)


class Residual(Chain):
    """`x + layer(x, *more_inputs)`."""

    def __init__(self, layer: Layer) -> None:
        super().__init__()
        self.layer = checked_layer("Residual", layer)

    def _children(self) -> list[Layer]:
        return [self.layer]

    def forward(self, x: Tensor, *more_inputs: Any, **options: Any) -> Any:
        return self._run_forward((x, *more_inputs), options, x)

    def backward(self, grad: Tensor) -> Any:
        return self._run_backward((grad,), grad)


def checked_layer(owner: str, layer: Any) -> Layer:
    if not isinstance(layer, Layer):
        hint = "; unpack a list with *" if isinstance(layer, Iterable) else ""
        raise DTypeError(f"{owner}: expected mt.Layer objects, got {layer!r:.60}{hint}")
    return layer


def _takes(layer: Layer, option: str) -> bool:
    forward = type(layer).forward
    if layer.__wraps__:
        return _takes(vars(layer)["layer"], option)
    if isinstance(layer, Chain) and forward in (Sequential.forward, Residual.forward):
        return any(_takes(child, option) for child in layer._children())
    names, takes_any = _declared_options(forward)
    return not option.startswith("_") and (takes_any or option in names)


@functools.lru_cache(maxsize=256)
def _declared_options(forward: Callable[..., Any]) -> tuple[set[str], bool]:
    parameters = list(inspect.signature(forward).parameters.values())[1:]
    names = {x.name for x in parameters if x.kind in (x.KEYWORD_ONLY, x.POSITIONAL_OR_KEYWORD)}
    return names, any(x.kind is x.VAR_KEYWORD for x in parameters)


def _zeros_for_none(grads: Any, outputs: list[Spec]) -> tuple[Tensor | None, ...]:
    """A layer may return `None` for a float input that does not affect its output."""
    return tuple(
        zeros(x.shape, x.dtype, x.backend.device) if grad is None and x.dtype in FLOATS else grad
        for grad, x in zip(as_tuple(grads), outputs, strict=True)
    )
