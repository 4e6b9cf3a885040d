"""What a matrix product costs in torch's library, and which products are never stored."""

import math
from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

from braze.dialects.algebra import expr
from braze.dialects.graph import Module, Op, Value
from braze.dialects.ops.elementwise import COMPARISONS, ELEMENTWISE
from braze.dialects.ops.tensor import CONTRACT, contract_sizes
from braze.dialects.target import Cpu
from braze.dialects.types import DType, TensorType
from braze.passes.typical import hint

# A product is shallow up to this depth, if its result has this many times the elements of its operands.
MOST_SHALLOW, LEAST_GROWTH = 256, 2
# Up to this depth, a product takes less than the trips through memory that it saves: on tensor cores, and on lanes.
MOST_DEPTH, MOST_DEPTH_ON_LANES = 64, 16
# An elementwise op spreads its operands if its result has this many times their elements.
LEAST_SPREAD = 8
# A view with this small a share of a result, such as its diagonal or one column, is cheap to compute by itself.
LEAST_LINES = 64
# What a call of the library takes besides its launch, and the share of the memory's bandwidth that it reaches.
LIBRARY_US, LIBRARY_BANDWIDTH = 1.0, 0.9
# A GPU's library pads a matrix to these rows, columns and depth, and a processor takes this long over each.
LEAST_TILE, MATRIX_US = (64, 64, 32), 0.2
# How many times as long it takes in 16 bits over rows that do not start on 16 bytes: 524288 x 7 by 7 x 32 takes 50 us.
MISALIGNED = 3
# On a CPU, each matrix of a batch takes this long besides its arithmetic.
CPU_MATRIX_US = 0.02
# CPUs and their libraries differ widely, so there a price counts for this much of itself.
CPU_TRUST = 0.6
# Few rows that are symbolic may be many in a later call, so generated code must promise this much to be chosen.
SYMBOLIC_MARGIN = 2.0

POWERS = ("braze.exp", "braze.exp2", "braze.fast_exp")


class Shape(NamedTuple):
    """At typical sizes."""

    batch: int
    rows: int
    columns: int
    depth: int

    @staticmethod
    def of(module: Module, product: Op) -> "Shape":
        return Shape(*(hint(size, module.symbols) for size in contract_sizes(product)))

    def __str__(self) -> str:
        return f"{self.batch} x " * (self.batch != 1) + f"{self.rows} x {self.depth} by {self.depth} x {self.columns}"


def elements(module: Module, value: Value) -> int:
    type = value.type
    return min(hint(type.numel, module.symbols), hint(type.span, module.symbols)) if isinstance(type, TensorType) else 0


def memory_us(module: Module, *values: Value) -> float:
    return sum(elements(module, value) * value.dtype.itemsize for value in values) / module.target.memory_bytes_per_us


def _has_odd_rows(module: Module, product: Op) -> bool:
    tensors, step = [value.tensor for value in (*product.operands[:2], product.result)], module.target.vector_bytes // 2
    strides = (stride for tensor in tensors for stride in tensor.strides[-2:] if isinstance(stride, int) and stride > 1)
    return module.target.aligns_vectors and tensors[0].dtype.bits == 16 and any(stride % step for stride in strides)


def library_us(module: Module, product: Op) -> float:
    target, (batch, *sides) = module.target, Shape.of(module, product)
    rate = target.product_rate(product.operands[0].dtype, product.attrs.get("tf32", False))
    if isinstance(target, Cpu):
        work = batch * (CPU_MATRIX_US + math.prod(sides) / rate)
    else:
        # One row or column has kernels of its own.
        least = LEAST_TILE if min(sides[:2]) > 1 else (1, 1, 1)
        padded = math.prod(expr.ceil_divide(side, step) * step for side, step in zip(sides, least, strict=True))
        work = batch * max(padded / rate, MATRIX_US / target.processors * (min(sides[:2]) > 1))
    work = max(work, memory_us(module, *product.operands, product.result) / LIBRARY_BANDWIDTH)
    us = (
        target.launch_us
        + LIBRARY_US
        + work * (MISALIGNED if min(sides[:2]) > 1 and _has_odd_rows(module, product) else 1)
    )
    us *= CPU_TRUST if isinstance(target, Cpu) else 1
    few = contract_sizes(product)[1 if sides[0] <= sides[1] else 2]
    return us if isinstance(few, int) or min(sides[:2]) > MOST_SHALLOW else us / SYMBOLIC_MARGIN


def note(module: Module, product: Op, who: str, why: str) -> None:
    """For the report."""
    line = f"{Shape.of(module, product)} at {product.loc}: {who}: {why}"
    module.attrs["braze.product_choices"] = (*module.attrs.get("braze.product_choices", ()), line)


def users_of(module: Module) -> dict[Value, list[Op]]:
    users: dict[Value, list[Op]] = defaultdict(list)
    for op in module.main.ops:
        for operand in op.operands:
            users[operand].append(op)
    return users


class Region(NamedTuple):
    """A value that is far larger than its operands, all that follows from it and is as large, and what reduces it."""

    values: set[Value]
    sinks: list[Op]


