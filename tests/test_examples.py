import gzip
import re
import runpy
import sys

import numpy as np
import pytest

from tests.helpers import ROOT, idx_bytes


def run_example(name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return [float(loss) for loss in re.findall(r"loss ([\d.e-]+)[,\n]", capsys.readouterr().out)]


def test_custom_layer(monkeypatch, capsys):
    losses = run_example("custom_layer.py", monkeypatch, capsys)
    assert losses[-1] < 0.01 < losses[0]


def test_own_gpt(monkeypatch, capsys):
    losses = run_example("own_gpt.py", monkeypatch, capsys)
    assert losses[-1] < 0.1 < losses[0]


def test_train_transformer(monkeypatch, capsys):
    first, *_, held_out = run_example("train_transformer.py", monkeypatch, capsys, "--steps", "30")
    assert held_out < first - 0.5


@pytest.mark.parametrize("model", ["mlp", "cnn"])
def test_mnist(model, monkeypatch, capsys, tmp_path, rng):
    patterns, labels = rng.integers(256, size=(10, 28, 28)), rng.integers(10, size=300)
    for part, suffix, pack in (("train", ".gz", gzip.compress), ("t10k", "", bytes)):
        for name, values in (("images-idx3", patterns[labels]), ("labels-idx1", labels)):
            content = pack(idx_bytes(values.astype(np.uint8)))
            (tmp_path / f"{part}-{name}-ubyte{suffix}").write_bytes(content)
    flags = "--model", model, "--epochs", "15"
    losses = run_example("mnist.py", monkeypatch, capsys, str(tmp_path), *flags)
    assert losses[-1] < losses[0] / 2


def test_fit_image(monkeypatch, capsys, tmp_path):
    """The second run learns what the first one drew."""
    flags = "--steps", "100", "--batch", "512", "--out", str(tmp_path / "out.png")
    for picture in ([], [str(tmp_path / "out.png")]):
        first, *_, last = run_example("fit_image.py", monkeypatch, capsys, *picture, *flags)
        assert last < first / 2


def test_dates(monkeypatch, capsys, tmp_path):
    flags = "--steps", "30", "--held-out", "8", "--plot", str(tmp_path / "plot.png")
    first, *_, last = run_example("dates.py", monkeypatch, capsys, *flags)
    assert last < first / 2
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")
