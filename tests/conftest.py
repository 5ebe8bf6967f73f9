import gc
import os

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut.backends import get_backend
from minitorch_ut.training.updates import Updates
from tests.helpers import DEVICES

os.environ["HF_HUB_OFFLINE"] = "1"
# Tracing and compiling make many objects, and little garbage.
gc.set_threshold(50_000)
# Where a test takes `dtype`, these also get float16 on CUDA, whose kernels are compiled for each.
ALSO_IN_FLOAT16 = (
    "backends/",
    "core/test_attention.py",
    "core/test_ops.py",
    "core/test_tensor.py",
    "layers/test_layers.py",
    "layers/test_narrow.py",
    "models/test_cached_attention.py",
    "models/test_gpt.py::test_devices",
    "training/test_losses.py",
)


def pytest_addoption(parser):
    parser.addoption("--float16", action="store_true", help="run float16's CUDA cases everywhere")


def pytest_configure(config):
    config.addinivalue_line("markers", "in_float16: the float16 case of the dtype fixture")
    config.addinivalue_line("markers", "native_matmul: needs the card to multiply in its dtype")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config, items):
    def is_wanted(item):
        on_cuda = item.callspec.params.get("device") == "cuda" or "cuda" in item.fixturenames
        has_own_kernels = on_cuda or "metal/test_kernels" in item.nodeid
        is_listed = item.nodeid.removeprefix("tests/").startswith(ALSO_IN_FLOAT16)
        return is_listed and (has_own_kernels or config.getoption("float16"))

    items[:] = [x for x in items if not x.get_closest_marker("in_float16") or is_wanted(x)]
    # So that `-k cuda` selects every test that needs a GPU, whatever its name.
    for item in items:
        if "cuda" in item.fixturenames:
            item.extra_keyword_matches.add("cuda")


@pytest.fixture(params=DEVICES)
def device(request):
    """Every device that is present."""
    return request.param


def pytest_runtest_setup(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    if given.get("device") == "metal" and "float64" in map(str, given.values()):
        pytest.skip("Metal has no float64")
    on_cuda = "cuda" in DEVICES and (given.get("device") == "cuda" or "cuda" in item.fixturenames)
    needs_bfloat16 = item.get_closest_marker("native_matmul") and given["dtype"] == "bfloat16"
    if on_cuda and needs_bfloat16 and not get_backend("cuda").has_bfloat16_matmul:
        pytest.skip("this card multiplies bfloat16 by widening it")


@pytest.fixture
def metal():
    if "metal" not in DEVICES:
        pytest.skip("needs a Mac, or MINITORCH_UT_METAL_ON_CPU=1")
    return "metal"


@pytest.fixture
def cuda():
    if "cuda" not in DEVICES:
        pytest.skip("needs a CUDA device")
    return "cuda"


@pytest.fixture(
    params=["float32", "bfloat16", pytest.param("float16", marks=pytest.mark.in_float16)]
)
def dtype(request):
    return request.param


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def replace_op(monkeypatch):
    """`monkeypatch.setattr` would leave a bound method behind, which a CPU graph cannot record."""
    return lambda backend, op, function: monkeypatch.setitem(vars(backend), op, function)


@pytest.fixture
def _in_a_folder_with_text(tmp_path, tmp_path_factory, monkeypatch):
    cache = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr("minitorch_ut.files.cache_folder", lambda: cache)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "text.txt").write_text("the quick brown fox\n" * 50)


@pytest.fixture
def _without_curves(monkeypatch):
    """Drawing one takes longer than a small run does."""
    monkeypatch.setattr("minitorch_ut.training.curve.can_draw", lambda: False)


@pytest.fixture
def at_step(monkeypatch):
    """Calls a function once, when a trainer has taken that step."""
    actions, real = {}, Updates.take

    def take(updates, until):
        loss = real(updates, until)
        actions.pop(updates.taken, lambda: None)()
        return loss

    monkeypatch.setattr(Updates, "take", take)
    return actions.__setitem__


@pytest.fixture(autouse=True)
def _fresh_settings():
    mt.seed(0)
    yield
    mt.deterministic(False)
    mt.allow_tf32(False)
    mt.fuse(True)


@pytest.fixture(autouse=True, scope="module")
def _older_objects_are_not_swept():
    """A capture may collect garbage, which is slow among all of pytest's and Numba's objects."""
    gc.collect()
    gc.freeze()
