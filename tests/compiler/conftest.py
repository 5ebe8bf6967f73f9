import pytest

from tests.compiler.targets import TARGETS, as_the_cpu
from tests.helpers import DEVICES


@pytest.fixture(params=TARGETS)
def target(request):
    """Each back end that interprets groups, in the place of "cpu"."""
    with as_the_cpu(TARGETS[request.param]) as backend:
        yield backend


@pytest.fixture
def interpreted():
    with as_the_cpu(TARGETS["interpreted"]) as backend:
        yield backend


@pytest.fixture
def like_hopper():
    with as_the_cpu(TARGETS["like_hopper"]) as backend:
        yield backend


@pytest.fixture(params=[*TARGETS, *(x for x in DEVICES if x != "cpu")])
def where(request):
    """The device of each target, and each GPU. The CPU's own kernels are slow to compile."""
    if request.param not in TARGETS:
        return request.param
    request.getfixturevalue(request.param)
    return "cpu"
