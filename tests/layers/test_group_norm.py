import importlib

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import errors, layers
from tests.helpers import assert_close, assert_rounded_once, normal, scrambled

CASES = [
    ((2, 6), {}, (3, 6, 4, 5)),
    ((1, 5), {"eps": 0.1}, (2, 5, 7)),
    ((4, 4), {"affine": False}, (2, 4, 3, 2, 3)),
    ((2, 14), {"bias": False}, (5, 14)),
]


def by_numpy(x, groups):
    rows = np.asarray(x, np.float64).reshape(len(x), groups, -1)
    centred = rows - rows.mean(2, keepdims=True)
    return (centred / np.sqrt(rows.var(2, keepdims=True) + 1e-5)).reshape(x.shape)


@pytest.mark.parametrize(("sizes", "options", "shape"), CASES)
def test_gradients(sizes, options, shape, rng):
    mt.gradcheck(scrambled(layers.GroupNorm(*sizes, **options)), normal(rng, *shape))


@pytest.mark.parity
@pytest.mark.parametrize(("sizes", "options", "shape"), CASES)
def test_against_torch(sizes, options, shape, device, rng):
    torch = importlib.import_module("torch")
    ours = scrambled(layers.GroupNorm(*sizes, **options)).to(device)
    theirs = torch.nn.GroupNorm(*sizes, **options).double()
    theirs.load_state_dict({name: torch.tensor(x.numpy()) for name, x in ours.named_parameters()})
    x, upstream = normal(rng, *shape), normal(rng, *shape)
    expected = theirs(leaf := torch.tensor(x, requires_grad=True))
    expected.backward(torch.tensor(upstream))
    assert_close(ours(x), expected.detach().numpy())
    assert_close(ours.backward(upstream), leaf.grad.numpy())
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(mine.grad, other.grad.numpy())


def test_a_captured_step_is_that_of_float64(device, dtype, rng):
    """At a size where each sum has several stages. bfloat16 may round only the results."""
    x, upstream = normal(rng, 3, 24, 19, 21), normal(rng, 3, 24, 19, 21)
    exact = layers.GroupNorm(4, 24).to(dtype="float64")
    layer = layers.GroupNorm(4, 24).to(device, dtype)
    for own, other in zip(layer.parameters(), exact.parameters(), strict=True):
        other.assign(normal(rng, 24))
        own.assign(other.numpy())
    step = mt.capture(layer)(lambda x, grad: (layer(x), layer.backward(grad)))
    y, dx = step(*(mt.tensor(each, dtype, device) for each in (x, upstream)))
    assert y.dtype == dx.dtype == dtype
    assert_rounded_once(y, exact(x))
    assert_rounded_once(dx, exact.backward(upstream))
    for own, other in zip(layer.parameters(), exact.parameters(), strict=True):
        assert_rounded_once(own.grad, other.grad)


@pytest.mark.parametrize("shape", [(1, 4), (1, 1, 4), (1, 2, 2), (1, 768), (1, 6, 32, 32)])
def test_a_small_spread_around_a_large_mean(shape, device):
    x = np.resize(40000.0 + np.arange(4), shape)
    y = layers.GroupNorm(1, shape[1]).to(device)(x)
    np.testing.assert_allclose(y, np.resize([-1.34164, -0.44721, 0.44721, 1.34164], shape), 1e-5)


def test_bfloat16_keeps_a_spread_of_its_last_bit(device, rng):
    x = 256.0 + 2 * (rng.random((2, 4, 40, 40)) < 0.01)
    assert_rounded_once(layers.GroupNorm(2, 4).to(device, "bfloat16")(x), by_numpy(x, 2), terms=30)


def test_a_group_that_is_constant_or_overflows(device):
    y = layers.GroupNorm(3, 3).to(device)([[[7e4, 7e4], [-1e30, 1e30], [0.0, 2]]]).numpy()[0]
    assert y[0].tolist() == [0, 0]
    assert np.isnan(y[1]).all()
    assert y[2] == pytest.approx([-1, 1], 1e-4)


def test_an_empty_batch(device):
    layer = layers.GroupNorm(2, 4).to(device)
    assert layer.backward(layer(np.zeros((0, 4, 3)))).shape == (0, 4, 3)
    assert layer.weight.grad.tolist() == [0] * 4


def test_mistakes_are_named():
    with pytest.raises(errors.ArgumentError, match="4 groups do not divide 6 channels"):
        layers.GroupNorm(4, 6)
    with pytest.raises(errors.ArgumentError, match="num_groups must be a positive integer"):
        layers.GroupNorm(0, 6)
    with pytest.raises(errors.ShapeError, match=r"\(2, 5, 6\), expected \[batch, 6, ...\]"):
        layers.GroupNorm(3, 6)(np.zeros((2, 5, 6)))
