"""Exponentials, logarithms, trigonometry and rounding, element by element."""

from __future__ import annotations

import math
from functools import reduce
from math import inf, pi
from typing import Any

from gradloom.graph import scalar as s
from gradloom.graph.derivative import with_derivative
from gradloom.graph.dtypes import float64
from gradloom.graph.expr import Expr
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.ops.conversion import finfo
from gradloom.tensor.ops.operators import NUMERIC, binary, published, unary
from gradloom.tensor.ops.pointwise import Elementwise, elementwise, joined

__all__ = [
    "acos",
    "acosh",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "ceil",
    "copysign",
    "cos",
    "cosh",
    "deg2rad",
    "erf",
    "erfinv",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "frac",
    "log",
    "log1p",
    "log2",
    "log10",
    "logaddexp",
    "logit",
    "nan_to_num",
    "rad2deg",
    "relu",
    "round",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "tan",
    "tanh",
    "trunc",
    "xlogy",
]  # fmt: skip


def _logarithm(x: Expr, base: float) -> Expr:
    y = s.log(x) * (1 / math.log(base))
    whole = s.round_even(y)
    # Exact at powers of the base, where callers go on to take a floor or a ceiling.
    value = s.where((base**whole == x) & (abs(y - whole) < 1e-3), whole, y)
    return with_derivative(value, (x, lambda d: d / (x * math.log(base))))


def _logaddexp(a: Expr, b: Expr) -> Expr:
    gap = s.where((a == b) & (abs(a) == inf), 0, a - b)
    value = s.maximum(a, b) + s.log1p(s.exp(-abs(gap)))
    return with_derivative(
        value, (a, lambda d: d * s.sigmoid(gap)), (b, lambda d: d * s.sigmoid(-gap))
    )


def _xlogy(x: Expr, y: Expr) -> Expr:
    return x * s.log(s.where((x == 0) & ((y <= 0) | (y == inf)), 1, y))


# A least-squares fit of erfinv(x) / x, for every float32, in powers of the `t` below.
_ERFINV_FIT = (
    1.9283535, -2.1194427, 0.97187024, -0.18001816, 0.4251488, -0.6059743, 0.07065188,
    0.28711054, 0.1476321, -0.46359524, 0.026728349, 0.24860153, 0.043108456, -0.12864822,
)  # fmt: skip


def _erfinv_by_fit(x: Expr) -> Expr:
    t = 16 / (8 - s.log((1 - x) * (1 + x))) - 1.3
    return x * reduce(lambda total, c: total * t + c, _ERFINV_FIT[-2::-1], _ERFINV_FIT[-1])


def _erfinv_by_steps(x: Expr) -> Expr:
    """Winitzki's estimate, which is within 0.2%, and two of Halley's steps."""
    depth = -s.log1p(-x * x) / 0.147
    middle = 2 / (0.147 * pi) - 0.0735 * depth
    y = s.copysign(s.sqrt(depth / (s.sqrt(middle * middle + depth) + middle)), x)
    for _ in range(2):
        step = (s.erf(y) - x) * s.exp(y * y) * (math.sqrt(pi) / 2)
        y = y - s.clamp(step / (1 + y * step), -0.02, 0.02)
    return y


@elementwise("float")
def _erfinv(x: Expr, wide: bool) -> Expr:
    value = s.where(abs(x) == 1, x * inf, (_erfinv_by_steps if wide else _erfinv_by_fit)(x))
    return with_derivative(value, (x, lambda d: d * s.exp(value * value) * (math.sqrt(pi) / 2)))


@published
def erfinv(input: Tensor) -> Tensor:
    """The inverse of the error function."""
    require_tensor("erfinv", input)
    return _erfinv(input, wide=input.dtype is float64)


exp = unary("exp", s.exp, "`e ** input`.", "float")
exp2 = unary("exp2", lambda x: 2.0**x, "`2 ** input`.", "float")
expm1 = unary("expm1", s.expm1, "`exp(input) - 1`, accurate near 0.", "float")
log = unary("log", s.log, "The natural logarithm.", "float")
log2 = unary("log2", lambda x: _logarithm(x, 2.0), "The logarithm to base 2.", "float")
log10 = unary("log10", lambda x: _logarithm(x, 10.0), "The logarithm to base 10.", "float")
log1p = unary("log1p", s.log1p, "`log(1 + input)`, accurate near 0.", "float")
logaddexp = binary("logaddexp", _logaddexp, "`log(exp(input) + exp(other))`.", "float")
xlogy = binary("xlogy", _xlogy, "`input * log(other)`, and 0 where `input` is 0.", "float")
sigmoid = unary("sigmoid", s.sigmoid, "`1 / (1 + exp(-input))`.", "float")
erf = unary("erf", s.erf, "The error function.", "float")
_logit = Elementwise("logit", lambda p: s.log(p / (1 - p)), "float")


@published
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """The inverse of `sigmoid`, of `input` clamped to [`eps`, 1 - `eps`] if that is given."""
    return _logit(input if eps is None else input.clamp(eps, 1 - eps))


def _other_leg(x: Expr) -> Expr:
    return s.sqrt((1 - x) * (1 + x))


def _asin(x: Expr) -> Expr:
    return with_derivative(s.atan2(x, _other_leg(x)), (x, lambda d: d / _other_leg(x)))


def _acos(x: Expr) -> Expr:
    return with_derivative(s.atan2(_other_leg(x), x), (x, lambda d: -d / _other_leg(x)))


def _tan(x: Expr) -> Expr:
    y = s.sin(x) / s.cos(x)
    return with_derivative(y, (x, lambda d: d * s.fma(y, y, 1)))


