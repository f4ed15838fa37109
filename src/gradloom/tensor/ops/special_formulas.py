"""Special functions as scalar formulas, with no loops. `wide` asks for float64's accuracy."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import cache, reduce
from math import inf, nan, pi
from typing import Any

import numpy as np

from gradloom.graph import scalar as s
from gradloom.graph.derivative import with_derivative
from gradloom.graph.expr import Expr

# The Bernoulli numbers B2, B4, ...
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
# From here on, the asymptotic series of the gamma function and its kin are accurate.
_LARGE = 8.5
ROOT_HALF, ROOT_TWO_PI = math.sqrt(0.5), math.sqrt(2 * pi)


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """The constant term comes first."""
    *rest, last = coefficients
    return reduce(lambda total, c: s.fma(x, total, c), reversed(rest), last)  # type: ignore[return-value]


@cache
def _chebyshev_coefficients(function: Callable[..., float], degree: int, *args: Any) -> list[float]:
    values = np.vectorize(lambda t: function(t, *args))
    return np.polynomial.chebyshev.chebinterpolate(values, degree).tolist()


def _interpolated(t: Expr, degree: int, function: Callable[..., float], *args: Any) -> Expr:
    """`function(t, *args)` for `t` in [-1, 1], as a Chebyshev series summed by Clenshaw's rule."""
    first, *middle, last = _chebyshev_coefficients(function, degree, *args)
    near: Any = last
    far: Any = 0.0
    for c in reversed(middle):
        near, far = s.fma(2 * t, near, c - far), near
    return s.fma(t, near, first - far)


def _bernoulli(wide: bool) -> list[tuple[int, float]]:
    return list(zip(range(2, 18, 2), _BERNOULLI[: 8 if wide else 4]))


def _stirling_correction(x: Expr, wide: bool) -> Expr:
    return polynomial(1 / (x * x), [b / (n * (n - 1)) for n, b in _bernoulli(wide)]) / x


def _log_gamma_near_two(t: Expr, wide: bool) -> Expr:
    """Taylor's series of `lgamma(2 + t)`, which keeps the digits around both roots."""
    terms = [(-1) ** n * _hurwitz(n, 2.0, True) / n for n in range(2, 27 if wide else 13)]
    return t * polynomial(t, [1 - np.euler_gamma, *terms])


def log_gamma(x: Expr, wide: bool) -> Expr:
    size = s.where(x < -0.5, -x, x)
    t = size - (whole := s.round_even(size))
    rising = math.prod(s.where(whole > n, t + n, 1.0) for n in range(2, 8))
    falling = s.where(whole < 1, abs(size) * (1 + size), size)
    shift = s.log(s.where(whole < 2, falling, rising))
    near = _log_gamma_near_two(t, wide) + s.where(whole < 2, -shift, shift)
    far = (size - 0.5) * (s.log(size) - 1) + (math.log(ROOT_TWO_PI) - 0.5)
    value = s.where(size < _LARGE, near, far + _stirling_correction(size, wide))
    value = s.where(x < -0.5, s.log(pi / abs(size * s.sin(pi * t))) - value, value)
    return with_derivative(s.where(size == inf, inf, value), (x, lambda d: d * digamma(x, wide)))


def digamma(x: Expr, wide: bool) -> Expr:
    size, steps = s.where(x < 0, 1 - x, x), 9 if wide else 5
    far = size + steps
    series = polynomial(1 / (far * far), [0.0, *(b / n for n, b in _bernoulli(wide))])
    value = s.log(far) - 0.5 / far - series - sum(1 / (size + n) for n in range(steps - 1, 0, -1))
    angle = pi * (x - s.round_even(x))
    turn = s.where(angle == 0, nan, pi * s.cos(angle) / s.sin(angle))
    value = value - 1 / size - s.where(x < 0, turn, 0.0)
    return with_derivative(value, (x, lambda d: d * polygamma(x, 1, wide)))


