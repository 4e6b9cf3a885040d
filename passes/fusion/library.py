"""Turns matrix products into calls of torch's library."""

import math
from collections.abc import Container
from dataclasses import dataclass
from typing import Any

from braze.dialects.graph import Module, Op, Value
from braze.dialects.ops.callees import WIDE_BMM
from braze.dialects.ops.tensor import CALL, CONTRACT, contract_sizes
from braze.dialects.target import Gpu
from braze.dialects.types import DType
from braze.passes.base import Pass
from braze.passes.fusion.products import (
    MOST_SHALLOW,
    Shape,
    elements,
    has_cores,
    is_scores,
    is_unrounded,
    library_us,
    note,
    unstored,
    users_of,
)
from braze.passes.fusion.program import Program, can_fuse
from braze.passes.fusion.storage import COMPUTED, base_of, is_alias
from braze.passes.tensor.pad_products import LEAST_WORK

# Up to this many rows, a product is bound by reading its other operand. Computing that on the way pays up to more.
FEW_ROWS, MOST_ROWS = 64, 256
# Deeper than this, fusion saves memory but no time: attention of width 256 takes 1004 us, and 699 with the library.
MOST_QUICK, HUGE_BYTES = 128, 1 << 30
# With a side this short, a product is bound by memory at any size.
MOST_THIN = 8
# The ops that may yet share a kernel with a product.
JOINS = COMPUTED | {"func.call"}

# By the ranks of the operands: the op, and the one that adds a bias.
_TARGETS = {(1, 1): ("dot",), (2, 1): ("mv", "addmv"), (2, 2): ("mm", "addmm"), (3, 3): ("bmm", "baddbmm")}


def _to_call(module: Module, product: Op, why: str) -> None:
    note(module, product, "library", why)
    left, right, *bias = product.operands
    name = "_int_mm" if left.dtype is DType.I8 else _TARGETS[len(left.tensor.shape), len(right.tensor.shape)][len(bias)]
    given = [*bias, left, right]
    operands = list(dict.fromkeys(given))
    attrs: dict[str, Any] = {"target": WIDE_BMM if is_unrounded(product) else f"aten.{name}.default", "kind": "library"}
    attrs["args"] = tuple({"operand": operands.index(value)} for value in given)
    if scales := tuple((scale, product.attrs[scale]) for scale in ("beta", "alpha") if scale in product.attrs):
        attrs["kwargs"] = scales
    product.name, product.operands, product.attrs = CALL, operands, attrs


def _feeds_kernel(value: Value, users: dict[Value, list[Op]]) -> bool:
    return any(_feeds_kernel(op.result, users) if is_alias(op) else op.name in JOINS for op in users[value])


def _is_misaligned(module: Module, product: Op) -> bool:
    shape, step = Shape.of(module, product), module.target.vector_bytes // 2
    may_pad = module.target.aligns_vectors and product.result.dtype.bits == 16 and math.prod(shape) >= LEAST_WORK
    return may_pad and bool(shape.columns % step or shape.depth % step)


def _may_outgrow_lanes(module: Module, product: Op) -> bool:
    """Prices are for the sizes that were traced. At larger ones, a GPU's lanes lose to its library."""
    sides = contract_sizes(product)[1:]
    fixed = [side for side in sides if isinstance(side, int)]
    is_thin = any(side <= MOST_THIN for side in fixed)
    return isinstance(module.target, Gpu) and len(fixed) < len(sides) and not (has_cores(product) or is_thin)


def _why_library(module: Module, product: Op, users: dict[Value, list[Op]], fused: Container[Op]) -> str | None:
    mode, shape = module.attrs.get("braze.products", "auto"), Shape.of(module, product)
    if mode == "library":
        return "products='library'"
    if any(0 in value.tensor.shape for value in product.operands):
        return "it is empty"
    if product in fused or product.attrs.get("fixed"):
        return None
    if mode == "auto" and _may_outgrow_lanes(module, product):
        return "its sizes may grow, and it cannot use tensor cores"
    larger = max(product.operands[:2], key=lambda value: elements(module, value))
    source = base_of(larger).op
    few = min(shape.rows, shape.columns) <= (MOST_ROWS if source and source.name in JOINS else FEW_ROWS)
    is_huge = elements(module, product.result) * product.result.dtype.itemsize >= HUGE_BYTES
    shallow = shape.depth <= (MOST_SHALLOW if is_huge else MOST_QUICK) and _feeds_kernel(product.result, users)
    # Only a call that is made now is padded.
    if shallow and _is_misaligned(module, product):
        shallow = any(product is source or product in region.sinks for source, region in unstored(module).items())
    return None if mode == "fused" or few or shallow else "it is large, and nothing that could join it would repay that"


def _call_large(module: Module) -> None:
    users = users_of(module)
    regions = unstored(module) if any(map(is_scores, module.main.ops)) else {}
    fused = {op for source, region in regions.items() if is_scores(source) for op in (source, *region.sinks)}
    for op in module.main.ops:
        if op.name == CONTRACT and (why := _why_library(module, op, users, fused)):
            _to_call(module, op, why)


@dataclass(frozen=True)
class CallLargeProducts(Pass):
    """Turn the matrix products that fusion could not improve into calls, so that it spends no time on them.

    What is left has few rows or columns, or is shallow and feeds a kernel. The module's attribute `braze.products`
    may ask for all products to be calls ("library"), or for none ("fused").

        %y = braze.contract %x, %w      ->      %y = call @aten.mm(%x, %w)
    """

    name = "call-large-products"

    def run(self, module: Module) -> None:
        _call_large(module)


@dataclass(frozen=True)
class LowerToLibrary(Pass):
    """Settle the matrix products that fused with nothing: each becomes a call, or a kernel if that is cheaper.

    %y = braze.contract %x, %w      ->      %y = call @aten.mm(%x, %w)
    """

    name = "lower-to-library"

    def run(self, module: Module) -> None:
        _call_large(module)
        if not any(op.name == CONTRACT for op in module.main.ops):
            return
        if not can_fuse(module):
            for op in (op for op in module.main.ops if op.name == CONTRACT):
                _to_call(module, op, "the kernels round it are scheduled already")
            return
        program = Program(module)
        calls = {}
        for step in program.linked():
            if step.product and step.kernel:
                own, library = program.kernel_us(step.kernel), library_us(module, step.product)
                why = f"alone, a kernel would take about {own:.0f} us, and the library {library:.0f} us"
                if own < program.library_us(step.product):
                    note(module, step.product, "generated", why)
                    step.product = None
                else:
                    calls[step.product] = why
        program.write()
        for op, why in calls.items():
            _to_call(module, op, why)
