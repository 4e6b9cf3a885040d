"""Shares a matrix out among the processors by shorter tiles, where that beats cutting its depth."""

import math
from dataclasses import replace

from braze.dialects.algebra.expr import ceil_divide
from braze.passes.schedule.cores import LEAST_SIDE, on_cores
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import Constraints, Plan, Tiling

# What one processor can load, however idle the others are. So the busiest one sets the time.
PROCESSOR_BYTES_PER_US = 42e3
# What it takes to merge the parts of a cut depth: for the first cut, and for each part.
MERGE_US, PART_US = 2.0, 0.25
# A program's products wait for each other, so each element of the depth takes this long.
DEPTH_US = 0.002
HEIGHTS, PIPELINE = (64, 32, 16), 4


def balanced(part: Part, plan: Plan) -> Plan:
    """For plain products of a few columns that have the device to themselves. Any other plan stays as it is."""
    tiled, tilings = [on_cores(node, plan) for node in part.accumulations], dict(plan.tilings)
    plain = all(arg.op == "load" and arg.dtype.bits == 16 for node in part.accumulations for arg in node.args)
    plain &= not any(check.free & part.bound for node in part.nodes for check in node.checks)
    alone = part.situation.balances and part.situation.constraints == Constraints()
    if not (plain and alone and (first := tiled[0]) and all(tiles and tiles[:3] == first[:3] for tiles in tiled)):
        return plan
    (rows, columns, depth), extents = first[:3], part.extents
    if not (len(tilings) == 3 and tilings[depth].loop and tilings[columns].block == LEAST_SIDE >= extents[columns]):
        return plan
    # Where its rows lie side by side, a short tile reads a part of each line.
    if part.accesses[0].fastest == rows:
        return plan

    def us(height: int, parts: int) -> float:
        programs = ceil_divide(ceil_divide(extents[rows], height) * parts, part.situation.target.processors)
        length = math.ceil(extents[depth] / parts)
        loaded = programs * length * (height * len(tiled) + extents[columns]) * 2
        times = loaded / PROCESSOR_BYTES_PER_US, length * DEPTH_US
        return max(times) + min(times) / 10 + (MERGE_US + PART_US * parts) * (parts > 1)

    height = min(HEIGHTS, key=lambda height: us(height, 1))
    planned = us(tilings[rows].block, tilings[depth].programs or 1)
    if not (part.is_static(rows) and part.is_static(depth)) or us(height, 1) >= planned:
        return plan
    tilings |= {rows: Tiling(height, programs=None), depth: replace(tilings[depth], programs=1)}
    return replace(plan, tilings=tuple(tilings.items()), cores=PIPELINE)
