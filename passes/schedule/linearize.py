"""Writes a stage as a program: loops, copies of the code, lanes and masks.

A node is evaluated on demand, at a position on each axis that it varies along. Asking for a reduction that needs a
loop builds its whole sweep, as far out as it can stand.
"""

import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from braze.dialects import expr
from braze.dialects.expr import Size
from braze.dialects.graph import Op, Value
from braze.dialects.types import DType
from braze.passes.nest.kernel import as_op
from braze.passes.nest.nest import Node, reachable
from braze.passes.schedule.accumulators import Merge, State, combine, companions, element, identity, sources
from braze.passes.schedule.builder import Builder
from braze.passes.schedule.grid import Grid, Position
from braze.passes.schedule.stages import Stage
from braze.passes.schedule.sweeps import Sweep, sweeps

Point = Mapping[str, Position]
# A node, at its positions on the axes that it varies along.
Instance = tuple[Node, tuple[tuple[str, Position], ...]]
States = dict[Instance, Value]


def _at(node: Node, point: Point) -> Instance:
    return node, tuple((axis, point[axis]) for axis in sorted(node.free))


class Linearizer:
    def __init__(self, stage: Stage, grid: Grid, builder: Builder, buffers: Callable[[Value], Value]) -> None:
        self._stage, self._grid, self._ops, self._buffers = stage, grid, builder, buffers
        self._sweeps = sweeps(stage)
        self._values: States = {}
        self._stores: list[Node] = []
        # The positions of the program on each axis. An axis with a loop has them only inside it.
        self._open = {
            axis: grid.block(axis, grid.coordinates.get(axis, 0))
            for axis, tiling in stage.plan.tilings
            if not tiling.loop and axis in stage.part.order
        }
        self._open |= {block: [Position(grid.coordinates[axis])] for block, axis in stage.blocks.items()}

    def run(self, spread: Iterable[str]) -> None:
        """Write the stores. One that does not vary along an axis of `spread` is left to the first program on it."""
        guarded: dict[tuple[str, ...], list[Node]] = {}
        for store in self._stage.part.stores:
            covered = {self._stage.blocks.get(axis, axis) for axis in store.free}
            guarded.setdefault(tuple(axis for axis in spread if axis not in covered), []).append(store)
        self._write(guarded.pop((), []))
        for axes, stores in guarded.items():
            first = self._ops.test([-self._grid.coordinates[axis] for axis in axes])
            assert first is not None
            known = dict(self._values)
            with self._ops.when(first):
                self._write(stores)
            self._values = known

    def _write(self, stores: list[Node]) -> None:
        self._stores = [store for store in stores if store in self._sweeps]
        for store in stores:
            if store not in self._sweeps:
                self._store(store)
        while self._stores:
            self._sweep(self._sweeps[self._stores[0]])

    def _points(self, axes: Iterable[str], point: Point) -> Iterator[Point]:
        names = sorted(axes)
        for positions in itertools.product(*(self._open[axis] for axis in names)):
            yield {**point, **dict(zip(names, positions, strict=True))}

    def _store(self, store: Node) -> None:
        for point in self._points(store.free, {}):
            op = self._op(store, point, [self._value(source, point) for source in store.inputs])
            op.attrs["axes"] = tuple(self._lanes(store.free, point))
            self._ops.scopes.add(op)

    def _op(self, node: Node, point: Point, inputs: list[Value]) -> Op:
        names = {axis: point[axis].at for axis in node.free}
        for check, value in zip(node.checks, inputs[len(node.args) :], strict=True):
            assert value.op is not None
            names[check.value] = expr.symbol(value.op.attrs["name"])
        mask = [expr.substitute(term, names) for term in node.mask]
        mask = [term for term in mask if not self._grid.facts.nonnegative(term)]
        if node.op == "test" and (not mask or any(self._grid.facts.nonnegative(-term - 1) for term in mask)):
            return Op("braze.constant", [], [DType.BOOL], {"value": int(not mask)}, node.loc)
        if node.op in ("load", "store", "check"):
            mask += self._mask(node.free, point)
        operands = [self._buffers(node.buffer), *inputs] if node.buffer else inputs
        return as_op(node, operands, expr.substitute(node.index, names), mask)

    @staticmethod
    def _mask(axes: Iterable[str], point: Point) -> list[Size]:
        return [term for axis in sorted(axes) for term in point[axis].mask]

    @staticmethod
    def _lanes(axes: Iterable[str], point: Point) -> list[str]:
        return [lane for axis in sorted(axes) if (lane := point[axis].lane)]

    def _value(self, root: Node, point: Point) -> Value:
        values = self._values

        def is_whole(node: Node) -> bool:
            return node.op == "reduce" or _at(node, point) in values

        for node in reachable([root], stop=is_whole):
            if (instance := _at(node, point)) in values:
                continue
            if node in self._sweeps:
                self._sweep(self._sweeps[node])
            elif node.op == "reduce":
                values[instance] = self._reduced(node, self._elements(node, point))
            elif node.op == "number":
                values[instance] = self._buffers(node.tensor)
            elif node.op == "scan":
                values[instance] = self._across("loop.scan", node.kind, values[_at(node.args[0], point)], node)
            else:
                inputs = [values[_at(source, point)] for source in node.inputs]
                values[instance] = self._ops.pure(self._op(node, point, inputs))
        return values[_at(root, point)]

    def _across(self, op: str, kind: str, value: Value, node: Node) -> Value:
        """Reduce or scan the lanes of the node's axes."""
        lanes = self._lanes(node.axes, {axis: self._open[axis][0] for axis in node.axes})
        self._ops.loc = node.loc
        return self._ops.value(op, [value], value.type, kind=kind, axes=tuple(lanes)) if lanes else value

    def _elements(self, node: Node, point: Point) -> list[State[Value]]:
        def state(inner: Point) -> State[Value]:
            def start(reduction: Node) -> Value | None:
                source = element(reduction)
                return None if source is None else self._value(source, inner)

            return State(start, self._ops.test(self._mask(node.axes, inner)), is_element=True)

        return [state(inner) for inner in self._points(node.axes, point)]

    def _reduced(self, node: Node, states: Sequence[State[Value]]) -> Value:
        self._ops.loc = node.loc
        return Merge(self._ops, states, lambda kind, v: self._across("loop.reduce", kind, v, node))[node]

    def _sweep(self, sweep: Sweep) -> None:
        scopes = self._ops.scopes
        own = [node for node, other in self._sweeps.items() if other == sweep and node.op == "reduce"]
        everything = list(dict.fromkeys(other for node in own for other in (node, *_all_companions(node))))
        instances = [_at(node, at) for node in everything for at in self._points(node.free, {})]
        if all(instance in self._values for instance in instances if instance[0] in own):
            instances = []
        variables = [name for axis in sweep.outer for name in expr.symbols(self._open[axis][0].at)]
        depth = scopes.depth(list(variables))
        stores = [store for store in self._stores if self._sweeps[store] == sweep]
        self._stores = [store for store in self._stores if store not in stores]
        outer = dict(self._open)
        with scopes.outside(depth):
            results = self._segments(sweep.axes, instances, stores)
        self._open = outer
        self._values.update({instance: value for instance, value in results.items() if instance[0] in own})

    def _segments(self, axes: Sequence[str], instances: list[Instance], stores: list[Node]) -> States:
        ops, peel = self._ops, self._stage.plan.peel
        start = {(node, at): ops.constant(identity(node.kind, node.dtype), node.dtype) for node, at in instances}
        scans = [
            node for node in reachable([*stores, *(s for n, _ in instances for s in sources(n))]) if node.op == "scan"
        ]
        found = self._merged_lanes(self._loops(axes, start, stores, scans))
        if not peel:
            return found
        (axis,) = axes
        head, tail = self._aligned_range(axis)
        extent = self._grid.extents[axis]
        self._open[axis] = [self._grid.tile(axis, peel, 0, head), self._grid.tile(axis, peel, tail, extent)]
        edges = self._merged_lanes(self._trip(start, stores))
        return {(n, at): Merge(ops, [_state(found, dict(at)), _state(edges, dict(at))])[n] for n, at in instances}

    def _merged_lanes(self, states: States) -> States:
        return {(node, at): self._reduced(node, [_state(states, dict(at))]) for node, at in states}

    def _aligned_range(self, axis: str) -> tuple[Size, Size]:
        """The part of this program's row that is whole vectors."""
        peel, part = self._stage.plan.peel, self._stage.part
        index = next(access.node.index for access in part.heavy if access.strides.get(axis) == 1)
        row = expr.substitute(index, {name: tiles[0].at for name, tiles in self._open.items()} | {axis: 0})
        return expr.ceil_divide(row, peel) * peel - row, (row + self._grid.extents[axis]) // peel * peel - row

    def _loops(self, axes: Sequence[str], states: States, stores: list[Node], scans: list[Node]) -> States:
        if not axes:
            return self._trip(states, stores)
        ops, grid, axis = self._ops, self._grid, axes[0]
        counter = ops.fresh(f"{axis}_t")
        tiling, trip = grid.tilings[axis], expr.symbol(counter)
        if self._stage.plan.peel:
            head, tail = self._aligned_range(axis)
            trips = expr.ceil_divide(tail - head, tiling.block)
            starts = [head + trip * tiling.block + copy * tiling.tile for copy in range(tiling.unroll)]
            self._open[axis] = [grid.tile(axis, tiling.tile, start, tail) for start in starts]
        else:
            first, trips = grid.share(axis)
            self._open[axis] = grid.block(axis, first + trip)
        running = [(scan, at) for scan in scans if scan.axes == (axis,) for at in self._points(scan.free, {})]
        start = [*states.values(), *(ops.constant(identity(s.kind, s.dtype), s.dtype) for s, _ in running)]
        inner = {name: grid.block(name, 0)[0] for name in axes[1:]} | {name: at[0] for name, at in self._open.items()}
        lanes = [self._lanes(node.free.union(node.axes), inner) for node, _ in states]
        lanes += [self._lanes(scan.free - {axis}, at) for scan, at in running]

        def body(carried: list[Value]) -> list[Value]:
            totals = [self._resume(*pair, total) for pair, total in zip(running, carried[len(states) :], strict=True)]
            return [*self._loops(axes[1:], dict(zip(states, carried, strict=False)), stores, scans).values(), *totals]

        return dict(zip(states, ops.loop(counter, trips, start, lanes, body), strict=False))

    def _resume(self, scan: Node, point: Point, before: Value) -> Value:
        """Scan this trip's tile on from the total of the earlier ones, and return the new total."""
        value = self._value(scan.args[0], point)
        local = self._across("loop.scan", scan.kind, value, scan)
        self._values[_at(scan, point)] = combine(self._ops, scan.kind, before, local, scan.dtype)
        total = self._across("loop.reduce", scan.kind, value, scan)
        return combine(self._ops, scan.kind, before, total, scan.dtype)

    def _trip(self, states: States, stores: list[Node]) -> States:
        updated = {}
        for node, at in states:
            elements = self._elements(node, dict(at))
            self._ops.loc = node.loc
            updated[node, at] = Merge(self._ops, [_state(states, dict(at)), *elements])[node]
        for store in stores:
            self._store(store)
        return updated


def _state(states: States, point: Point) -> State[Value]:
    return State(lambda node: states[_at(node, point)])


def _all_companions(node: Node) -> list[Node]:
    return [other for companion in companions(node) for other in (companion, *_all_companions(companion))]


def write_stage(
    stage: Stage, builder: Builder, buffers: Callable[[Value], Value], counters: Callable[[Size], Value]
) -> Size:
    """Add the stage to the builder, and return its number of programs."""
    grid = Grid(stage, builder.lanes)
    Linearizer(stage, grid, builder, buffers).run(list(grid.counts))
    if stage.finish:
        split = set(stage.blocks.values())
        rows = [axis for axis in grid.counts if axis not in split]
        tickets = counters(expr.product(grid.counts[axis] for axis in rows))
        attrs = {"index": grid.number(rows), "count": expr.product(grid.counts[axis] for axis in split)}
        last = builder.scopes.add(Op("loop.arrive", [tickets], [DType.BOOL], attrs, builder.loc)).result
        with builder.when(last):
            Linearizer(stage.finish, Grid(stage.finish, builder.lanes, grid), builder, buffers).run(())
    return grid.programs
