import json
import os
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy

import minitorch_ut as mt
from minitorch_ut import layers
from minitorch_ut.core import checkpoint
from tests.helpers import assert_equal, assert_same_state, scrambled, small_gpt, training_step

pytestmark = pytest.mark.usefixtures("_in_a_folder_with_text")

IDS = np.arange(16).reshape(2, 8)


def test_a_checkpoint_moves_between_devices_and_precisions(device, dtype):
    saved, loaded = small_gpt().to(device, dtype), small_gpt().to(dtype="float64")
    mt.save(saved, "new/model.safetensors")
    mt.load(loaded, "new/model.safetensors")
    assert_same_state(loaded.state_dict(), saved.state_dict())
    mt.save(scrambled(loaded), "back")
    mt.load(saved, "back")
    assert_equal(saved.norm.bias, loaded.norm.bias.numpy().astype(np.float32))
    assert (saved.norm.bias.device, saved.norm.bias.dtype) == (device, dtype)


def test_a_strided_tensor_is_saved_in_order():
    values = np.arange(6.0).reshape(2, 3)
    checkpoint.write(Path("file"), {"array": values.T, "tensor": mt.tensor(values).T}, {})
    for loaded in safetensors.numpy.load_file("file").values():
        assert loaded.tolist() == [[0, 3], [1, 4], [2, 5]]


def test_buffers_of_any_dtype_and_no_axes():
    def make(value):
        module = mt.Module()
        module.all = {
            "é": mt.Buffer(value),
            "on": mt.Buffer([bool(value)]),
            "p": mt.Parameter(value),
            "half": mt.Buffer(mt.tensor([value], "bfloat16")),
            "none": mt.Buffer(np.zeros((0, 2))),
        }
        return module

    mt.save(make(2**40), "file")
    mt.load(loaded := make(0), "file")
    assert_same_state(loaded.state_dict(), make(2**40).state_dict())


def test_tied_weights_stay_one_parameter(device):
    mt.save(small_gpt(), "file")
    mt.load(model := small_gpt().to(device), "file")
    before = model.tokens.weight.numpy()
    training_step(model, mt.SGD(model.parameters(), 0.1))(IDS, IDS)
    assert model.head.weight is model.tokens.weight
    assert (model.head.weight.numpy() != before).any()
    assert "head.weight" not in safetensors.numpy.load_file("file")


@pytest.mark.parametrize("make", [mt.AdamW, lambda params: mt.SGD(params, 0.1, 0.9)])
def test_an_optimizer_continues_exactly(device, make):
    mt.deterministic(True)
    runs = [(model := small_gpt().to(device), make(model.parameters())) for _ in range(2)]
    steps = [training_step(*run) for run in runs]
    steps[0](IDS, IDS)
    runs[0][1].lr = 0.003
    for saved, loaded in zip(*runs, strict=True):
        mt.save(saved, "file")
        mt.load(loaded, "file")
    assert_equal(*[[step(IDS, IDS).item() for _ in range(3)] for step in steps])


def test_a_mismatch_lists_every_name_and_changes_nothing():
    mt.save(layers.Sequential({"a": layers.Linear(2, 3), "b": layers.LayerNorm(3)}), "file")
    model = layers.Sequential({"a": layers.Linear(4, 3), "c": layers.RMSNorm(3)})
    before = model.state_dict()
    with pytest.raises(mt.Error) as caught:
        mt.load(model, "file")
    for part in ("file: ", "c.weight is missing", "b.bias is extra", "a.weight has shape (2, 3)"):
        assert part in str(caught.value)
    assert_same_state(model.state_dict(), before)


