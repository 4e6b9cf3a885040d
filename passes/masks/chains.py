"""Follows masks to the power or the product where they leave terms of zero, and says what that rests on."""

import math
from collections.abc import Mapping
from typing import NamedTuple

from braze.dialects.algebra import expr
from braze.dialects.graph import Op, Value
from braze.dialects.ops.tensor import CONTRACT, coordinates
from braze.dialects.types import DType
from braze.passes.fusion.products import POWERS, elements
from braze.passes.masks.sites import MaskSite, Sites, constant_of
from braze.passes.typical import hint

# This far below zero, a score has no weight, unless another is nearly as large. Scaled by so much, it still has none.
HUGE, MOST_SCALE = 2.0**120, 2.0**10
# This far below its row's maximum, a score's exponential is zero in f32.
UNDERFLOW = 128.0
# The scores have this many times the elements of a mask that is worth reading ahead, unless a table has its blocks.
LEAST_SHARING = 2
# From this many keys, skipping some repays reading the queries and the keys once more.
LEAST_GUARDED = 512


class Guard(NamedTuple):
    """Masks hide only if the greatest elements of the product's operands, multiplied, are below `limit`."""

    product: Op
    limit: float


class Chain(NamedTuple):
    """Masks that apply one after another, the last first. Together they leave `fill`, or what is as good.

    An added mask hides from `level` down. `across` is the dimension that a softmax then runs along, if one does.
    """

    sites: tuple[MaskSite, ...]
    fill: float
    level: float
    across: int | None
    guard: Guard | None = None

    @property
    def is_moderate(self) -> bool:
        """Then a row shows something only where the masks leave a score untouched."""
        return self.level > -HUGE

    @property
    def is_exact(self) -> bool:
        """Whether what it hides is -inf itself."""
        return self.level == -math.inf or all(site.kind != "added" and site.fill == -math.inf for site in self.sites)


def _keeps_matrices(view: Op) -> bool:
    source, result = view.operands[0].tensor.shape, view.result.tensor.shape
    same = source[-2:] == result[-2:] and tuple(view.attrs["index"][-2:]) == coordinates(len(result))[-2:]
    return same and expr.product(source) == expr.product(result)


def _displaces(op: Op) -> bool:
    """Whether it may move elements, or write over some."""
    is_view = op.name == "braze.view"
    return op.name == "braze.insert" or (is_view and tuple(op.attrs["index"]) != coordinates(len(op.attrs["index"])))


