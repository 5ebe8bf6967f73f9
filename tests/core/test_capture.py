import copy

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers, ops
from minitorch_ut.backends import get_backend
from minitorch_ut.core.capture import MAX_GRAPHS
from tests.helpers import Scale, assert_close, assert_equal, normal, small_gpt, training_step


def losses_of(model, captured, steps=6):
    mt.seed(3)
    optimizer = mt.AdamW(model.parameters(), clip_norm=1.0)
    step = training_step(model, optimizer)
    step = mt.capture(model, optimizer)(step) if captured else step
    batches, losses = np.random.default_rng(0).integers(19, size=(steps, 2, 3, 8)), []
    for count, (x, y) in enumerate(batches):
        optimizer.lr = 0.01 * (count + 1)
        losses.append(step(x, y))
    return [loss.item() for loss in losses]


def test_the_same_results_call_for_call(device, dtype):
    mt.deterministic(True)
    plain = small_gpt(dropout=0.1).to(device, dtype)
    captured = copy.deepcopy(plain)
    assert losses_of(captured, True) == losses_of(plain, False)
    for name, values in captured.state_dict().items():
        assert_equal(values, plain.state_dict()[name].numpy())


def test_the_same_results_with_atomics(device):
    plain = small_gpt().to(device)
    assert_close(losses_of(copy.deepcopy(plain), True, 3), losses_of(plain, False, 3))


def test_the_learning_rate_is_not_frozen(device):
    layer = Scale(0.0).to(device)
    optimizer = mt.SGD(layer.parameters(), 1.0)

    @mt.capture(layer, optimizer)
    def step():
        layer.w.accumulate(1.0)
        optimizer.step()

    for optimizer.lr in (0.1, 0.01, 0):
        step()
    assert layer.w.item() == pytest.approx(-0.11)


def test_adamw_counts_its_replayed_steps(device):
    layer = Scale(0.0).to(device)
    optimizer = mt.AdamW(layer.parameters(), 0.1, weight_decay=0)
    step = mt.capture(optimizer)(lambda: (layer.w.accumulate(1.0), optimizer.step()))
    for _ in range(4):
        step()
    # With the right bias correction, a constant gradient moves by lr each step.
    assert layer.w.item() == pytest.approx(-0.4, rel=1e-5)


def test_replays_draw_anew(device):
    dropout = layers.Dropout(0.5).to(device)
    draw = mt.capture(dropout)(lambda x: (dropout(x), ops.rand(4, device=device)))
    draws = [draw(np.ones(64)) for _ in range(4)]
    for results in zip(*draws, strict=True):
        assert len({tuple(x.tolist()) for x in results}) == 4


def test_a_graphs_buffers_are_its_own_and_its_weights_are_live(device, rng):
    model = layers.Sequential(layers.Linear(64, 64), layers.GELU(), layers.Linear(64, 64))
    predict, x = mt.capture(model.to(device).eval())(model), normal(rng, 64, 64)
    first = [predict(x) for _ in range(2)][-1]
    before = first.numpy()
    sevens = [ops.full((64, 64), 7.0, device=device) for _ in range(12)]
    model.load_state_dict({name: w * 2 for name, w in model.state_dict().items()})
    assert_close(predict(x), model(x))
    assert_equal(first, before)
    assert all((each == 7).all() for each in sevens)


def test_what_is_live_and_what_selects_a_graph(device):
    layer, traces = Scale(2.0).to(device, "bfloat16").eval(), []

    @mt.capture(layer)
    def function(batch, factor, *, power=1):
        traces.append(1)
        return {"y": [layer(batch["x"] / 2) ** power * factor], "power": power}

    def call(x, factor, **options):
        result = function({"x": x}, factor, **options)
        assert (result["y"][0].dtype, result["power"]) == ("bfloat16", options.get("power", 1))
        return result["y"][0].tolist(), len(traces)

    assert call(np.array([1.0]), 3.0) == ([3], 1)
    assert call(np.array([2.0]), 5.0) == ([10], 1)
    assert call(np.array([2.0]), 5.0, power=2) == ([20], 2)
    assert call(np.array([1.0, 2.0]), 1.0) == ([1, 2], 3)
    assert call(mt.tensor([[1.0, 2.0]], "bfloat16", device).T, 1.0) == ([[1], [2]], 4)
    assert call(mt.tensor([[3.0], [4.0]], "bfloat16", device), 1.0) == ([[3], [4]], 4)
    layer.freeze()
    assert call(np.array([1.0]), 3.0) == ([3], 5)
    layer.unfreeze()
    assert call(np.array([1.0]), 3.0) == ([3], 5)


def test_an_undeclared_layers_mode_selects_a_graph_too(device):
    dropout = layers.Dropout(0.5)
    function, x = mt.capture()(lambda x: dropout(x) * 1), ops.ones(64, device=device)
    assert all((function(x) == 0).any() for _ in range(2))
    dropout.eval()
    assert (function(x) == 1).all()


