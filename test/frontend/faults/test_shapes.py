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


@case(dynamic=True)
def test_reversed_repeats_of_a_transpose(device):
    """Indices that count down through a division and a remainder by symbolic sizes stay in range."""

    def f(x):
        return (x.t() + 1).flatten().repeat_interleave(2).flip(0)

    return f, [(torch.randn(shape, device=device),) for shape in [(3, 5), (4, 7)]]


@case(dynamic=True)
def test_sizes_in_negative_arithmetic(device):
    """Floor division and remainder of sizes round down below zero, as offsets and as values."""

    def f(x):
        rows = x.size(0)
        return x.roll(-rows // 2, 1) * ((2 - rows) // 3) + rows % -4

    return f, [(torch.randn(shape, device=device),) for shape in [(3, 8), (7, 5)]]


@case()
def test_axes_of_a_tensor_without_any(device):
    """A 0-d tensor acts as one element in scans, softmax, gathers and scatters, and so does a constant."""

    def f(x, at):
        scanned = torch.full((), 4, device=x.device).cumsum(0)
        return scanned, (x * x).log_softmax(-1), x.gather(0, at), x.scatter_add(0, at, x.expand(3))

    return f, [(torch.tensor(2.5, device=device), torch.zeros(3, dtype=torch.int64, device=device))]
