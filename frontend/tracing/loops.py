"""Rolls up a recurrence that a Python loop has unrolled in Dynamo's graph, so that its step is compiled once.

    for t in range(T):                          decay, added = vmap(...)(a, x)
        h = a[:, t].exp() * h + x[:, t]   ->    states = recur(added, decay)
        ys.append(h @ c[t])                     ys = vmap(...)(states, c)

A loop is a stretch of nodes that repeats, and whose trips differ only in the slice that they take of some tensors, or
write to. It is rolled up if `scans.py` finds its state linear.
"""

import operator
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.fx import Graph, GraphModule, Node, map_arg

from braze.frontend.compat import internals
from braze.frontend.fx.recurrence import laid_out, order_of
from braze.frontend.tracing.dynamo_nodes import is_torchs_own, name_of
from braze.frontend.tracing.scans import example, fold, is_linear, is_pure, replace_scans

# A shorter loop compiles quickly as it is. A longer step is more likely a layer.
LEAST_TRIPS, MOST_NODES = 8, 128
# After one of these, a node's example no longer has the shape or the history that the node gave it.
_RESHAPING = {"t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_", "detach_"}
_RESHAPING |= {"resize_", "resize_as_", "set_"}

# For one place in the step, its node in each trip.
Column = tuple[Node, ...]


class _Irregular(Exception):
    """The trips differ in some other way."""


def _require(condition: object) -> None:
    if not condition:
        raise _Irregular


def _trips(nodes: list[Node], keys: list[int], start: int) -> list[Column]:
    """The nodes that come from the same lines, over and over."""
    later = keys[start + 1 : start + 1 + MOST_NODES]
    for period in (at for at, key in enumerate(later, 1) if key == keys[start]):
        end = start + period
        while keys[end : end + period] == keys[start : start + period]:
            end += period
        if end - start >= LEAST_TRIPS * period:
            return [tuple(nodes[start + at : end : period]) for at in range(period)]
    return []


def _rising(x: Tensor, index: Any, at: int, first: int, last: int) -> Tensor:
    """A view of `x[index]` for each time, where the item `at` of the index goes from `first` to `last`."""
    whole = x[(*index[:at], slice(min(first, last), max(first, last) + 1), *index[at + 1 :])]
    after = Ellipsis in index[:at]
    dim = sum(not isinstance(item, int) for item in (index[at + 1 :] if after else index[:at]))
    dim = whole.dim() - 1 - dim if after else dim
    whole = whole.movedim(dim, 0)
    return whole.unsqueeze(dim + 1) if isinstance(index[at], slice) else whole


def _read(x: Tensor, index: Any, at: int, first: int, last: int) -> Tensor:
    whole = _rising(x, index, at, first, last)
    return whole.flip(0) if last < first else whole


def _write(values: Tensor, x: Tensor, index: Any, at: int, first: int, last: int) -> None:
    whole = _rising(x, index, at, first, last)
    values = values.flip(0) if last < first else values
    # A value may lack leading dimensions of its place, or have more of size 1.
    sizes = [*[1] * whole.dim(), *values.shape[1:]]
    whole[...] = values.reshape(values.shape[0], *sizes[len(sizes) + 1 - whole.dim() :])


def _join(before: list[Tensor], trips: Tensor, after: list[Tensor], dim: int, stacks: bool, order: list[int]) -> Tensor:
    """The `stack` or the `cat` of `before`, the slices of `trips` and `after`."""
    middle = trips.movedim(0, dim) if stacks else trips.movedim(0, dim).flatten(dim, dim + 1)
    before, after = ([x.unsqueeze(dim) if stacks else x for x in side] for side in (before, after))
    return laid_out(torch.cat([*before, middle, *after], dim) if before or after else middle, order)


def _impure_between(first: Node, last: Node) -> Iterator[Node]:
    while first < last and (first := first.next) is not last:
        if first.op.startswith("call_") and not is_pure(first):
            yield first


def _time_of(item: Any) -> Any:
    is_single = isinstance(item, slice) and isinstance(item.start, int) and item == slice(item.start, item.start + 1)
    return item.start if is_single else item


def _slices(column: Column, access: Any) -> tuple[Any, ...]:
    """For nodes that each reach the next slice of one tensor, the arguments of `_rising`."""
    _require(all(node.target is access and node.args[0] is column[0].args[0] for node in column))
    source: Any = column[0].args[0]
    indices: list[Any] = [index if isinstance(index := node.args[1], tuple) else (index,) for node in column]
    if not isinstance(example(source), Tensor):
        _require(name_of(source) == "unbind" and is_pure(source) and source.args)
        source, dim = (*source.args, source.kwargs.get("dim", 0))[:2]
        _require(isinstance(dim, int))
        indices = [(*[slice(None)] * (dim % example(source).dim()), *index) for index in indices]
    _require(len(set(map(len, indices))) == 1)
    map_arg(indices, lambda _: _require(False))
    _require(all(item is None or item is Ellipsis or type(item) in (int, slice) for item in indices[0]))
    moving = [at for at, items in enumerate(zip(*indices, strict=True)) if any(item != items[0] for item in items)]
    _require(len(moving) == 1 and len({type(index[moving[0]]) for index in indices}) == 1)
    times = [_time_of(index[moving[0]]) for index in indices]
    _require(all(type(time) is int for time in times))
    _require(min(times) >= 0 and list(range(min(times), min(times) + len(times))) in (times, times[::-1]))
    return source, indices[0], moving[0], times[0], times[-1]


