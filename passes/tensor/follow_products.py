"""Keeps a value in the layout of the matrix products round it, where nothing can see eager's."""

from dataclasses import dataclass

from braze.dialects.graph import Module, Value
from braze.dialects.ops.elementwise import ELEMENTWISE
from braze.dialects.ops.tensor import CONTRACT
from braze.dialects.types import TensorType
from braze.passes.base import Pass

_ELEMENTWISE = {f"braze.{name}" for name in ELEMENTWISE}
# They read an operand by its logical indices alone.
_BLIND = _ELEMENTWISE | {"braze.reduce"}


def _by_rows(type: TensorType) -> TensorType:
    return TensorType.dense(type.shape, type.dtype, type.device)


@dataclass(frozen=True)
class FollowProducts(Pass):
    """Lay out by rows what is computed elementwise from a product's result, if only kernels read it.

    Eager gives a sum the layout of its first term. So a residual stream that begins transposed stays so, and each layer
    would transpose twice, and take its norms across the contiguous axis.

        %s = braze.add %transposed, %product : transposed      ->      %s = braze.add %transposed, %product : by rows
    """

    name = "follow-products"

    def run(self, module: Module) -> None:
        ops = module.main.ops
        seen = {value for op in ops if op.name not in _BLIND for value in op.operands}
        by_rows: set[Value] = set()
        for op in ops:
            if op.name in _ELEMENTWISE:
                follows = any(x in by_rows and x.tensor.shape == op.result.tensor.shape for x in op.operands)
                if follows and op.result not in seen:
                    op.result.type = _by_rows(op.result.tensor)
            else:
                follows = op.name == CONTRACT or (op.name == "braze.view" and op.operands[0] in by_rows)
            if follows and op.result.type == _by_rows(op.result.tensor):
                by_rows.add(op.result)
