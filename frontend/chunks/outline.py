"""Moves nodes that work row by row into the body of a loop."""

import operator
from collections.abc import Collection
from typing import Any, NamedTuple, cast

import torch
from torch.fx import Graph, GraphModule, Node, map_arg

from braze.frontend.chunks import rows as rules
from braze.frontend.chunks.body import gather_first, stages
from braze.frontend.chunks.rows import COLUMN_TOTALS, PRODUCTS, SUMS, RowUses, example, reached
from braze.frontend.chunks.writer import NodeWriter, erase_unused, hoist
from braze.frontend.compat import internals
from braze.frontend.fx.chunk_loop import NOTE, PAIRED, run_in_chunks, summed_in
from braze.frontend.fx.traced import examples
from braze.frontend.importer.rules.views import OPEN_END
from braze.frontend.importer.statistics import softmax_statistics

aten = torch.ops.aten


class Chunks(NamedTuple):
    """`most` and `spare` are the loop's. `zeros` columns are added to the product, to align its rows."""

    most: int
    spare: int
    zeros: int


def results_of(members: Collection[Node]) -> list[Node]:
    return [node for node in sorted(members) if any(user not in members for user in node.users)]


class Outline:
    """In the body, each lead is one dimension. With a `factor`, the loop takes it as 1 and its results are scaled.

    `sizes` has a node for each symbolic size, by its text.
    """

    def __init__(self, rows: RowUses, members: set[Node], factor: Node | None, chunks: Chunks, sizes: dict[str, Node]):
        self.rows, self.members, self.factor, self.chunks, self.sizes = rows, members, factor, chunks, sizes
        self.scaled = reached([factor], down=True) if factor else set()
        model = rows.product if factor else min(members)
        self.outer = NodeWriter(model.graph, internals.fake_mode(examples(model)), model)
        mode, self._symbol = internals.separate_sizes()
        self.inner = NodeWriter(Graph(), mode, model)
        self._height = self._symbol("rows", max(2, min(chunks.most, internals.size_hint(rows.count))))
        # The body's arguments by their operands, and what each node is inside the body and before it.
        self.split: dict[Node, Node] = {}
        self.whole: dict[Node, Node] = {}
        self._inside: dict[Node, Node] = {}
        self._before: dict[Node, Node] = {}
        self._products: dict[Node, Node] = {}
        self._statistics: dict[Node, list[Node]] = {}
        self._flat: dict[tuple[Node, str], Node] = {}

    def _shape(self, sizes: Any) -> list[Any]:
        nodes = [size if isinstance(size, int) else self.sizes[str(size)] for size in sizes]
        return [
            self.outer(aten.sym_size.int, node, list(map(str, example(node).shape)).index(str(size)))
            if isinstance(node, Node) and isinstance(example(node), torch.Tensor)
            else node
            for node, size in zip(nodes, sizes, strict=True)
        ]

    def _early(self, node: Node) -> Node:
        """What it would be for a factor of 1."""
        if node in self.scaled and node not in self._before:
            if node is self.factor:
                like = example(node)
                self._before[node] = self.outer(aten.ones.default, [], dtype=like.dtype, device=like.device)
            else:
                args, kwargs = map_arg((node.args, node.kwargs), self._early)
                self._before[node] = self.outer(node.target, *args, **kwargs)
        return self._before.get(node, node)

    def _argument(self, operand: Node, split: bool) -> Node:
        known, x = self.split if split else self.whole, operand.meta["val"]

        def own(size: Any) -> Any:
            return size if isinstance(size, int) else self._symbol(str(size), internals.size_hint(size))

        if operand not in known:
            with self.inner.graph.inserting_before(None):
                known[operand] = self.inner.graph.placeholder(f"given_{len(self.split) + len(self.whole)}")
            with self.inner.mode:
                if not isinstance(x, torch.Tensor):
                    val = own(x)
                elif split:
                    val = torch.empty(self._height, *map(own, x.shape[1:]), dtype=x.dtype, device=x.device)
                else:
                    val = torch.empty_strided(
                        [*map(own, x.shape)], [*map(own, x.stride())], dtype=x.dtype, device=x.device
                    )
            known[operand].meta["val"] = val
        return known[operand]

    def _whole(self, node: Node) -> Node:
        return self._argument(self._early(node), split=False)

    def _flatten(self, x: Node) -> Node:
        """Before the loop: with one dimension for all the rows, and zeros in those that it lacks."""
        part, tail = self.rows.part, self.rows.tail(x)
        if part and self.rows.is_part(x):
            x = self.outer.reshape(x, self._shape([*part.kept, *tail]))
            end = OPEN_END if part.end is None else part.end
            x = self.outer(
                aten.slice_backward.default, x, self._shape([*part.whole, *tail]), part.dim, part.start, end, part.step
            )
        return self.outer.reshape(x, self._shape([self.rows.count, *tail]))

    def _by_rows(self, node: Any, shape: Any = None) -> Node:
        """With `shape`, it is broadcast to that."""
        if node in self._inside:
            return self._inside[node]
        if (node, str(shape)) not in self._flat:
            x = self._early(node)
            if shape is not None and not rules.same(example(x).shape, shape):
                x = self.outer(aten.expand.default, x, self._shape(shape))
            self._flat[node, str(shape)] = self._flatten(x)
        return self._argument(self._flat[node, str(shape)], split=True)

    def _without_dropped(self, node: Any) -> Node:
        """In the body, with zeros in the rows that it lacks."""
        x, part = self._by_rows(node), self.rows.part
        if not (part and self.rows.is_part(node)):
            return x
        shape = self._shape([*part.kept, *[1] * len(self.rows.tail(node))])
        kept = self._flatten(self.outer(aten.ones.default, shape, dtype=torch.bool, device=example(x).device))
        dropped = self.inner(aten.logical_not.default, self._argument(kept, split=True))
        return self.inner(aten.masked_fill.Scalar, x, dropped, 0)

    def _operand(self, user: Node, at: int, node: Node) -> Node:
        x = example(node)
        if not isinstance(x, torch.Tensor) or at in rules.WHOLE_AT.get(internals.packet(user.target), ()):
            return self._whole(node)
        if node in self._inside and (user.target is operator.getitem or not rules.broadcasts(user, at)):
            return self._inside[node]
        if not rules.broadcasts(user, at):
            return self._by_rows(node)
        lead, own = self.rows.lead(user), x.dim() - len(self.rows.tail(user))
        if own <= 0:
            return self._whole(node)
        if rules.same(x.shape[:own], [1] * own):
            return self._argument(self.outer.reshape(self._early(node), self._shape(x.shape[own:])), split=False)
        return self._by_rows(node, [*example(user).shape[:lead], *x.shape[own:]])

    def _body_shape(self, node: Node) -> list[Any]:
        if not self.split:
            # No operand has shown the chunk's height yet.
            self._by_rows(self.outer(aten.arange.default, *self._shape([self.rows.count]), device=example(node).device))
        height = self.inner(aten.sym_size.int, next(iter(self.split.values())), 0)
        return [
            height,
            *(size if isinstance(size, int) else self._whole(size) for size in self._shape(self.rows.tail(node))),
        ]

    def _copy(self, node: Node) -> Node:
        op, write = internals.packet(node.target), self.inner
        if node.target is operator.getitem:
            return write(node.target, self._inside[node.all_input_nodes[0]], node.args[1])
        if node.target in PRODUCTS:
            return self._product(node)
        if self.rows.crosses(node):
            return self._without_dropped(node.args[0])
        if rules.is_reshape(node):
            return write.reshape(self._by_rows(node.all_input_nodes[0]), self._body_shape(node))
        args: list[Any] = [
            self._body_shape(node)
            if at == rules.SHAPE_AT.get(op)
            else map_arg(arg, lambda operand, at=at: self._operand(node, at, operand))  # type: ignore[misc]
            for at, arg in enumerate(node.args)
        ]
        kwargs: dict[str, Any] = dict(map_arg(node.kwargs, self._whole))
        if op in rules.DIMS_AT and not rules.is_elementwise(node):
            dims, at = [dim - self.rows.lead(node) + 1 for dim in rules.dims_of(node)], rules.DIMS_AT[op]
            if at < len(args):
                args[at] = dims[0] if isinstance(args[at], int) else dims
            elif "dim" in kwargs:
                kwargs["dim"] = dims[0]
        return write(node.target, *args, **kwargs)

    def _zeros(self, size: Any) -> int:
        return self.chunks.zeros if rules.same([size], [self.rows.columns]) else 0

    def _product(self, node: Node) -> Node:
        *bias, left, right = (arg for arg in node.args if isinstance(arg, Node))
        deeper, wider = map(self._zeros, example(right).shape)
        weights = self.outer.pad(self.outer.pad(self._early(right), -2, deeper), -1, wider)
        added = [self._operand(node, 0, x) for x in bias]
        added = [self.inner.pad(x, -1, wider) if example(x).dim() and example(x).shape[-1] != 1 else x for x in added]
        operands = *added, self.inner.pad(self._by_rows(left), -1, deeper), self._argument(weights, split=False)
        result = self.inner(node.target, *operands, **map_arg(node.kwargs, self._whole))
        self._products[node] = result
        return self.inner(aten.slice.Tensor, result, 1, 0, self.rows.columns) if wider else result

    def _column_gather(self, node: Node) -> Node:
        """In the body, what it takes from the rows of this chunk, and zeros for the others."""
        (source, _, index), write = cast(Any, node.args[:3]), self.inner
        rows = self.outer(aten.arange.default, *self._shape([self.rows.count]), device=example(node).device)
        # This fails where eager's does.
        checked = self.outer(aten.gather.default, rows, 0, self.outer(aten.view.default, self.outer.dense(index), [-1]))
        chosen = self._whole(self.outer.reshape(checked, self._shape(example(index).shape)))
        own = self._by_rows(rows)
        first, last = (write(aten.select.int, own, 0, at) for at in (0, -1))
        near = write(aten.clamp.Tensor, chosen, first, last)
        picked = write(aten.gather.default, self._by_rows(source), 0, write(aten.sub.Tensor, near, first))
        return write(aten.masked_fill.Scalar, picked, write(aten.ne.Tensor, near, chosen), 0)

    def _column_parts(self, node: Node) -> tuple[str, list[Node], list[Any], torch.dtype]:
        write, source, x = self.inner, node.all_input_nodes[0], example(node)
        dtype = torch.promote_types(x.dtype, torch.float32)
        if node.target is aten.gather.default:
            return "sum", [write(aten.unsqueeze.default, self._column_gather(node), 0)], list(x.shape), dtype
        if node.target is operator.getitem:
            if source not in self._statistics:
                both = write(softmax_statistics, self._by_rows(source.args[0]), 0)
                self._statistics[source] = [write.item(both, at) for at in range(2)]
            parts = self._statistics[source]
            return ("softmax", parts, [x.shape[1]], dtype) if node.args[1] else ("amax", parts[:1], [x.shape[1]], dtype)
        part = write(node.target, write.cast(self._by_rows(source), dtype), [0], True)
        return COLUMN_TOTALS[node.target], [part], list(self.rows.tail(source)), dtype

    def _parts(self, node: Node) -> tuple[str, list[Node], list[Any], torch.dtype]:
        """Its kind for the loop, what the body returns for it, and the shape and type that the loop does."""
        x, source = example(node), node.all_input_nodes[0] if node.all_input_nodes else node
        if not self.rows.is_total(node, self.members):
            return "rows", [self._inside[node]], [self.rows.count, *self.rows.tail(node)], x.dtype
        if node.target in SUMS:
            lead, dtype = self.rows.lead(source), summed_in(x.dtype)
            dims = [dim - lead + 1 for dim in rules.dims_of(node) if dim >= lead]
            part = self.inner.cast(self._without_dropped(source), x.dtype)
            # The loop sums over the rows itself: a kernel that did could not overwrite the product's result.
            part = self.inner(aten.sum.dim_IntList, part, dims, dtype=dtype) if dims else part
            return "sum", [part], [size for dim, size in enumerate(self.rows.tail(source), 1) if dim not in dims], dtype
        if node.target is not aten.mm.default:
            return self._column_parts(node)
        sides = self.outer.transpose(source if source in self.members else self._early(source)), node.args[1]
        zeros = list(map(self._zeros, x.shape))
        parts = [self.inner.pad(self._without_dropped(side), -1, more) for side, more in zip(sides, zeros, strict=True)]
        return "product", parts, list(map(operator.add, x.shape, zeros)), x.dtype

    def _with_wide_sources(self) -> list[Node]:
        """The members, and the wide values that they need and that the body can compute as well."""
        found, pending = set(self.members), list(self.members)
        while pending:
            user = pending.pop()
            for node in user.all_input_nodes:
                computed = node in self.rows.products or (node.target not in PRODUCTS and self.rows.is_wide(node))
                takes = self.rows.is_total(user, found | {node}) or self.rows.fits(user, found | {node})
                if (
                    node not in found
                    and computed
                    and takes
                    and self.rows.is_row_wise(node)
                    and node.target is not operator.getitem
                ):
                    found.add(node)
                    pending.append(node)
        return sorted(found)

    def _write_body(self, results: list[Node]) -> tuple[list[GraphModule], list[str], list[Any]]:
        if self.rows.product.target in PRODUCTS:
            self._by_rows(self.rows.product.args[-2])
        for node in self._with_wide_sources():
            if node.target is not aten.t.default and not (
                node in self.members and self.rows.is_total(node, self.members)
            ):
                self.inner.model = node
                self._inside[node] = self._copy(node)
        kinds, parts, shapes, dtypes = zip(*map(self._parts, results), strict=True)
        flat = [(part, node in self.scaled) for node, group in zip(results, parts, strict=True) for part in group]
        narrow = [own for node, own in self._inside.items() if node not in self.scaled and not self.rows.is_wide(node)]
        narrow = [node for node in narrow if isinstance(node.meta["val"], torch.Tensor)]
        end = self.inner.graph.output(([part for part, _ in flat], narrow))
        gather_first(self.inner)
        returned, narrow = cast(Any, end.args[0])
        count, arguments = sum(not scaled for _, scaled in flat), [*self.split.values(), *self.whole.values()]
        products = [self._products[node] for node in self.rows.products if node in self._products]
        bodies = stages(arguments, returned[:count], returned[count:], products, set(narrow))
        device = example(self.rows.product).device
        with self.outer.mode:
            made = [torch.empty(shape, dtype=dtype, device=device) for shape, dtype in zip(shapes, dtypes, strict=True)]
        return bodies, list(kinds), made

    def _finish(self, node: Node, found: Node, kind: str) -> Node:
        """What takes the place of `node`, from the loop's result."""
        write, like = self.outer, example(node)
        for dim, size in enumerate(like.shape if kind == "product" else ()):
            found = write(aten.slice.Tensor, found, dim, 0, size) if self._zeros(size) else found
        if kind == "rows" and (part := self.rows.part) and self.rows.is_part(node):
            found = write.reshape(found, self._shape([*part.whole, *self.rows.tail(node)]))
            found = write(aten.slice.Tensor, found, part.dim, part.start, part.end, part.step)
        if node in self.scaled:
            wide = write.cast(found, torch.promote_types(like.dtype, torch.float32))
            # What the loss ignores has no gradient, even if the factor is not finite.
            found = write(
                aten.where.self, write(aten.eq.Scalar, wide, 0), wide, write(aten.mul.Tensor, wide, self.factor)
            )
        return write.reshape(write.cast(found, like.dtype), self._shape(like.shape))

    def write(self, module: GraphModule, note: str) -> None:
        graph, results = module.graph, sorted(results_of(self.members), key=self.scaled.__contains__)
        old = set(graph.nodes)
        with graph.inserting_before(min(results)):
            bodies, kinds, made = self._write_body(results)
            held = []
            for body in bodies:
                module.add_submodule(name := f"chunk_{len(list(module.children()))}", body)
                held.append(graph.get_attr(name))
            early = sum(
                1 + (kind in PAIRED) for node, kind in zip(results, kinds, strict=True) if node not in self.scaled
            )
            args = held, early, list(self.split), list(self.whole), kinds, self.chunks.most, self.chunks.spare
            loop = self.outer.add(run_in_chunks, args, {}, made)
            # Loading a pickled graph traces its code, and must not enter this.
            loop.meta |= {NOTE: note, "is_wrapped": True}
            items = [self.outer.item(loop, at) for at in range(len(results))]
        for node, item, kind in zip(results, items, kinds, strict=True):
            self.outer.model = node
            with graph.inserting_before(node):
                new = self._finish(node, item, kind)
            node.replace_all_uses_with(new, lambda user: user not in self.members)
        hoist(graph)
        erase_unused(self.members | (set(graph.nodes) - old))
