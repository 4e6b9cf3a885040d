"""Lets a kernel start while the step before it still runs: CUDA's programmatic dependent launch."""

from dataclasses import dataclass

from braze.dialects.algebra.facts import Facts
from braze.dialects.graph import Module, Op, walk
from braze.dialects.mlir.lowered import is_lowered
from braze.dialects.ops.host import is_bufferized, stream_of
from braze.dialects.ops.loop import extents
from braze.dialects.target import Gpu
from braze.dialects.types import TensorType
from braze.passes.base import Pass
from braze.passes.host.aliasing import Aliasing, is_foreign, written_inputs
from braze.passes.host.capture import Costs, is_elsewhere, is_step

# A kernel that starts early may crowd onto the processors that are free first. Longer ones lose more by that than they
# gain, unless they have weights to fetch for a product.
BRIEF_US = 6.0


def _gaining(module: Module, steps: list[Op]) -> set[str]:
    """The kernels that are brief or have a product, and that somewhere stand next to another such."""
    costs, names = Costs(module), [op.attrs.get("kernel") for op in steps]
    long = {name for name, op in zip(names, steps, strict=True) if name and costs.load_us(op) > BRIEF_US}
    late = {name for name in long if not any(op.name == "loop.contract" for op in walk(module.kernels[name].ops))}
    latest: dict[int, str | None] = {}
    found: set[str] = set()
    for name, op in zip(names, steps, strict=True):
        before, own = latest.get(stream_of(op)), None if name in late else name
        found.update((before, own) if before and own else ())
        latest[stream_of(op)] = own
    return found


@dataclass(frozen=True)
class OverlapLaunches(Pass):
    """On sm_90 and later, let a kernel start before the one ahead of it ends, and fetch its weights meanwhile.

    It then waits for that one itself. Before it does, it may read the arguments in `loop.early`: inputs that no step
    writes. Work from before the call may still be writing those, and so may a call outside torch's libraries. So the
    first kernel after either is a gate: it reads nothing early, and nothing after it starts until it has waited.

        func @first(%x)                    func @first(%x) {loop.waits}
        func @second(%y, %weight)    ->    func @second(%y, %weight) {loop.waits, loop.early = [1]}
    """

    name = "overlap-launches"

    def run(self, module: Module) -> None:
        main, target = module.main, module.target
        if not (isinstance(target, Gpu) and target.overlaps_launches and is_bufferized(main)):
            return
        steps = list(filter(is_step, main.ops))
        if any(is_elsewhere(value) for op in steps if op.name == "host.launch" for value in op.operands):
            return
        if any(is_lowered(kernel) or "loop.waits" in kernel.attrs for kernel in module.kernels.values()):
            return
        place, facts, gaining = Aliasing(main).place, Facts(module.symbols), _gaining(module, steps)
        written = {main.args[at] for at in written_inputs(module)}
        inputs = (op for op in main.ops if op.name == "host.input" and isinstance(op.operands[0].type, TensorType))
        constant = {op.result for op in inputs if op.operands[0] not in written}
        early: dict[str, set[int]] = {}
        gated: set[int] = set()
        for op in steps:
            if op.name == "host.call":
                gated = gated if op.attrs["kind"] == "library" and not is_foreign(op) else set()
                continue
            own = {at for at, value in enumerate(op.operands) if place[value].base in constant}
            name, is_gate = op.attrs["kernel"], stream_of(op) not in gated
            early[name] = set() if is_gate else early.get(name, own) & own
            # A launch with no programs is left out.
            if is_gate and all(facts.nonnegative(extent - 1) for extent in extents(module.kernels[name])):
                gated.add(stream_of(op))
        for name in gaining:
            module.kernels[name].attrs["loop.waits"] = True
            if early[name]:
                module.kernels[name].attrs["loop.early"] = tuple(sorted(early[name]))
