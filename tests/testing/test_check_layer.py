import types

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers, ops
from minitorch_ut.errors import CheckError
from minitorch_ut.testing.cases import case_of
from minitorch_ut.testing.precision import Point, step_of
from tests.helpers import DEVICES, Scale, assert_equal, assert_same_state, small_gpt

X = np.random.default_rng(0).standard_normal((16, 8))


class Pointwise(mt.Layer):
    """`value(self, x)`, whose derivative is `slope(self, x)`."""

    def __init__(self, value, slope=lambda *_: 1, **attributes):
        super().__init__()
        self.value, self.slope = value, slope
        vars(self).update(attributes)

    def forward(self, x):
        self.save(x)
        return self.value(self, x)

    def backward(self, grad):
        return grad * self.slope(self, *self.saved())


class OnePassNorm(mt.Layer):
    def forward(self, x):
        mean = x.mean(-1, keepdims=True)
        scale = 1 / ops.sqrt((x * x).mean(-1, keepdims=True) - mean * mean + 1e-5)
        self.save(y := (x - mean) * scale, scale)
        return y

    def backward(self, grad):
        y, scale = self.saved()
        mean, along = grad.mean(-1, keepdims=True), (grad * y).mean(-1, keepdims=True)
        return scale * (grad - mean - y * along)


class Experts(mt.Layer):
    """Each row goes through the one matrix that it scores highest, all in one leaf."""

    def __init__(self, count=4, width=8):
        super().__init__()
        self.router = mt.Parameter(ops.randn((width, count)) / 50 + ops.randn((width, 1)))
        self.experts = mt.Parameter(ops.randn((count, width, width)))

    def forward(self, x):
        choice = (x @ self.router).argmax(-1)
        gates = ops.one_hot(choice, len(self.experts)).astype(x.dtype).T[..., None]
        self.save(x, gates)
        return (gates * (x @ self.experts)).sum(0), choice

    def backward(self, grad, _):
        x, gates = self.saved()
        self.experts.accumulate(x.T @ (gates * grad))
        return ((gates * grad) @ self.experts.swapaxes(1, 2)).sum(0)


def softplus():
    return Pointwise(lambda _, x: ops.log(1 + ops.exp(x)), lambda _, x: ops.sigmoid(x))


def counting(self, x):
    self.calls += 1
    return x * 1


def remembering(self, x):
    if self.training:
        self.mean = x.mean(0)
    return x * 1 if self.training or self.mean is None else x - self.mean


def caching(self, x):
    if self.ones is None or (self.ones.dtype, self.ones.device) != (x.dtype, x.device):
        self.ones = ops.ones_like(x)
    return x * self.ones


def widening(_, x):
    return x.astype("float32") if x.dtype == "bfloat16" else x * 1


def within(layer):
    return layers.Sequential({"before": layers.Dropout(0.1), "inner": layers.Residual(layer)})


