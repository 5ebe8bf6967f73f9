"""A captured function is traced without running, and its first call runs the compiled program."""

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import ops
from minitorch_ut.errors import CaptureError, IndexRangeError, ShapeError
from tests.helpers import (
    assert_equal,
    assert_same_state,
    normal,
    scrambled,
    small_gpt,
    small_llama,
    training_step,
)

IDS = np.random.default_rng(0).integers(19, size=(3, 8))


def model_and_step(make, device, dtype, captured):
    mt.deterministic(True)
    model = scrambled(make(0.25)).to(device, dtype)
    optimizer = mt.SGD(model.parameters(), 0.1)
    step = training_step(model, optimizer)
    return model, mt.capture(model, optimizer)(step) if captured else step


def after_one_step(model, step):
    mt.seed(1)
    return {"loss": step(IDS, IDS[::-1].copy()).numpy()} | model.state_dict()


@pytest.mark.parametrize(("make", "dtype"), [(small_gpt, "float32"), (small_llama, "bfloat16")])
def test_the_first_call_equals_a_replay_bit_for_bit(where, make, dtype):
    model, step = model_and_step(make, where, dtype, True)
    start = model.state_dict()
    first = after_one_step(model, step)
    model.load_state_dict(start)
    assert_same_state(first, after_one_step(model, step))


@pytest.mark.parametrize(("make", "dtype"), [(small_gpt, "bfloat16"), (small_llama, "float32")])
def test_without_fusion_it_equals_the_plain_function_bit_for_bit(where, make, dtype):
    mt.fuse(False)
    assert_same_state(*(after_one_step(*model_and_step(make, where, dtype, x)) for x in (0, 1)))


def test_turning_fusion_off_selects_another_graph(interpreted):
    function = mt.capture()(lambda x: x * 2 + 1)
    for fuses, expected in (True, ["empty", "group"]), (False, ["elementwise"] * 2):
        mt.fuse(fuses)
        assert_equal(function(ops.ones(3)), [3, 3, 3])
        assert [x.op for x in interpreted.program.instructions] == expected


def test_tensors_left_in_a_list_have_their_values(where, rng):
    kept, values = [], normal(rng, 5, 5).round()

    @mt.capture()
    def function(x):
        y, product = x * 2, ops.linear(x, x)[0]
        kept.extend([y, y.T[1:], product, x + 1])
        y += 1
        return y + product

    function(mt.tensor(values, "float32", where))
    function(ops.zeros((5, 5), device=where))
    expected = values * 2 + 1, (values * 2 + 1).T[1:], values @ values, values + 1
    for found, wanted in zip(kept, expected, strict=True):
        assert_equal(found, wanted)


def test_what_attention_saved_can_be_left_in_a_list(where, rng):
    kept, x = [], mt.tensor(normal(rng, 1, 2, 8, 16), "bfloat16", where)
    mt.deterministic(True)
    function = mt.capture()(lambda x: kept.append(ops.attention(x, x, x)[1]))
    function(x)
    function(x * 2)
    plain = ops.attention_backward(x, ops.attention(x, x, x)[1])
    for found, wanted in zip(ops.attention_backward(x, kept[0]), plain, strict=True):
        assert_equal(found, wanted.numpy())


def test_a_function_that_raises_while_traced_changes_no_state(device):
    total, kept = ops.ones(3, device=device), []

    @mt.capture(total)
    def function():
        total.assign(total + ops.rand(3, device=device))
        kept.append(total * 2)
        raise KeyError("halfway")

    with pytest.raises(KeyError, match="halfway"):
        function()
    assert_equal(total, [1, 1, 1])
    drawn = ops.rand(3, device=device).numpy()
    mt.seed(0)
    assert_equal(ops.rand(3, device=device), drawn)
    with pytest.raises(CaptureError, match="has no values"):
        kept[0].numpy()


class Tabled(mt.Layer):
    """Makes its table when it is first called."""

    table = None

    def forward(self, x, ids):
        if self.table is None:
            self.table = ops.arange(3) * 2.0
        return x * self.table[ids]


@pytest.mark.parametrize(("ids", "error"), [([0, 1, 2], ShapeError), ([1, 3], IndexRangeError)])
def test_a_first_call_that_fails_leaves_no_attribute_without_values(ids, error):
    layer = Tabled()
    function = mt.capture(layer)(layer)
    with pytest.raises(error):
        function(ops.ones(2), np.array(ids))
    assert_equal(function(ops.ones(2), np.array([1, 2])), [2, 4])


def test_tensors_over_one_borrowed_array_keep_the_order_of_reads_and_writes():
    memory = np.arange(4, dtype=np.float32)
    whole, tail = mt.from_dlpack(memory), mt.from_dlpack(memory[1:])

    @mt.capture(whole)
    def function():
        doubled = tail * 2
        whole.assign(0)
        return doubled + 1

    with pytest.warns(UserWarning, match="share memory"):
        assert_equal(function(), [3, 5, 7])


def test_float64_runs_unfused(target, rng):
    def function(x):
        return ops.gelu(ops.rms_norm(x / 3, x[0])[0]).sum(0)

    x = mt.tensor(normal(rng, 9, 7), "float64")
    assert_equal(mt.capture()(function)(x), function(x).numpy())
    assert "group" not in [each.op for each in target.program.instructions]
