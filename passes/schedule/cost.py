"""Estimates how long stages take, from the bytes they move, the work they repeat, and how well they fill the device."""

import math
from collections import defaultdict

from braze.dialects.algebra.expr import ceil_divide
from braze.dialects.ops.elementwise import BRANCHING, ELEMENTWISE
from braze.dialects.target import Cpu
from braze.passes.nest.listing import blockwise, listed_axes
from braze.passes.nest.nest import Node, reachable
from braze.passes.schedule.cores import Roles, is_full_f32, is_product, is_tf32, on_cores, operand_dtype, second_operand
from braze.passes.schedule.part import Access
from braze.passes.schedule.plan import elements
from braze.passes.schedule.ranges import computed
from braze.passes.schedule.stage import Launches, Stage
from braze.passes.schedule.sweeps import Sweep, sweeps

# A second pass over the same bytes finds some of them in the cache.
REREAD = 0.8
# Instructions, beside those of `ELEMENTWISE`. A reduction across lanes costs each thread its shuffles.
INSTRUCTIONS = {"constant": 0, "number": 0, "load": 1, "store": 1, "philox": 20, "scan": 8, "check": 4}
ACROSS_LANES = 24
# The share of the library's rate that generated products reach: on tensor cores, and in full f32.
CORE_SHARE, F32_SHARE = 0.75, 0.3
# Results that a thread can carry through a loop. With 256, the gradients of keys and values take ten times as long.
MOST_CARRIED, SPILLED = 160, 10
# Instructions that an operand's element takes to reach the tensor cores: a computed one, and one from a table.
THROUGH_SHARED, FROM_TABLE = 8, 120
# The few warps of one program with tensor cores leave most of a processor's other units waiting.
LONE_PROGRAM = 4
# What teams lose by their first meeting, and by each later turn, in which they load nothing for a while.
MEETING_US, TURN_US = 1.0, 3.2
# A multiply-add of two matrices on lanes, if several of its axes have lanes or a side is no longer than this. Its
# operands are then loaded and exchanged again and again: 20 such kernels took 1 to 5 times the estimate with 2.
LANE_PRODUCT, MOST_NARROW = 8, 128
# To the compiler, an op with branches is like this many others.
BRANCHING_OPS = 32
# Partial results may take this much memory, or half as much as the operands.
FREE_SCRATCH = 8 << 20

# The loops around a node, outermost first.
Context = tuple[tuple[Sweep, str], ...]


def instructions_of(op: str, otherwise: int) -> int:
    return ELEMENTWISE[op].cost if op in ELEMENTWISE else INSTRUCTIONS.get(op, otherwise)


def _contexts(stage: Stage) -> dict[Node, set[Context]]:
    """The loops that each node is computed in. For a reduction, those in which it takes its elements."""
    found = sweeps(stage)
    contexts: dict[Node, set[Context]] = defaultdict(set)
    for store in stage.part.stores:
        contexts[store].add(())
    for node in reversed(stage.part.nodes):
        own = tuple((found[node], axis) for axis in found[node].axes) if node in found else ()
        hoisted = set()
        for context in contexts[node]:
            while context and context[-1][1] not in node.free:
                context = context[:-1]
            hoisted.add(context + own)
        contexts[node] = hoisted
        for source in node.inputs:
            contexts[source] |= hoisted
    return contexts


