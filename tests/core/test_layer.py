import types
import warnings
import weakref

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers, ops
from minitorch_ut.core.frames import running_place
from tests.helpers import Scale, small_gpt

ONE = np.array(1.0)


def test_a_layer_used_twice(device):
    f = Scale(3.0).to(device)
    y = f(f.forward(np.array(2.0)))
    f.eval()(np.array(5.0))
    with mt.no_grad():
        f.train()(np.array(7.0))
    dx = f.backward(f.backward(ONE))
    assert (y.item(), f.w.grad.item(), dx.item()) == (18, 12, 9)


def test_arrays_take_the_layers_device_and_dtype(device, dtype):
    for layer in (layers.ReLU().to(device, dtype), layers.Sequential(Scale(1.0).to(device, dtype))):
        y = layer(np.ones(2))
        assert (y.device, y.dtype) == (device, dtype)
        assert layer.backward(np.ones(2)).dtype == dtype


class Pick(mt.Layer):
    def forward(self, a, b, first, *, factor=1.0):
        self.save(first, factor)
        return ops.where(first, a, b) * factor, a + b

    def backward(self, picked, summed):
        first, factor = self.saved()
        return picked * first * factor + summed, picked * ~first * factor + summed, picked


def test_one_gradient_for_each_output_and_input(device):
    layer = Pick().to(device)
    layer(np.ones(2), np.ones(2), np.array([True, False]), factor=2.0)
    da, db, none = layer.backward(np.ones(2), np.ones(2))
    assert (da.tolist(), db.tolist(), none) == ([3, 1], [1, 3], None)


def test_backpropagate_tells_only_the_first_layer_to_skip():
    seen = []

    class Spy(Scale):
        def backward(self, grad):
            seen.append(self.needs_input_grad)
            return super().backward(grad)

    model = layers.Sequential(Spy(2.0), Spy(3.0))
    model(ONE)
    assert model.backpropagate(ONE) is None
    assert seen == [True, False]
    assert [x.grad.item() for x in model.parameters()] == [3, 2]


def test_what_saves_and_what_does_not():
    model = layers.Sequential(Scale(2.0))
    model[0].eval()
    model(ONE)
    assert model.backward(ONE).item() == 2
    model.eval()(ONE)
    with pytest.raises(mt.Error, match=r"Sequential: backward in eval mode.*\.train\(\)"):
        model.backward(ONE)
    with mt.enable_grad():
        model(ONE)
    assert model.backward(ONE).item() == 2
    with mt.no_grad():
        model.train()(ONE)
    with pytest.raises(mt.Error, match="nothing saved"):
        model.backward(ONE)


def test_eval_mode_does_not_reach_back_to_a_training_call():
    layer = Scale(2.0)
    layer(ONE)
    layer.eval()(ONE * 5)
    with pytest.raises(mt.Error, match="eval mode"):
        layer.backward(ONE)


def test_saved_tensors_live_exactly_as_long_as_needed():
    layer, x = layers.Sequential(Scale(2.0)), ops.ones(())
    watcher = weakref.ref(x)
    layer(x)
    del x
    assert watcher() is not None
    layer.backward(ONE)
    assert watcher() is None


def test_a_frozen_layer_passes_gradients_through(device):
    model = small_gpt().to(device)
    model.blocks.freeze()
    model.backward(ops.ones_like(model(np.array([[1, 2, 3]]))) * np.arange(19))
    assert not any(x.grad.numpy().any() for x in model.blocks.parameters())
    assert model.positions.weight.grad.numpy().any()


def test_writes_between_forward_and_backward(device):
    model, x = layers.Sequential(layers.Linear(2, 2)).to(device), ops.ones((1, 2), device=device)
    y = model(x)
    x[0, 0] = 5
    with pytest.raises(mt.Error, match=r"Sequential.0 \(Linear\): a saved tensor.*was written"):
        model.backward(y)
    model(x)
    model[0].bias.assign(0)
    with pytest.raises(mt.Error, match=r"0\.bias was written between forward and backward"):
        model.backward(y)


def test_a_wrong_gradient_can_be_tried_again():
    layer = Scale(2.0)
    layer(np.ones(3))
    with pytest.raises(ValueError, match=r"Scale: the gradient has shape \(\), but.*\(3,\)"):
        layer.backward(ONE)
    with pytest.raises(ValueError, match="one gradient for each output, 1; got 2"):
        layer.backward(ONE, ONE)
    assert layer.backward(np.ones(3)).tolist() == [2, 2, 2]


