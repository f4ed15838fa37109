"""Formulas of complex numbers, rewritten as formulas of their parts, which kernels can compute.

In a rewritten formula, the parts of operand `n` are the arguments `2 * n` and `2 * n + 1`.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import lru_cache, reduce
from math import inf
from typing import Any, NamedTuple

from gradloom.graph import scalar as s
from gradloom.graph.derivative import derivative, with_derivative
from gradloom.graph.dtypes import DType, bool_, promote_types
from gradloom.graph.expr import Expr, argument, arguments_used, as_expr, substitute, transform

# The imaginary part of a real number. Sums and products leave it out.
ZERO = as_expr(0)


def real(z: Expr) -> Expr:
    return Expr("real", (z,))


def imag(z: Expr) -> Expr:
    return Expr("imag", (z,))


def pair(re: Expr | float, im: Expr | float) -> Expr:
    return Expr("pair", (as_expr(re), as_expr(im)))


class Parts(NamedTuple):
    re: Expr
    im: Expr
    # That of each part, where a cast or an operand has stated it.
    dtype: DType | None = None


def _plus(a: Expr, b: Expr) -> Expr:
    return b if a is ZERO else a if b is ZERO else a + b


def _minus(a: Expr, b: Expr) -> Expr:
    return a if b is ZERO else -b if a is ZERO else a - b


def _times(a: Expr, b: Expr) -> Expr:
    return ZERO if a is ZERO or b is ZERO else a * b


def _add(a: Parts, b: Parts) -> Parts:
    return Parts(a.re + b.re, _plus(a.im, b.im))


def _mul(a: Parts, b: Parts) -> Parts:
    re = _minus(a.re * b.re, _times(a.im, b.im))
    return Parts(re, _plus(_times(a.re, b.im), _times(a.im, b.re)))


def _larger_part(z: Parts) -> Expr:
    """A scale that keeps squares in range. It cancels, so it counts as a constant."""
    return with_derivative(s.maximum(abs(z.re), abs(z.im)))


def _div(a: Parts, b: Parts) -> Parts:
    if b.im is ZERO:
        return Parts(a.re / b.re, a.im / b.re)
    scale = _larger_part(b)
    x, y = s.where(scale == 0, 1, b.re / scale), s.where(scale == 0, 0, b.im / scale)
    top, bottom = _mul(a, Parts(x, -y)), scale * (x * x + y * y)
    return Parts(top.re / bottom, top.im / bottom)


def _abs(z: Parts) -> Expr:
    scale = _larger_part(z)
    x, y = z.re / scale, z.im / scale
    return s.where((scale == 0) | (scale == inf), scale, scale * s.sqrt(x * x + y * y))


def _exp(z: Parts) -> Parts:
    return Parts(s.exp(z.re) * s.cos(z.im), s.exp(z.re) * s.sin(z.im))


def _expm1(z: Parts) -> Parts:
    half = s.sin(0.5 * z.im)
    return Parts(s.expm1(z.re) * s.cos(z.im) - 2 * half * half, _exp(z).im)


def _log(z: Parts) -> Parts:
    return Parts(s.log(_abs(z)), s.atan2(z.im, z.re))


def _log1p(z: Parts) -> Parts:
    x, y, _ = z
    far = _log(Parts(x + 1, y))
    return Parts(s.where(_larger_part(z) < 0.5, 0.5 * s.log1p(x * (x + 2) + y * y), far.re), far.im)


def _sqrt(z: Parts) -> Parts:
    """The larger part comes from a sum and the smaller from a quotient, so nothing cancels."""
    x, y, _ = z
    large = s.sqrt(0.5 * s.where(x < 0, -x, x) + 0.5 * _abs(z))
    small, sign = s.where(large == 0, y, y / (2 * large)), s.copysign(1, y)
    return Parts(s.where(x < 0, small * sign, large), s.where(x < 0, large * sign, small))


def _pow(a: Parts, b: Parts) -> Parts:
    power = _exp(_mul(b, _log(a)))
    is_one, is_zero = (b.re == 0) & (b.im == 0), b.re > 0
    settled = (a.re == 0) & (a.im == 0) & (is_one | is_zero)
    return Parts(s.where(settled, s.where(is_one, 1, 0), power.re), s.where(settled, 0, power.im))


def _sinh(x: Expr) -> Expr:
    return 0.5 * (s.expm1(x) - s.expm1(-x))


def _cosh(x: Expr) -> Expr:
    return 0.5 * (s.exp(x) + s.exp(-x))


def _tanh(z: Parts) -> Parts:
    # Past this the result no longer changes, and the square below would overflow.
    x = s.clamp(z.re, -40, 40)
    sinh, cos = _sinh(x), s.cos(z.im)
    bottom = sinh * sinh + cos * cos
    return Parts(sinh * _cosh(x) / bottom, s.sin(z.im) * cos / bottom)


def _sigmoid(z: Parts) -> Parts:
    e = _exp(Parts(s.at_most(-z.re, 700 if z.dtype and z.dtype.itemsize > 4 else 87), -z.im))
    return _div(Parts(as_expr(1), ZERO), Parts(e.re + 1, e.im))


_RULES: dict[str, Callable[..., Any]] = {
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
    "add": _add,
    "sub": lambda a, b: Parts(a.re - b.re, _minus(a.im, b.im)),
    "neg": lambda z: Parts(-z.re, _minus(ZERO, z.im)),
    "mul": _mul,
    "fma": lambda a, b, c: _add(_mul(a, b), c),
    "div": _div,
    "eq": lambda a, b: (a.re == b.re) & (a.im == b.im),
    "ne": lambda a, b: (a.re != b.re) | (a.im != b.im),
    "isnan": lambda z: s.isnan(z.re) | s.isnan(z.im),
    "abs": _abs,
    "sqrt": _sqrt,
    "pow": _pow,
    "exp": _exp,
    "expm1": _expm1,
    "log": _log,
    "log1p": _log1p,
    "sin": lambda z: Parts(s.sin(z.re) * _cosh(z.im), s.cos(z.re) * _sinh(z.im)),
    "cos": lambda z: Parts(s.cos(z.re) * _cosh(z.im), -s.sin(z.re) * _sinh(z.im)),
    "tanh": _tanh,
    "sigmoid": _sigmoid,
}
# These never meet an imaginary part of `ZERO` as a number of no particular type.
_ARITHMETIC = {"add", "sub", "neg", "mul", "fma", "div"}


def _cast(value: Expr | Parts, dtype: DType) -> Expr | Parts:
    re, im, _ = value if isinstance(value, Parts) else Parts(value, ZERO)
    if dtype is bool_ and im is not ZERO:
        return s.cast((re != 0) | (im != 0), bool_)
    part = dtype.to_real()
    if not dtype.is_complex:
        return s.cast(re, part)
    return Parts(s.cast(re, part), im if im is ZERO else s.cast(im, part), part)


def _applied(op: str, values: list[Any]) -> Expr | Parts:
    """`op` of values of which some are complex."""
    if op == "where":
        values, condition = values[1:], values[0]
    stated = [each.dtype for each in values if isinstance(each, Parts) and each.dtype]
    dtype = reduce(promote_types, stated) if stated else None
    operands = []
    for value in values:
        re, im, _ = value if isinstance(value, Parts) else Parts(value, ZERO)
        if dtype is not None and not isinstance(value, Parts):
            re = s.cast(re, dtype)
        if dtype is not None and im is ZERO and op not in _ARITHMETIC:
            im = s.cast(im, dtype)
        operands.append(Parts(re, im, dtype))
    if op == "where":
        a, b = operands
        return Parts(s.where(condition, a.re, b.re), s.where(condition, a.im, b.im), dtype)
    result = _RULES[op](*operands)
    return result._replace(dtype=dtype) if isinstance(result, Parts) else result


@lru_cache(maxsize=1024)
def split(label: str, formula: Expr, operands: tuple[DType, ...]) -> tuple[Expr, ...]:
    """The formulas of the result's two parts, or the one of a real result."""

    def visit(expr: Expr, args: list[Any]) -> Expr | Parts:
        if expr.op == "argument":
            re, im = argument(2 * expr.attribute), argument(2 * expr.attribute + 1)
            dtype = operands[expr.attribute]
            return Parts(re, im, dtype.to_real()) if dtype.is_complex else re
        if expr.op == "pair":
            return Parts(*args)
        if expr.op == "cast":
            return _cast(args[0], expr.attribute)
        if not any(isinstance(each, Parts) for each in args):
            if expr.op in ("real", "imag"):
                return args[0] if expr.op == "real" else ZERO
            return Expr(expr.op, tuple(args), expr.attribute)
        if expr.op == "custom":
            # The derivative of the parts' formulas takes the place of a stated one.
            return args[0]
        if expr.op not in _RULES and expr.op != "where":
            raise refusal(label, next((x for x in operands if x.is_complex), "a complex type"))
        return _applied(expr.op, args)

    (result,) = transform([formula], visit)
    if isinstance(result, Parts):
        assert result.dtype is not None
        return s.cast(result.re, result.dtype), s.cast(result.im, result.dtype)
    return (result,)


