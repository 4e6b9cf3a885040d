"""Writes `scaled_dot_product_attention` out in Dynamo's graph, where generated kernels beat the library's.

It is spelled in torch's own functions, so that AOTAutograd's cache can still key the graph.
"""

import math
from collections.abc import Container
from typing import Any

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node, Proxy, map_arg
from torch.fx.proxy import GraphAppendingTracer

from braze.frontend.attention.product import has_cores
from braze.frontend.attention.scores import LEAST_SIDE
from braze.frontend.compat import internals
from braze.passes.fusion.products import MOST_SHALLOW
from braze.runtime.options import Options

aten = torch.ops.aten

PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")
# The library's tiles have more queries than this, so with fewer it works on padding.
FEW_QUERIES = 64


def arguments_of(call: Node) -> dict[str, Any]:
    return {**dict(zip(PARAMETERS, call.args, strict=False)), **call.kwargs}


def _written_out(
    example: torch.Tensor,
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: Any = None,
    enable_gqa: bool = False,
) -> Any:
    """The result has the example's type and order of strides. Queries that share keys are more rows of one matrix."""
    query, key, value = (x.to(example.dtype) for x in (query, key, value))
    batch, heads, length, width = (query.size(dim) for dim in range(4))
    groups, keys = key.size(1), key.size(2)
    rows = heads // groups * length
    scores = torch.matmul(query.reshape(batch, groups, rows, width), key.transpose(2, 3)).view(
        batch, heads, length, keys
    )
    scores = scores * (width**-0.5 if scale is None else scale)
    if is_causal:
        places = [torch.arange(size, device=example.device) for size in (length, keys)]
        scores = scores.masked_fill(places[0].unsqueeze(1) < places[1], -math.inf)
    elif attn_mask is not None and attn_mask.node.meta["example_value"].dtype is torch.bool:
        scores = torch.where(attn_mask, scores, -math.inf)
    elif attn_mask is not None:
        scores = scores + (attn_mask.to(example.dtype) if torch.is_autocast_enabled(example.device.type) else attn_mask)
    weights = aten._safe_softmax.default(scores, -1)
    weights = torch.dropout(weights, dropout_p, True) if dropout_p else weights
    weights = weights.to(example.dtype).view(batch, groups, rows, keys)
    out = torch.matmul(weights, value).view(batch, heads, length, value.size(3))
    order = sorted(range(4), key=lambda dim: -internals.size_hint(example.stride()[dim]))
    return out.permute(order).contiguous().permute([order.index(dim) for dim in range(4)])


def _can_write_out(out: torch.Tensor, given: dict[str, Any], options: Options) -> bool:
    """So that its scores are sure to stay in f32, as the library keeps them."""
    tensors, mask = [given[name] for name in PARAMETERS[:3]], given.get("attn_mask")
    is_precise = has_cores(out, options) or options.batch_invariant
    if not is_precise or any(x.dim() != 4 or x.is_nested or type(x) is not type(out) for x in tensors):
        return False
    query, key, value = ([internals.size_hint(size) for size in x.shape] for x in tensors)
    dropout, scores = given.get("dropout_p", 0.0), math.prod(query[:3]) * key[2]
    alike = query[0] == key[0] and key[:2] == value[:2] and (query[1] == key[1] or given.get("enable_gqa", False))
    shallow = max(query[3], value[3]) <= MOST_SHALLOW and 0 not in (*query, *key, *value)
    draws = isinstance(dropout, int | float) and 0 <= dropout < 1 and not (dropout and options.rng == "eager")
    stores = mask is not None and mask.requires_grad and 4 * internals.size_hint(mask.numel()) >= scores
    return alike and shallow and draws and not stores and not (mask is not None and given.get("is_causal"))


def _repays(given: dict[str, Any]) -> bool:
    """The library reads a mask for every score, and skips nothing that it hides."""
    query, key = (list(map(internals.size_hint, given[name].shape)) for name in PARAMETERS[:2])
    few = isinstance(given["query"].shape[2], int) and query[2] <= FEW_QUERIES
    return key[2] >= LEAST_SIDE and (few or given.get("attn_mask") is not None)


def write_out_attention(module: GraphModule, options: Options, outside_autocast: Container[Node]) -> None:
    graph = module.graph
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        named = arguments_of(node)
        given: Any = map_arg(named, lambda x: x.meta["example_value"])
        if not _can_write_out(out := node.meta["example_value"], given, options):
            continue
        wanted = options.batch_invariant or _repays(given)
        if options.products == "library" or (options.products == "auto" and not wanted):
            continue
        # Autocast rounds a wider mask, and the graph's own regions do not show whether it is on.
        mask = given.get("attn_mask")
        if mask is not None and mask.dtype not in (torch.bool, out.dtype) and node not in outside_autocast:
            continue
        tracer, last = GraphAppendingTracer(graph), node.prev
        with graph.inserting_before(node):
            proxies: Any = {name: Proxy(x, tracer) if isinstance(x, Node) else x for name, x in named.items()}
            result: Node = _written_out(out, **proxies).node
        while (last := last.next) is not node:
            last.meta = {key: value for key, value in node.meta.items() if key != "example_value" or last is result}
        node.replace_all_uses_with(result)
        graph.erase_node(node)
        module.recompile()
