"""Builds the nest of one stored tensor, by computing in place all that it needs and that is not stored."""

from collections.abc import Generator, Sequence

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Module, Op, Value
from braze.dialects.ops.tensor import insert_steps
from braze.dialects.reducers import combine, reducer_of
from braze.dialects.target import Gpu
from braze.dialects.types import DType, TensorType, contiguous_strides
from braze.passes.fusion.products import has_cores, is_scores
from braze.passes.fusion.storage import Storage, is_alias, is_computed
from braze.passes.nest.kernel import accumulate, contraction
from braze.passes.nest.nest import Mask, Nest, Node, reachable
from braze.passes.nest.ragged import within_segment

Index = tuple[Size, ...]
# An element of a tensor, which is needed only where the mask holds.
Request = tuple[Value, Index, Mask]
# A rule yields the elements that it needs, so that a long chain of ops does not meet the recursion limit.
Rule = Generator[Request, Node, Node]


def _names(indices: Sequence[Size]) -> set[str]:
    return {name for index in indices for name in expr.symbols(index)}


def _broadcast(operand: Value, index: Index) -> Index:
    shape = operand.type.shape if isinstance(operand.type, TensorType) else ()
    return tuple(0 if size == 1 else at for size, at in zip(shape, index[len(index) - len(shape) :], strict=True))


def _is_empty(value: Value) -> bool:
    return value.op is not None and value.op.name == "braze.empty"


