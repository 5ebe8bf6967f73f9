"""MLP, ResNet and Transformer."""

from unittest import mock

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers, models
from minitorch_ut.layers import starting
from tests.helpers import (
    assert_close,
    assert_same_state,
    normal,
    scrambled,
    small_gpt,
    small_llama,
    training_step,
)

RNG = np.random.default_rng(0)
SOURCE, TARGET, LENGTHS = (
    RNG.integers(7, size=(2, 5)),
    RNG.integers(6, size=(2, 3)),
    np.array([5, 2]),
)
IMAGES = normal(RNG, 6, 2, 5, 5)


def transformer(dropout=0.0):
    return models.Transformer(models.TransformerConfig(7, 6, 2, 2, 8, dropout, hidden=6))


@pytest.mark.parametrize(
    ("make", "inputs", "options"),
    [
        (lambda: models.MLP([5, 4, 3, 2], "tanh", 0.2), [IMAGES[0]], {}),
        (lambda: models.ResNet(3, 2, (2, 3), 1), [IMAGES], {}),
        (lambda: transformer(0.1), [SOURCE, TARGET], {"source_lengths": LENGTHS}),
    ],
)
def test_gradients(make, inputs, options, monkeypatch):
    # One random direction moves every element of a parameter, and these models have dozens.
    monkeypatch.setattr("minitorch_ut.testing.slopes.DIRECTIONS", 1)
    assert mt.gradcheck(make(), *inputs, **options) is None


def test_resnet_20s_size():
    assert sum(x.size for x in models.ResNet().parameters()) == 272_474


def test_a_captured_resnet_learns(device, dtype):
    model, labels = models.ResNet(3, 2, (8, 16), 1).to(device, dtype), np.arange(6) % 3
    optimizer = mt.SGD(model.parameters(), 0.1, 0.9, nesterov=True)
    step = mt.capture(model, optimizer)(training_step(model, optimizer))
    assert [step(IMAGES, labels) for _ in range(30)][-1].item() < 0.05
    assert model.eval()(IMAGES).argmax(1).tolist() == labels.tolist()


def test_padding_and_the_future_change_nothing(device):
    model = scrambled(transformer()).to(device).eval()
    whole = model(SOURCE, TARGET, source_lengths=LENGTHS)
    assert_close(model(SOURCE[1:, :2], TARGET[1:, :2]), whole[1:, :2])


def test_translating_is_greedy_and_stops(device):
    model = scrambled(transformer(0.5)).to(device)
    found = model.translate(SOURCE, 0, -1, 4, source_lengths=LENGTHS)
    assert model.training
    logits = model.eval()(
        SOURCE, np.array([[0, *ids[:-1]] for ids in found]), source_lengths=LENGTHS
    )
    assert logits.argmax(-1).tolist() == found
    assert model.translate(SOURCE[:1], 0, found[0][0], 4) == [[]]


def test_attention_weights(device):
    model = transformer().to(device)
    found = models.attention_weights(model, SOURCE, TARGET, source_lengths=LENGTHS)
    cross, causal = found["decoder.1.cross_attention"], found["decoder.0.attention.layer.heads"]
    assert len(found) == 6
    assert_close(cross.sum(-1), np.ones((2, 2, 3)))
    assert not cross[1, :, :, 2:].any()
    assert not np.triu(causal.numpy(), 1).any()
    mt.SGD(model.parameters(), 0.1).step()


def test_sinusoidal_positions_and_their_cache(device):
    layer = layers.SinusoidalPositions(4).to(device)
    expected = [[f(x * i) for x in (1, 0.01) for f in (np.sin, np.cos)] for i in range(3)]
    assert_close(layer.eval()(np.zeros((3, 4))), expected)
    block = layers.TransformerEncoderLayer(4, 1, 8, causal=True)
    model = layers.Sequential(layers.Embedding(7, 4), layer, block).to(device).eval()
    decoder = models.CachedDecoder(model, 5)
    assert_close(np.hstack([decoder(x) for x in np.split(SOURCE, [3, 4], 1)]), model(SOURCE))


@pytest.mark.parametrize("make", [small_gpt, lambda: small_llama(tied=False)])
def test_skipping_the_layers_own_draws_changes_no_weight(make, monkeypatch):
    mt.seed(0)
    skipped = make().state_dict()
    monkeypatch.setattr(starting, "_skipped", mock.Mock(get=lambda: False))
    mt.seed(0)
    assert_same_state(skipped, make().state_dict())