def test_a_call_that_raises_discards_what_it_and_its_children_saved():
    model = layers.Sequential(Scale(2.0), layers.Linear(3, 1))
    model(np.ones(3))
    with pytest.raises(ValueError, match=r"Sequential.1 \(Linear\).*last axis of 3"):
        model(np.full(4, 9.0))
    model.backward(np.ones(1))
    assert model[0].w.grad.item() == pytest.approx(model[1].weight.sum().item())
    mt.SGD(model.parameters(), 0.1).step()


def test_a_pile_up_warns_once():
    model = layers.Sequential(Scale(1.0))
    with pytest.warns(UserWarning, match="Sequential has 256 calls without a backward") as caught:
        assert len([model(ONE) for _ in range(600)]) == 600
    assert len(caught) == 1


def test_unrolling_within_one_call_is_no_pile_up():
    cell = Scale(1.0)
    with warnings.catch_warnings(action="error"):
        model = layers.Sequential(*[cell] * 600)
        model.backward(model(ONE))
    assert cell.w.grad.item() == 600


def layer_of(forward, backward=None):
    return type("Mine", (mt.Layer,), {"forward": forward, "backward": backward or forward})()


@pytest.mark.parametrize(
    ("forward", "backward", "message"),
    [
        (lambda self, x: x.numpy(), None, "forward must return a tensor"),
        (lambda self, x: x.__iadd__(1), None, "forward wrote to its input"),
        (lambda self, x: x, lambda self, g: g.__imul__(2), "backward wrote to the gradient"),
        (lambda self, x: x, lambda self, g: None, "one gradient for each input, 1; got None"),
        (lambda self, x: x, lambda self, g: g.sum(), r"shape \(\) for input 0.*sum_to"),
        (lambda self, x: x, lambda self, g: self.saved(), r"saved\(\) has nothing to give"),
        (lambda self, x: self.saved(), None, "belongs in that layer's own backward"),
    ],
)
def test_mistakes_name_the_layer(forward, backward, message):
    layer = layer_of(forward, backward)
    with pytest.raises(mt.Error, match=f"Mine.*{message}"):
        layer.backward(layer(np.ones(2)))


def test_methods_that_are_replaced_as_in_a_notebook():
    def doubled(self, grad):
        (x,) = self.saved()
        return grad * x * 2

    class Mine(Scale):
        pass

    layer = Mine(1.0)
    Mine.backward = doubled
    assert [layer.backward(layer(ONE * 3)).item() for _ in range(2)] == [18, 18]
    mt.SGD(layer.parameters(), 0.1).step()

    # IPython's autoreload gives the old function the new one's attributes.
    vars(Mine.backward).update(vars(Scale.backward))
    layer(ONE * 3)
    assert layer.backward(ONE).item() == 1

    layer.backward = types.MethodType(doubled, layer)
    layer(ONE * 3)
    assert layer.backward(ONE).item() == 6


def test_backpropagate_runs_a_backward_that_was_set_on_the_instance():
    layer, seen = Scale(2.0), []
    backward = layer.backward
    layer.backward = lambda grad: seen.append(backward(grad).item())
    layer.backpropagate(layer(ONE))
    assert seen == [4]


def test_other_libraries_arrays_are_taken_as_numpys_are(device):
    class Foreign:
        def __init__(self, values):
            self.values = values

        def __array__(self, dtype=None, copy=None):
            return np.asarray(self.values)

    layer = Scale(2.0).to(device)

    def both_ways(x, target):
        y = layer(x)
        return y + x, layer.backward(target), mt.mse(y, target)[0]

    x, captured = Foreign([1.0]), mt.capture(layer)(both_ways)
    for function in (both_ways, captured, captured):
        x.values[0] += 1
        value = x.values[0]
        assert [y.item() for y in function(x, x)] == [3 * value, 2 * value, value**2]


def test_the_running_place_names_the_innermost_layer_and_its_pass():
    places = []

    class Spy(mt.Layer):
        def forward(self, x):
            places.append(running_place())
            return x

        backward = forward

    model = layers.Sequential({"block": layers.Residual(Spy())})
    model.backward(model(ONE))
    Spy().eval()(ONE)
    path = "Sequential.block.layer"
    assert places == [(path, False), (path, True), ("Spy", False)]
    assert running_place() is None
