import importlib

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers, ops
from minitorch_ut.core.ops import recurrence
from tests.compiler.targets import TARGETS, as_the_cpu
from tests.helpers import assert_close, assert_equal, gradients, normal, training_step

pytestmark = pytest.mark.parametrize("kind", [layers.LSTM, layers.GRU])


@pytest.fixture
def in_waves(monkeypatch):
    """Makes the CPU step its layers and directions together, as a GPU does."""
    return lambda: monkeypatch.setattr(recurrence, "steps_lanes_together", lambda _: True)


def first_state(layer, rng, *batch):
    shape = layer.num_layers * (1 + layer.bidirectional), *batch, layer.hidden_size
    return normal(rng, 1 + isinstance(layer, layers.LSTM), *shape)


def both_ways(layer, *inputs, **options):
    """The outputs, and the inputs' gradients for made-up gradients of the outputs."""
    outputs = layer(*inputs, **options)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    made_up = [np.cos(np.arange(y.size)).reshape(y.shape).round(1) for y in outputs]
    grads = layer.backward(*made_up)
    return *outputs, *(grads if isinstance(grads, tuple) else (grads,))


@pytest.mark.parametrize(
    ("options", "lengths"),
    [
        ({"num_layers": 2, "bias": False, "dropout": 0.3, "batch_first": True}, None),
        ({"bidirectional": True, "returns": "last"}, [1, 3]),
    ],
)
def test_gradients(kind, rng, options, lengths):
    layer = kind(3, 2, **options)
    x = normal(rng, *((2, 3, 3) if layer.batch_first else (3, 2, 3)))
    assert mt.gradcheck(layer, x, *first_state(layer, rng, 2), lengths=lengths) is None


@pytest.mark.parametrize("bidirectional", [False, True])
def test_waves_give_what_one_lane_at_a_time_does(kind, device, dtype, rng, in_waves, bidirectional):
    layer = kind(3, 8, 3 - bidirectional, dropout=0.25, bidirectional=bidirectional)
    for parameter in layer.parameters():
        parameter.assign(normal(rng, *parameter.shape) / 4)
    inputs, lengths = (normal(rng, 5, 3, 3), *first_state(layer, rng, 3)), np.array([5, 0, 2])
    mt.seed(1)
    expected = both_ways(layer.to(dtype="float64"), *inputs, lengths=lengths)
    expected_gradients = gradients(layer)
    layer.to(dtype="float32").to(device, dtype)
    in_waves()
    captured = mt.capture(layer)(both_ways)
    for function in (both_ways, captured, captured):
        layer.zero_grad()
        mt.seed(1)
        for found, wanted in zip(function(layer, *inputs, lengths=lengths), expected, strict=True):
            assert_close(found, wanted, dtype)
        for name, found in gradients(layer).items():
            assert_close(found, expected_gradients[name], dtype)


def test_padding_changes_nothing(kind, device, rng):
    layer = kind(3, 4, 2, batch_first=True, bidirectional=True).to(device)
    x = normal(rng, 2, 4, 3)
    x[0, 2:] = np.nan
    y, *state = layer(x, lengths=[2, 4])
    dx = layer.backward(ops.ones_like(y), *map(ops.ones_like, state))
    assert all(np.isfinite(grad).all() for grad in gradients(layer).values())
    assert_equal([y[0, 2:].any(), dx[0, 2:].any()], [False, False])
    y_alone, *state_alone = layer.eval()(x[0, :2])
    assert_close(y[0, :2], y_alone)
    for found, wanted in zip(state, state_alone, strict=True):
        assert_close(found[:, 0], wanted)


def test_a_sequence_in_parts_is_the_whole(kind, device, rng):
    layer, x = kind(3, 4, 2, dropout=0.5).to(device).eval(), normal(rng, 4, 2, 3)
    y, *final = layer(x)
    state = []
    for time in range(4):
        part, *state = layer(x[time : time + 1], *state)
        assert_close(part[0], y[time])
    assert_close(ops.stack(state), ops.stack(final))


def test_bfloat16_keeps_small_steps_of_the_memory(kind, device):
    """Each step adds 0.1% to a memory near 0.75, which bfloat16 would round away."""
    layer = kind(1, 1).to(device, "bfloat16").eval()
    for parameter in layer.parameters():
        parameter.assign(0)
    layer.bias_ih_l0.assign([-7, 30, 30, 30] if kind is layers.LSTM else [0, 7, -30])
    state = np.full((1 + (kind is layers.LSTM), 1, 1), 0.75)
    share = 1 / (1 + np.exp(7))
    expected = 0.75 + 40 * share if kind is layers.LSTM else 1.75 * (1 - share) ** 40 - 1
    last = layer(np.zeros((40, 1)), *state)[-1]
    assert last.dtype == ("float32" if kind is layers.LSTM else "bfloat16")
    assert last.item() == pytest.approx(expected, abs=2**-9)


def test_it_learns_inside_a_sequential(kind, device, rng):
    recurrent = kind(8, 16, batch_first=True, returns="last")
    model = layers.Sequential(layers.Embedding(4, 8), recurrent, layers.Linear(16, 4)).to(device)
    step = mt.capture(model, optimizer := mt.Adam(model.parameters(), 0.03))(
        training_step(model, optimizer)
    )
    losses = [step(ids, ids[:, 0]).item() for ids in rng.integers(4, size=(80, 32, 4))]
    assert losses[-1] < 0.1 < 1 < losses[0]


