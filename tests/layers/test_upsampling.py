import importlib

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import errors, layers
from tests.helpers import assert_close, assert_equal, normal

# A layer's name and arguments, its input's shape, and the options of its call.
CASES = [
    ("ConvTranspose2d", (4, 6, 2, 2), (2, 4, 3, 5), {}),
    ("ConvTranspose2d", (3, 5, 4, 2, 1), (2, 3, 4, 4), {}),
    ("ConvTranspose2d", (4, 6, (3, 2), (2, 3), (1, 0), (1, 2), 2, False, (1, 2)), (2, 4, 3, 4), {}),
    # Output padding that only the dilation allows, and a stride that leaves gaps.
    ("ConvTranspose2d", (2, 2, (3, 1), (1, 3), (3, 0), 2, 2, True, (3, 1)), (1, 2, 4, 3), {}),
    ("ConvTranspose2d", (3, 2, 3, 2, 1), (2, 3, 4, 3), {"output_size": (8, 5)}),
    ("Upsample", (None, 2), (2, 3, 4, 5), {}),
    ("Upsample", (None, (3, 1.5)), (2, 3, 4, 5), {}),
    ("Upsample", ((7, 3), None, "nearest-exact"), (2, 3, 4, 5), {}),
    ("Upsample", (11, None, "linear"), (2, 3, 1), {}),
    ("Upsample", (None, 2, "bilinear"), (2, 3, 4, 5), {}),
    ("Upsample", ((9, 1), None, "bilinear", True), (2, 3, 4, 5), {}),
    ("Upsample", (None, (1.7, 0.5), "bicubic", False, True), (2, 3, 4, 5), {}),
    ("Upsample", (None, (1, 2.3, 2), "trilinear"), (1, 2, 3, 4, 2), {}),
]
each_case = pytest.mark.parametrize(("name", "arguments", "shape", "options"), CASES)


@each_case
def test_gradients(name, arguments, shape, options, rng):
    mt.gradcheck(getattr(layers, name)(*arguments), normal(rng, *shape), **options)


@each_case
def test_a_captured_step_is_that_of_float64(name, arguments, shape, options, device, dtype, rng):
    exact, layer = (getattr(layers, name)(*arguments) for _ in range(2))
    for own, other in zip(layer.parameters(), exact.parameters(), strict=True):
        other.assign(normal(rng, *own.shape))
        own.assign(other)
    exact.to(dtype="float64"), layer.to(device, dtype)
    expected = exact(x := normal(rng, *shape), **options)
    upstream = normal(rng, *expected.shape)
    step = mt.capture(layer)(lambda x, grad: (layer(x, **options), layer.backward(grad)))
    y, dx = step(*(mt.tensor(each, dtype, device) for each in (x, upstream)))
    assert y.dtype == dx.dtype == dtype
    assert_close(y, expected, dtype)
    assert_close(dx, exact.backward(upstream), dtype)
    for own, other in zip(layer.parameters(), exact.parameters(), strict=True):
        assert_close(own.grad, other.grad, dtype)


@pytest.mark.parity
@each_case
def test_against_torch(name, arguments, shape, options, device, rng):
    torch = importlib.import_module("torch")
    ours, theirs = getattr(layers, name)(*arguments).to(device), getattr(torch.nn, name)(*arguments)
    ours.load_state_dict({key: x.numpy() for key, x in theirs.state_dict().items()})
    leaf = torch.tensor(x := normal(rng, *shape), dtype=torch.float32, requires_grad=True)
    expected = theirs(leaf, **options)
    expected.backward(torch.tensor(upstream := normal(rng, *expected.shape)))
    assert_close(ours(x, **options), expected.detach().numpy())
    assert_close(ours.backward(upstream), leaf.grad.numpy())
    for mine, other in zip(ours.parameters(), theirs.parameters(), strict=True):
        assert_close(mine.grad, other.grad.numpy())


def test_a_transposed_convolution_by_hand(device):
    layer = layers.ConvTranspose2d(1, 1, (1, 3), (1, 2)).to(device)
    layer.load_state_dict({"weight": [[[[1, 10, 100]]]], "bias": [0.5]})
    assert layer([[[[1.0, 2]]]]).tolist() == [[[[1.5, 10.5, 102.5, 20.5, 200.5]]]]
    assert layer([[[[1.0, 2]]]], output_size=(1, 1, 1, 6))[0, 0, 0, 4:].tolist() == [200.5, 0.5]


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({"scale_factor": 2}, [0, 0, 12, 12]),
        ({"size": 3}, [0, 0, 12]),
        ({"size": 4, "mode": "linear"}, [0, 3, 9, 12]),
        ({"size": 4, "mode": "linear", "align_corners": True}, [0, 4, 8, 12]),
    ],
)
def test_resizing_by_hand(options, expected, device):
    assert_close(layers.Upsample(**options).to(device)([[[0.0, 12]]])[0, 0], expected)


def test_an_infinity_reaches_only_its_neighbours(device):
    layer = layers.Upsample(3).to(device)
    assert_equal(layer([[[np.inf, 1]]])[0, 0], [np.inf, np.inf, 1])
    assert_equal(layer.backward([[[np.inf, 1, 2]]])[0, 0], [np.inf, 2])


def test_an_empty_batch(device):
    for layer in layers.ConvTranspose2d(2, 2, 2, 2), layers.Upsample(6, mode="bilinear"):
        y = layer.to(device)(np.zeros((0, 2, 3, 3)))
        assert (y.shape, layer.backward(y).shape) == ((0, 2, 6, 6), (0, 2, 3, 3))


@pytest.mark.parametrize(
    ("name", "arguments", "message"),
    [
        ("ConvTranspose2d", (4, 4, 3, 2, 0, 2), r"output_padding \(2, 2\) must be less than"),
        ("ConvTranspose2d", (4, 6, 3, 1, 0, 0, 4), "4 groups do not divide"),
        ("ConvTranspose2d", (4, 4, 3, 1, "same"), "padding"),
        ("ConvTranspose2d", (4, 4, 3, 1, 0, 0, 1, True, 1, "reflect"), "padding_mode .* 'reflect'"),
        ("ConvTranspose2d", (3, 4, 3), r"expected \[batch, 3, height, width\]"),
        ("ConvTranspose2d", (4, 4, 1, 1, 2), "leaves nothing"),
        ("Upsample", (), "either size or scale_factor"),
        ("Upsample", (4, 2), "either size or scale_factor"),
        ("Upsample", (4, None, "area"), "mode must be one of .* got 'area'"),
        ("Upsample", (4, None, "nearest", True), "has no align_corners"),
        ("Upsample", (4, None, "nearest", None, True), "needs a scale_factor"),
        ("Upsample", (4, None, "linear"), "mode 'linear' takes"),
        ("Upsample", ((4, 0),), "size must be a positive integer"),
        ("Upsample", ((4, 4, 4),), r"2 axes for \(4, 4, 4\)"),
        ("Upsample", (None, -1), "scale_factor must be a number"),
        ("Upsample", (None, 0.1), "leaves nothing"),
    ],
)
def test_mistakes_are_named(name, arguments, message):
    with pytest.raises(mt.Error, match=message):
        getattr(layers, name)(*arguments)(np.zeros((1, 4, 3, 3)))


def test_an_output_size_out_of_reach():
    with pytest.raises(errors.ShapeError, match=r"from \(7, 7\) to \(8, 8\)"):
        layers.ConvTranspose2d(1, 1, 3, 2)(np.zeros((1, 1, 3, 3)), output_size=(9, 8))
