"""Random numbers."""

import torch
import torch.nn.functional as F
from cases import case, correlation, refused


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


@case(holds=lambda out: all(abs(t.float().std(0).mean() - 0.5) < 0.02 for t in out))
def test_broadcast_chances_draw_separately(device):
    """Elements that share one probability in memory still get a draw each."""

    def f(chances):
        return torch.bernoulli(chances.expand(64, -1)), chances.new_empty(64, 100).bernoulli_(chances)

    return f, [(torch.full((100,), 0.5, device=device),)]


@torch._functorch.config.patch(activation_memory_budget=0.0)
@case(grad=True, holds=lambda out: torch.equal(2 * out[0], out[1]))
def test_dropout_recomputed_to_save_memory(device):
    """A mask that a memory budget leaves unsaved is drawn again from the same state."""

    def f(x):
        return F.dropout(x, 0.5) * x

    return f, [(torch.ones(300, device=device),)]


def test_uniform_integers_are_refused(device):
    """rand_like of integers is an error, not a tensor of zeros."""
    refused(lambda x: torch.rand_like(x), torch.ones(5, dtype=torch.int64, device=device), match="not implemented")
