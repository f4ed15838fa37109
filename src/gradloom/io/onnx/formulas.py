"""Elementwise formulas as ONNX operators, with the types that kernels give them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import reduce
from math import pi
from typing import Any

from gradloom.graph.dtypes import DType, bool_, float32, float64, int64, promote_types
from gradloom.graph.expr import Expr, transform
from gradloom.io.onnx.builder import OnnxBuilder, OnnxValue
from gradloom.io.onnx.errors import ExportError

_ON_NUMBERS = {
    **{op: op.title() for op in ("add", "sub", "mul", "neg", "abs", "max", "min")},
    **{op: f"Bitwise{op.title()}" for op in ("and", "or", "xor", "not")},
} | {"lt": "Less", "le": "LessOrEqual", "eq": "Equal", "udiv": "Div", "urem": "Mod"}
_ON_BOOLS = {"add": "Or", "max": "Or", "mul": "And", "min": "And", "eq": "Equal"}
_ON_BOOLS |= {op: op.title() for op in ("and", "or", "xor", "not")}
_ON_FLOATS = {
    op: op.title()
    for op in ("div", "pow", "sqrt", "exp", "log", "tanh", "sigmoid", "erf", "sin", "cos")
}
_ROUNDING = ("floor", "ceil", "round", "trunc")


def _near_zero(
    g: OnnxBuilder, x: OnnxValue, square: float, cube: float, elsewhere: OnnxValue
) -> OnnxValue:
    """A series where adding or taking away 1 would lose the digits of `x`."""
    series = g("Mul", x, g("Add", g("Mul", x, g("Add", g("Mul", x, cube), square)), 1))
    return g.where(g("Less", g("Abs", x), 1e-4 if x.dtype is float64 else 1e-2), series, elsewhere)


def _is_negative(g: OnnxBuilder, x: OnnxValue) -> OnnxValue:
    """True for -0.0 too."""
    return g("Less", g("Add", x, g("Reciprocal", x)), 0)


def _copysign(g: OnnxBuilder, x: OnnxValue, sign: OnnxValue) -> OnnxValue:
    return g("Mul", g("Abs", x), g.where(_is_negative(g, sign), g.constant(-1, x.dtype), 1))


def _atan2(g: OnnxBuilder, y: OnnxValue, x: OnnxValue) -> OnnxValue:
    angle = g("Atan", g("Abs", g.where(g("Equal", y, 0), y, g("Div", y, x))))
    return _copysign(g, g.where(_is_negative(g, x), g("Sub", pi, angle), angle), y)


def _trunc(g: OnnxBuilder, x: OnnxValue) -> OnnxValue:
    return g.where(g("Less", x, 0), g("Ceil", x), g("Floor", x))


def _divisor(g: OnnxBuilder, x: OnnxValue) -> OnnxValue:
    return x if x.dtype.is_floating_point else g.where(g("Equal", x, 0), 1, x)


def _quotient(g: OnnxBuilder, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    exact = g("Div", a, _divisor(g, b))
    return _trunc(g, exact) if a.dtype.is_floating_point else exact


def _remainder(g: OnnxBuilder, a: OnnxValue, b: OnnxValue) -> OnnxValue:
    if a.dtype.is_floating_point:
        return g("Mod", a, b, fmod=1)
    return g("Sub", a, g("Mul", _quotient(g, a, b), _divisor(g, b)))


_COMPOSED_ON_FLOATS: dict[str, Callable[..., OnnxValue]] = {
    "expm1": lambda g, x: _near_zero(g, x, 1 / 2, 1 / 6, g("Sub", g("Exp", x), 1)),
    "log1p": lambda g, x: _near_zero(g, x, -1 / 2, 1 / 3, g("Log", g("Add", x, 1))),
    "isnan": lambda g, x: g("IsNaN", x),
    "copysign": _copysign,
    "atan2": _atan2,
}
_COMPOSED: dict[str, Callable[..., OnnxValue]] = {
    "ne": lambda g, a, b: g("Not", g("Equal", a, b)),
    "fma": lambda g, a, b, c: g("Add", g("Mul", a, b), c),
    "quot": _quotient,
    "rem": _remainder,
    **_COMPOSED_ON_FLOATS,
}


def _common_type(operands: Sequence[Any]) -> DType:
    """Values decide the type, and Python numbers only raise its kind."""
    typed = [x.dtype for x in operands if isinstance(x, OnnxValue)]
    dtype = reduce(promote_types, typed, bool_)
    kinds = set(map(type, operands))
    if float in kinds and not dtype.is_floating_point:
        return float32
    return int64 if int in kinds and dtype is bool_ else dtype


def _as_value(g: OnnxBuilder, x: Any, dtype: DType) -> OnnxValue:
    return g.cast(x, dtype) if isinstance(x, OnnxValue) else g.constant(x, dtype)


def _apply(g: OnnxBuilder, op: str, operands: list[Any]) -> OnnxValue:
    if op == "where":
        condition, *sides = operands
        dtype = _common_type(sides)
        return g.where(_as_value(g, condition, bool_), *(_as_value(g, x, dtype) for x in sides))
    dtype = _common_type(operands)
    if (op in _ON_FLOATS or op in _COMPOSED_ON_FLOATS) and not dtype.is_floating_point:
        dtype = float32
    elif dtype is bool_ and op not in _ON_BOOLS:
        dtype = int64
    values = [_as_value(g, x, dtype) for x in operands]
    if op in _ROUNDING:
        if not dtype.is_floating_point:
            return values[0]
        return _trunc(g, *values) if op == "trunc" else g(op.title(), *values)
    if op in _COMPOSED:
        return _COMPOSED[op](g, *values)
    if name := (_ON_BOOLS if dtype is bool_ else _ON_NUMBERS | _ON_FLOATS).get(op):
        return g(name, *values)
    raise ExportError(f"cannot export {g.label}: it works on the bits of numbers")


def widened(g: OnnxBuilder, x: OnnxValue) -> OnnxValue:
    """`x` in the type that arithmetic on it happens in."""
    return g.cast(x, x.dtype.compute)


def evaluate(g: OnnxBuilder, formula: Expr, arguments: Sequence[OnnxValue]) -> OnnxValue:
    def visit(expr: Expr, operands: list[Any]) -> Any:
        if expr.op == "argument":
            return widened(g, arguments[expr.attribute])
        if expr.op == "literal":
            number, dtype = expr.attribute
            return number if dtype is None else widened(g, g.constant(number, dtype))
        if expr.op == "cast":
            return widened(g, _as_value(g, operands[0], expr.attribute))
        return _apply(g, expr.op, operands)

    (result,) = transform([formula], visit)
    return _as_value(g, result, _common_type([result]))
