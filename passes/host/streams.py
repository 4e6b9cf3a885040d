"""Spreads independent steps over streams, with events where one needs another."""

import functools
import itertools
from collections import defaultdict
from dataclasses import dataclass

from braze.dialects.graph import Module, Op, Value
from braze.dialects.ops.host import MOST_STREAMS, is_bufferized, stream_count
from braze.dialects.target import Cpu
from braze.passes.base import Pass
from braze.passes.host.aliasing import Aliasing, written_operands
from braze.passes.host.capture import REPLAY_US, Costs, is_step, obstacle
from braze.passes.host.timeline import Clock, merged
from braze.passes.schedule.estimate import estimate_us

# What a library's kernel takes however little it does, and what an event between two streams adds. On an H200, eight
# small products take about 21 us in a row and 11 us side by side.
LIBRARY_US = 3.0
EVENT_US = 2.0
# The host's time in a replayed call for each output, and for each step of a graph that has branches.
OUTPUT_US = 2.0
BRANCHED_STEP_US = 0.5
# Streams must save this part of the time, since they hold more memory.
LEAST_GAIN = 0.1


@dataclass(frozen=True)
class AssignStreams(Pass):
    """Put steps that do not depend on each other on up to `streams` streams, where the cost model expects a gain.

    Stream 0 is the caller's. The others fork from it and join it, and a wait that other waits imply is left out. The
    host is too slow to keep two streams busy, so only a program that will be replayed gains. With `replayed`, that is
    any program that can be captured. The order of the ops stays one that is right for a single stream.

        host.call(%a)                 host.record {event = 0}
        host.call(%b)        ->       host.call(%a)
                                      host.wait {event = 0, stream = 1}
                                      host.call(%b) {stream = 1}
                                      host.record {event = 1, stream = 1}
                                      host.wait {event = 1}
    """

    name = "assign-streams"

    streams: int = 8
    replayed: bool = False

    def run(self, module: Module) -> None:
        main = module.main
        planned = stream_count(main) > 1 or any(op.name in ("host.reuse", "host.release") for op in main.ops)
        if self.streams < 2 or planned or not is_bufferized(main) or isinstance(module.target, Cpu):
            return
        costs = Costs(module)
        if obstacle(module) or (not self.replayed and costs.drawback()):
            return
        needs = _dependences(module)
        steps = list(needs)
        if all(earlier in needs[later] for earlier, later in itertools.pairwise(steps)):
            return
        kernel_us = functools.cache(lambda name: estimate_us(module, module.kernels[name]))
        loads = {at: costs.load_us(main.ops[at]) for at in steps}
        times = {
            at: kernel_us(main.ops[at].attrs["kernel"]) if main.ops[at].name == "host.launch" else LIBRARY_US + load
            for at, load in loads.items()
        }
        streams, end = _place(needs, times, min(self.streams, MOST_STREAMS))
        host = REPLAY_US + OUTPUT_US * len(main.returned)
        spread = max(end, sum(loads.values()), host + BRANCHED_STEP_US * len(steps))
        if spread <= (1 - LEAST_GAIN) * max(sum(times.values()), host):
            main.ops = _rewrite(main.ops, needs, streams)


def _dependences(module: Module) -> dict[int, set[int]]:
    """For the position of each step, those of the steps that must finish before it."""
    owners = Aliasing(module.main).owners
    writer: dict[Value, int] = {}
    readers: dict[Value, list[int]] = defaultdict(list)
    needs = {}
    for at, op in enumerate(module.main.ops):
        if is_step(op):
            read = {owner for value in op.operands for owner in owners[value]}
            written = {owner for value in written_operands(module, op) for owner in owners[value]} | {*op.results}
            # Whatever first touches a buffer gives it its stream.
            written |= {v for v in read if v not in writer and v.op and v.op.name == "host.alloc"}
            needs[at] = {writer[owner] for owner in read if owner in writer}
            needs[at].update(*(readers.pop(owner, ()) for owner in written))
            writer.update(dict.fromkeys(written, at))
            for owner in read - written:
                readers[owner].append(at)
    return needs


def _place(needs: dict[int, set[int]], times: dict[int, float], most: int) -> tuple[dict[int, int], float]:
    """Each step in turn takes the stream where it starts soonest. Returns the streams, and when the last step ends."""
    streams: dict[int, int] = {}
    ends: dict[int, float] = {}
    free, needed = [0.0], set().union(*needs.values())
    for at, earlier in needs.items():
        starts = [
            max([idle, *(ends[other] + EVENT_US * (streams[other] != stream) for other in earlier)])
            for stream, idle in enumerate(free + [EVENT_US] * (len(free) < most))
        ]
        if at not in needed:
            # Its stream will have to join the caller's.
            starts[1:] = [start + EVENT_US for start in starts[1:]]
        streams[at] = stream = starts.index(min(starts))
        ends[at] = starts[stream] + times[at]
        free[stream : stream + 1] = [ends[at]]
    return streams, max(free)


def _waits(needs: dict[int, set[int]], streams: dict[int, int], end: int) -> dict[int, list[int]]:
    """The steps that each step, and the end of the program, must wait for. -1 is the start of the program."""
    streams = {**streams, -1: 0, end: 0}
    clocks: dict[int, Clock] = {-1: {0: -1}}
    latest: dict[int, Clock] = {0: clocks[-1]}
    waits: dict[int, list[int]] = defaultdict(list)
    for at, earlier in {**needs, end: set(needs)}.items():
        clock = latest.get(streams[at], {})
        # Latest first, since a later step may imply an earlier one and never the reverse.
        for other in sorted(earlier | {-1}, reverse=True):
            if clock.get(streams[other], -2) < other:
                waits[at].append(other)
                clock = merged(clock, clocks[other])
        clocks[at] = latest[streams[at]] = {**clock, streams[at]: at}
    return waits


def _rewrite(ops: list[Op], needs: dict[int, set[int]], streams: dict[int, int]) -> list[Op]:
    def placed(stream: int) -> dict[str, int]:
        return {"stream": stream} if stream else {}

    end = max(streams) + 1
    waits = _waits(needs, streams, end)
    events = {at: number for number, at in enumerate(sorted(set().union(*waits.values())))}
    owners: dict[Value, Value] = {}
    for op in ops:
        if op.name == "host.alloc":
            owners[op.result] = op.result
        elif op.name == "host.view" and op.operands[0] in owners:
            owners[op.result] = owners[op.operands[0]]
    # Waits go before the allocations for a step, which are made on the stream of their first user.
    homes: dict[Value, int] = {}
    for at in streams:
        ops[at].attrs.update(placed(streams[at]))
        for value in ops[at].operands:
            if value in owners:
                homes.setdefault(owners[value], streams[at])
    rewritten = [Op("host.record", attrs={"event": events[-1]}, loc=ops[0].loc)] if -1 in events else []
    pending: list[Op] = []
    for at, op in enumerate(ops):
        if op.name == "host.alloc":
            op.attrs.update(placed(homes.get(op.result, 0)))
        if at < end and at not in streams:
            (rewritten if op.name == "host.input" else pending).append(op)
            continue
        stream = placed(streams.get(at, 0))
        rewritten += [Op("host.wait", attrs={"event": events[other], **stream}, loc=op.loc) for other in waits[at]]
        rewritten += [*pending, op]
        pending.clear()
        if at in events:
            rewritten.append(Op("host.record", attrs={"event": events[at], **stream}, loc=op.loc))
    return rewritten
