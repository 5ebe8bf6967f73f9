"""Dropout."""

from minitorch_ut import ops
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.ops.checks import as_number
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.layers.fusion import Fusion


class Dropout(Layer):
    """In training, zeroes each element with probability `p` and divides the rest by `1 - p`."""

    _fusions = frozenset({Fusion.IDENTITY, Fusion.PASSIVE, Fusion.RESIDUAL})

    def __init__(self, p: float) -> None:
        super().__init__()
        self.p = as_number("Dropout", "p", p, high=1)

    @property
    def _is_identity(self) -> bool:
        return self.p == 0 or not self.training

    def forward(self, x: Tensor, *, _residual: Tensor | None = None) -> Tensor:
        # Containers leave an idle Dropout out, so it never gets a residual.
        y, saved = (x, None) if self._is_identity else ops.dropout(x, self.p, residual=_residual)
        self.save(saved)
        return y

    def backward(self, grad: Tensor) -> Tensor:
        (saved,) = self.saved()
        return grad if saved is None else ops.dropout_backward(grad, saved)
