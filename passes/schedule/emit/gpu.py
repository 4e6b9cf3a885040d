"""Writes a GPU's loops. Each has one body, which is masked unless its blocks are known to be whole."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Op, Value
from braze.dialects.reducers import Merge, Number, Partial, identity
from braze.passes.nest.nest import Node
from braze.passes.schedule.cores import TiledProduct, is_tf32, on_cores, second_operand
from braze.passes.schedule.emit.linearize import Linearizer, Point, Positions, States, instance_at
from braze.passes.schedule.emit.listed import ListedLoops, take_lowest
from braze.passes.schedule.emit.ranged import Stretch, index_number, longest_segment, stretches
from braze.passes.schedule.ranges import ranges_of

# Lanes past the end of an axis load zeros, for which these take a long detour, and their whole warp waits.
SLOW_AT_ZERO = ("div", "sqrt")


def _with_zeros(load: Op) -> Op:
    """The same load, which gives zeros where its mask fails."""
    return Op(load.name, load.operands, [load.result.type], load.attrs | {"zeros": True}, load.loc)


def _zero_padded(choice: Node, test: Value, chosen: Value, otherwise: Value) -> Op | None:
    """A choice between a masked load and zero, as that load alone."""
    if not (test.op and chosen.op and otherwise.op and chosen.dtype is choice.dtype):
        return None
    names = tuple(op.name for op in (test.op, chosen.op, otherwise.op))
    if names != ("loop.test", "loop.load", "braze.constant") or repr(otherwise.op.attrs["value"]) not in ("0", "0.0"):
        return None
    # Any further term of the load's mask must only mark the end of an axis.
    if choice.args[0].mask != choice.args[1].mask or not set(test.op.attrs["mask"]) <= set(chosen.op.attrs["mask"]):
        return None
    return _with_zeros(chosen.op)


class GpuLinearizer(Linearizer):
    def walk(self, axes: Sequence[str], start: States, stores: list[Node]) -> States:
        found, peel = super().walk(axes, start, stores), self.stage.plan.peel
        if not peel:
            return found
        # The loop took only whole vectors, and left the two edges of the row.
        (axis,) = axes
        head, tail = self._aligned_range(axis)
        extent = self.grid.extents[axis]
        self.open[axis] = [self.grid.tile(axis, peel, 0, head), self.grid.tile(axis, peel, tail, extent)]
        return self.joined(found, self.merged_lanes(self._trip(start, stores)))

    def _aligned_range(self, axis: str) -> tuple[Size, Size]:
        """The part of this program's row that is whole vectors."""
        peel, part = self.stage.plan.peel, self.stage.part
        index = next(access.node.index for access in part.heavy if access.strides.get(axis) == 1)
        row = expr.substitute(index, {name: tiles[0].at for name, tiles in self.open.items()} | {axis: 0})
        return expr.ceil_divide(row, peel) * peel - row, (row + self.grid.extents[axis]) // peel * peel - row

    def loops(self, axes: Sequence[str], states: States, stores: list[Node], scans: list[Node]) -> States:
        if not axes:
            return self._trip(states, stores)
        ops, axis = self.ops, axes[0]
        ranges = ranges_of(dict.fromkeys(node for node, _ in states), axis, axes[1:])
        # Bounds are counted in 32 bits.
        if any(ranges) and self.stage.part.situation.narrow and not (stores or scans or self.stage.plan.peel):
            if (listed := ListedLoops(self, axis, ranges)).applies:
                return self._words(listed, axes, states)
            return self._stretches(stretches(self, axis, ranges), axes, states)
        counter = ops.fresh(f"{axis}_t")
        trips = self._open_trip(axis, expr.symbol(counter), only_stores=not (states or scans))
        running = [(scan, at) for scan in scans if scan.axes == (axis,) for at in self.points(scan.free, {})]
        start = [*states.values(), *(ops.constant(identity(s.kind, s.dtype), s.dtype) for s, _ in running)]
        lanes = [*self._carried_lanes(axes, states), *(self.lanes(s.free - {axis}, at) for s, at in running)]

        def body(carried: list[Value]) -> list[Value]:
            totals = [self.resume(*pair, total) for pair, total in zip(running, carried[len(states) :], strict=True)]
            return [*self.loops(axes[1:], dict(zip(states, carried, strict=False)), stores, scans).values(), *totals]

        needed = None if stores or self.stage.plan.peel else longest_segment(self, axis, (node for node, _ in states))
        pipeline = self.stage.plan.cores or self.grid.tilings[axis].pipeline
        results = ops.loop(counter, trips, start, lanes, body, pipeline, needed)
        return dict(zip(states, results, strict=False))

    def _open_trip(self, axis: str, trip: Size, only_stores: bool) -> Size:
        """Stand at that trip's positions on the axis. Returns how many trips there are."""
        grid, tiling, (first, trips) = self.grid, self.grid.tilings[axis], self.grid.share(axis)
        if self.stage.plan.peel:
            head, tail = self._aligned_range(axis)
            trips = expr.ceil_divide(tail - head, tiling.block)
        if tiling.back and only_stores:
            trip = trips - 1 - trip
        if self.stage.plan.peel:
            starts = [head + trip * tiling.block + copy * tiling.tile for copy in range(tiling.unroll)]
            self.open[axis] = [grid.tile(axis, tiling.tile, start, tail) for start in starts]
        else:
            self.open[axis] = grid.block(axis, first + trip)
        return trips

    def op_at(self, node: Node, point: Point, inputs: list[Value]) -> Op:
        if node.op in SLOW_AT_ZERO:
            inputs = [self._one_where_idle(value, arg, point) for value, arg in zip(inputs, node.args, strict=True)]
        return (node.op == "select" and _zero_padded(node, *inputs)) or super().op_at(node, point, inputs)

    def _one_where_idle(self, value: Value, node: Node, point: Point) -> Value:
        inside = self.ops.test(self.mask(filter(self.grid.is_often_idle, node.free), point))
        if inside is None or value.dtype.bits < 16:
            return value
        return self.ops.value("braze.select", [inside, value, self.ops.constant(1, value.dtype)], value.dtype)

    def _words(self, listed: ListedLoops, axes: Sequence[str], states: States) -> States:
        if listed.words == 1:
            return self._stretches(listed.stretches(0), axes, states)
        ops, (first, count) = self.ops, listed.live_words()
        counter = ops.fresh(f"{axes[0]}_t")

        def body(carried: list[Value]) -> list[Value]:
            word = ops.clamped((index_number(self, expr.symbol(counter)) + first).value, listed.words)
            return list(self._stretches(listed.stretches(word), axes, dict(zip(states, carried, strict=True))).values())

        start, lanes = list(states.values()), self._carried_lanes(axes, states)
        return dict(zip(states, ops.loop(counter, listed.words, start, lanes, body, end=count.value), strict=True))

    def _stretches(self, found: list[Stretch], axes: Sequence[str], states: States) -> States:
        for stretch in found:
            states = self._stretch(stretch, axes, states)
        return states

    def _stretch(self, stretch: Stretch, axes: Sequence[str], states: States) -> States:
        ops, grid, axis, holding = self.ops, self.grid, axes[0], self.holding
        counter, bits = ops.fresh(f"{axis}_t"), [stretch.bits] if stretch.bits else []

        def body(carried: list[Value]) -> list[Value]:
            trip, *left = take_lowest(Number(ops, carried[-1])) if bits else [index_number(self, expr.symbol(counter))]
            positions = grid.block(axis, ops.clamped(stretch.block(trip).value, stretch.limit))
            self.open[axis] = [at._replace(mask=()) for at in positions] if stretch.holds else positions
            self.holding = holding | stretch.holds
            found = self.loops(axes[1:], dict(zip(states, carried, strict=False)), [], [])
            return [*found.values(), *(word.value for word in left)]

        start, lanes = [*states.values(), *bits], self._carried_lanes(axes, states) + [[]] * len(bits)
        results = ops.loop(counter, stretch.limit, start, lanes, body, self.stage.plan.cores, stretch.trips)
        self.holding = holding
        return dict(zip(states, results, strict=False))

    def _carried_lanes(self, axes: Sequence[str], states: States) -> list[list[str]]:
        point = {name: self.grid.block(name, 0)[0] for name in axes} | {name: at[0] for name, at in self.open.items()}
        return [self.lanes(self._accumulated(node), point) for node, _ in states]

    def _accumulated(self, node: Node) -> frozenset[str]:
        """The axes along which a reduction has running states."""
        return node.free.union(node.axes)

    def _updated(self, states: States, node: Node, at: Positions) -> Value:
        return self.merged(node, [self.carried(states, node, at), *self.elements(node, dict(at))])

    def _trip(self, states: States, stores: list[Node]) -> States:
        updated = {(node, at): self._updated(states, node, at) for node, at in states}
        for store in stores:
            self.write_store(store)
        return updated


