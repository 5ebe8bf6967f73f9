"""A captured function gives what the plain one gives, whatever changes around it."""

import dataclasses
import gc
import itertools
import types
import warnings
import weakref

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers, ops
from tests.helpers import Scale, assert_equal, small_gpt, training_step

X = np.ones(2)


class Stack(mt.Layer):
    power = 1

    def __init__(self):
        super().__init__()
        self.blocks = [Scale(2.0), Scale(3.0)]
        self.settings = types.SimpleNamespace(gain=1.0, more={"shift": 0})
        self.table = np.ones(2)
        self.constant = ops.ones(2)

    def forward(self, x):
        for block in self.blocks:
            x = block(x)
        x = x * self.settings.gain + self.settings.more["shift"]
        return (x * self.table * self.constant) ** self.power


class Negated(Scale):
    def forward(self, x):
        return -x


CHANGES = {
    "pop": lambda m: m.blocks.pop(),
    "append": lambda m: m.blocks.append(m.blocks[0]),
    "item": lambda m: m.blocks.__setitem__(0, Scale(5.0).to(m.constant.device)),
    "parameter": lambda m: setattr(m.blocks[0], "w", mt.Parameter(m.constant * 7)),
    "namespace": lambda m: setattr(m.settings, "gain", 0.5),
    "dict": lambda m: m.settings.more.update(shift=1),
    "array": lambda m: m.table.fill(4),
    "tensor": lambda m: setattr(m, "constant", m.constant * 2),
    "shadowed": lambda m: setattr(m, "power", 2),
    "class": lambda m: setattr(m.blocks[0], "__class__", Negated),
    "method": lambda m: setattr(m.blocks[1], "forward", lambda x: x),
    "dtype": lambda m: m.blocks[0].to(dtype="bfloat16").w.assign(4),
}


@pytest.mark.parametrize("declared", [True, False])
@pytest.mark.parametrize("change", CHANGES)
def test_a_model_that_changes_after_capture(device, change, declared):
    model, x = Stack().to(device).eval(), ops.ones(2, device=device)
    model.constant = x.copy()
    captured = mt.capture(*[model] * declared)(lambda x: model(x))
    assert [captured(x).tolist() for _ in range(2)] == [[6, 6]] * 2
    CHANGES[change](model)
    expected = model(x).tolist()
    assert expected != [6, 6]
    assert [captured(x).tolist() for _ in range(2)] == [expected] * 2


def test_dropouts_that_change_or_are_replaced(device):
    model, x = layers.Sequential(layers.Dropout(0.5)).to(device), np.ones(64)
    captured = mt.capture(model)(model)
    for p in (0.2, 0.3, 0.4, 0.6, 0.7):
        model[0] = layers.Dropout(p)
        assert [captured(x).max().item() for _ in range(2)] == pytest.approx([1 / (1 - p)] * 2)
    model[0].p = 0
    assert_equal(captured(x), x)


def test_a_class_that_changes(monkeypatch):
    model = Stack().eval()
    captured = mt.capture(model)(model)
    assert [captured(X)[0].item() for _ in range(2)] == [6, 6]
    monkeypatch.setattr(Stack, "power", 2)
    assert captured(X)[0].item() == 36
    monkeypatch.setattr(Stack, "forward", lambda self, x: x * 5)
    assert [captured(X)[0].item() for _ in range(2)] == [5, 5]


def test_what_was_never_read_selects_no_graph():
    model, traces = small_gpt(), []
    optimizer = mt.AdamW(model.parameters())
    plain, ids = training_step(model, optimizer), np.ones((1, 4), int)
    step = mt.capture(model, optimizer)(lambda x: traces.append(1) or plain(x, x))
    model.history = []
    for count in range(4):
        model.history.append(step(ids).item())
        model.steps, optimizer.lr = count, 0.1 * count
        model.eval().train()
    assert len(traces) == 1


SCALE = 1.0


def test_variables_around_the_function(monkeypatch):
    shift, config, table = 0, types.SimpleNamespace(gain=1), {"power": 1}
    optimizer = mt.SGD(Scale(1.0).parameters(), 1.0)

    def helper(x):
        return x * SCALE

    @mt.capture()
    def function(x):
        return (helper(x) * config.gain * optimizer.lr + shift) ** table["power"]

    def twice():
        return [function(X)[0].item() for _ in range(2)]

    assert twice() == [1, 1]
    shift = 1
    assert twice() == [2, 2]
    config.gain = 2
    assert twice() == [3, 3]
    table["power"] = 2
    assert twice() == [9, 9]
    monkeypatch.setitem(globals(), "SCALE", 2.0)
    assert twice() == [25, 25]
    optimizer.lr = 0.5
    assert twice() == [9, 9]