class _Estimate:
    def __init__(self, stage: Stage, programs: int | None = None) -> None:
        self.stage, self.part, self.tilings = stage, stage.part, dict(stage.plan.tilings)
        nest = stage.part.nest
        axes = [axis for axis in self.tilings if axis in self.part.order]
        counts = {axis: max(1, nest.hint(self.tilings[axis].program_count(nest.axes[axis]))) for axis in axes}
        self.trips = {a: ceil_divide(nest.hint(nest.axes[a]), self.tilings[a].block * counts[a]) for a in axes}
        for axis, reduction in self.part.ragged.items():
            # The segments share the axis between them.
            segments = math.prod(nest.hint(nest.axes[name]) for name in reduction.args[0].args[0].free - {axis})
            self.trips[axis] = ceil_divide(self.trips[axis], max(segments, 1))
        self.programs = programs or math.prod(counts.values())
        self.contexts, self.computed = _contexts(stage), computed(stage.stores)
        self.listed = listed_axes(self.part.nodes)
        self.lanes = {axis for axis, tiling in self.tilings.items() if tiling.tile > 1}
        self.products = {node: tiles for node in self.part.accumulations if (tiles := on_cores(node, stage.plan))}
        # Tensor cores read an operand from where it was loaded, so that no thread works on it.
        operands = (operand for node in self.products for operand in self._operands(node) if operand.op == "load")
        self.on_cores = {*self.products, *operands, *(node.args[1] for node in self.products if node.state)}
        self.strides = {access.node: access.strides for access in self.part.accesses}

    @staticmethod
    def _operands(product: Node) -> tuple[Node, Node]:
        return product.args[0], second_operand(product)

    def _repeats(self, node: Node) -> int:
        return sum(math.prod(self.trips[axis] for _, axis in context) for context in self.contexts[node])

    def _elements(self, node: Node, least: int = 1) -> int:
        """Every thread computes a tile that is too small."""
        once = blockwise(node) & self.listed if self.listed and node.op == "load" else ()
        return elements(self.tilings, node.free.union(node.axes).difference(once), least)

    def _echoes(self) -> dict[Node, int]:
        """How many threads compute each element of a tile that no access spans.

        Triton gives such a tile the layout of the one that it was reduced from, with threads along the reduced lanes.
        """
        lanes = self.lanes
        if len(lanes) <= 2 or self.products or isinstance(self.part.situation.target, Cpu):
            return {}
        spans = {access.node.free & lanes for access in self.part.accesses}
        idle: dict[Node, int] = {}
        echoes = {}
        for node in self.part.nodes:
            idle[node] = max((idle[source] for source in node.inputs if source.free & lanes), default=1)
            if node.op == "reduce" and node.free.union(node.axes) & lanes in spans:
                idle[node] = math.prod(self.tilings[axis].tile for axis in node.axes)
            elif not any(node.free & lanes <= span for span in spans):
                echoes[node] = min(idle[node], self.part.situation.target.warp_size)
        return echoes

    def _stalls(self) -> dict[Node, int]:
        """How many times as long ops take beside tensor cores: those with branches, and those after a product in a
        program that has a processor to itself.
        """
        after = set(self.products) if self.programs < self.part.situation.target.processors else set()
        for node in self.part.nodes if after else ():
            if not after.isdisjoint(node.inputs):
                after.add(node)
        after.update(node for node in self.part.nodes if self.products and node.op in BRANCHING)
        return dict.fromkeys(after, LONE_PROGRAM)

    def _is_exchanged(self, load: Node) -> bool:
        """Whether threads pass it on in each trip: it is gathered along one lane, and spread along another."""
        own = load.free & self.lanes
        apart = any(self.strides[load].get(axis, 0) > 1 for axis in own) and len(own) == 1
        return apart and self._repeats(load) > 1 and any(own < space & self.lanes for space in self.part.spaces)

    def _is_scattered(self, node: Node) -> bool:
        if not (is_product(node) and all(Roles.of(node))) or isinstance(self.part.situation.target, Cpu):
            return False
        narrow = min(map(self.part.size, Roles.of(node)[1:])) <= MOST_NARROW
        return narrow or len(node.free.union(node.axes) & self.lanes) > 1

    def _cores_us(self) -> float:
        """For one program, if it had the device to itself. A narrow tile waits for its operands."""
        total = 0.0
        for node, tiles in self.products.items():
            rows, columns = (self.tilings[axis].tile for axis in (tiles.rows, tiles.columns))
            # Scores in full f32 have small tiles on purpose, and without tensor cores few columns cost nothing.
            filled = 1 if self.part.ordered else min(1, rows / 64) * (1 if is_full_f32(node) else min(1, columns / 64))
            share = (F32_SHARE if is_full_f32(node) else CORE_SHARE) * filled
            rate = self.part.situation.target.product_rate(operand_dtype(node), is_tf32(node))
            total += self._elements(node) * self._repeats(node) / (rate * share)
        carried = (node for node in self.products if any(self.tilings[axis].loop for axis in node.axes))
        held = sum(elements(self.tilings, node.free) for node in carried) / self.stage.plan.warps / 32
        return total * (SPILLED if held > MOST_CARRIED else 1)

    def _waste(self, access: Access) -> float:
        """Memory moves in sectors, whatever part of one a program uses."""
        if access.fastest not in self.tilings or self.tilings[access.fastest].loop:
            return 1
        if not self.tilings[access.fastest].on_grid or len(access.strides) == 1:
            return 1
        return max(
            1,
            self.part.situation.target.sector_bytes / (self.tilings[access.fastest].block * access.node.dtype.itemsize),
        )

    def _cached_bytes(self, access: Access) -> int:
        """For an element. A GPU writes a sector for each, if its neighbours in memory are other copies' to store."""
        node, target = access.node, self.part.situation.target
        along = self.tilings.get(access.fastest or "")
        apart = node.op == "store" and along and along.tile == 1 < along.unroll and node.free & self.lanes
        return target.sector_bytes if apart and not isinstance(target, Cpu) else node.dtype.itemsize

    def us(self) -> float:
        part, plan, target = self.part, self.stage.plan, self.part.situation.target
        moved: dict[object, float] = defaultdict(float)
        cached = 0.0
        for access in part.accesses:
            node = access.node
            moved[node.buffer] += access.bytes * self._waste(access) * (1 + REREAD * (len(self.contexts[node]) - 1))
            cached += self._elements(node) * self._repeats(node) * self.programs * self._cached_bytes(access)
        threads = self.stage.plan.warps * target.warp_size
        work, echoes = 0, self._echoes() | self._stalls()
        for node in (node for node in part.nodes if node in self.computed and node not in self.on_cores):
            cost = LANE_PRODUCT if self._is_scattered(node) else instructions_of(node.op, otherwise=2)
            work += cost * self._elements(node, threads) * self._repeats(node) * echoes.get(node, 1)
            if node.op == "reduce" and any(self.tilings[axis].tile > 1 for axis in node.axes):
                inner = math.prod(self.trips[axis] for axis in node.axes if self.tilings[axis].loop and not plan.cores)
                work += ACROSS_LANES * threads * self._repeats(node) // max(inner, 1)
            elif node.op == "load" and self._is_exchanged(node):
                copies = math.prod(self.tilings[axis].unroll for axis in node.free & self.tilings.keys())
                work += ACROSS_LANES * threads * self._repeats(node) * copies
        # A right operand that threads computed goes to the tensor cores through shared memory.
        right = (self._operands(node)[not tiles.is_swapped] for node, tiles in self.products.items())
        work += sum(THROUGH_SHARED * self._elements(n, threads) * self._repeats(n) for n in right if n.op != "load")
        # So do the operands of any other reduction in their loop that does not follow from a product.
        for node in (node for node in part.accumulations if self.products and self._repeats(node) > 1):
            if self.products.keys().isdisjoint(reachable([node])):
                work += 2 * THROUGH_SHARED * self._elements(node, threads) * self._repeats(node)
        gathered = (node for node in self.on_cores if any(len(check.free & self.lanes) > 1 for check in node.checks))
        work += sum(FROM_TABLE * self._elements(node) * self._repeats(node) for node in gathered)
        busy = min(1.0, self.programs / target.processors)
        trips = max(self._repeats(access.node) for access in part.accesses)
        times = [
            sum(moved.values()) / target.memory_bytes_per_us / min(1.0, 2 * busy),
            cached / target.cache_bytes_per_us / busy,
            (work / target.operations_per_us + self._cores_us()) * self.programs / busy,
            target.trip_us * trips / max(1, plan.cores - 1),
        ]
        # The largest governs. The rest overlap with it, but not entirely.
        own = 0.9 * max(times) + 0.1 * sum(times)
        if self.products and trips == 1:
            # With no loop to load ahead in, tensor cores wait for their operands.
            own = max(own, max(times[:2]) + times[2])
        if plan.teams:
            own += MEETING_US + TURN_US * (trips - 1)
        if self.stage.finish:
            rows = self.programs // math.prod(part.nest.hint(part.nest.axes[block]) for block in self.stage.blocks)
            own += _Estimate(self.stage.finish, max(rows, 1)).us()
        return own


