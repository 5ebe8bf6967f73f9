"""Generating again with the same model reuses its captured step, and gives the same tokens."""

import copy
import gc
import weakref

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers
from minitorch_ut.core import graphs
from minitorch_ut.core.members import Kept
from minitorch_ut.models import generate_tokens, kept_decoder
from tests.helpers import scrambled


class Shift(mt.Layer):
    """It favours one token, and can be told to mix positions, which no cache allows."""

    favourite, mixes = 0, False

    def forward(self, x):
        x = mt.ops.cumsum(x, 1) if self.mixes else x
        return x + 3 * (mt.ops.arange(x.shape[-1], device=x.device) == self.favourite)

    def backward(self, grad):
        raise NotImplementedError


def gpt():
    return scrambled(mt.models.GPT(mt.models.GPTConfig(19, 256, 1, 2, 16)))


def draw(model, prompt=(1, 2, 3), count=8):
    return list(generate_tokens(model, list(prompt), count, seed=0, context=256))


@pytest.fixture
def compiled(monkeypatch):
    """The programs that have been compiled."""
    programs, optimized = [], graphs.optimized

    def counted(program, *others):
        programs.append(program)
        return optimized(program, *others)

    monkeypatch.setattr(graphs, "optimized", counted)
    return programs


def test_calls_of_similar_lengths_share_one_graph(device, dtype, compiled):
    model, prompts = gpt().to(device, dtype), [[1, 2, 3], [4], [5] * 20, [1, 2, 3]]
    expected = [draw(copy.deepcopy(model), prompt) for prompt in prompts]
    compiled.clear()
    assert [draw(model, prompt) for prompt in prompts] == expected
    assert len(compiled) == 1


def test_a_longer_call_and_a_batch_get_their_own_caches():
    model = gpt()
    for prompt in ([1, 2], [3] * 130, [[1, 2], [3, 4]], [1, 2]):
        assert draw(model, prompt) == draw(copy.deepcopy(model), prompt)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: scrambled(model, seed=1),
        lambda model: setattr(model[1], "favourite", 7),
        lambda model: scrambled(model[0].to(dtype="float64"), seed=1),
    ],
    ids=["weights", "attribute", "part's dtype"],
)
def test_a_change_to_the_model_is_followed(change):
    model = layers.Sequential(gpt(), Shift())
    before = draw(model)
    change(model)
    assert draw(model) == draw(copy.deepcopy(model)) != before


def test_the_model_is_tried_again():
    model = layers.Sequential(gpt(), Shift())
    before = draw(model)
    model[1].mixes = True
    with pytest.warns(UserWarning, match="runs the whole sequence"):
        draw(model)
    model[1].mixes = False
    assert draw(model) == before


def test_a_call_that_failed_leaves_no_nan_behind(device, dtype):
    model = gpt().to(device, dtype)
    expected, state = draw(model), model.state_dict()
    model.tokens.weight.assign(np.nan)
    with pytest.raises(mt.Error, match="not finite"):
        draw(model, [1] * 20)
    model.load_state_dict(state)
    assert draw(model) == expected


def test_two_calls_may_be_under_way_at_once():
    model, prompts = gpt(), ([1, 2, 3], [9, 8])
    expected = [draw(model, prompt) for prompt in prompts]
    streams = [generate_tokens(model.eval(), prompt, 8, seed=0) for prompt in prompts]
    assert list(zip(*streams, strict=True)) == list(zip(*expected, strict=True))


def test_what_is_kept_is_no_part_of_the_model_and_is_freed_with_it():
    model = gpt()
    names = list(model.state_dict())
    draw(model)
    assert list(model.state_dict()) == names
    assert Kept.take_from(copy.deepcopy(model)) is None
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_moving_frees_the_cache_and_a_large_one_is_not_kept(monkeypatch):
    model = gpt()
    draw(model)
    assert Kept.take_from(model) is not None
    draw(model)
    assert Kept.take_from(model.to()) is None
    monkeypatch.setattr(kept_decoder, "MAX_KEPT_BYTES", 1000)
    draw(model)
    assert Kept.take_from(model) is None
