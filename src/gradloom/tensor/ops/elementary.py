"""Exponentials, logarithms, trigonometry and rounding, element by element."""

from __future__ import annotations

from gradloom.graph import scalar as s
from gradloom.graph.derivative import with_derivative
from gradloom.graph.expr import Expr
from gradloom.tensor.ops.operators import NUMERIC, unary

__all__ = ["cos", "erf", "exp", "expm1", "log", "log1p", "relu", "sigmoid", "sin", "tanh"]

exp = unary("exp", s.exp, "`e ** input`.", "float")
expm1 = unary("expm1", s.expm1, "`exp(input) - 1`, accurate near 0.", "float")
log = unary("log", s.log, "The natural logarithm.", "float")
log1p = unary("log1p", s.log1p, "`log(1 + input)`, accurate near 0.", "float")
sigmoid = unary("sigmoid", s.sigmoid, "`1 / (1 + exp(-input))`.", "float")
erf = unary("erf", s.erf, "The error function.", "float")
sin = unary("sin", s.sin, "The sine of radians.", "float")
cos = unary("cos", s.cos, "The cosine of radians.", "float")
tanh = unary("tanh", s.tanh, "The hyperbolic tangent.", "float")


def _relu(x: Expr) -> Expr:
    y = s.at_least(x, 0)
    return with_derivative(y, (x, lambda d: s.where(y <= 0, 0, d)))


relu = unary("relu", _relu, "`max(input, 0)`.", kinds=NUMERIC)
