import collections
import copy

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers
from minitorch_ut.core import dispatch
from minitorch_ut.layers import (
    GELU,
    Dropout,
    LayerNorm,
    Linear,
    MultiHeadAttention,
    ReLU,
    Residual,
    Sequential,
    attention,
    fusion,
)
from tests.helpers import Scale, assert_close, gradients, normal

MODELS = {
    "activation": lambda: Sequential(Sequential(Linear(8, 16)), GELU(), Linear(16, 8), ReLU()),
    "two activations": lambda: Sequential(Linear(8, 8, activation="gelu"), ReLU(), GELU(False)),
    "residual": lambda: Residual(Sequential(LayerNorm(8), Linear(8, 8), Dropout(0))),
    "residual after activation": lambda: Residual(Sequential(Linear(8, 8), ReLU())),
    "residual into dropout": lambda: Residual(Sequential(Linear(8, 8), Dropout(0.5))),
    "attention": lambda: Residual(Sequential(LayerNorm(8), MultiHeadAttention(8, 2))),
    "nested": lambda: Residual(Residual(Sequential(LayerNorm(8), Scale(2.0)))),
    "empty": lambda: Sequential(Residual(Dropout(0)), Sequential(), Residual(Sequential())),
}


@pytest.mark.parametrize("name", MODELS)
def test_fusion_changes_no_result(device, dtype, rng, name, monkeypatch):
    x, grad = normal(rng, 2, 5, 8), normal(rng, 2, 5, 8)

    def run(model):
        mt.seed(1)
        return [model(x), model.backward(grad), *gradients(model).values()]

    model = MODELS[name]().to(device, dtype)
    fused = run(copy.deepcopy(model))
    for module in (fusion, attention):
        monkeypatch.setattr(module, "can_fuse", lambda *_: False)
    for result, expected in zip(fused, run(model), strict=True):
        assert_close(result, expected, dtype)


@pytest.mark.parametrize("name", MODELS)
def test_gradients(name, rng):
    assert mt.gradcheck(MODELS[name](), normal(rng, 2, 3, 8)) is None


def test_a_users_block_runs_no_separate_additions_or_activations(monkeypatch, rng):
    block = Residual(Sequential(LayerNorm(8), Linear(8, 32), GELU(), Linear(32, 8), Dropout(0)))
    ran, run = collections.Counter(), dispatch.run
    monkeypatch.setattr(dispatch, "run", lambda op, *a, **k: ran.update([op]) or run(op, *a, **k))
    block.backward(block(mt.tensor(normal(rng, 4, 8))))
    assert (ran["linear"], ran["activation"], ran["elementwise"], ran["copy"]) == (2, 0, 0, 0)


def test_overriding_subclasses_are_never_fused():
    class Doubled(Linear):
        def forward(self, x):
            return super().forward(x) * -2

    class Capped(ReLU):
        def backward(self, grad):
            return super().backward(grad) * 0

    linear = Doubled(1, 1)
    linear.load_state_dict({"weight": [[1]], "bias": [0]})
    assert Sequential(linear, ReLU())([-1.0]).item() == 2
    assert Residual(linear)([1.0]).item() == -1
    model = Sequential(Linear(1, 1), Capped())
    model[0].bias.assign(10)
    assert model.backward(model([1.0])).item() == 0


class Fork(mt.Layer):
    def forward(self, x, *, shift=0.0):
        return x + shift, x * 2, x

    def backward(self, first, second, third):
        return first + second * 2 + third


class Join(mt.Layer):
    def forward(self, a, b, unused):
        return a + b

    def backward(self, grad):
        return grad, grad, None


def test_tuples_and_options_pass_along():
    model = Sequential(Residual(Sequential(Fork(), Join())), ReLU())
    assert model([1.0], shift=10.0).item() == 14
    assert model.backward([1.0]).item() == 4
    with pytest.raises(ValueError, match="no layer in it takes the option 'shfit'"):
        model([1.0], shfit=10.0)


def test_named_layers_can_be_read_and_replaced():
    model = Sequential({"first": Scale(2.0), "second": Scale(3.0)})
    assert [name for name, _ in model.named_parameters()] == ["first.w", "second.w"]
    assert (len(model), model[-1], list(model[:1])) == (2, model.second, [model.first])
    model.first, model[1] = Scale(5.0), Scale(7.0)
    assert model([1.0]).item() == 35


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: Sequential([ReLU()]), r"unpack a list with \*"),
        (lambda: Sequential(layers.ReLU), "expected mt.Layer objects"),
        (lambda: Sequential({"train": ReLU()}), "'train' cannot be a layer's name"),
        (lambda: Residual(Linear(2, 1))(np.ones(2)), r"equal shapes, but it adds \(2,\) to \(1,\)"),
        (lambda: Residual(Scale([[1.0]] * 3))(np.ones(2)), "equal shapes"),
        (lambda: Residual(Fork())(np.ones(2)), "needs one output, got 3"),
    ],
)
def test_mistakes_name_their_cause(mistake, message):
    with pytest.raises(mt.Error, match=message):
        mistake()


def test_backpropagate_stops_at_the_first_layer_with_work(device, rng, monkeypatch):
    model = layers.Sequential(layers.Flatten(), layers.Dropout(0.5), layers.Linear(6, 2)).to(device)
    wanted, real = [], mt.ops.linear_backward
    monkeypatch.setattr(
        mt.ops, "linear_backward", lambda *a, **k: wanted.append(k["input_grad"]) or real(*a, **k)
    )
    x, dropped = normal(rng, 4, 2, 3), model[1]
    outputs = model(x), model(x)
    model.backpropagate(outputs[1])
    assert len(dropped.__calls__.calls) == 1
    assert model.backward(outputs[0]).shape == x.shape
    assert wanted == [False, True]
