"""Gives one call of the library the work of several steps."""

from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

from braze.dialects.algebra import expr
from braze.dialects.algebra.expr import Size
from braze.dialects.graph import Module, Op, Value
from braze.dialects.ops.tensor import CONTRACT, coordinates
from braze.dialects.types import DType, TensorType
from braze.passes.base import Pass
from braze.passes.fusion.library import FEW_ROWS
from braze.passes.fusion.products import MOST_SHALLOW, Shape, note, users_of
from braze.passes.fusion.storage import base_of, is_alias, is_computed


def _matrix_products(module: Module) -> list[Op]:
    if module.kernels or module.attrs.get("braze.products") == "library":
        return []
    return [op for op in module.main.ops if op.name == CONTRACT and len(op.result.tensor.shape) == 2]


def _is_dense(value: Value) -> bool:
    return value.type == TensorType.dense(value.tensor.shape, value.dtype, value.tensor.device)


def _readers(value: Value, users: dict[Value, list[Op]]) -> list[Op]:
    """The ops that use it or an alias of it."""
    return [each for op in users[value] for each in (_readers(op.result, users) if is_alias(op) else [op])]


def _is_in_memory(value: Value) -> bool:
    return not is_computed(base_of(value))


@dataclass(frozen=True)
class FoldBias(Pass):
    """Add a bias in a product's own epilogue, where the sum would otherwise be a kernel by itself.

    Only f32 and f64 qualify: a narrower product is rounded before the bias is added, and an epilogue would not do that.

        %y = braze.add (braze.contract %x, %w), %b      ->      %y = braze.contract %x, %w, %b
    """

    name = "fold-bias"

    def run(self, module: Module) -> None:
        products = _matrix_products(module)
        users, folded = users_of(module) if products else {}, set()
        for product in products:
            result = product.result
            if len(product.operands) > 2 or result.dtype not in (DType.F32, DType.F64) or len(users[result]) != 1:
                continue
            (add,) = users[result]
            if add.name != "braze.add" or add.result.type != result.type or not _is_dense(result):
                continue
            bias = add.operands[add.operands[0] is result]
            if bias.type != TensorType.dense(result.tensor.shape[1:], result.dtype) or not _is_in_memory(bias):
                continue
            if all(op.name == CONTRACT or not any(map(is_computed, op.results)) for op in _readers(add.result, users)):
                note(module, product, "bias folded in", "the sum has nothing else to fuse with")
                add.name, add.operands, add.attrs, add.loc = (
                    CONTRACT,
                    [*product.operands, bias],
                    product.attrs,
                    product.loc,
                )
                folded.add(product)
        module.main.ops = [op for op in module.main.ops if op not in folded]


class _Columns(NamedTuple):
    """An operand whose last dimension is a run of slices of `base`, along its dimension `dim`, from `start`."""

    base: Value
    dim: int
    start: Size


def _columns(value: Value) -> _Columns | None:
    rank = len(value.tensor.shape)
    names, index = [f"d{dim}" for dim in range(rank)], list[Size](coordinates(rank))
    while value.op is not None and is_alias(value.op):
        inner = {f"d{dim}": at for dim, at in enumerate(index)}
        index, value = [expr.substitute(at, inner) for at in value.op.attrs["index"]], value.op.operands[0]
    if not rank or len(index) != rank or is_computed(value):
        return None
    *depth, column = coordinates(rank)
    for dim, at in enumerate(index):
        if index[:dim] + index[dim + 1 :] == depth and expr.symbols(at - column).isdisjoint(names):
            return _Columns(value, dim, at - column)
    return None


def _join(products: list[Op], runs: list[_Columns]) -> list[Op]:
    """Returns the ops of the one product. The others become views of it."""
    first, ops = products[0], []
    width = expr.total(product.result.tensor.shape[1] for product in products)
    for operand, (base, dim, start) in zip(first.operands[1:], runs, strict=True):
        *depth, column = coordinates(len(operand.tensor.shape))
        strides = list(base.tensor.strides)
        step = strides.pop(dim)
        type = replace(operand.tensor, shape=(*operand.tensor.shape[:-1], width), strides=(*strides, step))
        attrs = {"index": (*depth[:dim], column + start, *depth[dim:]), "offset": start * step}
        ops.append(Op("braze.view", [base], [type], attrs, first.loc))
    type = TensorType.dense((first.result.tensor.shape[0], width), first.result.dtype)
    joined = Op(CONTRACT, [first.operands[0], *(op.result for op in ops)], [type], first.attrs, first.loc)
    row, column = coordinates(2)
    at: Size = 0
    for product in products:
        product.name, product.operands, product.attrs = "braze.view", [joined.result], {"index": (row, column + at)}
        at += product.result.tensor.shape[1]
    return [*ops, joined]


@dataclass(frozen=True)
class JoinProducts(Pass):
    """Make one product of those that share their left operand, and whose others lie side by side in one tensor.

    Only kernels may use the results, since they read a slice in place where a call might need a copy. Products
    that are shallow or have few rows stay apart, so that each can fuse with those kernels.

        %a = contract %x, %w[:, :4]              %y = contract %x, %w[:, :8]
        %b = contract %x, %w[:, 4:8]      ->     %a, %b = %y[:, :4], %y[:, 4:]
    """

    name = "join-products"

    def run(self, module: Module) -> None:
        products = _matrix_products(module)
        users = users_of(module) if products else {}
        groups: dict[object, dict[tuple[Size, ...], Op]] = defaultdict(dict)
        runs: dict[Op, list[_Columns]] = {}
        for product in products:
            width, others = product.result.tensor.shape[1], product.operands[1:]
            runs[product] = [run for run in map(_columns, others) if run]
            fits = len(runs[product]) == len(others) and all(x.tensor.shape == (width,) for x in others[1:])
            in_kernels = all(
                op.name != CONTRACT and any(map(is_computed, op.results)) for op in _readers(product.result, users)
            )
            _, rows, columns, depth = Shape.of(module, product)
            large = min(rows, columns) > FEW_ROWS and depth > MOST_SHALLOW
            if fits and in_kernels and large and product.result.dtype.is_float:
                key = product.operands[0], repr(product.attrs), *(run[:2] for run in runs[product])
                groups[key].setdefault(tuple(run.start for run in runs[product]), product)
        places, before = {op: at for at, op in enumerate(module.main.ops)}, {}
        for group in groups.values():
            ends = {op: tuple(start + op.result.tensor.shape[1] for start in starts) for starts, op in group.items()}
            for chain in [[op] for starts, op in group.items() if starts not in ends.values()]:
                while (following := group.pop(ends[chain[-1]], None)) is not None:
                    chain.append(following)
                if len(chain) > 1:
                    for product in chain:
                        note(module, product, "joined", f"{len(chain)} products share an input and adjacent weights")
                    before[min(chain, key=places.__getitem__)] = _join(chain, runs[chain[0]])
        module.main.ops = [each for op in module.main.ops for each in (*before.get(op, ()), op)]
