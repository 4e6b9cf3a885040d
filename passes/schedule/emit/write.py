"""Writes a kernel's stages as a scheduled function."""

from braze.dialects.algebra import expr
from braze.dialects.graph import Block, Function, Op, Value
from braze.dialects.target import Cpu
from braze.dialects.types import DType, TensorType
from braze.passes.nest.kernel import Kernel
from braze.passes.schedule.emit.builder import PartBuilder
from braze.passes.schedule.emit.cpu import CpuLinearizer
from braze.passes.schedule.emit.gpu import CoreLinearizer, GpuLinearizer
from braze.passes.schedule.emit.grid import Grid
from braze.passes.schedule.emit.teams import TeamLinearizer
from braze.passes.schedule.stage import Launches, Stage


class _LaunchWriter:
    def __init__(self, function: Function, kernel: Kernel) -> None:
        self.function = function
        self.ops, self.buffers = kernel.frame()

    def _scratch(self, type: TensorType, zeroed: bool) -> Value:
        self.ops.append(Op("loop.scratch", [], [type], {"zeroed": zeroed}, self.function.loc))
        return self.ops[-1].result

    def _buffer(self, value: Value) -> Value:
        if value not in self.buffers:
            self.buffers[value] = self._scratch(value.tensor, zeroed=False)
        return self.buffers[value]

    def _cpu_part(self, stage: Stage) -> Op:
        builder = PartBuilder(fenced=False)
        grid = Grid(stage)
        CpuLinearizer(stage, grid, builder, self._buffer).run(list(grid.counts))
        return self._part(builder, grid, list(grid.lanes))

    def _gpu_part(self, stage: Stage) -> Op:
        reads_twice = bool(stage.part.accumulations) or len(stage.part.stores) > 1
        builder = PartBuilder(fenced=reads_twice and self.function.attrs.get("loop.in_place", False))
        grid = Grid(stage)
        given = stage, grid, builder, self._buffer
        usual = CoreLinearizer if stage.plan.cores else GpuLinearizer
        (TeamLinearizer(*given, self._scratch) if stage.plan.teams else usual(*given)).run(list(grid.counts))
        if stage.finish:
            with builder.when(self._arrives_last(stage, grid, builder)):
                GpuLinearizer(stage.finish, Grid(stage.finish, grid), builder, self._buffer).run(())
        axes = [axis for step in (stage, stage.finish) if step for axis, _ in step.plan.tilings]
        return self._part(builder, grid, sorted(grid.lanes, key=lambda lane: axes.index(grid.lanes[lane].axis)))

    def _arrives_last(self, stage: Stage, grid: Grid, builder: PartBuilder) -> Value:
        """Of the programs that share a tile of the rows. Each such tile has a counter."""
        split = set(stage.blocks.values())
        rows = [axis for axis in grid.counts if axis not in split]
        counters = TensorType.dense([expr.product(grid.counts[axis] for axis in rows)], DType.I32)
        attrs = {"index": grid.number(rows), "count": expr.product(grid.counts[axis] for axis in split)}
        arrival = Op("loop.arrive", [self._scratch(counters, zeroed=True)], [DType.BOOL], attrs, builder.loc)
        return builder.scopes.add(arrival).result

    def _part(self, builder: PartBuilder, grid: Grid, order: list[str]) -> Op:
        lanes = {name: lane.size for name, lane in grid.lanes.items()}
        attrs = {"programs": grid.programs, "lanes": lanes, "order": tuple(order)}
        return Op("loop.part", [], [], attrs, self.function.loc, [Block([], builder.finish())])

    def grid(self, launch: list[Stage]) -> Op:
        on_cpu = isinstance(launch[0].part.situation.target, Cpu)
        parts = [self._cpu_part(stage) if on_cpu else self._gpu_part(stage) for stage in launch]
        programs = expr.total(part.attrs["programs"] for part in parts)
        attrs = {"programs": programs, "warps": max(stage.plan.warps for stage in launch)}
        return Op("loop.grid", [], [], attrs, self.function.loc, [Block([], parts)])


def emitted(function: Function, kernel: Kernel, launches: Launches, narrow: bool) -> Function:
    writer = _LaunchWriter(function, kernel)
    grids = [writer.grid(launch) for launch in launches]
    return kernel.scheduled(function, [*writer.ops, *grids], writer.buffers, narrow)
