import os

# `make properties` sets it.
IS_LONG = bool(os.environ.get("MINITORCH_UT_LONG_RUN"))


def pytest_generate_tests(metafunc):
    """Each module gives its numbers of seeds for a quick run and for a long one."""
    if "seed" in metafunc.fixturenames:
        metafunc.parametrize("seed", range(metafunc.module.SEEDS[IS_LONG]))
