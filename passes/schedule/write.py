"""Writes a kernel's stages as a scheduled function."""

from braze.dialects import expr
from braze.dialects.graph import Block, Function, Op, Value
from braze.dialects.target import Cpu
from braze.dialects.types import DType, TensorType
from braze.passes.nest.kernel import Kernel
from braze.passes.schedule.builder import Builder
from braze.passes.schedule.cpu.loops import CpuLinearizer
from braze.passes.schedule.gpu.loops import GpuLinearizer
from braze.passes.schedule.grid import Grid
from braze.passes.schedule.stages import Launches, Stage


class _Writer:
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
        builder = Builder(fenced=False)
        grid = Grid(stage, builder.lanes)
        CpuLinearizer(stage, grid, builder, self._buffer).run(list(grid.counts))
        return self._part(builder, grid, list(builder.lanes))

    def _gpu_part(self, stage: Stage) -> Op:
        reads_twice = bool(stage.part.accumulations) or len(stage.part.stores) > 1
        builder = Builder(fenced=reads_twice and self.function.attrs.get("loop.in_place", False))
        grid = Grid(stage, builder.lanes)
        GpuLinearizer(stage, grid, builder, self._buffer).run(list(grid.counts))
        if stage.finish:
            with builder.when(self._arrives_last(stage, grid, builder)):
                GpuLinearizer(stage.finish, Grid(stage.finish, builder.lanes, grid), builder, self._buffer).run(())
        axes = [axis for step in (stage, stage.finish) if step for axis, _ in step.plan.tilings]
        return self._part(builder, grid, sorted(builder.lanes, key=lambda lane: axes.index(lane.split("_")[0])))

    def _arrives_last(self, stage: Stage, grid: Grid, builder: Builder) -> Value:
        """Of the programs that share a tile of the rows. Each such tile has a counter."""
        split = set(stage.blocks.values())
        rows = [axis for axis in grid.counts if axis not in split]
        counters = TensorType.dense([expr.product(grid.counts[axis] for axis in rows)], DType.I32)
        attrs = {"index": grid.number(rows), "count": expr.product(grid.counts[axis] for axis in split)}
        arrival = Op("loop.arrive", [self._scratch(counters, zeroed=True)], [DType.BOOL], attrs, builder.loc)
        return builder.scopes.add(arrival).result

    def _part(self, builder: Builder, grid: Grid, order: list[str]) -> Op:
        attrs = {"programs": grid.programs, "lanes": builder.lanes, "order": tuple(order)}
        return Op("loop.part", [], [], attrs, self.function.loc, [Block([], builder.finish())])

    def grid(self, launch: list[Stage]) -> Op:
        on_cpu = isinstance(launch[0].part.situation.target, Cpu)
        parts = [self._cpu_part(stage) if on_cpu else self._gpu_part(stage) for stage in launch]
        programs = expr.total(part.attrs["programs"] for part in parts)
        attrs = {"programs": programs, "warps": max(stage.plan.warps for stage in launch)}
        return Op("loop.grid", [], [], attrs, self.function.loc, [Block([], parts)])


def scheduled(function: Function, kernel: Kernel, launches: Launches, narrow: bool) -> Function:
    writer = _Writer(function, kernel)
    grids = [writer.grid(launch) for launch in launches]
    end = Op("func.return", [writer.buffers[output] for output in kernel.outputs], loc=function.loc)
    attrs = {name: value for name, value in function.attrs.items() if name != "loop.axes"} | {"loop.narrow": narrow}
    args = [writer.buffers[arg] for arg in kernel.args]
    return Function(function.name, args, [*writer.ops, *grids, end], attrs, function.loc)