def cut_in_half(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def zero_the_second_half(path):
    whole = path.read_bytes()
    path.write_bytes(whole[: len(whole) // 2].ljust(len(whole), b"\0"))


def replace(old, new):
    return lambda path: path.write_bytes(path.read_bytes().replace(old, new, 1))


def with_metadata(**metadata):
    return lambda path: safetensors.numpy.save_file({}, path, metadata)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (cut_in_half, "kept is cut short, damaged"),
        (lambda path: path.write_bytes(b""), "kept is cut short"),
        (lambda path: path.write_bytes(b"\x80\x04K\x01."), "not a safetensors file"),
        (zero_the_second_half, "kept is damaged: .* does not match its checksum"),
        (replace(b'"F32"', b'"I32"'), "kept is damaged: .* does not match its checksum"),
        (replace(b"tensors", b"tensorz"), "kept is damaged: its checksums cannot be read"),
        (with_metadata(format="minitorch_ut", format_version="1", a="[" * 10**5), "kept is dam"),
        (lambda path: (path.unlink(), os.mkfifo(path)), "cannot read kept: it is a pipe"),
        (Path.unlink, "cannot read kept: No such file"),
        (with_metadata(format="pt"), "not written by minitorch_ut"),
        (with_metadata(format="minitorch_ut", format_version="2"), "version 2.*upgrade"),
    ],
)
def test_a_bad_file_is_named(spoil, message):
    mt.save(small_gpt(), "kept")
    spoil(Path("kept"))
    with pytest.raises(mt.Error, match=message):
        mt.load(small_gpt(), "kept")


def test_the_header_says_the_format():
    checkpoint.write(Path("file"), {"a": np.float32([1])}, {"b": 2})
    raw = Path("file").read_bytes()
    header = json.loads(raw[8 : 8 + int.from_bytes(raw[:8], "little")])
    metadata = header["__metadata__"]
    assert json.loads(metadata.pop("checksums")) == {
        "metadata": {"b": zlib.crc32(b"2")},
        "tensors": {"a": zlib.crc32(b"float32 [1]\0\0\x80\x3f")},
    }
    assert metadata == {"format": "minitorch_ut", "format_version": "1", "b": "2"}


def test_a_file_without_checksums_opens():
    arrays = {name: np.asarray(x) for name, x in scrambled(small_gpt()).state_dict().items()}
    safetensors.numpy.save_file(arrays, "file", {"format": "minitorch_ut", "format_version": "1"})
    mt.load(model := small_gpt(), "file")
    assert_same_state(model.state_dict(), arrays)


@pytest.mark.parametrize("make", [os.mkfifo, os.mkdir, lambda path: os.symlink(path, path)])
def test_only_a_file_is_ever_replaced(make):
    make("kept")
    before = os.lstat("kept")
    with pytest.raises(mt.Error, match="cannot write kept: it is not a regular file"):
        mt.save(small_gpt(), "kept")
    assert os.lstat("kept")[:2] == before[:2]


def test_swapped_arguments():
    with pytest.raises(TypeError, match="takes a module or an optimizer, and then a path"):
        mt.save("file", small_gpt())


def test_loading_without_strictness_returns_what_did_not_match(device, dtype, tmp_path):
    old = layers.Sequential({"body": layers.Linear(2, 3), "head": layers.Linear(3, 4)})
    old.gone = mt.Buffer([1.0])
    new = layers.Sequential({"body": layers.Linear(2, 3), "head": layers.Linear(5, 4)})
    new.added = mt.Buffer([2.0])
    before = new.to(device, dtype).state_dict()
    mt.save(old, tmp_path / "file")
    with pytest.raises(mt.Error, match="added is missing"):
        mt.load(new, tmp_path / "file")
    found = mt.load(new, tmp_path / "file", strict=False)
    assert found
    assert (found.missing, found.unexpected, found.mismatched) == (
        ["added"],
        ["gone"],
        ["head.weight"],
    )
    loaded = {name: old.state_dict()[name] for name in ("body.weight", "body.bias", "head.bias")}
    assert_same_state(new.state_dict(), before | loaded)
    assert not mt.load(old, tmp_path / "file", strict=False)
    with pytest.warns(
        UserWarning, match="nothing was loaded into Linear: .*'weight'.*'body.weight'"
    ):
        new.body.load_state_dict(old.state_dict(), strict=False)
