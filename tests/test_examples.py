import re
import runpy
import sys

import pytest

from tests.helpers import ROOT


def run_example(name, monkeypatch, capsys, *arguments):
    monkeypatch.setattr(sys, "argv", [name, *arguments])
    runpy.run_path(str(ROOT / "examples" / name), run_name="__main__")
    return [float(loss) for loss in re.findall(r"loss ([\d.]+)\n", capsys.readouterr().out)]


def test_custom_layer(monkeypatch, capsys):
    losses = run_example("custom_layer.py", monkeypatch, capsys)
    assert losses[-1] < 0.01 < losses[0]


def test_train_transformer(monkeypatch, capsys):
    first, held_out = run_example("train_transformer.py", monkeypatch, capsys, "--steps", "30")
    assert held_out < first - 0.5


@pytest.mark.parametrize(
    "path", [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))], ids=lambda x: x.name
)
def test_the_docs_run_and_their_links_lead_somewhere(path, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, names = path.read_text(), {}
    for block in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(compile(block, path.name, "exec"), names)
    for link in re.findall(r"\]\((?!http)([^)#]+)", text):
        assert (path.parent / link).exists()
