"""The kernels that only Hopper runs, against their composite twins, at sizes that reach them."""

import pytest

import minitorch_ut as mt
from minitorch_ut import ops
from minitorch_ut.backends import get_backend
from minitorch_ut.backends.options import AttentionOptions
from tests.backends.test_fused_ops import (
    KINDS,
    Maker,
    assert_all_close,
    assert_attention_close,
    run_op,
    unfuse,
)
from tests.helpers import assert_close, assert_equal
from tests.layers.test_extremes import assert_epilogues_take_huge_values

# Rows, inputs and outputs: ragged every way, one step of the inner loop, and many patches each.
PRODUCTS = [(4500, 200, 520), (17001, 8, 136), (9000, 448, 1536)]


@pytest.fixture
def launched(cuda, monkeypatch):
    """The names of the kernels launched."""
    backend, names = get_backend(cuda), []
    if backend.capability != 90:
        pytest.skip("needs sm_90")
    launch, generated = type(backend.launch).__call__, backend.launch.generated

    def noting(self, kernel, *args, **options):
        names.append(kernel)
        launch(self, kernel, *args, **options)

    def noting_generated(source, name, *args):
        names.append(name)
        return generated(source, name, *args)

    monkeypatch.setattr(type(backend.launch), "__call__", noting)
    monkeypatch.setattr(backend.launch, "generated", noting_generated)
    return names


@pytest.mark.parametrize(
    ("sizes", "kind"), [(x, "gelu") for x in PRODUCTS] + [(PRODUCTS[0], x) for x in KINDS]
)
@pytest.mark.parametrize("extras", [False, True])
def test_linear_with_its_activation(cuda, launched, sizes, kind, extras, replace_op):
    rows, inputs, outputs = sizes

    def run():
        make = Maker(cuda, "bfloat16", False)
        # A view, so that its rows do not follow each other.
        x = (make.values(rows, inputs + 8) / inputs**0.5)[:, 8:]
        weight, bias = make.values(inputs, outputs), make.values(outputs) if extras else None
        return run_op("linear", (x, weight, bias, kind, None), [])

    fused = run()
    assert launched.count("matmul_group") == 1
    unfuse(replace_op, get_backend(cuda))
    assert_all_close(fused, run(), "bfloat16")


@pytest.mark.parametrize("kind", KINDS)
def test_activations_of_huge_values(cuda, launched, kind):
    assert_epilogues_take_huge_values(cuda, "bfloat16", kind, 4500, 528)
    assert "matmul_group" in launched


@pytest.mark.parametrize(
    ("queries", "keys", "width"),
    [(1, 3, 8), (1, 200, 64), (64, 64, 32), (70, 130, 40), (333, 333, 64), (200, 67, 24)],
)
@pytest.mark.parametrize(("causal", "shared"), [(False, 6), (True, 6), (True, 2), (False, 1)])
@pytest.mark.parametrize("dropout", [0.0, 0.3])
def test_attention(cuda, launched, queries, keys, width, causal, shared, dropout, replace_op):
    make = Maker(cuda, "bfloat16", False)
    q, grad = (make.values(3, 6, queries, width) for _ in range(2))
    k, v = (make.values(3, keys, shared, width).swapaxes(1, 2) for _ in range(2))

    def run():
        mt.seed(0)
        out, saved = ops.attention(q, k, v, causal=causal, dropout=dropout)
        return out, *ops.attention_backward(grad, saved)

    fused = run()
    # A query that sees no key is left to the others.
    if causal and queries > keys:
        assert "hopper_attention.attention" not in launched
        return
    assert "hopper_attention.key_gradients" in launched
    for again, first in zip(run(), fused, strict=True):
        assert_equal(again, first.numpy())
    unfuse(replace_op, get_backend(cuda))
    options = AttentionOptions(width**-0.5, causal, dropout)
    assert_attention_close(fused, run(), "bfloat16", q, k, options)


@pytest.mark.parametrize(("keys", "dropout"), [(4224, 0.0), (640, 0.1)])
def test_long_contexts_are_left_to_cudnn(cuda, launched, keys, dropout):
    x = ops.randn((1, 1, keys, 64), "bfloat16", cuda)
    assert ops.attention(x, x, x, dropout=dropout)[1].memo.shape == (1, 1, keys, 1)


@pytest.mark.parametrize("bias", [False, True])
def test_a_linear_that_widens(cuda, launched, bias):
    make = Maker(cuda, "bfloat16", False)
    x, weight, biases = make.values(4500, 200), make.values(200, 520), make.values(520) * bias
    y, _ = ops.linear(x, weight, biases if bias else None)
    assert ("matmul_group" in launched) == bias
    assert_close(y, x.numpy() @ weight.numpy() + biases.numpy(), "bfloat16")
