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
    model, exact = scrambled(MODELS[name]()).to(device, dtype).eval(), MODELS[name]().eval()
    for own, weight in zip(
        exact.to("cpu", "float64").parameters(), model.parameters(), strict=True
    ):
        own.assign(weight.astype("float32").numpy())
    decoder = CachedDecoder(model, 6)
    for ids in (IDS, IDS[::-1]):
        parts = [decoder(part) for part in np.split(ids, cuts, axis=1)]
        assert_close(np.concatenate(parts, axis=1), exact(ids), dtype)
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


class Masked(layers.Sequential):
    """A model that makes its own masks from the ids."""

    def __init__(self, model, masks):
        super().__init__(model)
        self.masks = masks

    def forward(self, ids, cache=None):
        return self[0](ids, cache=cache, **self.masks(ids))


def window(ids):
    return {"allow": ~np.tri(ids.shape[1], k=-2, dtype=bool)}


MASKS = {
    "window": window,
    "hidden id": lambda ids: {"allow": (ids != 2)[:, None, None]},
    "padding": lambda ids: {"key_lengths": np.minimum([2, 3], ids.shape[1])},
    "only when several": lambda ids: window(ids) if ids.shape[1] > 2 else {},
}


@pytest.mark.parametrize(
    ("masks", "cuts"),
    [
        *[(x, cuts) for x in ("window", "hidden id", "padding") for cuts in ([3], [1, 2, 3, 4])],
        ("only when several", [1, 2]),
    ],
)
def test_a_mask_holds_while_decoding(device, masks, cuts):
    model = Masked(scrambled(MODELS["llama"]()), MASKS[masks]).to(device).eval()
    decoder = CachedDecoder(model, 6)
    with pytest.warns(UserWarning, match="heads.*cannot be applied to cached keys") as warned:
        parts = [decoder(part) for part in np.split(IDS, cuts, axis=1)]
    assert len(warned) == 1
    assert_close(np.concatenate(parts, axis=1), model(IDS))
    decoder.reset()
    assert_close(decoder(IDS[::-1]), model(IDS[::-1]))


def test_generating_with_a_mask():
    model, ids = Masked(scrambled(small_gpt()), window).eval(), [3]
    while len(ids) < 7:
        ids.append(int(model(np.array([ids]))[0, -1].argmax()))
    with pytest.warns(UserWarning, match="runs the whole sequence") as warned:
        assert list(generate_tokens(model, [3], 6, temperature=0, context=8)) == ids[1:]
    assert warned[0].filename == __file__


def test_attention_that_is_left_training_keeps_its_dropout():
    model = scrambled(small_gpt()).eval()
    model.blocks[0].attention.layer.heads.train().dropout = 1.0
    with pytest.warns(UserWarning, match="dropout cannot be applied"):
        assert_close(CachedDecoder(model, 6)(IDS), model(IDS))


def test_a_layer_that_keeps_no_cache():
    class Turned(layers.Sequential):
        def forward(self, x):
            return self[0](x[:, None])[:, 0]

    model = scrambled(small_gpt()).eval()
    model.dropout = Turned(layers.Rotary()).eval()
    with pytest.warns(UserWarning, match=r"dropout.0 \(Rotary\) keeps no cache"):
        decoder = CachedDecoder(model, 6)
    assert_close(np.concatenate([decoder(IDS[:, :3]), decoder(IDS[:, 3:])], 1), model(IDS))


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
        ({"vocab_size": -1}, "vocab_size must be a positive integer"),
        ({"stop": ["\n"]}, "stop takes ids"),
        ({"stop": [[1, 2]]}, "each stop must be one id"),
        ({"stop": [""]}, "a string that is not empty"),
        ({"prompt": []}, "one or more ids"),
        ({"prompt": [19]}, "id 19 is out of range"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(mt.Error, match=message):
        list(generate_tokens(small_gpt(), **{"prompt": [1]} | options))
