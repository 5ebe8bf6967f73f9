"""The benchmarks compare like with like, and say so when a contestant fails."""

import argparse
import importlib
from unittest import mock

import numpy as np
import pytest

import minitorch_ut as mt
from benchmarks import layers, ours, own_layers, recurrent
from benchmarks.__main__ import Learner, report
from benchmarks.contestant import OURS, Contestant, take_turns, turn_count
from benchmarks.lineup import lineup
from benchmarks.workloads import WORKLOADS, HandWritten, Llama, Padded, ResNet, UNet
from tests.helpers import assert_close, scrambled

REDUCED = {
    "own": HandWritten(2, 4, 32, 16, 3, 41),
    "llama": Llama(2, 4, 32, 16, 3, 41, kv_heads=2, hidden=48),
    "padded": Padded(2, 4, 32, 16, 3, 41),
    "resnet": ResNet((3, 8, 8), (8, 16), 2, 10, 6),
    "unet": UNet((3, 8, 8), (16, 24, 32), 2),
}


def paired_with_torch(work):
    """Both models, and their parameters side by side in our layout."""
    model = ours.model_of(work, "captured")
    theirs = importlib.import_module("benchmarks.torch_models").model_of(work)
    pairs = []
    for mine, (name, other) in zip(model.parameters(), theirs.named_parameters(), strict=True):
        is_linear = other.ndim == 2 and not name.startswith("tokens")
        pairs.append((mine, other, (lambda x: x.T) if is_linear else (lambda x: x)))
    return model, theirs, pairs


@pytest.mark.parity
@pytest.mark.parametrize("name", REDUCED)
def test_equal_weights_give_torchs_loss_and_gradients(name, monkeypatch):
    torch = importlib.import_module("torch")
    monkeypatch.setattr(Padded, "dropout", 0.0)
    model, theirs, pairs = paired_with_torch(REDUCED[name])
    scrambled(model)
    for mine, other, arranged in pairs:
        arranged(other.data).copy_(torch.tensor(mine.numpy()))
    x, y, *others = batch = REDUCED[name].data()
    options = {"key_lengths": others.pop()} if name == "padded" else {}
    loss, grad = (mt.mse if name == "unet" else mt.cross_entropy)(model(x, *others, **options), y)
    model.backpropagate(grad)
    expected = theirs(*map(torch.tensor, batch))
    expected.backward()
    assert_close(loss, expected.item())
    for mine, other, arranged in pairs:
        assert_close(mine.grad, arranged(other.grad).numpy())


@pytest.mark.parity
@pytest.mark.parametrize("name", REDUCED)
def test_weights_start_from_torchs_distribution(name):
    importlib.import_module("torch").manual_seed(0)
    work = WORKLOADS[name]
    _, _, pairs = paired_with_torch(work if "net" in name else work._replace(layers=2))
    for mine, other, arranged in pairs:
        mine, other = mine.numpy(), arranged(other.data).numpy()
        assert mine.shape == other.shape
        # Five standard errors. The mean magnitude tells a uniform draw from a normal one.
        for statistic in (np.mean, np.std, lambda x: np.abs(x).mean()):
            assert (
                abs(statistic(mine) - statistic(other)) <= 5 * other.std() * (2 / other.size) ** 0.5
            )


@pytest.mark.parity
def test_the_unet_starts_from_torchs_own_weights():
    for mine, other, arranged in paired_with_torch(REDUCED["unet"])[2]:
        np.testing.assert_array_equal(mine.numpy(), arranged(other.data).numpy())


def test_llama_tiny_has_own_tinys_matmul_work():
    def block_weights(name):
        parameters = ours.model_of(WORKLOADS[name], "captured").parameters()[1:]
        return sum(x.size for x in parameters if x.ndim == 2)

    own = WORKLOADS["own-tiny"]
    assert WORKLOADS["llama-tiny"][:6] == own
    tied_head = own.vocab_size * own.width
    assert block_weights("llama-tiny") + tied_head == block_weights("own-tiny")


@pytest.mark.parametrize("name", layers.NAMES)
def test_a_hand_written_layer_passes_gradcheck(name, rng):
    sizes = (6,) if name.endswith("Norm") else ()
    mt.gradcheck(scrambled(getattr(own_layers, name)(*sizes)), rng.standard_normal((2, 3, 6)))


