"""What no pass may change. Each function gives exactly the same captured and plain."""

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import ops
from minitorch_ut.backends.group import MAX_ROW
from tests.helpers import assert_equal, normal

HAZARDS = []


def hazard(shape=(6, 6), dtype="float32"):
    """Of a function of an argument `x` and of state `s`, which hold small whole numbers."""

    def register(function):
        HAZARDS.append(pytest.param(function, shape, dtype, id=function.__name__))

    return register


@hazard()
def a_value_is_used_after_its_input_is_overwritten(x, s):
    old = s * 2
    s.assign(x)
    return old + s, s * 2


@hazard()
def state_moves_over_itself(x, s):
    s[1:] = s[:-1] + 1
    s.assign(s.T * 2)
    s += s[::-1, ::-1]
    s -= s[0]


@hazard()
def halves_of_state_are_swapped(x, s):
    left, right = s[:, :3] + 1, s[:, 3:] + 1
    s[:, :3], s[:, 3:] = right, left


@hazard()
def overlapping_writes_keep_their_order(x, s):
    s[:4] = x[:4]
    s[2:] = -x[:4]
    s[::2] = 7


@hazard()
def a_part_of_a_temporary_is_written_between_its_uses(x, s):
    y = x + 1
    before, copied, view = y * 2, y.copy(), y.T
    y[1:3] = s[:2]
    return before, copied, view * 2, y * 2


@hazard()
def a_copy_is_written_and_its_source_is_not(x, s):
    y = x @ x
    copied = y.copy()
    copied[0] = 0
    return copied + y


@hazard()
def equal_values_are_written_apart(x, s):
    first, second = ops.zeros_like(x), ops.zeros_like(x)
    first[0], second[1] = x[0], x[1]
    return first, second, x + 1, x + 1


@hazard()
def a_sum_depends_on_its_own_total(x, s):
    s[0] += (x * s[0]).sum(0)
    s[:, 1] += (x * s[:, 1:2]).sum(1)


@hazard()
def a_total_is_read_between_a_sum_and_its_addition(x, s):
    sums = x.sum(0)
    s *= 2
    seen = s[0] + 1
    s[0] += sums
    return seen


@hazard()
def a_sums_input_is_overwritten_before_its_addition(x, s):
    y = x @ x
    sums = y.sum(0)
    y[1] = 9
    s[0] += sums


@hazard()
def a_write_does_not_move_above_a_read(x, s):
    first, old = x + 1, s.T.reshape(-1)[1:] * 2
    s.assign(first)
    return first, old


@hazard()
def a_product_is_repeated_after_a_write(x, s):
    first = x @ s
    s[0] = 5
    return x @ s - first


def weight_gradient(kept, grad, total):
    ops.linear_backward(grad, ops.linear(kept, grad)[1], weight_grad=total, input_grad=False)


@hazard()
def an_activation_is_not_made_again_from_what_has_changed(x, s):
    kept, total = s * 2, ops.zeros_like(x)
    s[0] = 5
    weight_gradient(kept, x, total)
    return s + 1, total


@hazard()
def a_weights_gradient_does_not_move_past_its_reader(x, s):
    weight_gradient(x * 2, x, s)
    return x + s


@hazard()
def a_weights_gradient_does_not_move_past_a_write_to_its_factor(x, s):
    weight_gradient(x * 2, s, total := ops.zeros_like(x))
    s += x
    return total


@hazard((6, MAX_ROW + 8))
def a_long_rows_scale_is_overwritten_after_a_column_sum(x, s):
    scale = s[:, :1]
    sums = (x * scale).sum(0)
    scale *= 2
    return sums


@hazard()
def a_linear_does_not_move_past_a_write_to_its_weight(x, s):
    y, z = ops.linear(x, s)[0], ops.linear(x, s, x[0])[0]
    s *= 2
    return y + x, ops.relu(z)


