"""A flag takes True or False, and no other value that Python would count as one of them."""

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut import layers, ops
from tests.helpers import assert_close, assert_equal

X = np.arange(16.0).reshape(2, 2, 2, 2) / 8 - 1
REDUCTIONS = "sum mean var max min logsumexp any all argmax argmin".split()


def backward_of(op, weight, flag):
    y, saved = getattr(ops, op)(X, weight)
    return getattr(ops, f"{op}_backward")(y, saved, input_grad=flag)


def block(make, name):
    return lambda flag: make(4, 2, 4, **{name: flag})


# The flag's name, and a call that passes it.
FLAGS = [
    *[
        ("keepdims", lambda flag, name=name, axis=axis: getattr(ops, name)(X, axis, flag))
        for name in REDUCTIONS
        for axis in (None, 0)
    ],
    ("approximate", lambda flag: ops.gelu(X, flag)),
    ("approximate", lambda flag: ops.gelu_backward(X, X, flag)),
    ("causal", lambda flag: ops.attention(X, X, X, causal=flag)),
    ("descending", lambda flag: ops.argsort(X, 0, flag)),
    ("largest", lambda flag: ops.topk(X, 1, 0, flag)),
    ("training", lambda flag: ops.batch_norm(X, ops.zeros(2), ops.ones(2), training=flag)),
    ("input_grad", lambda flag: backward_of("linear", X[0, 0], flag)),
    ("input_grad", lambda flag: backward_of("conv2d", X, flag)),
    ("bias", lambda flag: layers.LayerNorm(2, bias=flag)),
    ("bias", lambda flag: layers.Conv1d(2, 2, 1, bias=flag)),
    ("bias", lambda flag: layers.Conv2d(2, 2, 1, bias=flag)),
    ("bias", lambda flag: layers.Linear(2, 2, flag)),
    ("bias", lambda flag: mt.models.MLP([2, 2], bias=flag)),
    ("fuse", lambda flag: layers.Sequential(fuse=flag)),
    ("causal", lambda flag: layers.MultiHeadAttention(2, 1, flag)),
    ("tied", lambda flag: mt.models.LlamaConfig(2, 2, 1, 1, 2, tied=flag)),
    ("mode", lambda flag: layers.ReLU().train(flag)),
    ("frozen", lambda flag: setattr(mt.Parameter(1.0), "frozen", flag)),
    ("enabled", mt.deterministic),
    ("enabled", mt.allow_tf32),
    ("nesterov", lambda flag: mt.SGD([mt.Parameter(1.0)], 0.1, 0.9, nesterov=flag)),
    ("nesterov", lambda flag: mt.Muon([mt.Parameter([[1.0]])], nesterov=flag)),
    ("overwrite", lambda flag: mt.cross_entropy([[1.0]], [0], overwrite=flag)),
    ("shuffle", lambda flag: mt.Batches(X, batch_size=1, shuffle=flag)),
    ("drop_last", lambda flag: mt.Batches(X, batch_size=1, drop_last=flag)),
    ("affine", lambda flag: layers.BatchNorm1d(2, affine=flag)),
    ("track_running_stats", lambda flag: layers.BatchNorm2d(2, track_running_stats=flag)),
    *[
        (name, block(make, name))
        for make in (layers.TransformerEncoderLayer, layers.TransformerDecoderLayer)
        for name in ("norm_first", "bias", "causal")
    ],
]


@pytest.mark.parametrize(("name", "call"), FLAGS)
def test_other_values_are_refused(name, call):
    for wrong in ("False", "", 2, -1, 0.5, [False], np.ones(2, bool), ops.ones(())):
        with pytest.raises(mt.Error, match=f"{name} must be True or False, got"):
            call(wrong)
    call(np.True_)


@pytest.mark.parametrize("flag", [True, False, 1, 0, np.True_, np.False_, np.int64(1), None])
def test_what_plainly_means_true_or_false(flag):
    assert ops.argmax(X, None, flag).ndim == ops.sum(X, None, flag).ndim == 4 * bool(flag)
    assert (layers.LayerNorm(2, bias=flag).bias is not None) == bool(flag)


def test_gelu_takes_pytorchs_names(device):
    x = mt.tensor([-1.0, 1.0], device=device)
    assert_close(ops.gelu(x, "none"), [-0.158655, 0.841345], terms=0)
    assert_close(ops.gelu(x, "tanh"), [-0.158808, 0.841192], terms=0)
    assert_equal(ops.gelu_backward(x, x, "none"), ops.gelu_backward(x, x, False).numpy())
