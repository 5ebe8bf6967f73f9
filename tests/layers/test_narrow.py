"""Chains of narrow Linears. Off CUDA, the `fusing` fixture makes a back end take them too."""

import copy
import itertools

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers, models
from minitorch_ut.backends import get_backend
from minitorch_ut.backends.dtypes import BFLOAT16, FLOAT32, FLOAT64
from minitorch_ut.backends.options import Link
from minitorch_ut.core.members import modules_of
from tests.helpers import assert_close, gradients, normal, training_step


@pytest.fixture
def fusing(device, replace_op):
    if device != "cuda":
        replace_op(get_backend(device), "widest_chain", 1024)
        replace_op(get_backend(device), "chain_length", lambda links, *_: min(len(links), 8))
    return device


def chains_in(model, x):
    return [line for line in model.summary(x).splitlines() if "LinearChain" in line]


def assert_like_unfused(model, x, dtype, fused_count):
    twin = copy.deepcopy(model)
    for module in modules_of(twin):
        module._fuses = False
    assert (len(chains_in(model, x)), chains_in(twin, x)) == (fused_count, [])
    results = []
    for each in (model, twin):
        y = each(x)
        dx = each.backward(normal(np.random.default_rng(1), *y.shape))
        results.append([y, dx, *gradients(each).values()])
    for result, wanted in zip(*results, strict=True):
        assert_close(result, wanted, dtype)


@pytest.mark.native_matmul
def test_a_chain_equals_its_layers(fusing, dtype, rng):
    inner = layers.Sequential(layers.Linear(16, 8, bias=False), layers.Dropout(0), layers.GELU())
    model = layers.Sequential(layers.Linear(3, 16, activation="tanh"), inner, layers.Linear(8, 2))
    inner[0].freeze()
    x = normal(rng, 5, 41, 3)
    assert_like_unfused(model.to(fusing, dtype), x, dtype, 1)
    assert not inner[0].weight.grad.any()
    (line,) = chains_in(model, x)
    assert line.startswith("0 + 1.0 + 2 ")
    assert line.endswith("210  3 > 16 tanh > 8 gelu > 2")


@pytest.mark.native_matmul
def test_residuals_other_layers_and_a_linear_used_twice(fusing, dtype, rng):
    twice = layers.Linear(8, 8, activation="tanh")
    body = layers.Residual(models.MLP([8, 4, 8], "silu"))
    model = layers.Sequential(twice, twice, layers.LayerNorm(8), body)
    assert_like_unfused(model.to(fusing, dtype), normal(rng, 1030, 8), dtype, 3)


def test_what_is_left_alone(fusing):
    class Own(layers.Linear):
        def forward(self, x):
            return super().forward(x)

    x, off = np.ones((2, 4)), models.MLP([4, 4, 4], fuse=False)
    around = layers.Sequential(models.MLP([4, 4, 4]), fuse=False)
    own = layers.Sequential(Own(4, 4), Own(4, 4))
    for model in (off, off[:], layers.Sequential(off), around, own):
        assert chains_in(model.to(fusing), x) == []
    with pytest.raises(mt.Error, match=r"Sequential.1 \(Linear\): .*last axis of 5"):
        layers.Sequential(layers.Linear(4, 4), layers.Linear(5, 4)).to(fusing)(x)


@pytest.mark.parametrize("name", ["forward", "backward"])
@pytest.mark.parametrize("on_class", [False, True])
def test_a_pass_that_was_replaced_is_run(fusing, name, on_class, monkeypatch):
    model = layers.Sequential(layers.Linear(4, 4), layers.Tanh(), layers.Linear(4, 4)).to(fusing)
    ran, tanh, real = [], model[1], getattr(layers.Tanh, name)
    if on_class:
        monkeypatch.setattr(layers.Tanh, name, lambda _, x: ran.append(name) or real(tanh, x))
    else:
        setattr(tanh, name, lambda x: ran.append(name) or real(tanh, x))
    model.backward(model(np.ones((2, 4))))
    assert ran == [name]


