"""Sorting of short rows, top-k, and membership.

Where eager's kernel is not stable, the positions that it gives to equal elements depend on its algorithm. A GPU's top-k
is followed step by step. A CPU's cannot be, so there a rule serves only if nothing reads the positions.
"""

import math
from collections.abc import Callable, Iterator
from typing import Any

import torch

from braze.dialects.algebra import expr
from braze.dialects.ops.elementwise import ELEMENTWISE
from braze.dialects.ops.tensor import CONTRACT, coordinates
from braze.dialects.types import DType, TensorType
from braze.frontend.importer.addressing import take_along
from braze.frontend.importer.builder import Builder, Tensor, decline_if
from braze.frontend.importer.promotion import result_type
from braze.frontend.importer.registry import rule
from braze.frontend.importer.rules.irregular.keys import key_in, key_of, number_of, position_in, with_position
from braze.frontend.importer.rules.views import replaced, stacked
from braze.passes.fusion.products import MOST_SHALLOW

aten = torch.ops.aten

# The longest row to sort by comparing all pairs, and the most candidates to compare each element with.
MOST_SORTED, MOST_MEMBERS = 64, 32
# Up to this length, ATen's sort on a GPU is a bitonic network of this size, unless it is asked to be stable.
NETWORK = 32
# Top-k takes a maximum for each result, up to this many, of a row that stays in registers.
MOST_ROUNDS, MOST_ROW = 8, 1024
# Putting ties in the network's order takes four kernels for 8 results.
MOST_EXCHANGED = 4
# A longer row is cut down to its best blocks, if all rows have this many elements, and so small a part is left.
LEAST_SIFTED, SIFTED_SHARE, LEAST_BLOCK = 1 << 22, 8, 32
# Candidates that are sums are computed again. Reading this many bytes of terms is taken to cost as much as ranking one.
RANKED_BYTES, LEAST_SUMMED_BLOCK = 64, 8


def _against_all(b: Builder, x: Tensor, dim: int) -> Tensor:
    """With `dim` moved to a new last dimension, and a size of 1 in its place."""
    d = coordinates(x.rank + 1)
    return b.view(x, [*replaced(x.shape, dim, 1), x.shape[dim]], replaced(d[:-1], dim, d[-1]))


def _order(b: Builder, keys: Tensor, dim: int) -> Tensor:
    """The positions in a stable rising order. An element's place is the number of those that come before it."""
    own, other = b.reshape(keys, [*keys.shape, 1]), _against_all(b, keys, dim)
    here, there = (b.positions(x.shape, at).to(DType.I32) for x, at in ((own, dim), (other, keys.rank)))
    before = (other < own) | (other.eq(own) & (there < here))
    places = b.reduce("sum", before.to(DType.I32), [keys.rank], keep=False)
    return b.reduce("sum", _against_all(b, places, dim).eq(here).where(there, 0), [keys.rank], keep=False)


@rule("sort.default sort.stable", fusible=False)
def _sort(b: Builder, x: Tensor, dim: int = -1, descending: bool = False, stable: Any = False) -> list[Tensor]:
    decline_if(not x.rank or x.shape[dim] not in range(1, MOST_SORTED + 1))
    dim = x.dim(dim)
    # With a negative NaN in the row, eager's result on a GPU is not this order.
    decline_if(b.on_gpu and (x.dtype.is_float or (not stable and 1 in b.used and x.shape[dim] in range(NETWORK + 1))))
    # The two zeros are equal.
    keys = key_of(b, x + 0 if x.dtype.is_float else x)
    order = _order(b, ~keys if descending else keys, dim)
    return [take_along(b, x, dim, order), order]


def _exchanges(count: int) -> Iterator[tuple[int, int, bool | None]]:
    """What the network does to `count` elements, which are named by where they start. Empty places only move them.

    `(i, j, first)` exchanges two if "i is better than j" equals `first`. The last items, with None, give the order.
    """
    places: list[int | None] = [*range(count), *[None] * (NETWORK - count)]
    for size in (1 << power for power in range(1, NETWORK.bit_length())):
        for stride in (size >> power for power in range(1, size.bit_length())):
            for low in (low for low in range(NETWORK) if not low & stride):
                i, j, falls = places[low], places[low + stride], bool(low & size)
                if i is not None and j is not None:
                    yield i, j, falls
                elif (j is None) == falls:
                    places[low], places[low + stride] = j, i
    yield from ((at, at, None) for at in places if at is not None)


def _as_on_a_gpu(best: list[Tensor], merit: Callable[[Tensor], Tensor], ordered: bool) -> list[Tensor]:
    """ATen lists those that beat the last by position, and then its equals. Then the network sorts that list."""

    def exchange(i: int, j: int, condition: Tensor) -> None:
        best[i], best[j] = condition.where(best[j], best[i]), condition.where(best[i], best[j])

    last = key_in(best[-1])
    # The last is in its place already, and so are its equals.
    for end in range(1, len(best) - 1):
        for at in range(end, 0, -1):
            earlier = position_in(best[at]) < position_in(best[at - 1])
            exchange(at - 1, at, earlier & key_in(best[at]).ne(last))
    if not ordered:
        return best
    result = []
    for i, j, first in _exchanges(len(best)):
        if first is None:
            result.append(best[i])
        else:
            better = merit(best[i]) > merit(best[j])
            exchange(i, j, better if first else ~better)
    return result


