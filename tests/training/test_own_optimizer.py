import math
import pickle

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers, ops
from tests.helpers import Scale, assert_close, assert_same_state, normal, training_step


class Lion(mt.Optimizer):
    def update(self, weight, grad, momentum, *, lr=1e-4, betas=(0.9, 0.99), weight_decay=0.0):
        direction = ops.sign(betas[0] * momentum + (1 - betas[0]) * grad)
        weight = weight - lr * (direction + weight_decay * weight)
        return weight, betas[1] * momentum + (1 - betas[1]) * grad


class OwnAdamW(mt.Optimizer):
    """In place, as it would be written for PyTorch."""

    def update(self, weight, grad, mean, square, *, lr, step, weight_decay=0.01):
        mean += 0.1 * (grad - mean)
        square += 0.001 * (grad * grad - square)
        weight *= 1 - lr * weight_decay
        weight -= lr * mean / (1 - 0.9**step) / (ops.sqrt(square / (1 - 0.999**step)) + 1e-8)
        return weight, mean, square


class ByRows(mt.Optimizer):
    def moment_shapes(self, shape):
        return [(*shape[:-1], 1)]

    def update(self, weight, grad, squares, *, lr):
        squares = squares + (grad * grad).sum(-1, keepdims=True)
        return weight - lr * grad / ops.sqrt(squares + 1e-8), squares


def mlp(device="cpu", dtype="float32", classes=3):
    model = layers.Sequential(layers.Linear(5, 7), layers.Tanh(), layers.Linear(7, classes))
    return model.to(device, dtype)


def test_lion_follows_its_formula_under_capture(device, dtype, rng):
    expected, momentum = normal(rng, 3, 5), 0
    w = Scale(expected).to(device, dtype).w
    optimizer, traces = Lion([w, w], weight_decay=0.5), []

    @mt.capture(optimizer)
    def step(grad):
        traces.append(1)
        w.accumulate(grad)
        optimizer.step()

    for optimizer.lr in (1e-3, 2e-3, 0.0, 1e-4):
        step(grad := normal(rng, 3, 5))
        expected = expected - optimizer.lr * (np.sign(0.9 * momentum + 0.1 * grad) + 0.5 * expected)
        momentum = 0.99 * momentum + 0.01 * grad
    assert_close(w, expected)
    assert_close(w * 1, expected, dtype)
    assert (len(traces), w.grad.any().item()) == (1, False)


@pytest.mark.parametrize("captured", [False, True])
def test_an_adamw_of_ones_own_equals_ours(device, rng, captured):
    """With groups, both kinds of clipping, skipped steps, freezing and a setting that changes."""
    start, grads, found = normal(rng, 3, 4, 5), normal(rng, 7, 3, 4, 5), []
    grads[0, 0, 0, 0], grads[3, 1, 1, 1] = math.nan, math.inf
    for kind in (mt.AdamW, OwnAdamW):
        trained = [Scale(x).to(device).w for x in start]
        groups = [{"params": trained[:2]}, {"params": trained[2], "lr": 0.3, "weight_decay": 0}]
        optimizer = kind(groups, 0.1, clip_norm=5.0, clip_value=1.0)

        def step(grads, trained=trained, optimizer=optimizer):
            for w, grad in zip(trained, grads, strict=True):
                w.accumulate(grad)
            optimizer.step()

        step = mt.capture(optimizer)(step) if captured else step
        for count, each in enumerate(grads):
            trained[0].frozen, optimizer.weight_decay = count in (1, 2), 0.1 * (count > 2)
            step(each)
        assert optimizer.skipped_steps == 2
        found.append([*trained, *optimizer.state_dict().values()])
    for own, ours in zip(*found[::-1], strict=True):
        assert_close(own, ours)


@pytest.mark.parametrize("kind", [Lion, ByRows])
def test_it_resumes_bit_for_bit(device, dtype, rng, tmp_path, kind):
    mt.deterministic()
    batches = [(normal(rng, 6, 5), rng.integers(3, size=6)) for _ in range(6)]

    def start():
        model = mlp(device, dtype)
        optimizer = kind(model.parameters(), 0.01, clip_norm=0.5)
        return model, optimizer, mt.capture(model, optimizer)(training_step(model, optimizer))

    model, optimizer, step = start()
    for count, batch in enumerate(batches):
        if count == 3:
            optimizer.lr = 0.02
            mt.save(model, tmp_path / "model")
            mt.save(optimizer, tmp_path / "optimizer")
        step(*batch)
    resumed, resumed_optimizer, step = start()
    mt.load(resumed, tmp_path / "model")
    mt.load(resumed_optimizer, tmp_path / "optimizer")
    for batch in batches[3:]:
        step(*batch)
    assert_same_state(resumed.state_dict(), model.state_dict())
    assert_same_state(resumed_optimizer.state_dict(), optimizer.state_dict())


