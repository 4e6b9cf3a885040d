"""Replaces `associative_scan` and `scan` in Dynamo's graph by ordinary ops, which are then differentiated as any are.

Both are the fold `state = step(state, element)`. Where the step is linear in one value of the state, given the element
and the values that are solved already, that value is a running sum, product or linear recurrence, and takes one pass.
Any other associative step is applied as a tree, and any other `scan` stays a loop on the host.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import torch
from torch import Tensor
from torch.fx import GraphModule, Node, map_arg

from braze.frontend.compat import internals
from braze.frontend.compat.internals import HigherOrderOperator, tree_leaves
from braze.frontend.fx.recurrence import recur, shifted
from braze.frontend.tracing.dynamo_nodes import name_of, only_reads

# These update running statistics, or read memory by its strides.
_IMPURE = ("batch_norm", "instance_norm", "as_strided")


def example(node: Node) -> Any:
    return node.meta.get("example_value")


def is_pure(node: Node) -> bool:
    """Whether it does nothing but compute a result from its operands' values. What sets a mode has no result."""
    # An activation's `inplace` may be given by position.
    may_write = "inplace" in getattr(getattr(node.target, "__code__", None), "co_varnames", ())
    if example(node) is None or (may_write and any(x is True for x in node.args)):
        return False
    return (only_reads(node) or node.target is torch.einsum) and not any(word in name_of(node) for word in _IMPURE)


class _Linear(NamedTuple):
    """`decay * state + added`. A Python 1 or 0 stands for a factor or a term that is absent."""

    decay: Any
    added: Any
    # Whether the step has several factors or several terms, which then meet each other before they meet the state.
    regrouped: bool = False


# What depends on the state in any other way.
_UNKNOWN = object()
_RUNNING: dict[str, Callable[[Tensor], Tensor]] = {
    "maximum": lambda x: x.cummax(0).values,
    "minimum": lambda x: x.cummin(0).values,
    "logaddexp": lambda x: x.logcumsumexp(0),
}


def _is(term: Any, number: int) -> bool:
    return isinstance(term, int) and term == number


def _linear(name: str, dtype: torch.dtype, *args: Any) -> Any:
    """Nothing is multiplied out, since the terms could then cancel."""
    linear = [x for x in args if isinstance(x, _Linear)]
    others = [x.to(dtype) if isinstance(x, Tensor) else x for x in args if not isinstance(x, _Linear)]
    if len(linear) != 1:
        return _UNKNOWN
    (decay, added, regrouped), is_first = linear[0], args[0] is linear[0]
    match name, others:
        case "clone" | "contiguous" | "float" | "to", _ if is_first:
            return linear[0]
        case "add", [term]:
            return _Linear(decay, term, regrouped) if _is(added, 0) else _Linear(decay, added + term, True)
        case "sub", [term] if is_first:
            return _Linear(decay, added - term, regrouped or not _is(added, 0))
        case "mul", [factor] if _is(added, 0):
            return _Linear(factor, 0) if _is(decay, 1) else _Linear(decay * factor, 0, True)
        case "addcmul", [a, b]:
            return _linear(
                "add", dtype, *((linear[0], a * b) if is_first else (_linear("mul", dtype, linear[0], b), a))
            )
    return _UNKNOWN


def _results(step: GraphModule) -> list[Any]:
    return tree_leaves(step.graph.output_node().args)


def _applied(step: GraphModule, given: Sequence[Any], dtype: torch.dtype) -> list[Any]:
    """The step's results, where some of its arguments are linear in a state of that type, or unknown."""
    found = dict(zip(step.graph.find_nodes(op="placeholder"), given, strict=True))
    for node in step.graph.nodes:
        if node.op in ("placeholder", "output"):
            continue
        operands = [found[source] for source in node.all_input_nodes]
        args, kwargs = map_arg(node.args, found.__getitem__), map_arg(node.kwargs, found.__getitem__)
        if not is_pure(node) or any(x is _UNKNOWN for x in operands):
            found[node] = _UNKNOWN
        elif any(isinstance(x, _Linear) for x in operands):
            is_plain = not kwargs and getattr(example(node), "dtype", None) == dtype
            found[node] = _linear(name_of(node), dtype, *args) if is_plain else _UNKNOWN
        elif node.op == "call_method":
            found[node] = getattr(args[0], node.target)(*args[1:], **kwargs)
        else:
            found[node] = node.target(*args, **kwargs)
    return list(map_arg(_results(step), found.__getitem__))


