"""The listing of what a captured function became."""

import numpy as np
import pytest

import minitorch_ut as mt
from benchmarks import own_layers
from minitorch_ut import layers, ops
from minitorch_ut.backends import get_backend
from tests.helpers import assert_equal, normal


def training(device, dtype="float32"):
    mt.seed(0)
    named = {"up": layers.Linear(8, 200), "norm": own_layers.RMSNorm(200)}
    model = layers.Sequential(named | {"drop": layers.Dropout(0.5), "down": layers.Linear(200, 3)})
    optimizer = mt.AdamW(model.to(device, dtype).parameters(), 0.1)

    @mt.capture(model, optimizer)
    def step(x):
        loss, grad = mt.cross_entropy(model(x), np.arange(6) % 3)
        model.backpropagate(grad)
        optimizer.step()
        return loss

    return step


def test_each_kernel_has_its_layers_its_bytes_and_its_time(device, rng):
    step, x = training(device), normal(rng, 6, 8)
    step(x)
    listing = mt.explain(step, x)
    (first,) = [each for each in listing.kernels if each.layers == ("Sequential.up",)]
    assert (first.name, first.bytes) == ("linear + bias", 4 * (6 * 8 + 8 * 200 + 200 + 6 * 200))
    assert sum(each.seconds for each in listing.kernels) > 0
    assert f"{len(listing.kernels)} kernels" in repr(listing)
    assert any("Sequential.norm backward" in each.layers for each in listing.kernels)
    with pytest.raises(mt.Error, match="is not a generated kernel"):
        _ = first.source
    if get_backend(device).generates_kernels:
        fused = next(x for x in listing.kernels if "Sequential.norm" in x.layers)
        assert fused.layers == ("Sequential.norm", "Sequential.drop")
        assert all(word in fused.name for word in ("generated", "sqrt", "random_bits"))
        assert "sqrt" in fused.source


def test_it_changes_nothing(device, dtype, rng):
    x = normal(rng, 6, 8)
    step = training(device, dtype)
    expected = [step(x).numpy() for _ in range(3)]
    step = training(device, dtype)
    for loss in expected:
        assert step(x).item() == pytest.approx(loss, rel=1e-5)
        mt.explain(step, x)


def test_what_is_not_fused_shows_so():
    function = mt.capture()(lambda x: ops.exp(x) * 2)

    def names(dtype):
        x = ops.zeros((3,), dtype)
        assert_equal(function(x), [2, 2, 2])
        return [(each.name, each.bytes) for each in mt.explain(function, x).kernels]

    assert names("float32") == [("generated: exp, multiply", 24)]
    assert names("float64") == [(f"unfused: {op}, in float64", 48) for op in ("exp", "multiply")]
    mt.fuse(False)
    assert names("float32") == [("unfused: exp", 24), ("unfused: multiply", 24)]


def test_mistakes_name_their_cause():
    function, x = mt.capture()(ops.exp), ops.zeros((3,))
    function(x)
    with pytest.raises(mt.Error, match="call it with them first"):
        mt.explain(function, x[1:])
    with pytest.raises(mt.Error, match=r"that mt\.capture has decorated"):
        mt.explain(ops.exp, x)
    with pytest.raises(mt.Error, match="only a CUDA kernel has SASS"):
        _ = mt.explain(function, x).kernels[0].sass


def test_the_sass_of_generated_kernels_on_cuda(cuda):
    function = mt.capture()(lambda x, weight: ops.relu(x @ weight) ** 2)
    for rows in (8, 8192):
        x, weight = (ops.ones(shape, "bfloat16", cuda) for shape in ((rows, 64), (64, 512)))
        function(x, weight)
        kernel = mt.explain(function, x, weight).kernels[-1]
        is_epilogue = rows > 8 and get_backend(cuda).capability == 90
        assert kernel.name.startswith("matmul, then" if is_epilogue else "generated")
        assert ("HGMMA" if is_epilogue else "STG") in kernel.sass
