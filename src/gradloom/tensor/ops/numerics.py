"""Elementwise functions of the way that numbers are held: signs, exponents, NaN and divisors."""

from __future__ import annotations

import math
from math import inf
from typing import Any, NamedTuple

from gradloom.graph import scalar as s
from gradloom.graph.derivative import with_derivative
from gradloom.graph.dtypes import DType, bool_, float32, float64, int32, int64, promote_types
from gradloom.graph.expr import Expr, argument
from gradloom.tensor.core import DTypeError, Tensor, method
from gradloom.tensor.ops.arithmetic import pow
from gradloom.tensor.ops.conversion import finfo, result_type
from gradloom.tensor.ops.elementary import logaddexp
from gradloom.tensor.ops.operators import binary, published, unary
from gradloom.tensor.ops.pointwise import Elementwise, elementwise, run_formula

__all__ = [
    "float_power", "fmax", "fmin", "frexp", "gcd", "heaviside", "hypot", "lcm", "ldexp",
    "logaddexp2", "nextafter", "positive", "signbit",
]  # fmt: skip


def _hypot(a: Expr, b: Expr) -> Expr:
    """Scaled by the longer leg, so that no square overflows."""
    long, short = s.maximum(abs(a), abs(b)), s.minimum(abs(a), abs(b))
    ratio = s.where(long == 0, 0, short / long)
    value = s.where((abs(a) == inf) | (abs(b) == inf), inf, long * s.sqrt(s.fma(ratio, ratio, 1)))
    return with_derivative(value, (a, lambda d: d * a / value), (b, lambda d: d * b / value))


hypot = binary("hypot", _hypot, "`sqrt(input ** 2 + other ** 2)`, without overflow.", "float")
fmax = binary(
    "fmax", lambda a, b: s.where((a >= b) | s.isnan(b), a, b), "`maximum` that passes over NaN."
)
fmin = binary(
    "fmin", lambda a, b: s.where((a <= b) | s.isnan(b), a, b), "`minimum` that passes over NaN."
)
signbit = unary(
    "signbit",
    lambda x: s.copysign(1.0, s.cast(x, float32)) < 0,
    "Which elements are negative, or -0.",
    "bool",
)
_heaviside = Elementwise("heaviside", lambda x, at_zero: s.where(x == 0, at_zero, x > 0))


@published
def heaviside(input: Tensor, values: Tensor) -> Tensor:
    """0 where `input` is negative, 1 where it is positive, and `values` where it is 0."""
    return _heaviside(input, values)


@method
def positive(input: Tensor) -> Tensor:
    """`+input`, which is `input` itself."""
    if input.dtype is bool_:
        raise DTypeError("positive: expected a tensor of int or float type, got bool")
    return input


@method
def logaddexp2(input: Tensor, other: Tensor) -> Tensor:
    """`log2(2 ** input + 2 ** other)`."""
    a, b = (x.to(x.dtype.compute) * math.log(2) for x in (input, other))
    return (logaddexp(a, b) / math.log(2)).to(result_type(input, other))


@published
def float_power(input: Any, exponent: Any) -> Tensor:
    """`input ** exponent`, in float64 or complex128."""
    wide = promote_types(result_type(input, exponent), float64)
    return pow(*(x.to(wide) if isinstance(x, Tensor) else x for x in (input, exponent)))


@elementwise("float")
def _ldexp(x: Expr, exponent: Expr) -> Expr:
    # In two steps, since the whole power may overflow where the result does not.
    half = s.trunc(exponent * 0.5)
    return x * 2.0**half * 2.0 ** (exponent - half)


@published
def ldexp(input: Tensor, other: Tensor) -> Tensor:
    """`input * 2 ** other`."""
    return _ldexp(input, other)


def _bits_of(op: str, dtype: DType) -> tuple[DType, int]:
    """The integer type as wide as the compute type, and how many of its bits are the fraction."""
    if not dtype.is_floating_point:
        raise DTypeError(f"{op}: expected a floating type, got {dtype}")
    return (int64, 52) if dtype is float64 else (int32, 23)


class Frexp(NamedTuple):
    mantissa: Tensor
    exponent: Tensor


@method
def frexp(input: Tensor) -> Frexp:
    """`input` as `mantissa * 2 ** exponent`, with the size of a mantissa in [0.5, 1)."""
    (integer, fraction), x = _bits_of("frexp", input.dtype), argument(0)
    # A subnormal number has no exponent in its bits until it is scaled up.
    small, bias = abs(x) < 1, 1022 if integer is int64 else 126
    field = s.bitcast(abs(s.where(small, x * 2.0**60, x)), integer) >> fraction
    power = s.where((x != 0) & (abs(x) < inf), s.where(small, field - 60, field) - bias, 0)
    exponent = run_formula("frexp", s.cast(power, int32), input._spec.packed(int32), [input])
    return Frexp(_ldexp(input.to(input.dtype.compute), -exponent).to(input.dtype), exponent)


@elementwise()
def _nextafter(a: Expr, b: Expr, dtype: DType) -> Expr:
    (integer, fraction), info = _bits_of("nextafter", dtype), finfo(dtype)
    step, least = round(info.eps * 2**fraction), info.tiny * info.eps
    bits = s.bitcast(a, integer)
    moved = s.bitcast(s.where((a < b) == (a > 0), bits + step, bits - step), dtype.compute)
    # Among the subnormal numbers of float16, a step of the bits of a float32 is too short.
    moved = s.where(abs(a) <= info.tiny, s.where(a < b, a + least, a - least), moved)
    moved = s.where(a == 0, moved, s.copysign(moved, a))
    moved = s.where(abs(a) == inf, s.copysign(info.max, a), moved)
    value = s.where(a == b, b, s.where(s.isnan(a) | s.isnan(b), a + b, moved))
    return with_derivative(value, (a, lambda d: s.where(a == b, 0, d)))


@published
def nextafter(input: Tensor, other: Tensor) -> Tensor:
    """The number next to `input` that its type can hold, on the side of `other`."""
    return _nextafter(input, other, dtype=result_type(input, other))


_euclid_step = Elementwise("gcd", lambda a, b: s.where(b == 0, a, s.remainder(a, b)), kinds=["int"])


@published
def gcd(input: Tensor, other: Tensor) -> Tensor:
    """The greatest common divisor."""
    a, b = input, other
    # Euclid's worst case, a pair of Fibonacci numbers, takes 1.44 steps for each bit.
    for _ in range(12 * result_type(input, other).itemsize + 2):
        a, b = b, _euclid_step(a, b)
    return (a + b).abs()


@published
def lcm(input: Tensor, other: Tensor) -> Tensor:
    """The least common multiple."""
    return (input // gcd(input, other).clamp_min(1) * other).abs()
