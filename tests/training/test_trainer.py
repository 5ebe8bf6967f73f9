"""mt.Trainer gives what a loop written by hand gives."""

import functools
import json
import math

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers, ops
from tests.helpers import Scale, assert_close, assert_same_state, metrics

X = np.random.default_rng(0).standard_normal((22, 4))
Y = (X[:, 0] > 0).astype(int)
ACCURACY = {"accuracy": lambda logits, labels: logits.argmax(-1) == labels}


def classifier(device="cpu", dtype="float32"):
    mt.seed(0)
    model = layers.Sequential(layers.Linear(4, 8), layers.ReLU(), layers.Linear(8, 2))
    return model.to(device, dtype)


def trainer_of(model, data=None, optimizer=None, **options):
    usual = {"progress": False} | ({} if "step" in options else {"loss": mt.cross_entropy})
    usual |= {} if "epochs" in options else {"steps": 3}
    data = mt.Batches(X, Y, batch_size=8, seed=0) if data is None else data
    return mt.Trainer(model, optimizer or mt.SGD(model.parameters(), 0.5), data, **usual | options)


def assert_same_weights(first, second, dtype="float32"):
    for x, y in zip(first.parameters(), second.parameters(), strict=True):
        assert_close(x.numpy(), y.numpy(), dtype)


@pytest.mark.parametrize("kind", ["arrays", "tensors"])
def test_it_takes_the_steps_of_a_plain_loop(device, dtype, kind, tmp_path):
    expected, schedule, losses = classifier(device, dtype), mt.warmup_linear(0.5, 6, 2), []
    optimizer, batches = mt.SGD(expected.parameters(), 1), mt.Batches(X, Y, batch_size=8, seed=0)
    for step, (x, y) in enumerate([*batches, *batches]):
        optimizer.lr = schedule(step)
        loss, grad = mt.cross_entropy(expected(x), y)
        expected.backpropagate(grad)
        optimizer.step()
        losses.append(loss.item())
    logits = expected.eval()(X)

    arrays = X, Y
    if kind == "tensors":
        arrays = mt.tensor(X, dtype, device), mt.tensor(Y, device=device)
    options = dict(epochs=2, schedule=schedule, validation=(X, Y), batch_size=8, metrics=ACCURACY)
    data = mt.Batches(*arrays, batch_size=8, seed=0)
    history = trainer_of(model := classifier(device, dtype), data, out=tmp_path, **options).fit()
    assert_same_weights(model, expected, dtype)
    assert metrics(tmp_path) == history
    assert [(x["step"], x["lr"]) for x in history] == [(3, schedule(2)), (6, schedule(5))]
    assert_close([x["train_loss"] for x in history], np.reshape(losses, (2, 3)).mean(1), dtype)
    assert_close(history[-1]["grad_norm"], optimizer.grad_norm.item(), dtype)
    assert_close(history[-1]["val_loss"], mt.cross_entropy(logits, Y)[0].item(), dtype)
    assert history[-1]["val_accuracy"] == np.mean(model.eval()(X).numpy().argmax(-1) == Y)


def test_parts_count_by_their_targets(device):
    """One token of loss ln 2, then three of loss ln 4."""
    logits = np.array([[[0, 0, -100, -100]] * 3, [[0, 0, 0, 0]] * 3], float)
    batch = logits, np.array([[1, -100, -100], [1, 2, 3]])
    model = Scale(np.ones(())).to(device)
    options = dict(steps=1, accumulate=2, validation=[batch])
    (line,) = trainer_of(model, [batch], mt.SGD(model.parameters(), 0), **options).fit()
    assert_close([line["train_loss"], line["val_loss"]], [1.21301] * 2)


def by_hand(outputs, targets):
    error = outputs - targets[:, None]
    return (error * error).mean(), 2 * error / error.size


@pytest.mark.parametrize(
    ("loss", "targets"),
    [
        # The first part has no target.
        (lambda *pair: mt.cross_entropy(*pair, ignore_index=7), np.r_[[7] * 8, Y[8:]]),
        (mt.cross_entropy, np.r_[Y[:10], [-100] * 12]),
        (functools.partial(mt.cross_entropy, weight=np.array([0.01, 0.05])), Y),
        (mt.mse, X[:, :2]),
        (by_hand, X[:, 0]),
    ],
)
def test_accumulating_changes_no_update(device, loss, targets):
    runs = []
    for parts in (1, 3):
        options = dict(loss=loss, accumulate=parts, validation=[(X, targets)])
        (line,) = trainer_of(model := classifier(device), [(X, targets)], **options).fit()
        runs.append((model, [line[name] for name in ("train_loss", "val_loss", "grad_norm")]))
    assert_same_weights(runs[0][0], runs[1][0])
    assert_close(runs[0][1], runs[1][1])


