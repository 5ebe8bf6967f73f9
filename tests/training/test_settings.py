"""An optimizer's settings take effect when they are set."""

import numpy as np
import pytest

import minitorch_ut as mt
from tests.helpers import assert_equal

GRADIENT = np.array([[3.0, -4.0], [0.5, 2.0]])


def weights_after(kind, given, changed, captured):
    weight = mt.Parameter(np.ones((2, 2)))
    optimizer = kind([weight], 0.1, **given)
    start = optimizer.state_dict()

    def plain(scale):
        weight.accumulate(scale * GRADIENT**2 + GRADIENT)
        optimizer.step()

    step = mt.capture(optimizer)(plain) if captured else plain
    step(1.0), step(1.0)
    for name, value in changed.items():
        setattr(optimizer, name, value)
        assert getattr(optimizer, name) == value
    weight.assign(1)
    optimizer.load_state_dict(start)
    step(1.0), step(-1.0), step(0.0)
    return weight.numpy()


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize(
    ("kind", "setting"),
    [
        (mt.AdamW, {"weight_decay": 0}),
        (mt.AdamW, {"betas": (0.5, 0.6)}),
        (mt.AdamW, {"clip_norm": 1.0}),
        (mt.Adam, {"eps": 1.0}),
        (mt.SGD, {"momentum": 0.9}),
        (mt.SGD, {"clip_value": 1.0}),
        (mt.Muon, {"ns_steps": 1}),
    ],
)
def test_setting_one_equals_giving_it(kind, setting, captured):
    expected = weights_after(kind, setting, {}, captured)
    assert_equal(weights_after(kind, {}, setting, captured), expected)
    assert not np.array_equal(weights_after(kind, {}, {}, captured), expected)


def test_a_group_keeps_its_own_value():
    first, second = mt.Parameter(1.0), mt.Parameter(1.0)
    optimizer = mt.SGD([{"params": [first]}, {"params": [second], "weight_decay": 0}], 1.0)
    optimizer.weight_decay = 0.5
    optimizer.step()
    assert (first.item(), second.item()) == (0.5, 1)
    with pytest.raises(ValueError, match="every group has a weight_decay of its own"):
        mt.SGD([{"params": [first], "weight_decay": 0}], 1.0).weight_decay = 0.5


def test_settings_that_cannot_work_are_loud():
    optimizer = mt.AdamW([mt.Parameter(1.0)])
    with pytest.raises(ValueError, match="betas must be two numbers"):
        optimizer.betas = 0.9
    assert optimizer.betas == (0.9, 0.999)
    with pytest.warns(UserWarning, match="AdamW has no setting 'momentum'"):
        optimizer.momentum = 0.9
    with pytest.raises(mt.Error, match="setting eps inside a captured function"):
        mt.capture(optimizer)(lambda: setattr(optimizer, "eps", 0.1))()
    for eps in (0, 1e-50):
        with pytest.raises(ValueError, match="eps must be at least"):
            mt.Adam([mt.Parameter(1.0)], eps=eps)
    with pytest.raises(ValueError, match="batch_size is fixed"):
        mt.Batches(np.ones(4), batch_size=2).batch_size = 4