def _are_alike(column: Column, traits: tuple[str, ...]) -> bool:
    """In shape too."""
    kinds = (
        (internals.shape_key(x), *(getattr(x, name) for name in traits)) if isinstance(x, Tensor) else None
        for x in map(example, column)
    )
    return len(set(kinds)) == 1


def _memory(nodes: Any) -> list[int]:
    return [internals.storage_of(x) for x in internals.tree_leaves(list(map(example, nodes))) if isinstance(x, Tensor)]


def _is_view(node: Node) -> bool:
    return not set(_memory([node])).isdisjoint(_memory(node.all_input_nodes))


def _is_written(column: Column, before: Node) -> bool:
    """Whether something may change one of its tensors, after the loop and before that node."""
    written: list[Node] = []
    for node in _impure_between(column[-1], before):
        map_arg((node.args[:1] if is_torchs_own(node) else node.args, node.kwargs), written.append)
    return not set(_memory(column)).isdisjoint(_memory(written))


def _joins(user: Node, column: Column, inside: set[Node]) -> bool:
    """Whether it stacks or concatenates the whole column, in either order, and nothing else of the loop."""
    if user.target not in (torch.stack, torch.cat) or not user.args or user.kwargs.keys() - {"dim"}:
        return False
    pieces = user.args[0]
    if not isinstance(pieces, list | tuple) or not isinstance(_dim_of(user), int):
        return False
    places = [at for at, piece in enumerate(pieces) if piece in inside]
    return tuple(pieces[places[0] : places[-1] + 1]) in (column, column[::-1]) and not _is_written(column, user)


def _dim_of(join: Node) -> Any:
    return (*join.args, join.kwargs.get("dim", 0))[1]


class _Loop(NamedTuple):
    """`body` takes the state, a slice of each of `sliced`, and `fixed`. It returns `results`, the state first."""

    body: GraphModule
    start: list[Node]
    sliced: list[tuple[Any, ...]]
    fixed: list[Node]
    results: list[Column]
    # Each column that is written to slices of a tensor, and where.
    writes: list[tuple[Column, tuple[Any, ...]]]
    # Each `stack` or `cat` of a whole column of `results`.
    joins: dict[Node, Column]
    # The nodes that go, and those of `results` that something still reads.
    gone: set[Node]
    read: list[Node]


class _LoopReader:
    def __init__(self, columns: list[Column]) -> None:
        self._columns, self._inside = columns, {node for column in columns for node in column}
        self._graph, self._copies = Graph(), dict[Column, Node]()
        self._before = {column[:-1]: column for column in columns}
        self._carried: list[Column] = []
        self._sliced: dict[Column, tuple[Any, ...]] = {}
        self._fixed: list[Column] = []
        self._writes: list[tuple[Column, tuple[Any, ...]]] = []

    def _operand(self, column: Column) -> Node:
        if column not in self._copies:
            if len(set(column)) == 1 or column[1:] in self._before:
                # A first state that is smaller than the rest would be broadcast, which a sum of it shows.
                _require(column[0] not in self._inside and _are_alike(column, ("device",)))
                (self._fixed if column[0] is column[1] else self._carried).append(column)
            else:
                self._sliced[column] = _slices(column, operator.getitem)
                # Slices that were taken before the loop are taken again at its start, so no mode may change between.
                source: Any = column[0].args[0]
                taken = min(column) if isinstance(example(source), Tensor) else source
                _require(all(example(node) is not None for node in _impure_between(taken, self._columns[0][0])))
            self._copies[column] = self._graph.placeholder(f"operand_{len(self._copies)}")
            self._copies[column].meta["example_value"] = example(column[-1])
        return self._copies[column]

    def _copy(self, column: Column) -> None:
        if column[0].target is operator.setitem:
            values: Any = tuple(node.args[2] for node in column)
            _require(values in self._columns)
            self._writes.append((values, _slices(column, operator.setitem)))
            return
        _require(is_pure(column[0]) and _are_alike(column, ("dtype", "device")))
        operands: list[list[Node]] = [[] for _ in column]
        forms = {repr(map_arg((n.args, n.kwargs), own.append)) for n, own in zip(column, operands, strict=True)}
        if len(forms) > 1:
            self._operand(column)
            return
        given = iter([self._operand(each) for each in zip(*operands, strict=True)])
        self._copies[column] = self._graph.node_copy(column[0], lambda _: next(given))
        self._copies[column].meta["example_value"] = example(column[-1])

    def _results(self) -> list[Column]:
        """A column that is used only in part stays as it is, or the other trips would enter its gradient."""
        stateful = {self._copies[column] for column in self._carried}
        for node in self._graph.nodes:
            stateful |= {node} if stateful.intersection(node.all_input_nodes) else set()
        states = [self._before[column[1:]] for column in self._carried]
        used = [
            c for c in self._columns if self._copies.get(c) in stateful and all(set(n.users) - self._inside for n in c)
        ]
        # Where only the last state counts, the unrolled ops fuse and store nothing.
        _require(states and len(set(states)) == len(states) and (used or self._writes))
        return list(dict.fromkeys([*states, *used, *(column for column, _ in self._writes)]))

    def _still_needed(self, results: list[Column], joins: dict[Node, Column]) -> tuple[set[Node], list[Node]]:
        replaced, gone, read = {node for column in results for node in column}, set(), []
        for node in sorted(self._inside, reverse=True):
            users = [user for user in node.users if user not in gone and user not in joins]
            if node in replaced or not users:
                gone.add(node)
                read += [node] if users else []
        # Each of those gets memory of its own.
        own = _memory(read)
        _require(len(set(own)) == len(own) and not any(map(_is_view, read)))
        return gone, read

    def read(self) -> _Loop:
        for column in self._columns:
            self._copy(column)
        for column in reversed([*self._carried, *self._sliced, *self._fixed]):
            next(iter(self._graph.nodes)).prepend(self._copies[column])
        results, sliced = self._results(), list(self._sliced.values())
        self._graph.output([self._copies[column] for column in results])
        start, fixed = ([column[0] for column in table] for table in (self._carried, self._fixed))
        sources, targets = [*start, *fixed, *(each[0] for each in sliced)], [where[0] for _, where in self._writes]
        # It all goes before the loop, and reads nothing that it writes.
        _require(sliced and all(node < self._columns[0][0] for node in (*sources, *targets)))
        _require(len(set(_memory(targets)) - set(_memory(sources))) == len(targets))
        body = GraphModule({}, self._graph)
        joins = {user: column for column in results for user in column[0].users if _joins(user, column, self._inside)}
        return _Loop(body, start, sliced, fixed, results, self._writes, joins, *self._still_needed(results, joins))


