"""The negative log-likelihood loss. The other losses are decomposed."""

from typing import Any

from braze.dialects.ops.tensor import coordinates
from braze.dialects.types import DType
from braze.frontend.importer.addressing import INDEX_VALUES, gather
from braze.frontend.importer.builder import Builder, Tensor
from braze.frontend.importer.registry import rule

NO_REDUCTION, MEAN = 0, 1


def _targets(b: Builder, x: Tensor, target: Tensor, weight: Tensor | None, ignored: Any) -> tuple[Tensor, ...]:
    """Which targets count, each one's class, and its weight."""
    target = target.to(DType.I64)
    counted = target.ne(ignored)
    classes = counted.where(target, 0)
    if weight is None:
        return counted, classes, counted.to(x.dtype.wide)
    return counted, classes, counted.where(gather(b, weight, [classes], INDEX_VALUES[:1], weight.shape), 0)


@rule("nll_loss_forward nll_loss2d_forward")
def _nll_loss(b: Builder, x: Tensor, target: Tensor, weight: Tensor | None, reduction: int, ignored: Any) -> Any:
    target = target if x.rank > 1 else b.reshape(target, ())
    counted, classes, weights = _targets(b, x, target, weight, ignored)
    d, dim = coordinates(target.rank), min(1, x.rank - 1)
    picked = gather(b, x, [classes], [*d[:dim], INDEX_VALUES[0], *d[dim:]], [x.shape[dim]])
    losses = counted.where(-picked if weight is None else -picked * weights, 0)
    if reduction == NO_REDUCTION and x.rank > 1:
        return losses, b.constant(0, x.dtype)
    total, total_weight = (b.reduce("sum", value, range(target.rank), keep=False) for value in (losses, weights))
    return total / total_weight if reduction == MEAN else total, total_weight


@rule("nll_loss_backward nll_loss2d_backward")
def _nll_loss_backward(
    b: Builder, grad: Tensor, x: Tensor, target: Tensor, weight: Any, reduction: int, ignored: Any, total_weight: Tensor
) -> Tensor:
    counted, classes, weights = _targets(b, x, target, weight, ignored)
    slope = counted.where(-(grad / total_weight if reduction == MEAN else grad) * weights, 0).to(x.dtype)
    dim = min(1, x.rank - 1)
    rows = [1 if at == dim else size for at, size in enumerate(x.shape)]
    slope = b.reshape(slope, rows)
    hit = b.positions(x.shape, dim).to(DType.I32).eq(b.reshape(classes.to(DType.I32), rows))
    result = b.pure("braze.select", [hit.value, slope.value, b.constant(0, x.dtype).value], b.out)
    b.known_sums[result.value, dim] = slope
    return result
