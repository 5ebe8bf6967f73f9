"""The doctor's comparison of a device with the float64 reference, a family of ops at a time."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

import minitorch_ut as mt
from minitorch_ut import layers, ops

TOLERANCES = {"float32": 2e-5, "bfloat16": 3e-2}
BATCH, LENGTH, WIDTH = 3, 40, 64

# Takes a device and a dtype, and gives the tensors to compare.
Check = Callable[[str, str], list[mt.Tensor]]


def _values(*shape: int) -> NDArray[Any]:
    """Fixed, and exact in bfloat16, so that only the arithmetic differs."""
    return np.round(np.random.default_rng(shape).standard_normal(shape) * 16) / 16


def _ids() -> NDArray[Any]:
    return np.random.default_rng(0).integers(WIDTH, size=(BATCH, LENGTH))


def _primitives(device: str, dtype: str) -> list[mt.Tensor]:
    x = mt.tensor(_values(BATCH, LENGTH, WIDTH), dtype, device)
    mixed = ops.where(x > 0, ops.tanh(x) * x[0], ops.exp(x) - 2)
    return [mixed, x.sum(1), x.max(-1), x.argmax(-1), x @ x.swapaxes(1, 2)]


def _layer(make: Callable[[], mt.Layer], takes_ids: bool = False) -> Check:
    def check(device: str, dtype: str) -> list[mt.Tensor]:
        layer = make().to(device, dtype)
        for parameter in layer.parameters():
            parameter.assign(_values(*parameter.shape) / 8)
        mt.seed(0)
        y = layer(_ids() if takes_ids else _values(BATCH, LENGTH, WIDTH))
        dx = layer.backward(_values(*y.shape)[::-1])
        return [y, *([] if takes_ids else [dx]), *(x.grad for x in layer.parameters())]

    return check


def _training(make_optimizer: Callable[..., Any]) -> Check:
    def check(device: str, dtype: str) -> list[mt.Tensor]:
        mt.seed(0)
        model = layers.Linear(WIDTH, WIDTH).to(device, dtype)
        optimizer = make_optimizer(model.parameters(), clip_norm=0.5)

        @mt.capture(model, optimizer)
        def step(x: mt.Tensor, y: mt.Tensor) -> mt.Tensor:
            loss, grad = mt.cross_entropy(model(x), y)
            model.backpropagate(grad)
            optimizer.step()
            return loss

        return [step(_values(BATCH, LENGTH, WIDTH), _ids()) for _ in range(4)] + [model.weight]

    return check


CHECKS: dict[str, Check] = {
    "primitives": _primitives,
    "Linear": _layer(lambda: layers.Linear(WIDTH, 96, activation="gelu")),
    "LayerNorm": _layer(lambda: layers.LayerNorm(WIDTH)),
    "ReLU, Softmax": _layer(lambda: layers.Sequential(layers.ReLU(), layers.Softmax())),
    "Dropout": _layer(lambda: layers.Dropout(0.25)),
    "Embedding": _layer(lambda: layers.Embedding(WIDTH, 24), takes_ids=True),
    "attention": _layer(lambda: layers.MultiHeadAttention(WIDTH, 2, causal=True)),
    "captured SGD": _training(functools.partial(mt.SGD, lr=0.5, momentum=0.9)),
    "captured AdamW": _training(functools.partial(mt.AdamW, lr=0.01, eps=1e-3)),
}


@functools.cache
def _reference(name: str) -> list[NDArray[Any]]:
    return [x.numpy() for x in CHECKS[name]("cpu", "float64")]


def relative_error(name: str, device: str, dtype: str) -> float:
    """The largest of the check's errors, each as a share of its reference's norm."""
    pairs = zip(CHECKS[name](device, dtype), _reference(name), strict=True)
    return float(
        np.max([np.linalg.norm(x.numpy() - ref) / np.linalg.norm(ref) for x, ref in pairs])
    )
