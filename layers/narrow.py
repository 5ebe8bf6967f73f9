"""Neighbouring narrow Linears as one op, which keeps no hidden value."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

from minitorch_ut.backends.options import Link
from minitorch_ut.core import dispatch
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.ops.linalg import as_matrix
from minitorch_ut.core.parameter import grad_buffer
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.layers.fusion import Fusion, Stage, can_fuse


class LinearChain(Layer):
    """Stands in for its Linears during one call of their container."""

    links: tuple[Link, ...]

    def __init__(self, linears: Sequence[Any], links: Sequence[Link]) -> None:
        super().__init__()
        # Not by assignment, which would make every captured function look at its model again.
        vars(self).update(__parts__=tuple(linears), links=tuple(links))

    def forward(self, x: Tensor) -> Tensor:
        parts: Any = self.__parts__
        operands = as_matrix(x), [each.weight for each in parts], [each.bias for each in parts]
        self.save(x.shape, *operands)
        y: Tensor = dispatch.run("linear_chain", *operands, self.links)
        return y.reshape(*x.shape[:-1], y.shape[1])

    def backward(self, grad: Tensor) -> Tensor | None:
        shape, x, weights, biases = self.saved()
        totals = [list(map(grad_buffer, parameters)) for parameters in (weights, biases)]
        args = as_matrix(grad), x, weights, biases, self.links, *totals, self.needs_input_grad
        dx: Tensor | None = dispatch.run(
            "linear_chain_backward", *args, updates=[*totals[0], *totals[1]]
        )
        return None if dx is None else dx.reshape(shape)


def leading_chain(stages: Sequence[Stage], inputs: tuple[Any, ...]) -> LinearChain | None:
    """The first stages as one layer, if the back end would be quicker so.

    An input that they would refuse is left to them, so that the error names the layer.
    """
    x = inputs[0] if len(inputs) == 1 else None
    if not isinstance(x, Tensor) or x.ndim == 0:
        return None
    links: list[Link] = []
    linears: list[Any] = []
    used: set[Tensor] = set()
    for stage in itertools.takewhile(lambda each: can_fuse(each.layer, Fusion.LINK), stages):
        linear: Any = stage.layer
        width, weight, bias = (
            links[-1].outputs if links else x.shape[-1],
            linear.weight,
            linear.bias,
        )
        if (weight.shape[:-1], weight.dtype, weight.device) != ((width,), x.dtype, x.device):
            break
        if bias is not None and (bias.shape, bias.dtype) != (weight.shape[1:], x.dtype):
            break
        # Two Linears of one kernel cannot add to one gradient.
        if not {weight, bias}.isdisjoint(used):
            break
        used.update(x for x in (weight, bias) if x is not None)
        activation = stage.activation or linear.activation
        links.append(Link(width, weight.shape[1], bias is not None, activation))
        linears.append(linear)
    count = x._backend.chain_length(links, x.dtype, math.prod(x.shape[:-1])) if links else 0
    return LinearChain(linears[:count], links[:count]) if count else None
