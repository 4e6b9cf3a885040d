"""Runs a function whose products may be cut into chunks, and compares it with eager."""

import torch

import braze

LOOP = "run_in_chunks"
ONCE, TWICE = ["forward"], ["forward", "backward"]


def results(f, args, scale=0.7):
    out = f(*args)
    if isinstance(out, tuple) or not out.requires_grad:
        return [out]
    leaves = [x for x in args if x.requires_grad]
    upstream = torch.linspace(scale, 2, out.numel(), device=out.device).view(out.shape).to(out.dtype)
    return [out, *(grad for grad in torch.autograd.grad(out, leaves, upstream, allow_unused=True) if grad is not None)]


def compiled(f, dynamic=False, **options):
    torch.compiler.reset()
    return torch.compile(f, backend="braze", fullgraph=True, dynamic=dynamic, options={"products": "fused", **options})


def loops(f, *calls, **options):
    """The kinds of the graphs that have a loop. Each call must match eager."""
    run = compiled(f, **options)
    with braze.explain() as report:
        for args in calls:
            torch.testing.assert_close(results(run, args), results(f, args), rtol=1e-4, atol=2e-5, equal_nan=True)
    assert not any(graph.fallbacks for graph in report.graphs)
    return [graph.kind for graph in report.graphs if LOOP in graph.library_calls]
