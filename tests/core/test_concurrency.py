"""Threads, pickles and forks."""

import copy
import multiprocessing
import pickle
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers, ops
from tests.helpers import (
    Scale,
    assert_close,
    assert_equal,
    assert_same_state,
    normal,
    small_gpt,
    training_step,
)

IDS = np.arange(16).reshape(2, 8)


@pytest.fixture(autouse=True)
def _with_frequent_switches():
    before = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(before)


def on_threads(function, items):
    with ThreadPoolExecutor(4) as threads:
        return list(threads.map(function, items))


def test_one_captured_function_on_several_threads(device, rng):
    model = layers.Sequential(layers.Linear(32, 64), layers.GELU(), layers.Linear(64, 8))
    predict, inputs = mt.capture(model.to(device).eval())(model), normal(rng, 40, 16, 32)
    for actual, x in zip(on_threads(lambda x: predict(x).numpy(), inputs), inputs, strict=True):
        assert_close(actual, model(x))


def test_separate_models_on_separate_threads(device):
    mt.deterministic(True)
    shared = layers.ReLU()

    def train(job):
        model, captured = job
        model.norm = layers.Sequential(model.norm, shared)
        optimizer = mt.AdamW(model.parameters(), 0.01)
        step = training_step(model, optimizer)
        step = mt.capture(model, optimizer)(step) if captured else step
        for length in (8, 4, 8):
            model.zero_grad()
            step(IDS[:, :length], IDS[:, :length])
        return {name: x.numpy() for name, x in model.state_dict().items()}

    jobs = [(small_gpt().to(device), captured) for captured in (True, False, True, False)]
    expected = [train(job) for job in copy.deepcopy(jobs)]
    for actual, wanted in zip(on_threads(train, jobs), expected, strict=True):
        assert_same_state(actual, wanted)


def test_forward_on_one_thread_and_backward_on_another():
    layer = Scale(2.0)
    on_threads(layer, [np.full(1, 3.0)])
    layer.backward(np.ones(1))
    assert layer.w.grad.item() == 3


def test_another_threads_draws_leave_recompute_alone(device):
    class Interrupted(mt.Layer):
        def forward(self, x):
            thread = threading.Thread(target=lambda: drawn.append(ops.rand((), device=device)))
            thread.start()
            thread.join()
            return x

        def backward(self, grad):
            return grad

    inner = [layers.Dropout(0.5), Interrupted(), layers.Dropout(0.5)]
    model, drawn = layers.Recompute(layers.Sequential(*inner)).to(device), []
    y = model(np.ones(256))
    assert_equal(model.backward(np.ones(256)), y.numpy())
    assert len({x.item() for x in drawn}) == 2


def test_tensors_layers_and_optimizers_pickle(device, dtype):
    mt.deterministic(True)
    model = small_gpt().to(device, dtype)
    model.norm.freeze()
    optimizer = mt.AdamW(model.parameters(), 0.01)
    training_step(model, optimizer)(IDS, IDS)
    model.backpropagate(mt.cross_entropy(model(IDS), IDS)[1])
    view, schedule = model(IDS)[::-1, 2], mt.warmup_cosine(1.0, 10, 2)

    copies = pickle.loads(pickle.dumps((model, optimizer, view, schedule, mt.EMA(model))))
    twin, twins_optimizer, twins_view, twins_schedule, _ = copies
    assert (twins_view.device, twins_view.dtype, twins_schedule(5)) == (device, dtype, schedule(5))
    assert_equal(twins_view, view.numpy())
    assert twin.head.weight is twin.tokens.weight
    model.backpropagate(np.zeros((2, 8, 19)))
    for pair in ((model, optimizer), (twin, twins_optimizer)):
        training_step(*pair)(IDS, IDS)
    assert_same_state(twin.state_dict(), model.state_dict())


def answer_in_a_child(function):
    context = multiprocessing.get_context("fork")
    ours, theirs = context.Pipe()

    def answer():
        with warnings.catch_warnings(record=True, action="always") as caught:
            try:
                theirs.send((function(), [str(x.message) for x in caught]))
            except mt.Error as error:
                theirs.send((None, [str(error)]))

    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        (child := context.Process(target=answer, daemon=True)).start()
    theirs.close()
    assert ours.poll(60)
    child.join(60)
    return ours.recv()


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux forks safely")
def test_a_forked_worker_runs_or_says_to_use_spawn(device):
    model = small_gpt().to(device).eval()
    predict = mt.capture(model)(model)
    expected = [predict(IDS).numpy() for _ in range(3)][-1]
    result, messages = answer_in_a_child(lambda: predict(IDS).numpy())
    assert all("spawn" in message for message in messages)
    if device == "cpu":
        assert_close(result, expected)
    else:
        assert (result, len(messages)) == (None, 1)
