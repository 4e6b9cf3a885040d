"""Builds the ops of one `loop.part`, and orders each loop body for the memory system."""

import contextlib
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.graph import UNKNOWN, Block, Op, Value
from braze.dialects.ops.definitions import named_symbols
from braze.dialects.ops.loop import PROGRAM
from braze.dialects.types import DType, Type
from braze.passes.nest.nest import result_dtype
from braze.passes.scopes import Scopes, without_dead


class PartBuilder:
    """With `fenced`, a barrier parts each body's loads from its stores, which may overwrite what they read."""

    def __init__(self, fenced: bool) -> None:
        self.scopes = Scopes()
        self.loc = UNKNOWN
        self._fenced = fenced
        self._names = 0
        # The data that expressions may name, besides what their own nodes check.
        self._clamped: dict[str, Value] = {}

    def fresh(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names - 1}"

    def pure(self, op: Op) -> Value:
        if op.name == "braze.select" and (known := op.operands[0].op) and known.name == "braze.constant":
            chosen = op.operands[1 if known.attrs["value"] else 2]
            return self.convert(chosen, op.result.dtype)
        op.operands += [self._clamped[name] for name in sorted(named_symbols(op.attrs) & self._clamped.keys())]
        key = op.name, tuple(op.operands), op.result.type, repr({**op.attrs, "name": None})
        found = self.scopes.find(key)
        if found is None and op.name == "loop.check":
            op.attrs["name"] = self.fresh("v")
        return (found or self.scopes.hoist(key, op, named_symbols(op.attrs))).result

    def value(self, name: str, operands: Sequence[Value], type: Type, **attrs: Any) -> Value:
        return self.pure(Op(name, operands, [type], attrs, self.loc))

    def constant(self, value: float, dtype: DType) -> Value:
        return self.value("braze.constant", [], dtype, value=float(value) if dtype.is_float else int(value))

    def apply(self, op: str, *args: Value) -> Value:
        return self.value(f"braze.{op}", args, result_dtype(op, [arg.dtype for arg in args]))

    def convert(self, value: Value, dtype: DType) -> Value:
        return value if value.type is dtype else self.value("braze.convert", [value], dtype)

    def factors(self, value: Value) -> Sequence[Value] | None:
        return value.op.operands if value.op and value.op.name == "braze.mul" else None

    def test(self, mask: Sequence[Size]) -> Value | None:
        return self.value("loop.test", [], DType.BOOL, mask=tuple(mask)) if mask else None

    def clamped(self, value: Value, size: Size) -> Size:
        """An index that is data."""
        check = self.value("loop.check", [self.convert(value, DType.I64)], DType.I64, size=size, clamp=True)
        assert check.op is not None
        name = check.op.attrs["name"]
        self._clamped[name], self.scopes.depths[name] = check, self.scopes.depths[check]
        return expr.symbol(name)

    def loop(
        self,
        counter: str,
        trips: Size,
        start: Sequence[Value],
        lanes: Sequence[Sequence[str]],
        body: Callable[[list[Value]], Sequence[Value]],
        pipeline: int = 0,
        end: Value | None = None,
    ) -> list[Value]:
        """`lanes` names those that each carried value varies along. With an `end`, it may stop before `trips`."""
        bounds = [self.value("loop.index", [], DType.I32, value=bound) for bound in (0, trips, 1)]
        bounds[1] = end or bounds[1]
        carried = [Value(value.type) for value in start]
        loc = self.loc
        with self.scopes.nested(counter, *carried) as scope:
            results = body(carried)
        block = Block([Value(DType.I32), *carried], [*self._ordered(scope.ops), Op("scf.yield", results, loc=loc)])
        attrs: dict[str, Any] = {"loop.counter": counter, "loop.carried": tuple(map(tuple, lanes))}
        attrs |= {"loop.pipeline": pipeline} if pipeline else {}
        attrs |= {"loop.most": trips} if end else {}
        return self.scopes.add(Op("scf.for", [*bounds, *start], [v.type for v in start], attrs, loc, [block])).results

    @contextlib.contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        with self.scopes.nested(sealed=True) as scope:
            yield
        block = Block([], [*self._ordered(scope.ops), Op("scf.yield", loc=self.loc)])
        self.scopes.add(Op("scf.if", [condition], loc=self.loc, regions=[block, Block()]))

    def finish(self) -> list[Op]:
        return without_dead(self._ordered(self.scopes.open[0].ops))

    def _ordered(self, ops: list[Op]) -> list[Op]:
        """Reorder each run of ops between one loop, condition, arrival, meeting or choice of a block and the next."""
        ordered: list[Op] = []
        for fixed, group in itertools.groupby(ops, key=_is_fixed):
            run = list(group)
            ordered += run if fixed else self._in_rounds(run)
        return ordered

    def _in_rounds(self, run: list[Op]) -> list[Op]:
        """The streaming loads, then rounds of arithmetic and reductions, then the stores.

        A reduction across lanes holds barriers, which no load may cross. Loads that come first are all in flight at
        once, and reductions that stand together share their barriers. No load crosses a check either.
        """
        reduces = any(op.name in ("loop.reduce", "loop.scan") for op in run)
        rounds: dict[Op | None, float] = {}
        for op in run:
            # A reduction stands half a round after its operands, and its users half a round after it.
            after = math.ceil(max((rounds.get(value.op, 0) for value in op.operands), default=0))
            if op.name == "loop.store":
                rounds[op] = math.inf
            elif reduces and self._streams(op) and not any(value.op in rounds for value in op.operands):
                rounds[op] = -0.5
            else:
                rounds[op] = after + 0.5 * (op.name in ("loop.reduce", "loop.check"))
        _defer(run, rounds)
        ordered = sorted(run, key=rounds.__getitem__)
        stores = [op for op in ordered if op.name == "loop.store"]
        fence = [Op("loop.barrier", loc=stores[0].loc)] if stores and self._fenced else []
        return [*ordered[: len(ordered) - len(stores)], *fence, *stores]

    def _streams(self, op: Op) -> bool:
        """Whether it loads what other programs and trips do not, and so comes from memory rather than a cache."""
        names = expr.symbols(op.attrs["index"]) if op.name == "loop.load" else ()
        return any(name == PROGRAM or name in self.scopes.depths for name in names)


def _is_fixed(op: Op) -> bool:
    return bool(op.regions) or op.name in ("loop.arrive", "loop.meet") or op.attrs.get("clamp", False)


def _defer(run: list[Op], rounds: dict[Op | None, float]) -> None:
    """Move arithmetic and cached loads to the round of their first user, so that they hold no registers till then."""
    last = math.ceil(max((at for at in rounds.values() if at < math.inf), default=0))
    needed: dict[Op | None, float] = {}
    for op in reversed(run):
        if op in needed and rounds[op] % 1 == 0:
            rounds[op] = max(rounds[op], needed[op])
        for value in op.operands:
            needed[value.op] = min(needed.get(value.op, last), math.floor(min(rounds[op], last)))
