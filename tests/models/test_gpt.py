import copy

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers, ops
from minitorch_ut.models import GPT, GPTConfig, generate_tokens
from tests.helpers import (
    assert_close,
    assert_equal,
    gradients,
    small_gpt,
    small_llama,
    training_step,
)


def test_gradient(rng):
    model = GPT(GPTConfig(7, 5, 1, 2, 8, dropout=0.1))
    assert mt.gradcheck(model, rng.integers(7, size=(2, 4))) is None


def test_parameters_are_gpt2s():
    model = GPT(GPTConfig(50, 16, 3, 2, 64))
    sizes = sum(x.size for x in model.parameters())
    assert sizes == (50 + 16) * 64 + 3 * (12 * 64**2 + 13 * 64) + 2 * 64
    mlp = model.blocks[0].mlp.layer
    assert mlp.up.weight.numpy().std() == pytest.approx(0.02, rel=0.03)
    assert mlp.down.weight.numpy().std() == pytest.approx(0.02 / 6**0.5, rel=0.03)
    assert not mlp.up.bias.any()


def test_devices_match_float64(device, dtype, rng):
    model, (x, y) = GPT(GPTConfig(67, 64, 2, 2, 64)), rng.integers(67, size=(2, 3, 64))

    def run(model):
        loss, grad = mt.cross_entropy(model(x), y)
        model.backpropagate(grad)
        return [loss, *gradients(model).values()]

    expected = run(copy.deepcopy(model).to(dtype="float64"))
    for result, wanted in zip(run(model.to(device, dtype)), expected, strict=True):
        assert_close(result, wanted, dtype)


def test_the_future_is_hidden(device):
    model, ids = small_gpt().to(device).eval(), np.array([[1, 2, 3, 4, 5]])
    assert_close(model(ids[:, :3]), model(ids)[:, :3])


def test_it_learns_and_samples_past_its_context(device, dtype):
    model = small_gpt(vocab_size=5).to(device, dtype)
    optimizer = mt.AdamW(model.parameters(), 0.01)
    step = mt.capture(model, optimizer)(training_step(model, optimizer))
    ids = (np.arange(5)[:, None] + np.arange(9)) % 5
    assert [step(ids[:, :-1], ids[:, 1:]) for _ in range(60)][-1].item() < 0.1
    assert list(generate_tokens(model, [0], 20, temperature=0.1, seed=0)) == [
        i % 5 for i in range(1, 21)
    ]
    assert model.training


def test_sampling_never_picks_padding(device, dtype):
    model = GPT(GPTConfig(50257, 4, 1, 1, 8)).to(device, dtype)
    # Every real logit is far below the zero that padding would have.
    model.norm.weight.assign(0)
    model.norm.bias.assign(-10)
    model.head.weight.assign(1)
    model.head.weight[-1] = 0.5
    assert list(generate_tokens(model, [0], 6, seed=0)) == [50256] * 6


@pytest.mark.parametrize("make", [small_gpt, lambda: small_llama(tied=False)])
def test_the_body_is_the_model_without_its_head(make):
    model, ids = copy.deepcopy(make()).eval(), np.array([[1, 2, 3]])
    assert not model.body.training
    assert_equal(model.head(model.body(ids)), model(ids).numpy())
    assert_equal(model.body(ids), model[:-1](ids).numpy())
    assert list(model) == [*model.body, model.head]
    assert list(model.body.state_dict()) == [x for x in model.state_dict() if x != "head.weight"]


def test_a_replaced_layer_runs_however_it_was_set():
    class Shift(mt.Layer):
        def forward(self, x, by=0.0):
            return x + by

    model, ids = small_gpt().eval(), np.array([[1, 2, 3]])
    hidden = model[:-2](ids).numpy()
    model.body = layers.Recompute(model.body)
    model.head = layers.Sequential()
    step = mt.capture(model)(lambda ids: model(ids, by=2.0))
    model[-2] = Shift()
    assert_close(step(ids), hidden + 2)
    model.norm = layers.Sequential(Shift(), Shift())
    assert_close(step(ids), hidden + 4)
    assert "blocks.0.mlp.layer.up.weight" in model.state_dict()
    with pytest.raises(ValueError, match="no layer in it takes the option 'to'"):
        layers.Sequential(model)(ids, to=1)


def test_a_subclass_with_its_own_backward_still_reaches_the_models(rng):
    class Capped(GPT):
        def forward(self, ids):
            logits = ops.tanh(super().forward(ids))
            self.save(logits)
            return logits

        def backward(self, grad):
            (logits,) = self.saved()
            return super().backward(grad * (1 - logits * logits))

    mt.gradcheck(Capped(GPTConfig(7, 5, 1, 2, 8)), rng.integers(7, size=(2, 4)))


def test_backward_runs_through_a_frozen_model():
    class Probe(mt.Layer):
        def forward(self, x):
            return x

        def backward(self, grad):
            seen.append(grad.shape)
            return grad

    seen, model = [], small_gpt().freeze()
    model.dropout = Probe()
    model.backward(model(np.array([[1, 2, 3]])))
    assert seen == [(1, 3, 16)]


def test_errors_name_the_path_to_the_layer():
    path = r"GPT.blocks.0.attention.layer.heads \(MultiHeadAttention\): attention: allow must be"
    with pytest.raises(TypeError, match=path):
        small_gpt()(np.zeros((1, 4), int), allow=np.ones((4, 4)))
    with pytest.raises(ValueError, match="length, 9, is past the context of 8"):
        small_gpt()(np.zeros((1, 9), int))
    with pytest.raises(ValueError, match="3 heads do not divide width 8"):
        GPTConfig(5, 5, 1, 3, 8)
