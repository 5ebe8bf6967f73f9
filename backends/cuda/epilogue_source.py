"""Writes a group as the `Epilogue` of kernels/hopper_dense.cuh, with the kernel that runs it."""

import enum
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from minitorch_ut.backends.cuda.compiler import C_TYPES
from minitorch_ut.backends.cuda.expressions import expression, register_type
from minitorch_ut.backends.dtypes import DType
from minitorch_ut.backends.group import Access, Group

KERNEL = "matmul_group"
FRAGMENT = "Fragment<Element>"
TEMPLATE = """\
#include "common.cuh"
using Element = {element};
#include "hopper_dense.cuh"

struct Epilogue {{
{members}

  __device__ void operator()(const Subtile<Epilogue>& subtile) const {{
{before}#pragma unroll
    for (int fragment = 0; fragment < subtile.FRAGMENTS; ++fragment) {{
{loop}
    }}
  }}
}};

__global__ void __cluster_dims__(CLUSTER, 1, 1) __launch_bounds__(3 * WARPGROUP, 1)
    {kernel}(const __grid_constant__ Problem<Epilogue> problem) {{
  matmul(problem);
}}
"""


class Role(enum.Enum):
    """How an epilogue gets an operand.

    `PRODUCT` is the accumulator, and a `MATRIX` arrives by TMA. Each thread loads vectors and
    scalars for itself. An `INDEX` is computed, and a `NUMBER` is part of the kernel's argument.
    """

    PRODUCT = enum.auto()
    MATRIX = enum.auto()
    PER_COLUMN = enum.auto()
    PER_ROW = enum.auto()
    SCALAR = enum.auto()
    INDEX = enum.auto()
    NUMBER = enum.auto()


class Operand(NamedTuple):
    """A node whose value comes from outside the formula."""

    role: Role
    position: int
    # It has one stride for rows and one for columns. A number has no access.
    access: Access | None


class _Writer:
    """Writes the body of an epilogue, in which `v3` is the value of node 3.

    A value that is the same everywhere is computed once. Any other is computed in the loop over
    fragments, for the eight elements that a lane holds of each.
    """

    def __init__(self, group: Group, dtype: DType, loads: Sequence[Access]) -> None:
        self.group, self.dtype, self.loads = group, dtype, loads
        # The struct's fields, the statements before the loop over fragments, and those in it.
        self.fields: list[str] = []
        self.before: list[str] = []
        self.loop: list[str] = []
        # The C++ for each node's value at the lane's element `i`.
        self.values: dict[int, str] = {}
        # The nodes that are the same everywhere, and those that are held as a `Fragment`.
        self.uniform: set[int] = set()
        self.fragments: set[int] = set()

    def operand(self, operand: Operand) -> None:
        role, position, access = operand
        if access is None:
            register = register_type(self.group.nodes[position].dtype)
            self.fields.append(f"alignas(8) {register} v{position};")
            self.values[position] = f"v{position}"
            self.uniform.add(position)
        elif role == Role.PRODUCT:
            side = int(access.offset > 0)
            self._in_loop(position, "float*", f"subtile.product({side}, fragment)")
        elif role == Role.MATRIX:
            matrix = self.loads.index(access)
            self._in_loop(position, FRAGMENT, f"subtile.load({matrix}, fragment)")
        elif role == Role.INDEX:
            self.fields.append(f"i64 start{position}, stride{position};")
            method = f"indices<{access.strides[1]}>"
            self._for_subtile(position, f"{method}(start{position}, stride{position})")
        else:
            element = C_TYPES[self.group.dtypes[access.array or 0]]
            self.fields.append(f"const {element}* array{position};")
            if role == Role.PER_COLUMN:
                self._for_subtile(position, f"per_column(array{position})")
            elif role == Role.PER_ROW:
                self.fields.append(f"i64 stride{position};")
                self._for_subtile(position, f"per_row(array{position}, stride{position})")
            else:
                self._once(position, f"*array{position}")

    def compute(self, position: int) -> None:
        node = self.group.nodes[position]
        value = expression(node, [self.values[x] for x in node.args])
        if self.uniform.issuperset(node.args):
            self._once(position, value)
        elif node.op == "copy" and node.dtype == self.dtype:
            # A fragment rounds two values with one instruction, and packs them as a store needs.
            self._in_loop(position, FRAGMENT, self._rounded(node.args[0]))
        else:
            self._each(position, value)

    def store(self, matrix: int, position: int) -> None:
        self.loop.append(f"subtile.store({matrix}, fragment, {self._rounded(position)});")

    def _rounded(self, position: int) -> str:
        if position in self.fragments:
            return f"v{position}"
        return f"{FRAGMENT}::of([&](int i) -> float {{ return {self.values[position]}; }})"

    def _once(self, position: int, value: str) -> None:
        register = register_type(self.group.nodes[position].dtype)
        self.before.append(f"const {register} v{position} = {value};")
        self.values[position] = f"v{position}"
        self.uniform.add(position)

    def _for_subtile(self, position: int, call: str) -> None:
        register = register_type(self.group.nodes[position].dtype)
        self.before.append(f"const auto v{position} = subtile.{call};")
        self.values[position] = f"{register}(v{position}(fragment, i))"

    def _each(self, position: int, value: str) -> None:
        eight = f"Eight<{register_type(self.group.nodes[position].dtype)}>"
        self._in_loop(position, "auto", f"{eight}::of([&](int i) {{ return {value}; }})")

    def _in_loop(self, position: int, kind: str, value: str) -> None:
        self.loop.append(f"const {kind} v{position} = {value};")
        self.values[position] = f"v{position}[i]"
        if kind == FRAGMENT:
            self.fragments.add(position)


def write_epilogue(
    group: Group,
    dtype: DType,
    settings: Mapping[str, int],
    operands: Sequence[Operand],
    loads: Sequence[Access],
    stored_nodes: Sequence[int],
) -> str:
    """The source of `KERNEL`, for matrices of `dtype`. `settings` are the struct's constants."""
    writer, by_position = _Writer(group, dtype, loads), {x.position: x for x in operands}
    for position in range(len(group.nodes)):
        if position in by_position:
            writer.operand(by_position[position])
        else:
            writer.compute(position)
    for matrix, position in enumerate(stored_nodes):
        writer.store(matrix, position)
    constants = [
        f"static constexpr {type(value).__name__} {name} = {str(value).lower()};"
        for name, value in settings.items()
    ]
    return TEMPLATE.format(
        members="\n".join(f"  {line}" for line in constants + writer.fields),
        before="".join(f"    {line}\n" for line in writer.before),
        loop="\n".join(f"      {line}" for line in writer.loop),
        kernel=KERNEL,
        element=C_TYPES[dtype],
    )
