"""Activations, which have no parameters."""

from minitorch_ut import ops
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.ops.activations import gelu_kind
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ArgumentError
from minitorch_ut.layers.fusion import Fusion


class ReLU(Layer):
    """`max(x, 0)`."""

    _fusions = frozenset({Fusion.IS_ACTIVATION})
    _kind = "relu"

    def forward(self, x: Tensor) -> Tensor:
        self.save(x)
        return ops.relu(x)

    def backward(self, grad: Tensor) -> Tensor:
        (x,) = self.saved()
        return ops.relu_backward(grad, x)


class GELU(Layer):
    """x times the normal distribution function of x; `approximate` is GPT-2's tanh form."""

    _fusions = frozenset({Fusion.IS_ACTIVATION})

    def __init__(self, approximate: bool = True) -> None:
        super().__init__()
        # PyTorch's "none" would otherwise count as true.
        if not isinstance(approximate, bool):
            raise ArgumentError(f"GELU: approximate must be True or False, got {approximate!r}")
        self.approximate = approximate

    @property
    def _kind(self) -> str:
        return gelu_kind(self.approximate)

    def forward(self, x: Tensor) -> Tensor:
        self.save(x)
        return ops.gelu(x, self.approximate)

    def backward(self, grad: Tensor) -> Tensor:
        (x,) = self.saved()
        return ops.gelu_backward(grad, x, self.approximate)


class SwiGLU(Layer):
    """`gate * sigmoid(gate) * value`: [..., 2 * hidden], the gates first, to [..., hidden].

    Llama's MLP is `Linear(width, 2 * hidden)`, this, and `Linear(hidden, width)`.
    """

    def forward(self, x: Tensor) -> Tensor:
        self.save(x)
        return ops.swiglu(x)

    def backward(self, grad: Tensor) -> Tensor:
        (x,) = self.saved()
        return ops.swiglu_backward(grad, x)


class Softmax(Layer):
    """`exp(x) / sum(exp(x))` along `axis`."""

    def __init__(self, axis: int = -1) -> None:
        super().__init__()
        self.axis = axis

    def forward(self, x: Tensor) -> Tensor:
        y = ops.softmax(x, self.axis)
        self.save(y)
        return y

    def backward(self, grad: Tensor) -> Tensor:
        (y,) = self.saved()
        return ops.softmax_backward(grad, y, self.axis)
