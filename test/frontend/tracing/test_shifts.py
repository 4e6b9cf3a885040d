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


def by_a_constant_sum(s, _):
    e = powers(s)
    with torch.no_grad():
        total = e.sum(-1, keepdim=True)
    return e / total


def less_a_gathered(s, rows):
    shifted = s - s.amax(1, keepdim=True)
    return shifted - shifted.gather(1, torch.ones(rows, 1, dtype=torch.int64))


CANCEL = {
    "gathered": lambda s, _: less_a_gathered(s, 6),
    "softmax": lambda s, _: divided(powers(s), -1),
    "columns": lambda s, _: divided(powers(s, 0).tril(), 0),
    "whole": lambda s, _: divided((s - s.max()).exp(), -1),
    "log_sum": lambda s, _: log_sum(s, s.max(1).values),
    "sink": lambda s, _: with_a_sink(s, torch.max(s, dim=-1, keepdim=True)[0]),
    "averaged": lambda s, v: averaged(powers(s), v),
    "twice": lambda s, _: (s - s.amax(1).unsqueeze(1)).softmax(1),
}
STAY = {
    "constant_sum": by_a_constant_sum,
    "first_row": lambda s, _: less_a_gathered(s, 1),
    "squared_matrix": lambda s, _: (lambda e: torch.matmul(e, other=e) / e.sum(-1, keepdim=True))(powers(s)),
    "only_its_type": lambda s, v: (v - s.amax(1, keepdim=True).type_as(s)).softmax(1),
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


def test_a_symbolic_dimension_is_left_alone():
    def backend(graph, _):
        detach_shifts(graph)
        return graph.forward

    s, f = torch.randn(3, 4, 5, requires_grad=True), lambda s, dim: divided(powers(s), dim)
    torch.testing.assert_close(torch.compile(f, backend=backend, dynamic=True)(s, 2), f(s, 2))
