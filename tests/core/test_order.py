"""Backward calls that come out of order, are forgotten, or are cut short."""

import copy
import warnings

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers, ops
from tests.helpers import Scale, assert_close, assert_same_state, gradients, normal, training_step

LABELS = np.array([0, 1, 2])


def mlp():
    return layers.Sequential(layers.Linear(4, 5), layers.Tanh(), layers.Linear(5, 3))


LOSSES = {
    "cross_entropy": lambda y: mt.cross_entropy(y, LABELS)[1],
    "overwritten": lambda y: mt.cross_entropy(y, LABELS, overwrite=True)[1],
    "scaled": lambda y: mt.mse(y / 2, ops.ones_like(y))[1] / 2,
    "reshaped": lambda y: mt.l1(y.reshape(9), np.ones(9))[1].reshape(3, 3),
}


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("loss", LOSSES)
def test_backward_finds_the_call_that_its_gradient_belongs_to(device, rng, loss, captured):
    model, batches = mlp().to(device), normal(rng, 3, 3, 4)
    twin = copy.deepcopy(model)
    expected = [twin.backward(LOSSES[loss](twin(x))) for x in batches]

    def out_of_order(*inputs):
        grads = [LOSSES[loss](y) for y in [model(x) for x in inputs]]
        return [model.backward(grad) for grad in grads]

    function = mt.capture(model)(out_of_order) if captured else out_of_order
    for actual, wanted in zip(function(*batches), expected, strict=True):
        assert_close(actual, wanted)
    for name, wanted in gradients(twin).items():
        assert_close(gradients(model)[name], wanted)


def test_gradients_from_another_backward_find_their_calls_too():
    first, flatten, second = Scale(2.0), layers.Flatten(), Scale(3.0)
    outputs = [second(flatten(first(np.full((1, 1, 1), x)))) for x in (1.0, 10.0)]
    grads = [mt.mse(y, np.zeros((1, 1)))[1] for y in outputs]
    for layer in (second, flatten, first):
        grads = [layer.backward(grad) for grad in grads]
    assert [grad.item() for grad in grads] == [72, 720]
    assert (first.w.grad.item(), second.w.grad.item()) == (36 * 101, 24 * 101)


def test_a_shared_child_in_either_order():
    class Twins(mt.Layer):
        def __init__(self):
            super().__init__()
            self.shared = Scale(2.0)

        def forward(self, a, b):
            return self.shared(a), self.shared(b)

        def backward(self, first, second):
            return self.shared.backward(first), self.shared.backward(second)

    model = Twins()
    model.backward(*[mt.mse(y, np.zeros(1))[1] for y in model(np.ones(1), np.full(1, 10.0))])
    assert model.shared.w.grad.item() == 4 * 101


def test_gradients_that_mix_two_calls_still_go_last_in_first_out():
    layer = Scale(2.0)
    first, second = layer(np.ones(1)), layer(np.full(1, 10.0))
    grad = mt.mse(first, second * 1)[1]
    layer.backward(-grad), layer.backward(grad)
    assert layer.w.grad.item() == 2 * 2 * 81

    layer.zero_grad()
    first, second = layer(np.ones(1)), layer(np.full(1, 10.0))
    # The gradients of `first * second`: each is the other call's output.
    layer.backward(first), layer.backward(second)
    assert layer.w.grad.item() == 2 * 2 * 10


class Forgetful(mt.Layer):
    def __init__(self, forgotten):
        super().__init__()
        self.first, self.middle, self.last = layers.Linear(4, 4), forgotten, layers.Linear(4, 3)

    def forward(self, x):
        return self.last(self.middle(self.first(x)))

    def backward(self, grad):
        return self.first.backward(self.last.backward(grad))


@pytest.mark.parametrize("captured", [False, True])
def test_a_forgotten_activation_is_named_at_the_first_step(captured):
    model = Forgetful(layers.ReLU())
    optimizer = mt.SGD(model.parameters(), 0.1)
    step = training_step(model, optimizer)
    step = mt.capture(model, optimizer)(step) if captured else step
    with pytest.warns(
        UserWarning, match=r"ReLU has a call without its.*Forgetful.middle"
    ) as caught:
        step(np.ones((3, 4)), LABELS)
    assert len(caught) == 1