def _inverse_power(x: Any, power: Any) -> Any:
    if not isinstance(power, int):
        return x**-power
    if power == 1:
        return 1 / x
    half = _inverse_power(x, power // 2)
    return half * half / x if power % 2 else half * half


def _hurwitz(power: Any, q: Any, wide: bool) -> Any:
    """The sum of `(q + n) ** -power` from n = 0, by Euler and Maclaurin. It takes numbers too."""
    steps = 10 if wide else 6
    far = q + steps
    tail, factor = far / (power - 1.0) + 0.5, power / far
    for n, b in _bernoulli(wide):
        tail += b / math.factorial(n) * factor
        factor = factor * ((power + n - 1.0) / far) * ((power + n) / far)
    tail *= _inverse_power(far, power)
    return sum((_inverse_power(q + n, power) for n in reversed(range(steps))), tail)


def _hurwitz_anywhere(power: Any, q: Expr, sign: Any, wide: bool) -> Expr:
    """For a whole `power`, `q` may be negative. `sign` is `(-1) ** power`."""
    part = s.where(q < 0, q - s.floor(q), q)
    negatives = _hurwitz(power, 1 - part, wide) - _hurwitz(power, 1 - q, wide)
    return s.where(
        q == inf, 0.0, _hurwitz(power, part, wide) + s.where(q < 0, sign * negatives, 0.0)
    )


def polygamma(x: Expr, n: int, wide: bool) -> Expr:
    sign = 1.0 if n % 2 else -1.0
    scale = math.prod(range(1, n + 1), start=sign)
    return scale * _hurwitz_anywhere(n + 1, x, sign, wide)


def zeta(x: Expr, q: Expr, wide: bool) -> Expr:
    value = _hurwitz_anywhere(x, q, s.where(s.floor(x / 2) == x / 2, 1.0, -1.0), wide)
    value = s.where((q < 0) & (s.floor(x) != x), nan, value)
    value = s.where((q <= 0) & (s.floor(q) == q), inf, value)
    return s.where(x == 1, inf, s.where(x < 1, nan, value))


def _erfcx_times_line(t: float) -> float:
    """`(1 + 2 x) erfcx(x)`, with all x >= 0 mapped into [-1, 1]. It is nearly constant."""
    x = 4 * (1 + t) / (1 - t)
    if x < 2:
        return (1 + 2 * x) * math.erfc(x) * math.exp(x * x)
    fraction = reduce(lambda below, n: x + n / 2 / below, range(200, 0, -1), x)
    return (1 + 2 * x) / (fraction * math.sqrt(pi))


def _erfcx_of_size(size: Expr, wide: bool) -> Expr:
    fit = _interpolated(1 - 8 / (size + 4), 25 if wide else 11, _erfcx_times_line)
    return 0.5 * fit / (size + 0.5)


def _exp_of_square(x: Expr, scale: float) -> Expr:
    """`exp(scale * x * x)`. The square is taken in two parts, of which the larger is exact."""
    x = s.at_most(abs(x), 40.0)
    high = s.floor(x * 16) / 16
    return s.exp(scale * (high * high)) * s.exp(scale * ((x - high) * (x + high)))


def erfcx(x: Expr, wide: bool) -> Expr:
    value = _erfcx_of_size(abs(x), wide)
    value = s.where(x < 0, 2 * _exp_of_square(x, 1.0) - value, value)
    return with_derivative(value, (x, lambda d: d * (2 * x * value - 2 / math.sqrt(pi))))


def erfc(x: Expr, wide: bool) -> Expr:
    tail = _erfcx_of_size(abs(x), wide) * _exp_of_square(x, -1.0)
    value = s.where(x < 0.5, 1 - s.erf(x), tail)
    return with_derivative(value, (x, lambda d: d * s.exp(-(x * x)) * (-2 / math.sqrt(pi))))


def log_ndtr(x: Expr, wide: bool) -> Expr:
    half = 0.5 * _erfcx_of_size(abs(x) * ROOT_HALF, wide)
    value = s.where(x < 0, s.log(half) - 0.5 * x * x, s.log1p(-half * _exp_of_square(x, -0.5)))
    # Past 10 the slope is the density itself, and erfcx is about to overflow.
    mills = 2 / erfcx(-x * ROOT_HALF, wide)
    slope = s.where(x > 10, s.exp(-0.5 * x * x), mills) / ROOT_TWO_PI
    return with_derivative(value, (x, lambda d: d * slope))


def ndtri(p: Expr, wide: bool) -> Expr:
    """Hastings's estimate, which is within 5e-4, and then Halley's steps."""
    tail = s.at_most(p, 1 - p)
    t = s.sqrt(-2 * s.log(tail))
    above, below = (2.515517, 0.802853, 0.010328), (1.0, 1.432788, 0.189269, 0.001308)
    z = t - polynomial(t, above) / polynomial(t, below)
    for _ in range(2 if wide else 1):
        central = (0.5 - tail - 0.5 * s.erf(z * ROOT_HALF)) * s.exp(0.5 * z * z)
        outer = 0.5 * _erfcx_of_size(z * ROOT_HALF, wide) - s.exp(s.log(tail) + 0.5 * z * z)
        step = ROOT_TWO_PI * s.where(tail > 0.15, central, outer)
        z = z + step / (1 - 0.5 * z * step)
    z = s.where(tail == 0, inf, s.where(tail == 0.5, 0.0, z))
    value = s.where(p < 0.5, -z, z)
    return with_derivative(value, (p, lambda d: d * ROOT_TWO_PI * s.exp(0.5 * value * value)))


def _bessel_integral(t: float, order: int, is_far: bool) -> float:
    """`exp(-x) I(x) / x ** order` up to x = 8, and `exp(-x) I(x) sqrt(x)` beyond, by Poisson."""
    x = 16 / (1 + t) if is_far else 4 * (1 + t)
    angles = (np.arange(2048) + 0.5) * (pi / 2048)
    mean = np.mean(np.exp(-2 * x * np.sin(angles / 2) ** 2) * np.sin(angles) ** (2 * order))
    return float(mean) * (x ** (order + 0.5) if is_far else 1)


def scaled_bessel(x: Expr, order: int, wide: bool) -> Expr:
    """`exp(-|x|)` times the modified Bessel function of the first kind, of order 0 or 1."""
    size = abs(x)
    near = _interpolated(size / 4 - 1, 29 if wide else 17, _bessel_integral, order, False)
    far = _interpolated(16 / size - 1, 24 if wide else 6, _bessel_integral, order, True)
    near, far = s.where(x == 0, 0.5 if order else 1.0, near), far / s.sqrt(size)
    if order:
        near, far = near * x, s.where(x < 0, -far, far)
    return s.where(size <= 8, near, far)


def bessel(x: Expr, order: int, wide: bool) -> Expr:
    # In two halves, since the exponential overflows before the product does.
    half = s.exp(0.5 * abs(x))
    value = scaled_bessel(x, order, wide) * half * half
    return value if order else with_derivative(value, (x, lambda d: d * bessel(x, 1, wide)))


def log_gamma_weight(a: Expr, x: Expr, wide: bool) -> Expr:
    """`a log(x) - x - lgamma(a)`, without the cancellation of those terms where they are large."""
    log_ratio = s.where(x < 0.5 * a, s.log(x / a), s.log1p((x - a) / a))
    far = a * log_ratio - (x - a) + 0.5 * s.log(a / (2 * pi)) - _stirling_correction(a, wide)
    return s.where(a < _LARGE, a * s.log(x) - x - log_gamma(a, wide), far)


def _gamma_tail(a: Expr, x: Expr, wide: bool) -> tuple[Expr, Expr, Expr]:
    """One tail of the gamma distribution at `x`, in units of `exp(log_gamma_weight(a, x))`.

    Gives whether it is the upper one, its mass, and the integral of `log(t / x)` over it. Below 2
    that is a series. Beyond, it is Gauss's quadrature over `u = log(t / x)`, away from the peak.
    """
    term = harmonic = 1 / a
    series, series_moment = term, -term * harmonic
    for n in range(1, 24 if wide else 14):
        term, harmonic = term * x / (a + n), harmonic + 1 / (a + n)
        series, series_moment = series + term, series_moment - term * harmonic

    # How far `u` goes before the integrand has fallen to `exp(-depth)`.
    depth, gap = 38.0 if wide else 18.0, abs(x - a)
    up = 2 * depth / (gap + s.sqrt(gap * gap + 2 * depth * x))
    up = s.log1p((depth + a * up) / x)
    down = (
        4
        * depth
        / (2 * gap - depth + s.sqrt((2 * gap - depth) * (2 * gap - depth) + 8 * depth * a))
    )
    reach = s.where(x >= a, up, -down)
    mass: Any = 0.0
    moment: Any = 0.0
    for node, weight in np.transpose(np.polynomial.legendre.leggauss(40 if wide else 16)).tolist():
        u = reach * (0.5 + 0.5 * node)
        height = 0.5 * weight * s.exp(a * u - x * s.expm1(u))
        mass, moment = mass + height, moment + height * u
    mass, moment = mass * abs(reach), moment * abs(reach)
    return (x >= a) & (x >= 2), s.where(x < 2, series, mass), s.where(x < 2, series_moment, moment)


def gamma_quantile_slope(a: Expr, x: Expr, wide: bool) -> Expr:
    """How the quantile `x` of a gamma distribution moves with its shape `a`."""
    is_upper, mass, moment = _gamma_tail(a, x, wide)
    slope = x * ((s.log(x) - digamma(a, wide)) * mass + moment)
    return s.where(x == 0, 0.0, s.where(is_upper, slope, -slope))


def incomplete_gamma(a: Expr, x: Expr, upper: bool, wide: bool) -> Expr:
    is_upper, mass, _ = _gamma_tail(a, x, wide)
    weight = s.exp(log_gamma_weight(a, x, wide))
    tail = s.at_most(weight * mass, 1.0)
    value = s.where(is_upper if upper else ~is_upper, tail, 1 - tail)
    is_none, is_all = (x == 0) | (a == inf), (a == 0) | (x == inf)
    value = s.where(is_none, float(upper), s.where(is_all, float(not upper), value))
    value = s.where(~((a >= 0) & (x >= 0)) | (is_none & is_all), nan, value)
    density = (-weight if upper else weight) / x
    by_shape = -density * gamma_quantile_slope(a, x, wide)
    return with_derivative(value, (x, lambda d: d * density), (a, lambda d: d * by_shape))
