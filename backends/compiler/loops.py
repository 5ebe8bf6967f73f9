"""A loop nest while the passes work on it, and the changes of axes that let two loops be fused.

A `Loop` means what a `Group` means, but names slots instead of arrays. A point is one iteration.
Each address is an affine function of the point's coordinates, `offset + sum(coordinate * stride)`,
and stays one when axes are split, merged or reordered. So a view costs nothing inside a loop.
"""

import dataclasses
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from minitorch_ut.backends.group import Node
from minitorch_ut.backends.layout import Shape, packed


class Place(NamedTuple):
    """An affine access to a slot: the `detail` of a load. That of an index has no slot."""

    slot: int | None
    strides: Shape
    offset: int = 0


class Write(NamedTuple):
    node: int
    place: Place
    how: str = "write"


# For each new axis, the old axis that it moves along and by how much; `None` if it moves none.
Steps = Sequence[tuple[int, int] | None]


class Nodes:
    """A list that holds each node once, so that a common subexpression is computed once."""

    def __init__(self) -> None:
        self.list: list[Node] = []
        self._positions: dict[object, int] = {}

    def add(self, node: Node) -> int:
        # As text, 0.0 and -0.0 differ.
        key = (node.dtype, repr(node.detail)) if node.op == "constant" else node
        position = self._positions.setdefault(key, len(self.list))
        if position == len(self.list):
            self.list.append(node)
        return position

    def extend(self, nodes: Iterable[Node], loaded: dict[Place, int] | None = None) -> list[int]:
        """Adds `nodes`, and gives their positions. `loaded` has nodes to use in place of loads."""
        positions: list[int] = []
        for op, dtype, args, detail in nodes:
            if loaded and op == "load" and detail in loaded:
                positions.append(loaded[detail])
            else:
                positions.append(
                    self.add(Node(op, dtype, tuple([positions[x] for x in args]), detail))
                )
        return positions


@dataclasses.dataclass(frozen=True)
class Loop:
    shape: Shape
    nodes: tuple[Node, ...]
    writes: tuple[Write, ...]
    # If it reduces: how many of its axes are those of the rows.
    row_axes: int | None = None
    partials: int = 1
    layers: tuple[str, ...] = ()

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    def loads(self) -> list[Place]:
        return [node.detail for node in self.nodes if node.op == "load"]

    def places(self) -> list[Place]:
        read = [node.detail for node in self.nodes if node.op in ("load", "index")]
        return read + [write.place for write in self.writes]

    def touched(self, place: Place) -> int:
        """How many elements lie at `place`."""
        return math.prod(itertools.compress(self.shape, place.strides))

    def are_disjoint(self, places: list[Place]) -> bool:
        """Whether places in one slot surely share no element, like two blocks of columns."""
        for a, b in itertools.combinations(places, 2):
            axes = [(abs(x), n) for x, n in zip(a.strides, self.shape, strict=True) if x]
            reach = 0
            for stride, length in sorted([*axes, (abs(a.offset - b.offset), 2)]):
                if a.strides != b.strides or stride <= reach:
                    return False
                reach += stride * (length - 1)
        return True

    def reindexed(
        self, shape: Shape, steps: Steps, row_axes: int | None = None, origin: Shape = ()
    ) -> "Loop":
        """The same loop over other axes, whose first point has the old coordinates `origin`."""
        unmoved = self.shape, [(axis, 1) for axis in range(len(shape))], self.row_axes
        if (shape, steps, row_axes) == unmoved and not any(origin):
            return self

        def move(place: Place) -> Place:
            slot, old, offset = place
            strides = tuple([0 if step is None else old[step[0]] * step[1] for step in steps])
            return Place(slot, strides, offset + sum(map(operator.mul, origin, old)))

        nodes = [
            Node(x.op, x.dtype, (), move(x.detail)) if x.op in ("load", "index") else x
            for x in self.nodes
        ]
        writes = [Write(node, move(place), how) for node, place, how in self.writes]
        return Loop(shape, tuple(nodes), tuple(writes), row_axes, self.partials, self.layers)

    def merged(self) -> "Loop":
        """The same loop with as few axes as its strides allow, keeping rows and columns apart."""
        if len(self.shape) == 1 and self.shape[0] > 1:
            return self
        strides = {place.strides for place in self.places()}
        rows = len(self.shape) if self.row_axes is None else self.row_axes
        # The length of each new axis, and the innermost of its old ones.
        axes: list[tuple[int, int]] = []
        for axis, length in enumerate(self.shape):
            if length > 1:
                if axes and (axes[-1][1] < rows) == (axis < rows):
                    outer = axes[-1][1]
                    if all(each[outer] == each[axis] * length for each in strides):
                        length *= axes.pop()[0]
                axes.append((length, axis))
        row_axes = None if self.row_axes is None else sum(axis < rows for _, axis in axes)
        return self.reindexed(tuple(n for n, _ in axes), [(axis, 1) for _, axis in axes], row_axes)

    def trimmed(self) -> "Loop":
        """The same loop without the nodes that no write needs."""
        needed = {write.node for write in self.writes}
        for position in reversed(range(len(self.nodes))):
            if position in needed:
                needed.update(self.nodes[position].args)
        if len(needed) == len(self.nodes):
            return self
        new = {old: position for position, old in enumerate(sorted(needed))}
        nodes = [self.nodes[old] for old in new]
        return dataclasses.replace(
            self,
            nodes=tuple(x._replace(args=tuple([new[i] for i in x.args])) for x in nodes),
            writes=tuple(x._replace(node=new[x.node]) for x in self.writes),
        )


