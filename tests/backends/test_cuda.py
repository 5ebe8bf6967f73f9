"""What only a GPU can show."""

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers, ops
from minitorch_ut.backends import get_backend
from minitorch_ut.core import dispatch
from tests.helpers import assert_close, assert_equal, gradients, normal, training_step


def test_over_two_to_the_31_elements(cuda):
    if get_backend(cuda).memory_bytes < 12 << 30:
        pytest.skip("needs 12 GiB")
    logits, targets = ops.zeros((42, 1024, 50257), "bfloat16", cuda), np.full((42, 1024), -100)
    targets[-1, -1] = 50256
    logits[-1, -1, -1] = 10
    loss, grad = mt.cross_entropy(logits, targets, overwrite=True)
    assert loss.item() == pytest.approx(1.18834, abs=1e-4)
    assert grad[-1, -1, -1].item() == pytest.approx(np.exp(-1.18834) - 1, abs=4e-3)
    assert ops.relu(grad)[-1, -1, -2].item() == pytest.approx(np.exp(-11.18834), rel=1e-2)


@pytest.mark.parametrize(
    "key",
    [np.s_[:, :8], np.s_[:, 1:9], np.s_[::-1, 4:12], np.s_[:, :1], np.s_[0, :8], np.s_[:, ::2]],
)
@pytest.mark.parametrize("other", ["bfloat16", "float64", "uint8"])
def test_elementwise_ops_by_packs_or_not(cuda, key, other):
    a, b = np.arange(48.0).reshape(6, 8), np.arange(96.0).reshape(6, 16)
    x, y = mt.tensor(a, "float32", cuda), mt.tensor(b, device=cuda).astype(other)[key]
    assert_equal(ops.where(y > 20, x + y, 7.0), np.where(b[key] > 20, a + b[key], 7))


def test_a_product_whose_algorithms_are_timed_adds_once(cuda):
    ones, total = ops.ones((4096, 2048), "bfloat16", cuda), ops.ones((2048, 2048), device=cuda)
    for expected in (4097, 8193):
        dispatch.run("accumulate_matmul", total, ones.T, ones, updates=[total])
        assert (total.min().item(), total.max().item()) == (expected, expected)


def test_a_product_that_is_split_into_calls_adds_each_part_of_its_addend(cuda, rng):
    backend = get_backend(cuda)
    a, b, addend = (rng.standard_normal((2, 3, 4, 4)) for _ in range(3))
    out = backend.empty(a.shape, a.dtype)
    # These batch axes cannot be merged, so each index of the first gets a call of its own.
    apart = backend.upload(a.swapaxes(0, 1)).swapaxes(0, 1)
    backend.multiply(out, apart, backend.upload(b), backend.upload(addend))
    np.testing.assert_allclose(backend.download(out), a @ b + addend, atol=1e-12)


@pytest.mark.parametrize("channels", [(1, 32, 1), (32, 64, 1), (16, 16, 16)])
@pytest.mark.parametrize("deterministic", [False, True])
@pytest.mark.native_matmul
def test_convolution_reaches_cudnn(cuda, dtype, channels, deterministic, replace_op):
    mt.deterministic(deterministic)
    for name in ("_im2col", "_col2im"):
        replace_op(get_backend(cuda), name, None)
    layer = layers.Conv2d(*channels[:2], 3, padding=1, groups=channels[2]).to(cuda, dtype)
    x = ops.randn((4, channels[0], 14, 14), dtype, cuda)
    assert layer.backward(layer(x)).shape == x.shape


def test_a_card_without_bfloat16_matmuls(cuda, rng, monkeypatch):
    layer, x = (
        layers.MultiHeadAttention(32, 2, causal=True).to(cuda, "bfloat16"),
        normal(rng, 2, 8, 32),
    )
    expected = layer(x), layer.backward(x)
    monkeypatch.setattr(get_backend(cuda), "capability", 75)
    monkeypatch.setattr(get_backend(cuda), "has_bfloat16_matmul", False)
    assert_close(layer(x), expected[0], "bfloat16")
    assert_close(layer.backward(x), expected[1], "bfloat16")


def test_a_replayed_step_is_one_graph_launch(cuda, monkeypatch):
    model = mt.models.GPT(mt.models.GPTConfig(64, 32, 1, 2, 64, 0.1)).to(cuda, "bfloat16")
    optimizer = mt.AdamW(model.parameters(), clip_norm=1.0)
    step, x = mt.capture(model, optimizer)(training_step(model, optimizer)), np.ones((4, 32), int)
    before = [step(x, x).item() for _ in range(2)][-1]
    with monkeypatch.context() as patch:
        for name in ("launch", "cublas", "cudnn", "download", "synchronize"):
            patch.setattr(get_backend(cuda), name, None)
        loss = step(x, x)
    assert loss.item() < before


def test_branches_of_a_graph_keep_program_order(cuda, rng):
    """Gradients are read, and their inputs overwritten, right after they are computed."""
    mt.deterministic(True)
    layer = layers.Linear(256, 256).to(cuda)

    def function(x):
        layer.zero_grad()
        hidden, seen = x * 1, []
        for _ in range(4):
            layer.backpropagate(layer(hidden))
            hidden *= 0.5
            layer.backpropagate(layer(hidden))
            seen.append(layer.weight.grad + layer.bias.grad)
        return ops.stack(seen)

    x, captured = mt.tensor(normal(rng, 1024, 256), device=cuda), mt.capture(layer)(function)
    expected = function(x).numpy()
    for _ in range(4):
        assert_equal(captured(x), expected)


def test_a_kernel_that_starts_early_sees_all_that_the_one_before_wrote(cuda):
    """Each sum reads first what the last one wrote last, and overwrites what that one read."""

    def function(x):
        for _ in range(40):
            x = x[::-1] + x.max(0, keepdims=True)[:, ::-1] * 0 + 1
        return x

    start = np.arange(512.0 * 1024).reshape(512, 1024)
    for run in (function, *[mt.capture()(function)] * 4):
        assert_equal(run(mt.tensor(start, "float32", cuda)), start + 40)


def test_deterministic_gradients_repeat_bit_for_bit(cuda, dtype, rng):
    mt.deterministic(True)
    model = mt.models.GPT(mt.models.GPTConfig(50, 512, 1, 2, 128)).to(cuda, dtype)
    x, runs = rng.integers(50, size=(8, 512)), []
    for _ in range(3):
        model.zero_grad()
        model.backpropagate(mt.cross_entropy(model(x), x)[1])
        runs.append(gradients(model))
    for name, first in runs[0].items():
        assert_equal([runs[1][name], runs[2][name]], [first, first])


def test_a_dropped_graph_gives_its_memory_back(cuda):
    runtime = get_backend(cuda).xp.cuda.runtime
    function, x = mt.capture()(lambda x: (x @ x).T @ x), ops.ones((2048, 2048), device=cuda)
    before = set(get_backend(cuda)._graphs)
    assert [function(x)[0, 0].item() for _ in range(2)] == [2048**2] * 2
    addresses = [y.ptr for x in set(get_backend(cuda)._graphs) - before for y in x.blocks]
    assert {runtime.pointerGetAttributes(x).type for x in addresses} == {runtime.memoryTypeDevice}
    del function
    assert {runtime.pointerGetAttributes(x).type for x in addresses} == {0}