def test_a_forgotten_linear_is_named_when_step_is_outside_the_capture():
    model = Forgetful(layers.Linear(4, 4))
    learn = mt.capture(model)(lambda x: model.backpropagate(mt.cross_entropy(model(x), LABELS)[1]))
    with pytest.warns(UserWarning, match=r"Linear has a call without its.*Forgetful.middle"):
        learn(np.ones((3, 4)))


def test_a_layer_before_all_that_is_trained_needs_no_backward():
    features, head = mlp().freeze(), layers.Linear(3, 3)
    optimizer = mt.SGD(head.parameters(), 0.1)
    with warnings.catch_warnings(action="error"):
        for _ in range(2):
            head.backpropagate(mt.cross_entropy(head(features(np.ones((3, 4)))), LABELS)[1])
            optimizer.step()
    assert optimizer.skipped_steps == 0


class Failing(layers.Tanh):
    error = None

    def backward(self, grad):
        if self.error:
            raise self.error
        return super().backward(grad)


@pytest.mark.parametrize("captured", [False, True])
@pytest.mark.parametrize("error", [KeyboardInterrupt, ZeroDivisionError])
def test_a_step_that_was_cut_short_is_never_added_to_the_next(device, error, captured):
    model = layers.Sequential(layers.Linear(4, 5), Failing(), layers.Linear(5, 3)).to(device)
    twin, batch = copy.deepcopy(model), (np.ones((3, 4)), LABELS)
    training_step(twin, mt.SGD(twin.parameters(), 0.1))(*batch)
    optimizer = mt.SGD(model.parameters(), 0.1)
    step = training_step(model, optimizer)
    step = mt.capture(model, optimizer)(step) if captured else step
    model[1].error = error
    with pytest.raises(error):
        step(*batch)
    model[1].error = None
    with pytest.raises(mt.Error, match=r"part of an earlier step.*zero_grad"):
        step(*batch)
    optimizer.zero_grad()
    step(*batch)
    assert_same_state(model.state_dict(), twin.state_dict())


def test_a_replay_that_fails_after_a_backward():
    model = mlp()
    optimizer = mt.SGD(model.parameters(), 0.1)

    @mt.capture(model, optimizer)
    def step(x, *targets):
        for y in targets:
            model.backpropagate(mt.cross_entropy(model(x), y)[1])
        optimizer.step()

    step(np.ones((3, 4)), LABELS, LABELS)
    with pytest.raises(IndexError):
        step(np.ones((3, 4)), LABELS, LABELS + 1)
    with pytest.raises(mt.Error, match="part of an earlier step"):
        step(np.ones((3, 4)), LABELS, LABELS)
    model.zero_grad()
    step(np.ones((3, 4)), LABELS, LABELS)


def test_an_interrupted_update(replace_op):
    layer = Scale(1.0)
    optimizer = mt.SGD(layer.parameters(), 0.1)
    layer.w.accumulate(1.0)

    def interrupted(*_):
        raise KeyboardInterrupt

    replace_op(layer.w._backend, "sgd", interrupted)
    with pytest.raises(KeyboardInterrupt):
        optimizer.step()
    with pytest.raises(mt.Error, match="part of an earlier step"):
        optimizer.step()


def test_a_forward_that_fails_amid_accumulation_warns():
    model = mlp()
    optimizer = mt.SGD(model.parameters(), 0.1)
    model.backpropagate(model(np.ones((3, 4))))
    with pytest.raises(ValueError, match="last axis"):
        model(np.ones((3, 9)))
    with pytest.warns(UserWarning, match="from before a forward that failed"):
        optimizer.step()
    with pytest.raises(ValueError, match="last axis"):
        model(np.ones((3, 9)))
    with warnings.catch_warnings(action="error"):
        optimizer.step()
