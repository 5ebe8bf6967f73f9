"""Tests for a model of your own: each leaf, the whole, and a short run from the command line."""

import json

import numpy as np
import pytest

import minitorch_ut as mt
from examples import modern_gpt
from examples.modern_gpt import Attend, ModernGPT, Normalize, Route, SquaredReLU
from minitorch_ut.cli.main import main


@pytest.fixture
def rng():
    mt.seed(0)
    return np.random.default_rng(0)


def small_model():
    return ModernGPT(11, depth=2, width=16, heads=2, experts=3)


@pytest.mark.parametrize(
    ("layer", "shapes"),
    [
        (Normalize(), [(2, 5, 8)]),
        (SquaredReLU(), [(2, 5, 8)]),
        (Route(chosen=2), [(2, 5, 3)]),
        (Attend(), [(2, 2, 5, 8)] * 3),
    ],
)
def test_each_leaf(layer, shapes, rng):
    mt.check_layer(layer, *[rng.standard_normal(shape) for shape in shapes])


def test_the_whole_model(rng):
    mt.check_layer(small_model(), rng.integers(11, size=(2, 5)))


def test_the_router_gates_the_best_experts_and_punishes_crowding():
    even = np.log([[[4, 3, 2, 1], [1, 2, 3, 4]]])
    gates, balance = Route(chosen=2).eval()(even)
    np.testing.assert_allclose(gates, [[[0.4, 0.3, 0, 0], [0, 0, 0.3, 0.4]]], rtol=1e-5)
    assert balance.item() == pytest.approx(1)
    assert Route(chosen=2).eval()(even[:, :1])[1].item() == pytest.approx(1.4)


def test_the_cache_gives_the_logits_of_the_whole_sequence(rng):
    model, ids = small_model().eval(), rng.integers(11, size=(2, 6))
    decoder = mt.models.CachedDecoder(model, 6)
    pieces = [decoder(part).numpy() for part in np.split(ids, [3, 4, 5], axis=1)]
    np.testing.assert_allclose(np.hstack(pieces), model(ids)[0], atol=1e-5)


def test_it_trains_and_samples_from_the_command_line(tmp_path, capsys):
    (text := tmp_path / "text.txt").write_text("the quick brown fox\n" * 100)
    model, run = ["--model", f"{modern_gpt.__file__}:build"], tmp_path / "run"
    flags = "--steps 40 --warmup 4 --lr 3e-3 --context 16 --batch 4 --sample-tokens 0".split()
    assert main(["train", *model, "--data", str(text), "--out", str(run), *flags]) == 0
    last = json.loads((run / "metrics.jsonl").read_text().splitlines()[-1])
    assert last["val_loss"] < 0.5

    flags = "--prompt", "the quick", "--temperature", "0", "--max-tokens", "10"
    assert main(["generate", str(run), *model, *flags]) == 0
    assert "the quick brown fox" in capsys.readouterr().out


def test_a_run_resumes_bit_for_bit(tmp_path, rng):
    ids = rng.integers(11, size=(16, 6))

    def fit(folder, stop_at=None):
        mt.seed(0)
        model = small_model()

        def loss(outputs, targets):
            logits, balance = outputs
            value, grad = mt.cross_entropy(logits, targets)
            return value + balance, (grad, mt.ops.ones_like(balance))

        mt.Trainer(
            model,
            mt.AdamW(model.parameters(), 0.01),
            (ids[:, :-1], ids[:, 1:]),
            loss=loss,
            batch_size=2,
            steps=6,
            eval_every=3,
            callback=lambda trainer, _: trainer.step == stop_at and trainer.stop(),
            out=tmp_path / folder,
            progress=False,
        ).fit(resume=True)
        return model.state_dict()

    whole, halfway, resumed = fit("whole"), fit("cut", stop_at=3), fit("cut")
    assert not np.array_equal(whole["skip_gains"], halfway["skip_gains"])
    for name, values in whole.items():
        np.testing.assert_array_equal(resumed[name], values.numpy())