def test_a_step_gives_the_denominator_of_its_own_mean(device):
    def step(x, labels, mask):
        losses, grad = mt.cross_entropy(model(x), labels, reduction="none")
        if model.training:
            model.backpropagate(grad * mask[:, None] / mask.sum())
        return {"loss": (losses * mask).sum() / mask.sum(), "denominator": mask.sum()}

    mask, model = np.arange(len(X)) > 9, classifier(device)
    batches = [(X, Y, mask)]
    (line,) = trainer_of(model, batches, step=step, accumulate=3, validation=batches).fit()
    batches = [(X[mask], Y[mask])]
    (expected,) = trainer_of(plain := classifier(device), batches, validation=batches).fit()
    assert_same_weights(model, plain)
    assert line == pytest.approx(expected, rel=1e-4)


def test_parts_of_a_sum_get_a_warning():
    loss = functools.partial(mt.cross_entropy, reduction="sum")
    trainer_of(classifier(), loss=loss, validation=[(X, Y)]).fit()
    with pytest.warns(UserWarning, match="the loss must be a mean"):
        trainer_of(classifier(), loss=loss, accumulate=2).fit()


class Penalized(mt.Layer):
    """Its second output is the mean square of its first."""

    def __init__(self):
        super().__init__()
        self.linear = layers.Linear(4, 2)

    def forward(self, x, *, gain=1.0):
        y = self.linear(x) * gain
        self.save(y, gain)
        return y, (y * y).mean()

    def backward(self, grad, penalty_grad):
        y, gain = self.saved()
        return self.linear.backward((grad + penalty_grad * 2 * y / y.size) * gain)


def test_several_outputs_as_a_loss_and_as_a_step_with_keywords(device):
    def loss(outputs, labels):
        value, grad = mt.cross_entropy(outputs[0], labels)
        return value + outputs[1], grad, 1.0

    def step(features, labels, gain):
        outputs = second(features, gain=gain)
        value, *grads = loss(outputs, labels)
        if second.training:
            second.backpropagate(*grads)
        return {"loss": value, "penalty": outputs[1]}

    first, second = (mt.seed(0) or Penalized().to(device) for _ in range(2))
    (expected,) = trainer_of(first, [(X, Y)], loss=loss).fit()
    named = [{"features": X, "labels": Y, "gain": 1.0}]
    (line,) = trainer_of(second, named, step=step, accumulate=3, validation=named).fit()
    assert_same_weights(first, second)
    assert_close(line["train_loss"], expected["train_loss"])
    assert_close(line["val_penalty"], first.eval()(X)[1].item())
    assert 0 < line["train_penalty"] < line["train_loss"]


def test_several_optimizers_and_frozen_parameters():
    model = classifier()
    model[0].bias.frozen = True
    before = model.state_dict()
    optimizers = {
        "muon": mt.Muon([model[0].weight], 0.1),
        "optimizer": mt.AdamW([model[0].bias, *model[2].parameters()], 0.2),
    }
    schedule = {"muon": lambda step: step / 8, "optimizer": None}
    (line,) = trainer_of(model, None, optimizers, schedule=schedule, accumulate=2).fit()
    assert (line["muon_lr"], line["lr"]) == (0.25, 0.2)
    assert line["muon_grad_norm"] != line["grad_norm"]
    kept = [name for name, x in model.state_dict().items() if (x == before[name]).all()]
    assert kept == ["0.bias"]


def test_a_step_may_update_for_itself():
    def step(x, y):
        loss, grad = mt.cross_entropy(model(x), y)
        model.backpropagate(grad)
        optimizer.step()
        ema.update()
        return loss

    model, expected = classifier(), classifier()
    optimizer, ema = mt.Adam(model.parameters()), mt.EMA(model)
    trainer_of(model, None, optimizer, step=step, ema=ema).fit()
    trainer_of(expected, None, mt.Adam(expected.parameters())).fit()
    assert_same_state(model.state_dict(), expected.state_dict())
    assert ema.updates.item() == 3
    with pytest.raises(mt.Error, match=r"leave optimizer.step\(\) out"):
        trainer_of(model, None, optimizer, step=step, ema=ema, accumulate=2).fit()


def test_a_callback_adds_metrics_changes_settings_and_stops():
    def step():
        return model.w * 0 + weight

    def callback(trainer, line):
        nonlocal weight
        weight += 1
        line["modes"] = mt.tensor(float(model.training))
        optimizer.lr /= 2
        if trainer.step == 6:
            trainer.stop()

    model, weight = Scale(np.ones(())), 1
    optimizer = mt.SGD(model.parameters(), 1)
    options = dict(step=step, steps=8, eval_every=2, callback=callback, progress=False)
    trainer = mt.Trainer(model, optimizer, **options)
    found = [(x["train_loss"], x["lr"], x["modes"]) for x in trainer.fit()]
    assert found == [(1, 1, 0), (2, 0.5, 0), (3, 0.25, 0)]
    assert (model.training, trainer.fit()[-1]["step"]) == (True, 8)


