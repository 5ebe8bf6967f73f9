"""Layers that only rearrange or join their inputs."""

import functools
import itertools
import math
import operator

from minitorch_ut import ops
from minitorch_ut.backends.views import as_axis
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ShapeError
from minitorch_ut.layers.plain import built_in


@built_in
class Flatten(Layer):
    """Makes one axis of those from `start_dim` to `end_dim`."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, x: Tensor) -> Tensor:
        start, end = (as_axis(axis, x.ndim, "flatten") for axis in (self.start_dim, self.end_dim))
        if start > end:
            raise ShapeError(f"start_dim, {start}, comes after end_dim, {end}")
        self.save(shape := x.shape)
        return x.reshape(*shape[:start], math.prod(shape[start : end + 1]), *shape[end + 1 :])

    def backward(self, grad: Tensor) -> Tensor:
        return grad.reshape(*self.saved())


class Add(Layer):
    """The sum of its inputs, which broadcast."""

    def forward(self, first: Tensor, *others: Tensor) -> Tensor:
        self.save(*(x.shape for x in (first, *others)))
        return functools.reduce(operator.add, others, first)

    def backward(self, grad: Tensor) -> tuple[Tensor, ...]:
        return tuple(grad if shape == grad.shape else grad.sum_to(shape) for shape in self.saved())


class Concatenate(Layer):
    """Joins its inputs along `axis`."""

    def __init__(self, axis: int = -1) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, *inputs: Tensor) -> Tensor:
        joined = ops.concatenate(inputs, self.axis)
        self.save(list(itertools.accumulate(x.shape[self.axis] for x in inputs[:-1])))
        return joined

    def backward(self, grad: Tensor) -> tuple[Tensor, ...]:
        (cuts,) = self.saved()
        return tuple(ops.split(grad, cuts, self.axis))
