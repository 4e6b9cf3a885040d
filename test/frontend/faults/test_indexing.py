"""Positions: those that ops find, and those that they read and write."""

import torch
import torch.nn.functional as F
from cases import case

# argmax and argmin


@case()
def test_ties_pick_first_index(device):
    """Among equal extrema the lowest index wins, along any axis."""

    def f(x):
        return x.argmax(0), x.argmin(1), x.argmax()

    return f, [(torch.randint(3, (67, 1100), device=device).float(),)]


@case()
def test_flat_index_follows_logical_order(device):
    """A flat index counts in logical order, whatever the memory order."""

    def f(x):
        shifted = x.permute(2, 0, 1) * 2 - 1
        return shifted.argmax(), shifted.argmin()

    return f, [(torch.randn(3, 10, 7, device=device),)]


# Gather, scatter, cat and pad


@case()
def test_negative_indices_count_from_end(device):
    """Negative indices wrap, whether they are literals or tensor values."""

    def f(x, picks):
        return x[:, [-2]] + 1, x[:, picks] * 2

    return f, [(torch.randn(2, 9, 20, device=device), torch.tensor([-9, 4, -1], device=device))]


@case()
def test_repeated_index_updates_once(device):
    """An augmented assignment through repeated indices reads only the old values."""

    def f(x):
        x[[0, 0, 0]] *= 3
        return x + 1

    return f, [(torch.randn(n, 10, device=device),) for n in (1, 4)]


@case()
def test_crop_by_negative_padding(device):
    """Negative padding crops an intermediate that then feeds a matrix product."""

    def f(x, w):
        return F.pad(x.relu() + 1, (0, -45)) @ w

    x = torch.randint(-4, 5, (6, 57), device=device).float()
    return f, [(x, torch.randint(-2, 3, (12, 7), device=device).float())]
