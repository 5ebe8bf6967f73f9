"""LayerNorm and its backward."""

from typing import Any, NamedTuple

from minitorch_ut.core import dispatch
from minitorch_ut.core.ops.checks import (
    as_gradient,
    as_number,
    check_buffer,
    check_shape,
    check_width,
)
from minitorch_ut.core.ops.creation import as_floats
from minitorch_ut.core.ops.linalg import as_matrix
from minitorch_ut.core.tensor import Tensor
from minitorch_ut.errors import ShapeError


class LayerNormSaved(NamedTuple):
    x: Tensor
    weight: Tensor
    stats: Tensor


def layer_norm(
    x: Any, weight: Any, bias: Any = None, eps: float = 1e-5
) -> tuple[Tensor, LayerNormSaved]:
    """`(x - mean) / sqrt(variance + eps) * weight + bias`, over the last axis."""
    x, weight, bias = as_floats("layer_norm", x, weight, bias)
    if weight.ndim != 1 or weight.size == 0:
        raise ShapeError(f"layer_norm: weight has shape {weight.shape}, expected [width]")
    check_width("layer_norm", x, len(weight))
    check_shape("layer_norm", "bias", bias, weight.shape)
    eps = as_number("layer_norm", "eps", eps)
    y, stats = dispatch.run("layer_norm", as_matrix(x), weight, bias, eps)
    return y.reshape(x.shape), LayerNormSaved(x, weight, stats)


def layer_norm_backward(
    grad: Any,
    saved: LayerNormSaved,
    *,
    weight_grad: Tensor | None = None,
    bias_grad: Tensor | None = None,
    residual_grad: Any = None,
) -> Tensor:
    """Adds to the gradient buffers given; returns the input's gradient plus `residual_grad`."""
    op, (x, weight, stats) = "layer_norm_backward", saved
    grad = as_matrix(as_gradient(op, grad, x, x.shape))
    if residual_grad is not None:
        residual_grad = as_matrix(as_gradient(op, residual_grad, x, x.shape))
    check_buffer(op, "weight_grad", weight_grad, weight.shape)
    check_buffer(op, "bias_grad", bias_grad, weight.shape)
    buffers = [weight_grad, bias_grad]
    dx: Tensor = dispatch.run(
        op, grad, as_matrix(x), weight, stats, residual_grad, *buffers, updates=buffers
    )
    return dx.reshape(x.shape)
