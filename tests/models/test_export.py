"""An export is the model that it was given, and harms no file of the user's."""

import dataclasses
import json
from pathlib import Path

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import files, layers
from minitorch_ut.models import (
    ByteTokenizer,
    Llama,
    LlamaConfig,
    from_pretrained,
    save_pretrained,
)
from tests.helpers import assert_close, scrambled, small_gpt, small_llama

pytestmark = pytest.mark.usefixtures("_in_a_folder_with_text")

IDS = np.array([[3, 1, 4, 1, 5]])
HEADS, MLP = "blocks.1.attention.layer.heads", "blocks.1.mlp.layer"


class Doubled(layers.SwiGLU):
    def forward(self, x):
        return super().forward(x) * 2


class Backwards(layers.Sequential):
    def _children(self):
        return super()._children()[::-1]


class Twice(layers.Recompute):
    def forward(self, x):
        return self.layer(self.layer(x))


class Clipped(layers.Linear):
    def __init__(self):
        super().__init__(16, 16)

    def backward(self, grad):
        return super().backward(mt.ops.clip(grad, -1, 1))


def edited(model, path, value):
    """`value` is the new one, or makes it from the model."""
    *parents, name = path.split(".")
    owner = model
    for parent in parents:
        owner = getattr(owner, parent)
    setattr(owner, name, value(model) if callable(value) else value)
    return model


def export(model, **options):
    save_pretrained(model, ByteTokenizer(), "out", **options)


def contents():
    return {x.name: x.read_bytes() for x in Path("out").iterdir()}


@pytest.mark.parametrize(
    ("make", "path", "value", "message"),
    [
        (small_llama, f"{MLP}.swiglu", lambda _: layers.ReLU(), "swiglu is a ReLU, not a SwiGLU"),
        (small_llama, f"{MLP}.swiglu", lambda _: Doubled(), "has a forward of its own"),
        (small_llama, f"{MLP}.swiglu.forward", lambda _: abs, "has a forward of its own"),
        (small_llama, f"{HEADS}.rotary_base", 500, "rotary_base is 500, not 10000.0"),
        (small_llama, f"{HEADS}.out.bias", lambda _: mt.Parameter(np.ones(16)), "bias is a Param"),
        (small_llama, "head", lambda _: layers.Linear(16, 19, False), "Linear, not a TiedHead"),
        (small_llama, "config", small_gpt().config, "its config is a GPTConfig"),
        (small_gpt, f"{HEADS}.causal", False, "causal is False, not True"),
        (small_gpt, f"{HEADS}.heads", 4, "heads is 4, not 2"),
        (small_gpt, f"{MLP}.gelu.approximate", False, "approximate is False"),
        (small_gpt, f"{MLP}.down.activation", "relu", "activation is 'relu', not None"),
        (small_gpt, f"{MLP}.dropout", lambda _: layers.Tanh(), "down, dropout], not .*down]"),
        (small_gpt, f"{MLP}.gelu", lambda _: layers.Sequential(), r"\[norm, up, down], not"),
        (small_gpt, "norm.eps", 0.1, "model.norm.eps is 0.1"),
        (small_gpt, "norm.bias", None, "model.norm.bias is None"),
        (small_gpt, "blocks", lambda m: m.blocks[:1], r"layers \[0], not \[0, 1]"),
        (small_gpt, "blocks", lambda m: m.blocks[::-1], r"layers \[1, 0], not"),
        (small_gpt, "blocks", lambda m: Backwards(*m.blocks), "has a _children of its own"),
        (small_gpt, "blocks.1", lambda m: m.blocks[0], "blocks.1.* is shared"),
        (small_gpt, "blocks.1", lambda m: Twice(m.blocks[1]), "blocks.1 is a Twice"),
        (small_gpt, "blocks.1.mlp", lambda m: m.blocks[1].mlp.layer, "not a Residual"),
        (small_gpt, "head.weight", lambda m: mt.Parameter(m.head.weight), "head.weight is a param"),
        (small_gpt, "tokens", lambda _: layers.Embedding(20, 16), r"shape \(20, 16\), not"),
        (small_gpt, "extra", lambda _: layers.Linear(2, 2), "extra.weight is a parameter"),
    ],
)
def test_an_edit_is_refused_by_name(make, path, value, message):
    with pytest.raises(mt.Error, match=f"cannot export .*{message}"):
        export(edited(make(), path, value))
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("blocks.1", lambda m: layers.Recompute(m.blocks[1])),
        ("blocks", lambda m: layers.Sequential(m.blocks[1], m.blocks[0], fuse=False).freeze()),
        (f"{HEADS}.out", lambda _: Clipped()),
        (f"{HEADS}.dropout", 0.5),
        ("dropout", lambda _: layers.Sequential()),
        ("dropout.p", 0.5),
        ("title", "mine"),
    ],
)
def test_an_edit_that_keeps_the_logits_is_exported(device, path, value):
    model = edited(scrambled(small_gpt()), path, value).to(device)
    export(model)
    assert_close(from_pretrained("out").to(device)(IDS), model.eval()(IDS))


def test_a_subclass_whose_config_tells_of_its_edit():
    class Untied(Llama):
        def __init__(self, config):
            super().__init__(config)
            self.head = layers.Linear(16, 19, bias=False)
            self.config = dataclasses.replace(config, tied=False)

    model = scrambled(Untied(LlamaConfig(np.int64(19), np.int64(8), 1, 2, 16)))
    mt.seed(1)
    export(model)
    drawn = mt.ops.rand(()).item()
    assert_close(from_pretrained("out")(IDS), model(IDS))
    mt.seed(1)
    assert mt.ops.rand(()).item() == drawn


def test_a_config_that_transformers_would_read_otherwise():
    with pytest.raises(mt.Error, match="no way to say rotary_base=None"):
        export(small_llama(rotary_base=None))


@pytest.mark.parametrize("name", ["config.json", "generation_config.json", "tokenizer.json"])
def test_a_file_is_replaced_only_when_asked(name):
    Path("out").mkdir()
    for each in (name, "notes.txt"):
        Path("out", each).write_text("mine")
    with pytest.raises(mt.Error, match=f"{name} exists"):
        export(small_gpt())
    with pytest.raises(mt.Error, match="overwrite must be True or False, got 'no'"):
        export(small_gpt(), overwrite="no")
    assert contents() == {name: b"mine", "notes.txt": b"mine"}

    Path("out/chat_template.jinja").write_text("mine")
    with pytest.warns(UserWarning, match="also holds chat_template.jinja"):
        export(small_gpt(), overwrite=True)
    assert json.loads(contents()[name])
    assert contents()["notes.txt"] == contents()["chat_template.jinja"] == b"mine"


@pytest.mark.parametrize("target", ["text.txt", "absent"])
def test_a_link_is_not_written_through(target):
    text = Path("text.txt").read_text()
    Path("out").mkdir()
    Path("out/model.safetensors").symlink_to(Path(target).absolute())
    with pytest.raises(mt.Error, match="exists"):
        export(small_gpt())
    export(small_gpt(), overwrite=True)
    assert from_pretrained("out").config == small_gpt().config
    assert (Path("text.txt").read_text(), Path("absent").exists()) == (text, False)


def test_a_failed_export_leaves_the_old_model_whole(monkeypatch):
    def full_disk(*_):
        raise OSError(28, "No space left on device")

    export(small_gpt())
    before = contents()
    monkeypatch.setattr(files, "write_text", full_disk)
    with pytest.raises(mt.Error, match="cannot write in out: No space"):
        export(small_llama(), overwrite=True)
    assert contents() == before
