"""Writes a CPU's stages. Beside what `linearize.py` does, its loops have unmasked bodies, cascade their sums, and keep
a row's costly values from one sweep to the next.
"""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from braze.dialects import expr
from braze.dialects.expr import Size
from braze.dialects.graph import Block, Function, Op, Value
from braze.dialects.types import DType, TensorType
from braze.passes.nest.kernel import Kernel
from braze.passes.nest.nest import Node, reachable
from braze.passes.schedule.accumulators import Merge, combine, identity, sources
from braze.passes.schedule.builder import Builder
from braze.passes.schedule.cpu import CASCADE, Loop
from braze.passes.schedule.cpu_lanes import instructions
from braze.passes.schedule.grid import Grid, Position
from braze.passes.schedule.linearize import Instance, Linearizer, Point, States, _at, _state
from braze.passes.schedule.plan import Tiling
from braze.passes.schedule.stages import Launches, Stage
from braze.passes.schedule.sweeps import Sweep

# The device of scratch that each thread has to itself.
THREAD = "thread"
# A value is kept from this many instructions, and a stage keeps this many at most.
LEAST_KEPT, MOST_KEPT = 6, 2
# Of each, on the thread's stack.
MOST_KEPT_BYTES = 128 << 10


def _held(tiling: Tiling, swept: bool) -> int:
    return tiling.cached if swept and isinstance(tiling, Loop) else tiling.block


def _kept(stage: Stage, sweeps: dict[Node, Sweep]) -> dict[Sweep, list[Node]]:
    """For each sweep over a cached row, the costly values that it has in common with another."""
    tilings = dict(stage.plan.tilings)
    lanes = {axis for axis, tiling in tilings.items() if tiling.tile > 1}
    needs: dict[Node, set[Sweep]] = defaultdict(set)
    for root, sweep in sweeps.items():
        axis, tiling = sweep.axes[-1], tilings[sweep.axes[-1]]
        if len(sweep.axes) == 1 and isinstance(tiling, Loop) and tiling.cached and not stage.part.scanned:
            for node in reachable(sources(root), stop=lambda node: node.op == "reduce"):
                if axis in node.free and node.op != "reduce" and node.free & lanes <= {axis}:
                    needs[node].add(sweep)
    costs = {}
    for node in (node for node in needs if len(needs[node]) > 1 and node.dtype.is_float):
        users = [user for user in stage.part.nodes if node in user.inputs]
        cone = [source for source in reachable([node], stop=lambda source: source not in needs) if source in needs]
        # An integer division raises only for the lanes that reach a result, which memory would not remember.
        divides = any(source.op in ("truncdiv", "rem") and not source.dtype.is_float for source in cone)
        alike = len({sweep.axes for sweep in needs[node]}) == 1
        swept = next(iter(needs[node])).axes
        size = math.prod(_held(tilings[axis], axis in swept) for axis in node.free & tilings.keys())
        if (
            alike
            and not divides
            and size * node.dtype.itemsize <= MOST_KEPT_BYTES
            and any(needs.get(user) != needs[node] for user in users)
        ):
            costs[node] = sum(instructions(source) for source in cone if source.op != "convert")
    kept: dict[Sweep, list[Node]] = defaultdict(list)
    for node in sorted(costs, key=lambda node: -costs[node])[:MOST_KEPT]:
        for sweep in needs[node] if costs[node] >= LEAST_KEPT else ():
            kept[sweep].append(node)
    return kept


