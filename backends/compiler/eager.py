"""Outside a captured function, each op of arithmetic and each reduction is a program by itself.

So norms, activations and their kin have generated kernels there too, and need none written by hand.
"""

import functools
from collections.abc import Callable
from typing import Any

from minitorch_ut.backends.compiler.ops import OPS, Kind
from minitorch_ut.backends.compiler.pipeline import FOR_GENERATORS, optimized
from minitorch_ut.backends.compiler.symbols import Builder, Symbol
from minitorch_ut.backends.composite import Backend
from minitorch_ut.backends.contract import Array
from minitorch_ut.backends.dtypes import FLOAT64, DType
from minitorch_ut.backends.group import REDUCTIONS
from minitorch_ut.backends.layout import Shape
from minitorch_ut.backends.program import Program, Ref, Slot
from minitorch_ut.backends.settings import settings

# For each back end. The oldest goes first.
MAX_PROGRAMS = 2048


def _is_array(value: Any) -> bool:
    return hasattr(value, "strides")


def suits_loops(*args: Any) -> bool:
    return all(x.size and x.dtype != FLOAT64 for x in args if _is_array(x))


class EagerOps(Backend):
    """For a back end that generates kernels, and whose arrays are strided and written in place."""

    generates_kernels = True

    def __init__(self) -> None:
        super().__init__()
        self._programs: dict[Any, tuple[Program, list[bool]]] = {}

    def reduce(self, op: str, x: Array, axes: Shape, dtype: DType) -> Array:
        if op in REDUCTIONS and dtype != FLOAT64 and self.generates_reduction(x):
            return self._run_alone("reduce", (op, x, axes, dtype))
        return super().reduce(op, x, axes, dtype)  # type: ignore[safe-super]

    def generates_reduction(self, x: Array) -> bool:
        return suits_loops(x)

    def _run_alone(self, op: str, args: tuple[Any, ...]) -> Any:
        described = [(x.shape, x.strides, x.dtype) if _is_array(x) else x for x in args]
        key = op, settings.deterministic, *described
        if (found := self._programs.get(key)) is None:
            if len(self._programs) >= MAX_PROGRAMS:
                del self._programs[next(iter(self._programs))]
            found = self._programs[key] = self._program_of(op, args)
        program, are_made = found
        outputs = iter(program.run(self, [], [x for x in args if _is_array(x)]))
        values = tuple([next(outputs) if is_made else None for is_made in are_made])
        return values if len(values) > 1 else values[0]

    def _program_of(self, op: str, args: tuple[Any, ...]) -> tuple[Program, list[bool]]:
        """And for each of the op's results and updates, whether it is an output of the program."""
        slots = {i: Slot(self.layout_of(x), x.dtype) for i, x in enumerate(args) if _is_array(x)}
        builder = Builder(Program([], [], list(slots), [], slots), self)
        symbols = builder.symbols([Ref(i, None) if i in slots else x for i, x in enumerate(args)])
        updates = [symbols[OPS[op].arguments.index(name)] for name in OPS[op].writes]
        made = builder.emit(op, *symbols, updates=updates)
        results = [made] if isinstance(made, Symbol) else made
        outputs = [x.slot for x in results if x is not None]
        program = builder.program.having(builder.instructions, slots=builder.slots, outputs=outputs)
        are_made = [x is not None for x in results] + [False] * len(updates)
        return optimized(program, self, FOR_GENERATORS), are_made


def _generated(op: str) -> Callable[..., Any]:
    definition = getattr(Backend, op)

    @functools.wraps(definition)
    def run(self: EagerOps, *args: Any) -> Any:
        return self._run_alone(op, args) if suits_loops(*args) else definition(self, *args)

    vars(run)["takes"], run.__doc__ = suits_loops, "generated"
    return run


for name in (name for name, op in OPS.items() if op.kind is Kind.ARITHMETIC):
    setattr(EagerOps, name, _generated(name))
