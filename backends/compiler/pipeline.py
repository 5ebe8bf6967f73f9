"""The passes, in their order. Each takes a program and a back end, and gives a program."""

from collections.abc import Callable

from minitorch_ut.backends.compiler.decomposition import decomposed
from minitorch_ut.backends.compiler.epilogues import with_epilogues
from minitorch_ut.backends.compiler.grouping import grouped
from minitorch_ut.backends.compiler.inlining import as_loops
from minitorch_ut.backends.compiler.lowering import lowered
from minitorch_ut.backends.compiler.memory import with_recomputation
from minitorch_ut.backends.compiler.patterns import with_patterns
from minitorch_ut.backends.compiler.pruning import pruned
from minitorch_ut.backends.compiler.reductions import with_stages
from minitorch_ut.backends.compiler.values import with_values
from minitorch_ut.backends.composite import Backend
from minitorch_ut.backends.program import Program
from minitorch_ut.backends.settings import settings

Pass = Callable[[Program, Backend], Program]

FOR_ALL: list[Pass] = [with_values, pruned, with_patterns, pruned]
# For back ends that generate kernels. On Metal, `mx.compile` does this part.
FOR_GENERATORS: list[Pass] = [
    decomposed,
    with_stages,
    pruned,
    as_loops,
    with_recomputation,
    grouped,
    with_epilogues,
    lowered,
]


def passes_for(target: Backend) -> list[Pass]:
    return FOR_ALL + FOR_GENERATORS * target.generates_kernels if settings.fuse else []


def optimized(program: Program, target: Backend, passes: list[Pass]) -> Program:
    for each in passes:
        program = each(program, target)
    return program.scheduled()