@hazard(dtype="bfloat16")
def an_epilogue_does_not_write_to_a_factor(x, s):
    s.assign(x @ s + 1)


@hazard((5, 5))
def padded_rows_are_read_written_and_returned(x, s):
    y = ops.linear(x, s)[0]
    y[1] += 1
    return y, y.reshape(-1) * 2, y.T.sum(1), y[2].copy()


@hazard()
def each_dropout_has_its_own_mask_and_a_view_does_not_move_it(x, s):
    y, saved = ops.dropout(x, 0.5)
    return y.T[::-1] + ops.dropout(x, 0.5)[0], ops.dropout_backward(s.T, saved)


@hazard(dtype="uint8")
def bytes_wrap_at_every_step_but_not_in_a_sum(x, s):
    y = x * 100 - s
    return (y // 3).astype("int32"), y > 128, y.sum(0), y.max(1), (y > 9).sum()


@hazard(dtype="int32")
def integers_wrap_before_they_are_widened(x, s):
    y = x * (2**31 - 1)
    return y.astype("int64") + (2**53 + 1), y.sum(), y // -7 % 5


@hazard()
def zeros_keep_their_signs(x, s):
    return 1 / ((x + 1) * 0.0), 1 / ((x + 1) * -0.0)


@hazard()
def nan_is_passed_on(x, s):
    y = x / x
    return y * 0, y.max(0), y.min(1), y.sum(), ops.relu(y), y == y


@hazard(dtype="bfloat16")
def a_cast_rounds_and_a_comparison_sees_what_would_be_stored(x, s):
    y = x / 7
    return (x.astype("float32") / 7).astype("bfloat16").astype("float32"), y == y.max(1, True)


@hazard(dtype="bfloat16")
def no_element_is_above_its_maximum(x, s):
    y = (x + s) / 7
    return (y.max(1, keepdims=True) - y).min(1)


@hazard(dtype="bfloat16")
def a_value_equals_its_stored_and_its_widened_copy(x, s):
    y = x / 7
    s.assign(y)
    return s - y, y.astype("float32") - y


@hazard((1, 1))
def tensors_of_one_element_and_of_no_axes(x, s):
    total = x.sum() + s[0, 0]
    total *= 2
    s[0] = total
    return total, ops.stack([total, x.max()]), x.sum(())


@hazard((0, 3))
def tensors_of_no_elements(x, s):
    s += x
    return (x + 1).sum(0) + 1, ops.concatenate([x, ops.ones((1, 3), device=x.device)]) * 2


@pytest.mark.parametrize(("function", "shape", "dtype"), HAZARDS)
def test_the_same_captured_and_plain(where, function, shape, dtype):
    values, found = np.random.default_rng(0).integers(4, size=(2, *shape)), []
    x, s = (mt.tensor(each, dtype, where) for each in values)
    for each in function, mt.capture(s)(function):
        mt.seed(0)
        s.assign(mt.tensor(values[1], dtype, where))
        results = each(x, s)
        results = results if isinstance(results, tuple) else () if results is None else (results,)
        found.append([y.numpy() for y in (*results, s)])
    for plain, captured in zip(*found, strict=True):
        assert captured.dtype == plain.dtype
        assert_equal(captured, plain)


@pytest.mark.parametrize("shape", [(8209,), (2, 8209), (8209, 2), (3, 3000, 3), (70, 130)])
@pytest.mark.parametrize("op", ["sum", "max"])
def test_a_reduction_in_stages_meets_each_element_once(where, rng, shape, op):
    values = (normal(rng, *shape) * 50).astype(np.int32)
    choices = None, 0, -1, (0, -1)[: len(shape)]
    function = mt.capture()(lambda x: [getattr(x[::-1] + 1, op)(axes) for axes in choices])
    for found, axes in zip(function(mt.tensor(values, device=where)), choices, strict=True):
        assert_equal(found, getattr(values[::-1] + 1, op)(axes))
