import operator

import numpy as np
import pytest
import scipy.special

import minitorch_ut as mt
from minitorch_ut import ops
from tests.helpers import assert_close, assert_equal, assert_rounded_once, normal

UNARY = {
    **{
        name: getattr(np, name)
        for name in ["abs", "sign", "exp", "log", "sqrt", "sin", "cos", "tanh"]
    },
    **{name: getattr(np, name) for name in ("isnan", "isfinite")},
    "sigmoid": scipy.special.expit,
    "erf": scipy.special.erf,
    "relu": lambda x: np.maximum(x, 0),
}
BINARY = [
    "add",
    "sub",
    "mul",
    "truediv",
    "floordiv",
    "mod",
    "pow",
    "lt",
    "le",
    "gt",
    "ge",
    "eq",
    "ne",
]


@pytest.mark.parametrize("name", UNARY)
def test_unary_ops(device, dtype, rng, name):
    x = normal(rng, 5, 7)
    x[0, :4] = np.nan, np.inf, -np.inf, 0
    with np.errstate(all="ignore"):
        expected = UNARY[name](x.T)
    result = getattr(ops, name)(mt.tensor(x, dtype, device).T)
    assert_rounded_once(result.astype(dtype), expected, terms=0.01)


@pytest.mark.parametrize("name", BINARY)
def test_binary_operators_broadcast(device, dtype, rng, name):
    function, a, b = getattr(operator, name), normal(rng, 3, 1, 5), normal(rng, 4, 1)
    a = np.abs(a) if name == "pow" else a
    x, y = mt.tensor(a, dtype, device), mt.tensor(b, dtype, device)
    assert_close(function(x, y), function(a, b), dtype)
    assert_close(function(x, 0.75), function(a, 0.75), dtype)
    assert_close(function(2, y), function(2, b), dtype)


@pytest.mark.parametrize("name", sorted({*BINARY, "and_", "or_", "xor"} - {"pow", "truediv"}))
def test_integer_operators_are_exact(device, name):
    function, a, b = getattr(operator, name), np.array([-7, 7, 2**53 + 1]), np.array([[2], [-3]])
    x, y = mt.tensor(a, device=device), mt.tensor(b, device=device)
    assert_equal(function(x, y), function(a, b))


def test_negation_powers_and_inversion(device):
    x = mt.tensor([-2, 3], device=device)
    assert [(-x).tolist(), abs(x).tolist(), (x**3).tolist()] == [[2, -3], [2, 3], [-8, 27]]
    assert [(~x).tolist(), (~(x > 0)).tolist()] == [[1, -4], [True, False]]


def test_maximum_clip_and_where(device, dtype):
    x = mt.tensor([-2, 0.5, 3, np.nan], dtype, device)
    assert_equal(ops.maximum(x, 0), [0, 0.5, 3, np.nan])
    assert_equal(ops.minimum(1, x), [-2, 0.5, 1, np.nan])
    assert_equal(ops.clip(x, -1, 1), [-1, 0.5, 1, np.nan])
    assert_equal(ops.clip(x, None, 0), [-2, 0, 0, np.nan])
    assert_equal(ops.where(x > 0, x, -np.inf), [-np.inf, 0.5, 3, -np.inf])
    assert_equal(ops.where(x > 0, 1, 0), [0, 1, 1, 0])
    with pytest.raises(TypeError, match="must be booleans"):
        ops.where(x, x, x)


def test_many_axes(device, rng):
    a = normal(rng, *[2] * 8)
    x = mt.tensor(a, device=device)
    assert_close(x.T + x[0], a.T + a[0])


@pytest.mark.parametrize("target", ["bool", "uint8", "int32", "int64", "bfloat16", "float64"])
def test_casts(device, dtype, target):
    values = np.array([0, 1.5, 100])
    x = mt.tensor(values, dtype, device).astype(target)
    expected = values if "float" in target else values.astype(target)
    assert x.dtype == target
    assert_equal(x.astype(dtype), expected)


def test_strided_input(device, dtype):
    x = mt.tensor([[1, -2, 3], [-4, 5, -6]], dtype, device)
    assert ops.relu(x.T).tolist() == [[1, 0], [0, 5], [3, 0]]


