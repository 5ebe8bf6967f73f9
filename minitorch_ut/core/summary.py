"""The table of `Layer.summary`."""

from collections.abc import Callable
from typing import Any

from minitorch_ut.core import modes, observers
from minitorch_ut.core.calls import tensors_in
from minitorch_ut.core.layer import Frame, Layer, name_in
from minitorch_ut.core.snapshot import undoing
from minitorch_ut.core.tables import format_table


def summarize(model: Layer, inputs: tuple[Any, ...], options: dict[str, Any]) -> str:
    rows = [["layer", "kind", "output", "parameters", "fused with it"]]

    def observe(frame: Frame, call: Callable[[], Any], _: Any, given: dict[str, Any]) -> Any:
        layer = frame.layer
        count = f"{sum(x.size for x in layer.parameters()):,}"
        row = [name_in(model, layer) or "-", type(layer).__name__, "", count, _fused(layer, given)]
        rows.append(row)
        outputs = call()
        row[2] = ", ".join(str(x.shape) for x in tensors_in(outputs))
        return outputs

    with observers.observing("summary", observe), modes.no_grad(), undoing(model):
        model(*inputs, **options)
    total = sum(x.size for x in model.parameters())
    trained = sum(x.size for x in model.parameters() if not x.frozen)
    return f"{format_table(rows, right=[3])}\n{total:,} parameters, {trained:,} of them trained"


def _fused(layer: Any, options: dict[str, Any]) -> str:
    """What a container handed to the layer, by its private options; or what a chain holds."""
    if layer.__parts__:
        steps = [f"{x.outputs} {x.activation or ''}".strip() for x in layer.links]
        return " > ".join([str(layer.links[0].inputs), *steps])
    residual = "residual" if options.get("_residual") is not None else None
    return ", ".join(filter(None, [options.get("_activation"), residual]))
