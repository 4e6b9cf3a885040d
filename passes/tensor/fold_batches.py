"""Makes one matrix product of a batch whose right operands are all the same matrix."""

from dataclasses import dataclass, replace

from braze.dialects.algebra import expr
from braze.dialects.graph import Module, Op, Value
from braze.dialects.ops.tensor import CONTRACT, coordinates
from braze.dialects.types import TensorType
from braze.passes.base import Pass


def _shares_right(product: Op) -> bool:
    left, right, *bias = (value.tensor for value in product.operands)
    plain = not (bias or product.attrs.get("fixed")) and product.result.dtype is left.dtype
    if not (plain and len(left.shape) == 3 and right.strides[0] == 0 and 0 not in (*left.shape, *right.shape)):
        return False
    result = product.result.tensor
    return left.shape[0] != 1 and result == TensorType.dense(result.shape, result.dtype, result.device)


def _faster_dim(product: Op) -> int | None:
    """Of the left operand's batch and rows, if the two make one run of rows."""
    left, columns = product.operands[0].tensor, product.result.tensor.shape[2]
    (batch, rows, depth), strides = left.shape, left.strides
    if strides[0] == rows * strides[1]:
        return 1
    # The library would copy this operand. The result may need a copy instead, so it must be no larger.
    shrinks = isinstance(columns, int) and isinstance(depth, int) and columns <= depth
    return 0 if shrinks and 1 not in strides[1:] and strides[1] == batch * strides[0] else None


def _fold(product: Op, faster: int) -> list[Op]:
    """Returns the ops of the one product. The batch becomes a view of it."""
    (left, right), result, loc = product.operands, product.result.tensor, product.loc
    rows, run, (row, column) = expr.product(result.shape[:2]), result.shape[faster], coordinates(2)
    outer, inner = expr.floor_divide(row, run), expr.remainder(row, run)
    type = replace(left.tensor, shape=(rows, left.tensor.shape[2]), strides=left.tensor.strides[faster :: 2 - faster])
    index = (outer, inner, column) if faster else (inner, outer, column)
    tall = Op("braze.view", [left], [type], {"index": index, "offset": 0}, loc)
    type = replace(right.tensor, shape=right.tensor.shape[1:], strides=right.tensor.strides[1:])
    matrix = Op("braze.view", [right], [type], {"index": (0, row, column), "offset": 0}, loc)
    type = TensorType.dense((rows, result.shape[2]), result.dtype, result.device)
    folded = Op(CONTRACT, [tall.result, matrix.result], [type], product.attrs, loc)
    at = coordinates(3)
    product.name, product.operands = "braze.view", [folded.result]
    product.attrs = {"index": (run * at[1 - faster] + at[faster], at[2])} | ({"offset": 0} if faster else {})
    return [tall, matrix, folded]


@dataclass(frozen=True)
class FoldBatches(Pass):
    """Make one product of a batch whose right operand is broadcast, where the left one's rows follow on in memory.

    torch's `matmul` leaves such a batch for most operands that are not contiguous. Attention keeps its batches, since
    both of its passes must find the same scores.

        %y = contract %x : 8x4x16, (view %w : 8x16x2)      ->      %y = view (contract (view %x : 32x16), %w)
    """

    name = "fold-batches"

    def run(self, module: Module) -> None:
        if module.kernels or module.attrs.get("braze.products") == "library":
            return
        ops, after_scores = [], set[Value]()
        for op in module.main.ops:
            if op.attrs.get("scores") or not after_scores.isdisjoint(op.operands):
                after_scores.update(op.results if op.attrs.get("scores") or op.name != CONTRACT else ())
            elif op.name == CONTRACT and _shares_right(op) and (faster := _faster_dim(op)) is not None:
                ops += _fold(op, faster)
            ops.append(op)
        module.main.ops = ops
