"""Last changes to a streaming plan, once each axis has a tiling: the length of its code, and how it walks memory."""

import math
from collections.abc import Mapping
from dataclasses import replace

from braze.dialects.algebra import expr
from braze.passes.schedule.cores import is_product
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import Tiling, power_above

# Triton's time grows faster than the square of a kernel's loads and stores: one with 541 stores took five minutes.
MOST_ACCESSES = 128
# Small work with up to this many warps on each processor waits for the length of a thread's code. Over 25 kernels whose
# threads have more than their share, up to this many times the warps take a tenth less time.
FEW_WARPS, MORE_WARPS = 8, 4


def bound_copies(part: Part, tilings: dict[str, Tiling], axes: list[str]) -> None:
    """Give up copies of the axis that has the most, for lanes or loop trips, until the code is small enough."""
    while axes:
        axis = max(axes, key=lambda axis: tilings[axis].unroll)
        copies = (math.prod(tilings[other].unroll for other in access.node.free) for access in part.accesses)
        if tilings[axis].unroll == 1 or sum(copies) <= MOST_ACCESSES:
            return
        if not tilings[axis].resident:
            tilings[axis] = replace(tilings[axis], unroll=tilings[axis].unroll // 2)
        else:
            tilings[axis] = Tiling(loop=True) if axis in part.ordered else Tiling(power_above(part.extents[axis]))


def shortening_warps(part: Part, tilings: Mapping[str, Tiling], warps: int, share: int) -> int:
    """More warps for the same tiles, where the device has room and a thread has over its `share` of elements."""
    if part.scanned or not all(map(part.is_static, part.order)) or any(map(is_product, part.accumulations)):
        return warps
    programs = math.prod(part.nest.hint(tilings[axis].program_count(part.nest.axes[axis])) for axis in part.order)
    lanes = max(math.prod(tilings[axis].tile for axis in space) for space in part.spaces)
    block = max(math.prod(tilings[axis].block for axis in space) for space in part.spaces)
    room = FEW_WARPS * part.situation.target.processors // part.situation.neighbours
    if programs * warps > room or block <= 32 * warps * share:
        return warps
    return max(warps, min(16, lanes // 32, MORE_WARPS * warps))


def turn_back(part: Part, tilings: dict[str, Tiling]) -> None:
    """A sweep that only stores tends to follow one that read or wrote its operand, whose end is still cached."""
    if part.bytes < part.situation.target.shared_cache_bytes or part.scanned:
        return
    only_stores = part.bound.isdisjoint(part.largest)
    for axis, tiling in tilings.items():
        if only_stores and tiling.on_grid and axis not in part.bound:
            tilings[axis] = replace(tiling, descending=True)
        elif tiling.loop and not tiling.on_grid and axis in part.bound:
            tilings[axis] = replace(tiling, back=any(axis in store.free for store in part.stores))


def can_peel(part: Part, tilings: Mapping[str, Tiling]) -> bool:
    """Whether rows of odd length can each be walked from their first aligned address."""
    if not part.order or part.aligned or part.scanned:
        return False
    fastest = part.order[0]
    if part.situation.sizes is None and not part.is_static(fastest):
        return False
    tiling, others = tilings[fastest], [tiling for axis, tiling in tilings.items() if axis != fastest]
    alone = tiling.loop and not tiling.on_grid and all(t.block == 1 and not t.loop for t in others)
    one_index = len({access.node.index for access in part.heavy}) == 1 and not part.heavy[0].node.checks
    stride, rest = expr.factor_out(part.heavy[0].node.index, fastest)
    linear = stride == 1 and fastest not in expr.symbols(rest)
    if not (alone and one_index and linear and tiling.tile >= part.vector):
        return False
    return part.situation.reaches(part.nest.axes[fastest], 2 * part.vector, part.nest)
