"""`generate`, `export` and `train --init-from`."""

import sys
from pathlib import Path

import numpy as np
import pytest
import tokenizers

from minitorch_ut.cli.main import main
from minitorch_ut.models import from_pretrained, load_tokenizer
from tests.helpers import SMALL, assert_equal, metrics

pytestmark = pytest.mark.usefixtures("_in_a_folder_with_text", "_without_curves")


def run(command, capsys):
    capsys.readouterr()
    return main(command.split()), *capsys.readouterr()


def train(flags=""):
    recipe = "--data text.txt --device cpu --out run --steps 150 --lr 0.02 --warmup 5"
    assert main(["train", *SMALL, *recipe.split(), *flags.split()]) == 0


def test_generating_from_a_run(device, capsys):
    train()
    command = f"generate run --device {device} --prompt quick --max-tokens 14"
    assert run(f"{command} --temperature 0", capsys) == (0, "quick brown fox\nthe\n", "")
    wild = [run(f"{command} --temperature 9 --seed {seed}", capsys) for seed in (1, 1, 2)]
    assert wild[0] == wild[1] != wild[2]
    assert "the model sees its last 8" in run("generate run --prompt the_quick_fox", capsys)[2]


@pytest.mark.parametrize(
    "flags", ["", "--arch llama", "--recipe fast", "--recipe fast --arch gpt2"]
)
def test_export_and_fine_tune(flags, capsys):
    train(f"{flags} --steps 20")
    assert run("export run out", capsys)[0] == 0
    ids = np.array([load_tokenizer("out").encode("thé\0 q")])
    assert ids.tolist() == [list("thé\0 q".encode())]
    assert_equal(from_pretrained("out")(ids), from_pretrained("run")(ids).numpy())
    assert "out/model.safetensors exists" in run("export run out", capsys)[2]

    tune = "train --init-from out --data text.txt --steps 10 --lr 0.003 --device cpu --out tuned"
    assert "--width 32 cannot be used: out has 16" in run(f"{tune} --width 32", capsys)[2]
    assert run(tune, capsys)[0] == 0
    first, last = metrics("tuned")
    assert (first["step"], first["val_loss"]) == (0, pytest.approx(metrics("run")[-1]["val_loss"]))
    assert last["val_loss"] < first["val_loss"]


def test_a_run_keeps_its_tokenizer(capsys):
    learned = tokenizers.ByteLevelBPETokenizer()
    learned.train(["text.txt"], show_progress=False)
    Path("bpe").mkdir()
    learned.save("bpe/tokenizer.json")
    train("--tokenizer bpe")
    assert "225 tokens, 25 held out" in capsys.readouterr().out
    Path("bpe/tokenizer.json").unlink()
    out = run("generate run --prompt the --max-tokens 5 --temperature 0", capsys)[1]
    assert out == "the quick brown fox\nthe\n"


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("generate .", "holds no checkpoint of a run, and no config.json"),
        ("generate text.txt", "text.txt is cut short, damaged, or not a safetensors file"),
        ("generate nobody/nothing", "Hugging Face did not give it"),
        ("export ./nothing out", "not a folder, a checkpoint or a Hugging Face model's name"),
    ],
)
def test_a_bad_source_is_one_line(command, message, capsys):
    status, _, err = run(command, capsys)
    assert (status, len(err.splitlines())) == (1, 1)
    assert message in err


def test_a_missing_extra_gives_the_install_command(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "huggingface_hub", None)
    assert 'pip install ".[hub]"' in run("generate nobody/nothing", capsys)[2]
