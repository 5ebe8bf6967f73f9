import os

from tests.compiler.conftest import target  # noqa: F401

# `make properties` sets it.
IS_LONG = bool(os.environ.get("MINITORCH_UT_LONG_RUN"))


def pytest_generate_tests(metafunc):
    """Each module gives its numbers of seeds for a quick run and for a long one.

    A `target` compiles no kernels, so it has time for more than a `device`.
    """
    if "seed" in metafunc.fixturenames:
        counts = metafunc.module.SEEDS["target" if "target" in metafunc.fixturenames else "device"]
        metafunc.parametrize("seed", range(counts[IS_LONG]))