def test_the_hand_written_model_passes_gradcheck():
    work = HandWritten(1, 2, 8, 4, 2, 5)
    mt.gradcheck(scrambled(ours.model_of(work, "captured")), work.data()[0])


@pytest.mark.parametrize("name", layers.NAMES)
def test_a_hand_written_layer_equals_the_built_in_one(name, device, monkeypatch):
    monkeypatch.setattr(layers, "PASSES", 2)
    pair = layers.pair_of(name, (2, 3, 7), device, "float32")
    assert layers.difference(*pair) <= layers.TOLERANCES["float32"]


def test_a_wrong_backward_shows_as_a_difference(monkeypatch):
    class Wrong(own_layers.GELU):
        def backward(self, grad):
            return 1.01 * super().backward(grad)

    monkeypatch.setattr(layers, "PASSES", 2)
    monkeypatch.setattr(own_layers, "GELU", Wrong)
    pair = layers.pair_of("GELU", (2, 3, 7), "cpu", "float32")
    assert layers.difference(*pair) == pytest.approx(0.01, 0.01)


@pytest.mark.parity
@pytest.mark.parametrize("kind", ["LSTM", "GRU"])
def test_the_recurrent_benchmark_gives_both_sides_the_same_work(kind):
    work = recurrent.Work(kind, "float32", layers=2, width=6, length=5, batch=3, bidirectional=True)
    # It would otherwise flush denormals for the tests that follow.
    with mock.patch("torch.set_flush_denormal"):
        _, expected = recurrent.theirs(work, "cpu", in_a_graph=False)
    for result, wanted in zip(recurrent.ours(work, "cpu")[1], expected, strict=True):
        assert_close(result, wanted)


def test_a_contestant_enters_only_the_workloads_that_it_has():
    default = lineup(None, None, "cuda", True)
    assert {"jax", "torch-compile-all"} <= set(default["gpt2"])
    assert default["resnet"] == [OURS, "torch-eager", "torch-compile", "torch-compile-all"]
    assert lineup(None, ["jax"], "cuda", True)["own"] == [OURS]
    assert lineup(["own", "own-tiny"], ["llama-tiny"], "cuda", True) == {
        "own": [OURS],
        "own-tiny": [OURS, "llama-tiny"],
    }
    with pytest.raises(ValueError, match="jax has no model for padded;"):
        lineup(["tiny", "padded"], ["jax"], "cuda", True)
    with pytest.raises(ValueError, match="llama-tiny has no model for tiny;"):
        lineup(["tiny"], ["llama-tiny"], "cuda", True)


def test_a_workers_error_is_printed_and_not_raised(capsys):
    broken = Contestant("broken", "no_such_module", "eager", "mlp", "cpu")
    take_turns([broken], 2)
    assert broken.failed
    assert "No module named 'benchmarks.no_such_module'" in capsys.readouterr().err


def test_a_silent_worker_is_given_up_on(capsys):
    # No worker starts so quickly.
    late = Contestant("late", "ours", "captured", "mlp", "cpu", patience=0.01)
    take_turns([late], 2)
    assert late.failed
    assert "late (ours captured mlp cpu) gave no answer in 0.01 s" in capsys.readouterr().err


def finished(name, seconds, early_loss=2.0, failed=False):
    learner = object.__new__(Learner)
    vars(learner).update(name=name, workload="mlp", is_peer=name != OURS, failed=failed, peak=0)
    vars(learner).update(turns=[seconds] * 3, first_loss=3.0, early_loss=early_loss, result=1.0)
    return learner


def test_the_best_peer_is_the_quickest_that_learned(capsys):
    everyone = [finished(OURS, 2.0), finished("slow", 6.0), finished("quick", 3.0)]
    assert report("mlp", everyone, with_start_up=False)
    assert "best peer, quick** |  | **1.50 " in capsys.readouterr().out
    for spoiled in finished("wrong", 1.0, early_loss=2.1), finished("dead", 1.0, failed=True):
        assert not report("mlp", [*everyone, spoiled], with_start_up=False)
        assert "best peer that counts, quick** |  | **1.50 " in capsys.readouterr().out


@pytest.mark.parametrize("text", ["1", "-3", "many"])
def test_too_few_turns_are_refused(text):
    assert turn_count("2") == 2
    with pytest.raises(argparse.ArgumentTypeError, match="2 or more turns"):
        turn_count(text)
