"""What the programs in `frontend/faults/` share. They are of the kinds that fusing compilers have got wrong."""

import functools

import pytest
import torch
from support import check, compile_afresh, tensors

INF = float("inf")
NAN = float("nan")


def case(holds=None, **settings):
    """Turn a function from the device to a program and its calls' arguments into a test against eager.

    A random program is judged by `holds` instead, which gets its output, and with `grad` the input's gradient too.
    """

    def make_test(build):
        @functools.wraps(build)
        def test(device):
            f, calls = build(device)
            if holds is None:
                check(f, *calls[0], then=calls[1:], **settings)
            else:
                check_random(f, calls[0], holds, **settings)

        return test

    return make_test


def check_random(f, args, holds, grad=False):
    compiled = compile_afresh(f)
    out = compiled(*(arg.requires_grad_(grad) for arg in args))
    assert holds((out, *torch.autograd.grad(out.sum(), args)) if grad else out)
    assert not all(map(torch.equal, tensors(out), tensors(compiled(*args)))), "samples repeat"


def refused(f, *args, match):
    """Eager raises an error, and so must the compiled function."""
    for each in (f, compile_afresh(f)):
        with pytest.raises((IndexError, RuntimeError), match=match):
            each(*args)


def tiled(values, device, dtype=torch.float32):
    """Repeat `values` so that they land in both full vectors and the loop tail."""
    return torch.tensor(values, dtype=dtype, device=device).repeat(19)


def correlation(a, b):
    return torch.corrcoef(torch.stack([a.flatten(), b.flatten()]).double())[0, 1].item()