@pytest.mark.parametrize("name", ["sum", "mean", "var", "max", "min", "any", "all"])
@pytest.mark.parametrize(("axis", "keepdims"), [(None, False), (-1, True), ((0, 2), False)])
def test_reductions(device, dtype, rng, name, axis, keepdims):
    a = normal(rng, 3, 4, 5) * (rng.random((3, 4, 5)) < 0.7)
    result = getattr(mt.tensor(a, dtype, device).T, name)(axis, keepdims)
    assert_rounded_once(result.astype(dtype), getattr(a.T, name)(axis, keepdims=keepdims))


@pytest.mark.parametrize("name", ["argmax", "argmin"])
@pytest.mark.parametrize("axis", [None, 0, -1])
def test_positions_are_the_first(device, dtype, rng, name, axis):
    a = rng.integers(3, size=(6, 7))
    assert_equal(getattr(ops, name)(mt.tensor(a, dtype, device).T, axis), getattr(a.T, name)(axis))


def test_narrow_values_are_summed_widely(device):
    assert ops.ones(1000, "bfloat16", device).sum().item() == 1000
    assert ops.ones(1000, "uint8", device).sum().item() == 1000
    assert ops.ones(1000, "bool", device).sum().item() == 1000


def test_sum_to(device, rng):
    a = normal(rng, 2, 3, 4)
    x = mt.tensor(a, device=device)
    assert_close(x.sum_to((3, 1)), a.sum((0, 2))[:, None])
    assert_close(x.sum_to(()), a.sum())
    assert_close(x.sum_to(x.shape), a)
    with pytest.raises(ValueError, match="does not broadcast"):
        x.sum_to((2, 4))


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize(
    ("left", "right"),
    [
        ((5, 7), (7, 3)),
        ((1, 7), (7, 1)),
        ((5, 1), (1, 3)),
        ((7,), (7, 3)),
        ((2, 5, 7), (7,)),
        ((7,), (7,)),
        ((2, 5, 7), (7, 3)),
        ((2, 1, 5, 8), (3, 8, 16)),
        ((2, 2, 3, 4, 5), (2, 1, 3, 5, 2)),
        ((130, 70), (70, 150)),
        ((3, 1031), (1031, 1029)),
        ((0, 4), (4, 3)),
        ((2, 0), (0, 3)),
    ],
)
def test_matmul(device, dtype, rng, left, right):
    a, b = normal(rng, *left), normal(rng, *right)
    views = [
        lambda x: mt.tensor(x, dtype, device),
        lambda x: mt.tensor(x.T, dtype, device).T,
        lambda x: mt.tensor(np.repeat(x, 2, -1), dtype, device)[..., ::2],
        lambda x: mt.tensor(np.concatenate([x[..., :1], x], -1)[::-1], dtype, device)[::-1][
            ..., min(x.shape[-1], 1) :
        ],
    ]
    for view in views:
        assert_close(view(a) @ view(b), a @ b, dtype)


@pytest.mark.native_matmul
def test_transposed_and_batched_matmuls_copy_nothing(device, dtype, rng, monkeypatch):
    if (device, dtype) == ("cpu", "bfloat16"):
        pytest.skip("the CPU multiplies bfloat16 by widening it")
    a = normal(rng, 2, 16, 3, 8)
    heads = mt.tensor(a, dtype, device).swapaxes(1, 2)
    with monkeypatch.context() as patch:
        patch.setitem(vars(heads._backend), "copy", lambda *_: pytest.fail("copied"))
        scores, gram = heads @ heads.swapaxes(2, 3), heads[0, 0].T @ heads[0, 0]
    assert_close(scores, np.einsum("bqhd,bkhd->bhqk", a, a), dtype)
    assert_close(gram, a[0, :, 0].T @ a[0, :, 0], dtype)


def test_float32_is_exact_unless_tf32_is_allowed(cuda, rng):
    a = rng.standard_normal((256, 256)).astype(np.float32)
    x, exact = mt.tensor(a, device=cuda), a.astype(np.float64) @ a
    assert np.abs((x @ x).numpy() - exact).max() < 1e-4
    mt.allow_tf32()
    if x._backend.capability >= 80:
        assert 1e-3 < np.abs((x @ x).numpy() - exact).max() < 0.1


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_take_and_scatter_add(device, dtype, rng, axis):
    a, ids = normal(rng, 3, 4, 5), np.array([[2, 0], [2, 2]])
    x, expected = mt.tensor(a, dtype, device), np.take(a, ids, axis)
    assert_equal(ops.take(x, ids, axis), expected)
    total = a.copy()
    np.add.at(total, (slice(None),) * (axis % 3) + (ids,), expected)
    assert_close(ops.scatter_add(x, ids, ops.take(x, ids, axis), axis), total, dtype)
    assert_equal(x, a)
    assert_equal(x[ids], a[ids])


