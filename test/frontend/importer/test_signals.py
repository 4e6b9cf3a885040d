"""Small convolutions, complex numbers, special functions and resampling, against eager."""

import math

import pytest
import torch
import torch.nn.functional as F
from support import assert_same, check, compile_afresh
from torch import special

INF, NAN = math.inf, math.nan
CLOSE = {"rtol": 1e-4, "atol": 1e-5, "strict": True}
sweep = pytest.mark.sweep


def calls(report):
    return [call for graph in report.graphs for call in graph.library_calls]


@pytest.mark.parametrize(
    ("shape", "weight", "settings"),
    [
        ((2, 6, 19), (6, 1, 4), {"padding": 3, "groups": 6}),
        pytest.param((2, 3, 9, 8), (3, 1, 3, 3), {"padding": (1, 0), "stride": 2, "groups": 3}, marks=sweep),
        pytest.param((2, 4, 19), (4, 2, 2), {"dilation": 3, "stride": 3, "padding": 4, "groups": 2}, marks=sweep),
        pytest.param((1, 2, 7, 7), (4, 1, 2, 2), {"groups": 2}, marks=sweep),
    ],
)
def test_small_convolutions_are_generated(device, shape, weight, settings):
    def f(x, weight, bias):
        return F.silu((F.conv1d if x.dim() == 3 else F.conv2d)(x, weight, bias, **settings))

    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        report = check(
            f, *(torch.randn(size, device=device) for size in (shape, weight, weight[:1])), grad=True, **CLOSE
        )
    left = device == "cuda" and math.prod(weight) // settings["groups"] > 4
    assert calls(report) == ["aten.convolution_backward.default"] * left and report.graphs[0].launches == 1


def test_complex_numbers_are_pairs(device):
    def f(x, turns):
        z = torch.view_as_complex(x) * turns.conj()[:, None] / (2 + 1j)
        return torch.view_as_real(z.t()[1:]).sum(0), torch.polar(z.abs(), z.angle() * 2).sum(1), z

    args = torch.randn(5, 3, 2, device=device), torch.randn(5, dtype=torch.complex64, device=device)
    report = check(
        lambda *args: [torch.view_as_real(y) if y.is_complex() else y for y in f(*args)], *args, grad=True, **CLOSE
    )
    assert not any("host.call" in graph.stages["reuse-buffers"] for graph in report.graphs)


@sweep
def test_complex_edges(device):
    def f(z, w):
        return (
            z * w,
            z / w,
            z.abs(),
            z.sgn(),
            z + 1,
            z + 1,
            z.conj(),
            (z * 2).conj()[1:],
            z == w,
            z.to(torch.complex128) - w.real,
        )

    parts = torch.tensor([0, -0.0, 1e30, -2.5, 1e-30, 3], device=device)
    z = torch.complex(*torch.meshgrid(parts, parts, indexing="ij"))
    w, close = torch.full_like(z, 3e7 - 4j), {"rtol": 1e-5, "atol": 1e-37}
    check(f, z, w, strict=True, **close)
    assert_same(compile_afresh(f, strict=True)(z.t().conj(), w), f(z.t().conj(), w), **close)


def test_complex_numbers_beside_other_types(device):
    def f(z, one, large, n, mask):
        scattered = z.slice_scatter(n, 0, 1, 3), z.select_scatter(n[0], 0, 1)
        return *scattered, torch.where(mask, z, mask), one == 0.1, large != n

    z, n = torch.randn(4, dtype=torch.complex64, device=device), torch.tensor([3, 2**24], device=device)
    one, large = torch.tensor(0.1 + 0j, device=device), torch.tensor(2**24 + 1, dtype=torch.complex128, device=device)
    check(f, z, one, large, n, z.real > z.real.mean(), simulate=None, strict=True)


