"""`summary`, `profile` and `debug`."""

import itertools

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers, ops
from tests.helpers import Scale, assert_equal, small_gpt, training_step

IDS = np.arange(16).reshape(2, 8)


def test_summary(device):
    model = layers.Sequential(layers.Linear(4, 1000), layers.ReLU(), layers.Linear(1000, 2))
    model.to(device)[2].freeze()
    assert [line.split() for line in model.summary(np.ones((3, 4))).splitlines()[1:]] == [
        ["-", "Sequential", "(3,", "2)", "7,002"],
        ["0", "Linear", "(3,", "1000)", "5,000"],
        ["1", "ReLU", "(3,", "1000)", "0"],
        ["2", "Linear", "(3,", "2)", "2,002"],
        "7,002 parameters, 5,000 of them trained".split(),
    ]


def test_a_summary_changes_nothing(device):
    model = small_gpt(dropout=0.5).to(device)
    mt.seed(1)
    expected = ops.rand(3, device=device).numpy()
    mt.seed(1)
    assert "blocks.1.mlp.layer.down" in model.summary(IDS)
    assert_equal(ops.rand(3, device=device), expected)
    mt.SGD(model.parameters(), 0.1).step()


def test_profile_gives_each_layer_its_own_time(device, monkeypatch):
    clock = [0.0]
    monkeypatch.setattr("time.perf_counter", lambda: clock[0])

    class Slow(Scale):
        def forward(self, x):
            clock[0] += 1
            return super().forward(x)

        def backward(self, grad):
            clock[0] += 3
            return super().backward(grad)

    model = layers.Sequential(Scale(1.0), Slow(1.0)).to(device)
    step = mt.capture(model)(lambda x: model.backward(model(x)))
    step(np.ones(2))
    with mt.profile() as times:
        for _ in range(2):
            step(np.ones(2))
    found = [(x.name, x.calls, x.forward, x.backward) for x in times.layers]
    assert found[0] == ("Sequential.1 (Slow)", 2, 2, 6)
    assert [x[1:] for x in found[1:]] == [(2, 0, 0)] * 2
    assert "100.0%" in str(times)


class Root(mt.Layer):
    def forward(self, x):
        self.save(y := ops.sqrt(x))
        return y

    def backward(self, grad):
        return grad / (2 * self.saved()[0])


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (-1, r"Sequential.1 \(Root\): forward produced NaN in its output; its inputs and weights"),
        (0, r"Sequential.1 \(Root\): backward produced infinity in an input's gradient"),
        (np.inf, r"Sequential.0 \(Scale\): forward .* already infinity in its input"),
    ],
)
def test_debug_names_the_first_layer(device, value, message):
    model = layers.Sequential(Scale(1.0), Root(), Scale(1.0)).to(device)
    step = mt.capture(model)(lambda x: model.backward(ops.ones_like(model(x))))
    for _ in range(2):
        step(np.ones(1))
    with mt.debug(), pytest.raises(FloatingPointError, match=message):
        step(np.full(1, float(value)))


def test_debug_changes_no_result():
    def losses(context):
        mt.seed(0)
        model = small_gpt(dropout=0.2)
        optimizer = mt.AdamW(model.parameters())
        step = mt.capture(model, optimizer)(training_step(model, optimizer))
        with context():
            return [step(*batch).item() for batch in itertools.repeat((IDS, IDS), 3)]

    assert losses(mt.debug) == losses(mt.enable_grad)
