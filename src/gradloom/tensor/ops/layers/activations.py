"""Activation functions. `inplace=True` stores the result in the input."""

from __future__ import annotations

from math import pi, sqrt

from gradloom.graph import scalar as s
from gradloom.graph.derivative import with_derivative
from gradloom.graph.expr import Expr
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops import elementary
from gradloom.tensor.ops.elementary import sigmoid, tanh
from gradloom.tensor.ops.pointwise import elementwise
from gradloom.tensor.ops.writes import write

__all__ = ["gelu", "relu", "sigmoid", "silu", "tanh"]

_FLOAT = ("float",)


def stored(op: str, input: Tensor, result: Tensor, inplace: bool) -> Tensor:
    return write(op, input, result, derived=True) if inplace else result


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(x, 0)`."""
    return stored("relu", input, elementary.relu(input), inplace)


@elementwise(kinds=_FLOAT)
def _silu(x: Expr) -> Expr:
    gate = s.sigmoid(x)
    return with_derivative(x * gate, (x, lambda d: d * (gate * s.fma(x, 1 - gate, 1))))


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`."""
    return stored("silu", input, _silu(input), inplace)


@elementwise(kinds=_FLOAT)
def _gelu(x: Expr, approximate: str) -> Expr:
    if approximate == "none":
        gate = s.fma(s.erf(x * sqrt(0.5)), 0.5, 0.5)
        density = s.exp(-0.5 * x * x) * (1 / sqrt(2 * pi))
        return with_derivative(x * gate, (x, lambda d: d * s.fma(x, density, gate)))
    linear = 2 * sqrt(2 / pi)
    cubic, near = 0.044715 * linear, s.clamp(x, -30, 30)
    gate = s.sigmoid(near * s.fma(near * near, cubic, linear))
    steepness = near * s.fma(near * near, 3 * cubic, linear)
    return with_derivative(x * gate, (x, lambda d: d * (gate * s.fma(steepness, 1 - gate, 1))))


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`x * P(X <= x)` for a standard normal X, or its "tanh" approximation."""
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: expected 'none' or 'tanh' as approximate, got {approximate!r}")
    return _gelu(input, approximate=approximate)