class _Linearizer(Linearizer):
    def __init__(self, stage: Stage, grid: Grid, builder: Builder, buffers: Callable[[Value], Value]) -> None:
        super().__init__(stage, grid, builder, buffers)
        self._kept = _kept(stage, self._sweeps)
        # The sweeps that are being written, innermost last.
        self._current: list[Sweep] = []
        # The memory of each kept value, at its positions on the other axes, and the sweep that fills it.
        self._rows: dict[Instance, tuple[Value, Sweep]] = {}
        # The stores that were still to do when the outermost sweep began.
        self._pending: list[Node] = []

    def _write(self, stores: list[Node]) -> None:
        def rank(store: Node) -> tuple[int, int]:
            sweep = self._sweeps.get(store)
            return (-len(sweep.axes), sweep.level) if sweep else (0, 0)

        # What was kept under one condition is not there under another.
        self._rows.clear()
        super()._write(sorted(stores, key=rank))

    def _sweep(self, sweep: Sweep) -> None:
        if not self._current:
            self._pending = list(self._stores)
        self._current.append(sweep)
        super()._sweep(sweep)
        self._current.pop()

    def _fresh(self, states: States) -> States:
        return {(node, at): self._ops.constant(identity(node.kind, node.dtype), node.dtype) for node, at in states}

    def _joined(self, before: States, after: States) -> States:
        return {(n, at): Merge(self._ops, [_state(before, dict(at)), _state(after, dict(at))])[n] for n, at in before}

    def _loop(self, axis: str, trips: Size, states: States, body: Callable[[Size, States], States]) -> States:
        if trips == 0:
            return states
        counter, grid = self._ops.fresh(f"{axis}_t"), self._grid
        lanes = []
        for node, _ in states:
            axes = node.free - {axis} if node.op == "scan" else node.free.union(node.axes)
            axes &= grid.tilings.keys()
            lanes.append(self._lanes(axes, {name: self._tile(name, 0) for name in axes}))

        def trip(carried: list[Value]) -> list[Value]:
            after = body(expr.symbol(counter), dict(zip(states, carried, strict=True)))
            return [after[instance] for instance in states]

        return dict(zip(states, self._ops.loop(counter, trips, list(states.values()), lanes, trip), strict=True))

    def _tile(self, axis: str, start: Size, end: Size | None = None) -> Position:
        return self._grid.tile(axis, self._grid.tilings[axis].tile, start, end)

    def _loops(self, axes: Sequence[str], states: States, stores: list[Node], scans: list[Node]) -> States:
        if not axes:
            return self._trip(states, stores)
        grid, axis = self._grid, axes[0]
        tiling, extent = grid.tilings[axis], grid.extents[axis]
        assert isinstance(tiling, Loop)
        shallow = self._shallow(axes, states) if stores else []
        self._open[axis] = [Position(0)]
        totals = {
            _at(scan, point): self._ops.constant(identity(scan.kind, scan.dtype), _carried_type(scan))
            for scan in scans
            if scan.axes == (axis,)
            for point in self._points(scan.free, {})
        }

        def body(positions: list[Position], carried: States) -> States:
            self._open[axis] = positions
            own = {instance: carried[instance] for instance in states}
            after = {(n, at): self._resume(n, {**dict(at), axis: positions[0]}, carried[n, at]) for n, at in totals}
            if len(axes) > 1 and not tiling.chained and any(map(_rounds, states)):
                after |= self._joined(own, self._loops(axes[1:], self._fresh(own), stores, scans))
            else:
                after |= self._loops(axes[1:], own, stores, scans)
            for store in shallow:
                self._store(store)
            return after

        def blocks(first: Size, trips: Size, level: int, start: States) -> States:
            def block(trip: Size, carried: States) -> States:
                starts = ((first + trip) * tiling.block + copy * tiling.tile for copy in range(tiling.unroll))
                return body([self._tile(axis, start) for start in starts], carried)

            def group(trip: Size, carried: States) -> States:
                own = span if trips % span == 0 else expr.minimum(span, trips - trip * span)
                after = blocks(first + trip * span, own, level - 1, carried | self._fresh(states))
                return after | self._joined({instance: carried[instance] for instance in states}, after)

            span = CASCADE**level
            return self._loop(axis, expr.ceil_divide(trips, span), start, group if level else block)

        def tail(trip: Size, carried: States) -> States:
            start = whole * tiling.block + trip * tiling.tile
            return body([self._tile(axis, start, None if extent % tiling.tile == 0 else extent)], carried)

        whole, left = extent // tiling.block, expr.ceil_divide(extent % tiling.block, tiling.tile)
        first, trips = self._share(axis, tiling)
        if axis in grid.coordinates:
            left *= expr.maximum(0, grid.coordinates[axis] - grid.counts[axis] + 2)
        levels = tiling.levels if any(map(_rounds, states)) else 0
        found = self._loop(axis, left, blocks(first, trips, levels, states | totals), tail)
        return {instance: found[instance] for instance in states}

    def _share(self, axis: str, tiling: Loop) -> tuple[Size, Size]:
        """The program's first block and its number of whole ones. The last program also takes the tail."""
        grid = self._grid
        whole = grid.extents[axis] // tiling.block
        if axis not in grid.coordinates:
            return 0, whole
        each = tiling.trips if tiling.programs is None else expr.ceil_divide(whole, grid.counts[axis])
        first = grid.coordinates[axis] * each
        return first, each if each * grid.counts[axis] == whole else expr.maximum(0, expr.minimum(each, whole - first))

    def _shallow(self, axes: Sequence[str], states: States) -> list[Node]:
        """The stores that need just the loops that are open. Done here, they share this trip's reductions."""
        sweep, running = self._current[-1], {node for node, _ in states}
        opened = sweep.axes[: len(sweep.axes) - len(axes) + 1]
        if len(self._current) > 1 or len(axes) == 1:
            return []
        found = [s for s in self._pending if self._sweeps[s].axes == opened and running.isdisjoint(reachable([s]))]
        self._stores = [store for store in self._stores if store not in found]
        return found

    def _resume(self, scan: Node, point: Point, before: Value) -> Value:
        ops = self._ops
        if before.dtype is scan.dtype:
            return super()._resume(scan, point, before)
        value = self._value(scan.args[0], point)
        local = self._across("loop.scan", scan.kind, value, scan)
        start = ops.value("braze.convert", [before], scan.dtype)
        self._values[_at(scan, point)] = combine(ops, scan.kind, start, local, scan.dtype)
        total = ops.value("braze.convert", [self._across("loop.reduce", scan.kind, value, scan)], before.dtype)
        return combine(ops, scan.kind, before, total, before.dtype)

    def _trip(self, states: States, stores: list[Node]) -> States:
        sweep = self._current[-1]
        kept = self._recall(sweep, [*stores, *(node for node, _ in states)]) if self._kept[sweep] else []
        chained = any(getattr(self._grid.tilings[axis], "chained", False) for axis in sweep.axes)
        updated = {}
        for node, at in states:
            before, elements = _state(states, dict(at)), self._elements(node, dict(at))
            self._ops.loc = node.loc
            # With the running result last, a trip waits for only one step of the trip before.
            in_order = chained or node.value is True
            updated[node, at] = Merge(self._ops, [before, *elements] if in_order else [*elements, before])[node]
        for store in stores:
            self._store(store)
        for node, point in kept:
            self._keep(sweep, node, point)
        return updated

    def _recall(self, sweep: Sweep, roots: list[Node]) -> list[tuple[Node, Point]]:
        """Load the kept values that an earlier sweep computed, and return the others."""
        needed = reachable([source for root in roots for source in sources(root)], stop=lambda n: n.op == "reduce")
        # The earlier sweeps are written on demand, so they must be asked for first.
        for node in (node for node in needed if node.op == "reduce"):
            for point in self._points(node.free, {}):
                self._value(node, point)
        missing = []
        for node in (node for node in self._kept[sweep] if node in needed):
            for point in self._points(node.free, {}):
                row, writer = self._rows.get(_row(node, point, sweep), (None, sweep))
                if row is None or writer == sweep:
                    # From inside a loop that the value does not vary along, it would reach a hoisted sweep too late.
                    missing += [(node, point)] * node.free.issuperset(sweep.outer)
                else:
                    index = point[sweep.axes[0]].at
                    self._values[_at(node, point)] = self._ops.value("loop.load", [row], node.dtype, index=index)
        return missing

    def _keep(self, sweep: Sweep, node: Node, point: Point) -> None:
        tiling, key = self._grid.tilings[sweep.axes[0]], _row(node, point, sweep)
        assert isinstance(tiling, Loop)
        if key not in self._rows:
            self._rows[key] = self._buffers(Value(TensorType.dense([tiling.cached], node.dtype, THREAD))), sweep
        attrs = {"index": point[sweep.axes[0]].at, "axes": tuple(self._lanes(node.free, point))}
        self._ops.scopes.add(Op("loop.store", [self._rows[key][0], self._value(node, point)], [], attrs, node.loc))


