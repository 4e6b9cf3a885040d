"""A CPU's loops, which have unmasked bodies, cascade their sums, and keep a row's costly values between sweeps."""

from collections.abc import Callable, Sequence

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Op, Value
from braze.dialects.ops.loop import THREAD
from braze.dialects.reducers import identity
from braze.dialects.types import DType, TensorType
from braze.passes.nest.nest import Node, reachable
from braze.passes.schedule.cpu.planner import CASCADE, Loop
from braze.passes.schedule.emit.builder import PartBuilder
from braze.passes.schedule.emit.grid import Grid, Position
from braze.passes.schedule.emit.kept import kept_values
from braze.passes.schedule.emit.linearize import Instance, Linearizer, Point, States, instance_at
from braze.passes.schedule.emit.ranged import live_blocks, longest_segment
from braze.passes.schedule.ranges import ranges_of
from braze.passes.schedule.stage import Stage
from braze.passes.schedule.sweeps import Sweep


class CpuLinearizer(Linearizer):
    def __init__(self, stage: Stage, grid: Grid, builder: PartBuilder, buffers: Callable[[Value], Value]) -> None:
        super().__init__(stage, grid, builder, buffers)
        self._kept = kept_values(stage, self.sweeps)
        # The sweeps that are being written, innermost last.
        self._current: list[Sweep] = []
        # The memory of each kept value, at its positions on the other axes, and the sweep that fills it.
        self._rows: dict[Instance, tuple[Value, Sweep]] = {}
        # The stores that were still to do when the outermost sweep began.
        self._pending: list[Node] = []

    def write_stores(self, stores: list[Node]) -> None:
        def rank(store: Node) -> tuple[int, int]:
            sweep = self.sweeps.get(store)
            return (-len(sweep.axes), sweep.level) if sweep else (0, 0)

        # What was kept under one condition is not there under another.
        self._rows.clear()
        super().write_stores(sorted(stores, key=rank))

    def write_sweep(self, sweep: Sweep) -> None:
        if not self._current:
            self._pending = list(self.waiting)
        self._current.append(sweep)
        super().write_sweep(sweep)
        self._current.pop()

    def _loop(
        self,
        axis: str,
        trips: Size,
        states: States,
        body: Callable[[Size, States], States],
        needed: Value | None = None,
    ) -> States:
        if trips == 0:
            return states
        counter, grid = self.ops.fresh(f"{axis}_t"), self.grid
        lanes = []
        for node, _ in states:
            axes = node.free - {axis} if node.op == "scan" else node.free.union(node.axes)
            axes &= grid.tilings.keys()
            lanes.append(self.lanes(axes, {name: self._tile(name, 0) for name in axes}))

        def trip(carried: list[Value]) -> list[Value]:
            after = body(expr.symbol(counter), dict(zip(states, carried, strict=True)))
            return [after[instance] for instance in states]

        return dict(
            zip(states, self.ops.loop(counter, trips, list(states.values()), lanes, trip, end=needed), strict=True)
        )

    def _number(self, index: Size) -> Value:
        return self.ops.value("loop.index", [], DType.I64, value=index)

    def _tile(self, axis: str, start: Size, end: Size | None = None) -> Position:
        return self.grid.tile(axis, self.grid.tilings[axis].tile, start, end)

    def loops(self, axes: Sequence[str], states: States, stores: list[Node], scans: list[Node]) -> States:
        if not axes:
            return self._trip(states, stores)
        grid, axis = self.grid, axes[0]
        tiling, extent = grid.tilings[axis], grid.extents[axis]
        assert isinstance(tiling, Loop)
        shallow = self._shallow(axes, states) if stores else []
        self.open[axis] = [Position(0)]
        totals = {
            instance_at(scan, point): self.ops.constant(identity(scan.kind, scan.dtype), _carried_type(scan))
            for scan in scans
            if scan.axes == (axis,)
            for point in self.points(scan.free, {})
        }

        def body(positions: list[Position], carried: States) -> States:
            self.open[axis] = positions
            own = {instance: carried[instance] for instance in states}
            after = {(n, at): self.resume(n, {**dict(at), axis: positions[0]}, carried[n, at]) for n, at in totals}
            if len(axes) > 1 and not tiling.chained and any(node.rounds for node, _ in states):
                after |= self.joined(own, self.loops(axes[1:], self.identities(own), stores, scans))
            else:
                after |= self.loops(axes[1:], own, stores, scans)
            for store in shallow:
                self.write_store(store)
            return after

        def blocks(first: Size, trips: Size, level: int, start: States) -> States:
            def block(trip: Size, carried: States) -> States:
                at = self.ops.clamped(self._number(first + trip), whole) if live else first + trip
                starts = (at * tiling.block + copy * tiling.tile for copy in range(tiling.unroll))
                return body([self._tile(axis, start) for start in starts], carried)

            def group(trip: Size, carried: States) -> States:
                own = span if trips % span == 0 else expr.minimum(span, trips - trip * span)
                after = blocks(first + trip * span, own, level - 1, carried | self.identities(states))
                return after | self.joined({instance: carried[instance] for instance in states}, after)

            span = CASCADE**level
            count, each = expr.ceil_divide(trips, span), group if level else block
            if live:
                return self._loop(axis, whole, start, each, self.ops.convert(self._number(count), DType.I32))
            return self._loop(axis, count, start, each)

        def tail(trip: Size, carried: States) -> States:
            start = whole * tiling.block + trip * tiling.tile
            return body([self._tile(axis, start, None if extent % tiling.tile == 0 else extent)], carried)

        if not stores and not totals and (needed := longest_segment(self, axis, (node for node, _ in states))):
            trips = expr.ceil_divide(extent, tiling.block)
            return self._loop(axis, trips, states, lambda trip, carried: body(grid.block(axis, trip), carried), needed)
        whole, left = extent // tiling.block, expr.ceil_divide(extent % tiling.block, tiling.tile)
        first, trips = self._share(axis, tiling)
        if axis in grid.coordinates:
            left *= expr.maximum(0, grid.coordinates[axis] - grid.counts[axis] + 2)
        # Bounds are counted in 32 bits.
        may_skip = not (stores or scans or self._kept[self._current[-1]]) and self.stage.part.situation.narrow
        if live := ranges_of(dict.fromkeys(node for node, _ in states), axis, axes[1:]).live if may_skip else None:
            low, high = live_blocks(self, axis, live, first, trips)
            first, trips = (self.ops.clamped(bound.value, whole + 1) for bound in (low, high - low))
        levels = tiling.levels if any(node.rounds for node, _ in states) else 0
        found = self._loop(axis, left, blocks(first, trips, levels, states | totals), tail)
        return {instance: found[instance] for instance in states}

    def _share(self, axis: str, tiling: Loop) -> tuple[Size, Size]:
        """The program's first block and its number of whole ones. The last program also takes the tail."""
        grid = self.grid
        whole = grid.extents[axis] // tiling.block
        if axis not in grid.coordinates:
            return 0, whole
        each = tiling.trips if tiling.programs is None else expr.ceil_divide(whole, grid.counts[axis])
        first = grid.coordinates[axis] * each
        return first, each if each * grid.counts[axis] == whole else expr.maximum(0, expr.minimum(each, whole - first))

    def _shallow(self, axes: Sequence[str], states: States) -> list[Node]:
        """The stores that need just the loops that are open. Done here, they share this trip's reductions."""
        # A scan's total is carried only through the loops of its own store.
        sweep, running = self._current[-1], {node for node, _ in states}
        running.update(node for node in self.stage.part.accumulations if node.op == "scan")
        opened = sweep.axes[: len(sweep.axes) - len(axes) + 1]
        if len(self._current) > 1 or len(axes) == 1:
            return []
        found = [s for s in self._pending if self.sweeps[s].axes == opened and running.isdisjoint(reachable([s]))]
        self.waiting = [store for store in self.waiting if store not in found]
        return found

    def _trip(self, states: States, stores: list[Node]) -> States:
        sweep = self._current[-1]
        kept = self._recall(sweep, [*stores, *(node for node, _ in states)]) if self._kept[sweep] else []
        tilings = [self.grid.tilings[axis] for axis in sweep.axes]
        chained = any(isinstance(tiling, Loop) and tiling.chained for tiling in tilings)
        updated = {}
        for node, at in states:
            before, elements = self.carried(states, node, at), self.elements(node, dict(at))
            # With the running result last, a trip waits for only one step of the trip before.
            in_order = chained or node.reducer.ordered
            updated[node, at] = self.merged(node, [before, *elements] if in_order else [*elements, before])
        for store in stores:
            self.write_store(store)
        for node, point in kept:
            self._keep(sweep, node, point)
        return updated

    def _recall(self, sweep: Sweep, roots: list[Node]) -> list[tuple[Node, Point]]:
        """Load the kept values that an earlier sweep computed, and return the others."""
        needed = reachable([source for root in roots for source in root.inputs], stop=lambda n: n.op == "reduce")
        # The earlier sweeps are written on demand, so they must be asked for first.
        for node in (node for node in needed if node.op == "reduce"):
            for point in self.points(node.free, {}):
                self.value(node, point)
        missing = []
        for node in (node for node in self._kept[sweep] if node in needed):
            for point in self.points(node.free, {}):
                row, writer = self._rows.get(_row(node, point, sweep), (None, sweep))
                if row is None or writer == sweep:
                    # From inside a loop that the value does not vary along, it would reach a hoisted sweep too late.
                    if node.free.issuperset(sweep.outer):
                        missing.append((node, point))
                else:
                    index = point[sweep.axes[0]].at
                    self.values[instance_at(node, point)] = self.ops.value("loop.load", [row], node.dtype, index=index)
        return missing

    def _keep(self, sweep: Sweep, node: Node, point: Point) -> None:
        tiling, key = self.grid.tilings[sweep.axes[0]], _row(node, point, sweep)
        assert isinstance(tiling, Loop)
        if key not in self._rows:
            self._rows[key] = self.buffers(Value(TensorType.dense([tiling.cached], node.dtype, THREAD))), sweep
        attrs = {"index": point[sweep.axes[0]].at, "axes": tuple(self.lanes(node.free, point))}
        self.ops.scopes.add(Op("loop.store", [self._rows[key][0], self.value(node, point)], [], attrs, node.loc))


def _row(node: Node, point: Point, sweep: Sweep) -> Instance:
    return instance_at(node, {**point, sweep.axes[0]: Position(0)})


def _carried_type(scan: Node) -> DType:
    """Eager keeps a running sum of floats in a double."""
    return DType.F64 if (scan.kind, scan.dtype, len(scan.args)) == ("sum", DType.F32, 1) else scan.dtype
