"""The stretches and lists that --bound-masks finds are true of the masks that they come from."""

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
# Each with whether its blocks are listed. The others are solved, and so are bounded exactly.
MASKS = {
    "causal": (lambda i, j, _: j <= i, False),
    "strict window": (lambda i, j, _: ~((i - j >= 70) | (j >= i)), False),
    "band": (lambda i, j, _: (i - j).abs() < 80, False),
    "triangle": (lambda i, j, _: torch.ones(LENGTH, LENGTH).triu(-3) != 0, False),
    "documents": (lambda i, j, ids: (ids[:, None] == ids) & (j <= i), True),
    "prefix": (lambda i, j, ids: (j <= i) | (ids < 1), True),
    "stripes": (lambda i, j, _: ((i + j) % 3 != 0) & (j <= i), True),
    "gap": (lambda i, j, _: (j < 64) | ((i // 2 - j // 2).abs() < 30), True),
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
def test_bounds_agree_with_their_mask(name):
    shown, is_listed = MASKS[name]
    at = torch.arange(LENGTH)
    reads, found = conditions(shown, at // 140)
    mask = shown(at[:, None], at, at // 140)
    assert reads == is_listed and len(found) == 4 + 2 * is_listed
    assert all(not (plain & ~mask).any() and (name == "stripes" or plain.any()) for plain in found[:2])
    assert all(not (hidden & mask).any() and hidden.any() for hidden in found[2:])
    if is_listed:
        blocks = torch.nn.functional.max_pool2d(mask[None].float(), 64, ceil_mode=True)[0].bool()
        assert all((hidden == ~blocks[at[:, None] // 64, at // 64]).all() for hidden in found[3::2])
    else:
        assert all((hidden == ~mask).all() for hidden in found[2:])
