"""Stages as `loop.stage` ops, so that scheduling can stop after any rewrite, and resume from the text."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

from braze.dialects.graph import Block, Function, Module, Op, Value
from braze.dialects.ops.definitions import require
from braze.dialects.target import Cpu
from braze.passes.nest.kernel import Kernel, read_body, read_frame, with_axes, write_body
from braze.passes.nest.nest import Nest, reachable
from braze.passes.schedule.cores import on_cores
from braze.passes.schedule.cpu.planner import Loop
from braze.passes.schedule.gpu.teams import are_teams
from braze.passes.schedule.gpu.walks import can_peel
from braze.passes.schedule.part import Part
from braze.passes.schedule.plan import Constraints, Plan, Tiling
from braze.passes.schedule.situation import Situation, is_narrow
from braze.passes.schedule.stage import Draft, Stage, Stages

# How the text says that each block of an axis has a program of its own.
EACH = "each"


def _tiling_attrs(axis: str, tiling: Tiling) -> dict[str, Any]:
    usual = dataclasses.asdict(type(tiling)()) | {"loop": False}
    given = {name: value for name, value in dataclasses.asdict(tiling).items() if value != usual[name]}
    return {"axis": axis} | {name: EACH if value is None else value for name, value in given.items()}


def _stage_ops(stage: Stage | Draft, buffers: dict[Value, Value], finishes: bool = False) -> Iterator[Op]:
    nodes = reachable(stage.stores)
    for value in (node.buffer for node in nodes if node.buffer and node.buffer not in buffers):
        yield (op := Op("loop.scratch", [], [value.type], {"zeroed": False}, nodes[-1].loc))
        buffers[value] = op.result
    attrs: dict[str, Any] = {"axes": dict(stage.nest.axes), "rounds": stage.rounds}
    if isinstance(stage, Stage):
        plan = stage.plan
        attrs |= {"tilings": tuple(_tiling_attrs(*pair) for pair in plan.tilings), "warps": plan.warps}
        others = {"planner": plan.planner, "peel": plan.peel, "copies": plan.copies, "blocks": dict(stage.blocks)}
        others |= {"cores": plan.cores, "teams": plan.teams, "finishes": finishes}
        others |= {"neighbours": stage.part.situation.neighbours}
        attrs |= {name: value for name, value in others.items() if value}
    yield Op("loop.stage", [], [], attrs, nodes[-1].loc, [Block([], write_body(nodes, buffers))])
    if isinstance(stage, Stage) and stage.finish:
        yield from _stage_ops(stage.finish, buffers, finishes=True)


def write_stages(function: Function, kernel: Kernel, stages: Stages, narrow: bool) -> Function:
    ops, buffers = kernel.frame()
    ops += [op for stage in stages for op in _stage_ops(stage, buffers)]
    return kernel.scheduled(function, ops, buffers, narrow)


def _read_tiling(attrs: Mapping[str, Any], on_cpu: bool) -> Tiling:
    kind = Loop if on_cpu and attrs.get("loop") else Tiling
    names = {field.name for field in dataclasses.fields(kind)}
    given: dict[str, Any] = {name: None if value == EACH else value for name, value in attrs.items() if name in names}
    return kind(**given)


def _require_sound(op: Op, stage: Stage) -> None:
    """A plan may have been written by hand."""
    part, tilings = stage.part, dict(stage.plan.tilings)
    in_lanes = {axis for node in part.accumulations if not on_cores(node, stage.plan) for axis in node.axes}
    tiled = part.bound - in_lanes
    for axis in (axis for axis in part.order if axis not in stage.blocks):
        require(op, axis in tilings, f"needs a tiling for the axis {axis}")
        tiling, longest = tilings[axis], stage.nest.facts.interval(stage.nest.axes[axis])[1]
        whole = tiling.loop or tiling.programs is None or longest <= tiling.block * tiling.programs
        kept = not isinstance(tiling, Loop) or tiling.cached == 0 or longest <= tiling.cached
        require(op, whole and kept, f"has a tiling that does not cover the axis {axis}")
        require(op, axis not in part.scanned or tiling.unroll == 1, f"cannot unroll the scan along {axis}")
        require(op, axis not in part.held or tiling.resident, f"must hold the axis {axis} whole, beside a scan")
        in_order = axis not in part.ordered or (tiling.programs == 1 and (tiling.tile == 1 or axis in tiled))
        require(op, in_order, f"must take the axis {axis} one element at a time")
    alone = len(part.accumulations) == len(stage.uncut) == 1
    require(op, alone or part.scanned.isdisjoint(stage.uncut), "can spread a scan over programs only if it is alone")
    require(op, not stage.plan.peel or (can_peel(part, tilings) and not stage.plan.cores), "cannot peel these rows")
    if stage.plan.teams:
        plain = not (stage.blocks or stage.plan.cores or stage.plan.peel)
        require(op, plain and are_teams(part, tilings, stage.plan.warps), "cannot share its rows among such teams")
    require(op, not (stage.plan.cores and isinstance(part.situation.target, Cpu)), "has no tensor cores on a CPU")


def _read_stage(op: Op, nest: Nest, names: Mapping[str, Any], situation: Situation) -> Stage | Draft:
    attrs, stores = op.attrs, read_body(nest, op.regions[0].ops, dict(names))
    if "tilings" not in attrs:
        return Draft(nest, stores, situation, attrs["rounds"])
    on_cpu = isinstance(situation.target, Cpu)
    tilings = tuple((str(names[own["axis"]]), _read_tiling(own, on_cpu)) for own in attrs["tilings"])
    fields = (field.name for field in dataclasses.fields(Plan) if field.name != "tilings")
    plan = Plan(tilings, **{key: attrs[key] for key in fields if key in attrs})
    part = Part(nest, stores, dataclasses.replace(situation, neighbours=attrs.get("neighbours", 1)))
    blocks = {str(names[block]): str(names[axis]) for block, axis in attrs.get("blocks", {}).items()}
    stage = Stage(part, plan, attrs["rounds"], blocks)
    _require_sound(op, stage)
    return stage


def read_stages(module: Module, function: Function, constraints: Constraints) -> tuple[Kernel, Stages, bool]:
    """The kernel's frame, its stages, and whether it is narrow. A kernel with no stage is one draft."""
    situation = Situation(module.target, constraints, in_place=function.attrs.get("loop.in_place", False))
    ops = [op for op in function.ops if op.name == "loop.stage"]
    if not ops:
        kernel = Kernel.read(function, module.symbols)
        situation.narrow = is_narrow(kernel, situation)
        return kernel, [Draft(kernel.nest, kernel.nest.stores, situation)], situation.narrow
    situation.narrow = function.attrs.get("loop.narrow", False)
    stages = Stages()
    for at, op in enumerate(ops):
        # What a cut stage leaves is on the same axes.
        if not (at and "blocks" in ops[at - 1].attrs and ops[at - 1].attrs["axes"] == op.attrs["axes"]):
            nest, names = with_axes(module.symbols, op.attrs["axes"])
        stage = _read_stage(op, nest, names, situation)
        if op.attrs.get("finishes"):
            first = stages.pop() if stages else None
            fits = isinstance(first, Stage) and isinstance(stage, Stage) and first.nest is nest
            require(op, fits, "can finish only a cut stage that stands before it, on the same axes")
            assert isinstance(first, Stage) and isinstance(stage, Stage)
            stage = dataclasses.replace(first, finish=stage)
        stages.append(stage)
    return read_frame(function, Nest(module.symbols)), stages, situation.narrow