class Inliner:
    """After construction `nest` stores `root`, on top of the tensor `initial` if that is set."""

    def __init__(self, module: Module, storage: Storage, root: Op) -> None:
        self.nest = Nest(module.symbols)
        self.initial: Value | None = None
        self.computed: set[Op] = set()
        self._storage, self._target = storage, module.target
        self._root = root.result
        self._elements: dict[Request, Node] = {}
        self._spaces: dict[tuple[Size, ...], Index] = {}
        if root.name == "braze.scatter":
            self._scatter(root)
        elif root.name != "braze.insert" or not self._pieces(root):
            index = self._space(root.result)
            self._store(root, index, self._run(self._compute(root, index, ())))

    def _space(self, value: Value) -> Index:
        """Axes over a tensor. Pieces of one shape share them, and so share the reads that they have in common."""
        shape = value.tensor.shape
        if shape not in self._spaces:
            self._spaces[shape] = tuple(self.nest.axis(size) for size in shape)
        return self._spaces[shape]

    def _store(self, op: Op, index: Sequence[Size], value: Node, kind: str = "", axes: Sequence[Size] = ()) -> None:
        self.nest.loc = op.loc
        address = expr.dot(index, self._root.tensor.strides)
        self.nest.stores.append(self.nest.store(self._root, address, value, kind, _names(axes)))

    def _scatter(self, op: Op) -> None:
        self.initial, values = op.operands[:2]
        index = self._space(values)

        def rule() -> Rule:
            checks = yield from self._checks(op, op.operands[2:], index, ())
            target = self._mapped(op.attrs["index"], index, [expr.symbol(check.name) for check in checks])
            value = yield values, index, ()
            self._store(op, target, value, op.attrs.get("combine", ""), index)
            return value

        self._run(rule())

    def _pieces(self, op: Op) -> bool:
        """Write each piece straight into the result, where the rest needs no writing."""
        base, chain = self._storage.pieces(op)
        if not _is_empty(base):
            if not self._storage.updates_in_place(base, op):
                return False
            self.initial = base
        for insert in chain:
            piece = insert.operands[1]
            index = self._space(piece)
            target = [a + b * c for a, b, c in zip(insert.attrs["starts"], insert_steps(insert), index, strict=True)]
            self._store(insert, target, self._run(self._element(piece, index, ())))
        return True

    def _run(self, rule: Rule) -> Node:
        stack: list[tuple[Request | None, Rule]] = [(None, rule)]
        answer: Node | None = None
        while stack:
            request, rule = stack[-1]
            try:
                needed = next(rule) if answer is None else rule.send(answer)
            except StopIteration as done:
                answer = done.value
                stack.pop()
                if request is not None:
                    self._elements[request] = done.value
                continue
            answer = self._elements.get(needed)
            if answer is None:
                stack.append((needed, self._element(*needed)))
        assert answer is not None
        return answer

    def _element(self, value: Value, index: Index, mask: Mask) -> Rule:
        if not isinstance(value.type, TensorType):
            return self.nest.node("number", value.dtype, buffer=value)
        base, offset = value, expr.dot(index, value.type.strides)
        while base.op is not None and is_alias(base.op):
            offset, base = offset + base.op.attrs["offset"], base.op.operands[0]
        if _is_empty(base) or 0 in base.tensor.shape:
            return self.nest.constant(0, value.dtype)
        if base in self._storage.stored or not is_computed(base):
            return self.nest.load(base, offset, mask)
        assert value.op is not None
        return (yield from self._compute(value.op, index, mask))

    def _mapped(self, expressions: Sequence[Size], index: Index, values: Sequence[Size] = ()) -> Index:
        names = {f"d{dim}": at for dim, at in enumerate(index)} | {f"v{k}": at for k, at in enumerate(values)}
        return tuple(self.nest.facts.simplify(expr.substitute(e, names)) for e in expressions)

    def _compute(self, op: Op, index: Index, mask: Mask) -> Rule:
        nest, result = self.nest, op.result.tensor
        nest.loc = op.loc
        self.computed.add(op)
        match name := op.name.removeprefix("braze."):
            case "constant":
                return nest.constant(op.attrs["value"], result.dtype)
            case "iota":
                return nest.node("index", DType.I64, index=self._mapped([op.attrs["value"]], index)[0])
            case "view":
                return (yield op.operands[0], self._mapped(op.attrs["index"], index), mask)
            case "gather":
                return (yield from self._gather(op, index, mask))
            case "insert":
                return (yield from self._insert(op, index, mask))
            case "contract":
                return (yield from self._contract(op, index, mask))
            case "reduce":
                return (yield from (self._segment if op.operands[1:] else self._reduce)(op, index, mask))
        args = []
        for operand in op.operands:
            args.append((yield operand, _broadcast(operand, index), mask))
        nest.loc = op.loc
        match name:
            case "scan":
                return accumulate(nest, op, args, _names([index[op.attrs["dim"]]]))
            case "random":
                position = nest.node("index", DType.I64, index=expr.dot(index, contiguous_strides(result.shape)))
                return nest.node("philox", result.dtype, [*args, position])
            case "convert":
                return nest.convert(args[0], result.dtype)
        return nest.node(name, result.dtype, args)

    def _checks(
        self, op: Op, tensors: Sequence[Value], index: Index, mask: Mask
    ) -> Generator[Request, Node, list[Node]]:
        checks = []
        for tensor, bound in zip(tensors, op.attrs["bounds"], strict=True):
            data = yield tensor, index, mask
            self.nest.loc = op.loc
            kind = "wrap" if op.attrs.get("wrap") else ""
            checks.append(
                self.nest.node("check", DType.I64, [self.nest.convert(data, DType.I64)], None, bound, mask, kind)
            )
        return checks

    def _is_inside(self, position: Node, size: Size) -> bool:
        return position.op == "index" and not position.checks and self.nest.facts.within(position.index, size)

    def _gather(self, op: Op, index: Index, mask: Mask) -> Rule:
        nest = self.nest
        checks = yield from self._checks(op, op.operands[1:], index, mask)
        # Positions that are provably inside need no check, whose call would cost tensor cores their overlap.
        proved = {check: data.index for check in checks if self._is_inside(data := check.args[0], check.index)}
        places = [proved.get(check, expr.symbol(check.name)) for check in checks]
        checks = [check for check in checks if check not in proved]
        value = yield op.operands[0], self._mapped(op.attrs["index"], index, places), mask
        # A bad index is an error even where the source is the same at every index, or has none.
        for check in [check for check in checks if check not in reachable([value])]:
            value = nest.apply("select", nest.apply("eq", check, check), value, value)
        return value

    def _insert(self, op: Op, index: Index, mask: Mask) -> Rule:
        base, piece = op.operands
        simplify = self.nest.facts.simplify
        conditions: list[Size] = []
        inner: list[Size] = []
        window = zip(index, op.attrs["starts"], insert_steps(op), piece.tensor.shape, base.tensor.shape, strict=True)
        for at, start, step, size, whole in window:
            inner.append(simplify((at - start) // step))
            if size != whole:
                conditions.append(-((at - start) % step))
                if start != 0:
                    conditions.append(at - start)
                if start + step * size != whole:
                    conditions.append(start + step * size - 1 - at)
        inside = self.nest.simplify_mask(conditions)
        if 0 in piece.tensor.shape or any(self.nest.facts.nonnegative(-term - 1) for term in inside):
            return (yield base, index, mask)
        new = yield piece, tuple(inner), self.nest.simplify_mask([*mask, *inside])
        if not inside or _is_empty(base):
            return new
        old = yield base, index, mask
        self.nest.loc = op.loc
        return self.nest.apply("select", self.nest.node("test", DType.BOOL, mask=inside), new, old)

    def _contract(self, op: Op, index: Index, mask: Mask) -> Rule:
        nest, (left, right, *bias) = self.nest, op.operands
        depth, rank = nest.axis(left.tensor.shape[-1]), len(left.tensor.shape)
        a = yield left, (*index[: rank - 1], depth), mask
        b = yield right, (*index[: max(rank - 2, 0)], depth, *index[rank - 1 :]), mask
        beta = op.attrs.get("beta", 1)
        added = (yield bias[0], _broadcast(bias[0], index), mask) if bias and beta != 0 else None
        nest.loc = op.loc
        # Tensor cores take a product's terms in one order by themselves.
        ordered = is_scores(op) and not (isinstance(self._target, Gpu) and has_cores(op))
        total = contraction(nest, op, [a, b], _names([depth]), ordered)
        if (alpha := op.attrs.get("alpha", 1)) != 1:
            total = nest.apply("mul", total, nest.constant(alpha, total.dtype))
        if added is not None:
            scaled = nest.apply("mul", added, nest.constant(beta, total.dtype)) if beta != 1 else added
            total = nest.apply("add", total, scaled)
        return nest.convert(total, op.result.dtype)

    def _segment(self, op: Op, index: Index, mask: Mask) -> Rule:
        nest, (source, *segments), (dim,) = self.nest, op.operands, op.attrs["dims"]
        size, edges = source.tensor.shape[dim], []
        for tensor in segments:
            edge = yield tensor, index, mask
            nest.loc = op.loc
            edges.append(expr.symbol(nest.node("check", DType.I64, [edge], None, size + 1, mask).name))
        step = nest.axis(size)
        inside = edges[1] - 1 - edges[0] - step
        place = (*index[:dim], edges[0] + step, *index[dim + 1 :])
        element = yield source, place, nest.simplify_mask([*mask, inside])
        nest.loc = op.loc
        return accumulate(nest, op, [within_segment(nest, op.attrs["kind"], element, inside)], _names([step]))

    def _cut(self, reduce: Op) -> Size | None:
        """Where scores end, in a row that has more joined to them. Apart, they share a loop with the next product."""
        (source,), dims = reduce.operands, reduce.attrs["dims"]
        if len(dims) != 1 or reduce.attrs["kind"] not in ("max", "sum") or reduce.result.dtype is not DType.F32:
            return None
        pending = [source]
        for value in pending:
            if value.op and value in self._storage.unstored and value.tensor.shape == source.tensor.shape:
                if value.op.name == "braze.insert":
                    start, length = value.op.attrs["starts"][dims[0]], value.op.operands[1].tensor.shape[dims[0]]
                    return (start or length) if length != source.tensor.shape[dims[0]] else None
                pending += value.op.operands if value.op.name != "braze.view" else ()
        return None

    def _reduce(self, op: Op, index: Index, mask: Mask, part: tuple[Size, Size] | None = None) -> Rule:
        """`part` has the start and the length of what is taken, along the one dimension."""
        (source,), dims = op.operands, op.attrs["dims"]
        shape = source.tensor.shape
        if part is None and (cut := self._cut(op)) is not None:
            sides = [(0, cut), (cut, shape[dims[0]] - cut)]
            first, second = (
                (yield from self._reduce(op, index, mask, sides[0])),
                (yield from self._reduce(op, index, mask, sides[1])),
            )
            return combine(self.nest, op.attrs["kind"], first, second, first.dtype)
        loops = {dim: self.nest.axis(shape[dim]) if part is None else part[0] + self.nest.axis(part[1]) for dim in dims}
        outer = iter(at for dim, at in enumerate(index) if len(index) < len(shape) or dim not in dims)
        args = [(yield source, tuple(loops[dim] if dim in loops else next(outer) for dim in range(len(shape))), mask)]
        self.nest.loc = op.loc
        if reducer_of(op.attrs).positional:
            position = expr.dot(loops.values(), contiguous_strides([shape[dim] for dim in dims]))
            args.append(self.nest.node("index", DType.I64, index=position))
        return accumulate(self.nest, op, args, _names(list(loops.values())) & self.nest.axes.keys())
