"""Builds the ops of one `loop.part`, and orders each loop body for the memory system."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from braze.dialects import expr
from braze.dialects.definitions import named_symbols
from braze.dialects.expr import Size
from braze.dialects.graph import UNKNOWN, Block, Op, Value
from braze.dialects.loop_ops import PROGRAM
from braze.dialects.types import DType, Type
from braze.passes.nest.nest import result_dtype
from braze.passes.scopes import Scopes, without_dead


class Builder:
    """With `fenced`, a barrier parts each body's loads from its stores, which may overwrite what they read."""

    def __init__(self, fenced: bool) -> None:
        self.scopes = Scopes()
        self.loc = UNKNOWN
        self.lanes: dict[str, int] = {}
        self._fenced = fenced
        self._names = 0

    def fresh(self, stem: str) -> str:
        self._names += 1
        return f"{stem}{self._names - 1}"

    def pure(self, op: Op) -> Value:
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

    def factors(self, value: Value) -> Sequence[Value] | None:
        return value.op.operands if value.op and value.op.name == "braze.mul" else None

    def test(self, mask: Sequence[Size]) -> Value | None:
        return self.value("loop.test", [], DType.BOOL, mask=tuple(mask)) if mask else None

    def loop(
        self,
        counter: str,
        trips: Size,
        start: Sequence[Value],
        lanes: Sequence[Sequence[str]],
        body: Callable[[list[Value]], Sequence[Value]],
    ) -> list[Value]:
        """`lanes` names those that each carried value varies along."""
        bounds = [self.value("loop.index", [], DType.I32, value=bound) for bound in (0, trips, 1)]
        carried = [Value(value.type) for value in start]
        loc = self.loc
        with self.scopes.nested(counter, *carried) as scope:
            results = body(carried)
        block = Block([Value(DType.I32), *carried], [*self._ordered(scope.ops), Op("scf.yield", results, loc=loc)])
        attrs = {"loop.counter": counter, "loop.carried": tuple(map(tuple, lanes))}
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
        """Between one loop or condition and the next: the streaming loads first, and the stores last.

        A reduction across lanes holds a barrier, which no load may cross. Loads that come first are all in flight at
        once.
        """
        ordered: list[Op] = []
        run: list[Op] = []
        for op in [*ops, None]:
            if op is not None and not op.regions and op.name not in ("loop.barrier", "loop.arrive"):
                run.append(op)
                continue
            defined = {result for step in run for result in step.results}
            early = [step for step in run if self._streams(step) and defined.isdisjoint(step.operands)]
            early = early if any(step.name in ("loop.reduce", "loop.scan") for step in run) else []
            stores = [step for step in run if step.name == "loop.store"]
            moved = {*early, *stores}
            fence = [Op("loop.barrier", loc=stores[0].loc)] if stores and self._fenced else []
            ordered += [*early, *(step for step in run if step not in moved), *fence, *stores, *filter(None, [op])]
            run = []
        return ordered

    def _streams(self, op: Op) -> bool:
        """Whether it loads what other programs and trips do not, and so comes from memory rather than a cache."""
        names = expr.symbols(op.attrs["index"]) if op.name == "loop.load" else ()
        return any(name == PROGRAM or name in self.scopes.depths for name in names)
