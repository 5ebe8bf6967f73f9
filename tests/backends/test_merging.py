"""A program gives the same results with its ops merged. Only CUDA merges, but any device can."""

import collections

import numpy as np
import pytest

import minitorch_ut as mt
from examples import own_gpt
from minitorch_ut import layers, ops
from minitorch_ut.backends import get_backend
from minitorch_ut.backends.merging import merged
from minitorch_ut.core import dispatch
from tests.helpers import assert_close, gradients, normal


@pytest.fixture
def merged_ops(device, monkeypatch):
    """Has replays run the merged program, and counts its ops."""
    backend, counts = get_backend(device), collections.Counter()
    compile_program = backend.compile

    def compile_merged(program, arguments, state):
        program = merged(program)
        counts.update(x.args[0] if x.op == "elementwise" else x.op for x in program.instructions)
        return compile_program(program, arguments, state)

    monkeypatch.setattr(backend, "compile", compile_merged)
    return counts


@pytest.mark.parametrize("recomputes", [False, True])
@pytest.mark.parametrize("own", [False, True])
def test_a_gpt_merges_however_it_is_written(
    device, dtype, own, recomputes, merged_ops, monkeypatch
):
    # Too wide for a narrow chain.
    sizes, ids = (11, 6, 2, 1, 40), np.arange(18).reshape(3, 6) % 11
    model = own_gpt.GPT(*sizes) if own else mt.models.GPT(mt.models.GPTConfig(*sizes))
    model.to(device, dtype)

    def function(ids):
        model.zero_grad()
        model.backpropagate(mt.cross_entropy(model(ids), ids)[1])

    function(ids)
    expected, captured = gradients(model), mt.capture(model)(function)
    monkeypatch.setattr(get_backend(device), "recomputes_activation", lambda y: recomputes)
    for _ in range(3):
        captured(ids)
        for name, found in gradients(model).items():
            assert_close(found, expected[name], dtype)
    assert merged_ops["matmul_and_activation_backward"] == 2
    assert merged_ops["attention_backward_and_sum"] == 2
    assert merged_ops["layer_norm_backward_and_sum"] == 4
    # Only the positions' addition and their gradient are left.
    assert [merged_ops[x] for x in ("add", "accumulate_rows", "activation")] == [1, 1, 0]


def product(x, weight):
    return ops.linear(x, weight)[0]


def also_used_alone(x, weight):
    y = product(x, weight)
    return (x + y) * y


def term_made_later(x, weight):
    y = product(x, weight)
    return (y + x * 2) * 1


def term_changed_in_between(x, weight):
    term = x * 1
    y = product(x, weight)
    term *= 3
    return (term + y) * 1


def sum_changed_later(x, weight):
    total = x + product(x, weight)
    total[1] *= 2
    return total.swapaxes(0, 1) * 1


def summed_after_a_change(x, weight):
    _, saved = ops.layer_norm(x, weight[0], None, 1e-5)
    dx, total = ops.layer_norm_backward(x * x, saved), ops.zeros(4, device=x.device)
    dx *= 2
    dispatch.run("accumulate_rows", total, dx.reshape(16, 4), updates=[total])
    return total


@pytest.mark.parametrize(
    "function",
    [
        also_used_alone,
        term_made_later,
        term_changed_in_between,
        sum_changed_later,
        summed_after_a_change,
        lambda x, weight: x + product(x, weight),
        lambda x, weight: (x + product(x, weight) + product(x, weight.T)) * 1,
        lambda x, weight: (product(x, weight) + product(x, weight.T)) * 1,
        lambda x, weight: ops.concatenate([x + product(x, weight), x]),
        lambda x, weight: (x.swapaxes(0, 1) + product(x, weight)) * 1,
        lambda x, weight: (x + product(x, weight).swapaxes(0, 1)) * 1,
        lambda x, weight: (x[0] + product(x, weight)) * 1,
        lambda x, weight: (x[2:] + product(x[:2], weight)) * 1,
        lambda x, weight: (x[2:] + product(x, weight)[:2]) * 1,
        lambda x, weight: (x - product(x, weight)) * 1,
        lambda x, weight: (product(x, weight) + 1) * 1,
        lambda x, weight: (x + ops.linear(x, weight, activation="tanh")[0]) * 1,
    ],
)
def test_near_misses_keep_their_results(device, function, merged_ops, rng):
    x, weight = (mt.tensor(normal(rng, *x), "float32", device) for x in ((4, 4, 4), (4, 4)))
    captured = mt.capture()(function)
    for _ in range(3):
        assert_close(captured(x, weight), function(x, weight), "float32")
    assert merged_ops


def test_an_activation_that_was_changed_is_not_computed_again(device, monkeypatch, rng):
    monkeypatch.setattr(get_backend(device), "recomputes_activation", lambda y: True)
    up, down = layers.Linear(3, 5, activation="gelu").to(device), layers.Linear(5, 2).to(device)
    hidden = up(normal(rng, 4, 3))
    hidden *= 2
    down.backward(ops.ones_like(down(hidden)))
    assert_close(down.weight.grad, hidden.numpy().T @ np.ones((4, 2)), "float32")
