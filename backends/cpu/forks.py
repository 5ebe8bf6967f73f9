"""What a forked process can still run.

GNU OpenMP's threads do not survive a fork, and Numba ends a child that would wait for them.
"""

import os
import sys
import warnings

from minitorch_ut.backends.settings import settings

_lost_threads = _warned = False


def can_run_kernels() -> bool:
    global _warned
    if _lost_threads and not _warned:
        _warned = True
        warnings.warn(
            "this process was forked after the CPU's kernels had started their threads, so it "
            "computes with NumPy, which is slower; start workers with "
            'multiprocessing.get_context("spawn")',
            stacklevel=2,
        )
    return not _lost_threads


def _after_fork() -> None:
    global _lost_threads
    try:
        _lost_threads = sys.modules["numba"].threading_layer() == "omp"
    except (KeyError, ValueError):
        return
    # The parent's graphs hold calls of those kernels.
    settings.era += 1


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)
