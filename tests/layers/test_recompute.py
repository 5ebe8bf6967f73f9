import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers
from minitorch_ut.core.calls import tensors_in, waiting_calls
from tests.helpers import assert_close, assert_same_state, normal, small_gpt, training_step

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


class ByHand(mt.Layer):
    """Recomputation as a user might write it."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        self.save(x)
        with mt.no_grad():
            return self.layer(x)

    def backward(self, grad):
        with mt.enable_grad():
            self.layer(*self.saved())
        return self.layer.backward(grad)


@pytest.mark.parametrize("wrap", [layers.Recompute, ByHand])
def test_a_layer_that_was_also_called_earlier(wrap, rng):
    shared, x = layers.Tanh(), normal(rng, 3, 4)
    model = layers.Sequential(shared, wrap(shared))
    y = model(x)
    _, grad = mt.mse(y, np.zeros((3, 4)))
    assert_close(model.backward(grad), grad * (1 - y * y) * (1 - np.tanh(x) ** 2))


def test_gradients_still_know_their_calls(rng):
    class Both(mt.Layer):
        def __init__(self):
            super().__init__()
            self.shared = layers.Tanh()

        def forward(self, a, b):
            return self.shared(a), self.shared(b)

        def backward(self, a_grad, b_grad):
            return self.shared.backward(a_grad), self.shared.backward(b_grad)

    model = layers.Recompute(Both())
    outputs = model(*normal(rng, 2, 3, 4))
    grads = [mt.mse(y, np.zeros((3, 4)))[1] for y in outputs]
    for found, grad, y in zip(model.backward(*grads), grads, outputs, strict=True):
        assert_close(found, grad * (1 - y * y))