def stateful(forward, **state):
    layer = type("Stateful", (mt.Layer,), {"forward": forward})().eval()
    for name, value in state.items():
        setattr(layer, name, value)
    return layer


def counts(self, x):
    self.count += 1
    return x * self.count


def toggles(self, x):
    self.sign = -self.sign
    return x * self.sign


@pytest.mark.parametrize(
    "make",
    [
        lambda: stateful(counts, count=0),
        lambda: stateful(toggles, sign=1),
        lambda: stateful(lambda self, x: self.seen.append(x) or sum(self.seen), seen=[]),
        lambda: stateful(lambda self, x: x * next(self.counter), counter=itertools.count()),
        lambda: stateful(lambda self, x: x * self.rng.random(), rng=np.random.default_rng(0)),
    ],
)
def test_python_state_in_a_layer(make):
    plain, layer = make(), make()
    captured = mt.capture(layer)(layer)
    assert [captured(X).tolist() for _ in range(5)] == [plain(X).tolist() for _ in range(5)]


def test_a_tensor_that_replaces_itself_is_refused():
    def adds(self, x):
        self.h = x if self.h is None else self.h + x
        return self.h

    layer = stateful(adds, h=None)
    captured = mt.capture(layer)(layer)
    assert captured(X).tolist() == [1, 1]
    with pytest.raises(mt.Error, match=r"replaced Stateful.h.*mt.Buffer"):
        captured(X)


def test_a_replay_sets_the_attributes_that_the_function_sets(device):
    def notes(self, x):
        traces.append(1)
        self.latest, self.length = {"doubled": (x * 2)[::-1]}, len(x)
        return x + 1

    layer, traces = stateful(notes).to(device), []
    captured = mt.capture(layer)(layer)
    for values in ([1.0, 2.0], [3.0], [4.0, 5.0], [6.0]):
        captured(np.array(values))
        assert layer.latest["doubled"].tolist() == [2 * x for x in values[::-1]]
        assert layer.length == len(values)
    assert len(traces) == 2


def test_an_argument_object_that_changes():
    @dataclasses.dataclass(eq=False)
    class Batch:
        x: object

    function = mt.capture()(lambda batch: mt.tensor(batch.x) * 2)
    for batch in (Batch(np.ones(2)), Batch(ops.ones(2))):
        assert [function(batch).tolist() for _ in range(2)] == [[2, 2]] * 2
        batch.x[...] = 2
        assert function(batch).tolist() == [4, 4]
        batch.x = batch.x + 1
        assert function(batch).tolist() == [6, 6]


def test_keywords_in_another_order():
    function = mt.capture()(lambda a, b: a - b)
    assert function(a=X, b=X * 3).tolist() == function(b=X * 3, a=X).tolist() == [-2, -2]


def test_changes_that_no_replay_repeats_are_named():
    total = 0

    def counts_up(x):
        nonlocal total
        total += 1
        return x * total

    for function, arguments, named in [
        (counts_up, [X], "changed total"),
        (lambda x: x + np.random.rand(), [X], "NumPy's random state"),
        (lambda x, out: out.append(x * 2), [X, []], "a list or a dict among its arguments"),
    ]:
        with pytest.warns(UserWarning, match=named):
            mt.capture()(function)(*arguments)


def test_endless_tracing_warns_once_and_names_what_varies():
    layer = stateful(counts, count=0)
    for function, call, named in [
        (lambda x: x + 1, lambda f, i: f(np.ones(i % 30 + 1)), r"argument x \(shape \(15,\)"),
        (lambda x, step: x + step, lambda f, i: f(X, i), "argument step"),
        (layer, lambda f, i: f(X), "Stateful.count"),
    ]:
        captured = mt.capture()(function)
        with pytest.warns(UserWarning, match=f"traced 16 times.*{named}") as caught:
            assert len([call(captured, i) for i in range(40)]) == 40
        assert len(caught) == 1


def test_a_few_shapes_are_no_endless_tracing():
    function = mt.capture()(lambda x: x + 1)
    with warnings.catch_warnings(action="error"):
        assert len([function(np.ones(i % 8)) for i in range(200)]) == 200


def test_a_dropped_step_is_freed_without_a_collection(device):
    model, ids = small_gpt().to(device), np.ones((1, 4), int)
    optimizer = mt.AdamW(model.parameters())
    step = mt.capture(model, optimizer)(training_step(model, optimizer))
    for _ in range(3):
        step(ids, ids)
    watchers = [weakref.ref(x) for x in (model, optimizer, model.norm.weight._storage)]
    gc.disable()
    try:
        del model, optimizer, step
        assert [watcher() for watcher in watchers] == [None] * 3
    finally:
        gc.enable()