@pytest.mark.parametrize("kind", [Lion, OwnAdamW])
def test_each_parameters_update_is_one_kernel(device, dtype, kind):
    if device == "metal":
        pytest.skip("mx.compile does the fusing")
    trained = [Scale(np.ones(shape)).to(device, dtype).w for shape in ((300, 301), (70001,))]
    optimizer = kind(trained, 0.1, clip_norm=1.0)
    step = mt.capture(optimizer)(optimizer.step)
    step()
    kernels = mt.explain(step).kernels
    assert len([x for x in kernels if x.bytes > 10000 and x.name.startswith("generated")]) == 2


def test_its_state_moves_and_pickles(device):
    layer = Scale(np.zeros((2, 2)))
    optimizer = ByRows(layer.parameters(), 1.0)
    layer.w.accumulate(np.array([[3, 4], [0, 1.0]]))
    optimizer.step()
    layer, optimizer = pickle.loads(pickle.dumps((layer, optimizer)))
    layer.to(device, "bfloat16").w.accumulate(np.array([[0, 12], [0, 0.0]]))
    optimizer.step()
    assert_close(layer.w, [[-0.6, -0.8 - 12 / 13], [0, -1]])


def test_loading_without_strictness_starts_a_new_head_afresh(rng):
    model = mlp()
    optimizer = mt.AdamW(model.parameters(), 0.5)
    training_step(model, optimizer)(normal(rng, 2, 5), np.arange(2))
    state, other = optimizer.state_dict(), mt.AdamW(mlp(classes=4).parameters())
    mismatched = [f"moments.{i}.{j}" for i in (2, 3) for j in (0, 1)]
    assert other.load_state_dict(state, strict=False) == ([], [], mismatched)
    kept = {name: x for name, x in state.items() if name not in mismatched}
    assert_same_state(other.state_dict(), kept | {"counts": [1, 1, 0, 0, 0]})

    shorter = mt.AdamW(model.parameters()[1:])
    assert shorter.load_state_dict(state, strict=False) == ([], [*state][2:], ["counts"])
    assert_same_state(shorter.state_dict(), {"lr": 0.5, "counts": [0] * 4})


def rule(update, **more):
    return type("Own", (mt.Optimizer,), {"update": update, **more})


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda w: mt.Optimizer(w, 0.1), "has no update"),
        (lambda w: Lion(w, beta=0.5), "no setting 'beta'; it has lr, betas, weight_decay"),
        (lambda w: Lion([{"params": w, "beta": 0.5}]), "a group has .*'betas'"),
        (lambda w: ByRows(w), "pass lr="),
        (lambda w: rule(lambda _, w, g, lr: w)(w, 0.1), r"after a bare \*"),
        (lambda w: rule(lambda _, w, g, beta=0.9, *, lr: w)(w, 0.1), r"after a bare \*"),
        (lambda w: rule(lambda _, w, g, *, lr, **more: w)(w, 0.1), r"after a bare \*"),
        (lambda w: rule(lambda _, w, g, *, lr, beta: w)(w, 0.1), "pass beta="),
        (lambda w: rule(lambda _, w, g, *, lr: w, lr=0.1)(w, 0.1), "Own.lr already has a meaning"),
        (lambda w: rule(lambda _, w, g, *, lr: None)(w, 0.1), r"shapes \(2,\); got None"),
        (lambda w: rule(lambda _, w, g, m, *, lr: w)(w, 0.1), r"each new moment.*got \(2,\)"),
        (lambda w: rule(lambda _, w, g, m, *, lr: (w, g.sum()))(w, 0.1), r"got \(2,\), \(\)"),
        (lambda w: rule(Lion.update, moment_shapes=lambda *_: [])(w), "each of .'momentum'"),
    ],
)
def test_mistakes_name_their_cause(make, message):
    w = mt.Parameter([1.0, 2.0])
    with pytest.raises(mt.Error, match=message):
        make([w]).step()
    assert w.tolist() == [1, 2]


def test_an_update_that_a_built_in_kernel_would_ignore_gets_a_warning():
    with pytest.warns(UserWarning, match="never calls its update"):
        type("Own", (mt.AdamW,), {"update": Lion.update})([mt.Parameter(1.0)])
