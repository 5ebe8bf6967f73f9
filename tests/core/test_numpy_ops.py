"""The ops that are written in other ops, against NumPy, both plain and captured."""

import ml_dtypes
import numpy as np
import pytest
import scipy.special

import minitorch_ut as mt
from minitorch_ut import ops
from tests.helpers import assert_equal, assert_rounded_once, normal

SIZES = [0, 1e-30, 0.3, 0.49999997, 0.5, 0.7, 1, 1.5, 2.5, 127.5, 2**22 + 0.5, 2**23 - 0.5]
SIZES += [2**23, 2**23 + 1, 2**24 + 2, 3e9, 1e19, 3e38, np.inf, np.nan]
EDGES = np.array([SIZES, np.negative(SIZES, dtype=float)])


def both_ways(function, *inputs):
    """The plain result, and then a replay's."""
    captured = mt.capture()(function)
    captured(*inputs)
    return function(*inputs), captured(*inputs)


def assert_same_bits(actual, expected):
    assert_equal(actual, expected)
    numbers = ~np.isnan(expected)
    assert_equal(np.signbit(actual.numpy())[numbers], np.signbit(expected)[numbers])


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "float64"])
def test_rounding_is_exact_at_the_edges(device, kind):
    x = mt.tensor(EDGES, kind, device).T
    names = "floor", "ceil", "round", "isinf"
    for results in both_ways(lambda x: tuple(getattr(ops, name)(x) for name in names), x):
        assert [str(result.dtype) for result in results] == [kind] * 3 + ["bool"]
        for name, result in zip(names, results, strict=True):
            assert_same_bits(result, getattr(np, name)(x.numpy()))


def test_rounding_to_decimals_and_of_integers(device):
    x = mt.tensor([0.125, -2.675, 1250, 3e38, -0.001], device=device)
    assert_rounded_once(ops.round(x, 2), [0.12, -2.68, 1250, 3e38, 0], terms=0)
    assert ops.round(x, -2).tolist()[:3] == [0, 0, 1200]
    whole = mt.tensor([-25, -15, -14, 5, 16, 2**53 + 1], device=device)
    assert ops.round(whole, -1).tolist() == [-20, -20, -10, 0, 20, 2**53 - 2]
    for function in (ops.floor, ops.ceil, ops.round):
        assert function(whole).tolist() == whole.tolist()
        assert function(x[:0]).shape == (0,)
    assert not ops.isinf(whole).any()


def test_expm1_and_rsqrt_keep_their_precision(device, dtype):
    sizes = np.array([0, 1e-37, 1e-20, 1e-10, 1e-7, 1e-4, 0.01, 0.4, 0.99, 1, 3, 17, 88, 200])
    x = mt.tensor([*sizes, *-sizes, np.inf, -np.inf, np.nan], dtype, device)
    with np.errstate(all="ignore"):
        exact = x.numpy().astype(np.float64)
        expected = np.expm1(exact).astype(np.float32), 1 / np.sqrt(exact)
    for results in both_ways(lambda x: (ops.expm1(x), ops.rsqrt(x)), x):
        for result, wanted in zip(results, expected, strict=True):
            assert result.dtype == dtype
            assert_rounded_once(result, wanted, terms=0)
        assert np.signbit(results[0].numpy()[len(sizes)])
    assert ops.rsqrt(mt.tensor([4], device=device)).tolist() == [0.5]


@pytest.mark.parametrize("mode", ["constant", "edge", "reflect", "symmetric", "wrap"])
def test_pad(device, dtype, rng, mode):
    values = normal(rng, 4, 1, 3)
    x, widths = mt.tensor(values, dtype, device).T, [(2, 0), (1, 2), (9, 7)]
    for result in both_ways(lambda x: ops.pad(x, widths, mode), x):
        assert result.dtype == dtype
        assert_equal(result, np.pad(values.T, widths, mode))
    for width in (0, 1, (1, 2), [[3], [0], [1]]):
        assert_equal(ops.pad(x, width, mode), np.pad(values.T, width, mode))
    for length, before in np.ndindex(4, 7):
        ids = ops.arange(length + 1, device=device)
        assert_equal(ops.pad(ids, (before, 5), mode), np.pad(ids.numpy(), (before, 5), mode))


