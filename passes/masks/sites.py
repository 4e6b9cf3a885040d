"""Finds the masks on the way from a product to a power or to the next product, where they leave terms of zero."""

import math
from collections.abc import Container
from typing import NamedTuple

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Module, Op, Value
from braze.dialects.ops.elementwise import ELEMENTWISE
from braze.dialects.ops.tensor import CONTRACT, coordinates
from braze.dialects.types import DType
from braze.passes.fusion.products import POWERS, elements, users_of
from braze.passes.fusion.storage import COMPUTED, is_computed
from braze.passes.typical import hint

# This far below its row's other scores, a score has no weight, unless some score is nearly as large.
HUGE, LEAST_SCALE = 2.0**120, 2.0**-10
# A mask is worth reading ahead if the scores have this many times its elements, and a row has this many.
LEAST_SHARING, LEAST_LENGTH = 2, 192
# How far a mask is followed back, to see what it is made of.
MOST_STEPS = 64

_KEEPS_ZERO = ("braze.mul", "braze.neg")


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


class Chain(NamedTuple):
    """Masks that apply one after another, the last first. Together they leave `fill`, or what is as good.

    An added mask hides from `level` down. `across` is the dimension that a softmax then runs along, if one does.
    """

    sites: tuple[MaskSite, ...]
    fill: float
    level: float
    across: int | None


def _constant(value: Value) -> float:
    """NaN if it is none."""
    while value.op and value.op.name in ("braze.view", "braze.convert") and value.dtype.is_float:
        value = value.op.operands[0]
    return value.op.attrs["value"] if value.op and value.op.name == "braze.constant" else math.nan


def _named(indices: tuple[Size, ...], rank: int) -> set[int]:
    names = frozenset().union(*map(expr.symbols, indices))
    return {dim - rank for dim in range(rank) if f"d{dim}" in names}


def _keeps_matrices(view: Op) -> bool:
    source, result = view.operands[0].tensor.shape, view.result.tensor.shape
    same = source[-2:] == result[-2:] and tuple(view.attrs["index"][-2:]) == coordinates(len(result))[-2:]
    return same and expr.product(source) == expr.product(result)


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

    def _may_hide(self, mask: Value, by_huge: bool) -> bool:
        """Whether it is given, or made by choosing. A bias of ordinary arithmetic is not worth reading ahead."""
        if not by_huge:
            return mask.op is not None and any(value.dtype is DType.BOOL for value in self._ancestry(mask))
        return not is_computed(self._copied(mask)) or any(abs(_constant(v)) >= HUGE for v in self._ancestry(mask))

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
            kind, fill = "shows" if source is op.operands[1] else "hides", _constant(rest[0])
            if source is op.operands[0] or not (fill == 0 or fill <= -HUGE):
                return None
        else:
            kind, fill = ("added", -math.inf) if op.name == "braze.add" else ("multiplied", 0)
            # What differs from head to head is a bias.
            if (len(shape) > 3 and -3 in self.varying[mask]) or not self._may_hide(mask, by_huge=kind == "added"):
                return None
        own = tuple(shape[dim] if dim in self.varying[mask] else 1 for dim in range(-len(shape), 0))
        return MaskSite(op, source, mask, kind, fill, own)

    def _joins(self, sites: list[MaskSite], site: MaskSite) -> bool:
        result = site.op.result
        if sites and sites[0].op.result.tensor.shape != result.tensor.shape:
            return False
        shapes = zip(site.shape, *(other.shape for other in sites), strict=True)
        joint = math.prod(max(hint(size, self.module.symbols) for size in sizes) for sizes in shapes)
        return joint * LEAST_SHARING <= elements(self.module, result)

    def _before(self, op: Op, fill: float) -> tuple[Value, bool] | None:
        """The operand from which the op passes a fill on, and whether a huge one stays far below the others."""
        sources = [value for value in op.operands if value in self.large]
        others = [_constant(value) for value in op.operands if value not in self.large]
        if op.name == "braze.convert" or (op.name == "braze.view" and _keeps_matrices(op)):
            return op.operands[0], op.result.dtype is not DType.F16
        if op.name == "braze.insert" and len(sources) == 1:
            # What is joined to the scores, such as a sink, has a loop of its own.
            return (sources[0], fill != 0) if fill else None
        if not sources:
            return None
        is_first = sources[0] is op.operands[0]
        if fill == 0:
            return (sources[0], True) if op.name in _KEEPS_ZERO or (op.name == "braze.div" and is_first) else None
        if len(sources) == 1 and (op.name == "braze.add" or (op.name == "braze.sub" and is_first)):
            return sources[0], abs(others[0]) < HUGE * LEAST_SCALE
        if len(sources) == 1 and (op.name == "braze.mul" or (op.name == "braze.div" and is_first)):
            return (sources[0], LEAST_SCALE <= others[0] <= 1 / LEAST_SCALE) if 0 < others[0] < math.inf else None
        return None

    def _chain(self, value: Value, fill: float, across: int | None) -> Chain | None:
        sites: list[MaskSite] = []
        # A finite mask counts only if every score that it must lie below is accounted for.
        accounted = True
        while (op := value.op) and op.name != CONTRACT and value in self.large:
            site = self.site(op)
            if site and (site.fill == 0) == (fill == 0) and self._joins(sites, site):
                sites.append(site)
                value = site.source
            elif before := self._before(op, fill):
                value, accounted = before[0], accounted and before[1]
            else:
                accounted &= op.name not in ("braze.select", "braze.add", "braze.sub", "braze.fma")
                break
        finite = [at for at, site in enumerate(sites) if -math.inf < site.fill < 0 and not accounted]
        sites = sites[: min(finite, default=len(sites))]
        return Chain(tuple(sites), fill, -HUGE if accounted else -math.inf, across) if sites else None

    def _exponent(self, value: Value) -> Chain | None:
        op = value.op
        if op and op.name == "braze.sub" and op.operands[1] not in self.large:
            shape = (1, 1, *getattr(op.operands[1].type, "shape", ()))
            chain = self._chain(op.operands[0], -math.inf, next((dim for dim in (-1, -2) if shape[dim] == 1), None))
            # Measured from a number that is never -inf, a row of -inf has weights of zero.
            floor = op.operands[1].op
            is_safe = floor and floor.name == "braze.max" and math.isfinite(_constant(floor.operands[1]))
            if chain and is_safe and all(site.kind != "added" and site.fill == -math.inf for site in chain.sites):
                return chain._replace(across=None)
            return chain
        return self._chain(op.operands[0] if op and op.name == "braze.neg" else value, -math.inf, None)

    def chains(self) -> list[Chain]:
        ops = self.module.main.ops
        powers = [op for op in ops if op.name in POWERS and op.result in self.large]
        found = [chain for op in powers if (chain := self._exponent(op.operands[0]))]
        covered = {chain.sites[0].op.result for chain in found}
        for op in (op for op in ops if not covered.isdisjoint(op.operands)):
            covered.update(value for value in op.results if value in self.large)
        for value in (value for op in ops if op.name == CONTRACT for value in op.operands[:2]):
            if value in self.large and value not in covered:
                # The gradients of keys and values take it transposed.
                value = value.op.operands[0] if value.op and value.op.name == "braze.view" else value
                found += filter(None, [self._chain(value, 0, None)])
        return found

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
