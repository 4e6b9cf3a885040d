"""Which nodes work row by row, and which of them a loop over the rows of a product must hold.

A tensor has the rows if its first few dimensions, its lead, multiply to their number. The others are its tail.
"""

import math
import operator
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from braze.frontend.compat import internals
from braze.frontend.fx.call_kinds import draws_random
from braze.frontend.fx.traced import examples, is_forward
from braze.frontend.importer.rules import RULES
from braze.frontend.importer.statistics import (
    log_softmax_from,
    log_softmax_gradient_from,
    softmax_from,
    softmax_statistics,
)

aten = torch.ops.aten

PRODUCTS = (aten.mm.default, aten.addmm.default)
SUMS = (aten.sum.default, aten.sum.dim_IntList)
_SUMMED = (torch.float16, torch.bfloat16, torch.float32, torch.float64, torch.int64)
# Over all the rows, these are the same op of each chunk's result, which the loop knows by this name.
COLUMN_TOTALS: dict[Any, str] = {
    aten.amax.default: "amax",
    aten.amin.default: "amin",
    aten.logsumexp.default: "logsumexp",
}
RANKINGS = (aten.topk, aten.sort)
RESHAPES = (aten.view, aten._unsafe_view, aten.unsqueeze, aten.squeeze)
# These take a shape at this position.
SHAPE_AT = {aten.expand: 1, aten.slice_backward: 1, aten.select_backward: 1, aten.zeros: 0, aten.full: 0, aten.ones: 0}
# These work along the dimensions at this position.
DIMS_AT: dict[Any, int] = {
    **dict.fromkeys((aten._softmax, aten._log_softmax, aten._safe_softmax, softmax_statistics, aten.logsumexp), 1),
    **dict.fromkeys((aten.sum, aten.mean, aten.amax, aten.amin, aten.max, aten.min, aten.argmax, aten.argmin), 1),
    **dict.fromkeys((aten.gather, aten.scatter, aten.scatter_add, aten.slice, aten.select, aten.cumsum), 1),
    **dict.fromkeys((aten._softmax_backward_data, aten._log_softmax_backward_data), 2),
    **dict.fromkeys((aten.slice_backward, aten.select_backward, aten.topk), 2),
    **dict.fromkeys((aten.sort, aten.cat), 1),
    aten.linalg_vector_norm: 2,
}
# These read all of the operands at these positions for each row.
WHOLE_AT = {aten.mm: (1,), aten.addmm: (2,), aten._cdist_forward: (1,), aten.nll_loss_backward: (3, 6)}
# These check their values: an integer divisor, or the index at position 2. A dropped row is made from zeros, and so may
# fail the check.
_DIVISIONS = (aten.div, aten.floor_divide, aten.remainder, aten.fmod)
_INDEXING = (aten.gather, aten.scatter, aten.scatter_add, aten.nll_loss_backward)
_BROADCASTING = (
    *(aten._to_copy, aten.detach, aten.alias, aten.expand, softmax_from, log_softmax_from, log_softmax_gradient_from),
    *(aten.zeros, aten.ones, aten.full, aten.zeros_like, aten.ones_like, aten.full_like, aten.empty_like, aten.fill),
)


def example(node: Any) -> Any:
    """Of its first result."""
    return next(iter(examples(node)), None)


def same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    first, second = list(first), list(second)
    return len(first) == len(second) and all(map(statically_known_true, map(operator.eq, first, second)))


def is_elementwise(node: Node) -> bool:
    tagged = isinstance(node.target, internals.OpOverload) and torch.Tag.pointwise in node.target.tags
    return tagged or internals.packet(node.target) in _BROADCASTING or node.target is aten.masked_fill.Scalar


def is_reshape(node: Node) -> bool:
    """A slice that keeps everything is one too."""
    op = internals.packet(node.target)
    return op in RESHAPES or (
        op in (aten.slice, aten.slice_backward) and same(example(node).shape, example(node.args[0]).shape)
    )


def broadcasts(node: Node, at: int) -> bool:
    return is_elementwise(node) or (node.target is aten.addmm.default and at == 0)


def dims_of(node: Node) -> list[int]:
    """Those that one of `DIMS_AT` works along. Where it names none, all, or for a ranking the last."""
    at, op = DIMS_AT[internals.packet(node.target)], internals.packet(node.target)
    rank = example(node if op is aten.select_backward else node.args[0]).dim()
    given: Any = node.args[at] if len(node.args) > at else node.kwargs.get("dim", -1 if op in RANKINGS else None)
    return [dim % max(rank, 1) for dim in ([given] if isinstance(given, int) else given or range(rank))]


def reached(start: Iterable[Node], down: bool, cut: Iterable[Node] = ()) -> set[Node]:
    """They, and all that is computed from them, or that they are computed from. No path passes through `cut`."""
    found, cut = set(start), set(cut)
    pending = list(found - cut)
    while pending:
        node = pending.pop()
        fresh = set(node.users if down else node.all_input_nodes) - found - cut
        found |= fresh
        pending += fresh
    return found