FAULTS = {
    "a wrong gradient": (
        lambda: within(Pointwise(lambda _, x: x * 2)),
        X,
        r"gradcheck: Sequential.inner.layer \(Pointwise\): wrong gradient for input 0",
    ),
    "a cast to float32 and back": (
        lambda: within(Pointwise(lambda _, x: x.astype("float32").astype(x.dtype))),
        X,
        "gradcheck: .*hard-coded dtype.* Sequential.inner.layer gets float32 from a cast",
    ),
    "a float32 constant": (
        lambda: within(Pointwise(lambda _, x: x + ops.ones(8, device=x.device))),
        X,
        r"bfloat16 on cpu: Sequential.inner.layer \(Pointwise\): output 0 is float32, from a hard",
    ),
    "a float64 constant": (
        lambda: Pointwise(lambda _, x: x + ops.ones(8, "float64", x.device)),
        X,
        "float32 on cpu: Pointwise: output 0 is float64, from a hard-coded dtype",
    ),
    "a plain tensor": (
        lambda: within(Pointwise(lambda self, x: x + self.shift, shift=ops.randn(8))),
        X,
        "state: .*Sequential.inner.layer.shift is a plain tensor, so it is not moved or saved",
    ),
    "a parameter in a closure": (
        lambda: Pointwise(lambda _, x, w=mt.Parameter(np.ones(8)): x + w),  # noqa: B008
        X,
        r"state: .*Parameter or a Buffer of shape \(8,\) that it does not hold",
    ),
    "a counter": (
        lambda: Pointwise(counting, calls=0),
        X,
        "captured, float32 on cpu: .*changes Pointwise.calls; keep such state in an mt.Buffer",
    ),
    "statistics in an attribute": (
        lambda: Pointwise(remembering, mean=None),
        X,
        "save and load on cpu: .*other outputs in eval mode, since training changed Pointwise.mean",
    ),
    "a host read": (
        lambda: within(Pointwise(lambda _, x: x * 1 if x.max() < 99 else x * 0)),
        X,
        r"captured, float32 on cpu: Sequential.inner.layer \(Pointwise\): reading a value on the",
    ),
    "an overflow": (
        lambda: within(softplus()),
        X * 60,
        r"float32 on cpu: Sequential.inner.layer .*output 0 has infinity.*numerically unstable",
    ),
    "cancellation in float32": (
        OnePassNorm,
        X + 1000,
        "float32 on cpu: OnePassNorm: against float64, output 0 is off by .*numerically unstable",
    ),
    "cancellation in bfloat16": (
        lambda: Pointwise(lambda _, x: ops.log(1 + x), lambda _, x: 1 / (1 + x)),
        X / 1000,
        "bfloat16 on cpu: Pointwise: against float64, output 0 is off by",
    ),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_named(monkeypatch, fault):
    cpu = types.SimpleNamespace(device="cpu")
    monkeypatch.setitem(mt.check_layer.__globals__, "present_backends", lambda: [cpu])
    make, x, message = FAULTS[fault]
    with pytest.raises((CheckError, mt.GradientError), match=f"^check_layer, {message}"):
        mt.check_layer(make(), x)


def test_a_hard_coded_device_is_an_error_beside_a_gpu_and_a_warning_without():
    layer = within(Pointwise(lambda _, x: x + ops.ones(8, x.dtype)))
    message = r"Sequential.inner.layer \(Pointwise\).*device=x.device"
    expect = pytest.raises if len(DEVICES) > 1 else pytest.warns
    with expect(CheckError if len(DEVICES) > 1 else UserWarning, match=message):
        mt.check_layer(layer, X)


RIGHT = {
    "a stable range of an unstable formula": (softplus, X),
    "a two-pass norm far from zero": (lambda: layers.LayerNorm(8), X + 1000),
    "an output that is widened on purpose": (lambda: Pointwise(widening), X),
    "a cache that forward fills": (lambda: Pointwise(caching, ones=ops.ones((16, 8))), X),
    "noise": (lambda: Pointwise(lambda _, x: x + ops.randn(x.shape, x.dtype, x.device)), X),
    "a gradient that cancels": (
        lambda: layers.Sequential(layers.Linear(8, 8), layers.BatchNorm1d(8), layers.ReLU()),
        X,
    ),
    "ids and dropout": (lambda: small_gpt(0.1)[:3], np.arange(16).reshape(2, 8)),
}


@pytest.mark.parametrize("name", RIGHT)
def test_a_right_layer_passes(name):
    make, x = RIGHT[name]
    assert mt.check_layer(make(), x) is None


def test_routing_that_flips_under_rounding_passes():
    layer = Experts()
    point, rounded = Point(case_of("test", layer, [X], {}), np.dtype("bfloat16"), 0), Experts()
    found = point.results(rounded.to(dtype="bfloat16"), step_of(rounded, 0))
    assert (found["output", "1"] != point.exact["output", "1"]).any()
    mt.check_layer(layer, X)


def test_the_layer_and_the_random_state_are_left_alone(device):
    layer = layers.Sequential(Scale(np.zeros(8)), layers.BatchNorm1d(8), layers.Dropout(0.5))
    before = layer.to(device, "bfloat16").state_dict()
    mt.seed(1)
    expected = [ops.rand(3, device=each).numpy() for each in ("cpu", device)]
    mt.seed(1)
    waiting = layer[0](X)
    mt.check_layer(layer, mt.tensor(X, "bfloat16", device))
    assert_equal([ops.rand(3, device=each).numpy() for each in ("cpu", device)], expected)
    assert_same_state(layer.state_dict(), before)
    assert (layer.training, layer[0].w.dtype, layer[0].w.grad.any().item()) == (True, "bfloat16", 0)
    assert layer[0].backward(waiting).shape == X.shape


def test_it_takes_only_a_layer():
    with pytest.raises(mt.Error, match=r"expected an mt\.Layer.*gradcheck takes a loss"):
        mt.check_layer(mt.mse, X, X)
