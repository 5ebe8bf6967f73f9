"""How kernels are compiled, and how their work is shared among threads."""

from collections.abc import Callable
from typing import Any, TypeAlias

import numba
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[Any]
Integers: TypeAlias = NDArray[Any]
Kernel: TypeAlias = Callable[..., Any]

# Sums may be reordered, so that they vectorise; NaN and infinity keep their meaning.
FAST_MATH = {"reassoc", "contract", "nsz"}
# Waking another thread costs about as much as a pass over this many elements.
ELEMENTS_PER_WORKER = 8192


def _jit(*signature: str, **options: Any) -> Callable[[Kernel], Kernel]:
    decorator: Callable[[Kernel], Kernel] = numba.njit(
        *signature, cache=True, error_model="numpy", **options
    )
    return decorator


serial = _jit(fastmath=FAST_MATH)
parallel = _jit(fastmath=FAST_MATH, parallel=True)
# For arithmetic whose order matters; it keeps that order when it is inlined into a kernel.
ordered = _jit(fastmath={"contract"}, forceinline=True)
inline = _jit(fastmath=FAST_MATH, forceinline=True)


def strided(signature: str, parallel: bool = False) -> Callable[[Kernel], Kernel]:
    """For a kernel that takes any strides: one signature, instead of one for each mix."""
    return _jit(signature, fastmath=FAST_MATH, parallel=parallel)


def workers_for(elements: int) -> int:
    threads: int = numba.config.NUMBA_NUM_THREADS
    return max(1, min(threads, elements // ELEMENTS_PER_WORKER))


@inline
def share(count: int, worker: int, workers: int) -> tuple[int, int]:
    """The start and end of one worker's part of `range(count)`."""
    index = numba.int64(worker)
    return count * index // workers, count * (index + 1) // workers
