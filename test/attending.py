"""Operands for attention, and a comparison with float64."""

import torch
from support import compile_afresh

import braze

BF16 = torch.bfloat16
# Three whole blocks and part of a fourth.
LENGTH = 200


def qkv(device, heads=2, length=LENGTH, width=16, dtype=BF16, groups=1):
    return [torch.randn(1, heads // n, length, width, device=device, dtype=dtype) for n in (1, groups, groups)]


def results(f, args, trains):
    args = [x.detach().requires_grad_(trains and x.is_floating_point()) for x in args]
    out = f(*args)
    if not trains:
        return [out]
    upstream = torch.randn(out.shape, generator=torch.Generator().manual_seed(0)).to(BF16).to(out)
    return [out.detach(), *torch.autograd.grad(out, [x for x in args if x.requires_grad], upstream)]


def near_float64(f, *args, trains=True, **options):
    """No further from it than twice eager is, with NaN where eager has it. Returns the graphs."""
    with braze.explain() as report:
        got = results(compile_afresh(f, **options), args, trains)
    exact = results(f, [x.double() if x.is_floating_point() else x for x in args], trains)
    for ours, eager, true in zip(got, results(f, args, trains), exact, strict=True):
        assert torch.equal(ours.isnan(), eager.isnan())
        assert (ours - true).nan_to_num().norm() <= 2 * (eager - true).nan_to_num().norm()
    return report.graphs
