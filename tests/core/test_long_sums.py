"""Sums of so many terms of one sign that one float32 total would be off by a thousandth."""

import math

import numpy as np
import pytest
import scipy.special

import minitorch_ut as mt
from minitorch_ut import layers, ops
from minitorch_ut.backends.composite.sums import sum_in_runs
from tests.helpers import assert_close, assert_equal, assert_rounded_once

# A prime, so that no run or vector divides it. bfloat16 holds the values exactly.
LONG, TENTH = 300_007, 205 / 2048
ROW = np.array([1, 2, -4]) * TENTH


def assert_sum(actual, expected):
    """Within 1e-4, since a GPU's thousand blocks add their parts one after another."""
    assert_rounded_once(actual, expected, terms=5 * np.abs(expected))


def repeated(row, dtype, device):
    return mt.tensor(row, dtype, device).broadcast_to((LONG, len(row))).copy()


@pytest.mark.parametrize("axes", [(), (0,), (1,), (2,), (0, 2), (2, 1), (0, 1, 2)])
@pytest.mark.parametrize("shape", [(9, 4, 70), (64, 3, 1), (0, 9, 9), (3, 3, 3)])
def test_runs_take_each_term_once(rng, shape, axes):
    x = rng.integers(1000, size=shape)[::-1]
    assert_equal(sum_in_runs(x, axes, 4), x.sum(axes, keepdims=True))


def test_the_mean_of_each_channel_of_many_images(device, rng):
    images = rng.integers(256, size=(400, 32, 32, 3), dtype=np.uint8)
    x = mt.tensor(images, device=device)
    assert_sum(x.mean((0, 1, 2)), images.mean((0, 1, 2)))
    assert_sum(x.var((0, 1, 2)), images.var((0, 1, 2)))
    assert_equal(x.sum((0, 1, 2)), images.sum((0, 1, 2)))
    assert_sum((x > 9).mean((0, 1, 2)), (images > 9).mean((0, 1, 2)))


@pytest.mark.parametrize(
    ("shape", "view", "axis"),
    [
        ((LONG,), lambda x: x, None),
        ((LONG, 3), lambda x: x, 0),
        ((LONG, 3), lambda x: x.T, 1),
        ((LONG, 3), lambda x: x[::-1, :2], None),
        ((2, LONG), lambda x: x, 1),
        ((2, LONG, 2), lambda x: x, 1),
        ((601, 2, 503), lambda x: x, (0, 2)),
        ((70, 65, 67, 2), lambda x: x, (0, 1, 2)),
    ],
)
def test_reductions_along_any_axes(device, dtype, shape, view, axis):
    values = (1 + np.arange(shape[-1]) % 2) * np.full(shape, TENTH)
    x, values = view(mt.tensor(values, dtype, device)), view(values)
    assert_sum(x.sum(axis), values.sum(axis))
    assert_sum(x.mean(axis), values.mean(axis))


def test_the_reductions_made_of_sums(device, dtype):
    values = np.tile(ROW, (LONG, 1))
    values[::5] = 1
    x = mt.tensor(values, dtype, device)
    assert_sum(x.var(0), values.var(0))
    assert_sum(x.sum_to((3,)), values.sum(0))
    assert_sum(ops.logsumexp(x, 0), scipy.special.logsumexp(values, 0))
    assert_sum(ops.cumsum(x, 0), values.cumsum(0))
    assert_sum(layers.GlobalAvgPool().to(device, dtype)(x.T[None]), values.mean(0)[None])


@pytest.mark.parametrize("dtype", ["float64"])
def test_float64_keeps_its_own_precision(device, dtype):
    x = ops.full((2, 1), 0.1, dtype, device).broadcast_to((2, 8 * LONG)).T.copy()
    assert_close(x.sum(0), [math.fsum([0.1] * 8) * LONG] * 2, dtype)


def test_a_replay_sums_its_new_input(device):
    total = mt.capture()(lambda x: x.sum(0))
    for factor in (1, 2, 4):
        assert_sum(total(repeated(ROW * factor, "float32", device)), ROW * factor * LONG)


def test_many_rows_added_to_one(device, dtype):
    ids, table = np.arange(LONG) % 100 // 99 * 2, ops.ones((4, 3), device=device)
    add = mt.capture(table)(lambda rows, ids: ops.embedding_backward(rows, ids, table))
    for calls in (1, 2, 3):
        add(repeated(ROW, dtype, device), ids)
        assert_sum(table, 1 + calls * np.bincount(ids, minlength=4)[:, None] * ROW)
    for bad in (4, -1):
        ids[-1] = bad
        with pytest.raises(IndexError, match=f"index {bad} is out of range; expected 0 to 3"):
            ops.scatter_add(table, ids, 1.0).numpy()


