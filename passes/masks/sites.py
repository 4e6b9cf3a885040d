"""Finds the ops that apply a mask to a value which is never stored."""

import math
from collections.abc import Container
from typing import NamedTuple

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Module, Op, Value
from braze.dialects.ops.elementwise import ELEMENTWISE
from braze.dialects.ops.tensor import CONTRACT
from braze.dialects.types import DType
from braze.passes.fusion.products import users_of
from braze.passes.fusion.storage import COMPUTED, is_computed
from braze.passes.masks.blocks import Blocks, Interval
from braze.passes.masks.writer import TensorWriter

# A number from here down may be meant to hide. It is -1e4, as bf16 rounds it.
HIDING = -9984.0
# A mask is worth reading ahead from this length.
LEAST_LENGTH = 192
# How far a mask is followed back, to see what it is made of.
MOST_STEPS = 64


class MaskSite(NamedTuple):
    """An op that gives `fill` in the place of `source`, where `mask` says so. `kind` says how it does."""

    op: Op
    source: Value
    mask: Value
    # "shows" and "hides" are the two polarities of a selection.
    kind: str
    fill: float
    # The mask's shape at the op's rank, with 1 wherever it does not vary.
    shape: tuple[Size, ...]

    @property
    def key(self) -> tuple[object, ...]:
        return self.mask, self.kind, self.op.result.tensor.shape

    def judged(self, blocks: Blocks) -> Interval | None:
        """Whether each block must show its scores, and whether it may."""
        if self.kind not in ("shows", "hides"):
            return None
        own = blocks.interval(self.mask, blocks.index[-len(self.mask.tensor.shape) :])
        return blocks.logic("not", [own]) if own and self.kind == "hides" else own


def constant_of(value: Value) -> float:
    """NaN if it is none."""
    while value.op and value.op.name in ("braze.view", "braze.convert") and value.dtype.is_float:
        value = value.op.operands[0]
    return value.op.attrs["value"] if value.op and value.op.name == "braze.constant" else math.nan


def _named(indices: tuple[Size, ...], rank: int) -> set[int]:
    names = frozenset().union(*map(expr.symbols, indices))
    return {dim - rank for dim in range(rank) if f"d{dim}" in names}


class Sites:
    """`large` has the values that no kernel stores. Dimensions are counted from the last."""

    def __init__(self, module: Module, large: Container[Value]) -> None:
        self.module, self.large, self.users = module, large, users_of(module)
        # For each value that needs no product's result, the dimensions along which it may vary.
        self.varying = {value: self._stored(value) for value in module.main.args}
        for op in module.main.ops:
            if all(value in self.varying for value in op.operands) and not any(value in large for value in op.results):
                self.varying |= {value: self._varying(op, value) for value in op.results}

    @staticmethod
    def _stored(value: Value) -> set[int]:
        shape, strides = (getattr(value.type, name, ()) for name in ("shape", "strides"))
        return {dim for dim in range(-len(shape), 0) if shape[dim] != 1 and strides[dim] != 0}

    def _varying(self, op: Op, value: Value) -> set[int]:
        name, own = op.name.removeprefix("braze."), self._stored(value)
        if name in ELEMENTWISE or name == "constant":
            return own & set().union(*(self.varying[operand] for operand in op.operands))
        if name == "iota":
            return own & _named((op.attrs["value"],), len(value.tensor.shape))
        if name in ("view", "gather"):
            source, *indices = (self.varying[operand] for operand in op.operands)
            return own & _named(tuple(op.attrs["index"][dim] for dim in source), len(value.tensor.shape)).union(
                *indices
            )
        return own

    def _added_fill(self, mask: Value) -> float:
        """NaN for a bias of ordinary arithmetic, which is not worth reading ahead. A given one may hold anything."""
        numbers = [-abs(number) for value in self._ancestry(mask) if -abs(number := constant_of(value)) <= HIDING]
        return max(numbers, default=math.nan if is_computed(self._copied(mask)) else -math.inf)

    @staticmethod
    def _copied(value: Value) -> Value:
        while value.op and value.op.name in ("braze.view", "braze.convert"):
            value = value.op.operands[0]
        return value

    @staticmethod
    def _ancestry(value: Value) -> list[Value]:
        found = [value]
        for each in found:
            if each.op and each.op.name in COMPUTED and len(found) < MOST_STEPS:
                found += [operand for operand in each.op.operands if operand not in found]
        return found

    def site(self, op: Op) -> MaskSite | None:
        sources = [value for value in op.operands if value in self.large]
        if op.name not in ("braze.select", "braze.add", "braze.mul") or len(sources) != 1:
            return None
        (source,), shape = sources, op.result.tensor.shape
        mask, *rest = (value for value in op.operands if value is not source)
        if mask not in self.varying or not self.varying[mask] or len(shape) < 2 or source.tensor.shape != shape:
            return None
        if op.name == "braze.select":
            kind, fill = "shows" if source is op.operands[1] else "hides", constant_of(rest[0])
        elif len(shape) > 3 and -3 in self.varying[mask]:
            # What differs from head to head is a bias.
            return None
        elif op.name == "braze.add":
            kind, fill = "added", self._added_fill(mask)
        else:
            kind, fill = "multiplied", 0 if any(x.dtype is DType.BOOL for x in self._ancestry(mask)) else math.nan
        if not (fill == 0 or fill <= HIDING):
            return None
        own = tuple(shape[dim] if dim in self.varying[mask] else 1 for dim in range(-len(shape), 0))
        return MaskSite(op, source, mask, kind, fill, own)

    def is_tabled(self, site: MaskSite) -> bool:
        own = site.judged(Blocks(TensorWriter(self.module.symbols), self.varying, site.op.result.tensor.shape))
        return own is not None and own.is_tabled

    def summed(self, root: Value) -> list[int]:
        """Those of its last two dimensions along which something is summed later, and that are long."""

        def is_summed(value: Value, dims: set[int]) -> bool:
            pending, seen = [(value, dims)], {value}
            for value, dims in pending:
                for op in self.users[value]:
                    rank = len(value.tensor.shape)
                    depths = {dim for dim, operand in zip((-1, -2), op.operands, strict=False) if operand is value}
                    if dims & (depths if op.name == CONTRACT else {dim - rank for dim in op.attrs.get("dims", ())}):
                        return True
                    if op.results and op.result in self.large and op.result not in seen:
                        index, own = op.attrs.get("index"), len(op.result.tensor.shape)
                        pending.append((op.result, _named(tuple(index[dim] for dim in dims), own) if index else dims))
                        seen.add(op.result)
            return False

        shape = root.tensor.shape
        long = [dim for dim in (-1, -2) if not isinstance(size := shape[dim], int) or size >= LEAST_LENGTH]
        return [dim for dim in long if is_summed(root, {dim})]
