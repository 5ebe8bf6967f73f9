"""Generation with models that are made of a user's layers."""

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers, ops
from minitorch_ut.models import CachedDecoder, generate_tokens
from tests.helpers import assert_close, scrambled

pytestmark = pytest.mark.filterwarnings("error:CachedDecoder")

IDS = np.array([[1, 2, 3, 4, 5, 6], [9, 8, 7, 6, 5, 1]])


def attend(q, k, v, cache):
    if cache is None:
        return ops.attention(ops.rotary(q), ops.rotary(k), v, causal=True, scale=0.7)[0]
    return cache.attend(cache.rotary(q), cache.rotary(k), v, scale=0.7)


def by_hand(q, k, v, cache):
    if cache is not None:
        return cache.attend(q, k, v, scale=1)
    scores = ops.where(np.tri(q.shape[2], dtype=bool), q @ k.swapaxes(2, 3), -np.inf)
    return ops.softmax(scores) @ v


class Function(mt.Layer):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs, **options):
        return self.function(*inputs, **options)


class Own(mt.Layer):
    """Grouped heads, QK-norm, values of another width, and an auxiliary output."""

    def __init__(self, attend=attend, mix=lambda x, cache: x):
        super().__init__()
        self.tokens, self.mix = layers.Embedding(11, 12), Function(mix)
        self.qkv, self.norm = layers.Linear(12, 18), layers.RMSNorm(4)
        self.attend, self.head = Function(attend), layers.Linear(12, 11)
        scrambled(self).eval()

    def forward(self, ids, cache=None):
        x = self.mix(self.tokens(ids), cache=cache)
        for _ in range(2):
            q, k, v = ops.split(self.qkv(x), [8, 12], axis=2)
            q = self.norm(q.reshape(*ids.shape, 2, 4).swapaxes(1, 2))
            mixed = self.attend(q, self.norm(k[:, None]), v[:, None], cache=cache)
            x = x + mixed.swapaxes(1, 2).reshape(x.shape)
        return self.head(x), x.mean()


class WithoutCache(Own):
    def forward(self, ids):
        return super().forward(ids)


def decoded(model, ids=IDS, capacity=7):
    decoder = CachedDecoder(model, capacity)
    return np.concatenate([decoder(part) for part in np.split(ids, [2, 3, 4], axis=1)], axis=1)


def greedy(model, prompt, count):
    ids = list(prompt)
    for _ in range(count):
        ids.append(int(model(np.array([ids]))[0][0, -1].argmax()))
    return ids[len(prompt) :]


def own_positions(x, cache):
    places = ops.arange(x.shape[1], device=x.device) if cache is None else cache.positions
    return x + ops.sin(places.astype(x.dtype))[:, None]


def rotary_layer(x, cache):
    return layers.Rotary()(x[:, None], cache=cache)[:, 0]


@pytest.mark.parametrize(
    "parts", [{}, {"attend": by_hand, "mix": own_positions}, {"mix": rotary_layer}]
)
def test_a_users_attention_decodes_from_the_cache(device, dtype, parts):
    model = Own(**parts).to(device, dtype)
    assert_close(decoded(model), model(IDS)[0], dtype)


def shifted(x, cache):
    return x + 0.01 * ops.concatenate([ops.zeros_like(x[:, :1]), x[:, :-1]], axis=1)


def by_capacity(x, cache):
    """Drops a token if many before it in the batch chose as it does."""
    chosen = (x[..., :1] > x[..., 1:2]).astype("int64")
    return x * (ops.cumsum(chosen).reshape(chosen.shape) * chosen <= 2)


def windowed(q, k, v, cache):
    if cache is not None:
        return cache.attend(q, k, v)
    return ops.attention(q, k, v, causal=True, allow=~np.tri(q.shape[2], k=-5, dtype=bool))[0]


MIXERS = {
    "a slight token shift": ({"mix": shifted}, "mix"),
    "positions from 0": ({"mix": lambda x, cache: own_positions(x, None)}, "mix"),
    "the length": ({"mix": lambda x, cache: x * x.shape[1] ** 0.1}, "mix"),
    "a mean over all tokens": ({"mix": lambda x, cache: x - x.mean(1, keepdims=True)}, "mix"),
    "an expert's capacity": ({"mix": by_capacity}, "mix"),
    "an ignored cache": ({"attend": lambda *qkv, cache: attend(*qkv, None)}, "attend"),
    "a window that the cache lacks": ({"attend": windowed}, "attend"),
}