@sweep
def test_kernels_that_work_with_lazy_conjugates(device):
    """`solve` returns one that tracing does not foresee. `pinv` reads its own, which torch's first call would miss."""

    def f(z, w):
        return torch.linalg.solve(z, w, left=False) * 2, torch.linalg.pinv(z) * 2

    args = torch.randn(2, 3, 3, dtype=torch.complex64, device=device).unbind()
    assert_same(compile_afresh(f)(*args), f(*args))


SPECIAL = ["i0e", "digamma", "i0", "i1", "i1e", "erfcx", "log_ndtr", "ndtri", "spherical_bessel_j0", "2", "3", "8"]
SPECIAL += [
    f"{stem}{n}" for stem in ("modified_bessel_k", "scaled_modified_bessel_k", "bessel_j", "bessel_y") for n in "01"
]


@pytest.mark.parametrize("name", [*SPECIAL[:2], *(pytest.param(name, marks=sweep) for name in SPECIAL[2:])])
def test_special_functions(device, each_target, name):
    """Against f64, and where that is not finite or out of range, against eager."""
    f = (lambda x: special.polygamma(int(name), x)) if name.isdigit() else getattr(special, name)
    sizes = torch.cat([torch.logspace(-30, 1.9, 300), torch.rand(200) * 12, torch.tensor([0, 1, 2, 4, INF, NAN])])
    x = torch.cat([sizes, -sizes[150:]]).to(device)
    exact, eager = f(x.double()).float(), f(x)
    want = torch.where(exact.isfinite() & eager.isfinite(), exact, eager)
    # Only a function with zeros has an absolute error.
    slack = 1e-6 if name.startswith(("bessel", "digamma", "spherical", "2", "8")) else 1e-37
    assert_same(compile_afresh(lambda x: f(x), strict=True)(x), want, rtol=4e-6, atol=slack)


@sweep
@pytest.mark.parametrize(("mode", "size", "corners"), [("bicubic", (22, 24), False), ("bilinear", (1, 9), True)])
def test_antialiased_resizing(device, mode, size, corners):
    image = torch.randn(2, 3, 64, 18, device=device)
    check(lambda x: F.interpolate(x, size, mode=mode, antialias=True, align_corners=corners), image, grad=True, **CLOSE)


@sweep
def test_a_factor_that_leaves_a_side_as_it_is(device):
    def f(x):
        return F.interpolate(x, scale_factor=(1.05, 0.5), mode="bilinear", antialias=True)

    check(f, torch.randn(1, 1, 9, 7, device=device), grad=True)


@sweep
@pytest.mark.parametrize(("mode", "padding"), [("bilinear", "reflection"), ("bicubic", "zeros"), ("nearest", "border")])
def test_sampling_and_its_gradients(device, mode, padding):
    args = torch.randn(2, 3, 5, 6, device=device), torch.randn(2, 4, 7, 2, device=device)
    check(lambda image, grid: F.grid_sample(image, grid, mode, padding, False), *args, grad=True, **CLOSE)


@sweep
def test_distances_within_a_set_of_any_size(device):
    first, second = torch.randn(6, 4, device=device), torch.randn(9, 7, device=device)
    check(lambda x: F.pdist(x, 1.5), first, then=[(second,)], grad=True, dynamic=True, **CLOSE)


@sweep
def test_exponents_at_the_ends_of_the_range(device):
    x = torch.tensor([1e-45, 3e38, -0.0, 1.5, INF, NAN, 1e-40], device=device)
    exponents = torch.tensor([270, -270, 5, -149, -500, 1, 3], device=device)
    check(lambda x, n: (torch.ldexp(x, n), torch.frexp(x)), x, exponents, rtol=0, atol=0, strict=True)


@sweep
def test_transforms_are_library_calls_with_eagers_strides(device):
    def f(x):
        return torch.fft.fft(x, dim=0) * 2, torch.fft.irfft(torch.fft.rfft2(x, dim=(0, 2)) + 1).relu()

    check(f, torch.randn(5, 6, 7, device=device), **CLOSE)