def test_a_chain_takes_all_of_a_nested_sequential_or_none(fusing, rng):
    linears = [layers.Linear(4, 4) for _ in range(4)]
    inner = layers.Sequential(layers.Tanh(), *linears[2:], layers.LayerNorm(4))
    model, x = layers.Sequential(*linears[:2], inner).to(fusing), normal(rng, 5, 4)
    assert_like_unfused(model, x, "float32", 2)
    assert "tanh" not in "".join(chains_in(model, x))


def test_the_rules_of_order_still_hold(fusing):
    model, x = models.MLP([4, 4, 4]).to(fusing), np.ones((2, 4))
    optimizer = mt.SGD(model.parameters(), 0.1)
    y = model(x)
    with pytest.raises(mt.Error, match="a call without its backward"):
        optimizer.step()
    model.output.bias.assign(0)
    with pytest.raises(mt.Error, match="written between forward and backward"):
        model.backward(y)
    model(x)
    optimizer.zero_grad()
    optimizer.step()


def test_captured_training(fusing, rng):
    x, y, curves = normal(rng, 200, 6), rng.integers(3, size=200), []
    for fuse in (True, False):
        mt.seed(0)
        model = models.MLP([6, 16, 16, 3], fuse=fuse).to(fusing)
        optimizer = mt.SGD(model.parameters(), 0.5)
        step = mt.capture(model, optimizer)(training_step(model, optimizer))
        curves.append([step(x, y).item() for _ in range(6)])
    assert_close(*curves)


@pytest.mark.parametrize(
    ("sizes", "dtype", "count"),
    [
        ([5, 16, 16, 2], "float32", 1),
        ([32, 64, 64, 64, 64, 4], "bfloat16", 1),
        ([32, 64, 64, 64, 64, 4], "float16", 1),
        ([32, *[128] * 8, 32], "bfloat16", 2),
    ],
)
def test_more_rows_than_one_wave_of_blocks(cuda, rng, sizes, dtype, count):
    model = models.MLP(sizes, "silu" if dtype == "float32" else "relu").to(cuda, dtype)
    for parameter in model.parameters() if dtype != "float32" else ():
        # Exact sums, so that ReLU's kinks fall alike in both.
        parameter.assign(rng.choice([-1, 0, 1], parameter.shape, p=[0.02, 0.96, 0.02]))
    assert_like_unfused(model, rng.choice([-1.0, 1.0], (300_001, sizes[0])), dtype, count)


def test_relu_passes_nan_on(fusing, dtype):
    y = models.MLP([2, 4, 3]).to(fusing, dtype)([[np.nan, 1.0], [1.0, 1.0]]).numpy()
    assert np.isnan(y).tolist() == [[True] * 3, [False] * 3]


@pytest.mark.parametrize(
    ("sizes", "fewest_rows"),
    [
        ([16, 16], 2**10),
        ([17, 17], None),
        ([32] * 3, 1),
        ([64] * 4, 2**14),
        ([64] * 5, 1),
        ([32, 65, 65, 4], None),
        ([128] * 5, None),
        ([32, *[128] * 4], 2**14),
    ],
)
@pytest.mark.nvrtc
def test_the_batch_from_which_a_chain_is_used(sizes, fewest_rows):
    from minitorch_ut.backends.cuda.chains import is_quicker

    links = [Link(*pair, True, "relu") for pair in itertools.pairwise(sizes)]
    assert next((2**n for n in range(24) if is_quicker(links, 2**n)), None) == fewest_rows


@pytest.mark.parametrize(
    ("width", "dtype", "shared_kib", "count"),
    [
        (16, FLOAT32, 99, 7),
        (17, FLOAT32, 99, 0),
        (4, FLOAT64, 99, 0),
        (32, BFLOAT16, 99, 8),
        (128, BFLOAT16, 227, 4),
        (129, BFLOAT16, 227, 0),
        (64, BFLOAT16, 99, 6),
    ],
)
@pytest.mark.nvrtc
def test_how_much_of_a_long_chain_fits(width, dtype, shared_kib, count):
    from minitorch_ut.backends.cuda.chains import longest_chain

    assert longest_chain([Link(width, width, True, "relu")] * 20, dtype, shared_kib << 10) == count
