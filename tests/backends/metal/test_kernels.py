"""The Metal kernels: on a Mac as they are, and elsewhere through the C++ shim."""

import functools
import math

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import ops
from minitorch_ut.backends import get_backend
from minitorch_ut.cli.main import main
from tests.backends.metal.shim import launch_as_cpp
from tests.backends.test_fused_ops import (
    Maker,
    assert_all_close,
    assert_all_rounded_once,
    cross_entropy,
    layer_norm_backward,
    run_op,
    softmax_backward,
)
from tests.helpers import assert_close, normal

SHAPES = [(8, 8), (9, 31), (37, 64), (11, 1100), (1100, 33)]
CASES = [
    *[(layer_norm_backward, shape, 1, False) for shape in SHAPES[:2]],
    *[(softmax_backward, shape) for shape in SHAPES],
    *[
        (op, x, flag)
        for op in (layer_norm_backward, cross_entropy)
        for x in SHAPES
        for flag in (0, 1)
    ],
]


@pytest.fixture
def backend(metal, monkeypatch):
    backend = get_backend(metal)
    monkeypatch.setattr(backend, "runs_kernels", True)
    if backend.is_stand_in:
        monkeypatch.setattr(backend, "launch", launch_as_cpp)
    return backend


@pytest.fixture
def launched(backend, monkeypatch):
    """The name and the number of SIMD groups of each launch."""
    calls, launch = [], backend.launch
    monkeypatch.setattr(backend, "launch", lambda *args: calls.append(args[::3]) or launch(*args))
    return calls


@pytest.mark.parametrize("case", CASES, ids=lambda case: f"{case[0].__name__}{case[1:]}")
def test_kernels_match_float64(launched, dtype, case):
    build, shape, *options = case
    own, reference = (
        run_op(build.__name__, *build(Maker(*place, False), shape, *options))
        for place in (("metal", dtype), ("cpu", "float64"))
    )
    assert launched[-1][0] == build.__name__
    assert launched[-1][1] in (shape[0], 1024)
    assert_all_rounded_once(own, reference)


def test_a_gpt_gets_its_gradients_from_all_three(launched, dtype, rng):
    x, y = rng.integers(19, size=(2, 2, 8))

    def run(device, dtype):
        mt.seed(0)
        model = mt.models.GPT(mt.models.GPTConfig(19, 8, 1, 2, 16)).to(device, dtype)
        model.backpropagate(mt.cross_entropy(model(x), y)[1])
        return [parameter.grad for parameter in model.parameters()]

    assert_all_close(run("metal", dtype), run("cpu", "float64"), dtype)
    assert {name for name, _ in launched} == set(get_backend("metal").fused_ops())


def test_cross_entropy_at_its_edges(launched):
    logits = ops.zeros((8, 8), device="metal")
    loss, grad = mt.cross_entropy(logits, np.full(8, -100))
    assert (loss.item(), grad.any().item()) == (0, False)
    logits[:, 2:] = -math.inf
    loss, grad = mt.cross_entropy(logits, np.ones(8, int))
    assert loss.item() == pytest.approx(math.log(2))
    assert_close(grad[0] * 8, [0.5, -0.5, *[0] * 6])
    for bad in (8, -2, 2**32):
        loss, grad = mt.cross_entropy(logits, np.array([*[0] * 7, bad]))
        with pytest.raises(IndexError, match=f"target {bad} is out of range"):
            loss.item()
        assert ops.isnan(grad[-1]).all()
    assert launched


def test_a_kernel_that_is_wrong_only_in_small_elements_is_dropped(backend, monkeypatch):
    if not backend.is_stand_in:
        pytest.skip("edits the source on its way to the shim")

    def flush_small(source):
        return source.replace("(p - (i", "((p < 0.01f ? 0.0f : p) - (i")

    monkeypatch.setattr(backend, "launch", functools.partial(launch_as_cpp, edit=flush_small))
    monkeypatch.setattr(backend, "verdicts", {})
    with pytest.warns(UserWarning, match="cross_entropy kernel for bfloat16 does not match"):
        mt.cross_entropy(ops.zeros((8, 8), "bfloat16", "metal"), np.zeros(8, int))


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [("simd_sum(along_y)", "along_y", "does not match"), ("simd_sum", "nope", "failed to compile")],
)
def test_a_bad_kernel_is_dropped_with_a_warning(
    backend, monkeypatch, rng, capsys, old, new, reason
):
    if not backend.is_stand_in:
        pytest.skip("edits the source on its way to the shim")
    broken = functools.partial(launch_as_cpp, edit=lambda source: source.replace(old, new))
    monkeypatch.setattr(backend, "launch", broken)
    monkeypatch.setattr(backend, "verdicts", {})
    values = normal(rng, 9, 40)
    x, expected = mt.tensor(values, device="metal"), ops.softmax_backward(values, values)
    with pytest.warns(UserWarning, match=f"softmax_backward kernel for float32 {reason}") as seen:
        results = [ops.softmax_backward(x, x) for _ in range(2)]
    assert len(seen) == 1
    assert_all_close(results, [expected] * 2, "float32")
    monkeypatch.setattr("minitorch_ut.cli.doctor.CHECKS", {})
    assert main(["doctor"]) == 1
    assert f"softmax_backward kernel for float32 {reason}" in capsys.readouterr().out