def refusal(label: str, dtype: object) -> Exception:
    return NotImplementedError(f"{label}: expected real tensors, got {dtype}")


def conjugate(z: Expr) -> Expr:
    return pair(real(z), -imag(z))


def is_holomorphic(formula: Expr) -> bool:
    """Whether the rules for real derivatives hold for it. A stated derivative is trusted."""

    def visit(expr: Expr, below: list[bool]) -> bool:
        if expr.op == "custom":
            return all(below[1::2])
        return all(below) and expr.op not in ("real", "imag", "pair", "abs")

    return formula.attribute.is_complex and transform([formula], visit)[0]


def as_gradient(slope: Expr) -> Expr:
    """From a holomorphic slope times argument 0, the conjugate slope times it."""
    return conjugate(substitute([slope], {argument(0): conjugate(argument(0))})[0])


class Slopes(NamedTuple):
    """Formulas of a change, and then of the operands that `reads` lists."""

    # From the result's gradient to the operand's. That of `x + iy` is `dL/dx + i dL/dy`.
    backward: Expr
    # From the operand's tangent to the result's.
    forward: Expr
    reads: tuple[int, ...]


@lru_cache(maxsize=1024)
def slopes(label: str, formula: Expr, operands: tuple[DType, ...], place: int) -> Slopes:
    """The derivatives for operand `place`, from the real Jacobian of the parts."""
    results, count = split(label, formula, operands), len(operands)
    inputs = range(2 * place, 2 * place + 1 + operands[place].is_complex)
    changes = argument(2 * count), argument(2 * count + 1)

    def total(terms: list[Expr | None]) -> Expr:
        return reduce(_plus, [term for term in terms if term is not None], ZERO)

    backward = [total([derivative(y, x, d) for y, d in zip(results, changes)]) for x in inputs]
    forward = [total([derivative(y, x, d) for x, d in zip(inputs, changes)]) for y in results]
    reads = tuple(sorted({n // 2 for n in arguments_used([*backward, *forward])} - {count}))
    joined = {
        argument(2 * old + n): part(argument(new))
        for new, old in enumerate((count, *reads))
        for n, part in enumerate((real, imag))
    }
    whole = [pair(*parts) if len(parts) == 2 else parts[0] for parts in (backward, forward)]
    return Slopes(*substitute(whole, joined), reads)  # type: ignore[call-arg, arg-type]