@pytest.mark.parametrize("name", MIXERS)
def test_a_layer_that_the_cache_would_break_is_named_and_runs_whole(device, dtype, name):
    parts, culprit = MIXERS[name]
    model = Own(**parts).to(device, dtype)
    with pytest.warns(UserWarning, match=rf"Own.{culprit} \(Function\).*whole sequence") as warned:
        found = decoded(model)
    assert len(warned) == 1
    spans = (0, 2), (2, 3), (3, 4), (4, 6)
    expected = [model(IDS[:, :end])[0][:, start:] for start, end in spans]
    assert_close(found, np.concatenate(expected, axis=1), dtype)


class Forgetful(layers.Sequential):
    def forward(self, x, cache=None):
        return self[0](x)


@pytest.mark.parametrize(
    "mixer",
    [
        layers.Softmax(1),
        layers.MultiHeadAttention(12, 2),
        Forgetful(layers.PositionEmbedding(6, 12)),
    ],
)
def test_so_is_a_built_in_layer(mixer):
    attention = layers.MultiHeadAttention(12, 2, causal=True)
    model = layers.Sequential(layers.Embedding(11, 12), mixer, attention).eval()
    decoder = CachedDecoder(model, 6)
    with pytest.warns(UserWarning, match=r"Sequential\.1"):
        decoder(IDS[:, :5])
    assert_close(decoder(IDS[:, 5:]), model(IDS)[:, 5:])


def test_a_model_is_tried_again_when_it_outgrows_its_trial_or_is_trained(monkeypatch):
    monkeypatch.setattr("minitorch_ut.models.probing.SHORTEST_TRIAL", 2)
    model = Own(windowed)
    with pytest.warns(UserWarning, match="other results with a cache"):
        assert_close(decoded(model), model(IDS)[0])

    gain = mt.Parameter(0.0)
    model = Own(mix=lambda x, cache: x + gain * ops.cumsum(x, 1))
    model.gain, decoder = gain, CachedDecoder(model, 6)
    decoder(IDS)
    gain.assign(1)
    decoder.reset()
    with pytest.warns(UserWarning, match="does not use the cache"):
        decoder(IDS)


def test_without_a_cache_only_a_few_lengths_run(device):
    lengths = set()
    model = WithoutCache(mix=lambda x, cache: lengths.add(x.shape[1]) or shifted(x, cache))
    found = list(generate_tokens(model.to(device), [3, 9], 70, temperature=0))
    assert lengths == {1, 37, 72} | {32, 64}
    assert found[:6] == greedy(model, [3, 9], 6)
    whole = model(np.array([[3, 9, *found]]))[0].numpy()[0, 1:-1]
    assert_close(whole[np.arange(70), found], whole.max(-1))


@pytest.mark.parametrize(
    "make",
    [
        Own,
        lambda: WithoutCache(mix=shifted),
        lambda: WithoutCache(mix=lambda x, cache: x - 3 * x.mean((0, 1))),
    ],
)
def test_a_batch_gives_what_each_row_gives_alone(device, make):
    model, prompts = make().to(device), [[3, 9, 1, 1], [10], [2, 7]]
    expected = [greedy(model, prompt, 4) for prompt in prompts]
    assert generate_tokens(model, prompts, 4, temperature=0) == expected


def test_a_host_read_costs_only_the_graph(device):
    model = Own(mix=lambda x, cache: x if x.max() < 99 else -x).to(device)
    with pytest.warns(UserWarning, match="not captured.*Own.mix.*reading a value on the host"):
        assert_close(decoded(model), model(IDS)[0])


def test_the_context_is_that_of_the_learned_positions():
    model = layers.Sequential(layers.Embedding(11, 11), layers.PositionEmbedding(4, 11))
    found = [list(generate_tokens(model, [1], 9, seed=0, context=x)) for x in (None, 4)]
    assert found[0] == found[1]


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (layers.Sequential(layers.Embedding(11, 4), layers.Flatten()), r"it gave \(1, 8\)"),
        (Own(lambda q, k, v, cache: attend(q, k, v[0], cache)), "attend.*expected q"),
        (len, "expected an mt.Layer"),
    ],
)
def test_a_wrong_model_is_refused(model, message):
    with pytest.raises(mt.Error, match=message):
        list(generate_tokens(model, [1, 2]))