def test_moving_the_model_after_capture(device):
    model = small_gpt()
    optimizer = mt.AdamW(model.parameters(), 0.01)
    step, x = mt.capture(model, optimizer)(training_step(model, optimizer)), np.ones((1, 8), int)
    losses = [step(x, x).item() for _ in range(2)]
    model.to(device, "bfloat16")
    losses += [step(x, x).item() for _ in range(3)]
    assert losses == sorted(set(losses), reverse=True)


def test_the_cache_is_bounded():
    traces = []
    function = mt.capture()(lambda x: traces.append(1) or x + 1)
    for size in [*range(MAX_GRAPHS + 1), MAX_GRAPHS, 0]:
        function(np.ones(size))
    assert len(traces) == MAX_GRAPHS + 2


def test_declared_tensors_constants_and_returned_views(device):
    total = ops.zeros(2, device=device)

    @mt.capture(total)
    def function(x):
        fresh = mt.tensor([1.0, 2.0], device=device)
        fresh += x
        total[...] += fresh
        return total, fresh[::-1], x

    for count in (1, 2, 3):
        same, reversed_, x = function(np.array([1.0, 1.0]) * count)
        assert same is total
        assert (reversed_.tolist(), x.tolist()) == ([2 + count, 1 + count], [count] * 2)
    assert total.tolist() == [9, 12]


def test_a_captured_function_inside_another(device):
    inner = mt.capture()(lambda x: x * 2)
    outer = mt.capture()(lambda x: inner(x) + 1)
    assert [outer(mt.tensor(float(i), device=device)).item() for i in range(3)] == [1, 3, 5]


def test_a_steady_step_takes_no_more_memory(device):
    if device == "metal":
        pytest.skip("MLX's pool varies with timing; its own tests measure the memory in use")
    model = mt.models.GPT(mt.models.GPTConfig(64, 32, 1, 2, 64)).to(device)
    optimizer = mt.AdamW(model.parameters())
    step, x = mt.capture(model, optimizer)(training_step(model, optimizer)), np.ones((4, 32), int)
    reserved = [(step(x, x).item(), get_backend(device).reserved_bytes())[1] for _ in range(12)]
    assert reserved[-1] <= reserved[3]


def test_a_bad_id_in_a_replay_changes_no_weight(device):
    model = small_gpt().to(device)
    optimizer = mt.AdamW(model.parameters())
    step, x = mt.capture(model, optimizer)(training_step(model, optimizer)), np.ones((1, 8), int)
    step(x, x)
    before = model.norm.weight.numpy()
    for inputs, targets, message in ((x * 19, x, "id 19"), (x, x * -2, "target -2")):
        with pytest.raises(IndexError, match=message):
            step(inputs, targets).item()
        assert_equal(model.norm.weight, before)
    assert np.isfinite(step(x, x).item())


def test_replays_keep_the_checks_on_order(device):
    model = layers.Linear(2, 2).to(device)
    optimizer = mt.SGD(model.parameters(), 0.1)
    step, batch = training_step(model, optimizer), (np.ones((1, 2)), np.array([0]))
    step = mt.capture(model, optimizer)(step)
    step(*batch)
    model(batch[0])
    with pytest.raises(mt.Error, match="Linear has a call without its backward"):
        step(*batch)
    with pytest.raises(mt.Error, match="needs its forward in the same function"):
        mt.capture(model)(model.backward)(batch[0])
    model.zero_grad()
    mt.capture(model)(model)(batch[0])
    with pytest.raises(mt.Error, match="nothing saved"):
        model.backward(batch[0])


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda layer, optimizer, x: x.sum().item(), "reading a value on the host"),
        (lambda layer, optimizer, x: 1 if x[0] > 0 else 2, "reading a value on the host"),
        (lambda layer, optimizer, x: setattr(optimizer, "lr", 0.5), "setting lr"),
        (lambda layer, optimizer, x: optimizer.step(), "undeclared state"),
        (lambda layer, optimizer, x: x.assign(0), "undeclared state"),
        (lambda layer, optimizer, x: layer.eval(), r"train\(\) and eval\(\)"),
        (lambda layer, optimizer, x: mt.seed(1), "mt.seed"),
        (lambda layer, optimizer, x: setattr(layer, "sum", layer.sum + x), "replaced Scale.sum"),
        (lambda layer, optimizer, x: object(), "returns tensors"),
    ],
)
def test_what_cannot_be_replayed_is_an_error_on_every_device(device, mistake, message):
    layer = Scale(1.0).to(device)
    layer.sum = ops.zeros(2, device=device)
    optimizer = mt.SGD(layer.parameters(), 0.1)
    with pytest.raises(mt.Error, match=message):
        mt.capture(layer)(lambda x: mistake(layer, optimizer, x))(np.ones(2))
    assert layer.w.item() == 1


def test_forgetting_the_parentheses():
    with pytest.raises(TypeError, match=r"@mt.capture\(model, optimizer\)"):
        mt.capture(lambda: None)