def test_pad_with_constants(device):
    x = mt.tensor([[1, 2]], device=device)
    assert ops.pad(x, [(0, 0), (1, 1)], constant_values=(-100, 7)).tolist() == [[-100, 1, 2, 7]]
    assert ops.pad(x[0] > 1, 1, constant_values=True).tolist() == [True, False, True, True]
    assert ops.pad(x[0, :0] * 1.0, (0, 1), constant_values=-np.inf).tolist() == [-np.inf]


def test_repeat_tril_and_sort(device, dtype, rng):
    values = normal(rng, 5, 3, 2)
    values[0, 0], values[1, 1] = (np.nan, np.inf), (-np.inf, np.nan)
    cases = [
        lambda xp, x: xp.repeat(x, 2),
        lambda xp, x: xp.repeat(x, 3, axis=1),
        lambda xp, x: xp.repeat(x, 0, axis=-1),
        lambda xp, x: xp.repeat(x, [2, 0, 1], axis=1),
        lambda xp, x: xp.tril(x),
        lambda xp, x: xp.tril(x, -1),
        lambda xp, x: xp.tril(x > 0, k=2),
        lambda xp, x: xp.tril(x[:, :0]),
        lambda xp, x: xp.sort(x),
        lambda xp, x: xp.sort(x, 1),
        lambda xp, x: xp.sort(x > 0, axis=None),
        lambda xp, x: xp.sort(x[:, :0]),
        lambda xp, x: xp.sort(x[..., :0]),
    ]
    x = mt.tensor(values, dtype, device).T
    for results in both_ways(lambda x: tuple(case(ops, x) for case in cases), x):
        for case, result in zip(cases, results, strict=True):
            expected = case(np, values.T)
            assert_equal(result, expected)
            assert result.dtype == (bool if expected.dtype == bool else dtype)
    assert_equal(ops.sort(x, descending=True), np.sort(values.T)[..., ::-1])


@pytest.mark.parametrize(
    ("shape", "picks", "axis"),
    [
        ((3, 4, 5), (3, 4, 2), -1),
        ((3, 4, 5), (3, 11, 5), 1),
        ((3, 4, 5), (2, 1, 5), 0),
        ((1, 4, 5), (3, 4, 1), 2),
        ((1, 4, 5), (3, 9, 1), 1),
        ((3, 4), (7,), None),
        ((3, 4), (3, 0), 1),
        ((0, 4), (0, 2), 1),
    ],
)
def test_take_along_axis_and_its_backward(device, dtype, rng, shape, picks, axis):
    values = normal(rng, *shape[::-1])
    indices = rng.integers(values.size if axis is None else shape[axis], size=picks)
    expected = np.take_along_axis(values.T, indices, axis)
    grad, total = normal(rng, *expected.shape), np.zeros(values.size)
    np.add.at(total, np.take_along_axis(np.arange(values.size).reshape(shape), indices, axis), grad)

    def function(x, indices, grad):
        taken = ops.take_along_axis(x, indices, axis)
        return taken, ops.take_along_axis_backward(grad, indices, x.shape, axis)

    x, grad = mt.tensor(values, dtype, device).T, mt.tensor(grad, dtype, device)
    for taken, x_grad in both_ways(function, x, mt.tensor(indices, "int32", device), grad):
        assert taken.dtype == x_grad.dtype == dtype
        assert_equal(taken, expected)
        assert_rounded_once(x_grad, total.reshape(shape))


