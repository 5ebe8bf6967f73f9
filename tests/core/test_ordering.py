import numpy as np
import pytest
import scipy.special

import minitorch_ut as mt
from minitorch_ut import ops
from tests.helpers import assert_close, assert_equal, normal


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "int64", "uint8", "bool"])
@pytest.mark.parametrize("axis", [0, 1, -1])
def test_sorting_is_stable_both_ways(device, rng, kind, axis):
    values = rng.integers(2 if kind == "bool" else 5, size=(3, 37, 1))
    x = mt.tensor(values, kind, device)
    assert_equal(ops.argsort(x, axis), values.argsort(axis, kind="stable"))
    assert_equal(ops.argsort(x, axis, descending=True), (-values).argsort(axis, kind="stable"))
    assert_equal(ops.cumsum(x, axis), values.cumsum(axis))


def test_nan_is_the_greatest(device):
    x = mt.tensor([np.nan, 1, np.inf, -np.nan, -np.inf], device=device)
    assert ops.argsort(x).tolist() == [4, 1, 2, 0, 3]


def test_topk_and_the_rest_replay_in_a_graph(device, rng):
    @mt.capture()
    def function(x):
        return *ops.topk(x, 2, axis=0), ops.cumsum(x), ops.one_hot(x.argmax(1), 3)

    for _ in range(3):
        x = rng.permutation(15).reshape(5, 3)
        values, positions, sums, flags = function(mt.tensor(x, "float32", device))
        assert_equal(values, np.sort(x, 0)[:-3:-1])
        assert_equal(positions, x.argsort(0)[:-3:-1])
        assert_equal(sums, x.cumsum())
        assert_equal(flags, np.eye(3)[x.argmax(1)])


def test_the_edges_of_topk_and_one_hot(device):
    x = mt.tensor([3.0, 1, 2], device=device)
    assert [each.tolist() for each in ops.topk(x, 2, largest=False)] == [[1, 2], [1, 2]]
    assert ops.topk(x, 0)[0].shape == ops.argsort(x[:0]).shape == ops.cumsum(x[:0]).shape == (0,)
    with pytest.raises(mt.Error, match="k must be from 0 to the axis's length, 3; got 4"):
        ops.topk(x, 4)
    with pytest.raises(IndexError, match="id 3 is out of range"):
        ops.one_hot(x.astype("int64"), 3).numpy()


def test_logsumexp_and_softplus(device, dtype, rng):
    values = normal(rng, 3, 4, 5) * 64
    x = mt.tensor(values, dtype, device)
    for axis in (None, 1, (0, 2)):
        assert_close(ops.logsumexp(x, axis), scipy.special.logsumexp(values, axis), dtype)
    assert_close(ops.softplus(x), np.logaddexp(values, 0), dtype)
    edges = mt.tensor([[-np.inf, -np.inf], [np.inf, 0]], dtype, device)
    assert ops.logsumexp(edges, 1, keepdims=True).tolist() == [[-np.inf], [np.inf]]
    assert ops.softplus(x[0, 0, 0] * 0 - 30).item() == pytest.approx(np.exp(-30), rel=1e-2)
