"""Linear recurrences."""

from braze.dialects.ops.tensor import coordinates
from braze.frontend.fx.recurrence import recur
from braze.frontend.importer.builder import Builder, Tensor
from braze.frontend.importer.registry import RULES, Rule


def _recur(b: Builder, added: Tensor, decay: Tensor, reverse: bool, ordered: bool) -> Tensor:
    def turned(x: Tensor) -> Tensor:
        step, *others = coordinates(x.rank)
        return b.view(x, added.shape, [added.shape[0] - 1 - step, *others]) if reverse else x

    wide = added.dtype.wide
    decay = b.positions(added.shape, 0).eq(0).where(0, turned(decay).to(wide))
    return turned(b.scan("sum", turned(added).to(wide), 0, decay, ordered=ordered))


# Cheap, so that training saves what the states are made from, which is often far smaller.
RULES[recur] = Rule(_recur, cheap=True)