@pytest.mark.parametrize("bad", [3, -1])
@pytest.mark.parametrize("count", [1, 9])
def test_an_index_cannot_reach_the_next_row(device, bad, count):
    x, indices = ops.ones((3, 3), device=device), np.array([[0], [bad], [0]]).repeat(count, 1)
    for function in (
        lambda x, indices: ops.take_along_axis(x, indices),
        lambda x, indices: ops.take_along_axis_backward(x[:, :1] * indices, indices, x.shape),
    ):
        for each in (function, mt.capture()(function)):
            with pytest.raises(IndexError, match=f"index {bad} is out of range; expected 0 to 2"):
                each(x, mt.tensor(indices, device=device)).numpy()


def test_categorical_draws_in_proportion_and_anew_at_each_replay(device, dtype):
    values = np.array([[0, 1, -np.inf, 2], [1e30, 1e30, 0, -np.inf], [0, np.inf, 0, 0]])
    values = values.astype(ml_dtypes.bfloat16).astype(float)
    chances = scipy.special.softmax(values.clip(None, 1e38), 1)
    logits, count = mt.tensor(values.T, dtype, device), 20000
    draw = mt.capture()(lambda logits: ops.categorical(logits, 0, count))
    draws = [ops.categorical(logits, 0, count).numpy(), *(draw(logits).numpy() for _ in range(3))]
    assert len({each.tobytes() for each in draws}) == 4
    for each in draws:
        shares = (each[..., None] == np.arange(4)).mean(1)
        assert (abs(shares - chances) <= 5 * np.sqrt(chances * (1 - chances) / count)).all()
    one = ops.categorical(logits.T)
    assert (one.shape, one.dtype) == ((3,), "int64")
    assert (ops.categorical(logits[:, 2]).item(), ops.categorical(logits.T[:0]).shape) == (1, (0,))


@pytest.mark.parametrize("row", [[-np.inf, -np.inf], [0, np.nan]])
def test_categorical_refuses_logits_that_are_no_distribution(device, row):
    with pytest.raises(mt.Error, match="logits have a NaN or are all -inf"):
        ops.categorical(mt.tensor([[0, 0], row], device=device)).numpy()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: ops.pad(x, (1, 1, 2, 2)), "one of those pairs for each of the 2 axes"),
        (lambda x: ops.pad(x, -1), "pad_width must be integers of 0 or more"),
        (lambda x: ops.pad(x, 1, "replicate"), "mode must be one of constant, edge"),
        (lambda x: ops.pad(x, 1, "edge", 2), "constant_values is for the constant mode"),
        (lambda x: ops.pad(x[:0], 1, "wrap"), "needs elements along axis 0"),
        (lambda x: ops.pad(x > 0, 1, constant_values=0.5), "cannot pad a bool tensor with 0.5"),
        (lambda x: ops.repeat(x, 1.5), "repeats must be integers"),
        (lambda x: ops.repeat(x, [1, 2], 1), r"expected \(\) or \(3,\)"),
        (lambda x: ops.tril(x[0]), "expected .*rows, columns"),
        (lambda x: ops.round(x, 1.0), "decimals must be integers"),
        (lambda x: ops.take_along_axis(x, [0, 1]), "need as many axes as the input"),
        (lambda x: ops.take_along_axis(x, [[0]] * 3), "do not broadcast"),
        (lambda x: ops.take_along_axis(x, x), "each index must be integers"),
        (lambda x: ops.take_along_axis_backward(x, [[0], [1]], (2, 3)), "the gradient has shape"),
        (lambda x: ops.categorical(x, num_samples=0), "num_samples must be a positive integer"),
    ],
)
def test_bad_arguments_are_named(call, message):
    with pytest.raises(mt.Error, match=message):
        call(ops.ones((2, 3)))


def test_they_fuse_into_one_kernel(device):
    if device == "metal":
        pytest.skip("mx.compile fuses them, unseen")

    @mt.capture()
    def function(x):
        y = ops.floor(x) + ops.ceil(x) * ops.round(x) + ops.where(ops.isinf(x), 0.0, ops.expm1(x))
        return ops.repeat(ops.tril(ops.rsqrt(y)), 2, axis=0)

    function(x := ops.rand((16, 32), device=device))
    (kernel,) = mt.explain(function, x).kernels
    assert kernel.name.startswith("generated")
