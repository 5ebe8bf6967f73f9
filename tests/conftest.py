import numpy as np
import pytest

import minitorch_ut as mt
from tests.helpers import DEVICES


@pytest.fixture(params=DEVICES)
def device(request):
    """Every device that is present."""
    return request.param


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


@pytest.fixture(autouse=True)
def _fresh_settings():
    mt.seed(0)
    yield
    mt.deterministic(False)
    mt.allow_tf32(False)
