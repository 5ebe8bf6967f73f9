import copy
import math

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers
from tests.helpers import Scale, assert_close, normal


def weights(device, *values, dtype="float32"):
    return [Scale(value).to(device, dtype).w for value in values]


def test_a_shared_parameter_is_stepped_and_counted_once(device):
    (w,) = weights(device, 1.0)
    w.accumulate(1.0)
    mt.SGD([w, w], 0.1, clip_norm=1.2).step()
    assert (w.item(), w.grad.item()) == (pytest.approx(0.9), 0)


def test_updates_are_not_lost_to_rounding(device):
    (w,) = weights(device, 1.0, dtype="bfloat16")
    optimizer = mt.SGD([w], 1e-3)
    for _ in range(100):
        w.accumulate(1.0)
        optimizer.step()
    assert w.item() == pytest.approx(0.9, abs=1e-5)
    assert (w * 1).item() == 0.8984375


def test_momentum_and_decay(device):
    (w,) = weights(device, 1.0)
    optimizer = mt.SGD([w], 0.1, momentum=0.5, weight_decay=1.0)
    for _ in range(2):
        w.accumulate(1.0)
        optimizer.step()
    assert w.item() == pytest.approx(1 - 0.1 * 2 - 0.1 * (0.5 * 2 + 1.8))


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("betas", [(0.9, 0.999), (0, 0)])
def test_adamw_follows_its_formula(device, rng, dtype, betas):
    expected, mean, square = normal(rng, 9), 0, 0
    (w,) = weights(device, expected, dtype=dtype)
    optimizer = mt.AdamW([w], 0.1, betas, weight_decay=0.2)
    for step in range(1, 6):
        grad = normal(rng, 9)
        w.accumulate(grad)
        optimizer.step()
        mean = betas[0] * mean + (1 - betas[0]) * grad
        square = betas[1] * square + (1 - betas[1]) * grad**2
        deviation = np.sqrt(square / (1 - betas[1] ** step)) + 1e-8
        expected = expected * 0.98 - 0.1 * mean / (1 - betas[0] ** step) / deviation
    assert_close(w, expected, dtype)


def test_clipping_spans_groups_and_their_rates_keep_their_ratio(device):
    a, b = weights(device, 0.0, 0.0)
    optimizer = mt.SGD([{"params": [a]}, {"params": b, "lr": 0.2}], 0.1, clip_norm=1.0)
    optimizer.lr = 1.0
    a.accumulate(3.0)
    b.accumulate(4.0)
    optimizer.step()
    assert_close([a, b], [-0.6, -1.6])


@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_a_step_that_is_not_finite_is_skipped_and_counted(device, bad):
    a, b = weights(device, 0.0, 0.0)
    optimizer = mt.AdamW([a, b], 0.1)
    for gradient in (bad, 1.0):
        a.accumulate(1.0)
        b.accumulate(gradient)
        optimizer.step()
    assert optimizer.skipped_steps == 1
    assert_close([a, b], [-0.1, -0.1])


@pytest.mark.parametrize("dtype", ["float64", "float32", "bfloat16"])
@pytest.mark.parametrize("captured", [False, True])
def test_the_gradient_norm_is_that_before_clipping(device, dtype, captured):
    a, b = weights(device, 0.0, 0.0, dtype=dtype)
    optimizer = mt.SGD([a, b], 0.1, clip_norm=1.0)

    def step(scale):
        a.accumulate(scale * 3)
        b.accumulate(scale * 4)
        optimizer.step()
        return optimizer.grad_norm

    step = mt.capture(optimizer)(step) if captured else step
    norms = [optimizer.grad_norm, *map(step, (1.0, 2.0, math.inf, 3.0)), optimizer.grad_norm]
    assert_close(norms, [0, 5, 10, math.inf, 15, 15])
    assert {(x.device, str(x.dtype), x.shape) for x in norms} == {(a.device, "float32", ())}
    assert optimizer.state_dict().keys() == {"lr", "counts"}


def test_a_parameter_unfrozen_later_starts_its_own_count(device):
    a, b = weights(device, 0.0, 1.0)
    optimizer = mt.AdamW([a, b], 0.1, weight_decay=0.5)
    for b.frozen in [True] * 9 + [False]:
        assert b.item() == 1
        a.accumulate(1.0)
        b.accumulate(1.0)
        optimizer.step()
    assert b.item() == pytest.approx(1 - 0.1 * 1.5)


def test_moments_follow_the_model_and_are_deep_copied(device):
    layer = Scale(0.0)
    optimizer = mt.SGD(layer.parameters(), 1.0, momentum=0.5)
    layer.w.accumulate(1.0)
    optimizer.step()
    twin, twin_optimizer = copy.deepcopy((layer, optimizer))
    layer.to(device, "bfloat16")
    optimizer.step()
    twin_optimizer.step()
    assert (layer.w.item(), twin.w.item()) == (-1.5, -1.5)


