"""Integers, booleans and division."""

import re

import torch
from cases import case, tiled
from support import check, compile_afresh


@case()
def test_division_with_mixed_signs(device):
    """// and % round down; trunc division and fmod round towards zero."""

    def f(a, b):
        return a // b, a % b, a.div(b, rounding_mode="trunc"), a.fmod(b), a // -4

    a = torch.arange(-17, 18, device=device).unsqueeze(1)
    return f, [(a, torch.tensor([-7, -3, -1, 1, 2, 5], device=device))]


@case()
def test_float_floor_division_near_integer(device):
    """A quotient that only rounds up to an integer still floors to the one below."""

    def f(position, width):
        return position // width

    position = torch.arange(1.0, 41.0, device=device)
    return f, [(position, torch.tensor([[0.1], [0.2], [0.05]], device=device))]


@case()
def test_unsigned_wraps_before_widening(device):
    """uint8 arithmetic wraps before promotion, for constants as well as inputs."""

    def f(pixels, x):
        level = torch.full((), 40, dtype=torch.uint8, device=x.device)
        return x * -level, x + (pixels - 100), (pixels * 3) // 2

    pixels = tiled([0, 1, 99, 128, 255], device, torch.uint8)
    return f, [(pixels, torch.randn(95, device=device))]


def test_division_of_a_range_below_zero(device):
    """Neighbours in a negative range each get their own quotient, where Triton would share one among four."""

    def f(x):
        return torch.arange(-2048, 2048, device=x.device).div(8, rounding_mode="trunc").int()

    (kernel,) = check(f, torch.zeros(1, device=device)).graphs[0].kernels
    stored = re.findall(r"st\.global\.v4\.b32 .*\{(.*)\}", kernel.ptx)
    assert stored
    assert all(len(set(re.findall(r"%r\d+", registers))) > 1 for registers in stored)


@case()
def test_remainder_of_a_range_across_zero(device):
    """Remainders and quotients of a range have the right signs on both sides of zero."""

    def f(divisors):
        steps = torch.arange(-70, 70, device=divisors.device)
        return steps.fmod(divisors), steps % divisors, steps // divisors

    return f, [(torch.tensor([[8], [-8], [3], [-1]], device=device),)]


@case()
def test_truncated_quotient_of_mixed_floats(device):
    """A narrow divisor does not narrow the quotient."""

    def f(x, y):
        return x.div(y, rounding_mode="trunc")

    return f, [(tiled([5.9999, 9001.0], device), tiled([2.0, 1.0], device, torch.float16))]


@case()
def test_shift_by_the_width_or_more(device):
    """A shift by a negative count, or by the width or more, leaves only zeros or the sign."""

    def f(x, count):
        return x << count, x >> count

    counts = torch.tensor([0, 7, 31, 32, 33, 64, -1], dtype=torch.int32, device=device)
    return f, [(torch.tensor([[1], [-5], [2**31 - 1]], dtype=torch.int32, device=device), counts)]


@case(dynamic=True)
def test_integers_beyond_32_bits(device):
    """Products of positions, and integer arguments, keep all 64 bits."""

    def f(x, big):
        return torch.arange(len(x), device=x.device) * 1_500_000_000 + x * len(x) ** 9, x + big

    return f, [(torch.arange(n, device=device), big) for n, big in [(5, 7), (13, 2**40 + 1)]]


@case()
def test_arithmetic_on_booleans(device):
    """Sums of booleans are `or`, unless the op counts, and their extrema have positions."""

    def f(p, q):
        return (p + q).int(), p + 1, p.cumsum(1), p.sum(1, dtype=torch.bool), *p.min(1)

    return f, [tuple(torch.rand(2, 3, 37, device=device) > 0.2)]


@case()
def test_reduction_casts_before_it_accumulates(device):
    """With `dtype=`, each element is converted first, and the total wraps in that type."""

    def f(x):
        return x.sum(1, dtype=torch.int32), x.cumsum(1, dtype=torch.int8)

    return f, [(torch.rand(3, 45, device=device) * 20,)]


@case()
def test_extrema_of_bytes_ignore_spare_lanes(device):
    """The lanes past the end of a short row add no zero to a minimum or a maximum."""

    def f(x):
        return *x.min(1), *(-x).max(1)

    return f, [(torch.randint(5, 100, (3, 19), dtype=torch.int8, device=device),)]


@case()
def test_ranges_with_fractional_steps(device):
    """arange takes its length and its values from its bounds as eager does, whatever the result's type."""

    def f(x):
        return (
            torch.arange(1, -1, -0.3, device=x.device),
            torch.arange(3, -3, -1.0, device=x.device),
            torch.arange(-2.5, 5, 1.5, dtype=torch.int32, device=x.device),
        )

    return f, [(torch.zeros(1, device=device),)]


def test_bound_beyond_the_type_does_not_wrap(device):
    """A bound that int8 cannot hold is refused, or else has no effect."""
    x = torch.tensor([-100, 0, 100], dtype=torch.int8, device=device)
    try:
        clamped = compile_afresh(lambda x: x.clamp(-900, 900))(x)
    except RuntimeError as error:
        assert "overflow" in str(error)
    else:
        assert torch.equal(clamped, x)
