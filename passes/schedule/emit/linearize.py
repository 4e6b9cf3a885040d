"""Writes a stage as a program: loops, copies of the code, lanes and masks.

A node is evaluated on demand, at a position on each axis that it varies along. Asking for a reduction that needs a
loop builds its whole sweep, as far out as it can stand.
"""

import abc
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Op, Value
from braze.dialects.reducers import Merge, Number, Partial, combine
from braze.dialects.types import DType
from braze.passes.nest.kernel import as_op
from braze.passes.nest.listing import listed_axes
from braze.passes.nest.nest import Node, reachable
from braze.passes.schedule.emit.builder import PartBuilder
from braze.passes.schedule.emit.grid import Grid, Position
from braze.passes.schedule.stage import Stage
from braze.passes.schedule.sweeps import Sweep, sweeps

Point = Mapping[str, Position]
# A node, at its positions on the axes that it varies along.
Positions = tuple[tuple[str, Position], ...]
Instance = tuple[Node, Positions]
States = dict[Instance, Value]


def instance_at(node: Node, point: Point) -> Instance:
    return node, tuple((axis, point[axis]) for axis in sorted(node.free))


class Linearizer(abc.ABC):
    """Each target writes `loops` in its own way."""

    def __init__(self, stage: Stage, grid: Grid, builder: PartBuilder, buffers: Callable[[Value], Value]) -> None:
        self.stage, self.grid, self.ops, self.buffers = stage, grid, builder, buffers
        copied = [axis for axis, tiling in stage.plan.tilings if tiling.unroll > 1]
        assert stage.part.scanned.isdisjoint(copied), "a scan carries no total from one copy of the code to the next"
        self.sweeps, self.listed = sweeps(stage), listed_axes(stage.part.nodes)
        self.values: States = {}
        # The conditions of `known` nodes that hold in the loop being written.
        self.holding: frozenset[Node] = frozenset()
        # The stores whose sweeps are still to be written.
        self.waiting: list[Node] = []
        # The positions of the program on each axis. An axis with a loop has them only inside it.
        self.open = {
            axis: grid.block(axis, grid.coordinates.get(axis, 0))
            for axis, tiling in stage.plan.tilings
            if not tiling.loop and axis in stage.part.order
        }
        self.open |= {block: [Position(grid.coordinates[axis])] for block, axis in stage.blocks.items()}

    def run(self, spread: Iterable[str]) -> None:
        """Write the stores. One that does not vary along an axis of `spread` is left to the first program on it."""
        guarded: dict[tuple[str, ...], list[Node]] = {}
        for store in self.stage.part.stores:
            covered = {self.stage.blocks.get(axis, axis) for axis in store.free}
            guarded.setdefault(tuple(axis for axis in spread if axis not in covered), []).append(store)
        self.write_stores(guarded.pop((), []))
        for axes, stores in guarded.items():
            first = self.ops.test([-self.grid.coordinates[axis] for axis in axes])
            assert first is not None
            known = dict(self.values)
            with self.ops.when(first):
                self.write_stores(stores)
            self.values = known

    def write_stores(self, stores: list[Node]) -> None:
        self.waiting = [store for store in stores if store in self.sweeps]
        for store in stores:
            if store not in self.sweeps:
                self.write_store(store)
        while self.waiting:
            self.write_sweep(self.sweeps[self.waiting[0]])

    def points(self, axes: Iterable[str], point: Point) -> Iterator[Point]:
        names = sorted(axes)
        for positions in itertools.product(*(self.open[axis] for axis in names)):
            yield {**point, **dict(zip(names, positions, strict=True))}

    def write_store(self, store: Node) -> None:
        for point in self.points(store.free, {}):
            op = self.op_at(store, point, [self.value(source, point) for source in store.inputs])
            op.attrs["axes"] = tuple(self.lanes(store.free, point))
            self.ops.scopes.add(op)

    def op_at(self, node: Node, point: Point, inputs: list[Value]) -> Op:
        names = {axis: point[axis].at for axis in node.free}
        for check, value in zip(node.checks, inputs[len(node.args) :], strict=True):
            assert value.op is not None
            names[check.name] = expr.symbol(value.op.attrs["name"])
        mask = [expr.substitute(term, names) for term in node.mask]
        mask = [term for term in mask if not self.grid.facts.nonnegative(term)]
        if node.op == "test" and (not mask or any(self.grid.facts.nonnegative(-term - 1) for term in mask)):
            return Op("braze.constant", [], [DType.BOOL], {"value": int(not mask)}, node.loc)
        index = expr.substitute(node.index, names)
        if node.op == "load" and not node.dtype.is_float and node.free & self.listed:
            index, point = self._once_for_tile(index, node, point)
        if node.op in ("load", "store", "check"):
            mask += self.mask(node.free, point)
        operands = [self.buffers(node.buffer), *inputs] if node.buffer else inputs
        return as_op(node, operands, index, mask)

    def _once_for_tile(self, index: Size, load: Node, point: Point) -> tuple[Size, Point]:
        """Where a tile lies within one entry of a table, its first lane reads that for all."""
        index, point = self.grid.facts.simplify(index), dict(point)
        for axis in load.free & self.listed:
            if (lane := point[axis].lane) and lane not in expr.symbols(index):
                point[axis] = point[axis]._replace(mask=tuple(expr.substitute(e, {lane: 0}) for e in point[axis].mask))
        return index, point

    @staticmethod
    def mask(axes: Iterable[str], point: Point) -> list[Size]:
        return [term for axis in sorted(axes) for term in point[axis].mask]

    @staticmethod
    def lanes(axes: Iterable[str], point: Point) -> list[str]:
        return [lane for axis in sorted(axes) if (lane := point[axis].lane)]

    def value(self, root: Node, point: Point) -> Value:
        values = self.values

        def is_whole(node: Node) -> bool:
            return node.op in ("reduce", "known") or instance_at(node, point) in values

        for node in reachable([root], stop=is_whole):
            if (instance := instance_at(node, point)) in values:
                continue
            if node in self.sweeps:
                self.write_sweep(self.sweeps[node])
            elif node.op == "reduce":
                values[instance] = self.in_registers(node, point)
            elif node.op == "known":
                chosen = self.value(node.args[1 if node.args[0] in self.holding else 2], point)
                values[instance] = self.ops.convert(chosen, node.dtype)
            elif node.op == "number":
                values[instance] = self.buffers(node.tensor)
            elif node.op == "scan":
                assert not self.grid.tilings[node.axes[0]].loop, "a scan in a loop must carry its total"
                values[instance] = self.scanned(node, [values[instance_at(arg, point)] for arg in node.args])
            else:
                inputs = [values[instance_at(source, point)] for source in node.inputs]
                values[instance] = self.ops.pure(self.op_at(node, point, inputs))
        return values[instance_at(root, point)]

    def across(self, op: str, kind: str, value: Value, node: Node) -> Value:
        """Reduce or scan the lanes of the node's axes."""
        lanes = self.lanes(node.axes, {axis: self.open[axis][0] for axis in node.axes})
        self.ops.loc = node.loc
        return self.ops.value(op, [value], value.type, kind=kind, axes=tuple(lanes)) if lanes else value

    def scanned(self, scan: Node, operands: list[Value]) -> Value:
        lane, self.ops.loc = self.open[scan.axes[0]][0].lane, scan.loc
        return self.ops.value("loop.scan", operands, scan.dtype, kind=scan.kind, axes=(lane,)) if lane else operands[0]

    def elements(self, node: Node, point: Point) -> list[Partial]:
        """The states of the single elements that a reduction takes in this trip."""

        def element(inner: Point) -> Partial:
            def start(name: str) -> Number:
                state = node.reducer.states[name]
                return state.of([Number(self.ops, self.value(arg, inner)) for arg in node.args[: state.inputs]])

            mask = self.ops.test(self.mask(node.axes, inner))
            return Partial(start, Number(self.ops, mask) if mask else None, is_element=True)

        return [element(inner) for inner in self.points(node.axes, point)]

    def in_registers(self, node: Node, point: Point) -> Value:
        """A reduction that needs no loop."""
        return self.reduced(node, self.elements(node, point))

    def carried(self, states: States, node: Node, at: Positions) -> Partial:
        named = {node.state: node, **dict(node.peers)}
        return Partial(lambda name: Number(self.ops, states[instance_at(named[name], dict(at))]))

    def merged(self, node: Node, parts: Sequence[Partial]) -> Value:
        self.ops.loc = node.loc
        return Merge(node.reducer, parts)[node.state].value

    def reduced(self, node: Node, parts: Sequence[Partial]) -> Value:
        """The parts merged, and then their lanes."""
        self.ops.loc = node.loc
        return Merge(node.reducer, parts, lambda kind, v: self.across("loop.reduce", kind, v, node))[node.state].value

    def write_sweep(self, sweep: Sweep) -> None:
        scopes = self.ops.scopes
        own = [node for node, other in self.sweeps.items() if other == sweep and node.op == "reduce"]
        everything = list(dict.fromkeys(other for node in own for other in (node, *dict(node.peers).values())))
        instances = [instance_at(node, at) for node in everything for at in self.points(node.free, {})]
        if all(instance in self.values for instance in instances if instance[0] in own):
            instances = []
        variables = [name for axis in sweep.outer for name in expr.symbols(self.open[axis][0].at)]
        depth = scopes.depth(variables)
        stores = [store for store in self.waiting if self.sweeps[store] == sweep]
        self.waiting = [store for store in self.waiting if store not in stores]
        # What holds in the loop that first needs a sweep does not hold in that sweep's own blocks.
        outer, holding, self.holding = dict(self.open), self.holding, frozenset()
        with scopes.outside(depth):
            results = self.walk(sweep.axes, self.identities(instances), stores)
        self.open, self.holding = outer, holding
        self.values.update({instance: value for instance, value in results.items() if instance[0] in own})

    def walk(self, axes: Sequence[str], start: States, stores: list[Node]) -> States:
        """Do the stores all along the axes, and return the results of the reductions that begin as `start`."""
        needed = reachable([*stores, *(source for node, _ in start for source in node.inputs)])
        return self.merged_lanes(self.loops(axes, start, stores, [node for node in needed if node.op == "scan"]))

    @abc.abstractmethod
    def loops(self, axes: Sequence[str], states: States, stores: list[Node], scans: list[Node]) -> States:
        """Write a loop over each axis, outermost first, and return the states that the lanes end with."""

    def identities(self, instances: Iterable[Instance]) -> States:
        return {(node, at): self.ops.constant(_empty(node), node.dtype) for node, at in instances}

    def joined(self, before: States, after: States) -> States:
        return {(n, at): self.merged(n, [self.carried(before, n, at), self.carried(after, n, at)]) for n, at in before}

    def merged_lanes(self, states: States) -> States:
        return {(node, at): self.reduced(node, [self.carried(states, node, at)]) for node, at in states}

    def resume(self, scan: Node, point: Point, before: Value) -> Value:
        """Scan this trip's tile on from the total of the earlier ones, and return the new total. It may be wider."""
        ops, kind, value = self.ops, scan.kind, self.value(scan.args[0], point)
        if scan.args[1:]:
            return self._recur(scan, point, value, before)
        local = self.scanned(scan, [value])
        self.values[instance_at(scan, point)] = combine(ops, kind, ops.convert(before, scan.dtype), local, scan.dtype)
        total = ops.convert(self.across("loop.reduce", kind, value, scan), before.dtype)
        return combine(ops, kind, before, total, before.dtype)

    def _recur(self, scan: Node, point: Point, value: Value, before: Value) -> Value:
        """A linear recurrence takes the state so far into its first lane, and leaves the new one in its last."""
        ops, decay, axis = self.ops, self.value(scan.args[1], point), scan.axes[0]
        state = ops.apply("add", ops.apply("mul", decay, before), value)
        if not (name := self.open[axis][0].lane):
            self.values[instance_at(scan, point)] = state
            return state
        lane = expr.symbol(name)
        first, last = (
            ops.value("loop.test", [], DType.BOOL, mask=(at,))
            for at in (-lane, lane + 1 - self.grid.tilings[axis].tile)
        )
        states = self.values[instance_at(scan, point)] = self.scanned(
            scan, [ops.apply("select", first, state, value), decay]
        )
        return self.across("loop.reduce", "sum", ops.apply("select", last, states, ops.constant(0, scan.dtype)), scan)


def _empty(node: Node) -> float:
    return node.reducer.states[node.state].empty(node.dtype)