class CoreLinearizer(GpuLinearizer):
    """For a plan with tensor cores. A loop carries one state for each tile, and not for each lane."""

    def _accumulated(self, node: Node) -> frozenset[str]:
        return node.free

    def merged_lanes(self, states: States) -> States:
        return states

    def _updated(self, states: States, node: Node, at: Positions) -> Value:
        before = replace(self.carried(states, node, at), is_reduced=True)
        if not (tiles := on_cores(node, self.stage.plan)):
            return self.reduced(node, [*self.elements(node, dict(at)), before])
        # What it has summed so far is brought to where its peers now stand.
        peers = self._peers(node, lambda peer: self._updated(states, *instance_at(peer, dict(at))))
        total = Merge(node.reducer, [before], merged=peers)[node.state].value
        return self._multiplied(node, tiles, dict(at), total, peers)

    def in_registers(self, node: Node, point: Point) -> Value:
        if tiles := on_cores(node, self.stage.plan):
            peers = self._peers(node, lambda peer: self.value(peer, point))
            return self._multiplied(node, tiles, point, self.ops.constant(0, node.dtype), peers)
        return super().in_registers(node, point)

    def _peers(self, node: Node, value: Callable[[Node], Value]) -> dict[str, Number]:
        return {name: Number(self.ops, value(peer)) for name, peer in node.peers}

    def _multiplied(
        self, node: Node, tiles: TiledProduct, point: Point, total: Value, peers: dict[str, Number]
    ) -> Value:
        for inner in self.points(node.axes, point):
            second = self._filled(second_operand(node), node, inner)
            if factor := node.reducer.states[node.state].factor:
                inputs = (Number(self.ops, self.value(arg, inner)) for arg in node.args)
                first = self._zero_filled(factor(Partial(peers.__getitem__), *inputs).value, node, inner)
                first = self.ops.convert(first, second.dtype)
            else:
                first = self._filled(node.args[0], node, inner)
            operands = [second, first] if tiles.is_swapped else [first, second]
            rows, columns, depth = (inner[axis].lane for axis in tiles[:3])
            precision = {"tf32": True} if is_tf32(node) else {}
            self.ops.loc = node.loc
            total = self.ops.value(
                "loop.contract", [*operands, total], node.dtype, axes=(depth,), lanes=(rows, columns), **precision
            )
        return total

    def _filled(self, operand: Node, product: Node, point: Point) -> Value:
        """With zeros past the end of the depth, whatever the operand's function would make of what lies there."""
        # Filled along its other axis too, it is the same load as that of a product which sums that one.
        is_whole = operand.op == "load" and not operand.mask and operand.free.issuperset(product.axes)
        if is_whole and self.mask(operand.free, point):
            load = self.op_at(operand, point, [self.value(check, point) for check in operand.checks])
            return self.ops.pure(_with_zeros(load))
        return self._zero_filled(self.value(operand, point), product, point)

    def _zero_filled(self, value: Value, product: Node, point: Point) -> Value:
        inside = self.ops.test(self.mask(product.axes, point))
        if inside is None:
            return value
        return self.ops.value("braze.select", [inside, value, self.ops.constant(0, value.dtype)], value.dtype)
