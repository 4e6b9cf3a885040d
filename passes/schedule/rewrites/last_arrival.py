"""Saves the launch that merges partial results, where the last program to arrive at a counter can do that."""

import math
from dataclasses import replace

from braze.dialects.target import Gpu
from braze.passes.nest.nest import reachable
from braze.passes.schedule.gpu import finishing_plan
from braze.passes.schedule.gpu.streaming import MOST_FINISHING
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import elements
from braze.passes.schedule.rewrites.corrections import corrected
from braze.passes.schedule.stage import Draft, Stage, Stages

# The values that a thread may load at once to finish a stage that moves so many bytes. Every program is given those
# registers, and few then fit on a processor: with 112, a batch norm's statistics take 154 registers.
MOST_LOADED, LEAST_LONG_BYTES = 96, 16 << 20
# In a stage of any size, far more spill: with 640, a small variance takes twice as long. With 255, it still gains.
MOST_UNSPILLED = 384


def _finish(first: Stage, draft: Draft) -> Stage | None:
    """The draft as work for that program, if it is little and belongs to that program's rows."""
    rest, split = Part(first.nest, draft.stores, first.part.situation), set(first.blocks.values())
    rows = {axis: tiling for axis, tiling in first.plan.tilings if tiling.on_grid and axis not in split}
    if not rest.rows.issuperset(rows) or not split.isdisjoint(rest.order) or rest.scanned:
        return None
    # The last program finishes one block of rows.
    if any(tiling.loop for tiling in rows.values()):
        return None
    held = (math.prod(rows[a].block if a in rows else rest.extents[a] for a in space) for space in rest.spaces)
    if max(held) > MOST_FINISHING:
        return None
    plan = finishing_plan(rest, rows, 0 if first.plan.cores else first.plan.warps)
    loaded = sum(elements(dict(plan.tilings), node.free) for node in rest.nodes if node.op == "load")
    most = MOST_LOADED if first.part.bytes >= LEAST_LONG_BYTES else MOST_UNSPILLED
    crowds = loaded > most * 32 * first.plan.warps
    return None if crowds and not first.plan.cores else corrected(Stage(rest, plan))


def _may_finish(first: Stage, draft: Draft) -> bool:
    """Whether it is on the axes of a cut stage, and reads each partial result where that stage wrote it."""
    if not (first.blocks and not first.finish and draft.nest is first.nest and isinstance(draft.situation.target, Gpu)):
        return False
    written = {store.buffer: store.index for store in first.stores}
    loads = [node for node in reachable(draft.stores) if node.op == "load" and node.buffer in written]
    return bool(loads) and all(load.index == written[load.buffer] for load in loads)


def finish_by_last_arrival(stages: Stages) -> Stages:
    done = stages[:1]
    for stage in stages[1:]:
        first = done[-1]
        if (
            isinstance(first, Stage)
            and isinstance(stage, Draft)
            and _may_finish(first, stage)
            and (finish := _finish(first, stage))
        ):
            done[-1] = replace(first, finish=finish)
        else:
            done.append(stage)
    return done
