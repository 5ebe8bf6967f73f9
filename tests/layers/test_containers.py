import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers
from minitorch_ut.layers import (
    GELU,
    Dropout,
    LayerNorm,
    Linear,
    MultiHeadAttention,
    ReLU,
    Residual,
    Sequential,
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
def test_capture_changes_no_result(device, dtype, rng, name):
    x, grad = normal(rng, 2, 5, 8), normal(rng, 2, 5, 8)
    model = MODELS[name]().to(device, dtype)

    def passes(x, grad):
        model.zero_grad()
        return model(x), model.backward(grad)

    def results(function):
        mt.seed(1)
        return [*function(x, grad), *gradients(model).values()]

    expected, captured = results(passes), mt.capture(model)(passes)
    for _ in range(2):
        for result, wanted in zip(results(captured), expected, strict=True):
            assert_close(result, wanted, dtype)


@pytest.mark.parametrize("name", MODELS)
def test_gradients(name, rng):
    assert mt.gradcheck(MODELS[name](), normal(rng, 2, 3, 8)) is None


def test_overriding_subclasses_run_their_own_passes():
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


def test_a_residual_passes_the_gradients_of_further_inputs():
    class Second(mt.Layer):
        def forward(self, unused, x):
            return x * 3

        def backward(self, grad):
            return None, grad * 3

    model = Residual(Second())
    assert model([1.0], [2.0]).item() == 7
    assert [x.item() for x in model.backward([1.0])] == [1, 3]


def test_backpropagate_gives_the_first_layer_zeros_for_none():
    model = Sequential(Fork(), Join())
    model.backpropagate(model([1.0]))
    assert not model[0].__calls__.calls


@pytest.mark.parametrize("plain", [False, True])
def test_cross_attention_multiplies_only_the_columns_that_it_needs(plain, rng, monkeypatch):
    layer, inputs = MultiHeadAttention(8, 2, kv_heads=1), normal(rng, 3, 2, 3, 8)
    layer.qkv = layer.qkv if plain else Sequential(layer.qkv)
    assert mt.gradcheck(layer, *inputs) is None
    widths, real = [], mt.ops.linear
    monkeypatch.setattr(
        mt.ops, "linear", lambda *a, **k: widths.append(a[1].shape[1]) or real(*a, **k)
    )
    layer.eval()(*inputs)
    assert widths == ([8, 4, 4, 8] if plain else [16, 16, 16, 8])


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


@pytest.mark.parametrize("nested", [False, True])
def test_backpropagate_stops_at_the_first_layer_with_work(device, nested, rng, monkeypatch):
    parts = layers.Flatten(), Dropout(0.5), Linear(6, 6)
    model = Sequential(Sequential(*parts[:2]), Residual(parts[2])) if nested else Sequential(*parts)
    model.to(device)
    wanted, real = [], mt.ops.linear_backward
    monkeypatch.setattr(
        mt.ops, "linear_backward", lambda *a, **k: wanted.append(k["input_grad"]) or real(*a, **k)
    )
    x, dropped = normal(rng, 4, 2, 3), parts[1]
    outputs = model(x), model(x)
    model.backpropagate(outputs[1])
    assert len(dropped.__calls__.calls) == 1
    assert model.backward(outputs[0]).shape == x.shape
    assert wanted == [False, True]