class _Walk:
    """Back from a value, for as long as a fill would come through."""

    def __init__(self, sites: Sites, value: Value, fill: float) -> None:
        self.sites, self.fill, self.found = sites, fill, list[MaskSite]()
        # Whether no other term could outweigh a huge fill, and whether any was scaled or shifted on the way.
        self.accounted, self.moved = True, False
        # Masks join only if they meet at the same places.
        moved = displaced = False
        while (op := value.op) and op.name != CONTRACT and value in sites.large:
            site = sites.site(op)
            if site and (site.fill == 0) == (fill == 0) and not displaced and self._joins(site):
                self.found.append(site)
                value, self.moved = site.source, moved
            elif before := self._before(op):
                value, self.accounted = before[0], self.accounted and before[1]
                moved |= op.name not in ("braze.convert", "braze.view")
                displaced |= bool(self.found) and _displaces(op)
            else:
                while op.name == "braze.view" and op.operands[0].op:
                    op = op.operands[0].op
                self.accounted &= op.name not in ("braze.select", "braze.add", "braze.sub", "braze.fma")
                break

    def _joins(self, site: MaskSite) -> bool:
        module, result = self.sites.module, site.op.result
        if self.found and self.found[0].op.result.tensor.shape != result.tensor.shape:
            return False
        shapes = zip(site.shape, *(other.shape for other in self.found), strict=True)
        joint = math.prod(max(hint(size, module.symbols) for size in sizes) for sizes in shapes)
        return joint * LEAST_SHARING <= elements(module, result) or any(map(self.sites.is_tabled, (site, *self.found)))

    def _before(self, op: Op) -> tuple[Value, bool] | None:
        """The operand from which the op passes the fill on, and whether a huge one stays far below the others."""
        name, sources = op.name.removeprefix("braze."), [x for x in op.operands if x in self.sites.large]
        if name == "convert" or (name == "view" and _keeps_matrices(op)):
            return op.operands[0], op.result.dtype is not DType.F16
        if not sources or (name in ("sub", "div") and sources[0] is not op.operands[0]):
            return None
        if self.fill == 0:
            return (sources[0], True) if name in ("mul", "neg", "div") else None
        if len(sources) > 1 or len(op.operands) != 2:
            return None
        other = constant_of(op.operands[op.operands[0] is sources[0]])
        # What is joined to the scores, such as a sink, has a loop of its own.
        if name in ("insert", "add", "sub"):
            return sources[0], name == "insert" or abs(other) < HUGE / MOST_SCALE
        if name in ("mul", "div") and 0 < other < math.inf:
            return sources[0], 1 / MOST_SCALE <= other <= MOST_SCALE
        return None

    def _magnitude(self, value: Value) -> tuple[Op | None, float] | None:
        """It is at most the number times the result of the product, or else the number itself."""
        scale = 1.0
        while (op := value.op) and op.name not in (CONTRACT, "braze.tanh"):
            others = [abs(constant_of(x)) for x in op.operands if x not in self.sites.large]
            source = next((x for x in op.operands if x in self.sites.large), None)
            if op.name == "braze.mul" and others:
                scale *= others[0]
            elif op.name == "braze.div" and others and others[0] and source is op.operands[0]:
                scale /= others[0]
            elif op.name not in ("braze.view", "braze.convert"):
                return None
            if source is None:
                return None
            value = source
        plain = op is not None and len(op.operands) < 3 and 0 < scale < math.inf
        return (op if op and op.name == CONTRACT else None, scale) if plain else None

    def _guarded(self, across: int | None) -> Chain | None:
        """A fill such as -1e4 hides only scores that are small enough, which each call must check."""
        shape, added = self.found[0].op.result.tensor.shape, [site for site in self.found if site.kind == "added"]
        magnitude = self._magnitude(self.found[-1].source)
        if self.moved or len(added) > 1 or not magnitude or hint(shape[-1], self.sites.module.symbols) < LEAST_GUARDED:
            return None
        # A mask may have been rounded up a little, and so may the scores.
        level = 0.99 * max(site.fill for site in self.found)
        (product, scale), room = magnitude, 0.49 * (-level - UNDERFLOW)
        depth = product.operands[0].tensor.shape[-1] if product else 1
        if not isinstance(depth, int) or (product is None and scale > room):
            return None
        return Chain(
            tuple(self.found), self.fill, level, across, Guard(product, room / scale / depth) if product else None
        )

    def chain(self, across: int | None) -> Chain | None:
        if any(-HUGE < site.fill < 0 for site in self.found) and (guarded := self._guarded(across)):
            return guarded
        level = -HUGE if self.accounted and all(site.fill <= -HUGE for site in self.found) else -math.inf
        # One that is added hides only what is below the level, whatever else it holds.
        fills = [site.fill if site.kind != "added" or site.fill > -HUGE else -math.inf for site in self.found]
        weak = [at for at, fill in enumerate(fills) if level < fill < 0]
        sites = self.found[: min(weak, default=len(self.found))]
        return Chain(tuple(sites), self.fill, level, across) if sites else None


def _to_power(sites: Sites, exponent: Value) -> Chain | None:
    op = exponent.op
    if not (op and op.name == "braze.sub" and op.operands[1] not in sites.large):
        return _Walk(sites, op.operands[0] if op and op.name == "braze.neg" else exponent, -math.inf).chain(None)
    scores, origin = op.operands
    shape = (1, 1, *getattr(origin.type, "shape", ()))
    across = next((dim for dim in (-1, -2) if shape[dim] == 1), None)
    chain = _Walk(sites, scores, -math.inf).chain(across) if across else None
    # Measured from a number that is never -inf, a row of -inf has weights of zero.
    is_safe = origin.op and origin.op.name == "braze.max" and math.isfinite(constant_of(origin.op.operands[1]))
    if chain and is_safe and all(site.kind != "added" and site.fill == -math.inf for site in chain.sites):
        return chain._replace(across=None)
    return chain


def _serves_only(sites: Sites, chain: Chain, powers: Mapping[Op, Chain | None]) -> bool:
    """Whether its scores reach only its own powers and their maximum. To anything else, a finite fill is not -inf."""
    reached = [chain.sites[0].op.result]
    for value in reached:
        across = chain.across and len(value.tensor.shape) + chain.across
        for op in sites.users[value]:
            is_peak = op.name == "braze.reduce" and op.attrs["kind"] == "max" and across in op.attrs["dims"]
            if is_peak or powers.get(op) == chain:
                continue
            if op in powers or not (op.results and op.results[0] in sites.large):
                return False
            reached += [op.result] * (op.result not in reached)
    return True


def chains_of(sites: Sites) -> list[Chain]:
    ops, large = sites.module.main.ops, sites.large
    powers = {op: _to_power(sites, op.operands[0]) for op in ops if op.name in POWERS and op.result in large}
    found = [own for own in powers.values() if own and (own.is_exact or _serves_only(sites, own, powers))]
    covered = {chain.sites[0].op.result for chain in found}
    for op in (op for op in ops if not covered.isdisjoint(op.operands)):
        covered.update(value for value in op.results if value in large)
    for value in (value for op in ops if op.name == CONTRACT for value in op.operands[:2]):
        if value in large and value not in covered:
            # The gradients of keys and values take it transposed.
            value = value.op.operands[0] if value.op and value.op.name == "braze.view" else value
            found += filter(None, [_Walk(sites, value, 0).chain(None)])
    return found
