"""Loads, stores, atomics and meetings."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from braze.runtime.devices.simulator.checks.errors import UnsupportedKernel
from braze.runtime.devices.simulator.checks.races import AccessKind
from braze.runtime.devices.simulator.formats import Array, decode, encode, garbage
from braze.runtime.devices.simulator.interpreter.launch import Lockstep, MemoryOp
from braze.runtime.devices.simulator.interpreter.mathlib import Function
from braze.runtime.devices.simulator.interpreter.reader import TtirOp
from braze.runtime.devices.simulator.interpreter.values import expand, unsigned

Effect = Callable[..., Sequence[Array]]  # takes the frame, then the operands

# The numbers of Triton's RMWOp, MemSemantic and MemSyncScope.
_AND, _OR, _XOR, _ADD, _FADD, _MAX, _MIN, _UMAX, _UMIN, _EXCHANGE = range(1, 11)
_ACQUIRE, _RELEASE, _ACQUIRE_RELEASE = 2, 3, 4
_PROGRAM_SCOPE = 2

_UPDATES: dict[int, Function] = {
    _AND: np.bitwise_and,
    _OR: np.bitwise_or,
    _XOR: np.bitwise_xor,
    _ADD: np.add,
    _FADD: np.add,
    _MAX: np.maximum,
    _MIN: np.minimum,
    _UMAX: lambda old, new: np.where(unsigned(old) > unsigned(new), old, new),
    _UMIN: lambda old, new: np.where(unsigned(old) < unsigned(new), old, new),
    _EXCHANGE: lambda old, new: new,
}


def access_of(op: TtirOp) -> AccessKind | None:
    if op.name == "tt.store":
        return AccessKind.SCATTER if "braze.unordered" in op.attributes else AccessKind.STORE
    return {"tt.load": AccessKind.LOAD, "tt.atomic_rmw": AccessKind.ATOMIC}.get(op.name)


def memory_effect(op: TtirOp, memory_op: MemoryOp, result_is_used: bool) -> Effect:
    if memory_op.element == "i1":
        raise UnsupportedKernel(f"{op} accesses i1, on which Triton aborts: use i8")
    if memory_op.access is AccessKind.LOAD:
        return _load(op, memory_op)
    return _atomic(op, memory_op, result_is_used) if memory_op.access is AccessKind.ATOMIC else _store(op, memory_op)


def _load(op: TtirOp, memory_op: MemoryOp) -> Effect:
    axes = [1] * len(op.results[0].type.shape)
    undefined = garbage(memory_op.element).reshape(1, *axes)

    def load(frame: Lockstep, pointers: Array, mask: Array | None = None, other: Array = undefined) -> list[Array]:
        launch, programs = frame.launch, frame.programs
        # Lanes that share an address read it once, and so do programs, unless one of them might be in a race.
        watched = any(launch.arguments[position].memory in launch.detectors for position in memory_op.origins)
        shape = (len(programs), *pointers.shape[1:]) if watched else pointers.shape
        if mask is not None:
            shape = tuple(map(max, shape, mask.shape, other.shape))
        stamps = launch.ordering.stamps(programs)
        result = other
        for lanes in launch.lanes(memory_op, programs, expand(pointers, shape), mask):
            lanes.check_races(stamps)
            lanes.check_written()
            result = lanes.place(lanes.elements.values.take(lanes.indices), result)
        return [result]

    return load


def _store(op: TtirOp, memory_op: MemoryOp) -> Effect:
    tile = op.operands[0].type.shape

    def store(frame: Lockstep, pointers: Array, values: Array, mask: Array | None = None) -> list[Array]:
        launch, programs = frame.launch, frame.programs
        stamps = launch.ordering.stamps(programs)
        for lanes in launch.lanes(memory_op, programs, expand(pointers, (len(programs), *tile)), mask):
            lanes.check_races(stamps)
            lanes.elements.values[lanes.indices] = lanes.pick(values)
            lanes.elements.mark_written(lanes.indices)
        return []

    return store


def _atomic(op: TtirOp, memory_op: MemoryOp, result_is_used: bool) -> Effect:
    tile, element = op.operands[0].type.shape, memory_op.element
    kind, semantic = op.attributes["atomic_rmw_op"], op.attributes["sem"]
    if kind not in _UPDATES:
        raise UnsupportedKernel(f"unsupported atomic_rmw_op {kind} in {op}")
    update = _add_bf16 if (kind, element) == (_FADD, "bf16") else _UPDATES[kind]
    # Each lane of a wider tile orders only the thread that holds it, which says nothing about the program.
    orders = math.prod(tile) == 1 and op.attributes["scope"] != _PROGRAM_SCOPE
    acquire = orders and semantic in (_ACQUIRE, _ACQUIRE_RELEASE)
    release = orders and semantic in (_RELEASE, _ACQUIRE_RELEASE)
    undefined = garbage(element).reshape(1, *[1] * len(tile))

    def atomic(frame: Lockstep, pointers: Array, values: Array, mask: Array | None = None) -> list[Array]:
        launch, programs = frame.launch, frame.programs
        stamps = launch.ordering.stamps(programs)
        result = undefined
        for lanes in launch.lanes(memory_op, programs, expand(pointers, (len(programs), *tile)), mask):
            if acquire or release:
                for index, stamp in zip(lanes.indices.tolist(), lanes.per_lane(stamps).tolist(), strict=True):
                    launch.ordering.arrive((lanes.elements, index), stamp, acquire=acquire, release=release)
            lanes.check_races(stamps)
            if result_is_used or kind != _EXCHANGE:
                lanes.check_written()
            if not result_is_used and isinstance(update, np.ufunc):
                update.at(lanes.elements.values, lanes.indices, lanes.pick(values))
            else:
                old = _update_in_turn(update, lanes.elements.values, lanes.indices, lanes.pick(values))
                result = lanes.place(old, result)
            lanes.elements.mark_written(lanes.indices)
        return [result]

    return atomic


def meeting(memory_op: MemoryOp) -> Effect:
    """All who meet must come in one step, as they do when a whole launch runs in lockstep."""

    def meet(frame: Lockstep, pointers: Array, count: Array, _: Array) -> list[Array]:
        launch, programs = frame.launch, frame.programs
        stamps = launch.ordering.stamps(programs)
        for lanes in launch.lanes(memory_op, programs, expand(pointers, (len(programs),)), None):
            lanes.check_written()
            come = np.bincount(lanes.indices)[lanes.indices] + lanes.elements.values[lanes.indices]
            if (wrong := come != count).any():
                at = wrong.argmax()
                raise memory_op.site.fault(programs[at], f"{come[at]} programs come to a meeting of {count[0]}")
            arrivals = list(zip(lanes.indices.tolist(), lanes.per_lane(stamps).tolist(), strict=True))
            for waits in (False, True):
                for index, stamp in arrivals:
                    launch.ordering.arrive((lanes.elements, index), stamp, acquire=waits, release=not waits)
        return [np.zeros(1, np.int32)]

    return meet


def _add_bf16(old: Array, new: Array) -> Array:
    return encode(decode(old, "bf16") + decode(new, "bf16"), "bf16")


def _update_in_turn(update: Function, memory: Array, indices: Array, values: Array) -> Array:
    """Returns what each lane found. Round n updates every address on behalf of the nth lane that names it."""
    order = np.argsort(indices, kind="stable")
    _, heads, counts = np.unique(indices[order], return_index=True, return_counts=True)
    old = np.empty_like(values)
    for turn in range(counts.max()):
        lanes = order[heads[counts > turn] + turn]
        found = old[lanes] = memory[indices[lanes]]
        memory[indices[lanes]] = update(found, values[lanes])
    return old