def thread_ops(launch: list[Stage]) -> int:
    """About how many ops a thread's code has, once a GPU's tiles are spelled out."""
    threads = max(stage.plan.warps for stage in launch) * launch[0].part.situation.target.warp_size
    total = 0
    for stage in launch:
        tilings = dict(stage.plan.tilings)
        for node in (node for node in computed(stage.stores) if not on_cores(node, stage.plan)):
            weight = BRANCHING_OPS if node.op in BRANCHING else 1
            total += weight * elements(tilings, node.free.union(node.axes), threads)
    return total // threads


def launches_us(launches: Launches, operand_bytes: int) -> float:
    """Infinite for a schedule whose partial results would take undue memory."""
    total = 0.0
    for launch in launches:
        for stage in launch:
            partial = [a for a in stage.part.accesses if a.node.op == "store" and a.node.free & stage.blocks.keys()]
            # The bounds of a loop are found before its kernel, once for all the programs that share them.
            conditions = reachable(node.args[0] for node in stage.part.nodes if node.op == "known")
            if any(node.op == "reduce" for node in conditions):
                return math.inf
            if not stage.part.scanned and sum(a.bytes for a in partial) > max(FREE_SCRATCH, operand_bytes // 2):
                return math.inf
        target = launch[0].part.situation.target
        # Parts that leave processors idle overlap.
        times = [(estimate.us(), min(1, estimate.programs / target.processors)) for estimate in map(_Estimate, launch)]
        total += target.launch_us + max(*(us for us, _ in times), sum(us * busy for us, busy in times))
    return total
