"""Products and losses are respelled only where that changes nothing."""

import pytest
import torch
import torch.nn.functional as F
from support import compare

from braze.frontend.tracing import spellings


def halved_in_place(x, w, y):
    logits = (x * 1).transpose(1, 2).clone()
    logits /= 2
    return F.cross_entropy(logits, y)


def reversed_in_place(x, w, y):
    rows = torch.arange(4)
    return x[0][rows.copy_(rows.flip(0)), y[0]]


def picked_and_hidden(x, w, y):
    scores, rows = x[0] * 2, torch.arange(4)
    picked = scores[rows, y[0]]
    scores[rows, y[0]] = -9
    return scores.amax(1) - picked


def turned_without_gradients(x, w, y):
    with torch.no_grad():
        logits = x.transpose(1, 2)
    return F.cross_entropy(logits, y) + x.sum()


def shallow_under_autocast(x, w, y):
    with torch.autocast("cpu"):
        return torch.einsum("btd,vd->btv", x[..., :1], w[:, :1])


RESPELLED = {
    "filled": lambda x, w, y: (x[0, :3] @ w / 2).fill_diagonal_(-9),
    "filled_tall": lambda x, w, y: F.linear(x.flatten(0, 1), w).fill_diagonal_(0.5),
    "weights": lambda x, w, y: torch.einsum("btd, vd -> btv", x, w),
    "matrix": lambda x, w, y: torch.einsum("...d,dv->...v", x.mT, w),
    "classes": lambda x, w, y: F.cross_entropy(x.permute(0, 2, 1).double() * 2, y, reduction="none"),
    "weighted": lambda x, w, y: F.cross_entropy(torch.transpose(x, 1, -1), y, w[0].detach().abs(), ignore_index=1),
    "picked": lambda x, w, y: x[0][torch.arange(4), y[0] - 2],
}
KEPT = {
    "wrapped": lambda x, w, y: (x.flatten(0, 1) @ w).fill_diagonal_(0, True),
    "filled_beyond": lambda x, w, y: (x[0, :1] @ w[:, :1]).half().fill_diagonal_(-1e9),
    "filled_cube": lambda x, w, y: (x @ w).fill_diagonal_(0),
    "filled_copy": lambda x, w, y: w.clone().fill_diagonal_(0),
    "hidden": picked_and_hidden,
    "without_gradients": turned_without_gradients,
    "shallow": shallow_under_autocast,
    "turned": lambda x, w, y: torch.einsum("btd,vd->bvt", x, w),
    "diagonal": lambda x, w, y: torch.einsum("btd,td->btd", x, w),
    "broadcast": lambda x, w, y: torch.einsum("btd,vd->btv", x[..., :1], w),
    "as_given": lambda x, w, y: F.cross_entropy(x, y),
    "other_axes": lambda x, w, y: F.cross_entropy(x.transpose(0, 2), y),
    "scaled_by_class": lambda x, w, y: F.cross_entropy(x.transpose(1, 2) * w, y),
    "halved": halved_in_place,
    "some_rows": lambda x, w, y: x[0][torch.arange(3), y[0, :3]],
    "later_rows": lambda x, w, y: x[0][torch.arange(-1, 3), y[0]],
    "reversed": reversed_in_place,
}


@pytest.mark.parametrize("name", RESPELLED | KEPT)
def test_results_and_gradients_are_unchanged(name):
    f, changed = (RESPELLED | KEPT)[name], []

    def backend(graph, _):
        spellings.respell(graph)
        changed.extend(x for x in graph.graph.nodes if getattr(x.target, "__module__", "") == spellings.__name__)
        return graph.forward

    torch.compiler.reset()
    args = torch.randn(4, 4, 4), torch.randn(4, 4), torch.randint(4, (4, 4))
    compare(f, torch.compile(f, backend=backend, fullgraph=True), args, grad=True)
    assert len(changed) == (name in RESPELLED)
