"""Writes a stage whose programs hold a row between them, and meet to finish each of its reductions."""

from collections.abc import Callable, Iterable

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Op, Value
from braze.dialects.reducers import Merge, Number, Partial
from braze.dialects.types import DType, TensorType
from braze.passes.nest.nest import Node, reachable
from braze.passes.schedule.emit.builder import PartBuilder
from braze.passes.schedule.emit.gpu import GpuLinearizer
from braze.passes.schedule.emit.grid import Grid
from braze.passes.schedule.emit.linearize import Point, instance_at
from braze.passes.schedule.plan import power_above
from braze.passes.schedule.stage import Stage

# Counters lie up to a cache line apart, so that teams do not queue for one, while that takes no more elements in all.
LINE_COUNTERS, MOST_COUNTERS = 32, 4096


def _rounds(nodes: Iterable[Node]) -> dict[Node, int]:
    """For each reduction, the longest chain of others that it waits for. Those of one round share a meeting."""
    before: dict[Node, int] = {}

    def passed(node: Node) -> int:
        return before[node] + (node.op == "reduce")

    for node in nodes:
        before[node] = max(map(passed, node.sources), default=0)
    return {node: count for node, count in before.items() if node.op == "reduce"}


class TeamLinearizer(GpuLinearizer):
    def __init__(
        self,
        stage: Stage,
        grid: Grid,
        builder: PartBuilder,
        buffers: Callable[[Value], Value],
        scratch: Callable[[TensorType, bool], Value],
    ) -> None:
        super().__init__(stage, grid, builder, buffers)
        self._scratch, self._rounds = scratch, _rounds(stage.part.nodes)
        self._shared = [axis for axis in grid.counts if axis in stage.part.bound]
        self._members = stage.nest.hint(expr.product(grid.counts[axis] for axis in self._shared))
        self._rows = expr.product(grid.extents[axis] for axis in stage.part.rows)
        # What all the members along an axis need. The first of them does the rest alone.
        self._common = {
            axis: set(reachable([*stage.part.accumulations, *(s for s in stage.stores if axis in s.free)]))
            for axis in self._shared
        }

    def run(self, spread: Iterable[str]) -> None:
        """Every member must come to each meeting, so none of the code stands under a condition."""
        super().run(())

    def op_at(self, node: Node, point: Point, inputs: list[Value]) -> Op:
        op = super().op_at(node, point, inputs)
        first = [-self.grid.coordinates[axis] for axis, common in self._common.items() if node not in common]
        if first and node.op in ("load", "store", "check"):
            op.attrs["mask"] = (*op.attrs.get("mask", ()), *first)
        return op

    def in_registers(self, node: Node, point: Point) -> Value:
        together = [other for other, count in self._rounds.items() if count == self._rounds[node]]
        row: Size = 0
        for axis in sorted(self.stage.part.rows):
            row = row * self.grid.extents[axis] + point[axis].at
        own = {other: self.reduced(other, self.elements(other, point)) for other in together}
        buffers = {other: self._posted(value, row) for other, value in own.items()}
        self._meet(row)
        everyone = self.grid.tile(self._shared[0], power_above(self._members), 0, self._members)
        place = {"index": row * self._members + everyone.at} | ({"mask": everyone.mask} if everyone.mask else {})
        found = {other: self.ops.value("loop.load", [buffers[other]], own[other].type, **place) for other in together}
        for other in together:
            named = {name: found[peer] for name, peer in ((other.state, other), *other.peers)}
            self.values[instance_at(other, point)] = self._of_team(other, named, everyone.mask, everyone.lane)
        return self.values[instance_at(node, point)]

    def _posted(self, value: Value, row: Size) -> Value:
        """Returns the scratch, which has a place for each member and row."""
        buffer = self._scratch(TensorType.dense([self._rows * self._members], value.dtype), False)
        attrs = {"index": row * self._members + self.grid.number(self._shared[::-1]), "axes": ()}
        self.ops.scopes.add(Op("loop.store", [buffer, value], [], attrs, self.ops.loc))
        return buffer

    def _meet(self, row: Size) -> None:
        meetings = self.stage.nest.hint(self._rows) * len(set(self._rounds.values()))
        apart = max(1, min(LINE_COUNTERS, MOST_COUNTERS // max(meetings, 1))) if isinstance(self._rows, int) else 1
        counters = self._scratch(TensorType.dense([self._rows * apart], DType.I32), True)
        attrs = {"index": row * apart, "count": self._members}
        self.ops.scopes.add(Op("loop.meet", [counters], [], attrs, self.ops.loc))

    def _of_team(self, node: Node, named: dict[str, Value], mask: tuple[Size, ...], lane: str | None) -> Value:
        ops, inside = self.ops, self.ops.test(mask)
        partial = Partial(lambda name: Number(ops, named[name]), Number(ops, inside) if inside else None)

        def across(kind: str, value: Value) -> Value:
            return ops.value("loop.reduce", [value], value.type, kind=kind, axes=(lane,))

        return Merge(node.reducer, [partial], across)[node.state].value
