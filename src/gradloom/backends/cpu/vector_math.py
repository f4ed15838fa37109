"""Elementary functions from plain vector arithmetic, for float32 and float64.

NaN, infinities and denormals give what IEEE 754 asks. The largest errors, in units in the last
place, are in `ULP_ERROR`, which the tests hold these functions to.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from math import factorial, inf, nan, pi, sqrt

from gradloom.graph.dtypes import DType, float32, float64, int32, int64
from gradloom.graph.scalar import (
    at_most,
    bitcast,
    cast,
    clamp,
    copysign,
    floor,
    fma,
    where,
)
from gradloom.kernels.ir import Value

ULP_ERROR = {
    "exp": 1.5,
    "expm1": 2.5,
    "log": 1.5,
    "log1p": 2,
    "tanh": 3,
    "sigmoid": 3,
    "erf": 6,
    "sin": 2.5,
    "cos": 2.5,
}


@dataclass(frozen=True)
class _Format:
    integer: DType
    fraction_bits: int
    bias: int
    # ln 2 as a short head, whose products with exponents are exact, and the rest.
    ln2: tuple[float, float]
    # Beyond these, exp is 0 or infinite.
    exp_range: tuple[float, float]
    exp_terms: int
    log_terms: int
    sine_terms: int

    @property
    def rounder(self) -> float:
        """Adding this leaves the nearest integer in the low bits."""
        return 1.5 * 2.0**self.fraction_bits


# fmt: off
_FORMATS = {
    float32: _Format(
        int32, 23, 127, (0.693359375, -2.1219444005469057e-4), (-104.5, 89.0), 7, 4, 5,
    ),
    float64: _Format(
        int64, 52, 1023, (0.6931471803691238, 1.9082149292705877e-10), (-746.0, 710.0),
        13, 10, 9,
    ),
}
# Minimax fits. For float32, erf(x) / x as a ratio of polynomials in x^2, up to 4.
_ERF_NUMERATOR = (1.1283791, 0.19354275, 0.05310144, 3.8832438e-3, 2.8456346e-4, 1.986798e-6)
_ERF_DENOMINATOR = (1.0, 0.50485533, 0.11534904, 0.015207051, 1.1855464e-3, 3.742021e-5)
# For float64, -log(erfc(x)) / x up to 6. Past these limits erf rounds to 1.
_ERF_EXPONENT = (
    1.1283791670955126, 0.6366197723676118, 0.10277260330005422, -0.019128446962974176,
    -2.0919523118387873e-4, 1.696210535530978e-3, -5.901468370812693e-4,
    2.5955280550565548e-5, 6.42898442861157e-5, -2.9323251891830596e-5,
    2.795482656313644e-6, 3.5650794242249e-6, -2.4301166363365885e-6,
    8.539178679305726e-7, -1.7419465615457152e-7, 8.410480678068151e-9,
    7.770631162342618e-9, -3.1503792970223506e-9, 6.80613326393403e-10,
    -9.542050627072423e-11, 8.71559147130801e-12, -4.751889078374876e-13,
    1.1792540641783844e-14,
)
# fmt: on
_HALF_PI = (1.5707963267341256, 6.077100506303966e-11, 2.0222662487959506e-21)
_LARGEST_REDUCED_ANGLE = 1e6
_LOG2_E = 1.4426950408889634


def _polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    total = fma(x, coefficients[-1], coefficients[-2])
    for coefficient in reversed(coefficients[:-2]):
        total = fma(total, x, coefficient)
    return total


def _exp_parts(x: Value, lift: int = 0) -> tuple[Value, Value]:
    """The biased exponent of 2^(n + lift), in its low bits, and `m`: exp(x) = 2^n (1 + m)."""
    form = _FORMATS[x.dtype]
    rounded = fma(x, _LOG2_E, form.rounder + form.bias + lift)
    n = rounded - (form.rounder + form.bias + lift)
    r = fma(n, -form.ln2[1], fma(n, -form.ln2[0], x))
    series = _polynomial(r, [1 / factorial(i) for i in range(2, form.exp_terms + 1)])
    return bitcast(rounded, form.integer), fma(series, r * r, r)


def _power_of_two(biased_exponent: Value, dtype: DType) -> Value:
    return bitcast(biased_exponent << _FORMATS[dtype].fraction_bits, dtype)


def _exp_factors(x: Value) -> tuple[Value, Value, Value]:
    """As `_exp_parts`, with 2^n as two factors, since it may not fit a normal number itself."""
    form = _FORMATS[x.dtype]
    biased, m = _exp_parts(clamp(x, *form.exp_range))
    both = biased + form.bias
    half = both >> 1
    return m, _power_of_two(half, x.dtype), _power_of_two(both - half, x.dtype)


def _exp(x: Value) -> Value:
    m, first, second = _exp_factors(x)
    return fma(m, first, first) * second


def _bounded_expm1(x: Value) -> Value:
    """For |x| <= 80."""
    biased, m = _exp_parts(x)
    scale = _power_of_two(biased, x.dtype)
    return fma(m, scale, scale - 1)


def _expm1(x: Value) -> Value:
    m, first, second = _exp_factors(x)
    scale = first * second
    result = where(x > 80, fma(m, first, first) * second, fma(m, scale, scale - 1))
    return copysign(result, x)


def _tanh(x: Value) -> Value:
    t = _bounded_expm1(at_most(abs(x), 20) * -2)
    return copysign(t / (t + 2), x)


def _sigmoid(x: Value) -> Value:
    # Both sides of 1 / (1 + exp(-x)) are scaled down, so that exp(-x) fits where 1 is denormal.
    biased, m = _exp_parts(clamp(-x, -40, -_FORMATS[x.dtype].exp_range[0]), lift=-56)
    scale, one = _power_of_two(biased, x.dtype), 2.0**-56
    return one / (fma(m, scale, scale) + one)


def _erf(x: Value) -> Value:
    if x.dtype is float64:
        size = at_most(abs(x), 6)
        return copysign(_bounded_expm1(-size * _polynomial(size, _ERF_EXPONENT)), x)
    x = clamp(x, -4, 4)
    ratio = x * _polynomial(x * x, _ERF_NUMERATOR) / _polynomial(x * x, _ERF_DENOMINATOR)
    return clamp(ratio, -1, 1)


def _log(x: Value) -> Value:
    form = _FORMATS[x.dtype]
    denormal = x < 2.0 ** (1 - form.bias)
    bits = bitcast(where(denormal, x * 2.0**form.fraction_bits, x), form.integer)
    # x = 2^e (1 + f), with 1 + f between the square roots of a half and two.
    lowest = int((form.bias - 2 + sqrt(2)) * 2**form.fraction_bits)
    exponent = (bits - lowest) >> form.fraction_bits
    f = bitcast(bits - (exponent << form.fraction_bits), x.dtype) - 1
    e = cast(cast(exponent, int32), x.dtype)
    e = where(denormal, e - form.fraction_bits, e)
    s = f / (f + 2)
    rest = s * s * _polynomial(s * s, [2 / (2 * i + 3) for i in range(form.log_terms)])
    result = fma(e, form.ln2[0], fma(e, form.ln2[1], fma(s, rest - f, f)))
    return where((x > 0) & (x < inf), result, where(x == 0, -inf, where(x < 0, nan, x)))


def _log1p(x: Value) -> Value:
    rounded = 1 + x
    lost = where((rounded > 0) & (rounded < inf), (x - (rounded - 1)) / rounded, 0)
    return where(rounded == 1, x, _log(rounded) + lost)


def _sine(x: Value, name: str) -> Value:
    form, wide = _FORMATS[x.dtype], cast(x, float64)
    rounder = _FORMATS[float64].rounder
    rounded = fma(wide, 2 / pi, rounder)
    for part in _HALF_PI:
        wide = fma(rounded - rounder, -part, wide)
    r = cast(wide, x.dtype)
    quadrant = cast(bitcast(rounded, int64), form.integer) + int(name == "cos")
    odd = [(-1) ** i / factorial(2 * i + 1) for i in range(1, form.sine_terms)]
    even = [(-1) ** i / factorial(2 * i) for i in range(form.sine_terms + 1)]
    sine, cosine = fma(r * r * r, _polynomial(r * r, odd), r), _polynomial(r * r, even)
    result = where((quadrant & 1) == 0, sine, cosine)
    result = where((quadrant & 2) == 0, result, -result)
    result = where(x == 0, x, result) if name == "sin" else result
    return x.builder.pure("unless", (result, abs(x) > _LARGEST_REDUCED_ANGLE, x), name, x.dtype)


def _pow(x: Value, y: Value) -> Value | None:
    if x.dtype is float64 or not (x.varying or y.varying):
        return None
    size = abs(x)
    result = cast(_exp(cast(y, float64) * _log(cast(size, float64))), float32)
    result = where((y == 0) | ((size == 1) & ((x == 1) | (y == y))), 1, result)
    whole = floor(y) == y
    result = where(whole & (floor(y * 0.5) != y * 0.5), copysign(result, x), result)
    return where((x < 0) & (size < inf) & ~whole, nan, result)


FUNCTIONS: dict[str, Callable[..., Value | None]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "erf": _erf,
    "sin": lambda x: _sine(x, "sin"),
    "cos": lambda x: _sine(x, "cos"),
    "pow": _pow,
}
