"""Gradients."""

import torch
import torch.nn.functional as F
from cases import case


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
