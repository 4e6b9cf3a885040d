"""The functions of `torch.special`, in f32.

Each is written as a smooth function times what is known of its poles and its growth. The smooth one is a Chebyshev
series, which is fitted on first use to torch's own function in f64.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import special

from braze.dialects.types import DType
from braze.frontend.importer.builder import Builder, Tensor, decline_if
from braze.frontend.importer.promotion import elementwise
from braze.frontend.importer.registry import F, rule

INF, NAN, PI = math.inf, math.nan, math.pi
# A series takes this many samples, and ends where the rest is under half of f32's epsilon.
SAMPLES, NEGLIGIBLE = 32, 3e-8
# The asymptotic series of the derivatives of lgamma start this far out, with these Bernoulli numbers.
STEPS, BERNOULLI = 6, (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66)
MOST_DERIVATIVES = 8


class Series:
    """Of a function of a tensor in f64, between `low` and `high`."""

    def __init__(self, function: Callable[[torch.Tensor], torch.Tensor], low: float, high: float) -> None:
        self._function, self._middle, self._half = function, (low + high) / 2, (high - low) / 2

    @functools.cached_property
    def _terms(self) -> list[float]:
        def sampled(t: Any) -> Any:
            return self._function(torch.from_numpy(t * self._half + self._middle)).numpy()

        terms = np.polynomial.chebyshev.chebinterpolate(sampled, SAMPLES - 1)
        terms = np.polynomial.chebyshev.chebtrim(terms, NEGLIGIBLE * abs(terms).max())
        return [float(term) for term in terms]

    def __call__(self, x: Tensor) -> Tensor:
        """By Clenshaw's recurrence."""
        t, (first, *terms, last) = x.apply("fma", 1 / self._half, -self._middle / self._half), self._terms
        new, old = (x.builder.constant(term, DType.F32) for term in (last, 0))
        for term in reversed(terms):
            new, old = (t + t).apply("fma", new, term - old), new
        return t.apply("fma", new, first - old)


def _half_line(function: Callable[[torch.Tensor], torch.Tensor], scale: float) -> Callable[[Tensor], Tensor]:
    """For any `x` from 0 up, if the function has a limit."""
    series = Series(lambda u: function(1 / u - scale), 0, 1 / scale)
    return lambda x: series(1 / (x + scale))