@pytest.mark.parametrize("activation", [None, "relu"])
def test_the_gradient_of_a_bias(device, dtype, activation):
    x, total = ops.ones((LONG, 1), dtype, device), ops.zeros(3, device=device)
    _, saved = ops.linear(x, ops.ones((1, 3), dtype, device), activation=activation)
    ops.linear_backward(repeated(ROW, dtype, device), saved, bias_grad=total, input_grad=False)
    assert_sum(total, ROW * LONG)


def test_the_gradients_of_a_layer_norm(device, dtype):
    layer, row = layers.LayerNorm(3).to(device, dtype), np.array([1.0, 2, 7])
    layer(repeated(row, dtype, device))
    layer.backward(repeated(ROW, dtype, device))
    assert_sum(layer.bias.grad, ROW * LONG)
    assert_sum(layer.weight.grad, ROW * LONG * (row - row.mean()) / np.sqrt(row.var() + 1e-5))


def test_the_statistics_and_gradients_of_a_batch_norm(device, dtype):
    layer, x = layers.BatchNorm1d(3, momentum=1).to(device, dtype), np.tile(ROW, (LONG, 1))
    x[::5] = 1
    layer(x)
    layer.backward(x)
    # Kernels sum the distances from the first row.
    assert_close(layer.running_mean, x.mean(0), terms=5 * (1 - x[1]))
    assert_close(layer.running_var, x.var(0, ddof=1), terms=5 * (1 - x[1]) ** 2)
    assert_sum(layer.bias.grad, x.sum(0))
    assert_sum(layer.weight.grad, LONG * x.var(0) / np.sqrt(x.var(0) + 1e-5))


@pytest.mark.parametrize("make", [layers.Softmax, layers.LogSoftmax, layers.LayerNorm])
def test_a_very_wide_row(device, make):
    x, grad = np.full((2, 1, 4 * LONG), TENTH)
    x[:, ::1000], grad[:, 1::2] = 3, 0.75

    def run(*place):
        layer = (make(x.size) if make is layers.LayerNorm else make()).to(*place)
        return layer(x), layer.backward(grad)

    for result, expected in zip(run(device), run("cpu", "float64"), strict=True):
        # Some elements are the small difference of two terms.
        assert_close(result, expected, terms=10 * (np.abs(expected) + np.abs(expected).mean()))


def test_the_average_of_a_very_large_window(device, dtype):
    x = repeated(ROW, dtype, device).T[None]
    assert_sum(ops.avg_pool2d(x[:, :, None], (1, LONG))[0].reshape(3), ROW)
    square = x[:, :, : 547**2].reshape(1, 3, 547, 547)
    assert_sum(ops.avg_pool2d(square, 547)[0].reshape(3), ROW)


def test_losses_over_many_rows(device, dtype):
    x, zeros = repeated(ROW, dtype, device), ops.zeros((LONG, 3), dtype, device)
    loss, _ = mt.cross_entropy(x, np.zeros(LONG, int))
    assert_sum(loss, scipy.special.logsumexp(ROW) - ROW[0])
    assert_sum(mt.mse(x, zeros)[0], np.mean(ROW**2))
    assert_sum(mt.l1(x, zeros)[0], np.mean(abs(ROW)))
    assert_sum(mt.huber(x, zeros)[0], np.mean(ROW**2) / 2)
    assert_sum(mt.binary_cross_entropy_with_logits(x, zeros)[0], np.logaddexp(0, ROW).mean())


def test_a_loss_over_many_classes(device, dtype):
    logits = np.full((1, 4 * LONG), TENTH)
    logits[0, 0] = 12
    loss, grad = mt.cross_entropy(mt.tensor(logits, dtype, device), [1])
    assert_sum(loss, scipy.special.logsumexp(logits) - TENTH)
    assert_sum(grad, scipy.special.softmax(logits) - np.eye(1, logits.size, 1))


def test_the_norm_of_a_long_gradient(device):
    w = mt.Parameter(ops.zeros((LONG, 3), device=device))
    w.accumulate(repeated(ROW, "float32", device))
    mt.SGD([w], 1.0, clip_norm=1.0).step()
    assert_sum(w[0], -ROW / np.sqrt(LONG * (ROW**2).sum()))


@pytest.mark.parametrize("width", [4, 768, 3000, 20000])
def test_a_small_spread_around_a_large_mean(device, width):
    x = np.tile(40000.0 + np.arange(4), (2, width // 4))
    expected = np.tile([-1.341635, -0.447212, 0.447212, 1.341635], (2, width // 4))
    assert_close(layers.LayerNorm(width).to(device)(x), expected)
    assert_close(layers.BatchNorm1d(2).to(device)(x.T), expected.T)
    assert_close(mt.tensor(x.T, "float32", device).var(0), [1.25, 1.25])


def test_a_variance_does_not_count_its_means_rounding(device):
    values = np.tile([[1e6 + 1 / 16], [1e6 + 5 / 16], [1e6 + 6 / 16]], (999, 2))
    assert_close(mt.tensor(values, "float32", device).var(0), values.var(0))
