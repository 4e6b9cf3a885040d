"""Masks that hide part of a large value which is never stored, such as attention's scores.

`sites.py` finds them, `chains.py` follows them to where they leave zeros, and `bounds.py` says where they hide nothing
and where everything. It imports `fusion`.
"""

from dataclasses import dataclass

from braze.dialects.graph import Module, Op, Value
from braze.dialects.ops.tensor import CONTRACT, KNOWN
from braze.passes.base import Pass
from braze.passes.fusion.products import unstored
from braze.passes.masks.bounds import Bounds
from braze.passes.masks.chains import chains_of
from braze.passes.masks.sites import Sites
from braze.passes.masks.writer import TensorWriter


def _annotate(writer: TensorWriter, op: Op, facts: list[tuple[Value, Value]]) -> None:
    """The last of the new ops takes over the op's result, so that its users need no change."""
    result, value = op.result, Value(op.result.type, op)
    op.results = [value]
    for condition, other in facts:
        last = Op(KNOWN, [condition, other, value], [result.type], loc=op.loc)
        writer.ops.append(last)
        value = last.result
    last.results, result.op = [result], last


def _in_order(ops: list[Op]) -> list[Op]:
    """With each op that is needed before its place moved up. A chain's first mask is bounded by its last one too."""
    placed: dict[Op, None] = {}
    for root in ops:
        pending = [root]
        while pending:
            if early := [value.op for value in pending[-1].operands if value.op and value.op not in placed]:
                pending += early
            else:
                placed[pending.pop()] = None
    return list(placed)


@dataclass(frozen=True)
class BoundMasks(Pass):
    """Tell kernels which part of each row a mask leaves visible, and in which it changes nothing.

    The mask is reduced to a stretch of each row, and of each column if a sum runs the other way. Unless inequalities
    give that, its blocks of 64 x 64 are also listed, as the bits of words. This happens once for all the heads and
    layers that share it. Loops then skip the hidden blocks, and on tensor cores leave the mask out of the full ones.

        %x = select %mask, %s, -inf      ->      %y = known (first <= j < plain_end), %s, (select %mask, %s, -inf)
                                                 %x = known not (first <= j < end), -inf, %y
    """

    name = "bound-masks"

    def run(self, module: Module) -> None:
        if any(op.name == KNOWN for op in module.main.ops):
            return
        regions = [region for source, region in unstored(module).items() if source.name == CONTRACT]
        sites = Sites(module, {value for region in regions for value in region.values})
        if not (chains := chains_of(sites)):
            return
        ending = {chain.sites[0].op: chain for chain in chains}
        # A gradient meets the same masks again.
        sharing = {site.key: chain for chain in chains for site in chain.sites}
        found = [(site, sites.summed(op.result)) for op in module.main.ops if (site := sites.site(op))]
        known = {site.op: (site, dims) for site, dims in found if site.key in sharing and dims}
        writer = TensorWriter(module.symbols)
        for op in module.main.ops:
            writer.ops.append(op)
            if op in known:
                (site, dims), writer.loc = known[op], op.loc
                bounds = [Bounds(writer, sites.varying, sharing[site.key], dim) for dim in dims]
                facts = [(own.shown.plain, site.source) for own in bounds]
                if chain := ending.get(op):
                    fill = writer.constant(chain.fill, op.result.dtype)
                    bounds = [Bounds(writer, sites.varying, chain, dim) for dim in dims]
                    facts += [(condition, fill) for own in bounds for condition in own.hidden()]
                _annotate(writer, op, facts)
        module.main.ops = _in_order(writer.ops)
