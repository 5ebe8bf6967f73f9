import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers
from minitorch_ut.core.calls import tensors_in, waiting_calls
from tests.helpers import assert_close, assert_same_state, small_gpt, training_step

IDS = np.arange(16).reshape(2, 8)


def recomputing(model):
    for position, block in enumerate(model.blocks):
        model.blocks[position] = layers.Recompute(block)
    return model


def test_captured_training_with_dropout_is_unchanged(device, dtype):
    def run(wrap):
        mt.seed(0)
        model = wrap(small_gpt(dropout=0.3)).to(device, dtype)
        optimizer = mt.SGD(model.parameters(), 0.1)
        step = mt.capture(model, optimizer)(training_step(model, optimizer))
        return [step(IDS, IDS).item() for _ in range(4)], model.state_dict()

    mt.deterministic(True)
    (losses, state), (expected, expected_state) = run(recomputing), run(lambda model: model)
    assert_close(losses, expected)
    if device != "metal":
        assert_same_state(state, expected_state)


def test_it_keeps_only_its_inputs():
    def saved_elements(model):
        model(IDS)
        calls = waiting_calls()
        count = sum(x.size for call in calls for x in tensors_in(call.saves))
        model.zero_grad()
        return count

    assert saved_elements(recomputing(small_gpt())) < saved_elements(small_gpt()) / 8


def test_a_buffer_is_updated_once_and_seen_as_it_was(device):
    class Counting(mt.Layer):
        def __init__(self):
            super().__init__()
            self.calls = mt.Buffer(0.0)

        def forward(self, x):
            self.calls += 1
            self.save(self.calls.copy())
            return x * self.calls

        def backward(self, grad):
            return grad * self.saved()[0]

    layer, x = layers.Recompute(Counting()).to(device), np.ones(1)
    assert [layer(x).item(), layer(x).item()] == [1, 2]
    assert [layer.backward(x).item(), layer.backward(x).item()] == [2, 1]
    assert layer.layer.calls.item() == 2


def test_a_change_of_mode_before_backward():
    layer = layers.Recompute(layers.Dropout(0.5))
    y = layer(np.ones(4))
    layer.layer.eval()
    with pytest.raises(mt.Error, match="its forward cannot be repeated"):
        layer.backward(y)
