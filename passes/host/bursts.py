"""Finds the runs of steps to replay, in a program that is not replayed whole."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from braze.dialects.graph import Module, Op, Value
from braze.dialects.ops.callees import callee
from braze.dialects.ops.host import NAMING, bursts_of, is_bufferized, may_burst, read_values, stream_count, type_of
from braze.dialects.target import Cpu
from braze.passes.base import Pass
from braze.passes.host.capture import (
    HOST_MARGIN,
    MOST_BYTES,
    REPLAY_US,
    Costs,
    is_elsewhere,
    is_step,
    is_variable,
    obstacles,
)
from braze.passes.host.footprint import Sizes, footprint

# Bursts hold no buffers, only a library's workspace. Where that is small beside the program's memory, they allow for a
# host this much slower than the model's. GPT-2's training graphs, at ratios of 5 and 5.5, take 20.8 ms without bursts
# on an H200's host, and 16.9 with them.
SLOWEST_HOST = 8
# A burst must save the host this many times what it takes to launch.
LEAST_GAIN = 2
# What a burst may add to the peak: the least that torch's allocator reserves at a time.
SPARE_BYTES = 2 << 20
# A library that takes no buffers has its results copied to them. So much takes the device as long as a small kernel.
MOST_COPIED_BYTES = 2 << 20
# One buffer that moves keeps a whole burst from replaying, and the device waits while the host allocates for it.
MOST_STEPS = 48


def _joiners(module: Module, refused: set[Op]) -> set[Op]:
    """The ops that may stand in a burst, or round one."""
    read, sizes = read_values(module.main), Sizes(module)

    def copied_bytes(op: Op) -> int:
        is_copied = op.name == "host.call" and not callee(op.attrs["target"]).takes_buffers
        return sum(sizes.estimate(type_of(value)) for value in op.results) if is_copied else 0

    def may_join(op: Op) -> bool:
        if op.name == "host.alloc":
            return not is_elsewhere(op.result)
        if op.name in (*NAMING, "host.release"):
            return True
        return is_step(op) and may_burst(op, read) and op not in refused and copied_bytes(op) <= MOST_COPIED_BYTES

    return set(filter(may_join, module.main.ops))


def _donated_bytes(module: Module) -> dict[Value, int]:
    main, sizes = module.main, Sizes(module)
    return {main.args[at]: sizes.estimate(type_of(main.args[at])) for at in main.attrs.get("braze.donated", ())}


def _changes(module: Module) -> list[int]:
    """The bytes that each op takes from the allocator. A donated input goes back to it when it is released."""
    main, sizes = module.main, Sizes(module)
    changes = [0] * len(main.ops)
    for block in footprint(module, sizes).blocks:
        changes[block.tenants[0][0]] += block.bytes
        if block.end is not None:
            changes[block.end] -= block.bytes
    donated = _donated_bytes(module)
    for at, op in enumerate(main.ops):
        if op.name in ("host.input", "host.reuse") and op.operands[0] in donated:
            donated[op.result] = donated[op.operands[0]]
        elif op.name == "host.release":
            changes[at] -= donated.get(op.operands[0], 0)
    return changes


def _runs(module: Module, refused: set[Op]) -> Iterator[list[Op]]:
    """All the ops, in runs. One that has several may hold all its buffers at once, within the program's peak."""
    changes, joiners = _changes(module), _joiners(module, refused)
    room = SPARE_BYTES + max(0, *itertools.accumulate(changes))
    run: list[Op] = []
    held = hoarded = steps = 0
    for op, change in zip(module.main.ops, changes, strict=True):
        if op not in joiners or hoarded + max(change, 0) > room:
            yield run
            run, hoarded, steps = [], held, 0
        run.append(op)
        held, hoarded, steps = held + change, hoarded + max(change, 0), steps + is_step(op)
        if op not in joiners or steps == MOST_STEPS:
            yield run
            run, hoarded, steps = [], held, 0
    yield run


@dataclass(frozen=True)
class MarkBursts(Pass):
    """In a program that cannot be captured whole, or would not repay that, number the runs of steps to replay.

    A burst is launches and library calls, with its allocations before it and its releases after. Its calls' results are
    allocated before it too. So its graph holds only scratch, and it ends where it would raise the program's peak. With
    `when` at `auto`, only a program that the host may hold up gets any.

        host.launch(%a, %b)                    %c = host.alloc
        host.release(%a)                       host.launch(%a, %b) {burst = 0}
        %c = host.alloc              ->        host.launch(%b, %c) {burst = 0}
        host.launch(%b, %c)                    host.release(%a)
        host.call(%c) {target = "my.op"}       host.call(%c) {target = "my.op"}
    """

    name = "mark-bursts"

    when: Literal["auto", "always", "never"] = "auto"

    def run(self, module: Module) -> None:
        main = module.main
        if self.when == "never" or not is_bufferized(main) or isinstance(module.target, Cpu):
            return
        if stream_count(main) > 1 or bursts_of(main):
            return
        costs = Costs(module)
        is_large = costs.is_too_large() or sum(_donated_bytes(module).values()) > MOST_BYTES
        if self.when == "auto" and costs.is_bound_by_device(SLOWEST_HOST if is_large else HOST_MARGIN):
            return
        refused = {op for op, _ in obstacles(module)}
        if not refused and (self.when == "always" or not (costs.is_too_large() or costs.is_bound_by_device())):
            return
        ops, numbers = [], itertools.count()
        for run in _runs(module, refused):
            steps = list(filter(is_step, run))
            # Patching a launch costs as much as making it.
            saved = sum(costs.host_us(op) for op in steps if not any(map(is_variable, op.operands)))
            if len(steps) > 1 and saved >= LEAST_GAIN * REPLAY_US:
                number = next(numbers)
                for op in steps:
                    op.attrs["burst"] = number
                run.sort(key=lambda op: {"host.alloc": -1, "host.release": 1}.get(op.name, 0))
            ops += run
        main.ops = ops
