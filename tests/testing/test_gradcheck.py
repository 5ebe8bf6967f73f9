import functools
import re

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers, ops
from tests.helpers import Scale, assert_equal

X = np.random.default_rng(0).standard_normal((4, 6))


def function_layer(forward, backward):
    class Function(mt.Layer):
        def forward(self, x):
            self.save(x)
            return forward(x)

        def backward(self, grad):
            return backward(grad, *self.saved())

    return Function()


class ForgetsItsGain(Scale):
    def backward(self, grad):
        super().backward(grad)
        return grad


class KeepsItsInputOnSelf(Scale):
    def forward(self, x):
        self.x = x
        return x * self.w

    def backward(self, grad):
        self.w.accumulate((grad * self.x).sum_to(self.w.shape))
        return grad * self.w


class OverwritesItsGradient(Scale):
    def backward(self, grad):
        self.w.grad.assign(0)
        return super().backward(grad)


class LeavesASave(Scale):
    def forward(self, x):
        self.save(x)
        return super().forward(x)


class SkipsTooMuch(Scale):
    def backward(self, grad):
        return super().backward(grad) if self.needs_input_grad else None


class LowRank(mt.Layer):
    """With `up` at zero, as it starts, `down` has no gradient to get wrong."""

    def __init__(self):
        super().__init__()
        self.down, self.up = mt.Parameter(X.T), mt.Parameter(np.zeros((4, 6)))

    def forward(self, x):
        self.save(x)
        return x @ self.down @ self.up * 2

    def backward(self, grad):
        (x,) = self.saved()
        self.up.accumulate((x @ self.down).T @ grad * 2)
        self.down.accumulate(x.T @ grad @ self.up.T)
        return grad @ self.up.T @ self.down.T * 2


class ForgetsAChild(mt.Layer):
    def __init__(self):
        super().__init__()
        self.child = layers.Dropout(0)

    def forward(self, x):
        return self.child(x)

    def backward(self, grad):
        return grad


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (function_layer(ops.softmax, lambda g, x: g * 0), r"input 0 at index \(\d, \d\)"),
        (function_layer(ops.exp, lambda g, x: g * ops.exp(x) * 1.001), "input 0"),
        (function_layer(ops.relu, lambda g, x: g), "input 0"),
        (function_layer(ops.exp, lambda g, x: g * np.nan), "backward gives nan"),
        (function_layer(lambda x: x.astype("float32"), lambda g, x: g), "too coarse"),
        (function_layer(lambda x: x + np.random.rand(), lambda g, x: g), "different results"),
        (function_layer(lambda x: x * np.inf, lambda g, x: g), "NaN or infinity"),
        (ForgetsItsGain(np.ones(6)), "wrong gradient for input 0"),
        (KeepsItsInputOnSelf(np.ones(6)), "wrong gradient for parameter w"),
        (OverwritesItsGradient(np.ones(6)), "wrong gradient for parameter w"),
        (LeavesASave(np.ones(6)), "never took"),
        (SkipsTooMuch(np.ones(6)), "backpropagate and backward give different gradients"),
        (LowRank(), "wrong gradient for parameter down"),
        (ForgetsAChild(), "never ran that of Dropout"),
    ],
)
def test_wrong_code_is_caught(layer, message):
    with pytest.raises(mt.GradientError, match=message):
        mt.gradcheck(layer, X)


def test_the_error_has_the_index_and_both_values():
    wrong = np.ones((300, 300))
    wrong[123, 45] = 2
    with pytest.raises(mt.GradientError, match=r"input 0 at index \(123, 45\)") as caught:
        mt.gradcheck(function_layer(lambda x: x * 1, lambda g, x: g * wrong), wrong)
    given, found = map(float, re.findall(r"gives? (-?[\d.]+)", str(caught.value)))
    assert given == pytest.approx(2 * found, rel=1e-4)