@pytest.mark.parametrize("width", [4, 6, 68])
@pytest.mark.parametrize("dtype", ["float32", "bfloat16", "float16"])
def test_scatter_add_of_rows_that_a_gpu_adds_by_fours_or_cannot(device, dtype, rng, width):
    rows, ids = rng.integers(-2, 3, (301, width)), rng.integers(7, size=300)
    total = np.zeros((7, width))
    np.add.at(total, ids, rows[1:])
    table, given = ops.zeros(total.shape, dtype, device), mt.tensor(rows, dtype, device)
    assert_equal(ops.scatter_add(table, ids, given[1:]), total)


def test_scatter_add_counts_every_repeat(device):
    ones = ops.ones(1000, "bfloat16", device)
    assert ops.scatter_add(ones[:1] * 0, np.zeros(1000, int), ones).item() == 1000


@pytest.mark.parametrize("bad", [3, -1])
@pytest.mark.parametrize("deterministic", [False, True])
def test_bad_indices_are_named(device, bad, deterministic):
    mt.deterministic(deterministic)
    x = ops.ones((3, 2), device=device)
    with pytest.raises(IndexError, match=f"index {bad} is out of range; expected 0 to 2"):
        ops.take(x, [0, bad]).numpy()
    with pytest.raises(IndexError, match=f"index {bad} is out of range"):
        ops.scatter_add(x, [bad], 1.0).numpy()
    assert x.sum().item() == 6


def test_joining_and_splitting(device, dtype, rng):
    a, b = normal(rng, 2, 6), normal(rng, 2, 6)
    x, y = mt.tensor(a, dtype, device), mt.tensor(b, device=device)
    assert_equal(ops.concatenate([x, y[:, :2]], -1), np.concatenate([a, b[:, :2]], -1))
    assert_equal(ops.stack([x.T, y.T], 1), np.stack([a.T, b.T], 1))
    for sections in (3, [1, 5]):
        for part, expected in zip(ops.split(x, sections, 1), np.split(a, sections, 1), strict=True):
            assert_equal(part, expected)
    assert_equal(ops.swapaxes(ops.expand_dims(x, -1), 0, 2), a.T[None])
    assert_equal(ops.broadcast_to(ops.reshape(ops.transpose(x), 12), (1, 12)), a.T.reshape(1, 12))
    with pytest.raises(ValueError, match=r"only along axis 0, got \(2, 6\), \(6, 2\)"):
        ops.concatenate([x, x.T])
    with pytest.raises(ValueError, match="6 does not make 4 equal parts"):
        ops.split(x, 4, 1)


def test_creation(device):
    x = ops.full((2, 1), 3, device=device)
    assert (x.dtype, x.tolist()) == ("int64", [[3], [3]])
    assert ops.ones_like(x).tolist() == [[1], [1]]
    assert ops.zeros_like(x, "float32").device == device
    assert ops.arange(1, 2, 0.5, device=device).tolist() == [1, 1.5]
    assert ops.zeros((0, 3), device=device).sum(0).tolist() == [0, 0, 0]


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_random_tensors(device, dtype):
    uniform, gaussian = (draw(300_000, dtype, device).numpy() for draw in (ops.rand, ops.randn))
    assert 0 <= uniform.min() <= uniform.max() < 1
    np.testing.assert_allclose([uniform.mean(), uniform.var()], [1 / 2, 1 / 12], atol=0.003)
    moments = [np.mean(gaussian.astype(float) ** power) for power in (1, 2, 4)]
    np.testing.assert_allclose(moments, [0, 1, 3], atol=0.01, rtol=0.03)
    assert abs(np.corrcoef(gaussian[1:], gaussian[:-1])[0, 1]) < 0.01


def test_randint_covers_its_range(device):
    assert set(ops.randint(-2, 3, 500, device=device).tolist()) == {-2, -1, 0, 1, 2}


def test_the_seed_fixes_every_draw(device):
    def draws(seed):
        mt.seed(seed)
        return [ops.rand(4, device=device).tolist() for _ in range(2)]

    first, second = draws(5)
    assert first != second
    assert draws(5) == [first, second]
    assert first not in draws(6) + draws(5 + 2**32)
