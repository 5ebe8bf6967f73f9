import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers
from minitorch_ut.models import ByteTokenizer, CachedDecoder, generate, generate_tokens
from minitorch_ut.models.sampling import Sampler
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


@pytest.mark.parametrize("name", MODELS)
def test_greedy_tokens_are_those_of_whole_passes(device, name):
    model, ids = scrambled(MODELS[name]()).to(device).eval(), [3, 1]
    while len(ids) < 9:
        ids.append(int(model(np.array([ids]))[0, -1].argmax()))
    assert list(generate_tokens(model, ids[:2], 7, temperature=0)) == ids[2:]
    assert list(generate_tokens(model, ids[:2], 7, temperature=0, stop=ids[2:3])) == []


def test_each_row_of_a_batch_gives_what_it_gives_alone(device):
    """One prompt is longer than the context, and all run past it."""
    model = scrambled(MODELS["llama"]()).to(device)
    prompts = [[3, 1, 4], [5], list(range(11)), [9, 2, 6, 5, 3, 5]]

    def greedy(prompt, **options):
        return list(generate_tokens(model, prompt, 12, temperature=0, **options))

    alone = [greedy(prompt) for prompt in prompts]
    assert greedy(prompts) == alone
    assert model.training
    assert len({tuple(row) for row in alone}) == 4
    for stops in ([alone[1][2]], [[row[3]] for row in alone]):
        own = stops if len(stops) > 1 else [stops] * 4
        cut = [row[: (row + x).index(x[0])] for row, x in zip(alone, own, strict=True)]
        assert greedy(prompts, stop=stops) == cut


def test_a_batch_of_texts_stops_row_by_row_and_draws_apart():
    model, prompts = scrambled(small_llama(vocab_size=128, tied=False)), ["a", "", "longer", "a"]

    def texts(prompt, **options):
        return generate(model, ByteTokenizer(), prompt, 10, vocab_size=128, **options)

    stop = "".join(texts("a", temperature=0))[3:5]
    alone = ["".join(texts(prompt, temperature=0, stop=stop)) for prompt in prompts]
    assert texts(prompts, temperature=0, stop=stop) == alone
    assert len(alone[0]) <= 3 < max(map(len, alone))
    drawn = texts(prompts, seed=1)
    assert "".join(texts("a", seed=1)) == drawn[0] != drawn[3]
    assert texts([]) == []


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
        ({"prompt": [[1], []]}, "one or more ids"),
        ({"prompt": [[1], [2]], "stop": [[1]]}, "a list for each of the 2 prompts"),
        ({"prompt": [19]}, "id 19 is out of range"),
    ],
)
def test_bad_options(options, message):
    with pytest.raises(mt.Error, match=message):
        list(generate_tokens(small_gpt(), **{"prompt": [1]} | options))