def _like(x: Tensor, term: Any) -> Tensor:
    return term.to(x.dtype).expand_as(x) if isinstance(term, Tensor) else torch.full_like(x, term)


def _first_replaced(x: Tensor, first: Tensor) -> Tensor:
    return torch.where(torch.arange(x.shape[0], device=x.device).view(-1, *[1] * (x.dim() - 1)) == 0, first, x)


def _before(states: Tensor, start: Tensor) -> Tensor:
    return _first_replaced(shifted(states, 1), start)


def _one_by_one(count: int, solve: Callable[[list[Any], int], Any]) -> list[Any]:
    """Each value of a state, or None. `solve` gives one from those that are known so far, if it can."""
    known: list[Any] = [None] * count
    for at in [*range(count)] * count:
        if known[at] is None:
            known[at] = solve(known, at)
    return known


def _solved(combine: GraphModule, xs: Sequence[Tensor], extra: Sequence[Any], known: list[Any], at: int) -> Any:
    """One value of an associative scan's state at every step, or None."""
    x, result = xs[at], _results(combine)[at]
    own = combine.graph.find_nodes(op="placeholder")[at : 2 * len(xs) : len(xs)]
    # A maximum shares its gradient between ties, and a running one does not.
    if name_of(result) in _RUNNING and set(result.all_input_nodes) == set(own) and not x.requires_grad:
        return _RUNNING[name_of(result)](x)
    # The first step is discarded, but it takes a true state, or its gradient could be NaN.
    before = [_Linear(1, 0) if n == at else _UNKNOWN if s is None else _before(s, s[0]) for n, s in enumerate(known)]
    step = _applied(combine, [*before, *xs, *extra], x.dtype)[at]
    if not isinstance(step, _Linear) or x.dtype == torch.bool or x.is_complex():
        return None
    decay, added = (x if term is x else _first_replaced(_like(x, term), x) for term in step[:2])
    if _is(step.decay, 1):
        return added.cumsum(0, dtype=x.dtype)
    if _is(step.added, 0):
        return decay.cumprod(0, dtype=x.dtype)
    return recur(added, _like(x, step.decay), False, False) if x.is_floating_point() else None


