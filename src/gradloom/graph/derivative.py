"""Derivatives of formulas. They are formulas too, so they nest to any order."""

from collections.abc import Callable
from math import pi, sqrt
from typing import Any

from gradloom.graph import scalar as s
from gradloom.graph.expr import Expr, argument, substitute, transform, walk

_CHANGE = Expr("change")

# For each operand: how the result `y` changes when that operand changes by `d`.
_RULES: dict[str, tuple[Callable[..., Any] | None, ...]] = {
    "add": (lambda d, y, a, b: d, lambda d, y, a, b: d),
    "sub": (lambda d, y, a, b: d, lambda d, y, a, b: -d),
    "mul": (lambda d, y, a, b: d * b, lambda d, y, a, b: a * d),
    "div": (lambda d, y, a, b: d / b, lambda d, y, a, b: -d * (y / b)),
    "fma": (lambda d, y, a, b, c: d * b, lambda d, y, a, b, c: a * d, lambda d, y, a, b, c: d),
    "rem": (lambda d, y, a, b: d, lambda d, y, a, b: -d * s.quotient(a, b)),
    "pow": (
        lambda d, y, a, b: s.where(b == 0, 0, d * b * a ** (b - 1)),
        lambda d, y, a, b: s.where((a == 0) & (b >= 0), 0, d * y * s.log(a)),
    ),
    "atan2": (
        lambda d, y, a, b: d * b / (a * a + b * b),
        lambda d, y, a, b: -d * a / (a * a + b * b),
    ),
    "max": (lambda d, y, a, b: s.where(a < b, 0, d), lambda d, y, a, b: s.where(a < b, d, 0)),
    "min": (lambda d, y, a, b: s.where(b < a, 0, d), lambda d, y, a, b: s.where(b < a, d, 0)),
    "where": (
        None,
        lambda d, y, c, a, b: s.where(c, d, 0),
        lambda d, y, c, a, b: s.where(c, 0, d),
    ),
    "copysign": (lambda d, y, a, b: s.where(a == 0, 0, s.where(y == a, d, -d)), None),
    "neg": (lambda d, y, x: -d,),
    "abs": (lambda d, y, x: s.where(x > 0, d, s.where(x < 0, -d, 0)),),
    "sqrt": (lambda d, y, x: d / (2 * y),),
    "exp": (lambda d, y, x: d * y,),
    "expm1": (lambda d, y, x: d * (y + 1),),
    "log": (lambda d, y, x: d / x,),
    "log1p": (lambda d, y, x: d / (x + 1),),
    "tanh": (lambda d, y, x: d * s.fma(-y, y, 1),),
    "sigmoid": (lambda d, y, x: d * (y * (1 - y)),),
    "erf": (lambda d, y, x: d * (2 / sqrt(pi) * s.exp(-(x * x))),),
    "sin": (lambda d, y, x: d * s.cos(x),),
    "cos": (lambda d, y, x: -d * s.sin(x),),
}


def with_derivative(value: Expr, *rules: tuple[Expr, Callable[[Expr], Expr]]) -> Expr:
    """`value`, which changes by `rule(d)` when `x` changes by `d`, for each `(x, rule)` given.

    With no rules, `value` counts as a constant.
    """
    parts = [part for x, rule in rules for part in (x, rule(_CHANGE))]
    return Expr("custom", (value, *parts))


def without_derivatives(formula: Expr) -> Expr:
    """`formula` as kernels compute it."""

    def visit(expr: Expr, args: list[Expr]) -> Expr:
        return args[0] if expr.op == "custom" else Expr(expr.op, tuple(args), expr.attribute)

    return transform([formula], visit)[0]


def derivative(formula: Expr, index: int, change: Expr) -> Expr | None:
    """How `formula` changes when argument `index` changes by `change`; None if not at all.

    For one element this is also the product of a gradient `change` with the Jacobian.
    """

    def visit(expr: Expr, changes: list[Expr | None]) -> Expr | None:
        if expr is argument(index):
            return change
        if expr.op == "cast":
            moves = changes[0] is not None and expr.attribute.is_inexact
            return s.cast(changes[0], expr.attribute.compute) if moves else None
        if expr.op == "where" and changes[1] is not None and changes[2] is not None:
            return s.where(expr.args[0], changes[1], changes[2])
        if expr.op == "custom":
            pairs = zip(changes[1::2], expr.args[2::2])
            # Rules within a rule keep their own change. The value itself keeps this derivative.
            known = {each: each for each in walk(expr.args[2::2]) if each.op == "custom"}
            known[expr.args[0]] = expr
            terms = [substitute([r], known | {_CHANGE: d})[0] for d, r in pairs if d is not None]
        else:
            rules = zip(changes, _RULES.get(expr.op, ()))
            terms = [rule(d, expr, *expr.args) for d, rule in rules if d is not None and rule]
        return sum(terms[1:], terms[0]) if terms else None

    return transform([formula], visit)[0]
