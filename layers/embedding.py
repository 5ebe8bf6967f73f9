"""Tables of learned vectors, and the output layer that shares one."""

import math

from minitorch_ut import ops
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.ops.checks import check_sizes
from minitorch_ut.core.ops.dense import accumulate_rows
from minitorch_ut.core.parameter import Parameter
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import DTypeError, ShapeError


class Embedding(Layer):
    """Ids [...] to their rows of `weight` [count, width], which starts standard normal."""

    def __init__(self, count: int, width: int) -> None:
        super().__init__()
        check_sizes("Embedding", count=count, width=width)
        self.weight = Parameter(ops.randn((count, width)))

    def forward(self, ids: Tensor) -> Tensor:
        self.save(ids)
        return ops.embedding(self.weight, ids)

    def backward(self, grad: Tensor) -> None:
        (ids,) = self.saved()
        if not self.weight.frozen:
            ops.embedding_backward(grad, ids, self.weight.grad)


class PositionEmbedding(Layer):
    """`x + weight[:length]`, for x [..., length, width]. `weight` starts standard normal."""

    def __init__(self, context: int, width: int) -> None:
        super().__init__()
        check_sizes("PositionEmbedding", context=context, width=width)
        self.weight = Parameter(ops.randn((context, width)))

    def forward(self, x: Tensor) -> Tensor:
        context, width = self.weight.shape
        if x.ndim < 2 or x.shape[-1] != width:
            raise ShapeError(f"input has shape {x.shape}, expected [..., length, {width}]")
        if x.shape[-2] > context:
            raise ShapeError(f"the input's length, {x.shape[-2]}, is past the context of {context}")
        return x + self.weight[: x.shape[-2]]

    def backward(self, grad: Tensor) -> Tensor:
        if not self.weight.frozen:
            total = self.weight.grad[: grad.shape[-2]]
            rows = grad.reshape(math.prod(grad.shape[:-2]), total.size)
            accumulate_rows(total.reshape(total.size), rows)
        return grad


class TiedHead(Layer):
    """`x @ weight.T` with an Embedding's own `weight`: [..., width] to logits [..., count]."""

    def __init__(self, embedding: Embedding) -> None:
        super().__init__()
        if not isinstance(embedding, Embedding):
            raise DTypeError(f"TiedHead: expected an Embedding, got {type(embedding).__name__}")
        self.weight = embedding.weight

    def forward(self, x: Tensor) -> Tensor:
        logits, saved = ops.linear(x, self.weight.T)
        self.save(saved)
        return logits

    def backward(self, grad: Tensor) -> Tensor | None:
        (saved,) = self.saved()
        weight_grad = None if self.weight.frozen else self.weight.grad.T
        return ops.linear_backward(
            grad, saved, weight_grad=weight_grad, input_grad=self.needs_input_grad
        )
