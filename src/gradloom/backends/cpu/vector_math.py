"""Elementary functions from plain vector arithmetic, for float32 and float64.

NaN, infinities and denormals give what IEEE 754 asks. The largest errors, in units in the last
place, are in `ULP_ERROR`, which the tests hold these functions to.
"""

from collections.abc import Callable
from math import factorial, inf, nan, pi, tan

from gradloom.backends.elementary import FORMATS, erf, log, polynomial
from gradloom.graph.dtypes import DType, float32, float64, int64
from gradloom.graph.scalar import (
    at_most,
    bitcast,
    cast,
    clamp,
    copysign,
    floor,
    fma,
    trunc,
    where,
)
from gradloom.kernels.builder import is_constant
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


# A minimax fit of -log(erfc(x)) / x up to 6, past which erf rounds to 1 in float64.
# fmt: off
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


def _exp_parts(x: Value, lift: int = 0, binary: bool = False) -> tuple[Value, Value]:
    """The biased exponent of 2^(n + lift), in its low bits, and `m`: exp(x) = 2^n (1 + m).

    If `binary`, that is 2^x instead.
    """
    form = FORMATS[x.dtype]
    offset = form.rounder + form.bias + lift
    n = (rounded := x + offset if binary else fma(x, _LOG2_E, offset)) - offset
    r = (x - n) * sum(form.ln2) if binary else fma(n, -form.ln2[1], fma(n, -form.ln2[0], x))
    series = polynomial(r, [1 / factorial(i) for i in range(2, form.exp_terms + 1)])
    return bitcast(rounded, form.integer), fma(series, r * r, r)


def _power_of_two(biased_exponent: Value, dtype: DType) -> Value:
    return bitcast(biased_exponent << FORMATS[dtype].fraction_bits, dtype)


def _exp_factors(x: Value, binary: bool = False) -> tuple[Value, Value, Value]:
    """As `_exp_parts`, with 2^n as two factors, since it may not fit a normal number itself."""
    form = FORMATS[x.dtype]
    ends = (end * _LOG2_E**binary for end in form.exp_range)
    biased, m = _exp_parts(clamp(x, *ends), binary=binary)
    both = biased + form.bias
    half = both >> 1
    return m, _power_of_two(half, x.dtype), _power_of_two(both - half, x.dtype)


def _exp(x: Value, binary: bool = False) -> Value:
    m, first, second = _exp_factors(x, binary)
    # Masked scores are common, and a product that underflows is far slower than one with zero.
    second = where(x < FORMATS[x.dtype].exp_range[0] * _LOG2_E**binary, 0, second)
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
    biased, m = _exp_parts(clamp(-x, -40, -FORMATS[x.dtype].exp_range[0]), lift=-56)
    scale, one = _power_of_two(biased, x.dtype), 2.0**-56
    return one / (fma(m, scale, scale) + one)


def _erf(x: Value) -> Value:
    if x.dtype is float64:
        size = at_most(abs(x), 6)
        return copysign(_bounded_expm1(-size * polynomial(size, _ERF_EXPONENT)), x)
    return erf(x)


def _log1p(x: Value) -> Value:
    rounded = 1 + x
    lost = where((rounded > 0) & (rounded < inf), (x - (rounded - 1)) / rounded, 0)
    return where(rounded == 1, x, log(rounded) + lost)


def _sine(x: Value, name: str) -> Value:
    form, wide = FORMATS[x.dtype], cast(x, float64)
    rounder = FORMATS[float64].rounder
    rounded = fma(wide, 2 / pi, rounder)
    for part in _HALF_PI:
        wide = fma(rounded - rounder, -part, wide)
    r = cast(wide, x.dtype)
    quadrant = cast(bitcast(rounded, int64), form.integer) + int(name == "cos")
    odd = [(-1) ** i / factorial(2 * i + 1) for i in range(1, form.sine_terms)]
    even = [(-1) ** i / factorial(2 * i) for i in range(form.sine_terms + 1)]
    sine, cosine = fma(r * r * r, polynomial(r * r, odd), r), polynomial(r * r, even)
    result = where((quadrant & 1) == 0, sine, cosine)
    result = where((quadrant & 2) == 0, result, -result)
    result = where(x == 0, x, result) if name == "sin" else result
    return _unless(abs(x) > _LARGEST_REDUCED_ANGLE, result, name, x)


def _unless(is_rare: Value, usual: Value, name: str, *args: Value) -> Value:
    """`usual`, but the C library's function of that name in the lanes that are rare."""
    return usual.builder.pure("unless", (usual, is_rare, *args), name, usual.dtype)


def _atan2(y: Value, x: Value) -> Value:
    is_steep = abs(y) > abs(x)
    low, high = where(is_steep, abs(x), abs(y)), where(is_steep, abs(y), abs(x))
    # Measured from the nearer of an axis and a diagonal, the slope suits a short series.
    is_diagonal = low > high * tan(pi / 8)
    slope = where(is_diagonal, low - high, low) / where(is_diagonal, low + high, high)
    odd = [(-1) ** i / (2 * i + 1) for i in range(1, 21 if x.dtype is float64 else 9)]
    angle = fma(slope * slope * slope, polynomial(slope * slope, odd), slope)
    angle = where(is_diagonal, angle + pi / 4, angle)
    angle = where(is_steep, pi / 2 - angle, angle)
    angle = copysign(where(x < 0, pi - angle, angle), y)
    return _unless(~((high > 1e-30) & (low + high < inf)), angle, "atan2", y, x)


def _remainder(a: Value, b: Value) -> Value | None:
    if a.dtype is not float32:
        return None
    # In float64, the product of two 24-bit numbers is exact.
    whole = trunc(cast(a, float64) / cast(b, float64))
    rest = copysign(cast(fma(-whole, cast(b, float64), cast(a, float64)), float32), a)
    return _unless(~((abs(whole) < 2**24) & (abs(b) < inf)), rest, "rem", a, b)


def _pow(x: Value, y: Value) -> Value | None:
    if is_constant(x, 2):
        return _exp(y, binary=True)
    if x.dtype is float64 or not (x.varying or y.varying):
        return None
    size = abs(x)
    result = cast(_exp(cast(y, float64) * log(cast(size, float64))), float32)
    result = where((y == 0) | ((size == 1) & ((x == 1) | (y == y))), 1, result)
    whole = floor(y) == y
    result = where(whole & (floor(y * 0.5) != y * 0.5), copysign(result, x), result)
    return where((x < 0) & (size < inf) & ~whole, nan, result)


FUNCTIONS: dict[str, Callable[..., Value | None]] = {
    "exp": _exp,
    "expm1": _expm1,
    "log": log,
    "log1p": _log1p,
    "tanh": _tanh,
    "sigmoid": _sigmoid,
    "erf": _erf,
    "sin": lambda x: _sine(x, "sin"),
    "cos": lambda x: _sine(x, "cos"),
    "pow": _pow,
    "atan2": _atan2,
    "rem": _remainder,
}
