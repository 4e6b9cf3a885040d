"""Triton 3.6 takes `64 - i` to be a multiple of 64 throughout, once it gains an axis."""

import re

import pytest
import torch
from support import check


@pytest.mark.parametrize("rows", [lambda i: 64 - i, lambda i: -i, lambda i: i + 64 * (i // 3)])
def test_a_broken_run_is_made_again_from_broadcast_operands(rows, device):
    def f(x, y):
        at = torch.arange(128, device=x.device)
        return torch.where(rows(at)[:, None] + at < 80, x + y.T, 0)

    (graph,) = check(f, *torch.randn(2, 128, 128, device=device)).graphs
    ttir = graph.kernels[0].ttir
    negated = re.findall(r"(%\w+) = \"tt.splat\"\(%c-1_", ttir)
    lanes = re.findall(r"(%\w+) = \"tt.make_range", ttir)
    suspects = [name for name, right in re.findall(r"(%\w+) = arith.subi \S+ (%\w+)", ttir) if right in lanes]
    suspects += [name for factor in negated for name in re.findall(rf"(%\w+) = arith.muli .*{factor}\b", ttir)]
    for name, operands in re.findall(r"(%\w+) = arith.\w+ ([^:]*)", ttir):
        suspects += [name] * any(operand in suspects for operand in re.findall(r"%\w+", operands))
    assert "tt.expand_dims" in ttir and not any(f'"tt.expand_dims"({name})' in ttir for name in suspects)
