"""Huge and infinite values: through activations, norms, losses and optimizers."""

import numpy as np
import pytest
from scipy.special import expit, ndtr

import minitorch_ut as mt
from minitorch_ut import layers, ops
from minitorch_ut.backends.options import ACTIVATIONS, Link, Window
from minitorch_ut.core import dispatch
from minitorch_ut.core.ops.activations import activate, activate_backward
from tests.helpers import assert_close, assert_equal, assert_rounded_once, normal

# Each overflows another power or exponential in float32. bfloat16 holds them exactly.
HUGE = np.array([128, 2.0**12, 2.0**27, 2.0**43, 2.0**50, 2.0**65, 2.0**100, 1.5 * 2.0**127])
FAR = np.concatenate([-HUGE, HUGE])
GATED = ("gelu", "gelu_exact", "silu")


def limits(kind, x):
    """The activation and its derivative, far from 0."""
    if kind in ("sigmoid", "tanh"):
        return (x > 0) * 1.0 if kind == "sigmoid" else np.sign(x), np.zeros_like(x)
    return np.maximum(x, 0), (x > 0) * 1.0


def by_formula(kind, x):
    gates = {
        "relu": lambda x: x > 0,
        "gelu": lambda x: expit((8 / np.pi) ** 0.5 * (x + 0.044715 * x**3)),
        "gelu_exact": ndtr,
        "silu": expit,
    }
    return x * gates[kind](x) if kind in gates else {"sigmoid": expit, "tanh": np.tanh}[kind](x)


def assert_limit(actual, expected):
    """A logistic gate at -128 is not yet 0, but float32 cannot tell."""
    assert_close(actual, expected, terms=0)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations_along_the_whole_line(device, dtype, kind):
    values = np.concatenate([np.arange(-255, 256, 2) / scale for scale in (2, 16, 256, 2**20)])
    x = mt.tensor(values, dtype, device)
    slopes = (by_formula(kind, values + 1e-7) - by_formula(kind, values - 1e-7)) / 2e-7
    # A gate is a difference of terms near 1. On CUDA, bfloat16's GELU has 11 bits of them.
    terms = 25 if (device, dtype, kind) == ("cuda", "bfloat16", "gelu") else 0.02
    size = np.abs(values).clip(max=8)
    assert_rounded_once(activate(x, kind), by_formula(kind, values), terms=terms * size)
    slope = activate_backward(ops.ones_like(x), x, kind)
    assert_rounded_once(slope, slopes, terms=terms * (1 + size**3 / 4 if "gelu" in kind else 8))


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations_of_huge_values(device, dtype, kind):
    values = np.concatenate([FAR, [-1e300, -1e120, 1e120, 1e300] * (dtype == "float64")])
    # Long enough for a loop's vectors, with some left over.
    values = np.tile(values, 9)[:-1]
    x, (y, slope) = mt.tensor(values, dtype, device), limits(kind, values)
    assert_limit(activate(x, kind), y)
    assert_limit(activate_backward(ops.full_like(x, 4), x, kind), 4 * slope)


def assert_limit_or_nan(actual, expected, may_be_nan):
    actual = np.asarray(actual, np.float64)
    assert_equal(np.where(np.isnan(actual) & may_be_nan, expected, actual), expected)


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_activations_of_infinities_and_nan(device, dtype, kind):
    values = np.tile([-np.inf, np.inf], 35)
    x, (y, slope) = mt.tensor(values, dtype, device), limits(kind, values)
    may_be_nan = device == "cuda" and kind in GATED
    assert_limit_or_nan(activate(x, kind), y, may_be_nan & (values < 0))
    assert_limit_or_nan(activate_backward(ops.ones_like(x), x, kind), slope, may_be_nan)
    nan = x * np.nan
    assert ops.isnan(activate(nan, kind)).all()
    assert kind == "relu" or ops.isnan(activate_backward(ops.ones_like(x), nan, kind)).all()


def test_swiglu_of_huge_gates(device, dtype):
    gates = np.tile(FAR, (2, 5))
    values = np.where(gates < 0, 4, 0.25)
    x, (y, slope) = mt.tensor(np.hstack([gates, values]), dtype, device), limits("silu", gates)
    assert_limit(ops.swiglu(x), y * values)
    assert_limit(ops.swiglu_backward(values, x), np.hstack([values**2 * slope, values * y]))
    shut = mt.tensor([-np.inf, 3], dtype, device)
    assert_limit_or_nan(ops.swiglu(shut), [0], device == "cuda")
    assert_limit_or_nan(ops.swiglu_backward([1.0], shut), [0, 0], device == "cuda")