def _by_rounds(b: Builder, x: Tensor, k: int, dim: int, largest: bool, ordered: bool) -> list[Tensor]:
    def turned(key: Tensor) -> Tensor:
        return key if largest else ~key

    def merit(placed: Tensor) -> Tensor:
        """Choosing tells the two zeros apart, and sorting does not."""
        key = key_in(placed)
        return key.eq(-1).where(0, key) if x.dtype.is_float else key

    placed = with_position(b, turned(key_of(b, x)), dim)
    best = [b.reduce("max", placed, [dim])]
    while len(best) < k:
        best.append(b.reduce("max", (placed < best[-1]).where(placed, DType.I64.limits[0]), [dim]))
    if b.on_gpu and (1 in b.used or not ordered):
        best = _as_on_a_gpu(best, merit, ordered)
    found = stacked(b, best, dim)
    return [number_of(b, turned(key_in(found)), x.dtype), position_in(found)]


def _library(b: Builder, x: Tensor, k: int, dim: int, largest: bool, ordered: bool) -> list[Tensor]:
    x = b.pure("braze.convert", [x.value], TensorType.dense(x.shape, x.dtype, b.device))
    types = [TensorType.dense(replaced(x.shape, dim, k), dtype, b.device) for dtype in (x.dtype, DType.I64)]
    return b.library(aten.topk.default, [x, k, dim, largest, ordered], {}, types)


def _block_size(b: Builder, x: Tensor, k: int) -> int:
    """One that shares the work evenly between the blocks' best elements and the candidates."""
    share, value = b.hint(x.shape[-1]) // k, x.value
    while (op := value.op) and op.name.removeprefix("braze.") in (*ELEMENTWISE, "view"):
        value = max(op.operands, key=lambda operand: b.hint(operand.tensor.numel))
    if not op or op.name not in (CONTRACT, "braze.reduce"):
        return max(LEAST_BLOCK, 1 << math.isqrt(share).bit_length())
    terms = op.operands[0].tensor
    depth = b.hint(terms.shape[-1]) if op.name == CONTRACT else b.hint(terms.numel) // b.hint(value.tensor.numel)
    cost = 2 + min(depth, MOST_SHALLOW) * terms.dtype.itemsize // RANKED_BYTES
    return max(LEAST_SUMMED_BLOCK, 1 << math.isqrt(share // cost).bit_length())


def _by_blocks(b: Builder, x: Tensor, k: int, dim: int, largest: bool, ordered: bool) -> list[Tensor]:
    """The best `k` lie in the `k` blocks with the best elements. So `x` is read once, and need not be stored.

    Those blocks keep their order, so that the library then treats ties as it would in the whole row.
    """
    decline_if(b.hint(x.type.numel) < LEAST_SIFTED or k > MOST_SORTED or not x.dtype.is_float or dim != x.rank - 1)
    length, size, d = x.shape[dim], _block_size(b, x, k), coordinates(x.rank + 1)
    decline_if(SIFTED_SHARE * k * size > b.hint(length) or not b.facts.nonnegative(length - k * size))
    index = [*d[:dim], b.facts.simplify(d[dim] * size + d[-1])]
    whole = expr.exact_quotient(length, size) is not None
    index[-1] = index[-1] if whole else expr.minimum(index[-1], length - 1)
    keys = key_of(b, b.view(x, [*x.shape[:dim], expr.ceil_divide(length, size), size], index))
    blocks = _library(b, b.reduce("max" if largest else "min", keys, [x.rank], keep=False), k, dim, largest, False)[1]
    blocks = take_along(b, blocks, dim, _order(b, blocks.to(DType.I32), dim))
    places = b.reshape(blocks, [*blocks.shape, 1]) * size + b.positions([size], 0)
    places = b.reshape(places, [*x.shape[:dim], k * size])
    candidates = take_along(b, x, dim, places if whole else places.apply("min", length - 1))
    if not whole:
        candidates = (places < length).where(candidates, -math.inf if largest else math.nan).to(x.dtype)
    values, found = _library(b, candidates, k, dim, largest, ordered)
    return [values, take_along(b, blocks, dim, found.apply("truncdiv", size)) * size + (found & size - 1)]


@rule("topk.default", fusible=False)
def _top(b: Builder, x: Tensor, k: Any, dim: int = -1, largest: bool = True, ordered: bool = True) -> list[Tensor]:
    decline_if(not x.rank or not isinstance(k, int) or k < 1 or not (b.on_gpu or (ordered and 1 not in b.used)))
    dim = x.dim(dim)
    most = MOST_EXCHANGED if 1 in b.used or not ordered else MOST_ROUNDS
    is_short = k <= most and x.shape[dim] in range(MOST_ROW + 1)
    return (_by_rounds if is_short else _by_blocks)(b, x, k, dim, largest, ordered)


@rule("isin.Tensor_Tensor")
def _is_member(b: Builder, x: Tensor, members: Tensor, assume_unique: bool = False, invert: bool = False) -> Tensor:
    decline_if(members.type.numel not in range(MOST_MEMBERS + 1))
    dtype = result_type(*(b.reshape(each, [each.type.numel]) for each in (x, members)))
    pairs = b.reshape(x, [*x.shape, 1]).to(dtype).eq(b.reshape(members, [members.type.numel]).to(dtype))
    found = b.reduce("max", pairs, [x.rank], keep=False)
    return ~found if invert else found
