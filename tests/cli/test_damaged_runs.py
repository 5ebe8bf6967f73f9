"""A run's checkpoint that is not what it should be gives one line, which names it."""

import copy
from pathlib import Path

import pytest

from minitorch_ut.cli.main import main
from minitorch_ut.core import checkpoint
from minitorch_ut.models import GPT, from_pretrained
from tests.helpers import ROOT

pytestmark = pytest.mark.usefixtures("_in_a_folder_with_text", "_without_curves")

PATH = Path("run", checkpoint.LATEST)
RESUME = "train --resume run"
EVERY_COMMAND = RESUME, "generate run", "export run out", "train --init-from run"
TENSORS, NOTES = checkpoint.read(ROOT / "tests/fixtures/version_1" / checkpoint.LATEST)
ABSENT = object()


def write_with(place, value):
    notes = inner = copy.deepcopy(NOTES)
    *outer, last = place.split(".")
    for name in outer:
        inner = inner[name]
    if value is ABSENT:
        del inner[last]
    else:
        inner[last] = value
    checkpoint.write(PATH, TENSORS, notes)


def refusal(command, capsys):
    assert main(command.split()) == 1
    (line,) = capsys.readouterr().err.splitlines()
    assert "run/latest.safetensors is damaged" in line
    return line


@pytest.mark.parametrize(
    ("place", "value"),
    [
        ("model.layers", 100_000),
        ("model.width", 2**20),
        ("model.context", 10**9),
        ("model.heads", 3),
        ("model.arch", "mamba"),
        ("model.arch", []),
        ("model.layers", "1"),
        ("model.context", ABSENT),
        ("model.experts", 8),
        ("model", 5),
        ("tokenizer", ABSENT),
        ("tokenizer.kind", "hub"),
    ],
)
def test_metadata_is_checked_before_a_model_is_built(place, value, monkeypatch, capsys):
    monkeypatch.setattr(GPT, "__init__", None)
    write_with(place, value)
    for command in EVERY_COMMAND:
        refusal(command, capsys)


@pytest.mark.parametrize(
    ("place", "value", "message"),
    [
        ("settings.steps", "6", "settings.steps cannot be '6'"),
        ("settings.batch", ABSENT, "settings.batch cannot be None"),
        ("settings.eval_every", 0, "settings.eval_every cannot be 0"),
        ("settings.schedule", "square", "settings.schedule cannot be 'square'"),
        ("settings.data", "text.txt", "settings.data cannot be 'text.txt'"),
        ("settings.layers", 100_000, "its settings are not those of its model"),
        ("settings", [], "settings cannot be []"),
        ("progress", ABSENT, "progress is missing"),
        ("progress.step", -1, "progress.step cannot be -1"),
        ("progress.history", [[2, 5.5]], "progress.history[0] cannot be"),
        ("progress.data_generator.state", 1, "data_generator.state cannot be 1"),
        ("progress.step", 7, "its history does not fit step 7 of 6"),
    ],
)
def test_what_only_resuming_needs_is_checked(place, value, message, capsys):
    write_with(place, value)
    assert message in refusal(RESUME, capsys)


@pytest.mark.parametrize("name", ["training/random", "training/optimizer/lr"])
def test_a_missing_tensor_is_named(name, capsys):
    checkpoint.write(PATH, {x: array for x, array in TENSORS.items() if x != name}, NOTES)
    assert f"{name.split('/')[-1]} is missing" in refusal(RESUME, capsys)


def test_tensors_and_metadata_have_checksums(capsys):
    checkpoint.write(PATH, TENSORS, NOTES)
    assert from_pretrained("run").config.heads == 2
    whole = PATH.read_bytes()
    for damaged in (whole[:-1] + b"?", whole.replace(b'heads\\": 2', b'heads\\": 1')):
        PATH.write_bytes(damaged)
        for command in EVERY_COMMAND:
            assert "does not match its checksum" in refusal(command, capsys)