def test_the_other_activations_of_huge_values(device, dtype):
    values = np.array([-np.inf, *FAR, np.inf])
    x = mt.tensor(values, dtype, device)
    for op, kind in ((ops.sigmoid, "sigmoid"), (ops.tanh, "tanh"), (ops.softplus, "relu")):
        assert_limit(op(x), limits(kind, values)[0])
    assert_limit(ops.erf(x), np.sign(values))
    leaky = layers.LeakyReLU(0.25).to(device, dtype)
    assert_limit(leaky(x), np.maximum(values, values / 4))
    assert_limit(leaky.backward(ops.ones_like(x)), np.where(values > 0, 1, 0.25))
    assert_limit(ops.softmax(x[:-1]), values[:-1] == HUGE[-1])


def assert_epilogues_take_huge_values(device, dtype, kind, rows, width, overflows_above=np.inf):
    """The values come from the bias, and backward's products are all 1."""
    values = np.tile(FAR, (rows, width // len(FAR)))
    y, slope = limits(kind, values)
    a, b = ops.ones((rows, 8), dtype, device), ops.full((width, 8), 1 / 8, dtype, device)
    x, total = mt.tensor(values, dtype, device), ops.zeros(width, device=device)
    fused = np.asarray(ops.linear(a * 0, b.T.copy(), x[0], activation=kind)[0], np.float64)
    assert_limit(np.where(np.isposinf(fused) & (values > overflows_above), y, fused), y)

    @mt.capture(total)
    def backward(x):
        arguments = a @ b.T, x, kind, total
        dx = dispatch.run("activation_backward", *arguments, updates=[total])
        return dx, dispatch.run("activation", x, kind)

    dx, again = backward(x)
    assert_limit(dx, slope)
    assert_limit(again, y)
    assert_limit(total, slope.sum(0))


@pytest.mark.parametrize("kind", ACTIVATIONS)
def test_fused_activations_of_huge_values(device, dtype, kind):
    # cuBLASLt's GELU can overflow where twice its input would.
    by_cublas = (device, dtype, kind) == ("cuda", "bfloat16", "gelu")
    limit = np.finfo(np.float32).max / 2 if by_cublas else np.inf
    assert_epilogues_take_huge_values(device, dtype, kind, 9, 16, overflows_above=limit)
    bias, (y, slope) = mt.tensor(FAR, dtype, device), limits(kind, FAR)
    images, filters = (ops.zeros((n, 8, 1, 1), dtype, device) for n in (1, 16))
    assert_limit(ops.conv2d(images, filters, bias, activation=kind)[0].reshape(16), y)

    x, weight = ops.zeros((1, 2), dtype, device), ops.zeros((2, 16), dtype, device)
    chain, total = (x, [weight], [bias], (Link(2, 16, True, kind),)), ops.zeros(16, device=device)
    assert_limit(dispatch.run("linear_chain", *chain)[0], y)
    grad = ops.ones((1, 16), dtype, device)
    dispatch.run(
        "linear_chain_backward", grad, *chain, [None], [total], True, updates=[None, total]
    )
    assert_limit(total, slope)


@pytest.mark.parametrize("kind", ["swish", "GELU", "unchanged", ""])
def test_a_back_end_refuses_an_unknown_activation(device, dtype, kind):
    x = ops.ones((8, 8), dtype, device)
    image, point = x.reshape(8, 1, 1, 8), Window((1, 1), (1, 1), (0, 0), (1, 1), (1, 1))
    calls = [
        ("activation", x, kind),
        ("activation_backward", x, x, kind, None),
        ("linear", x, x, None, kind, None),
        ("conv", image, image, None, kind, point),
        ("linear_chain", x, [x], [None], (Link(8, 8, False, kind),)),
    ]
    for call in calls:
        with pytest.raises(mt.Error, match=f"there is no activation '{kind}'; expected one of"):
            dispatch.run(*call)


def test_logits_at_the_end_of_float32(device):
    lowest = ops.full((2, 4), float(np.finfo(np.float32).min), device=device)
    loss, grad = mt.cross_entropy(lowest, [0, 1])
    assert_close(loss, np.log(4))
    assert_close(grad, (0.25 - np.eye(2, 4)) / 2)
    assert_close(ops.softmax(lowest), np.full((2, 4), 0.25))


@pytest.mark.parametrize("make", [layers.LayerNorm, layers.RMSNorm, layers.BatchNorm1d])
def test_a_variance_that_overflows_never_gives_zeros(device, dtype, make):
    signs = np.array([[1.0, -1], [-1, 1]])
    y = make(2).to(device, dtype)(signs * 2.0**70)
    assert_limit_or_nan(y, signs, True)


@pytest.mark.parametrize("make", [layers.LayerNorm, layers.RMSNorm, layers.BatchNorm2d])
@pytest.mark.parametrize("eps", [0, 1e-50, False])
def test_a_norm_with_no_epsilon_warns(make, eps):
    with pytest.warns(UserWarning, match="an input that does not vary gives NaN") as seen:
        make(2, eps)
    assert [x.filename for x in seen] == [__file__]


@pytest.mark.parametrize("bad", [np.inf, -np.inf, np.nan, 2.0**100])
@pytest.mark.parametrize(("channels", "row"), [(3, 0), (1100, 2)])
def test_a_skipped_step_leaves_no_mark(device, dtype, rng, bad, channels, row):
    model = layers.Sequential(layers.BatchNorm1d(channels), layers.BatchNorm1d(channels))
    optimizer = mt.AdamW(model.to(device, dtype).parameters())

    @mt.capture(model, optimizer)
    def step(x):
        model.backpropagate(model(x))
        optimizer.step()

    def state():
        return {name: x.numpy() for name, x in model.state_dict().items()}

    good = normal(rng, 4, channels)
    spoiled = good.copy()
    spoiled[row, -1] = bad
    for skipped in (1, 2):
        before = state()
        step(spoiled)
        assert optimizer.skipped_steps == skipped
        for name, values in state().items():
            assert_equal(values, before[name])
        step(good)
    assert_close(model[0].running_mean, 0.19 * good.mean(0))
    assert_close(model[0].running_var, 0.81 + 0.19 * good.var(0, ddof=1))


def parameter_with(gradient, device, dtype="float32"):
    w = mt.Parameter(ops.zeros(np.shape(gradient), dtype, device))
    w.accumulate(gradient)
    return w


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize("size", [1e20, 1e30, 1e37])
def test_a_huge_gradient_gives_a_clipped_step(device, dtype, size):
    size = size**7 if dtype == "float64" else size
    # The second spans several of a kernel's chunks.
    gradients = np.array([0.6 * size, 1]), np.full(10000, 0.008 * size)
    weights = [parameter_with(x, device, dtype) for x in gradients]
    optimizer = mt.SGD(weights, 0.5, clip_norm=2.0)
    optimizer.step()
    assert optimizer.skipped_steps == 0
    for w, gradient in zip(weights, gradients, strict=True):
        assert_close(w, -gradient / size)


def test_squares_that_overflow_only_together(device):
    weights = [parameter_with([1e19], device) for _ in range(4)]
    mt.SGD(weights, 1.0, clip_norm=1.0).step()
    assert_close(weights, np.full((4, 1), -0.5))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("options", [{}, {"clip_norm": 1.0}, {"clip_value": 1.0}])
def test_a_huge_gradient_does_not_ruin_adam(device, dtype, options):
    w = parameter_with([1e200 if dtype == "float64" else 1e30, 0], device, dtype)
    optimizer = mt.Adam([w], 0.1, **options)
    optimizer.step()
    assert_close(w, [-0.1, 0])
    w.accumulate([0.0, 0.5])
    optimizer.step()
    assert_close(w, [-0.1670058, -0.0744137])


@pytest.mark.parametrize("clip_norm", [None, 1.0])
@pytest.mark.parametrize("size", [2.0**67, 2.0**120])
def test_muon_steps_alike_on_a_huge_gradient(device, rng, clip_norm, size):
    gradient = normal(rng, 4, 6)
    plain, huge = (parameter_with(gradient * factor, device) for factor in (1, size))
    for w in (plain, huge):
        mt.Muon([w], 1.0, clip_norm=clip_norm).step()
    assert abs(plain.numpy()).max() > 0.5
    # The iterations magnify the rounding of their input.
    assert_close(huge, plain, terms=5)
