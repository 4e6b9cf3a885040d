"""Floats: special values, narrow types and statistics."""

import torch
import torch.nn.functional as F
from cases import INF, NAN, case, tiled

# NaN, infinity and signed zero


@case()
def test_nan_survives_min_max_and_clamp(device):
    """NaN in either operand or in a bound reaches the result."""

    def f(a, b):
        return torch.maximum(a, b), torch.minimum(a, b), a.clamp(-1, 1), a.clamp(max=b)

    a = tiled([NAN, 2.0, NAN, -INF, 0.25], device)
    return f, [(a, tiled([1.0, NAN, NAN, NAN, INF], device))]


@case()
def test_times_zero_keeps_nan(device):
    """Infinity or NaN times zero is NaN, so the product cannot become a constant."""

    def f(x, y):
        return y + x * 0

    x = tiled([INF, 4.0, NAN, -INF, -1.0], device)
    return f, [(x, torch.randn_like(x))]


@case()
def test_softmax_of_huge_scaled_logits(device):
    """Softmax of large finite products is finite, and fully masked rows are NaN."""

    def f(scores, gain):
        return (scores * gain).softmax(-1), (scores * 3e13).softmax(-1)

    scores = torch.randn(6, 45, device=device)
    scores[1, :40] = -INF
    scores[2] = -INF
    return f, [(scores, torch.full((6, 1), 7e12, device=device))]


# Half precision and type promotion


@case(rtol=0, atol=0)
def test_explicit_downcast_rounds(device):
    """A cast to 16 bits and back rounds, so the rounding error is recoverable."""

    def f(x):
        return x - x.half().float(), x - x.bfloat16().float()

    return f, [(torch.randn(203, device=device),)]


@case()
def test_half_intermediate_overflows(device):
    """A float16 product beyond the format's range is infinite when widened."""

    def f(a, b):
        return (a * b).float()

    a = tiled([300.0, -700.0, 2.0], device, torch.float16)
    return f, [(a, tiled([400.0, 128.0, 8.0], device, torch.float16))]


@case()
def test_where_with_python_scalars(device):
    """Python scalars in where give the default dtype or defer to the tensor's."""

    def f(x, fill):
        return torch.where(x < 0, fill, 2 * fill), torch.where(x < 0, fill, x)

    return f, [(torch.randn(29, device=device).half(), 1.25)]


# Variance and norms


@case(rtol=1e-3, atol=0)
def test_variance_around_large_mean(device):
    """A large common offset does not destroy a small variance."""

    def f(x):
        return x.var(1), x.std(1)

    return f, [(torch.randn(8, 3000, device=device) + 8e4,)]


@case()
def test_layer_norm_of_huge_constant_rows(device):
    """Rows of one huge finite value normalise to zero, although their sum of squares overflows."""

    def f(x):
        return F.layer_norm(x, x.shape[-1:])

    return f, [(torch.full((3, 96), 2.0**63, device=device),)]


@case()
def test_norm_of_single_element(device):
    """The norm over an axis of length one is the magnitude, without overflow."""

    def f(x):
        return torch.linalg.vector_norm(x, 6, dim=1)

    return f, [(tiled([4e9, -2e12, 0.5], device).unsqueeze(1),)]
