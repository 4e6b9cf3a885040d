"""Turns a kernel's ops into instructions, once, so that running them decides nothing."""

import numpy as np

from braze.dialects.mlir.lowered import MEET, PREFETCH, START_NEXT, WAIT
from braze.runtime.devices.simulator.checks.errors import DeviceAssertion, Site, UnsupportedKernel
from braze.runtime.devices.simulator.checks.races import AccessKind
from braze.runtime.devices.simulator.formats import Array, is_float
from braze.runtime.devices.simulator.interpreter.accesses import Effect, access_of, meeting, memory_effect
from braze.runtime.devices.simulator.interpreter.analysis import captures, pointer_origins, uses
from braze.runtime.devices.simulator.interpreter.control import REGION_OPS, Instruction, TranslatedBlock
from braze.runtime.devices.simulator.interpreter.launch import Lockstep, MemoryOp
from braze.runtime.devices.simulator.interpreter.reader import TtirBlock, TtirFunction, TtirOp
from braze.runtime.devices.simulator.interpreter.values import value_function


class Translation:
    def __init__(self, kernel: TtirFunction) -> None:
        self._name = kernel.name
        self._origins = pointer_origins(kernel.body)
        self.memory_ops: list[MemoryOp] = []
        self.meets = False
        self.code = self._block(kernel.body)

    def _block(self, block: TtirBlock) -> TranslatedBlock:
        captured, yielded = captures(block), [value.slot for value in block.yielded]
        live = captured | set(yielded)
        instructions = []
        for op in reversed(block.ops):
            site = Site(self._name, str(op))
            operands, results = [value.slot for value in op.operands], [value.slot for value in op.results]
            if "tt.divisibility" in op.attributes:
                instructions.append(Instruction(_claim(op, site), True, results, [], []))
                live.update(results)
            effect = self._effect(op, site, result_is_used=not live.isdisjoint(results))
            used = uses(op)
            last_uses = [*(used | set(results)) - live]
            instructions.append(Instruction(effect or value_function(op), bool(effect), operands, results, last_uses))
            live |= used
        return TranslatedBlock([value.slot for value in block.arguments], instructions[::-1], yielded, captured)

    def _effect(self, op: TtirOp, site: Site, result_is_used: bool) -> Effect | None:
        """The function of an op that needs more than its operands."""
        if access := access_of(op):
            pointer = op.operands[0]
            self.memory_ops.append(MemoryOp(site, access, pointer.type.element, sorted(self._origins[pointer.slot])))
            return memory_effect(op, self.memory_ops[-1], result_is_used)
        if op.name in REGION_OPS:
            regions = [self._block(region) for region in op.regions]
            if op.name.startswith("tt.") and any(instruction.is_effect for instruction in regions[0].instructions):
                raise UnsupportedKernel(f"the combiner of {op} may hold only elementwise ops")
            return REGION_OPS[op.name](op, site, *regions)
        if op.name == "tt.get_program_id":
            if op.attributes["axis"] != 0:
                raise UnsupportedKernel(f"{op} reads an axis other than x")
            return lambda frame: [frame.programs.astype(np.int32)]
        if op.name == "tt.assert":
            return _assertion(op, site)
        if op.attributes.get("asm_string") == MEET:
            self.meets = True
            self.memory_ops.append(MemoryOp(site, AccessKind.ATOMIC, "i32", sorted(self._origins[op.operands[0].slot])))
            return meeting(self.memory_ops[-1])
        if op.attributes.get("asm_string") in (PREFETCH, START_NEXT, WAIT):
            # Launches are interpreted one after another. `check_overlaps` proves that they may overlap.
            return lambda frame, *operands: [np.zeros(1, np.int32)]
        return _barrier if op.name == "gpu.barrier" else None


def _barrier(frame: Lockstep) -> list[Array]:
    frame.launch.ordering.barrier(frame.programs)
    return []


def _assertion(op: TtirOp, site: Site) -> Effect:
    def check(frame: Lockstep, condition: Array) -> list[Array]:
        if not condition.all():
            error = DeviceAssertion(op.attributes["message"])
            program = frame.programs[condition.reshape(len(condition), -1).all(axis=1).argmin()]
            error.add_note(f"kernel {site.kernel}, program {program}, {site.op}")
            raise error
        return []

    return check


def _claim(op: TtirOp, site: Site) -> Effect:
    types = [result.type for result in op.results]
    if len(types) != 1 or types[0].shape or types[0].is_pointer or is_float(types[0].element):
        raise UnsupportedKernel(f"tt.divisibility on {op} cannot be checked: its result is not one scalar integer")
    divisor = np.int64(np.ravel(op.attributes["tt.divisibility"])[0])

    def check(frame: Lockstep, value: Array) -> list[Array]:
        if (false := value % divisor != 0).any():
            row = false.argmax()
            raise site.fault(frame.programs[row], f"false divisibility claim: {value[row]} by {divisor}")
        return []

    return check