@pytest.mark.parametrize(
    ("layer", "x"),
    [
        (layers.ReLU(), np.zeros((4, 6))),
        (function_layer(lambda x: x.max(), lambda g, x: g * (x == x.max())), np.ones(9)),
        (function_layer(ops.log, lambda g, x: g / x), np.abs(X) / 10),
        (function_layer(lambda x: ops.log(1 - x), lambda g, x: g / (x - 1)), np.full(50, 0.95)),
        (function_layer(lambda x: x * 0, lambda g, x: g * 0), X),
        (layers.LayerNorm(6), X + 40000),
        (layers.Softmax(), np.where(X > 1, -np.inf, X * 30)),
        (layers.Sequential(layers.Linear(6, 6), layers.Dropout(0.5)).eval(), X),
        (layers.Linear(6, 2).freeze(), X),
        (layers.Linear(768, 3072, activation="relu"), np.ones((4, 768))),
    ],
)
def test_right_code_passes(layer, x):
    assert mt.gradcheck(layer, x) is None


def test_the_layer_and_the_random_stream_are_left_alone(device):
    layer = layers.Sequential(layers.Linear(6, 2), layers.Dropout(0.5)).to(device, "bfloat16")
    before = layer[0].weight.numpy()
    mt.seed(1)
    expected = ops.rand(3).numpy()
    mt.seed(1)
    mt.gradcheck(layer, mt.tensor(X, "bfloat16", device))
    assert_equal(ops.rand(3), expected)
    assert_equal(layer[0].weight, before)
    assert not layer[0].weight.grad.any()


class WrongGELU(layers.GELU):
    def backward(self, grad):
        return super().backward(grad) * 1.01


@pytest.mark.parametrize("wrap", [lambda x: x, layers.Recompute])
def test_the_innermost_wrong_layer_is_named(wrap):
    model = mt.models.GPT(mt.models.GPTConfig(7, 3, 1, 1, 4, 0.1))
    model.blocks[0].mlp.layer.gelu = WrongGELU()
    model.blocks[0] = wrap(model.blocks[0])
    with pytest.raises(mt.GradientError, match=r"^GPT.blocks.0.mlp.layer.gelu \(WrongGELU\): wro"):
        mt.gradcheck(model, np.arange(6).reshape(2, 3))


class Masked(mt.Layer):
    """It is right as long as its mask needs no gradient."""

    def forward(self, x, mask):
        self.save(mask)
        return x * mask

    def backward(self, grad):
        return grad * self.saved()[0], None


class ForgetsItsResidual(mt.Layer):
    def __init__(self):
        super().__init__()
        self.linear, self.masked = layers.Linear(6, 6), Masked()

    def forward(self, x):
        return x + self.masked(self.linear(x), (x > 0).astype(x.dtype))

    def backward(self, grad):
        return self.linear.backward(self.masked.backward(grad)[0])


def test_a_parent_is_blamed_if_its_children_are_right():
    message = r"^Sequential.1 \(ForgetsItsResidual\): wrong .* it calls is right by itself"
    with pytest.raises(mt.GradientError, match=message):
        mt.gradcheck(layers.Sequential(layers.Linear(6, 6), ForgetsItsResidual()), X)


def distance(a, b, factor=2):
    return ((a - b) ** 2).sum(-1), (2 * (a - b), factor * (b - a))


@pytest.mark.parametrize(
    ("loss", "inputs", "options"),
    [
        (mt.cross_entropy, (X, [0, 5, -1, 2], -1, True), {"label_smoothing": 0.1}),
        (mt.binary_cross_entropy_with_logits, (X, 1.0 * (X > 0)), {"pos_weight": abs(X[0])}),
        (mt.huber, (mt.tensor(X), -X, 0.5), {}),
        (mt.chunked_cross_entropy, (layers.Linear(6, 4), X, np.arange(4)), {"rows": 3}),
        (distance, (X, -X), {}),
    ],
)
def test_a_right_loss_passes(loss, inputs, options):
    assert mt.gradcheck(loss, *inputs, **options) is None


@pytest.mark.parametrize(
    ("loss", "message"),
    [
        (lambda x, y: (mt.mse(x, y)[0], x - y), "<lambda>: wrong gradient for input 0"),
        (functools.partial(distance, factor=1), "^distance: wrong gradient for input 1"),
        (lambda x, y: (x.sum(), x[0]), r"has shape \(6,\), but input 0 has \(4, 6\)"),
        (lambda x, y: x.sum(), r"must return \(loss, grad\)"),
        (lambda x, y: (x.sum(), None), "returned no gradient"),
        (layers.ReLU, "expected an mt.Layer, or a function"),
    ],
)
def test_a_wrong_loss_is_caught(loss, message):
    with pytest.raises(mt.Error, match=message):
        mt.gradcheck(loss, X, -X)
