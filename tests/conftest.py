import os

import numpy as np
import pytest

import minitorch_ut as mt
from minitorch_ut.training.updates import Updates
from tests.helpers import DEVICES

os.environ["HF_HUB_OFFLINE"] = "1"


@pytest.fixture(params=DEVICES)
def device(request):
    """Every device that is present."""
    return request.param


def pytest_runtest_setup(item):
    given = item.callspec.params if hasattr(item, "callspec") else {}
    if given.get("device") == "metal" and "float64" in map(str, given.values()):
        pytest.skip("Metal has no float64")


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


@pytest.fixture(params=["float32", "bfloat16"])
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
