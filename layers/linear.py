"""Linear."""

from minitorch_ut import ops
from minitorch_ut.core.layer import Layer
from minitorch_ut.core.ops.checks import as_flag, check_sizes
from minitorch_ut.core.ops.dense import check_activation
from minitorch_ut.core.parameter import Parameter, grad_buffer
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.layers.fusion import Fusion
from minitorch_ut.layers.starting import first_matrix


class Linear(Layer):
    """`activation(x @ weight + bias)`: [..., in_features] to [..., out_features].

    `activation` is `None`, "relu", "gelu" (the tanh form), "gelu_exact", "silu", "sigmoid" or
    "tanh". `weight` is [in_features, out_features]; it and `bias` start uniform within
    1 / sqrt(in_features).
    """

    _fusions = frozenset({Fusion.ACTIVATION, Fusion.RESIDUAL, Fusion.COLUMNS, Fusion.LINK})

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

    def forward(
        self,
        x: Tensor,
        *,
        _activation: str | None = None,
        _residual: Tensor | None = None,
        _columns: slice | None = None,
    ) -> Tensor:
        weight, bias = _select(self.weight, _columns), _select(self.bias, _columns)
        activation = _activation or self.activation
        y, saved = ops.linear(x, weight, bias, activation=activation, residual=_residual)
        self.save(saved, _columns)
        return y

    def backward(self, grad: Tensor) -> Tensor | None:
        saved, columns = self.saved()
        return ops.linear_backward(
            grad,
            saved,
            weight_grad=_select(grad_buffer(self.weight), columns),
            bias_grad=_select(grad_buffer(self.bias), columns),
            input_grad=self.needs_input_grad,
        )


def _select(x: Tensor | None, columns: slice | None) -> Tensor | None:
    return x if x is None or columns is None else x[..., columns]
