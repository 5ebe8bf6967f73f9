import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers
from minitorch_ut.models import ByteTokenizer, CachedDecoder, generate, generate_tokens
from minitorch_ut.models.generation import Sampler
from tests.helpers import assert_close, scrambled, small_gpt, small_llama

MODELS = {"gpt": small_gpt, "llama": lambda: small_llama(kv_heads=2, tied=False)}
IDS = np.array([[1, 2, 3, 4, 5], [9, 8, 7, 6, 5]])


def test_llamas_gradient(rng):
    model = small_llama(0.1, 7, kv_heads=2, hidden=6)
    assert mt.gradcheck(model, rng.integers(7, size=(2, 4))) is None


@pytest.mark.parametrize("cuts", [[], [3], [1, 2, 3, 4], [1, 4]])
@pytest.mark.parametrize("name", MODELS)
def test_cached_decoding_gives_the_same_logits(device, dtype, name, cuts):
    model = scrambled(MODELS[name]()).to(device, dtype).eval()
    decoder = CachedDecoder(model, 6)
    for ids in (IDS, IDS[::-1]):
        parts = [decoder(part) for part in np.split(ids, cuts, axis=1)]
        assert_close(np.concatenate(parts, axis=1), model(ids), dtype)
        decoder.reset()


def test_the_cache_refuses_what_would_be_wrong():
    decoder = CachedDecoder(small_gpt().eval(), 6)
    decoder(IDS)
    with pytest.raises(mt.Error, match=r"5 \+ 2 tokens are past its capacity of 6"):
        decoder(IDS[:, :2])
    with pytest.raises(mt.Error, match="of one batch size"):
        decoder(IDS[:1, :1])

    class Forgetful(layers.Sequential):
        def forward(self, x, cache):
            return self[2](self[1](self[0](x)), cache=cache)

    attention = layers.MultiHeadAttention(4, 1, causal=True)
    model = Forgetful(layers.Embedding(10, 4), layers.PositionEmbedding(8, 4), attention)
    with pytest.raises(mt.Error, match="1 did not get the option `cache`"):
        CachedDecoder(model.eval(), 6)(IDS)


@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens_are_those_of_whole_passes(device, name):
    model, ids = scrambled(MODELS[name]()).to(device).eval(), [3, 1]
    while len(ids) < 9:
        ids.append(int(model(np.array([ids]))[0, -1].argmax()))
    assert list(generate_tokens(model, ids[:2], 7, temperature=0)) == ids[2:]
    assert list(generate_tokens(model, ids[:2], 7, temperature=0, stop=ids[2:3])) == []


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "expected"),
    [
        (1, None, 1, [0.1, 0.4, 0.2, 0.3]),
        (0.5, None, 1, np.array([1, 16, 4, 9]) / 30),
        (1, 2, 1, [0, 4 / 7, 0, 3 / 7]),
        (1, None, 0.75, [0, 4 / 9, 2 / 9, 3 / 9]),
        (1, 3, 0.75, [0, 4 / 7, 0, 3 / 7]),
        (1, None, 0, [0, 1, 0, 0]),
        (1e-30, None, 1, [0, 1, 0, 0]),
    ],
)
def test_the_odds_of_each_token(rng, temperature, top_k, top_p, expected):
    sampler = Sampler(rng, temperature, top_k, top_p, 4)
    logits = np.log(np.float32([0.1, 0.4, 0.2, 0.3, 9]))
    shares = np.bincount([sampler(logits) for _ in range(3000)], minlength=4) / 3000
    np.testing.assert_allclose(shares, expected, atol=0.03)
    assert ((shares > 0) == np.greater(expected, 0)).all()


def test_text_streams_and_the_models_mode_comes_back():
    model = small_gpt(dropout=0.5, vocab_size=256)
    pieces = generate(model, ByteTokenizer(), "a prompt past the context", 10**9, seed=0)
    assert next(pieces)
    assert not model.training
    del pieces
    assert model.training
    assert list(ByteTokenizer().stream("aé€".encode())) == ["a", "é", "€"]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"temperature": -1}, "temperature must be a number of 0 or more"),
        ({"top_k": 0}, "top_k must be a positive integer"),
        ({"top_p": 1.5}, "top_p must be a number from 0 to 1"),
        ({"prompt": []}, "one or more ids"),
        ({"prompt": [19]}, "id 19 is out of range"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(mt.Error, match=message):
        list(generate_tokens(small_gpt(), **{"prompt": [1]} | options))