def single(names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        def build(x: Tensor) -> Tensor:
            decline_if(x.dtype.wide is not DType.F32)
            result: Tensor = function(x.to(DType.F32))
            return result

        # Too long for the backward pass to compute again.
        elementwise(names, cheap=False)(build)
        return function

    return register


_I0 = _half_line(lambda x: special.i0e(x) * (x + 1).sqrt(), 4)
_I1 = _half_line(lambda x: special.i1e(x) / x * (x + 1) ** 1.5, 4)


@single("special_i0e")
def _i0e(x: Tensor) -> Tensor:
    return _I0(abs(x)) * (abs(x) + 1).apply("rsqrt")


@single("special_i1e")
def _i1e(x: Tensor) -> Tensor:
    size = abs(x)
    return (_I1(size) * (size + 1).apply("rsqrt") * (size < 1e30).where(size / (size + 1), 1)).apply("copysign", x)


@single("i0 special_modified_bessel_i0")
def _i0(x: Tensor) -> Tensor:
    return _i0e(x) * abs(x).apply("exp")


@single("special_i1 special_modified_bessel_i1")
def _i1(x: Tensor) -> Tensor:
    return _i1e(x) * abs(x).apply("exp")


def _second_kind(order: int, scaled: Callable[..., Any], first_kind: Callable[..., Any]) -> None:
    """Up to 2, the function is a series, over `x` for order 1, and a logarithm times that of the first kind."""
    sign = 1 if order else -1
    regular = Series(lambda s: first_kind(s.sqrt()) / s.sqrt() ** order, 0, 4)
    near = Series(lambda s: (scaled(x := s.sqrt()) / x.exp() - sign * (x / 2).log() * first_kind(x)) * x**order, 0, 4)
    far = Series(lambda u: scaled(1 / u) / u.sqrt(), 0, 0.5)

    def build(is_scaled: bool, x: Tensor) -> Tensor:
        logarithmic = (x * 0.5).apply("log") * regular(x * x)
        small = near(x * x) / x + logarithmic * x if order else near(x * x) - logarithmic
        large = far(1 / x) * x.apply("rsqrt")
        small, large = (small * x.apply("exp"), large) if is_scaled else (small, large * (-x).apply("exp"))
        return x.eq(0).where(INF, (x <= 2).where(small, large))

    single(f"special_modified_bessel_k{order}")(functools.partial(build, False))
    single(f"special_scaled_modified_bessel_k{order}")(functools.partial(build, True))


_second_kind(0, special.scaled_modified_bessel_k0, special.i0)
_second_kind(1, special.scaled_modified_bessel_k1, special.i1)


def _bessel(order: int, j: Callable[..., Any], y: Callable[..., Any]) -> None:
    """Past 4, each is a sum of `cos(x)` and `sin(x)` with smooth weights, which the two share."""
    regular = Series(lambda s: j(s.sqrt()) / s.sqrt() ** order, 0, 16)
    near = Series(lambda s: (y(x := s.sqrt()) - 2 / PI * x.log() * j(x)) * x**order, 0, 16)
    even = Series(lambda u: (j(x := 1 / u) * x.cos() + y(x) * x.sin()) * x.sqrt(), 0, 0.25)
    odd = Series(lambda u: (j(x := 1 / u) * x.sin() - y(x) * x.cos()) * x.sqrt(), 0, 0.25)

    def wave(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        return (even(1 / x) * cos + odd(1 / x) * sin) * x.apply("rsqrt")

    def first(x: Tensor) -> Tensor:
        size = abs(x)
        large = wave(size, size.apply("cos"), size.apply("sin"))
        return (size <= 4).where(
            regular(x * x) * x if order else regular(x * x), (x < 0).where(-large, large) if order else large
        )

    def second(x: Tensor) -> Tensor:
        logarithmic = x.apply("log") * regular(x * x) * (2 / PI)
        small = near(x * x) / x + logarithmic * x if order else near(x * x) + logarithmic
        return x.eq(0).where(-INF, (x <= 4).where(small, wave(x, x.apply("sin"), -x.apply("cos"))))

    single(f"special_bessel_j{order}")(first)
    single(f"special_bessel_y{order}")(second)


_bessel(0, special.bessel_j0, special.bessel_y0)
_bessel(1, special.bessel_j1, special.bessel_y1)

_ERFCX = _half_line(lambda x: special.erfcx(x) * (x + 0.5), 2)
# In the inverse of `sqrt(-2 log(p))`, for `p` from the least f32 up to 0.15.
_TAIL = Series(lambda u: special.ndtri((-0.5 / u**2).exp()) * u, 0.069, 0.52)


def _positive_erfcx(x: Tensor) -> Tensor:
    return _ERFCX(x) / (x + 0.5)


@single("special_erfcx")
def _erfcx(x: Tensor) -> Tensor:
    positive, square = _positive_erfcx(abs(x)), x * x
    # What the square loses to rounding would show in its exponential.
    growth = square.apply("exp") * 2 * (x.apply("fma", x, -square) + 1)
    return (x < -10).where(INF, (x < 0).where(growth - positive, positive))


@single("special_log_ndtr")
def _log_ndtr(x: Tensor) -> Tensor:
    scaled, exponent = _positive_erfcx(abs(x) * math.sqrt(0.5)) * 0.5, x * x * -0.5
    rest = scaled * exponent.apply("exp") * ((x * 0.5).apply("fma", x, exponent) - 1)
    return (x < 0).where(scaled.apply("log") + exponent, (x > 20).where(-0.0, rest.apply("log1p")))


@single("special_ndtri")
def _ndtri(p: Tensor) -> Tensor:
    least = p.apply("min", 1 - p)
    root = (least.apply("log") * -2).apply("sqrt")
    tail = least.eq(0).where(INF, _TAIL(1 / root) * root).apply("copysign", p - 0.5)
    return (least > 0.15).where((p * 2 - 1).apply("erfinv") * math.sqrt(2), tail)


@single("special_spherical_bessel_j0")
def _spherical_bessel_j0(x: Tensor) -> Tensor:
    return x.eq(0).where(1, abs(x).eq(INF).where(0, x.apply("sin") / x))


def _polynomial(x: Tensor, terms: Any) -> Tensor:
    total = x.builder.constant(terms[-1], DType.F32)
    return functools.reduce(lambda rest, term: rest.apply("fma", x, float(term)), terms[-2::-1], total)


def _positive_polygamma(n: int, x: Tensor) -> Tensor:
    def power(x: Tensor, exponent: int) -> Tensor:
        return functools.reduce(Tensor.__mul__, [x] * exponent, x.builder.constant(1, DType.F32))

    inverse, factorial = 1 / (x + STEPS), math.factorial
    weights = [number * factorial(2 * k + n - 1) / factorial(2 * k) for k, number in enumerate(BERNOULLI, 1)]
    total = (_polynomial(inverse * inverse, weights) * inverse + factorial(n) / 2) * inverse
    total = (total + factorial(n - 1)) * power(inverse, n) if n else total - (x + STEPS).apply("log")
    for step in reversed(range(STEPS)):
        total = power(1 / (x + step), n + 1).apply("fma", factorial(n), total)
    return total if n % 2 else -total


def _polygamma(n: int, x: Tensor) -> Tensor:
    """Below 0, by reflection. Each derivative of the cotangent is a polynomial in it."""
    value, fraction = _positive_polygamma(n, (x < 0).where(1 - x, x)), x - x.apply("round")
    terms = np.polynomial.Polynomial([0, PI])
    for _ in range(n):
        terms = terms.deriv() * np.polynomial.Polynomial([-PI, 0, -PI])
    # Near a half, the tangent of what is left is the more exact.
    is_near = abs(fraction) < 0.25
    tangent = (is_near.where(abs(fraction), 0.5 - abs(fraction)) * PI).apply("tan")
    wave = _polynomial(is_near.where(1 / tangent, tangent).apply("copysign", fraction), terms.coef)
    if n == 1:
        # Eager does not reduce this angle, and so has no poles.
        sine = (x * PI).apply("sin")
        return (x < 0).where(PI * PI / (sine * sine) - value, value)
    value = x.eq(INF).where(NAN, value) if n else value
    pole = (INF if n % 2 else -INF) if n else NAN
    is_pole = x.eq(x.apply("round")) & (x <= 0 if n else x < 0)
    return is_pole.where(pole, (x < 0).where((-value if n % 2 else value) - wave, x.eq(0).where(-1 / x, value)))


single("digamma")(functools.partial(_polygamma, 0))


@rule("polygamma")
def _derivative(b: Builder, n: int, x: Tensor) -> Tensor:
    decline_if(n not in range(MOST_DERIVATIVES + 1) or b.out.dtype.wide is not DType.F32)
    return _polygamma(n, x.to(DType.F32))
