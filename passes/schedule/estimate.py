"""What fusion asks of the scheduler: how long a kernel would take, at typical sizes."""

import math

from braze.dialects.algebra import expr
from braze.dialects.graph import Function, Module
from braze.dialects.ops.loop import is_scheduled
from braze.dialects.target import Target
from braze.dialects.types import TensorType
from braze.passes.nest.kernel import Kernel
from braze.passes.nest.nest import Nest, reachable
from braze.passes.schedule.cores import is_product
from braze.passes.schedule.cost import launches_us
from braze.passes.schedule.fixed import can_keep_order
from braze.passes.schedule.search import completed
from braze.passes.schedule.situation import Situation
from braze.passes.schedule.stage import Draft, Launches, Stage, in_launches

# A kernel with more warps than this would make the programs of those beside it too large.
MOST_SHARED_WARPS = 8
# The longest axis that a program holds whole beside a scan: the state of a state-space model.
MOST_HELD = 64
# With their norm folded in, gate and up take 22.7 us for 16 rows, and 19.5 without: more than the norm's own launch.
DELAYED = 1.5


def _typical(kernel: Kernel, target: Target) -> Launches:
    sizes = {name: kernel.nest.hint(expr.symbol(name)) for name in kernel.nest.symbols}
    return in_launches(
        completed([Draft(kernel.nest, kernel.nest.stores, Situation(target, sizes=sizes, balances=False))])
    )


def _holds_scans(nest: Nest) -> bool:
    """A scan carries its total from trip to trip, so no other loop may run inside its own. A short sum needs none."""
    accumulations = [node for node in nest.nodes() if node.op in ("reduce", "scan")]
    beside = {axis for node in accumulations if node.op == "scan" for axis in node.free.difference(node.axes)}
    inside = [node for node in accumulations if not beside.isdisjoint(node.axes)]
    held = {axis for node in inside for axis in node.axes}
    plain = all(node.op == "reduce" and not node.reducer.ordered for node in inside) and held <= beside
    return plain and len(held) <= 1 and all(nest.axes[axis] in range(1, MOST_HELD + 1) for axis in held)


def kernel_us(kernel: Kernel, target: Target) -> float:
    """The time of one call at typical sizes. Infinite if the kernel has no acceptable schedule."""
    if not (_holds_scans(kernel.nest) and can_keep_order(kernel.nest)):
        return math.inf
    tensors = [value.type for value in (*kernel.args, *kernel.outputs) if isinstance(value.type, TensorType)]
    size = sum(kernel.nest.hint(tensor.numel) * tensor.dtype.itemsize for tensor in tensors)
    launches = _typical(kernel, target)
    delayed = any(_waits_for_statistics(stage) for launch in launches for stage in launch)
    return launches_us(launches, size) * (DELAYED if delayed else 1)


def _waits_for_statistics(stage: Stage) -> bool:
    """Whether a loop that streams a matrix through tensor cores must wait for a reduction, such as a norm's."""
    looped = {axis for axis, tiling in stage.plan.tilings if tiling.loop}
    streamed = [node for node in stage.part.accumulations if is_product(node) and looped.intersection(node.axes)]
    before = [node for node in reachable(arg for node in streamed for arg in node.args) if node.op == "reduce"]
    return bool(stage.plan.cores and before) and not any(map(is_product, before))


def estimate_us(module: Module, function: Function) -> float:
    if is_scheduled(function):
        return module.target.launch_us
    return kernel_us(Kernel.read(function, module.symbols), module.target)


def shares_launch(kernel: Kernel, target: Target) -> bool:
    """Whether the kernel is one launch of ordinary programs, which others can run beside."""
    launches = _typical(kernel, target)
    scans = any(node.op == "scan" for node in kernel.nest.nodes())
    ordinary = (stage.plan.warps <= MOST_SHARED_WARPS and not stage.plan.teams for stage in launches[0])
    return not scans and len(launches) == 1 and all(ordinary)
