"""Outputs, gradients and loss curves against PyTorch, in float32."""

import importlib

import numpy as np
import pytest

import minitorch_ut as mt
from benchmarks.workloads import Workload
from minitorch_ut import layers
from tests.helpers import assert_close, assert_equal, normal, training_step

pytestmark = pytest.mark.parity

WORK = Workload(layers=2, heads=4, width=32, context=16, batch=3, vocab_size=41)


@pytest.fixture
def torch():
    return importlib.import_module("torch")


def as_torch(torch, values):
    values = np.asarray(values)
    is_float = values.dtype.kind == "f"
    return torch.tensor(values.astype(np.float32) if is_float else values, requires_grad=is_float)


def attention(torch, q, k, v, qkv, qkv_bias, out, out_bias, **masks):
    result = torch.nn.functional.multi_head_attention_forward(
        *(x.transpose(0, 1) for x in (q, k, v)), 16, 2, qkv.T, qkv_bias,
        None, None, False, 0.0, out.T, out_bias, **masks,
    )  # fmt: skip
    return result[0].transpose(0, 1)


def layer_cases(torch, rng):
    """Our layer, its inputs and options, and the same function of inputs and parameters."""
    f, x, keys = torch.nn.functional, normal(rng, 2, 5, 16), normal(rng, 2, 7, 16)
    allow, lengths = np.tri(5, 7, 1, bool), np.array([7, 2])
    masks = {
        "attn_mask": torch.tensor(~allow),
        "key_padding_mask": torch.tensor(np.arange(7) >= lengths[:, None]),
    }
    future = torch.tensor(~np.tri(5, dtype=bool))
    return {
        "Linear": (layers.Linear(16, 3), [x], {}, lambda x, w, b: f.linear(x, w.T, b)),
        "ReLU": (layers.ReLU(), [x], {}, f.relu),
        "GELU": (layers.GELU(), [x], {}, lambda x: f.gelu(x, approximate="tanh")),
        "exact GELU": (layers.GELU(False), [x], {}, f.gelu),
        "Softmax": (layers.Softmax(1), [x], {}, lambda x: x.softmax(1)),
        "LayerNorm": (layers.LayerNorm(16), [x], {}, lambda x, w, b: f.layer_norm(x, [16], w, b)),
        "Embedding": (layers.Embedding(4, 3), [rng.integers(4, size=9)], {}, f.embedding),
        "causal attention": (
            layers.MultiHeadAttention(16, 2, causal=True),
            [x],
            {},
            lambda x, *weights: attention(torch, x, x, x, *weights, attn_mask=future),
        ),
        "cross attention": (
            layers.MultiHeadAttention(16, 2),
            [x, keys, -keys],
            {"allow": allow, "key_lengths": lengths},
            lambda *tensors: attention(torch, *tensors, **masks),
        ),
    }


def test_layers(torch, device, rng):
    for layer, inputs, options, function in layer_cases(torch, rng).values():
        for parameter in layer.to(device).parameters():
            parameter.assign(normal(rng, *parameter.shape) / 4)
        leaves = [as_torch(torch, x) for x in (*inputs, *layer.parameters())]
        y, expected = layer(*inputs, **options), function(*leaves)
        upstream = normal(rng, *y.shape)
        expected.backward(torch.tensor(upstream))
        dx = layer.backward(upstream)
        assert_close(y, expected.detach().numpy())
        grads = [*(dx if isinstance(dx, tuple) else [dx]), *(x.grad for x in layer.parameters())]
        for grad, leaf in zip(grads, leaves, strict=True):
            if leaf.requires_grad:
                assert_close(grad, leaf.grad.numpy())


def test_losses(torch, device, rng):
    f, x = torch.nn.functional, normal(rng, 6, 5)
    for ours, theirs, target in (
        (mt.cross_entropy, f.cross_entropy, np.array([0, -100, 4, 2, 2, -100])),
        (mt.mse, f.mse_loss, normal(rng, 6, 5)),
    ):
        loss, grad = ours(mt.tensor(x, device=device), target)
        expected = theirs(leaf := as_torch(torch, x), as_torch(torch, target))
        expected.backward()
        assert_close(loss, expected.item())
        assert_close(grad, leaf.grad.numpy())


def gpt_pair(torch, device):
    """Both models with equal weights, and their parameters paired up in our layout."""
    ours = mt.models.GPT(mt.models.GPTConfig(41, 16, 2, 4, 32)).to(device)
    theirs = importlib.import_module("benchmarks.torch_peer").GPT(WORK)
    renames = {"attention.layer.heads.": "", "attention.layer.norm": "attention_norm"}
    renames |= {"mlp.layer.norm": "mlp_norm", "mlp.layer.": "", "s.weight": "s"}
    pairs = []
    for name, parameter in ours.named_parameters():
        for old, new in renames.items():
            name = name.replace(old, new)
        transposed = name.startswith("blocks")
        pairs.append(
            (parameter.grad.T if transposed else parameter.grad, theirs.get_parameter(name))
        )
        values = parameter.numpy()
        pairs[-1][1].data.copy_(torch.tensor(values.T if transposed else values))
    assert len(pairs) == len(list(theirs.parameters()))
    return ours, theirs, pairs


def test_gpt_logits_and_gradients(torch, device):
    (ours, theirs, pairs), (x, y) = gpt_pair(torch, device), WORK.data()
    logits = ours(x)
    assert_close(logits, theirs.logits(torch.tensor(x)).detach().numpy())
    ours.backpropagate(mt.cross_entropy(logits, y)[1])
    theirs(torch.tensor(x), torch.tensor(y)).backward()
    for grad, parameter in pairs:
        assert_close(grad, parameter.grad.numpy())


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("AdamW", {"lr": 0.01, "betas": (0.9, 0.99), "weight_decay": 0.1}),
        ("SGD", {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.01}),
    ],
)
def test_twenty_steps(torch, device, rng, name, options):
    ours, theirs, _ = gpt_pair(torch, device)
    optimizer = getattr(mt, name)(ours.parameters(), **options, clip_norm=1.0)
    their_optimizer = getattr(torch.optim, name)(theirs.parameters(), **options)
    step = mt.capture(ours, optimizer)(training_step(ours, optimizer))
    schedule, losses, expected = mt.warmup_cosine(options["lr"], 20, warmup=3), [], []
    for count in range(20):
        ids = (rng.integers(41, size=(3, 1)) + np.arange(17)) % 41
        optimizer.lr = their_optimizer.param_groups[0]["lr"] = schedule(count)
        losses.append(step(ids[:, :-1], ids[:, 1:]).item())
        their_optimizer.zero_grad()
        loss = theirs(torch.tensor(ids[:, :-1]), torch.tensor(ids[:, 1:]))
        loss.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 1.0)
        their_optimizer.step()
        expected.append(loss.item())
    assert expected[-1] < expected[0] - 0.5
    np.testing.assert_allclose(losses, expected, atol=1e-4)


def test_dlpack_both_ways(torch, device, dtype):
    if device == "cuda" and not torch.cuda.is_available():
        pytest.skip("this PyTorch has no CUDA")
    if device == "metal":
        pytest.skip("Metal's arrays are immutable, so it copies")
    theirs = torch.zeros(2, 3, dtype=getattr(torch, dtype), device=device)
    ours = mt.from_dlpack(theirs.T)
    ours[2, 0] = 7
    torch.from_dlpack(ours[1])[1] = 5
    assert (ours.device, ours.dtype) == (device, dtype)
    assert theirs.tolist() == [[0, 0, 7], [0, 5, 0]]
    assert_equal(ours.T, theirs.tolist())
