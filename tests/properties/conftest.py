import os

from tests.compiler.conftest import target  # noqa: F401

# `make properties` sets it.
IS_LONG = bool(os.environ.get("MINITORCH_UT_LONG_RUN"))


def pytest_generate_tests(metafunc):
    """Each module gives its numbers of seeds for a quick run and for a long one.

    A `target` compiles no kernels, nor does float64, so they have time for more than a `device`.
    """
    if "seed" in metafunc.fixturenames:
        kind = next((x for x in ("target", "device") if x in metafunc.fixturenames), "float64")
        metafunc.parametrize("seed", range(metafunc.module.SEEDS[kind][IS_LONG]))
