"""Floats: special values, narrow types and statistics."""

import pytest
import torch
import torch.nn.functional as F
from cases import INF, NAN, case, refused, tiled
from support import compile_afresh

FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)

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


# Numbers beside narrow floats


@case(rtol=0, atol=0)
def test_number_that_cancels_a_narrow_float(device):
    """A number in a sum is rounded first exactly where eager rounds it, which decides the sign of what is left."""

    def f(x, offset):
        return x - 1.7, x + offset, x.div(0.1, rounding_mode="trunc")

    x = tiled([1.7, 0.3, 0.7, 7.7, -4.1], device, torch.bfloat16)
    return f, [(x, torch.tensor(-0.3, dtype=torch.float64))]


@case(rtol=0, atol=0)
def test_number_compared_with_a_narrow_float(device):
    """A number in a comparison or a remainder takes the tensor's type."""

    def f(x):
        return x == 0.3, x > 0.2, x % 1.7

    return f, [(tiled([0.3, 0.2, 1.7, -3.4], device, torch.bfloat16),)]


@case(rtol=0, atol=0)
def test_next_narrow_float(device):
    """nextafter takes a step of the tensor's own type."""

    def f(x):
        return x.nextafter(x + 8), x.bfloat16().nextafter(x.bfloat16() - 8)

    return f, [(tiled([0.0, 1.0, -0.3, 1000.0], device, torch.float16),)]


@case(rtol=0, atol=0)
def test_narrow_grids(device):
    """Evenly spaced points and sampling grids in 16 bits are eager's own."""

    def f(theta):
        points = torch.linspace(0, 1, 300, dtype=theta.dtype, device=theta.device)
        return points, F.affine_grid(theta, (1, 1, 9, 11), align_corners=False)

    return f, [(torch.randn(1, 2, 3, device=device).bfloat16(),)]


@case(rtol=0, atol=0)
def test_eight_bit_floats_at_their_limits(device):
    """A cast to an 8-bit float rounds ties to even, among denormals and at the largest value too."""

    def f(x):
        return x.to(torch.float8_e4m3fn).float(), (x * 128).to(torch.float8_e5m2).float()

    return f, [(tiled([1.0625, 1.1875, 2.0**-10, 3 * 2.0**-10, 448.0, -460.0, NAN], device),)]


def test_fill_beyond_the_type_is_refused(device):
    """A fill value that overflows the tensor's type is an error, not an infinity."""
    refused(lambda x: x.masked_fill(x > 0, -1e9), torch.ones(9, device=device).half(), match="overflow")


# The far ends of functions


@case()
def test_hyperbolic_functions_near_overflow(device):
    """A result that f32 can hold is finite, although an exponential or a square on the way to it is not."""

    def f(x, y):
        return x.sinh(), x.cosh(), y.asinh(), y.abs().acosh()

    # Too few to fill a vector, where eager's own functions overflow on a CPU.
    return f, [(torch.tensor([89.1, -89.3, 2.0], device=device), torch.tensor([4e19, -3e38, 2.0], device=device))]


@case()
def test_floor_division_that_overflows(device):
    """A quotient beyond the type's range is infinite, not NaN."""

    def f(x, y):
        return x // y

    return f, [(tiled([1e30, -1e30, 7.0, INF], device), tiled([1e-20, 1e-20, 0.0, 2.0], device))]


@case()
def test_signs_of_zeros(device):
    """A zero has eager's sign, which its reciprocal shows."""

    def f(x):
        return 1 / torch.stack([-x, x + 0, 0 - x, x.ceil(), x.round(), x * -1, x.abs()])

    return f, [(tiled([0.0, -0.0, -0.25], device),)]


@case()
def test_running_statistics_with_special_values(device):
    """Scans carry a NaN onwards, name the last of equal maxima, and survive a prefix of -inf."""

    def f(x):
        return *x.cummax(1), x.logcumsumexp(1)

    rows = [[-INF, -INF, 1.0, 1.0, 0.0], [2.0, NAN, 5.0, NAN, 1.0], [0.0, INF, INF, -INF, 3.0]]
    return f, [(torch.tensor(rows, device=device).repeat_interleave(9, 1),)]


@case()
def test_powers_of_a_negative_base(device):
    """logspace takes a negative base."""

    def f(x):
        return x * torch.logspace(0, 3, 4, base=-2, device=x.device)

    return f, [(torch.randn(4, device=device),)]


@case()
def test_nan_as_a_bound(device):
    """A bound that is NaN does what it does in eager."""
    return lambda x: (x.clamp(min=NAN), x.clamp(NAN, 1), x.clamp_max(NAN)), [(tiled([1, 2], device),)]


@case(strict=True)
def test_overflow_into_fp8(device):
    """A number beyond an 8-bit float's range saturates or becomes NaN, as this release of torch has it."""

    def f(x):
        narrow = [source.to(dtype) for source in (x, x.half(), x.long()[:5]) for dtype in FP8]
        return [each.float() for each in narrow]

    return f, [(tiled([447, 464, 465, -480, 6e4, INF, -INF, NAN], device),)]


def test_the_far_tail_of_tanh_gelu(device):
    """Eager adds 1 to a tanh that has rounded to -1, and gives zero."""
    x = torch.linspace(-9.5, -6, 8, device=device)
    wide = x.double()
    want = wide * (2 * (2 / torch.pi) ** 0.5 * (wide + 0.044715 * wide**3)).sigmoid()
    got = compile_afresh(lambda x: F.gelu(x, approximate="tanh"))(x)
    torch.testing.assert_close(got, want.float(), rtol=1e-4, atol=0)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_gelu_of_every_16_bit_value(dtype, device):
    x = torch.arange(-(1 << 15), 1 << 15, device=device).short().view(dtype)
    x = x[x.isfinite()]
    got, exact = compile_afresh(F.gelu)(x).double(), (x.double() / 2) * torch.erfc(x.double() * -(0.5**0.5))
    info = torch.finfo(dtype)
    # Half a step of the type, and what `1 + erf` loses in f32.
    allowed = exact.abs().clamp(min=info.tiny) * info.eps / 2 + x.double().abs().clamp(max=6) * 2.5e-7
    assert ((got - exact).abs() <= allowed).all()
