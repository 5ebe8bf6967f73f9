"""A Trainer's folder: stopping, and continuing exactly."""

import itertools
import signal
import sys

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers, ops
from minitorch_ut.core import checkpoint
from tests.helpers import assert_close, assert_same_state, metrics

X = np.random.default_rng(0).standard_normal((22, 4))


@pytest.fixture(autouse=True)
def _in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Counted:
    """Batches in a few sizes, with a state of its own."""

    count = 0

    def __iter__(self):
        while True:
            self.count += 1
            yield X[self.count :][: 6 + self.count % 2 * 2]

    def state_dict(self):
        return {"count": self.count}

    def load_state_dict(self, state):
        self.count = state["count"]


class Shuffled:
    """It has no state to give."""

    def __init__(self, seed=0):
        self.generator = np.random.default_rng(seed)

    def __iter__(self):
        return iter(np.split(self.generator.permutation(X)[:16], 2))


DATA = {
    "arrays": lambda: mt.Batches(X, batch_size=8),
    "stateful": Counted,
    "stateless": Shuffled,
    "iterator": lambda: (X[i : i + 8] for i in itertools.count()),
}


def denoiser(out, data="arrays", device="cpu", seed=0, **options):
    def step(x):
        noise = ops.randn(x.shape, device=device)
        loss, grad = mt.mse(model(x + noise), noise)
        if model.training:
            model.backpropagate(grad)
        return {"loss": loss, "noise": noise}

    mt.seed(seed)
    model = layers.Sequential(layers.Linear(4, 4), layers.Dropout(0.1), layers.BatchNorm1d(4))
    optimizer = mt.AdamW(model.to(device).parameters())
    usual = dict(step=step, steps=7, eval_every=2, validation=[X[:8]], progress=False, out=out)
    usual |= dict(schedule=mt.warmup_cosine(0.1, 7), ema=mt.EMA(model, 0.5))
    return mt.Trainer(model, optimizer, DATA.get(data, data)(), **usual | options)


def assert_same_run(first, second):
    assert_same_state(*(checkpoint.read(x / checkpoint.LATEST).tensors for x in (first, second)))
    assert metrics(first) == metrics(second)


@pytest.mark.parametrize("data", DATA)
@pytest.mark.parametrize("step", [2, 3, 5])
def test_ctrl_c_saves_and_another_trainer_resumes(device, data, step, at_step, tmp_path):
    mt.deterministic()
    whole = denoiser("whole", data, device).fit()
    at_step(step, lambda: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        denoiser("parts", data, device).fit()
    resumed = denoiser("parts", data, device, seed=1).fit(resume=True)
    if device == "metal":
        assert_close(*([x["val_loss"] for x in each] for each in (resumed, whole)))
    else:
        assert_same_run(tmp_path / "whole", tmp_path / "parts")


@pytest.mark.parametrize("resume", [False, True])
@pytest.mark.parametrize("data", ["arrays", "iterator"])
def test_the_same_trainer_goes_on_after_sigterm(data, resume, at_step, tmp_path):
    denoiser("whole", data).fit()
    trainer, before = denoiser("parts", data), signal.getsignal(signal.SIGTERM)
    at_step(3, lambda: signal.raise_signal(signal.SIGTERM))
    with pytest.raises(SystemExit, match="143"):
        trainer.fit()
    assert (trainer.step, signal.getsignal(signal.SIGTERM)) == (3, before)
    trainer.fit(resume=resume)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_a_finished_run_goes_on_with_more_steps(tmp_path):
    denoiser("whole").fit()
    denoiser("parts", steps=4).fit()
    denoiser("parts").fit(resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_a_callback_that_raises_loses_no_step(tmp_path):
    denoiser("whole").fit()
    with pytest.raises(ZeroDivisionError):
        denoiser("parts", callback=lambda trainer, _: 1 / (trainer.step - 4)).fit()
    (trainer := denoiser("parts")).load("parts/latest.safetensors")
    assert trainer.step == 4
    trainer.fit(resume=True)
    assert_same_run(tmp_path / "whole", tmp_path / "parts")


def test_data_that_ends_is_an_error_after_a_checkpoint():
    with pytest.raises(mt.Error, match="data has no more batches"):
        denoiser("run", lambda: iter([X[:8]] * 3)).fit()
    (trainer := denoiser("run", lambda: [X[:8]])).load("run/latest.safetensors")
    assert trainer.step == 3


def test_what_cannot_resume_exactly_says_so():
    denoiser("run", "stateless", steps=2).fit()
    with pytest.warns(UserWarning, match="does not resume exactly"):
        denoiser("run", lambda: Shuffled(1), steps=2).fit(resume=True)
    denoiser("run", steps=2).fit(overwrite=True)
    for options, message in [
        (dict(data=lambda: mt.Batches(X, batch_size=6)), "another batch_size"),
        (dict(ema=None), "training/ema/updates is extra"),
        (dict(steps=1), "does not fit step 2 of 1"),
    ]:
        with pytest.raises(mt.Error, match=f"run/latest.safetensors .*{message}"):
            denoiser("run", **options).fit(resume=True)
    data = Counted()
    data.count = np.int64(0)
    with pytest.raises(mt.Error, match="stores as JSON"):
        denoiser("run", lambda: data).fit()


def test_an_earlier_run_is_replaced_only_when_asked(tmp_path):
    history = denoiser(tmp_path).fit()
    (tmp_path / "loss.png").write_text("mine")
    with pytest.raises(mt.Error, match="resume=True to continue it, overwrite=True"):
        denoiser(tmp_path).fit()
    with pytest.raises(mt.Error, match="Linear"):
        denoiser(tmp_path, lambda: [X[:1, :1]]).fit(overwrite=True)
    assert metrics(tmp_path) == history
    assert denoiser(tmp_path, steps=1).fit(overwrite=True) == metrics(tmp_path)
    assert (tmp_path / "loss.png").read_text() == "mine"


def test_tensorboard_gets_each_metric_once(tmp_path):
    library = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")
    denoiser(tmp_path, tensorboard=True, seed=1).fit()
    denoiser(tmp_path, tensorboard=True, steps=4).fit(overwrite=True)
    history = denoiser(tmp_path, tensorboard=True).fit(resume=True)
    events = library.EventAccumulator(str(tmp_path)).Reload()
    for name in history[0].keys() - {"step"}:
        found = [(x.step, x.tensor_proto.float_val[0]) for x in events.Tensors(name)]
        assert found == [(x["step"], np.float32(x[name])) for x in history]


def test_tensorboard_names_its_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorboard.summary", None)
    with pytest.raises(mt.Error, match=r'pip install ".\[tensorboard\]"'):
        denoiser("run", tensorboard=True)
