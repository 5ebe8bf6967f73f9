"""Which sweep along a row computes each node, and which results wait in scratch memory."""

from minitorch_ut.backends.cpu.codegen.ops import COSTLY
from minitorch_ut.backends.cpu.codegen.plan import Form
from minitorch_ut.backends.group import REDUCTIONS, Store

# The sweep that a tile makes before its first row.
PROLOGUE = -1


class Schedule:
    def __init__(self, form: Form) -> None:
        self.form = form
        # For each node, whether it can differ between rows.
        self.by_row: list[bool] = []
        for node in form.nodes:
            walks = node.op in ("load", "index") and form.walks[node.detail].along_rows
            self.by_row.append(
                walks or node.op in REDUCTIONS or any(self.by_row[x] for x in node.args)
            )
        self.row_stores = [x for x in form.stores if self._is_per_row(x)]
        self.point_stores = [x for x in form.stores if x not in self.row_stores]
        self.column_stores = [x for x in form.stores if x.how != "write"]

        reduced = [x.args[0] for x in form.nodes if x.op in REDUCTIONS]
        stored = [x.node for x in self.point_stores]
        loads = {i: form.walks[x.detail] for i, x in enumerate(form.nodes) if x.op == "load"}
        early = [i for i, x in loads.items() if x.is_overwritten and form.varies[i]]
        self.worth_keeping = {i for i, x in enumerate(form.nodes) if x.op in COSTLY}
        self.worth_keeping |= {i for i, x in loads.items() if x.stride is None} | set(early)
        # Only the last sweep writes, so that every sweep loads the same values.
        self.last = max([form.phases[x] for x in reduced + stored] + [1 if early else PROLOGUE])
        self.sweeps: dict[int, set[int]] = {x: set() for x in range(PROLOGUE, self.last + 1)}
        # For each node that waits, the sweep that computes it.
        self.kept: dict[int, int] = {}
        for i in early:
            self._need(i, 0)
        for sweep in range(self.last + 1):
            for i in [x for x in reduced if form.phases[x] == sweep] + stored * (
                sweep == self.last
            ):
                self._need(i, sweep)

    def _is_per_row(self, store: Store) -> bool:
        moves = self.form.walks[store.access].along_columns or self.form.varies[store.node]
        return store.how == "write" and not moves

    def _need(self, i: int, sweep: int) -> None:
        form, node = self.form, self.form.nodes[i]
        if i in self.sweeps[sweep]:
            return
        if form.varies[i] and i in self.worth_keeping and sweep != PROLOGUE:
            if form.row_axes and not self.by_row[i]:
                self._need(i, PROLOGUE)
            if earlier := [x for x in range(PROLOGUE, sweep) if i in self.sweeps[x]]:
                self.kept[i] = earlier[0]
        self.sweeps[sweep].add(i)
        if form.varies[i] and self.kept.get(i, sweep) == sweep:
            for x in node.args:
                self._need(x, sweep)
