"""Keeps the strides of a permuted tensor that is written in place.

Tracing turns `x.tril_()` into `x.tril()`, whose result is contiguous, and `x` then takes on those strides. A copy keeps
its target's, so the call becomes `x.copy_(x.clone().tril_())`.
"""

from torch import Tensor
from torch.fx import GraphModule, Node

from braze.frontend.compat import internals
from braze.frontend.tracing.dynamo_nodes import is_torchs_own, name_of
from braze.frontend.tracing.written_views import tensors_of

# The pure forms of these do not follow their operand's layout.
_CONTIGUOUS = """
    addbmm_ addmm_ addr_ baddbmm_ bernoulli_ cumprod_ cumsum_ fill_ index_add_ index_copy_ index_reduce_ masked_fill_
    masked_scatter_ put_ renorm_ scatter_ scatter_add_ scatter_reduce_ tril_ triu_ zero_
"""


def _is_permuted(x: Tensor) -> bool:
    """At the traced sizes. A wrong guess changes no value. Nothing can be copied into an expanded tensor."""
    hint = internals.size_hint
    strides = [hint(stride) for size, stride in zip(x.shape, x.stride(), strict=True) if hint(size) > 1]
    return strides != sorted(strides, reverse=True) and 0 not in strides


def keep_written_layouts(module: GraphModule) -> None:
    """In Dynamo's graph. An input keeps its own strides anyway, but not those of what is computed from it."""
    graph, names = module.graph, _CONTIGUOUS.split()
    writes = [node for node in graph.nodes if is_torchs_own(node) and name_of(node) in names and node.args]
    if not writes:
        return
    for node in writes:
        target = node.args[0]
        assert isinstance(target, Node)
        if any(map(_is_permuted, tensors_of(target))):
            with graph.inserting_before(node):
                clone = graph.call_method("clone", (target,))
            with graph.inserting_after(node):
                copy = graph.call_method("copy_", (target, node))
            clone.meta, copy.meta = dict(node.meta), dict(node.meta)
            node.replace_all_uses_with(copy, lambda user, copy=copy: user is not copy)
            node.update_arg(0, clone)
    module.recompile()
