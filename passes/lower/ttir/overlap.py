"""Lowers a part of a kernel that starts early: what it fetches first, and then its wait for the kernel ahead."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator
from typing import NamedTuple

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Op, Value, walk
from braze.dialects.mlir.lowered import ALIGNMENT, PREFETCH, START_NEXT, WAIT
from braze.dialects.ops.loop import PROGRAM
from braze.dialects.types import DType
from braze.passes.lower.ttir.packed import widen_in_pairs
from braze.passes.lower.ttir.part import PartLowering

# What a thread holds in registers while it waits.
HELD_BYTES = 256
# What a program with a loop asks L2 for. A layer of 16 rows takes 2% longer with none, and 1% with twice.
PREFETCHED_BYTES = 32 << 10
_WRITES = ("tt.store", "tt.atomic_rmw")


class _Walked(NamedTuple):
    """What a loop reads of a tensor: `length` neighbours from `start`, for each point of the lanes in `start`."""

    tensor: Value
    start: Size
    length: Size


class EarlyPartLowering(PartLowering):
    def lower_early(self, early: Collection[Value], misaligned: Collection[Value]) -> list[Op]:
        """`early` are the tensors that it may read before it waits."""
        ops = self._part.regions[0].ops
        first = self._held([op for op in ops if _is_plain_load(op, early)])
        self._block(first)
        self._prefetch([run for op in ops for run in self._runs(op, set(early).difference(misaligned))])
        self._assembly(WAIT)
        self._assembly(START_NEXT)
        self._block([op for op in ops if op not in first])
        lowered = self._finished()
        if any(self._points(load.attrs["index"]) >= 2 * self._threads for load in first):
            widen_in_pairs(lowered)
        return _asserting_last(lowered)

    def _points(self, index: Size) -> int:
        return math.prod(self._tiles.sizes.get(name, 1) for name in expr.symbols(index))

    def _held(self, loads: list[Op]) -> list[Op]:
        """As many as fit, beginning with those that no other program makes."""
        held, room = [], HELD_BYTES * self._threads
        for load in sorted(loads, key=lambda load: PROGRAM not in expr.symbols(load.attrs["index"])):
            size = max(self._points(load.attrs["index"]) * load.result.dtype.itemsize, 4 * self._threads)
            if size <= room:
                held.append(load)
                room -= size
        return held

    def _trips(self, op: Op) -> Size | None:
        """Of a loop from 0, if no data decides them."""
        bounds = [value.op for value in op.operands[:2]] if op.name == "scf.for" else []
        values = [bound.attrs["value"] for bound in bounds if bound and bound.name == "loop.index"]
        known = len(values) == 2 and values[0] == 0 and expr.symbols(values[1]) <= self._indices.variables.keys()
        return values[1] if known else None

    def _runs(self, loop: Op, early: Collection[Value]) -> Iterator[_Walked]:
        """Where each trip goes on from the last, along a lane of neighbours."""
        if (trips := self._trips(loop)) is None:
            return
        starts: dict[tuple[Value, Size], dict[Size, int]] = defaultdict(dict)
        for load in loop.regions[0].ops:
            if _is_plain_load(load, early) and not load.attrs.get("mask"):
                step, index = expr.factor_out(load.attrs["index"], loop.attrs["loop.counter"])
                for lane, size in self._tiles.sizes.items():
                    stride, start = expr.factor_out(index, lane)
                    if stride == 1 and expr.symbols(start).isdisjoint((lane, loop.attrs["loop.counter"])):
                        starts[load.operands[0], step][start] = size
        for (tensor, step), sizes in starts.items():
            for start, size in sizes.items():
                if not (isinstance(step, int) and step > 0 and step % size == 0):
                    continue
                # The copies of an unrolled loop share a trip between them.
                if all(start + at in sizes for at in range(0, step, size)):
                    divisor = math.gcd(self._indices.facts.divisor(start), step) * tensor.dtype.itemsize
                    if divisor % ALIGNMENT == 0 and PROGRAM in expr.symbols(start):
                        yield _Walked(tensor, start, step * expr.maximum(trips, 0))

    def _prefetch(self, runs: list[_Walked]) -> None:
        most = PREFETCHED_BYTES // max(1, sum(self._points(run.start) for run in runs)) // ALIGNMENT * ALIGNMENT
        for tensor, start, length in runs if most else ():
            address = self._tiles.offset(self._values[tensor], self._indices.value(start))
            size = self._indices.value(expr.minimum(length, most // tensor.dtype.itemsize) * tensor.dtype.itemsize)
            numbers = self._ops.convert(size, DType.I32), self._ops.constant(self._points(start), DType.I32)
            self._assembly(PREFETCH, ",l,r,r", address, *numbers)


def _asserting_last(ops: list[Op]) -> list[Op]:
    """But before any store. An assertion is a call, and weights that are held across one take more registers."""
    end = next((at for at, op in enumerate(ops) if any(inner.name in _WRITES for inner in walk([op]))), len(ops))
    return [*sorted(ops[:end], key=lambda op: op.name == "tt.assert"), *ops[end:]]


def _is_plain_load(op: Op, tensors: Collection[Value]) -> bool:
    """From one of them, at an address that is not data."""
    return op.name == "loop.load" and len(op.operands) == 1 and op.operands[0] in tensors
