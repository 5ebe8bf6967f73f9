"""Runs a generated kernel on Numba's threads, since a second pool would fight with them."""

from typing import Any

from llvmlite import ir
from numba import prange, types
from numba.extending import intrinsic

from minitorch_ut.backends.cpu.kernels.jit import parallel


@intrinsic
def _call(_typing: Any, _kernel: Any, _words: Any, _arrays: Any, _worker: Any, _count: Any) -> Any:
    def generate(_context: Any, builder: Any, _signature: Any, args: Any) -> None:
        prototype = ir.FunctionType(ir.VoidType(), [ir.IntType(64)] * 4)
        builder.call(builder.inttoptr(args[0], prototype.as_pointer()), args[1:])

    return types.void(*[types.int64] * 5), generate


@parallel
def call_in_parallel(kernel: int, words: int, arrays: int, workers: int) -> None:
    for worker in prange(workers):
        _call(kernel, words, arrays, worker, workers)
