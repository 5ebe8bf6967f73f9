import collections
import copy
import types
import warnings

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers, ops
from tests.helpers import Scale, assert_equal, small_gpt


class Nest(mt.Module):
    def __init__(self):
        super().__init__()
        self.first = Scale(1.0)
        self.more = [Scale(2.0), {"pair": (mt.Parameter([3.0]), self.first)}]
        self.count = mt.Buffer([4])
        self.average = mt.Buffer([1 + 2**-10])
        self.first.owner = self


def test_members_are_found_once_wherever_they_are():
    nest = Nest()
    assert [name for name, _ in nest.named_parameters()] == ["first.w", "more.0.w", "more.1.pair.0"]
    assert list(nest.state_dict())[3:] == ["count", "average"]
    assert not nest.eval().more[0].training
    assert nest.train().more[0].training
    assert all(x.frozen for x in nest.freeze().parameters())
    assert not any(x.frozen for x in nest.unfreeze().parameters())


def test_to_keeps_identity_and_master_values(device):
    nest = Nest()
    weight = nest.first.w
    weight.assign(1 + 2**-10)
    weight.accumulate(np.array(2.0))
    assert nest.to(device, "bfloat16").first.w is weight
    assert (weight.device, weight.dtype, weight.grad.dtype) == (device, "bfloat16", "float32")
    assert (weight.item(), (weight * 1).item(), weight.grad.item()) == (1 + 2**-10, 1, 2)
    assert (nest.count.dtype, nest.average.dtype) == ("int64", "bfloat16")
    assert nest.state_dict()["average"].item() == 1 + 2**-10
    assert nest.to("cpu", "float32").first.w.item() == 1 + 2**-10


def test_every_write_updates_master_and_rounded_values(device):
    weight = Scale([0.0, 0.0]).to(device, "bfloat16").w
    weight[:1][0] = 2 + 2**-10
    weight += 2**-10
    assert weight.tolist() == [2 + 2**-9, 2**-10]
    assert (weight * 1).tolist() == [2, 2**-10]


def test_a_failed_move_changes_nothing(replace_op):
    model = layers.Linear(64, 64)
    empty = model.weight._backend.empty

    def short_of_memory(shape, dtype):
        if shape == (64,):
            raise MemoryError("no room")
        return empty(shape, dtype)

    replace_op(model.weight._backend, "empty", short_of_memory)
    with pytest.raises(MemoryError, match="out of memory on cpu"):
        model.to(dtype="float64")
    assert model.weight.dtype == "float32"


def test_state_moves_between_devices_and_precisions(device):
    source, target = small_gpt(), small_gpt().to(device, "bfloat16")
    state = source.state_dict()
    target.load_state_dict(state)
    source.norm.weight.assign(5)
    for name, values in target.state_dict().items():
        assert_equal(values, state[name].numpy())
    assert target.head.weight is target.tokens.weight


def test_a_mismatched_state_is_listed_and_loads_nothing():
    nest = Nest()
    state = nest.state_dict() | {"first.w": 9.0, "more.0.w": np.ones(2), "extra": 1}
    del state["count"]
    expected = r"count is missing; more.0.w has shape \(2,\), expected \(\); extra is extra"
    with pytest.raises(ValueError, match=expected):
        nest.load_state_dict(state)
    assert nest.first.w.item() == 1


def test_deepcopy_is_separate_and_keeps_ties(device):
    model = small_gpt().to(device, "bfloat16")
    model.norm.freeze()
    model(np.zeros((1, 2), int))
    twin = copy.deepcopy(model)
    assert twin.head.weight is twin.tokens.weight
    assert twin.norm.weight.frozen
    assert_equal(twin.head.weight, model.head.weight.numpy())
    twin.norm.weight.assign(7)
    assert model.norm.weight[0].item() == 1
    with pytest.raises(mt.Error, match="nothing saved"):
        twin.backward(ops.ones((1, 2, 19), device=device))


def test_the_gradient_buffer_stays_the_same_tensor(device):
    layer = Scale([1.0, 2.0]).to(device)
    buffer = layer.w.grad
    layer.w.accumulate([1, 1])
    layer.w.grad += 1
    layer.w.grad = layer.w.grad * 2
    assert buffer.tolist() == [4, 4]
    layer.zero_grad()
    assert layer.w.grad is buffer
    assert buffer.tolist() == [0, 0]


def test_mistakes_name_their_cause():
    layer = Scale([1.0, 2.0])
    with pytest.raises(ValueError, match=r"shape \(3, 2\).*sum_to"):
        layer.w.accumulate(np.ones((3, 2)))
    with pytest.raises(TypeError, match=r"Scale.w is a Parameter.*assign"):
        layer.w = layer.w * 2
    with pytest.raises(TypeError, match="must be a float"):
        layer.to(dtype="int32")


def test_members_of_any_sequence_or_mapping_and_of_slots():
    class Slotted(mt.Module):
        __slots__ = ("inner",)

    model = Slotted()
    model.inner = Scale(0.0)
    model.queue = collections.deque([Scale(1.0)])
    model.listed = collections.UserList([Scale(2.0)])
    model.named = types.MappingProxyType({"a": Scale(3.0)})
    assert list(model.state_dict()) == ["queue.0.w", "listed.0.w", "named.a.w", "inner.w"]


@pytest.mark.parametrize("hide", [lambda x: {x}, lambda x: types.SimpleNamespace(inner=[x])])
def test_parameters_that_cannot_be_found_are_named(hide):
    model = Scale(1.0)
    model.itself, model._teacher = hide(model), hide(Scale(2.0))
    with warnings.catch_warnings(action="error"):
        assert len(model.parameters()) == 1
    model.more = hide(Scale(2.0))
    with pytest.warns(UserWarning, match="Scale.more is a .* not trained, moved or saved"):
        model.parameters()


def test_two_tensors_of_one_name():
    model = mt.Module()
    model.table = {1: mt.Parameter(1.0), "1": mt.Parameter(2.0)}
    assert [x.dtype for x in model.to(dtype="float64").parameters()] == ["float64"] * 2
    with pytest.raises(ValueError, match=r"two tensors named 'table.1'"):
        model.state_dict()


def test_a_subclass_may_use_any_private_name():
    layer = Scale(2.0)
    names = "_stack _parts _members _modules _tensors _placement _is_wrapper _calls _own_frame"
    for name in names.split():
        setattr(layer, name, [Scale(1.0)])
    model = layers.Sequential(layer).to(dtype="float64").train()
    model.backward(model(np.ones(1)))
    assert (layer.w.grad.item(), len(model.state_dict())) == (2, 10)


def test_frozen_on_a_module():
    class Own(Scale):
        def __init__(self):
            super().__init__(1.0)
            self.frozen = True

    model = small_gpt()
    model.blocks.frozen = True
    assert all(x.frozen for x in model.blocks.parameters())
    model.blocks.frozen = False
    assert not any(x.frozen for x in model.parameters())
    assert (Own().frozen, Own().w.frozen) == (True, False)
    with pytest.raises(ValueError, match=r"requires_grad would do nothing; call .freeze"):
        model.requires_grad = False