def test_early_stopping_keeps_the_best(tmp_path):
    scores, weights = [1, 3, 3, math.nan, 2, 9], {}

    def callback(trainer, line):
        line["score"], weights[trainer.step] = scores[trainer.step - 1], model.state_dict()

    options = dict(monitor="score", maximize=True, patience=3, eval_every=1, out=tmp_path, steps=9)
    for _ in range(2):
        trainer = trainer_of(model := classifier(), callback=callback, **options)
        assert [x["score"] for x in trainer.fit(resume=True)] == [1, 3, 3, None, 2]
    assert trainer.best["step"] == 2
    mt.load(model, tmp_path / "best.safetensors")
    assert_same_state(model.state_dict(), weights[2])


def test_evaluating_draws_the_same_noise_and_leaves_training_alone(device):
    def run(**options):
        def step(x, _):
            noise = ops.randn((len(x), 2), device=device)
            loss, grad = mt.mse(model(x), noise)
            if model.training:
                model.backpropagate(grad)
            return loss

        model = classifier(device)
        model[1].eval()
        (trainer := trainer_of(model, step=step, **options)).fit()
        assert [x.training for x in model] == [True, False, True]
        return trainer

    mt.deterministic()
    plain, evaluated = run(), run(validation=[(X, Y)], eval_every=1)
    assert_same_state(plain.model.state_dict(), evaluated.model.state_dict())
    assert evaluated.evaluate() == {"loss": evaluated.history[-1]["val_loss"]}


def test_steps_read_no_value_on_the_host(monkeypatch, at_step):
    monkeypatch.setattr("minitorch_ut.training.progress.SECONDS_BETWEEN_READS", math.inf)
    real = mt.Tensor.numpy
    at_step(1, lambda: monkeypatch.setattr(mt.Tensor, "numpy", None))
    at_step(9, lambda: monkeypatch.setattr(mt.Tensor, "numpy", real))
    assert trainer_of(classifier(), steps=9, schedule=lambda _: 0.1).fit()[0]["step"] == 9


def test_it_shows_a_bar_and_each_evaluation(capsys):
    (line,) = trainer_of(classifier(), progress=True).fit()
    out, err = capsys.readouterr()
    assert out == f"step 3: train_loss {line['train_loss']:.4g}\n"
    assert "3/3" in err


def test_a_gradient_that_is_not_finite_leaves_valid_json(tmp_path):
    def loss(outputs, labels):
        value, grad = mt.cross_entropy(outputs, labels)
        return value, grad * math.inf

    trainer_of(classifier(), loss=loss, out=tmp_path).fit()
    line = json.loads((tmp_path / "metrics.jsonl").read_text(), parse_constant=pytest.fail)
    assert line["grad_norm"] is None


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (dict(loss=None), "either loss="),
        (dict(loss="mse"), "expected a function, got 'mse'"),
        (dict(loss=lambda *pair: mt.cross_entropy(*pair)[0]), "and then a gradient"),
        (dict(step=lambda x, y: (x, y)), "must return the loss as a tensor"),
        (dict(step=print, metrics=ACCURACY), "return the metrics from it"),
        (dict(steps=None), "either steps= or epochs="),
        (dict(accumulate=0), "accumulate must be a positive integer"),
        (dict(data=(X, Y)), "pass batch_size="),
        (dict(batch_size=4), "these are batches"),
        (dict(data=iter([]), epochs=1), r"needs data with a len\(\)"),
        (dict(data=[X]), "for any other batch, pass step="),
        (dict(data=[(X, Y[:2])], accumulate=2), "equally many rows"),
        (dict(validation=iter([])), "make it a list"),
        (dict(validation=[]), "no batch to evaluate"),
        (dict(validation=[(X[:, :3], Y)]), "Linear"),
        (dict(validation=[(X, Y)], metrics=ACCURACY, monitor="accuracy"), "val_accuracy; got"),
        (dict(schedule=0.1), "schedule must be a function"),
        (dict(schedule=lambda _: -1), "rate must be a number of 0 or more"),
        (dict(optimizer=mt.SGD([mt.Parameter(1.0)], 1)), "not the model's"),
        (dict(optimizer="adam"), "expected an optimizer"),
        (dict(tensorboard=True, out=None), "tensorboard needs out="),
        (dict(loss=functools.partial(mt.cross_entropy, denominator=1e-45)), "not finite by step"),
    ],
)
def test_bad_input_is_named_and_writes_nothing(options, message, tmp_path):
    with pytest.raises(mt.Error, match=message):
        trainer_of(classifier(), **{"out": tmp_path} | options).fit()
    assert list(tmp_path.iterdir()) == []
