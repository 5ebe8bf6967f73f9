"""How containers run a chain of layers, handing work from one to its neighbour's kernel.

A built-in layer lists what it can take on in `_fusions`, and takes it by a private keyword.
"""

from collections.abc import Iterable
from enum import IntEnum, auto
from typing import Any, NamedTuple

from minitorch_ut.core.layer import Layer
from minitorch_ut.core.ops.dense import check_residual
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ShapeError


class Fusion(IntEnum):
    # Its children can stand in its place.
    CHAIN = auto()
    # It does nothing while its `_is_identity` holds.
    IDENTITY = auto()
    # Its backward does nothing but give its input's gradient.
    PASSIVE = auto()
    # It is the activation named by its `_kind`.
    IS_ACTIVATION = auto()
    # It is a Linear, which a narrow chain may compute in its stead.
    LINK = auto()
    # Its forward takes `_activation`, `_residual` or `_columns`; its backward `_residual_grad`.
    ACTIVATION = auto()
    RESIDUAL = auto()
    COLUMNS = auto()
    RESIDUAL_GRAD = auto()


def can_fuse(layer: Any, fusion: Fusion) -> bool:
    """Whether the class that wrote this layer's passes offers `fusion`: an override offers none."""
    for author in (layer, *type(layer).__mro__):
        own = author.__dict__
        if "forward" in own or "backward" in own or "__call__" in own:
            return fusion in own.get("_fusions", ())
    return False


class Stage(NamedTuple):
    layer: Layer
    activation: str | None = None


def plan(layers: Iterable[Any]) -> list[Stage]:
    stages: list[Stage] = []
    for layer in _flatten(layers):
        last: Any = stages[-1] if stages else None
        if (
            last is not None
            and can_fuse(layer, Fusion.IS_ACTIVATION)
            and can_fuse(last.layer, Fusion.ACTIVATION)
            and last.activation is None
            and getattr(last.layer, "activation", None) is None
        ):
            stages[-1] = Stage(last.layer, layer._kind)
        else:
            stages.append(Stage(layer))
    return stages


def _flatten(layers: Iterable[Any]) -> Iterable[Any]:
    for layer in layers:
        if can_fuse(layer, Fusion.CHAIN) and layer._fuses:
            yield from _flatten(layer)
        elif not (can_fuse(layer, Fusion.IDENTITY) and layer._is_identity):
            yield layer


def leading_passive(layers: list[Layer]) -> int:
    return next((i for i, x in enumerate(layers) if not can_fuse(x, Fusion.PASSIVE)), len(layers))


def call_and_add(
    layer: Layer, inputs: Any, options: dict[str, Any], residual: Tensor | None
) -> Any:
    """`layer(*inputs, **options) + residual`."""
    if residual is None:
        return layer(*inputs, **options)
    if can_fuse(layer, Fusion.RESIDUAL):
        return layer(*inputs, **options, _residual=residual)
    return add_residual(layer(*inputs, **options), residual)


def add_residual(output: Any, residual: Tensor) -> Tensor:
    if not isinstance(output, Tensor):
        raise ShapeError(f"a residual connection needs one output, got {len(output)}")
    check_residual(residual, output.shape)
    return output + residual


def backward_and_add(layer: Layer, grads: tuple[Any, ...], residual_grad: Tensor | None) -> Any:
    """`layer.backward(*grads)`, with `residual_grad` added to the first input's gradient."""
    if residual_grad is None:
        return layer.backward(*grads)
    if can_fuse(layer, Fusion.RESIDUAL_GRAD):
        return layer.backward(*grads, _residual_grad=residual_grad)
    first, *rest = as_tuple(layer.backward(*grads))
    return (residual_grad if first is None else first + residual_grad, *rest)


def as_tuple(value: Any) -> tuple[Any, ...]:
    return value if isinstance(value, tuple) else (value,)
