"""Linear."""

from minitorch_ut import ops
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.ops.checks import as_flag, check_sizes
from minitorch_ut.core.ops.dense import check_activation
from minitorch_ut.core.parameter import Parameter, grad_buffer
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.layers.plain import built_in
from minitorch_ut.layers.starting import first_matrix


@built_in
class Linear(Layer):
    """`activation(x @ weight + bias)`: [..., in_features] to [..., out_features].

    `activation` is `None`, "relu", "gelu" (the tanh form), "gelu_exact", "silu", "sigmoid" or
    "tanh". `weight` is [in_features, out_features]; it and `bias` start uniform within
    1 / sqrt(in_features).
    """

    def __init__(
        self, in_features: int, out_features: int, bias: bool = True, activation: str | None = None
    ) -> None:
        super().__init__()
        check_sizes("Linear", in_features=in_features, out_features=out_features)
        check_activation("Linear", activation)

        def draw(shape: tuple[int, ...]) -> Tensor:
            bound: float = in_features**-0.5
            return (ops.rand(shape) - 0.5) * (2 * bound)

        self.weight = first_matrix((in_features, out_features), draw)
        self.bias = Parameter(draw((out_features,))) if as_flag("Linear", "bias", bias) else None
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        y, saved = ops.linear(x, self.weight, self.bias, activation=self.activation)
        self.save(saved)
        return y

    def backward(self, grad: Tensor) -> Tensor | None:
        (saved,) = self.saved()
        return ops.linear_backward(
            grad,
            saved,
            weight_grad=grad_buffer(self.weight),
            bias_grad=grad_buffer(self.bias),
            input_grad=self.needs_input_grad,
        )
