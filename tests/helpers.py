import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import ml_dtypes
import numpy as np

import minitorch_ut as mt
from minitorch_ut.backends import cache, present_backends

ROOT = Path(__file__).resolve().parent.parent
DEVICES = [backend.device for backend in present_backends()]
# The error allowed in an element, as a share of its own size or else of its terms'.
TOLERANCES = {"float64": 1e-11, "float32": 2e-5, "bfloat16": 2e-2, "float16": 2.5e-3}
# The most that rounding to nearest loses of a value's own size, beyond float32's tolerance.
ROUNDING = {"float64": 0, "float32": 0, "bfloat16": 2**-8, "float16": 2**-11}
# Near 0, float16's values are this far apart, however small they are.
FLOAT16_SPACING = 2**-24
SMALL = "--layers 1 --heads 2 --width 16 --context 8 --batch 4 --sample-tokens 12".split()


def normal(rng, *shape):
    """Values that both 16-bit floats hold exactly, so that every dtype starts from the same."""
    values = np.asarray(rng.standard_normal(shape)).astype(ml_dtypes.bfloat16).astype(np.float32)
    return values.astype(np.float16).astype(np.float64)


def assert_close(actual, expected, dtype="float32", *, terms=None):
    """Each element is within the tolerance of `dtype`, the precision that it was computed in.

    That is a share of the element's own size. But a sum whose terms cancel still has their errors,
    so a smaller element is judged by the size of its `terms`: 0 where nothing cancels, and by
    default an estimate from its neighbours.
    """
    expected = np.asarray(expected, np.float64)
    allowance = TOLERANCES[str(dtype)] * _sizes(expected, terms)
    _assert_within(actual, expected, allowance + FLOAT16_SPACING * (str(dtype) == "float16"))


def assert_rounded_once(actual, expected, *, terms=None):
    """For a tensor that was computed from exact inputs in float32, and rounded to its own dtype.

    So a 16-bit run's gradient buffers, statistics and moments are held to float32's tolerance.
    """
    expected, dtype = np.asarray(expected, np.float64), str(actual.dtype)
    arithmetic = TOLERANCES["float32" if ROUNDING[dtype] else dtype] * _sizes(expected, terms)
    rounding = ROUNDING[dtype] * _sizes(expected, 0) + FLOAT16_SPACING / 2 * (dtype == "float16")
    _assert_within(actual, expected, arithmetic + rounding)


def _sizes(expected, terms):
    own = np.where(np.isfinite(expected), np.abs(expected), 0)
    return np.maximum(own, _estimated_terms(own) if terms is None else terms).clip(1e-30)


def _estimated_terms(sizes):
    """Twice the ninth decile of the array, or of a line through the element if that is more.

    Unlike the maximum, that is not raised by a few large elements, such as a loss's targets.
    """
    if not sizes.any():
        return 0
    deciles = _ninth_decile(sizes.ravel(), 0)[0]
    for axis, length in enumerate(sizes.shape):
        if 1 < length < sizes.size:
            deciles = np.maximum(deciles, _ninth_decile(sizes, axis))
    return np.minimum(2 * deciles, sizes.max())


def _ninth_decile(sizes, axis):
    """Of those that are not 0. Of two or more, the largest is always left out."""
    left_out = ((sizes > 0).sum(axis, keepdims=True) + 8) // 10
    return np.take_along_axis(np.sort(sizes, axis), -1 - left_out, axis)


def _assert_within(actual, expected, allowance):
    """An infinity or a NaN must be matched exactly."""
    __tracebackhide__ = True
    actual = np.asarray(actual, np.float64)
    assert actual.shape == expected.shape, f"shape {actual.shape}, expected {expected.shape}"
    with np.errstate(all="ignore"):
        same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
        excess = np.where(same, 0, np.abs(actual - expected) / allowance)
    if (excess <= 1).all():
        return
    excess[np.isnan(excess)] = np.inf
    at = tuple(map(int, np.unravel_index(excess.argmax(), excess.shape)))
    largest = np.abs(expected[np.isfinite(expected)]).max(initial=0)
    raise AssertionError(
        f"{excess[at]:.3g} times over its allowance: element {at} is {actual[at]:.9g}, expected "
        f"{expected[at]:.9g} within {allowance[at]:.3g}. {(excess > 1).sum()} of {excess.size} "
        f"elements are over, in shape {excess.shape}; the largest expected is {largest:.3g}"
    )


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
    """Runs Python, with the current folder as its cache of all but the compiled kernels."""
    shared, link = cache.kernel_folder().absolute(), Path("minitorch_ut/kernels")
    if not link.parent.exists() and cache.can_write_in(shared):
        link.parent.mkdir()
        link.symlink_to(shared)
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