def _row(node: Node, point: Point, sweep: Sweep) -> Instance:
    return _at(node, {**point, sweep.axes[0]: Position(0)})


def _rounds(instance: Instance) -> bool:
    node, _ = instance
    return node.kind in ("sum", "moment") and node.dtype.is_float and node.value is not True


def _carried_type(scan: Node) -> DType:
    """Eager keeps a running sum of floats in a double."""
    return DType.F64 if scan.kind == "sum" and scan.dtype is DType.F32 else scan.dtype


def scheduled(function: Function, kernel: Kernel, launches: Launches, narrow: bool) -> Function:
    frame, buffers = kernel.frame()
    loc = function.loc

    def buffer(value: Value) -> Value:
        if value not in buffers:
            frame.append(Op("loop.scratch", [], [value.tensor], {"zeroed": False}, loc))
            buffers[value] = frame[-1].result
        return buffers[value]

    def part(stage: Stage) -> Op:
        builder = Builder(fenced=False)
        grid = Grid(stage, builder.lanes)
        _Linearizer(stage, grid, builder, buffer).run(list(grid.counts))
        attrs = {"programs": grid.programs, "lanes": builder.lanes, "order": tuple(builder.lanes)}
        return Op("loop.part", [], [], attrs, loc, [Block([], builder.finish())])

    grids = []
    for parts in ([part(stage) for stage in launch] for launch in launches):
        programs = expr.total(part.attrs["programs"] for part in parts)
        grids.append(Op("loop.grid", [], [], {"programs": programs, "warps": 1}, loc, [Block([], parts)]))
    end = Op("func.return", [buffers[output] for output in kernel.outputs], loc=loc)
    attrs = {name: value for name, value in function.attrs.items() if name != "loop.axes"} | {"loop.narrow": narrow}
    return Function(function.name, [buffers[arg] for arg in kernel.args], [*frame, *grids, end], attrs, loc)