def test_frozen_weights_and_an_empty_batch(kind, device, rng):
    layer = kind(3, 4, 2, returns="sequence").to(device)
    assert [x.shape for x in both_ways(layer, np.ones((2, 0, 3)))] == [(2, 0, 4), (2, 0, 3)]
    layer.weight_hh_l0.frozen = layer.bias_ih_l1.frozen = True
    layer.backpropagate(layer(normal(rng, 3, 2, 3)))
    untouched = {name for name, grad in gradients(layer).items() if not grad.any()}
    assert untouched == {"weight_hh_l0", "bias_ih_l1"}


@pytest.mark.parametrize(("bidirectional", "waves"), [(False, 9 + 3), (True, 9 + 9)])
@pytest.mark.parametrize("lengths", [None, [1, 2, 9]])
def test_a_wave_is_one_matmul_and_one_loop_each_way(kind, in_waves, bidirectional, waves, lengths):
    in_waves()
    with as_the_cpu(TARGETS["like_hopper"]) as target:
        layer = kind(8, 8, 2, bidirectional=bidirectional).to(dtype="bfloat16")
        mt.capture(layer)(lambda x: both_ways(layer, x, lengths=lengths))(np.ones((9, 3, 8)))
    program = target.program

    def letter(each):
        if each.op == "group" and any(node.op == "tanh" for node in each.args[0].nodes):
            return "c"
        is_batched = each.op == "accumulate_matmul" and len(program.layout(each.args[0]).shape) == 3
        return "m" if is_batched else "" if each.op == "empty" else " "

    runs = "".join(map(letter, program.instructions)).split()
    assert "".join(runs) == "mc" * waves + "cm" * waves
    # Other kernels come only between blocks.
    assert len(runs) <= 2 * (2 if bidirectional else 4)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda kind: kind(3, 0), "hidden_size must be a positive integer"),
        (lambda kind: kind(3, 4, proj_size=2), "proj_size is not supported"),
        (lambda kind: kind(3, 4, returns="y"), "returns must be one of"),
        (lambda kind: kind(3, 4)(np.ones((5, 2, 4))), "expected a last axis of 3"),
        (lambda kind: kind(3, 4)(np.ones((0, 2, 3))), "a length of 1 or more"),
        (lambda kind: kind(3, 4)(np.ones((5, 2, 3), int)), "needs floats"),
        (lambda kind: kind(3, 4)(*np.ones((4, 1, 2, 3))), "takes x alone or"),
        (lambda kind: kind(3, 3)(*np.ones((len(kind._states) + 1, 2, 2, 3))), r"h has shape \(2"),
        (lambda kind: kind(3, 4)(np.ones((5, 2, 3)), lengths=[1]), r"lengths has shape \(1,\)"),
        (lambda kind: kind(3, 4)(np.ones((5, 2, 3)), lengths=[1, 6]), "length 6 is out of range"),
    ],
)
def test_mistakes_name_their_cause(kind, mistake, message):
    with pytest.raises(mt.Error, match=message):
        mistake(kind)


@pytest.mark.parity
@pytest.mark.parametrize("waves", [False, True])
@pytest.mark.parametrize(
    ("options", "shape", "lengths"),
    [
        ({}, (7, 3), None),
        ({"num_layers": 4, "bias": False}, (11, 1), None),
        ({"num_layers": 3}, (1, 2), None),
        ({"num_layers": 2, "batch_first": True, "bidirectional": True}, (6,), None),
        ({"num_layers": 3, "batch_first": True}, (3, 10), [4, 10, 1]),
        ({"num_layers": 2, "bidirectional": True}, (5, 3), [4, 5, 1]),
    ],
)
def test_against_pytorch(kind, device, rng, in_waves, waves, options, shape, lengths):
    torch = importlib.import_module("torch")
    theirs, layer = getattr(torch.nn, kind.__name__)(5, 9, **options), kind(5, 9, **options)
    layer.to(device).load_state_dict(theirs.state_dict())
    batch = () if len(shape) == 1 else (shape[1 - layer.batch_first],)
    inputs = normal(rng, *shape, 5), *first_state(layer, rng, *batch)
    x, *state = leaves = [torch.tensor(x, dtype=torch.float32, requires_grad=True) for x in inputs]
    rnn, is_lstm = torch.nn.utils.rnn, kind is layers.LSTM
    if lengths:
        x = rnn.pack_padded_sequence(x, lengths, layer.batch_first, enforce_sorted=False)
    y, final = theirs(x, tuple(state) if is_lstm else state[0])
    y = rnn.pad_packed_sequence(y, layer.batch_first)[0] if lengths else y
    outputs = y, *(final if is_lstm else [final])
    made_up = [torch.arange(y.numel()).cos().reshape(y.shape).round(decimals=1) for y in outputs]
    torch.autograd.backward(outputs, made_up)
    expected = *(y.detach() for y in outputs), *(x.grad for x in leaves)
    if waves:
        in_waves()
    for function in (both_ways, mt.capture(layer)(both_ways)):
        layer.zero_grad()
        for found, wanted in zip(function(layer, *inputs, lengths=lengths), expected, strict=True):
            assert_close(found, wanted)
        for name, parameter in theirs.named_parameters():
            assert_close(getattr(layer, name).grad, parameter.grad)
