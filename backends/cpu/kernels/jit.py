"""How kernels are compiled, and how their work is shared among threads."""

import zlib
from collections.abc import Callable
from typing import Any, TypeAlias

import llvmlite.binding
import numba
from numba.core import cgutils
from numba.core.compiler import Compiler
from numba.extending import intrinsic
from numpy.typing import NDArray

Floats: TypeAlias = NDArray[Any]
Integers: TypeAlias = NDArray[Any]
Kernel: TypeAlias = Callable[..., Any]

# Sums may be reordered, so that they vectorise; NaN and infinity keep their meaning.
FAST_MATH = {"reassoc", "contract", "nsz"}
# Waking another thread costs about as much as a pass over this many elements.
ELEMENTS_PER_WORKER = 8192

_threads: int = numba.config.NUMBA_NUM_THREADS


class SelfContained(Compiler):  # type: ignore[misc]
    """Makes each kernel call its own copies of its helpers, as it does when loaded from the cache.

    A fresh kernel would otherwise call their first copies, which were optimised once less and may
    round differently. The first run on a machine could then not be resumed bit for bit.
    """

    def compile_extra(self, function: Kernel) -> Any:
        codegen = self.state.targetctx.codegen()
        library = self.state.library = codegen.create_library(function.__qualname__)
        library.enable_object_caching()
        optimize = library._optimize_final_module

        def optimize_and_rename_helpers() -> None:
            optimize()
            defined = [x for x in library._final_module.functions if not x.is_declaration]
            owner = next(x.name for x in defined if x.linkage.name == "external")
            for helper in defined:
                if helper.linkage.name.endswith("_odr") and not helper.name.startswith("NRT_"):
                    helper.name += f".{zlib.crc32(owner.encode()):x}"

        library._optimize_final_module = optimize_and_rename_helpers
        return super().compile_extra(function)


def _jit(*signature: str, **options: Any) -> Callable[[Kernel], Kernel]:
    decorator: Callable[[Kernel], Kernel] = numba.njit(
        *signature, cache=True, error_model="numpy", pipeline_class=SelfContained, **options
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


def called_by_name(kernel: Any) -> Kernel:
    """A large kernel of one signature, for other kernels to call without taking a copy.

    Numba would optimise each copy again, and three times over for a parallel loop.
    """
    (compiled,) = kernel.overloads.values()
    symbol, own = f"{kernel.__module__}.{kernel.__name__}", compiled.signature
    address = compiled.library.get_pointer_to_function(compiled.fndesc.llvm_func_name)
    llvmlite.binding.add_symbol(symbol, address)

    def generate(context: Any, builder: Any, given: Any, args: Any) -> Any:
        calls, parts = context.call_conv, cgutils.unpack_tuple(builder, args[0])
        casts = zip(parts, given.args[0], own.args, strict=True)
        values = [context.cast(builder, *each) for each in casts]
        prototype = calls.get_function_type(own.return_type, own.args)
        function = cgutils.get_or_insert_function(builder.module, prototype, symbol)
        status, result = calls.call_function(builder, function, own.return_type, own.args, values)
        with cgutils.if_unlikely(builder, status.is_error):
            calls.return_status_propagate(builder, status)
        return result

    @intrinsic
    def call(_typing: Any, *arguments: Any) -> tuple[Any, Any]:
        return own.return_type(numba.types.StarArgTuple.from_types(arguments)), generate

    linked: Kernel = call
    return linked


def limit_threads(count: int) -> None:
    global _threads
    _threads = min(count, numba.config.NUMBA_NUM_THREADS)
    numba.set_num_threads(_threads)


def workers_for(elements: int) -> int:
    return max(1, min(_threads, elements // ELEMENTS_PER_WORKER))


@inline
def share(count: int, worker: int, workers: int) -> tuple[int, int]:
    """The start and end of one worker's part of `range(count)`."""
    index = numba.int64(worker)
    return count * index // workers, count * (index + 1) // workers
