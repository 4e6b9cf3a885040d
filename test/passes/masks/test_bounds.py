"""The stretches that --bound-masks finds are true of the masks that they come from."""

import math
from unittest import mock

import pytest
import torch
from support import compile_afresh

import braze
from braze.dialects.ops.tensor import KNOWN
from braze.passes.masks import BoundMasks
from braze.passes.scopes import without_dead

LENGTH = 200
# Each with whether it must be read, and whether its stretches end where it does and not at a block's edge.
MASKS = {
    "causal": (lambda i, j, _: j <= i, False, True),
    "strict window": (lambda i, j, _: ~((i - j >= 70) | (j >= i)), False, True),
    "band": (lambda i, j, _: (i - j).abs() < 80, False, True),
    "triangle": (lambda i, j, _: torch.ones(LENGTH, LENGTH).triu(-3) != 0, False, True),
    "documents": (lambda i, j, ids: (ids[:, None] == ids) & (j <= i), True, False),
    "prefix": (lambda i, j, ids: (j <= i) | (ids < 1), True, False),
    "stripes": (lambda i, j, _: ((i + j) % 3 != 0) & (j <= i), True, True),
}


class Reached(Exception):
    pass


def conditions(shown, ids):
    """Where masks are said to change nothing, along each axis, and then where they are said to hide all."""

    def f(ids, q, k, v):
        at = torch.arange(LENGTH)
        weights = torch.where(shown(at[:, None], at, ids), q @ k.mT, -math.inf).sigmoid()
        return weights @ v, weights.mT @ q

    args = [ids, *(torch.zeros(2, LENGTH, 16, dtype=torch.bfloat16) for _ in range(3))]
    with mock.patch.object(BoundMasks, "run", side_effect=Reached) as run, pytest.raises(Exception, match="Reached"):
        compile_afresh(f, simulate="sm_90")(*args)
    (module,) = run.call_args.args
    BoundMasks().run(module)
    module.main.ops[-1].operands = [op.operands[0] for op in module.main.ops if op.name == KNOWN]
    reads = any(op.attrs.get("kind") == "stretch" for op in module.main.ops)
    module.main.ops = without_dead(module.main.ops)
    given = [args[0] if not value.dtype.is_float else args[1] for value in module.main.args]
    return reads, braze.Executor(module, "cpu", {"simulate": "sm_90"})(*given)


@pytest.mark.parametrize("name", MASKS)
def test_stretches_agree_with_their_mask(name):
    shown, must_read, exact = MASKS[name]
    at = torch.arange(LENGTH)
    reads, found = conditions(shown, at // 140)
    mask = shown(at[:, None], at, at // 140)
    assert reads == must_read and len(found) == 4
    for dim, plain, hidden in zip((-1, -2), found[:2], found[2:], strict=True):
        hull = mask.cummax(dim).values & mask.flip(dim).cummax(dim).values.flip(dim)
        assert not (plain & ~mask).any() and not (hidden & mask).any() and hidden.any()
        assert not exact or (hidden == ~hull).all()
        assert name == "stripes" or plain.any()
