"""A captured step on Metal, and the limits of Metal that MLX's CPU device does not have."""

import functools

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import ops
from minitorch_ut.backends import get_backend
from minitorch_ut.backends.metal import graphs
from minitorch_ut.backends.metal.primitives import MLX_TYPES, mx
from tests.backends.metal.shim import primitives_of
from tests.helpers import ROOT, assert_close, assert_equal, normal, small_gpt, training_step

# The primitives that a step may use. MLX has a Metal kernel for each.
ON_METAL = set(
    """
    Abs Add AddMM Arange ArgReduce AsStrided AsType BitwiseBinary Broadcast Concatenate
    Copy CustomKernel Divide Equal Exp ExpandDims Expm1 Flatten Full Gather Greater GreaterEqual
    Less LessEqual Log LogicalAnd LogicalNot LogicalOr Matmul Maximum Minimum Multiply Negative
    NotEqual Pad Reduce Reshape Scatter Select Slice SliceUpdate Sqrt Square Squeeze Subtract Tanh
    Transpose Unflatten View
    """.split()
)


def trainer(device, dtype="float32", dropout=0.0):
    """A function that takes a step, at a new learning rate and on a new batch, for its loss."""
    mt.seed(0)
    model, generator = small_gpt(dropout).to(device, dtype), np.random.default_rng(0)
    optimizer = mt.AdamW(model.parameters(), clip_norm=1.0)
    step = mt.capture(model, optimizer)(training_step(model, optimizer))

    def advance():
        optimizer.lr = generator.uniform(1e-3, 1e-2)
        return step(*generator.integers(19, size=(2, 3, 8)))

    return advance


@pytest.fixture
def traces(metal, monkeypatch):
    """Each trace by `mx.compile`: its graph and its inputs."""
    seen, step = [], graphs.Graph.step
    monkeypatch.setattr(graphs.Graph, "step", lambda *args: seen.append(args) or step(*args))
    return seen


def test_twenty_steps_match_the_cpu_and_are_traced_once(traces):
    own, reference = (trainer(device, dropout=0.1) for device in ("metal", "cpu"))
    mt.seed(1)
    losses = np.array([[own().item(), reference().item()] for _ in range(20)])
    np.testing.assert_allclose(*losses.T, rtol=0, atol=1e-4)
    assert len(traces) == 1


def test_a_replay_is_evaluated_once(metal, monkeypatch):
    step, evaluations = mt.capture()(lambda x: x @ x @ x), []
    x = ops.ones((2, 2), device=metal)
    step(x), step(x)
    monkeypatch.setattr(mx, "async_eval", lambda *arrays: evaluations.append(len(arrays)))
    step(x)
    assert evaluations == [2]


@pytest.mark.parametrize("reads", [False, True])
def test_memory_is_flat_over_200_steps(metal, reads):
    advance, used = trainer(metal), []
    for _ in range(200):
        loss = advance()
        if reads:
            loss.item()
        mx.synchronize()
        used.append(mx.get_active_memory())
    # The least of each stretch, since MLX's thread frees a step's arrays a moment after it ends.
    assert min(used[150:]) - min(used[5:50]) < 100


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_step_keeps_to_what_metal_allows(metal, dtype, deterministic, monkeypatch):
    mt.deterministic(deterministic)
    found = {}

    def inspect(graph, arguments, state):
        inputs = arguments, state, graph.backend.fault
        found["buffers"] = graphs.fused_buffer_counts(graph.compiled(*inputs))
        step = lambda *x: graph.step(x[: len(arguments)], x[len(arguments) : -1], x[-1])  # noqa: E731
        found["primitives"] = primitives_of(step, *arguments, *state, inputs[-1])
        return [mx.array(0.0)], state

    monkeypatch.setattr(graphs.Graph, "__call__", inspect)
    advance = trainer(metal, dtype, dropout=0.1)
    advance(), advance()
    assert 0 < max(found["buffers"]) <= 31
    assert {item["name"] for item in found["primitives"]} <= ON_METAL
    for item in found["primitives"]:
        types = {own for _, _, own in item["outputs"]}
        assert types <= {*MLX_TYPES.values(), mx.uint32}
        if item["name"] == "Scatter":
            assert all(own.size < 8 for own in types)
        if item["name"] == "Reduce":
            assert mx.bfloat16 not in types


