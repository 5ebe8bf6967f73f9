"""What is particular to the CPU back end."""

import numpy as np
from threadpoolctl import threadpool_info, threadpool_limits

from minitorch_ut import ops
from minitorch_ut.backends.cpu.kernels import jit, scalar
from minitorch_ut.backends.cpu.memory import Pool
from minitorch_ut.backends.dtypes import FLOAT32


def test_the_exponential():
    points = np.linspace(-87, 88, 4001, dtype=np.float32)
    exp = jit.serial(lambda x: scalar.exp(x))
    np.testing.assert_allclose(list(map(exp, points)), np.exp(points.astype(float)), 3e-7)
    assert exp(np.float32(-np.inf)) == 0
    assert np.isnan(exp(np.float32(np.nan)))


def test_blas_gets_its_threads_back():
    def threads():
        return [x["num_threads"] for x in threadpool_info() if x["user_api"] == "blas"]

    with threadpool_limits(2, "blas"):
        before = threads()
        assert (ops.ones((200, 200)) @ ops.ones((200, 3))).sum().item() == 200 * 200 * 3
        assert threads() == before


def test_ever_changing_shapes_do_not_fill_the_pool():
    pool = Pool()
    for length in range(1024, 400_000, 997):
        pool.empty((length,), FLOAT32)
    assert pool.reserved_bytes < 4 * 400_000 * FLOAT32.itemsize