def appended(first: Loop, second: Loop, nodes: Nodes, loaded: dict[Place, int]) -> Loop:
    """`second` after the `nodes` of `first`, over the same axes and with only its own writes."""
    positions = nodes.extend(second.nodes, loaded)
    writes = tuple(write._replace(node=positions[write.node]) for write in second.writes)
    # A constant, such as a mask, is shared among layers, and so says nothing of this loop's.
    layers = tuple(dict.fromkeys(first.layers * bool(first.loads()) + second.layers))
    return Loop(second.shape, tuple(nodes.list), writes, second.row_axes, second.partials, layers)


def inlined(reader: Loop, place: Place, producer: Loop) -> Loop | None:
    """`reader` with its load at `place` computed by `producer`, whose one write fills that slot.

    `None` if `producer`'s coordinates are not an affine function of `reader`'s.
    """
    units = packed(producer.shape).strides
    origin = tuple(place.offset // unit % n for unit, n in zip(units, producer.shape, strict=True))
    lowest, highest = list(origin), list(origin)
    # Each of the reader's axes, cut so that every piece moves along just one of the producer's.
    pieces: list[tuple[int, tuple[int, int], tuple[int, int] | None]] = []
    for axis in reversed(range(len(reader.shape))):
        done = 1
        while (left := reader.shape[axis] // done) > 1:
            length, step = left, None
            if stride := place.strides[axis] * done:
                along = next(i for i, unit in enumerate(units) if unit <= abs(stride))
                step = along, stride // units[along]
                if abs(step[1]) * (left - 1) >= producer.shape[along]:
                    length = producer.shape[along] // abs(step[1])
                if stride % units[along] or length < 2 or left % length:
                    return None
                (highest if stride > 0 else lowest)[along] += step[1] * (length - 1)
            pieces.insert(0, (length, (axis, done), step))
            done *= length
    is_past_end = any(x >= n for x, n in zip(highest, producer.shape, strict=True))
    if min(lowest, default=0) < 0 or is_past_end:
        return None

    shape = tuple(length for length, _, _ in pieces)
    rows = None if reader.row_axes is None else sum(x[1][0] < reader.row_axes for x in pieces)
    producer = producer.reindexed(shape, [step for _, _, step in pieces], origin=origin)
    reader = reader.reindexed(shape, [step for _, step, _ in pieces], rows)
    nodes, ((value, place, _),) = Nodes(), producer.writes
    return appended(producer, reader, nodes, {place: nodes.extend(producer.nodes)[value]}).merged()


def aligned(first: Loop, second: Loop, shared: tuple[Place, Place] | None) -> list[Loop] | None:
    """Both loops over the same axes, so that each point touches one element of `shared`.

    `second` may also have one point for each row of `first`. `None` if no such axes exist.
    """
    loops = first, second
    orders = [list(range(len(loop.shape))) for loop in loops]
    for order, place in zip(orders, shared or (), strict=False):
        order.sort(key=[-abs(stride) for stride in place.strides].__getitem__)
    left = [
        [(axis, x.shape[axis]) for axis in order] for x, order in zip(loops, orders, strict=True)
    ]
    # Each new axis: its length, and its step in each loop.
    pieces: list[tuple[int, list[tuple[int, int] | None]]] = []
    while left[0]:
        length = min(axes[0][1] for axes in left if axes)
        steps: list[tuple[int, int] | None] = [None, None]
        for i, axes in enumerate(left):
            if axes:
                axis, rest = axes.pop(0)
                if rest % length:
                    return None
                steps[i] = axis, rest // length
                axes[:0] = [(axis, rest // length)] * (rest > length)
        pieces.append((length, steps))
    if left[1]:
        return None

    # The loop that reduces keeps its order of axes, and says which are rows.
    lead = int(first.row_axes is None and second.row_axes is not None)
    pieces.sort(key=lambda piece: (piece[1][lead] or (0, 0))[0])
    are_rows = [
        [step is not None and step[0] < x.row_axes for step in (p[1][i] for p in pieces)]
        for i, x in enumerate(loops)
        if x.row_axes is not None
    ]
    if second.size != first.size:
        if first.row_axes is None or second.row_axes is not None:
            return None
        are_rows.append([steps[1] is not None for _, steps in pieces])
    if any(each != are_rows[0] for each in are_rows):
        return None
    shape, rows = tuple(length for length, _ in pieces), sum(are_rows[0]) if are_rows else None
    return [
        x.reindexed(shape, [steps[i] for _, steps in pieces], rows) for i, x in enumerate(loops)
    ]
