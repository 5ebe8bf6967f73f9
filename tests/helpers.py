import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import minitorch_ut as mt
from minitorch_ut.backends import present_backends

ROOT = Path(__file__).resolve().parent.parent
DEVICES = [backend.device for backend in present_backends()]
# The error allowed in any element, as a share of the largest value.
TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "bfloat16": 2e-2}
SMALL = "--layers 1 --heads 2 --width 16 --context 8 --batch 4 --sample-tokens 12".split()


def normal(rng, *shape):
    """Values that bfloat16 holds exactly, so that every dtype starts from the same ones."""
    return np.asarray(rng.standard_normal(shape)).astype(ml_dtypes.bfloat16).astype(np.float64)


def assert_close(actual, expected, dtype="float32"):
    actual, expected = np.asarray(actual, np.float64), np.asarray(expected, np.float64)
    assert actual.shape == expected.shape
    scale = np.abs(expected[np.isfinite(expected)]).max(initial=1e-30)
    np.testing.assert_allclose(actual, expected, rtol=0, atol=TOLERANCES[str(dtype)] * scale)


def assert_equal(actual, expected):
    np.testing.assert_array_equal(np.asarray(actual), expected)
    assert np.shape(actual) == np.shape(expected)


def gradients(module):
    return {name: parameter.grad.numpy() for name, parameter in module.named_parameters()}


def small_gpt(dropout=0.0, vocab_size=19):
    return mt.models.GPT(mt.models.GPTConfig(vocab_size, 8, 2, 2, 16, dropout))


def small_llama(dropout=0.0, vocab_size=19, **options):
    return mt.models.Llama(mt.models.LlamaConfig(vocab_size, 8, 2, 4, 16, dropout, **options))


def scrambled(model, seed=0):
    """With weights large enough, and biases and gains uneven enough, to show a mix-up."""
    rng = np.random.default_rng(seed)
    for parameter in model.parameters():
        parameter.assign(normal(rng, *parameter.shape) / 4 + (parameter.ndim == 1) / 2)
    return model


def assert_same_state(first, second):
    assert first.keys() == second.keys()
    for name in first:
        assert_equal(first[name], np.asarray(second[name]))


def idx_bytes(values, code=8):
    header = bytes([0, 0, code, values.ndim]) + np.array(values.shape, ">u4").tobytes()
    return header + values.astype(values.dtype.newbyteorder(">")).tobytes()


def metrics(folder):
    return [json.loads(line) for line in Path(folder, "metrics.jsonl").read_text().splitlines()]


def in_a_new_process(*arguments, launcher=()):
    """Runs Python, with the current folder as its cache."""
    environment = os.environ | {"XDG_CACHE_HOME": os.getcwd()}
    environment["PYTHONPATH"] = os.pathsep.join([str(ROOT), *sys.path])
    command = [*launcher, sys.executable, *arguments]
    return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=300)


def mpiexec(ranks, *arguments):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    launcher = shutil.which("mpiexec", path=path), "-n", str(ranks)
    return in_a_new_process(*arguments, launcher=launcher)


def training_step(model, optimizer):
    def step(x, y):
        loss, grad = mt.cross_entropy(model(x), y, overwrite=True)
        model.backpropagate(grad)
        optimizer.step()
        return loss

    return step


class Scale(mt.Layer):
    """f(x) = w x"""

    def __init__(self, value):
        super().__init__()
        self.w = mt.Parameter(value)

    def forward(self, x):
        self.save(x)
        return x * self.w

    def backward(self, grad):
        (x,) = self.saved()
        self.w.accumulate((grad * x).sum_to(self.w.shape))
        return grad * self.w
