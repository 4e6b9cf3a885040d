"""Integers, booleans and division."""

import torch
from cases import case, tiled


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