def _atan2(y: Expr, x: Expr) -> Expr:
    square = x * x + y * y
    scale = s.where(square == 0, 0, 1 / square)
    return with_derivative(
        s.atan2(y, x), (y, lambda d: d * x * scale), (x, lambda d: -d * y * scale)
    )


sin = unary("sin", s.sin, "The sine of radians.", "float")
cos = unary("cos", s.cos, "The cosine of radians.", "float")
tan = unary("tan", _tan, "The tangent of radians.", "float")
asin = unary("asin", _asin, "The inverse sine, in radians.", "float")
acos = unary("acos", _acos, "The inverse cosine, in radians.", "float")
atan = unary("atan", lambda x: s.atan2(x, 1), "The inverse tangent, in radians.", "float")
atan2 = binary("atan2", _atan2, "The angle of the point (`other`, `input`).", "float")
deg2rad = unary("deg2rad", lambda x: x * (pi / 180), "Degrees as radians.", "float")
rad2deg = unary("rad2deg", lambda x: x * (180 / pi), "Radians as degrees.", "float")

# Beyond this, `x * x + 1` rounds to `x * x`, which may overflow.
_LARGE = 1e9
# Beyond this, sinh and cosh are `exp(|x|) / 2`. Since `exp(|x|)` overflows first, they square
# `exp(|x| / 2)`.
_STEEP = 80


def _sinh(x: Expr) -> Expr:
    # Unlike `abs`, this has a slope at 0.
    size = s.where(x < 0, -x, x)
    t = s.expm1(s.where(size > _STEEP, 0.5 * size, size))
    value = s.where(size > _STEEP, 0.5 * t * t, 0.5 * (t + t / (t + 1)))
    return s.where(x < 0, -value, value)


def _cosh(x: Expr) -> Expr:
    e = s.exp(s.where(abs(x) > _STEEP, 0.5 * abs(x), x))
    value = s.where(abs(x) > _STEEP, 0.5 * e * e, 0.5 * (e + 1 / e))
    return with_derivative(value, (x, lambda d: d * _sinh(x)))


def real_asinh(x: Expr) -> Expr:
    size, root = abs(x), s.sqrt(s.fma(x, x, 1))
    value = s.where(size > _LARGE, s.log(size) + math.log(2), s.log1p(size + x * x / (1 + root)))
    return with_derivative(s.copysign(value, x), (x, lambda d: d / root))


def _acosh(x: Expr) -> Expr:
    root = s.sqrt(x - 1) * s.sqrt(x + 1)
    value = s.where(x > _LARGE, s.log(x) + math.log(2), s.log1p(x - 1 + root))
    return with_derivative(value, (x, lambda d: d / root))


def _atanh(x: Expr) -> Expr:
    return 0.5 * (s.log1p(x) - s.log1p(-x))


sinh = unary("sinh", _sinh, "The hyperbolic sine.", "float")
cosh = unary("cosh", _cosh, "The hyperbolic cosine.", "float")
tanh = unary("tanh", s.tanh, "The hyperbolic tangent.", "float")
asinh = unary("asinh", real_asinh, "The inverse hyperbolic sine.", "float")
acosh = unary("acosh", _acosh, "The inverse hyperbolic cosine.", "float")
atanh = unary("atanh", _atanh, "The inverse hyperbolic tangent.", "float")


def _relu(x: Expr) -> Expr:
    y = s.at_least(x, 0)
    return with_derivative(y, (x, lambda d: s.where(y <= 0, 0, d)))


relu = unary("relu", _relu, "`max(input, 0)`.", kinds=NUMERIC)
floor = unary("floor", s.floor, "Round down.", kinds=NUMERIC)
ceil = unary("ceil", s.ceil, "Round up.", kinds=NUMERIC)
trunc = unary("trunc", s.trunc, "Round towards 0.", kinds=NUMERIC)
frac = unary("frac", lambda x: x - s.trunc(x), "`input - trunc(input)`.", kinds=["float"])
sign = unary("sign", lambda x: s.where(x > 0, 1, s.where(x < 0, -1, 0)), "-1, 0 or 1.")
copysign = binary("copysign", s.copysign, "`input` with the sign of `other`.", "float")

_round = Elementwise("round", s.round_even, kinds=NUMERIC)
_round_finer = Elementwise("round", lambda x, by: s.round_even(x * by) / by, kinds=["float"])
_round_coarser = Elementwise("round", lambda x, by: s.round_even(x / by) * by, kinds=["float"])


@published
def round(input: Tensor, decimals: int = 0) -> Tensor:
    """Round to `decimals` places, with halves going to the even neighbour."""
    if not decimals:
        return _round(input)
    return (_round_finer if decimals > 0 else _round_coarser)(input, 10 ** abs(decimals))


@elementwise()
def _nan_to_num(x: Expr, nan: Expr, posinf: Expr, neginf: Expr) -> Expr:
    return s.where(s.isnan(x), nan, s.where(x == inf, posinf, s.where(x == -inf, neginf, x)))


@published
def nan_to_num(input: Tensor, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Tensor:
    """Replace NaN and the infinities, by default with 0 and the type's finite extremes."""
    require_tensor("nan_to_num", input)
    if input.dtype.is_complex:
        re, im = (nan_to_num(x, nan, posinf, neginf) for x in (input.real, input.imag))
        return joined(re, im)
    if not input.is_floating_point():
        return input.clone()
    largest = finfo(input.dtype).max
    given = zip((nan, posinf, neginf), (0.0, largest, -largest))
    return _nan_to_num(input, *[default if value is None else value for value, default in given])