def _replace_uses(loop: _Loop, column: Column, whole: Node, call: Callable[..., Node]) -> None:
    for user in (user for user, joined in loop.joins.items() if joined == column):
        pieces: Any = user.args[0]
        first = min(pieces.index(column[0]), pieces.index(column[-1]))
        ordered = whole if pieces[first] is column[0] else call(torch.flip, whole, (0,))
        how = _dim_of(user) % example(user).dim(), user.target is torch.stack, order_of(example(user))
        user.target, user.args, user.kwargs = _join, (pieces[:first], ordered, pieces[first + len(column) :], *how), {}
        internals.mark_cacheable(user)
    for node in (node for node in loop.read if node in column):
        own = call(laid_out, call(operator.getitem, whole, column.index(node)), order_of(example(node)))
        own.meta["example_value"] = example(node)
        node.replace_all_uses_with(own, lambda user: user not in loop.gone)
    for where in (where for values, where in loop.writes if values == column):
        call(_write, whole, *where)


def _roll(module: GraphModule, columns: list[Column]) -> None:
    loop, graph, first = _LoopReader(columns).read(), module.graph, columns[0][0]
    _require(is_linear(loop.body, *map_arg((loop.start, loop.sliced, loop.fixed), example), _read, exact=True))
    module.add_submodule(name := f"step_{first.name}", loop.body)

    def call(function: Any, *args: Any) -> Node:
        node = graph.call_function(function, args)
        node.meta.update({key: first.meta[key] for key in ("stack_trace", "nn_module_stack") if key in first.meta})
        internals.mark_cacheable(node)
        return node

    with graph.inserting_before(first):
        found = call(fold, graph.get_attr(name), loop.start, [call(_read, *each) for each in loop.sliced], loop.fixed)
        for at, column in enumerate(loop.results):
            _replace_uses(loop, column, call(operator.getitem, found, at), call)
    for node in sorted(loop.gone, reverse=True):
        graph.erase_node(node)
    module.recompile()


def _roll_all(module: GraphModule) -> None:
    nodes, numbers = [node for node in module.graph.nodes if node.op.startswith("call_")], dict[Any, int]()
    keys, at = [numbers.setdefault((n.target, n.meta.get("stack_trace")), len(numbers)) for n in nodes], 0
    while at < len(nodes):
        columns = _trips(nodes, keys, at)
        try:
            _require(columns)
            _roll(module, columns)
        except _Irregular:
            # A loop's first trip may differ from the rest, but it is not tried again at each of those.
            if not columns or keys[max(at - len(columns), 0) : at] != keys[at : at + len(columns)]:
                at += 1
                continue
        at += len(columns) * len(columns[0])


def replace_recurrences(graph: GraphModule) -> None:
    modules = internals.graph_modules(graph)
    names = {name_of(node) for module in modules for node in module.graph.nodes}
    # Inside a transform of `torch.func`, tensors are not what they seem.
    for module in modules if not any("increment_nesting" in name or "dual_level" in name for name in names) else ():
        replace_scans(module)
        if names.isdisjoint(_RESHAPING):
            _roll_all(module)
