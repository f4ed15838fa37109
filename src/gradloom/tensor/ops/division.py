"""Division in its three roundings, and what each leaves over."""

from __future__ import annotations

import operator
from typing import Any

from gradloom.graph import scalar as s
from gradloom.graph.derivative import with_derivative
from gradloom.graph.expr import Expr
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.arithmetic import is_floating
from gradloom.tensor.ops.logic import refuse_any
from gradloom.tensor.ops.operators import NUMERIC, as_operator, published
from gradloom.tensor.ops.pointwise import Elementwise

__all__ = ["div", "divide", "floor_divide", "fmod", "remainder", "true_divide"]


class IntegerDivisionError(ZeroDivisionError, RuntimeError):
    """An integer was divided by zero."""


def _rounded_up(rest: Expr, b: Expr) -> Expr:
    """Whether the truncated quotient that left `rest` is above the exact one."""
    return (rest != 0) & ((rest < 0) != (b < 0))


def _floor_remainder(a: Expr, b: Expr) -> Expr:
    rest = s.remainder(a, b)
    return s.where(_rounded_up(rest, b), rest + b, rest)


def _floor_quotient(a: Expr, b: Expr, floating: bool) -> Expr:
    rest = s.remainder(a, b)
    # From the exact remainder, since `a / b` itself may round up to a whole number.
    whole = s.round_even((a - rest) / b) if floating else s.quotient(a, b)
    whole = s.where(_rounded_up(rest, b), whole - 1, whole)
    return with_derivative(s.where(b == 0, a / b, whole)) if floating else whole


_exact = Elementwise("div", operator.truediv, "float")
_truncated = Elementwise("div", s.quotient, kinds=NUMERIC)
_floored = Elementwise("floor_divide", _floor_quotient, kinds=NUMERIC)
_remainder = Elementwise("remainder", _floor_remainder, kinds=NUMERIC)
_fmod = Elementwise("fmod", s.remainder, kinds=NUMERIC)


def _checked(op: Elementwise, a: Any, b: Any, **options: Any) -> Tensor:
    out = op(a, b, **options)
    if not out.is_floating_point() and out.numel():
        message = f"{op.name}: integer division by zero"
        if isinstance(b, Tensor):
            refuse_any(op.name, b == 0, IntegerDivisionError, message)
        elif b == 0:
            raise IntegerDivisionError(message)
    return out


def div(input: Any, other: Any, *, rounding_mode: str | None = None) -> Tensor:
    """`input / other`, or that rounded by "floor" or "trunc", which keep integers as integers."""
    if rounding_mode is None:
        return _exact(input, other)
    if rounding_mode == "floor":
        return floor_divide(input, other)
    if rounding_mode == "trunc":
        return _checked(_truncated, input, other)
    raise ValueError(f"div: expected None, 'floor' or 'trunc' to round by, got {rounding_mode!r}")


divide = published(div, "divide")


@published
def true_divide(input: Any, other: Any) -> Tensor:
    """`input / other`."""
    return _exact(input, other)


@published
def floor_divide(input: Any, other: Any) -> Tensor:
    """`input // other`, rounded down as in Python."""
    return _checked(_floored, input, other, floating=is_floating(input, other))


@published
def remainder(input: Any, other: Any) -> Tensor:
    """`input % other`, with the sign of `other` as in Python."""
    return _checked(_remainder, input, other)


@published
def fmod(input: Any, other: Any) -> Tensor:
    """The remainder with the sign of `input`, as in C."""
    return _checked(_fmod, input, other)


as_operator("truediv", div, plain=_exact)
as_operator("floordiv", floor_divide)
as_operator("mod", remainder)
