"""Gradients."""

import torch
import torch.nn.functional as F
from cases import case, tiled


@case(grad=True)
def test_extremum_of_recomputed_value(device):
    """The backward pass finds the same extremum as the forward pass."""

    def f(rise, run):
        return torch.atan2(rise, run).amax(0)

    return f, [(torch.randn(13, 37, device=device), torch.randn(13, 37, device=device))]


@case(grad=True, rtol=1e-3, atol=1e-3)
def test_stacked_norms_share_one_parameter(device):
    """Every slice of a parameter shared by two norm layers gets its gradient."""

    def f(x, table):
        for gain, bias in table.unbind():
            x = x + torch.addcmul(bias, F.layer_norm(x, (48,)), gain)
        return x

    return f, [(torch.randn(2000, 48, device=device), torch.randn(2, 2, 48, device=device))]


@case(grad=True)
def test_gradient_of_a_sum_through_a_scatter(device):
    """The broadcast gradient of a sum is cleared only where the scatter wrote."""

    def f(x, diagonal):
        return x.diagonal_scatter(diagonal).sum()

    return f, [(torch.randn(5, 5, device=device), torch.randn(5, device=device))]


@case(grad=True)
def test_gradient_of_overlapping_windows(device):
    """An element that several windows share gets the gradient of each."""

    def f(x):
        return x.unfold(1, 4, 2) * 2, x.as_strided((3, 5), (1, 2), 1) * 3

    return f, [(torch.randn(2, 11, device=device),)]


@case(grad=True)
def test_gradients_at_kinks(device):
    """At a bound, a tie or a zero, the gradient is the one that eager chooses."""

    def f(x):
        return x.clamp(-1, 1) + F.hardtanh(x) + x.abs() + x.maximum(-x), x.amax()

    return f, [(tiled([0.0, 1.0, -1.0, 3.0], device),)]
