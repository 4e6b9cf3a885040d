"""Sizes that are zero, absent or symbolic."""

import pytest
import torch
import torch.nn.functional as F
from cases import case

# Empty and 0-d tensors


@pytest.mark.filterwarnings("ignore:var_mean")
@case()
def test_statistics_of_no_samples(device):
    """Both the mean and the variance of zero samples are NaN."""

    def f(x):
        return torch.var_mean(x, 0)

    return f, [(torch.empty(0, 6, device=device),)]


@case()
def test_reductions_across_and_along_empty_axis(device):
    """Reducing an empty axis gives the identity; reducing another gives nothing."""

    def f(x):
        y = x.exp()
        return y.sum(0), y.sum(1), y.prod(1), (y > 1).all(1)

    return f, [(torch.empty(7, 0, device=device),)]


@case()
def test_cat_skips_one_dimensional_empty(device):
    """cat ignores a shape-(0,) operand when it resolves a negative axis."""

    def f(past, step):
        return torch.cat((past, step), -3) * 2

    past = torch.empty(0, device=device)
    return f, [(past, torch.randn(2, n, 3, 5, device=device)) for n in (4, 0)]


# Dynamic shapes


@case(dynamic=True)
def test_float_argument_changes_between_calls(device):
    """Each call uses its own float argument, not one from an earlier call."""

    def f(x, cap):
        return x.clamp(-cap, cap) * x.sigmoid().clamp(max=cap)

    return f, [(4 * torch.randn(5, 13, device=device), cap) for cap in (0.5, 2.5, 0.125, 6.0)]


@case(dynamic=True)
def test_pooling_window_depends_on_size(device):
    """Area resampling works when the window size is symbolic."""

    def f(image):
        return F.interpolate(image, scale_factor=1.5, mode="area")

    return f, [(torch.randn(2, 3, h, w, device=device),) for h, w in [(10, 14), (7, 22)]]
