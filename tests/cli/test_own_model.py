"""`train --model` and `generate --model`."""

import json
import signal
import sys
from pathlib import Path

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers
from minitorch_ut.cli.main import main
from minitorch_ut.core import checkpoint
from minitorch_ut.training.recipe import hidden_matrices
from tests.helpers import assert_close, assert_same_state, metrics

pytestmark = pytest.mark.usefixtures("_in_a_folder_with_text", "_without_curves")

TRAIN = "train --data text.txt --context 8 --batch 4 --steps 6 --eval-every 2 --warmup 2 --lr 0.01"
TRAIN += " --device cpu --sample-tokens 0"
OWN = "--model code/net.py:build"
SOURCE = Path(__file__).with_name("own_model.py").read_text()


@pytest.fixture(autouse=True)
def _with_a_model(_in_a_folder_with_text, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    Path("code").mkdir()
    edit()


def edit(old="", new=""):
    assert old in SOURCE
    Path("code/net.py").write_text(SOURCE.replace(old, new) if old else SOURCE)


def run(command):
    return main(command.split())


def refusal(command, capsys):
    capsys.readouterr()
    assert run(command) == 1
    (line,) = capsys.readouterr().err.splitlines()
    return line


def losses(folder):
    return [[x["train_loss"], x["val_loss"]] for x in metrics(folder)]


def test_it_trains_samples_and_fine_tunes(device, dtype, capsys):
    place = f"{OWN} --device {device} --dtype {dtype}"
    flags = "--recipe fast --steps 200 --eval-every 200 --sample-tokens 12 --out run"
    assert run(f"{TRAIN} {place} {flags}") == 0
    assert "model: code/net.py:build, " in capsys.readouterr().out
    assert run(f"generate run {place} --prompt the_q --temperature 0 --max-tokens 12") == 0
    assert capsys.readouterr().out == "the_quick brown f\n"
    assert run(f"{TRAIN} {place} --init-from run --out tuned") == 0
    assert metrics("tuned")[0]["val_loss"] == pytest.approx(metrics("run")[-1]["val_loss"], 0.01)


def test_it_resumes_bit_for_bit(at_step, capsys):
    edit("dropout: float = 0.0", "dropout: float = 0.1")
    run(f"{TRAIN} {OWN} --out whole")
    at_step(3, lambda: signal.raise_signal(signal.SIGINT))
    assert run(f"{TRAIN} {OWN} --out parts") == 130
    assert f"minitorch-ut train --resume parts {OWN}\n" in capsys.readouterr().out
    Path("code").rename("moved")
    assert run("train --resume parts --model moved/net.py:build") == 0
    assert "warning" not in capsys.readouterr().err
    assert_same_state(*(checkpoint.read(Path(x, checkpoint.LATEST))[0] for x in ("whole", "parts")))
    assert metrics("whole") == metrics("parts")


@pytest.mark.parametrize("flags", ["--accumulate 3", "--recompute"])
def test_saving_memory_changes_no_result(device, flags):
    common = f"{TRAIN} {OWN} --batch 5 --device {device} --dtype float32"
    assert run(f"{common} --out plain") == run(f"{common} {flags} --out other") == 0
    assert_close(losses("other"), losses("plain"))


def test_the_auxiliary_loss_is_trained_on_and_not_held_out():
    run(f"{TRAIN} {OWN} --out penalized")
    edit("(x * x).mean()", "(x * x).mean() + 7")
    run(f"{TRAIN} {OWN} --out raised")
    assert_close(np.subtract(losses("raised"), [7, 0]), losses("penalized"))
    edit("return self.head(x), self.penalty(x)", "return self.head(x)")
    run(f"{TRAIN} {OWN} --out plain")
    assert abs(losses("plain")[-1][1] - losses("penalized")[-1][1]) > 1e-3


def test_a_built_in_model_trains_the_same_through_a_file():
    Path("code/sizes_beside.py").write_text("SIZES = 1, 2, 16, 0.1")
    Path("code/net.py").write_text(
        "from minitorch_ut import models\nfrom sizes_beside import SIZES\n"
        "build = lambda *given: models.GPT(models.GPTConfig(*given, *SIZES))"
    )
    run(f"{TRAIN} {OWN} --muon-lr 0.01 --out own")
    run(f"{TRAIN} --layers 1 --heads 2 --width 16 --dropout 0.1 --muon-lr 0.01 --out ours")
    assert metrics("own") == metrics("ours")


@pytest.mark.parametrize(
    ("flags", "change", "message"),
    [
        ("--model code/net.py", (), "--model takes FILE.py:FUNCTION"),
        ("--model missing.py:build", (), "cannot read missing.py: No such file"),
        ("--model code:build", (), "cannot read code: Is a directory"),
        ("--model code/net.py:make", (), "has no function make; it defines Sizes, "),
        ("--model text.txt:build", (), "SyntaxError"),
        ("--layers 2 --no-tied", (), "--layers, --tied cannot be used with --model"),
        ("--init-from ./text", (), "./text is not a run that was trained with --model"),
        ("", ("import dataclasses", "import absent"), "No module named 'absent'"),
        ("", ("import dataclasses", "raise SystemExit(3)"), "SystemExit: 3"),
        ("", ("return Model(", "return 1 / 0, Model("), "build(256, 8) failed at net.py:"),
        ("", ("def build(vocab_size, context)", "def build()"), "takes 0 positional arguments"),
        ("", ("return Model(", "Model("), "must return an mt.Layer, got NoneType"),
        ("", ("Sizes())", "Sizes()).freeze()"), "no parameters to train"),
        ("", ("self.head(x),", "x,"), "of shape (4, 8, 256); got float32 of shape (4, 8, 16)"),
        ("", ("self.head(x),", "self.head(x[:, 0]),"), "got float32 of shape (4, 256)"),
        ("", ("width, vocab_size)", "width, vocab_size + 1)"), "of shape (4, 8, 257)"),
        ("", ("self.penalty(x)", "x"), "one auxiliary loss of shape ()"),
        ("", ("Embedding(vocab_size", "Embedding(200"), "out of range"),
        ("", ("self.tokens(ids)", "self.tokns(ids)"), "AttributeError"),
        ("", ("self.save(x)", "self.save(x), x.tolist()"), "inside a captured function"),
        ("", ("def backward", "def backwards"), "Penalty has no backward"),
        ("--recompute", ("self.blocks", "self.stack"), "needs the model's blocks in `self.blocks`"),
    ],
)
def test_a_fault_is_one_line_and_writes_nothing(flags, change, message, capsys):
    edit(*change)
    before = sorted(Path().rglob("*"))
    assert message in refusal(f"{TRAIN} {OWN} {flags}", capsys)
    assert sorted(Path().rglob("*")) == before
    assert list(mt.files.cache_folder().iterdir()) == []


def test_a_checkpoint_names_its_code_and_never_runs_it(capsys):
    run(f"{TRAIN} {OWN} --out run")
    Path("code/net.py").write_text("open('ran', 'w').close()")
    wanted = f"pass --model {Path('code/net.py').absolute()}:build"
    for command in "train --resume run", "train --init-from run", "generate run", "export run out":
        assert wanted in refusal(command, capsys)
    with pytest.raises(mt.Error, match="pass --model"):
        mt.models.from_pretrained("run")
    assert mt.models.load_tokenizer("run").vocab_size == 256
    assert not Path("ran").exists()


def test_a_model_that_has_changed_is_noticed(capsys):
    run(f"{TRAIN} {OWN} --out run")
    commands = [f"{x} run {OWN}" for x in ("train --resume", "train --init-from", "generate")]
    edit("width: int = 16", "width: int = 8")
    for command in commands:
        assert "tokens.weight has shape (256, 16), expected (256, 8)" in refusal(command, capsys)
    edit(
        "self.penalty = Penalty()",
        "self.penalty, self.tokens = Penalty(), vars(self).pop('tokens')",
    )
    assert run(commands[0]) == 1
    assert "in another order" in capsys.readouterr().err
    assert run(f"{commands[2]} --max-tokens 1") == 0
    assert "is not the code that run/best.safetensors was trained with" in capsys.readouterr().err


def test_a_built_in_run_takes_no_model(capsys):
    run(f"{TRAIN} --layers 1 --heads 2 --width 16 --out run")
    for command in "train --resume run", "generate run":
        assert "not a run that was trained with --model" in refusal(f"{command} {OWN}", capsys)


def test_muon_takes_the_linears_of_a_model_without_blocks():
    tokens, hidden = layers.Embedding(8, 8), layers.Linear(8, 8)
    for head in layers.Linear(8, 8), layers.TiedHead(tokens):
        (found,) = hidden_matrices(layers.Sequential(tokens, hidden, head), 8)
        assert found is hidden.weight
    with pytest.raises(mt.Error, match="pass --muon-lr 0"):
        hidden_matrices(layers.Sequential(tokens, hidden), 8)


def test_the_settings_are_written_and_a_users_own_are_kept(capsys):
    run(f"{TRAIN} {OWN} --out run")
    run(f"train --resume run {OWN} --eval-every 3")
    found = json.loads((path := Path("run/settings.json")).read_text())
    expected = {"model": "code/net.py:build", "lr": 0.01, "eval_every": 3, "layers": None}
    assert expected.items() <= found.items()
    path.write_text("mine")
    assert run(f"{TRAIN} {OWN} --out run --overwrite") == 0
    assert "run/settings.json is not a run's" in capsys.readouterr().err
    assert path.read_text() == "mine"


def test_train_writes_for_tensorboard_and_does_not_read_that_as_text():
    pytest.importorskip("tensorboard")
    assert run(f"{TRAIN} {OWN} --data . --tensorboard --out run") == 0
    assert len(list(Path("run").glob("events.out.tfevents.*"))) == 1
    assert run(f"train --resume run {OWN}") == 0
