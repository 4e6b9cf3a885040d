"""Writes a kernel's stages as a scheduled function."""

from braze.dialects import expr
from braze.dialects.expr import Size
from braze.dialects.graph import Block, Function, Op, Value
from braze.dialects.types import DType, TensorType
from braze.passes.nest.kernel import Kernel
from braze.passes.schedule.builder import Builder
from braze.passes.schedule.linearize import write_stage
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

    def _counters(self, count: Size) -> Value:
        return self._scratch(TensorType.dense([count], DType.I32), zeroed=True)

    def _part(self, stage: Stage) -> Op:
        reads_twice = bool(stage.part.accumulations) or len(stage.part.stores) > 1
        builder = Builder(fenced=reads_twice and self.function.attrs.get("loop.in_place", False))
        programs = write_stage(stage, builder, self._buffer, self._counters)
        axes = [axis for step in (stage, stage.finish) if step for axis, _ in step.plan.tilings]
        order = sorted(builder.lanes, key=lambda lane: axes.index(lane.split("_")[0]))
        attrs = {"programs": programs, "lanes": builder.lanes, "order": tuple(order)}
        return Op("loop.part", [], [], attrs, self.function.loc, [Block([], builder.finish())])

    def grid(self, launch: list[Stage]) -> Op:
        parts = [self._part(stage) for stage in launch]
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
