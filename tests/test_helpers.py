"""The comparisons that the other tests rest on must fail on planted faults."""

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import ops
from tests.helpers import assert_close, assert_rounded_once, normal


def bfloat16(values):
    return mt.tensor(values, "bfloat16")


def assert_fails(compare, *arguments, **options):
    with pytest.raises(AssertionError, match="times over its allowance"):
        compare(*arguments, **options)


@pytest.mark.parametrize("shape", [(1, 200), (2, 17001), (300, 130), (2000, 10)])
@pytest.mark.parametrize("factor", [0, 0.9, -1])
def test_a_loss_gradient_that_is_wrong_off_its_targets(rng, shape, factor):
    logits, targets = normal(rng, *shape), rng.integers(shape[1], size=shape[0])
    expected = mt.cross_entropy(mt.tensor(logits, "float64"), targets)[1].numpy()
    assert_close(bfloat16(expected), expected, "bfloat16")
    wrong = np.where(expected > 0, expected * factor, expected)
    assert_fails(assert_close, bfloat16(wrong), expected, "bfloat16")


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
def test_one_large_element_hides_no_other(rng, dtype):
    expected = normal(rng, 8, 50)
    expected[0, 0] = 1e15
    wrong = expected.copy()
    wrong[0, -1] += 1
    assert_fails(assert_close, wrong, expected, dtype)


def test_small_elements_count_where_nothing_cancels():
    expected = np.exp(-np.arange(30.0))
    flushed = expected * (expected > 1e-9)
    assert_fails(assert_close, flushed, expected, terms=0)
    assert_close(flushed, expected, terms=1)


def test_bfloat16_that_is_truncated_or_rounded_twice(rng):
    a, b = rng.standard_normal((2, 1000), np.float32)
    exact = a.astype(np.float64) + b
    assert_rounded_once(bfloat16(a + b), exact)
    truncated = ((a + b).view(np.uint32) & 0xFFFF0000).view(np.float32)
    assert_fails(assert_rounded_once, bfloat16(truncated), exact)
    assert_fails(assert_rounded_once, bfloat16(bfloat16(a).numpy() + b), exact)


def test_a_float32_accumulator_that_passed_through_bfloat16(rng):
    rows = normal(rng, 100, 20)
    total = bfloat16(rows).astype("float32").sum(0)
    assert_rounded_once(total, rows.sum(0))
    assert_fails(assert_rounded_once, total.astype("bfloat16").astype("float32"), rows.sum(0))


@pytest.mark.parametrize(
    ("actual", "expected"),
    [(np.nan, 1), (1, np.nan), (np.inf, 1), (1e300, np.inf), (-np.inf, np.inf), (1e-20, 0)],
)
def test_values_that_must_be_matched_exactly(actual, expected):
    assert_close([expected], [expected])
    assert_fails(assert_close, actual, expected, "bfloat16")


def test_a_failure_says_where_and_by_how_much():
    with pytest.raises(AssertionError, match=r"^5 times over .* \(1,\) is 2.2, .* 1 of 2 elements"):
        assert_close([1, 2.2], [1, 2], "bfloat16")
    with pytest.raises(AssertionError, match=r"shape \(2, 1\), expected \(2,\)"):
        assert_close(ops.ones((2, 1)), [1, 1])