def _as_tree(combine: Callable[..., Any], xs: Sequence[Tensor], extra: Sequence[Any]) -> list[Tensor]:
    """Scanning the pairs gives the states at odd places. Each even one is then a step further."""
    length = len(xs[0])
    if length == 1:
        return list(xs)
    odd = _as_tree(combine, tree_leaves(combine(*(x[:-1:2] for x in xs), *(x[1::2] for x in xs), *extra)), extra)
    even = tree_leaves(combine(*(x[: (length - 1) // 2] for x in odd), *(x[2::2] for x in xs), *extra))
    return [
        x.slice_scatter(a, 0, 1, None, 2).slice_scatter(b, 0, 2, None, 2) for x, a, b in zip(xs, odd, even, strict=True)
    ]


def associative_scan(combine: GraphModule, xs: Sequence[Tensor], extra: Sequence[Any]) -> tuple[Tensor, ...]:
    known = _one_by_one(len(xs), functools.partial(_solved, combine, xs, extra))
    if any(state is None for state in known):
        known = _as_tree(combine, xs, extra)
    # Dynamo has traced the rest of the graph with these strides.
    return tuple(torch.empty_like(x).copy_(state) for x, state in zip(xs, known, strict=True))


def _states(
    step: GraphModule, start: Sequence[Tensor], xs: Sequence[Tensor], fixed: Any, exact: bool, known: Any, at: int
) -> Any:
    """One value of a fold's state after each step, or None. A narrow one would be rounded at every step."""
    like, solved = example(_results(step)[at]), {n: state for n, state in enumerate(known) if state is not None}
    if not isinstance(start[at], Tensor) or like.dtype not in (torch.float32, torch.float64):
        return None

    def terms(before: dict[int, Tensor], slices: Sequence[Tensor]) -> tuple[Tensor, ...]:
        state = [_Linear(1, 0) if n == at else before.get(n, _UNKNOWN) for n in range(len(start))]
        found = _applied(step, [*state, *slices, *fixed], like.dtype)[at]
        if not isinstance(found, _Linear) or (exact and found.regrouped):
            return ()
        given = (found.decay, found.added, start[at])
        return tuple(
            torch.broadcast_tensors(*(torch.as_tensor(x, dtype=like.dtype, device=like.device) for x in given))
        )

    if not (found := torch.vmap(terms)({n: _before(state, start[n]) for n, state in solved.items()}, xs)):
        return None
    decay, added, first = found
    return recur(_first_replaced(added, decay * first + added), decay, False, True)


def fold(step: GraphModule, start: Sequence[Tensor], xs: Sequence[Tensor], fixed: Sequence[Any]) -> list[Tensor]:
    """Each result of a linear step at every step, stacked. The first are the state."""
    if internals.fake_mode([]) is None:
        # Outside tracing, Dynamo's graph is running in eager, for some transform.
        trips = [start]
        for slices in zip(*xs, strict=True):
            trips.append(tree_leaves(step(*trips[-1][: len(start)], *slices, *fixed)))
        return list(map(torch.stack, zip(*trips[1:], strict=True)))
    states = _one_by_one(len(start), functools.partial(_states, step, start, xs, fixed, False))
    solved = _results(step)[: len(start)]

    def results(before: Sequence[Tensor], after: Sequence[Tensor], slices: Sequence[Tensor]) -> list[Tensor]:
        known = dict(zip(solved, after, strict=True))
        return tree_leaves(torch.fx.Interpreter(step).run(*before, *slices, *fixed, initial_env=known))

    return list(torch.vmap(results)(list(map(_before, states, start)), states, xs))


def _is_traced(x: Any) -> bool:
    """Whether it stands for a plain tensor, and not for a number or a subclass."""
    return isinstance(x, Tensor) and hasattr(x, "fake_mode")


def is_linear(step: GraphModule, start: Any, xs: Any, fixed: Any, whole: Callable[..., Tensor], exact: bool) -> bool:
    """Whether `fold` serves, on these examples. Each of `xs` is the arguments from which `whole` makes one.

    With `exact`, the states must round as the step's own ops round them.
    """
    calls = [node for node in step.graph.nodes if node.op not in ("placeholder", "output")]
    wanted: list[Any] = [example(node) if isinstance(node, Node) else None for node in _results(step)]
    if not start or not all(map(is_pure, calls)) or not all(map(_is_traced, wanted)):
        return False
    if not all(_is_traced(x) for x in tree_leaves((start, xs, fixed)) if isinstance(x, Tensor)):
        return False
    with wanted[0].fake_mode, internals.enable_python_dispatcher(), torch.no_grad():
        try:
            xs = [whole(*each) for each in xs]
            states = _one_by_one(len(start), functools.partial(_states, step, start, xs, fixed, exact))
            if any(state is None for state in states):
                return False
            found = fold(step, start, xs, fixed)
        except RuntimeError:
            # `vmap` refuses a step that draws random numbers, or reads a number from a tensor.
            return False
    return all((x.dtype, x.shape[1:]) == (y.dtype, y.shape) for x, y in zip(found, wanted, strict=True))


def scan(step: GraphModule, start: Sequence[Tensor], xs: Sequence[Tensor], fixed: Sequence[Any]) -> tuple[Tensor, ...]:
    found = fold(step, start, xs, fixed)
    last = (torch.empty_like(first).copy_(states[-1]) for first, states in zip(start, found, strict=False))
    return *last, *(y.clone(memory_format=torch.contiguous_format) for y in found[len(start) :])


def replace_scans(module: GraphModule) -> None:
    """Torch's own gradient of an associative scan takes memory for every pair of steps, and leaves out what one value
    of the state owes to another.
    """
    for node in module.graph.nodes:
        name = node.target.name() if isinstance(node.target, HigherOrderOperator) else ""
        if name == "scan" and not node.kwargs:
            start, xs, fixed = map_arg(node.args[1:], example)
            step = cast(GraphModule, module.get_submodule(node.args[0].target))
            name = name if xs and is_linear(step, start, [(x,) for x in xs], fixed, lambda x: x, exact=False) else ""
        if name in ("scan", "associative_scan") and not node.kwargs:
            node.target = scan if name == "scan" else associative_scan
            internals.mark_cacheable(node)
            module.recompile()
