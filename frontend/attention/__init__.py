"""Prepares attention in any spelling, so that fusion can derive one kernel for it, and a few for its gradients.

Here attention is a shallow product whose result, the scores, leads through cheap work to another product.
`scores.py` finds those, and the other modules each make one change to them. It imports `fx`, `chunks` and the rules of
`importer`.
"""

from torch.fx import GraphModule

from braze.frontend.attention.dropout import draw_by_keys
from braze.frontend.attention.row_sums import take_row_sums_from_results
from braze.frontend.attention.scores import find_scores, save_none
from braze.frontend.attention.softmax import softmax_each_part, split_softmaxes
from braze.frontend.attention.widen import widen
from braze.frontend.fx.marks import SCORES
from braze.runtime.options import Options


def prepare_attention(module: GraphModule, options: Options) -> None:
    """In a joint graph, or in one for inference."""
    for scores in find_scores(module.graph, options):
        draw_by_keys(scores)
        take_row_sums_from_results(scores)
        softmax_each_part(scores)
        split_softmaxes(scores)
        widen(scores)
        save_none(scores)
        for node in scores.nodes:
            node.meta[SCORES] = True