def test_a_kernel_of_too_many_buffers_is_refused(metal, monkeypatch):
    """MLX has not been seen to go over the real limit, so this lowers it."""
    monkeypatch.setattr(graphs, "MAX_BUFFERS", 8)
    total = ops.ones(4, device=metal)
    step = mt.capture(total)(lambda a, b, c, d: total.assign(total + a * b + c * d))
    with pytest.raises(mt.Error, match="kernel of 9 buffers, and Metal allows 8"):
        step(*np.ones((4, 4)))
    assert total.tolist() == [1] * 4


def test_strided_writes_never_scatter_eight_bytes(metal):
    backend, x = get_backend(metal), ops.zeros((3, 3), "int64", metal)
    x[:, 1] = 2**40 + 1
    assert x.tolist() == [[0, 2**40 + 1, 0]] * 3
    write = functools.partial(backend.write, layout=x[:, 1]._layout, values=7)
    (scatter,) = (y for y in primitives_of(write, x._storage.array) if y["name"] == "Scatter")
    assert scatter["outputs"][0][2] == mx.int32


@pytest.mark.parametrize(
    "mistake",
    [
        lambda: mt.tensor([1.0], "float64", "metal"),
        lambda: mt.tensor([1.0], "float64").to("metal"),
        lambda: ops.ones(2, device="metal").astype("float64"),
        lambda: ops.zeros(2, "float64", "metal"),
        lambda: ops.randn(2, "float64", "metal"),
        lambda: small_gpt().to("metal", "float64"),
    ],
)
def test_float64_is_refused(metal, mistake):
    with pytest.raises(TypeError, match="metal has no float64"):
        mistake()


def test_float64_is_converted_on_its_way_there(metal, dtype):
    moved = mt.tensor([1.5, -2.0], "float64").to(metal, dtype)
    assert (moved.device, moved.dtype, moved.numpy().tolist()) == (metal, dtype, [1.5, -2.0])
    layer = mt.layers.Linear(3, 2).to("cpu", "float64")
    expected = layer.weight.numpy().astype(np.float32)
    assert_equal(layer.to(metal, "float32").weight, expected)


def test_too_many_elements_are_refused(metal, monkeypatch):
    monkeypatch.setitem(get_backend(metal).info, "max_buffer_length", 2**40)
    with pytest.raises(ValueError, match=r"under 2\*\*31 elements"):
        ops.ones((2**16, 1), device=metal) * ops.ones(2**15, device=metal)


@pytest.mark.parametrize("stored", ["float64", "float32", "bfloat16", "int64", "uint8", "bool"])
@pytest.mark.parametrize("shape", [(1, 3), (3, 1), (1, 1, 1), (1,), (2, 3), (0, 1)])
def test_arrays_that_run_backwards(metal, shape, stored):
    values = np.arange(np.prod(shape)).reshape(shape).astype(stored)
    for key in (np.s_[::-1], np.s_[..., ::-1], np.s_[::-2, None]):
        assert_equal(mt.tensor(values[key], device=metal), values[key])
        assert_equal(mt.tensor(values)[key].to(metal), values[key])
        assert_equal(mt.tensor(values, device=metal)[key], values[key])


def test_dlpack_copies_both_ways(metal, dtype, rng):
    values = normal(rng, 2, 3)
    x = mt.tensor(values, dtype, metal)
    twin, own = mt.from_dlpack(x.T), mx.from_dlpack(x)
    x[0] = twin[0] = 7
    assert (twin.device, twin.dtype) == (metal, dtype)
    assert_close(twin[1:], values.T[1:])
    assert own.tolist() == values.tolist()
    with pytest.raises(BufferError, match="only as a copy"):
        x.__dlpack__(copy=False)


def test_auto_chooses_a_real_metal_device_only(metal):
    assert (get_backend("auto").device == metal) != get_backend(metal).is_stand_in


def test_gradients_and_optimizers_are_our_own():
    source = "".join(path.read_text() for path in (ROOT / "backends/metal").glob("*.py"))
    for name in ("mx.grad", "mx.vjp", "value_and_grad", "mlx.nn", "mlx.optimizers"):
        assert name not in source