@pytest.mark.parametrize("owner", ["model", "optimizer"])
def test_a_call_without_its_backward_stops_the_step(owner):
    model, other = layers.Sequential(layers.Linear(2, 2), layers.ReLU()), Scale(1.0)
    optimizer = mt.SGD(model.parameters(), 0.1)
    other(model(np.ones(2)))
    with pytest.raises(mt.Error, match=r"Sequential has a call without its backward.*zero_grad"):
        optimizer.step()
    (model if owner == "model" else optimizer).zero_grad()
    optimizer.step()
    assert other.backward(np.ones(2)).shape == (2,)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda w: mt.SGD([], 0.1), "no parameters"),
        (lambda w: mt.SGD(Scale(1.0), 0.1), r"model.parameters\(\)"),
        (lambda w: mt.SGD([w * 1], 0.1), "expected mt.Parameters"),
        (lambda w: mt.SGD([w], -1), "lr must be a number of 0 or more"),
        (lambda w: mt.SGD([w], math.nan), "lr must be a number"),
        (lambda w: mt.SGD([{"params": [w]}, {"params": [w]}], 0.1), "more than one group"),
        (lambda w: mt.SGD([{"params": [w], "decay": 1}], 0.1), "got .*'decay'"),
        (lambda w: mt.AdamW([w], betas=(0.9, 1)), "two numbers below 1"),
        (lambda w: mt.AdamW([w], clip_norm=0), "clip_norm must be more than 0"),
        (lambda w: mt.SGD([w, Scale(1.0).to(dtype="float64").w], 0.1).step(), "in one place"),
    ],
)
def test_mistakes_name_their_cause(mistake, message):
    with pytest.raises(mt.Error, match=message):
        mistake(mt.Parameter(1.0))


def test_warmup_cosine():
    rate = mt.warmup_cosine(1.0, 110, warmup=10, min_lr=0.1)
    assert_close([rate(step) for step in (0, 9, 10, 60, 110, 999)], [0.1, 1, 1, 0.55, 0.1, 0.1])
    assert mt.warmup_cosine(1.0, 5, warmup=5)(4) == 1


@pytest.mark.parametrize("make", [mt.SGD, mt.Adam, mt.Muon])
def test_clamping_equals_clamping_by_hand(device, rng, make):
    grads, results = normal(rng, 3, 4, 5), []
    for options, limit in (({"clip_value": 0.5}, np.inf), ({}, 0.5)):
        (w,) = weights(device, np.ones((4, 5)))
        optimizer = make([w], 0.1, **options)
        for grad in grads:
            w.accumulate(grad.clip(-limit, limit))
            optimizer.step()
        results.append(w)
    assert_close(*results)


@pytest.mark.parametrize("shape", [(8, 24), (24, 8)])
def test_muon_steps_along_the_nearest_orthogonal_matrix(device, dtype, rng, shape):
    trained, grads = weights(device, *np.zeros((2, *shape)), dtype=dtype), normal(rng, 2, *shape)
    optimizer = mt.Muon(trained, 1.0, weight_decay=0)

    @mt.capture(optimizer)
    def step(grads):
        for w, grad in zip(trained, grads, strict=True):
            w.accumulate(grad)
        optimizer.step()

    for given in (grads * np.nan, grads * np.inf, grads):
        step(given)
    assert optimizer.skipped_steps == 2
    for w, grad in zip(trained, grads, strict=True):
        left, _, right = np.linalg.svd(grad, full_matrices=False)
        turned = -left.T @ w.numpy() @ right.T / max(1, shape[1] / shape[0]) ** 0.5
        assert abs(turned - 0.93 * np.eye(8)).max() < 0.3
        assert not w.grad.any()
    with pytest.raises(mt.Error, match=r"trains matrices, but got a parameter of shape \(2,\)"):
        mt.Muon(layers.Linear(3, 2).parameters())


def test_the_weight_average(device, dtype, tmp_path):
    model = layers.Sequential(Scale(0.0), layers.BatchNorm1d(1)).to(device, dtype)
    average = mt.EMA(model, decay=0.75)
    update = mt.capture(average)(average.update)
    for value in (8.0, 4.0, 3.0 + 2**-10):
        model[0].w.assign(value)
        model[1].running_mean.assign(value)
        update()
    mt.save(average, tmp_path / "file")
    mt.load(average := mt.EMA(model), tmp_path / "file")
    assert average.module[0].w.item() == 6 + 2**-12
    assert average.module[1].running_mean.item() == 3 + 2**-10
    assert (average.updates.item(), average.module.training) == (3, False)


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        (mt.warmup_constant(4), [4] * 8),
        (mt.warmup_constant(4, warmup=4), [1, 2, 3, 4, 4, 4, 4, 4]),
        (mt.warmup_linear(6, 6, warmup=2, min_lr=2), [3, 6, 6, 5, 4, 3, 2, 2]),
        (mt.warmup_stable_decay(6, 6, warmup=2, decay=3), [3, 6, 6, 6, 4, 2, 0, 0]),
        (mt.warmup_stable_decay(6, 10), [6] * 9 + [3, 0]),
    ],
)
def test_the_other_schedules(schedule, rates):
    assert list(map(schedule, range(len(rates)))) == pytest.approx(rates)
