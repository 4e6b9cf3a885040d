"""A maximum is detached only where it cancels."""

import pytest
import torch
from torch import nn

from braze.frontend.tracing.shifts import detach_shifts


def powers(s, dim=-1):
    return (s - s.amax(dim, keepdim=True)).exp()


def divided(e, *dim):
    return e / e.sum(*dim, keepdim=True)


def log_sum(s, peak):
    return peak + (s - peak[:, None]).exp().sum(1).log()


def with_a_sink(s, peak):
    e = torch.exp((s - peak) / 2)
    return e / (e.sum(-1)[..., None] + torch.exp(-0.5 * peak))


def averaged(e, v):
    return e @ v / e.sum(-1, keepdim=True)


CANCEL = {
    "softmax": lambda s, _: divided(powers(s), -1),
    "columns": lambda s, _: divided(powers(s, 0).tril(), 0),
    "whole": lambda s, _: divided((s - s.max()).exp(), -1),
    "log_sum": lambda s, _: log_sum(s, s.max(1).values),
    "sink": lambda s, _: with_a_sink(s, torch.max(s, dim=-1, keepdim=True)[0]),
    "averaged": lambda s, v: averaged(powers(s), v),
    "twice": lambda s, _: (s - s.amax(1).unsqueeze(1)).softmax(1),
}
STAY = {
    "undivided": lambda s, _: powers(s),
    "other_axis": lambda s, _: divided(powers(s), 0),
    "epsilon": lambda s, _: (lambda e: e / (e.sum(-1, keepdim=True) + 1))(powers(s)),
    "crossed": lambda s, _: (lambda e: e / e.sum(-1))(powers(s)),
    "transposed": lambda s, v: (lambda e: v @ e / e.sum(-1, keepdim=True))(powers(s)),
    "filled": lambda s, v: divided(powers(s).masked_fill(v > 0, 1), -1),
    "squared": lambda s, _: (lambda e: e * e / e.sum(-1, keepdim=True))(powers(s)),
    "used_again": lambda s, _: (lambda peak: (s - peak).softmax(1) * peak)(s.amax(1, keepdim=True)),
    "another_row": lambda s, _: (s - s.amax(1)).softmax(1),
    "of_another": lambda s, v: (s - v.amax(1, keepdim=True)).softmax(1),
}


@pytest.mark.parametrize("name", CANCEL | STAY)
def test_gradients_are_unchanged(name):
    f, detached = (CANCEL | STAY)[name], []

    def backend(graph: nn.Module, _):
        detach_shifts(graph)
        detached.extend(graph.graph.find_nodes(op="call_method", target="detach"))
        return graph.forward

    s, v, upstream = (torch.randn(6, 6, dtype=torch.float64, requires_grad=True) for _ in range(3))
    torch.compiler.reset()
    outputs = (run(s, v) for run in (torch.compile(f, backend=backend, fullgraph=True), f))
    got, want = (torch.autograd.grad((out * upstream).sum(), (s, v), allow_unused=True) for out in outputs)
    torch.testing.assert_close(got, want)
    assert len(detached) == (name in CANCEL)
