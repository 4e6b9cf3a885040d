"""Cuts a scan that is spread over programs: first each one's total, then the scan, from the totals of those before."""

from collections.abc import Callable, Iterable
from dataclasses import replace

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.reducers import combine, identity
from braze.dialects.types import DType
from braze.passes.nest.nest import Nest, Node
from braze.passes.schedule.plan import Tiling, power_above
from braze.passes.schedule.rewrites.split import block_axes
from braze.passes.schedule.stage import Stage, Stages, each_whole, scratch

Keep = Callable[[Node], Node]


def _plain(nest: Nest, scan: Node, keep: Keep, block: Size, other: Size, share: Size) -> Node:
    kind, dtype = scan.kind, scan.dtype
    earlier = nest.node("test", DType.BOOL, mask=[block - 1 - other])
    found = keep(nest.reduce(kind, scan.args[0], scan.axes))
    counted = nest.apply("select", earlier, found, nest.constant(identity(kind, dtype), dtype))
    return combine(nest, kind, nest.reduce(kind, counted, [str(other)]), scan, dtype)


def _linear(nest: Nest, scan: Node, keep: Keep, block: Size, other: Size, share: Size) -> Node:
    """A program's total is its last state and the product of its decays. Those follow the same recurrence."""
    (added, decay), at, zero = scan.args, expr.symbol(scan.axes[0]), nest.constant(0, scan.dtype)

    def where(terms: list[Size], chosen: Node, otherwise: Node) -> Node:
        return nest.apply("select", nest.node("test", DType.BOOL, mask=terms), chosen, otherwise)

    def recurrence(added: Node, decay: Node, axes: Iterable[str]) -> Node:
        return nest.node("scan", scan.dtype, [added, decay], kind=scan.kind, axes=axes)

    first, last = [-(at % share)], [at % share + 1 - share]
    inner = where(first, zero, decay)
    state = nest.reduce("sum", where(last, recurrence(added, inner, scan.axes), zero), scan.axes)
    states = recurrence(keep(state), keep(nest.reduce("prod", decay, scan.axes)), [str(other)])
    start = nest.reduce("sum", where([block - 1 - other, other + 1 - block], states, zero), [str(other)])
    return recurrence(where(first, nest.apply("fma", decay, start, added), added), inner, scan.axes)


@each_whole
def split_scans(stage: Stage) -> Stages:
    part, plan, nest = stage.part, stage.plan, stage.nest
    if part.scanned.isdisjoint(stage.uncut):
        return [stage]
    ((axis, block),) = block_axes(stage).items()
    (scan,) = part.accumulations
    nest.loc, tiling, totals = scan.loc, dict(plan.tilings)[axis], []
    other = nest.axis(nest.axes[block])

    def keep(total: Node) -> Node:
        """Store each program's, and read them all along `other`."""
        buffer, index = scratch(nest, [*(name for name in part.order if name in scan.free - {axis}), block], scan.dtype)
        totals.append(nest.store(buffer, index, total))
        return nest.load(buffer, expr.substitute(index, {block: other}))

    trips = expr.ceil_divide(expr.ceil_divide(nest.axes[axis], tiling.block), nest.axes[block]) if tiling.loop else 1
    whole = (_linear if scan.args[1:] else _plain)(nest, scan, keep, expr.symbol(block), other, trips * tiling.block)
    resumed = nest.copy(part.stores, given={scan: whole})
    across = str(other), Tiling(power_above(tiling.programs or 1))
    return [
        Stage(stage.part_of(totals), plan, blocks={block: axis}),
        Stage(stage.part_of(resumed), replace(plan, tilings=(across, *plan.tilings)), blocks={block: axis}),
    ]
