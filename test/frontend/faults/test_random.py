"""Random numbers."""

import torch
import torch.nn.functional as F
from cases import case, correlation


@case(holds=lambda out: bool((out == out[0]).all() and 0.9 < out.mean() < 1.1))
def test_broadcast_dropout_shares_mask(device):
    """A mask drawn once and then broadcast is the same in every row."""

    def f(gate, x):
        return x * F.dropout(gate, 0.25)

    return f, [(torch.ones(3000, device=device), torch.ones(12, 3000, device=device))]


@case(
    holds=lambda out: all(t.min() >= 0 and t.max() < 1 and abs(t.double().mean() - 0.5) < 0.01 for t in out),
)
def test_half_uniform_excludes_one(device):
    """Uniform samples in 16-bit formats stay below one."""

    def f(x):
        return torch.rand_like(x, dtype=torch.float16), torch.rand_like(x, dtype=torch.bfloat16)

    return f, [(torch.zeros(100_000, device=device),)]


@case(holds=lambda out: abs(correlation(*out)) < 0.03)
def test_identical_draws_are_not_merged(device):
    """Two textually identical draws are independent."""

    def f(x):
        return x + torch.randn_like(x), x + torch.randn_like(x)

    return f, [(torch.zeros(40_000, device=device),)]


@case(grad=True, holds=lambda out: torch.equal(*out) and bool(out[0].std() > 0.9))
def test_dropout_backward_reuses_mask(device):
    """The backward pass applies the forward masks, whether saved or recomputed."""

    def f(x):
        return F.dropout(F.dropout(x, 0.5).t(), 0.5).t()

    return f, [(torch.ones(40, 130, device=device),)]
