"""Proves that a host program does, on its streams and with its early starts, what its steps would do one at a time.

It shares no analysis with the passes.
"""

from collections import defaultdict
from dataclasses import dataclass

from braze.dialects.algebra.facts import Facts
from braze.dialects.graph import Module, Op, Value
from braze.dialects.ops.callees import callee
from braze.dialects.ops.definitions import require
from braze.dialects.ops.host import stream_count, stream_of, type_of
from braze.dialects.ops.loop import extents
from braze.dialects.types import TensorType

# A set of steps, with a bit for each position in the program.
Steps = int
# Stands for all that the caller queued before the call.
CALLER: Steps = 1


@dataclass(eq=False)
class _Memory:
    # The stream that the allocator will hand it to once it is released.
    home: int
    # Its writers, and the work that may have used it before it was allocated.
    writes: Steps
    reads: Steps = 0


def check_streams(module: Module) -> None:
    """Raise `IRError` at the first op that could overtake one that it must follow."""
    if stream_count(module.main) == 1:
        return
    finished: dict[int, Steps] = defaultdict(int, {0: CALLER})
    events: dict[int, Steps] = {}
    memory = {value: [_Memory(0, CALLER)] for value in module.main.args}
    steps = CALLER
    last = defaultdict(int, {stream_of(op): at for at, op in enumerate(module.main.ops, 1) if _works(op)})
    for at, op in enumerate(module.main.ops[:-1], 1):
        stream = stream_of(op)
        if op.name == "host.record":
            events[op.attrs["event"]] = finished[stream]
        elif op.name == "host.wait":
            finished[stream] |= events[op.attrs["event"]]
        elif op.name == "host.alloc":
            memory[op.result] = [_Memory(stream, finished[stream])]
        elif op.name == "host.release":
            for block in memory[op.operands[0]][:1]:
                safe = not (block.reads | block.writes) & ~finished[block.home]
                joined = at > last[block.home] and not (block.reads | block.writes) & ~finished[0]
                require(op, safe or joined, "returns memory to the allocator while another stream may be using it")
        elif _works(op):
            require(op, finished[stream] & CALLER, "is on a stream that has not forked from the caller's")
            _access(module, op, memory, finished[stream], 1 << at)
            finished[stream] |= 1 << at
            steps |= 1 << at
        else:
            shared = memory[op.operands[0]] if op.operands and op.name != "host.call" else []
            memory.update(dict.fromkeys(op.results, shared))
    require(module.main.ops[-1], not steps & ~finished[0], "is reached before every stream has joined the caller's")


def check_overlaps(module: Module) -> None:
    """Raise `IRError` at the first launch that could read a tensor, before it waits, while that is being written.

    Memory that no step writes is safe, once a kernel that reads nothing early has waited for all work from outside.
    """
    owner = {value: value for value in module.main.args}
    written, facts = set[Value](), Facts(module.symbols)
    for op in module.main.ops:
        if op.name in ("host.input", "host.view", "host.reuse"):
            owner[op.result] = owner.get(op.operands[0], op.operands[0])
        elif op.name in ("host.launch", "host.call"):
            written.update(owner.get(op.operands[at], op.operands[at]) for at in _written(module, op))
    gated: set[int] = set()
    for op in filter(_works, module.main.ops):
        if op.name == "host.call":
            gated = gated if op.attrs["kind"] == "library" and not callee(op.attrs["target"]).is_foreign else set()
        elif not (early := module.kernels[op.attrs["kernel"]].attrs.get("loop.early")):
            if all(facts.nonnegative(extent - 1) for extent in extents(module.kernels[op.attrs["kernel"]])):
                gated.add(stream_of(op))
        else:
            require(op, stream_of(op) in gated, "may start before work from outside the program has ended")
            for at in early:
                memory = owner.get(op.operands[at])
                safe = memory is not None and memory.op is None and memory not in written
                require(op, safe, f"may read operand {at} early, while a step before it still writes it")


def _written(module: Module, op: Op) -> set[int]:
    if op.name == "host.launch":
        return set(range(len(module.kernels[op.attrs["kernel"]].args), len(op.operands)))
    return {len(op.operands) - 1} if op.attrs.get("out") else set(op.attrs.get("writes", ()))


def _works(op: Op) -> bool:
    """Whether it is a launch, or a call with a tensor on the device."""
    types = map(type_of, (*op.operands, *op.results)) if op.name in ("host.launch", "host.call") else ()
    return any(isinstance(type, TensorType) and type.device is None for type in types)


def _access(module: Module, op: Op, memory: dict[Value, list[_Memory]], finished: Steps, step: Steps) -> None:
    written = _written(module, op)
    for at, value in enumerate(op.operands):
        for block in memory[value]:
            require(op, not block.writes & ~(finished | step), f"may use operand {at} before another stream writes it")
            if at in written:
                require(
                    op, not block.reads & ~(finished | step), f"may write operand {at} while another stream reads it"
                )
                block.writes |= step
            else:
                block.reads |= step
    memory.update((value, [_Memory(stream_of(op), step)]) for value in op.results)
    for result, operand in op.attrs.get("aliases", ()):
        memory[op.results[result]] += memory[op.operands[operand]]