def _region(module: Module, source: Op, users: Mapping[Value, list[Op]]) -> Region | None:
    """None if any of it must be stored."""
    size, found, sinks = elements(module, source.result), [source.result], []
    values, lines, scores = {source.result}, set[Value](), is_scores(source)
    for value in found:
        for op in users[value]:
            name = op.name.removeprefix("braze.")
            if name == "view" and not scores and (value in lines or elements(module, op.result) * LEAST_LINES <= size):
                lines.add(op.result)
            copies = name == "view" and "offset" not in op.attrs and op.result in lines
            takes = name in ("reduce", "contract", "gather") or copies or (name in ELEMENTWISE and value in lines)
            shrinks = takes and elements(module, op.result) * LEAST_GROWTH <= size
            # The gradient of a bias that is gathered for each query.
            scatters = name == "scatter" and value is op.operands[1] and elements(module, op.result) < size
            if shrinks or (scores and (name == "contract" or scatters)):
                sinks.append(op)
            elif name not in ELEMENTWISE and name not in ("view", "insert"):
                return None
            elif op.result not in values:
                values.add(op.result)
                found.append(op.result)
    return Region(values, list(dict.fromkeys(sinks)))


def _meets_itself(module: Module, product: Op, region: Region) -> bool:
    """In a comparison, as in `d == d.amin()`. Two kernels that compute it may add in different orders.

    In f32 that also upsets `exp(s - s.amax())`, unless one pass takes the maximum and the sum: at scores of 1e7, their
    last bit is a factor of e.
    """
    sinks = [(sink.attrs.get("kind"), sink.attrs.get("dims")) for sink in region.sinks]
    one_pass = [kind for kind, _ in sinks] == ["max", "sum"] and sinks[0][1] == sinks[1][1]
    powers = POWERS if product.result.dtype is DType.F32 and not one_pass else ()
    # `summed` is what follows from a sink, such as `s - s.amax()`.
    derived, summed = {product.result}, set[Value]()
    for op in module.main.ops:
        if not derived.isdisjoint(op.operands):
            compares = op.name.removeprefix("braze.") in COMPARISONS and not region.values.isdisjoint(op.operands)
            follows = not summed.isdisjoint(op.operands)
            if compares and (follows or len(derived.intersection(op.operands)) > 1):
                return True
            if follows and op.name in powers and op.result in region.values:
                return True
            derived.update(op.results)
            summed.update(op.results if follows or op in region.sinks else ())
    return False


def _grows(module: Module, op: Op, times: int) -> bool:
    return elements(module, op.result) >= times * sum(elements(module, value) for value in op.operands[:2]) > 0


def is_scores(op: Op) -> bool:
    return op.name == CONTRACT and op.attrs.get("scores", False)


def has_cores(product: Op) -> bool:
    """Whether a GPU's tensor cores take its operands."""
    return product.operands[0].dtype.bits < 32 or product.attrs.get("tf32", False)


def is_unrounded(product: Op) -> bool:
    return product.result.dtype.is_float and product.result.dtype is not product.operands[0].dtype


def unstored(module: Module) -> dict[Op, Region]:
    """The large values round products that each kernel may compute again: results of shallow products that are only
    ever reduced, and operands that are spread from small tensors, such as one-hot rows.
    """
    products = [op for op in module.main.ops if op.name == CONTRACT]
    if not products or module.attrs.get("braze.batch_invariant"):
        return {}
    users, found = users_of(module), {}
    for op in products:
        shallow = _grows(module, op, LEAST_GROWTH) and Shape.of(module, op).depth <= MOST_SHALLOW
        # A batch is left unrounded so that a sum over it, such as over heads that share their keys, can join it.
        summed = is_unrounded(op) and Shape.of(module, op).batch > 1
        region = _region(module, op, users) if shallow or is_scores(op) or summed else None
        if region and (is_scores(op) or not _meets_itself(module, op, region)):
            found[op] = region
    taken = {value for region in found.values() for value in region.values}
    for op in module.main.ops:
        spreads = len(op.operands) == 2 and op.name.removeprefix("braze.") in ELEMENTWISE and op.result not in taken
        region = _region(module, op, users) if spreads and _grows(module, op, LEAST_SPREAD) else None
        if region and taken.isdisjoint(region.values) and any(sink.name == CONTRACT for sink in region.sinks):
            found[op] = region
            taken |= region.values
    return found


def sums_beside_products(module: Module, region: Region) -> list[Value]:
    """Those that a product's sweep can take on its way: of everything, or along its depth, as a norm's gradient is."""
    shapes = [Shape.of(module, sink) for sink in region.sinks if sink.name == CONTRACT]
    kept = {count for shape in shapes for count in (1, shape.batch * max(shape.rows, shape.columns))}
    return [op.result for op in region.sinks if op.attrs.get("kind") == "sum" and elements(module, op.result) in kept]


def stored_us(module: Module, regions: Mapping[Op, Region]) -> float:
    """With the library. Reductions read a result two at a time, and a product needs its operand written first.

    Scores have been chosen for fusion already, in both graphs at once.
    """
    if any(map(is_scores, regions)):
        return math.inf
    total, sinks = 0.0, {sink for region in regions.values() for sink in region.sinks}
    for source, region in regions.items():
        passes = expr.ceil_divide(sum(sink.name == "braze.reduce" for sink in region.sinks), 2)
        passes += 2 * (len(region.values) > 1 and any(sink.name == CONTRACT for sink in region.sinks))
        if source.name == CONTRACT:
            # A result that fits the cache costs little to read again.
            cached = elements(module, source.result) * source.result.dtype.itemsize <= module.target.shared_cache_bytes
            total += library_us(module, source) + passes * memory_us(module, source.result) / (2 if cached else 1)
        else:
            total += module.target.launch_us + max(memory_us(module, value) for value in region.values)
    return total + sum(library_us(module, op) if op.name == CONTRACT else module.target.launch_us for op in sinks)
