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
