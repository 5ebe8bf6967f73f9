"""Outputs, gradients and loss curves against PyTorch, in float32."""

import importlib
import re

import numpy as np
import pytest

import minitorch_ut as mt
from benchmarks.workloads import Language
from minitorch_ut import layers
from tests.helpers import (
    Scale,
    assert_close,
    assert_equal,
    gradients,
    normal,
    scrambled,
    training_step,
)

pytestmark = pytest.mark.parity

WORK = Language(layers=2, heads=4, width=32, context=16, batch=3, vocab_size=41)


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


def with_waves(torch):
    angles = torch.arange(5)[:, None] / 10000 ** (torch.arange(0, 16, 2) / 16)
    return lambda x: x + torch.stack([angles.sin(), angles.cos()], 2).flatten(1)


def layer_cases(torch, rng):
    """Our layer, its inputs and options, and the same function of inputs and parameters."""
    f, x, keys = torch.nn.functional, normal(rng, 2, 5, 16), normal(rng, 2, 7, 16)
    allow, lengths = np.tri(5, 7, 1, bool), np.array([7, 2])
    masks = {
        "attn_mask": torch.tensor(~allow),
        "key_padding_mask": torch.tensor(np.arange(7) >= lengths[:, None]),
    }
    images = normal(rng, 3, 4, 7, 6)
    future = torch.tensor(~np.tri(5, dtype=bool))
    return {
        "Linear": (layers.Linear(16, 3), [x], {}, lambda x, w, b: f.linear(x, w.T, b)),
        "ReLU": (layers.ReLU(), [x], {}, f.relu),
        "GELU": (layers.GELU(), [x], {}, lambda x: f.gelu(x, approximate="tanh")),
        "exact GELU": (layers.GELU(False), [x], {}, f.gelu),
        "Softmax": (layers.Softmax(1), [x], {}, lambda x: x.softmax(1)),
        "LayerNorm": (layers.LayerNorm(16), [x], {}, lambda x, w, b: f.layer_norm(x, [16], w, b)),
        "RMSNorm": (layers.RMSNorm(16), [x], {}, lambda x, w: f.rms_norm(x, [16], w, 1e-5)),
        "SwiGLU": (layers.SwiGLU(), [x], {}, lambda x: f.silu(x[..., :8]) * x[..., 8:]),
        "LeakyReLU": (layers.LeakyReLU(), [x], {}, f.leaky_relu),
        "Sigmoid": (layers.Sigmoid(), [x], {}, f.sigmoid),
        "Tanh": (layers.Tanh(), [x], {}, f.tanh),
        "SiLU": (layers.SiLU(), [x], {}, f.silu),
        "LogSoftmax": (layers.LogSoftmax(1), [x], {}, lambda x: x.log_softmax(1)),
        "Flatten": (layers.Flatten(1, 2), [images], {}, torch.nn.Flatten(1, 2)),
        "Add": (layers.Add(), [x, x[0]], {}, torch.add),
        "Concatenate": (layers.Concatenate(1), [x, keys], {}, lambda *parts: torch.cat(parts, 1)),
        "GlobalAvgPool": (layers.GlobalAvgPool(), [images], {}, lambda x: x.mean((2, 3))),
        "SinusoidalPositions": (layers.SinusoidalPositions(16), [x], {}, with_waves(torch)),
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


def compare(torch, rng, ours, theirs, *inputs):
    """Outputs and the inputs' gradients. Each side is a layer, or a layer and its options."""
    run_ours, run_theirs = (x if isinstance(x, tuple) else (x, {}) for x in (ours, theirs))
    leaves = [as_torch(torch, x) for x in inputs]
    y, expected = run_ours[0](*inputs, **run_ours[1]), run_theirs[0](*leaves, **run_theirs[1])
    assert_close(y, expected.detach().numpy())
    upstream = normal(rng, *y.shape)
    expected.backward(torch.tensor(upstream))
    dx = run_ours[0].backward(upstream)
    for grad, leaf in zip(dx if isinstance(dx, tuple) else [dx], leaves, strict=True):
        assert_close(grad, leaf.grad.numpy())


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize(
    ("name", "arguments", "shape"),
    [
        ("Conv1d", (4, 6, 3), (2, 4, 9)),
        ("Conv1d", (4, 6, 4, 1, "same", 3, 2), (2, 4, 9)),
        ("Conv2d", (4, 8, 3, 2, 1), (3, 4, 8, 7)),
        ("Conv2d", (4, 6, (2, 3), (3, 1), (0, 4), (2, 1), 2, False), (3, 4, 8, 7)),
        ("Conv2d", (4, 8, (2, 3), 1, "same", 1, 4), (3, 4, 8, 7)),
        ("MaxPool2d", (2,), (3, 4, 8, 7)),
        ("MaxPool2d", (3, (2, 1), 1, (1, 2)), (3, 4, 8, 7)),
        ("AvgPool2d", (3, 2, 1), (3, 4, 8, 7)),
        ("BatchNorm1d", (4,), (9, 4)),
        ("BatchNorm1d", (4, 0.1, 0.3, False), (3, 4, 5)),
        ("BatchNorm2d", (4,), (3, 4, 8, 7)),
        ("BatchNorm2d", (4, 1e-5, 0.1, True, False), (3, 4, 8, 7)),
    ],
)
def test_layers_with_pytorchs_own_arguments(torch, device, rng, name, arguments, shape):
    ours, theirs = getattr(layers, name)(*arguments), getattr(torch.nn, name)(*arguments)
    state = {key: torch.tensor(x.numpy()) for key, x in scrambled(ours).state_dict().items()}
    theirs.load_state_dict(state)
    for training in (True, True, False):
        with mt.enable_grad():
            compare(
                torch,
                rng,
                ours.to(device).train(training),
                theirs.train(training),
                normal(rng, *shape),
            )
    for key, x in ours.state_dict().items():
        assert_close(x, theirs.state_dict()[key].numpy())
    for key, grad in gradients(ours).items():
        assert_close(grad, theirs.get_parameter(key).grad.numpy())


@pytest.mark.parametrize("norm_first", [False, True])
@pytest.mark.parametrize("kind", ["Encoder", "Decoder"])
def test_transformer_layers(torch, device, rng, kind, norm_first):
    name, arguments = f"Transformer{kind}Layer", (16, 2, 24, 0.0)
    ours = scrambled(getattr(layers, name)(*arguments, norm_first=norm_first)).to(device)
    theirs = getattr(torch.nn, name)(*arguments, batch_first=True, norm_first=norm_first)
    places = {
        r"^attention.*heads": "self_attn",
        r"^attention.*norm": "norm1",
        "cross_attention": "multihead_attn",
        "cross_norm": "norm2",
        "mlp.*norm": "norm2" if kind == "Encoder" else "norm3",
        "mlp.*up": "linear1",
        "mlp.*down": "linear2",
        r"qkv\.": "in_proj_",
        r"\.out\.": ".out_proj.",
    }
    pairs = []
    for key, parameter in ours.named_parameters():
        for pattern, place in places.items():
            key = re.sub(pattern, place, key)
        pairs.append((parameter, theirs.get_parameter(key)))
        pairs[-1][1].data.copy_(torch.tensor(parameter.numpy().T))
    assert len(pairs) == len(list(theirs.parameters()))

    x, memory, lengths = normal(rng, 2, 5, 16), normal(rng, 2, 7, 16), np.array([7, 3])
    padding = torch.tensor(np.arange(7) >= lengths[:, None])
    if kind == "Encoder":
        compare(
            torch,
            rng,
            (ours, {"key_lengths": lengths}),
            (theirs, {"src_key_padding_mask": padding}),
            memory,
        )
    else:
        masks = {
            "tgt_mask": torch.tensor(~np.tri(5, dtype=bool)),
            "memory_key_padding_mask": padding,
        }
        compare(torch, rng, (ours, {"memory_lengths": lengths}), (theirs, masks), x, memory)
    for parameter, leaf in pairs:
        assert_close(parameter.grad.T, leaf.grad.numpy())


def test_attention_weights(torch, device, rng):
    layer, x = scrambled(layers.MultiHeadAttention(16, 2)).to(device), normal(rng, 2, 5, 16)
    theirs = torch.nn.MultiheadAttention(16, 2, batch_first=True)
    for parameter, leaf in zip(layer.parameters(), theirs.parameters(), strict=True):
        leaf.data.copy_(torch.tensor(parameter.numpy().T))
    expected = theirs(*[as_torch(torch, x)] * 3, average_attn_weights=False)[1]
    assert_close(layer.weights(x), expected.detach().numpy())


def test_losses(torch, device, rng):
    f, x, y = torch.nn.functional, normal(rng, 6, 5), normal(rng, 6, 5)
    labels = np.array([0, -100, 4, 2, 2, -100])
    for ours, theirs, target, options in (
        (mt.cross_entropy, f.cross_entropy, labels, {}),
        (mt.cross_entropy, f.cross_entropy, labels, {"label_smoothing": 0.2}),
        (mt.mse, f.mse_loss, y, {}),
        (mt.l1, f.l1_loss, y, {}),
        (mt.huber, f.huber_loss, y, {"delta": 0.7}),
        (mt.binary_cross_entropy_with_logits, f.binary_cross_entropy_with_logits, y % 1, {}),
    ):
        loss, grad = ours(mt.tensor(x, device=device), target, **options)
        expected = theirs(leaf := as_torch(torch, x), as_torch(torch, target), **options)
        expected.backward()
        assert_close(loss, expected.item())
        assert_close(grad, leaf.grad.numpy())


@pytest.mark.parametrize("shape", [(16, 48), (48, 16)])
@pytest.mark.parametrize("options", [{}, {"nesterov": False, "adjust_lr_fn": "match_rms_adamw"}])
def test_muon(torch, device, rng, shape, options):
    start = normal(rng, *shape) / 16
    ours, theirs = Scale(start).to(device).w, as_torch(torch, start.T.copy())
    optimizers = mt.Muon([ours], 0.1, **options), torch.optim.Muon([theirs], 0.1, **options)
    for grad in normal(rng, 5, *shape):
        ours.accumulate(grad)
        theirs.grad = torch.tensor(grad.T.copy(), dtype=torch.float32)
        for optimizer in optimizers:
            optimizer.step()
    # PyTorch iterates in bfloat16.
    assert_close(ours.numpy() - start, theirs.detach().numpy().T - start, "bfloat16")


def gpt_pair(torch, device):
    """Both models with equal weights, and their parameters paired up in our layout."""
    ours = mt.models.GPT(mt.models.GPTConfig(41, 16, 2, 4, 32)).to(device)
    theirs = importlib.import_module("benchmarks.torch_models").GPT(WORK)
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
        ("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
        ("Adam", {"lr": 0.01, "weight_decay": 0.001}),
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


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("smoothing", [0, 0.2])
@pytest.mark.parametrize("weighted", [False, True])
@pytest.mark.parametrize("soft", [False, True])
def test_every_form_of_cross_entropy(torch, device, rng, soft, weighted, smoothing, reduction):
    x, weight = normal(rng, 3, 4, 5) * 3, rng.random(5) if weighted else None
    targets = rng.dirichlet(np.ones(5), (3, 4)) if soft else np.arange(12).reshape(3, 4) % 5
    options = {"label_smoothing": smoothing, "ignore_index": -100 if soft else 2}

    def theirs(reduction, denominator=1):
        logits, wanted = as_torch(torch, x), as_torch(torch, targets).detach()
        loss = torch.nn.functional.cross_entropy(
            logits.movedim(-1, 1),
            wanted.movedim(-1, 1) if soft else wanted,
            as_torch(torch, weight).detach() if weighted else None,
            reduction=reduction,
            **options,
        )
        (loss / denominator).sum().backward()
        return loss.detach() / denominator, logits.grad

    def ours(logits, targets, **more):
        return mt.cross_entropy(
            logits, targets, weight=weight, reduction=reduction, **options, **more
        )

    logits, undivided = mt.tensor(x, device=device), "none" if reduction == "none" else "sum"
    for found, expected in (
        (ours(logits, targets), theirs(reduction)),
        (mt.capture()(ours)(logits, targets), theirs(reduction)),
        (ours(logits.copy(), targets, denominator=7, overwrite=True), theirs(undivided, 7)),
    ):
        for result, wanted in zip(found, expected, strict=True):
            assert_close(result, wanted)


def test_ops_of_numpys_names(torch, device, rng):
    values, indices = normal(rng, 2, 4, 5) * 4, rng.integers(4, size=(2, 9, 5))
    values[0, 0] = 0.5, 1.5, -2.5, np.inf, np.nan
    x, theirs = mt.tensor(values, device=device), as_torch(torch, values)
    pad, widths = torch.nn.functional.pad, [(0, 0), (3, 0), (1, 2)]
    pairs = [
        (getattr(mt.ops, name)(x), getattr(torch, name)(theirs))
        for name in ("floor", "ceil", "round", "rsqrt", "expm1", "isinf", "tril")
    ]
    modes = {"constant": "constant", "edge": "replicate", "reflect": "reflect", "wrap": "circular"}
    pairs += [(mt.ops.pad(x, widths, a), pad(theirs, (1, 2, 3, 0), b)) for a, b in modes.items()]
    picked, grad = theirs.gather(1, torch.tensor(indices)), normal(rng, *indices.shape)
    picked.backward(as_torch(torch, grad))
    grad = mt.tensor(grad, device=device)
    pairs += [
        (mt.ops.sort(x, 1, descending=True), theirs.sort(1, descending=True).values),
        (mt.ops.repeat(x, 3, 1), theirs.repeat_interleave(3, 1)),
        (mt.ops.take_along_axis(x, indices, 1), picked),
        (mt.ops.take_along_axis_backward(grad, indices, x.shape, 1), theirs.grad),
    ]
    for found, expected in pairs:
        assert_close(found, expected.detach(), terms=0)