class KeptRows(NamedTuple):
    """A slice of the lead, such as all positions but the last. The loop computes the other rows too, and drops them."""

    whole: tuple[Any, ...]
    kept: tuple[Any, ...]
    dim: int
    start: int
    end: int | None
    step: int


class RowUses:
    """The rows of a product's result, or of a search's source. A tensor may also have just those of one `part`."""

    def __init__(self, product: Node, columns: Any, beside: Collection[Node] = ()) -> None:
        self.product, self.count, self.columns = product, example(product).shape[0], columns
        # With those of the same shape that it meets, as a student's logits meet a teacher's.
        self.products = [product, *beside]
        self.part: KeptRows | None = None

    def lead(self, node: Any) -> int:
        """How many dimensions it has, or 0 if the node lacks the rows."""
        shape = x.shape if isinstance(x := example(node), torch.Tensor) else ()
        counts = [self.count, math.prod(self.part.kept)] if self.part else [self.count]
        leads = (n for n in range(1, len(shape) + 1) for count in counts if same([math.prod(shape[:n])], [count]))
        return next(leads, 0)

    def is_part(self, node: Any) -> bool:
        lead = self.lead(node)
        return lead > 0 and not same([math.prod(example(node).shape[:lead])], [self.count])

    def _part_of(self, node: Node) -> KeptRows | None:
        """What a slice of the lead keeps, or the gradient of one is given."""
        if node.target not in (aten.slice.Tensor, aten.slice_backward.default) or node.kwargs or is_reshape(node):
            return None
        slices = node.target is aten.slice.Tensor
        whole, kept = (node.args[0], node) if slices else (node, node.args[0])
        given: list[Any] = list(node.args[1 if slices else 2 :])
        dim, start, end, step = given + [0, None, None, 1][len(given) :]
        lead, dim = self.lead(whole), dim % example(node).dim()
        if dim >= lead or self.is_part(whole) or any(isinstance(arg, Node) for arg in given):
            return None
        return KeptRows(example(whole).shape[:lead], example(kept).shape[:lead], dim, start or 0, end, step)

    def crosses(self, node: Node) -> bool:
        """Whether it goes from all rows to the part, or back."""
        ours, its = self.part, self._part_of(node)
        if not (ours and its and same(ours.whole + ours.kept, its.whole + its.kept)):
            return False
        tails = same(self.tail(node), self.tail(node.args[0]))
        return tails and (ours.dim, ours.start, ours.step) == (its.dim, its.start, its.step)

    def tail(self, node: Any) -> tuple[Any, ...]:
        return tuple(example(node).shape[self.lead(node) :])

    def is_wide(self, node: Node) -> bool:
        width = math.prod(map(internals.size_hint, self.tail(node))) if self.lead(node) else 0
        return 2 * width > internals.size_hint(self.columns)

    def is_row_wise(self, node: Node) -> bool:
        """Whether each row of its result needs only that row of the operands that have rows."""
        op, lead = internals.packet(node.target), self.lead(node)
        if node.target is operator.getitem:
            return bool(lead) and self.is_row_wise(node.all_input_nodes[0])
        if not lead or node.target not in RULES or draws_random(node.target) or node.target is aten.view.dtype:
            return False
        if any(isinstance(x, torch.Tensor) and x.device != example(self.product).device for x in examples([node])):
            return False
        has_channels = node.kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d)
        if has_channels or any(isinstance(x, torch.Tensor) for x in examples(node.kwargs)):
            return False
        if op in _DIVISIONS and self.is_part(node) and not example(node).is_floating_point():
            return False
        if is_elementwise(node) or self.crosses(node):
            return True
        if is_reshape(node):
            return bool(self.lead(node.args[0])) and self.is_part(node.args[0]) == self.is_part(node)
        if op is aten.bmm:
            return lead == 1
        if op in WHOLE_AT:
            rows = node.args[op is aten.nll_loss_backward or op is aten.addmm]
            return lead == 1 and example(rows).dim() == example(node).dim() == 2
        if op not in DIMS_AT or min(dims_of(node), default=0) < lead:
            return False
        tensors = [x for x in examples(node.args) if isinstance(x, torch.Tensor)]
        return all(same(x.shape[:lead], example(node).shape[:lead]) for x in tensors)

    def is_total(self, node: Node, among: Collection[Node]) -> bool:
        """Whether it takes all the rows of one of `among`: a sum, a statistic or an element of each column, or a
        product whose depth they are.
        """
        if node.target is operator.getitem:
            return self.is_total(node.all_input_nodes[0], among)
        if node.target in (*COLUMN_TOTALS, softmax_statistics, aten.gather.default):
            x = example(source := node.args[0])
            is_matrix = x.dim() == 2 and x.is_floating_point() and self.lead(source) == 1 and not self.is_part(source)
            return is_matrix and dims_of(node) == [0] and node.target in RULES
        if node.target in SUMS:
            lead = self.lead(node.args[0])
            return lead > 0 and set(range(lead)) <= set(dims_of(node)) and example(node).dtype in _SUMMED
        if node.target is not aten.mm.default:
            return False
        left, right = (arg for arg in node.args if isinstance(arg, Node))
        if left in among:
            return left.target is aten.t.default and self.lead(left.args[0]) == 1
        return right in among and self.lead(right) == 1

    def _is_transposed(self, node: Node) -> bool:
        return node.target is aten.t.default and all(
            user.target is aten.mm.default and user.args[1] is not node for user in node.users
        )

    def _is_met_by_rows(self, node: Node, among: Collection[Node]) -> bool:
        """Whether it takes its operands of `among` row by row, and does not spread one over the rows."""
        whole = WHOLE_AT.get(internals.packet(node.target), ())
        for at, arg in ((at, arg) for at, args in enumerate(node.args) for arg in internals.tree_leaves(args)):
            if isinstance(arg, Node) and arg in among:
                if at in whole or arg.target is aten.t.default or self.is_total(arg, among):
                    return False
                if self.is_part(arg) != self.is_part(node) and not self.crosses(node):
                    return False
                if at == 2 and internals.packet(node.target) in _INDEXING and self.is_part(node):
                    return False
                if broadcasts(node, at) and not (self.lead(arg) and len(self.tail(arg)) == len(self.tail(node))):
                    return False
        return True

    def fits(self, node: Node, among: Collection[Node]) -> bool:
        """Whether it can be in one loop with `among`. A total is known only once the loop has ended."""
        if self._is_transposed(node) or self.is_total(node, among):
            inner = [operand for operand in node.all_input_nodes if operand in among]
            if node.target is operator.getitem or (node.target is aten.gather.default and node.args[2] in among):
                return node.target is operator.getitem
            transposed = [operand for operand in inner if operand.target is aten.t.default]
            return not any(self.is_total(x, among) for x in inner) and transposed in ([], [node.args[0]])
        return self.is_row_wise(node) and self._is_met_by_rows(node, among)

    def _is_yet_to_be_split(self, node: Node) -> bool:
        """Into a value for each row, and their mean or sum."""
        if node.target is aten.mean.default:
            return bool(self.lead(node.args[0]) and self.tail(node.args[0]))
        return node.target is aten.nll_loss_forward.default and self.lead(node.args[0]) == 1

    def uses(self) -> set[Node] | None:
        """The product, all that is as wide and comes from it, and their users. None if any of that must be stored."""
        found, pending, totals = set(self.products), list(self.products), set[Node]()
        while pending:
            for user in pending.pop().users:
                if user in found or user.target is aten.sym_size.int:
                    continue
                self.part = self.part or self._part_of(user)
                if self._is_yet_to_be_split(user):
                    found.add(user)
                    continue
                multiplies = user.target in PRODUCTS
                if not self.fits(user, found - totals) or (multiplies and is_forward(user)):
                    return None
                found.add(user)
                if self.is_total(user, found):
                    totals.add(user)
                several = isinstance(user.meta["val"], tuple | list)
                wide = self.is_wide(user) and not multiplies and user not in totals
                # A loop cannot return a view, such as one column.
                if wide or several or user.target is aten.t.default or not example(user).is_contiguous():
                    pending.append(user)
        return found

    def hull(self, nodes: Collection[Node], cut: Collection[Node] = ()) -> set[Node] | None:
        """They and all that lies between them, if that can be one loop."""
        found = reached(nodes, down=True, cut=cut) & reached(nodes, down=False, cut=cut)
        found |= {user for node in found for user in node.users if user.target is operator.getitem}
        return found if all(self.fits(node, found) for node in found) else None

    def sweeps(self, uses: set[Node], unstored: set[Node], late: Collection[Node]) -> list[set[Node]]:
        """The uses, for as few loops as will do, in order. What needs a total waits for a later loop than the one that
        takes it, and the `late` nodes wait for all others. Each loop computes again what it needs of the `unstored`.
        """
        waits: dict[Node, tuple[bool, int]] = {}
        for node in sorted(reached(uses, down=True)):
            ends = node.target is not operator.getitem
            after = (
                (waits[source][0], waits[source][1] + (ends and source in uses and self.is_total(source, uses)))
                for source in node.all_input_nodes
                if source in waits
            )
            waits[node] = max([(node in late, 0), *after])
        groups = [{node for node in uses if waits[node] == key} for key in sorted(set(map(waits.__getitem__, uses)))]
        return [group & reached(group - unstored, down=False) for group in groups if group - unstored]
