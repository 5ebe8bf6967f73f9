"""Dropout."""

from minitorch_ut import ops
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.ops.checks import as_number
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.layers.plain import built_in, is_plain


@built_in
class Dropout(Layer):
    """In training, zeroes each element with probability `p` and divides the rest by `1 - p`."""

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = as_number("Dropout", "p", p, high=1)

    @property
    def _is_identity(self) -> bool:
        return self.p == 0 or not self.training

    def forward(self, x: Tensor) -> Tensor:
        y, saved = (x, None) if self._is_identity else ops.dropout(x, self.p)
        self.save(saved)
        return y

    def backward(self, grad: Tensor) -> Tensor:
        (saved,) = self.saved()
        return grad if saved is None else ops.dropout_backward(grad, saved)


def is_idle(layer: Layer) -> bool:
    """Whether it is a Dropout that drops nothing, and so need not be called."""
    return isinstance(layer, Dropout) and layer._is_identity and is_plain(layer, Dropout)
