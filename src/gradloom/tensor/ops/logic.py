"""Comparisons, tests, and logical and bitwise operations."""

from __future__ import annotations

import operator
from math import inf
from typing import Any

from gradloom.graph import scalar as s
from gradloom.graph.dtypes import bool_, int32
from gradloom.graph.expr import Expr
from gradloom.tensor.core import Tensor, method, require_tensor
from gradloom.tensor.ops.lookup import CheckRange
from gradloom.tensor.ops.operators import BinaryFunction, as_operator, binary, unary
from gradloom.tensor.ops.pointwise import Elementwise

__all__ = [
    "allclose", "bitwise_and", "bitwise_left_shift", "bitwise_not", "bitwise_or",
    "bitwise_right_shift", "bitwise_xor", "eq", "equal", "ge", "gt", "isclose", "isfinite", "isinf",
    "isnan", "isneginf", "isposinf", "le", "logical_and", "logical_not", "logical_or",
    "logical_xor", "lt", "ne",
]  # fmt: skip

eq = binary("eq", operator.eq, "`input == other`.", "bool")
ne = binary("ne", operator.ne, "`input != other`.", "bool")
lt = binary("lt", operator.lt, "`input < other`.", "bool")
le = binary("le", operator.le, "`input <= other`.", "bool")
gt = binary("gt", operator.gt, "`input > other`.", "bool")
ge = binary("ge", operator.ge, "`input >= other`.", "bool")
for _function in (eq, ne, lt, le, gt, ge):
    as_operator(_function.__name__, _function, reflects=False)

isnan = unary("isnan", s.isnan, "Which elements are NaN.", "bool")
isinf = unary("isinf", lambda x: abs(x) == inf, "Which elements are infinite.", "bool")
isposinf = unary("isposinf", lambda x: x == inf, "Which elements are `inf`.", "bool")
isneginf = unary("isneginf", lambda x: x == -inf, "Which elements are `-inf`.", "bool")
isfinite = unary("isfinite", lambda x: abs(x) < inf, "Which are neither NaN nor infinite.", "bool")


def _logical(name: str, combine: Any) -> BinaryFunction:
    return binary(
        f"logical_{name}",
        lambda a, b: combine(s.cast(a, bool_), s.cast(b, bool_)),
        f"The {name} of each pair, with anything but zero as true.",
        "bool",
    )


logical_and = _logical("and", operator.and_)
logical_or = _logical("or", operator.or_)
logical_xor = _logical("xor", operator.xor)
logical_not = unary("logical_not", lambda x: ~s.cast(x, bool_), "Which elements are 0.", "bool")

_BITS = ("bool", "int")
bitwise_and = binary("bitwise_and", operator.and_, "`input & other`.", kinds=_BITS)
bitwise_or = binary("bitwise_or", operator.or_, "`input | other`.", kinds=_BITS)
bitwise_xor = binary("bitwise_xor", operator.xor, "`input ^ other`.", kinds=_BITS)
bitwise_not = unary("bitwise_not", operator.invert, "`~input`.", kinds=_BITS)


def _shifted(shift: Any, x: Expr, count: Expr) -> Expr:
    """In steps of at most 31 bits, since shifting by a type's width or more is undefined."""
    count = s.where(count < 0, 64, count)
    for done in (0, 31, 62):
        x = shift(x, s.clamp(count - done, 0, 31))
    return x


bitwise_left_shift = binary(
    "bitwise_left_shift",
    lambda x, count: _shifted(operator.lshift, x, count),
    "`input << other`.",
    kinds=["int"],
)
bitwise_right_shift = binary(
    "bitwise_right_shift",
    lambda x, count: _shifted(operator.rshift, x, count),
    "`input >> other`.",
    kinds=["int"],
)
as_operator("and", bitwise_and)
as_operator("or", bitwise_or)
as_operator("xor", bitwise_xor)
as_operator("lshift", bitwise_left_shift)
as_operator("rshift", bitwise_right_shift)
method(bitwise_not, "__invert__")


def _close(a: Expr, b: Expr, rtol: Expr, atol: Expr, equal_nan: bool) -> Expr:
    gap = abs(a - b)
    close = (a == b) | ((gap < inf) & (gap <= atol + rtol * abs(b)))
    return close | (s.isnan(a) & s.isnan(b)) if equal_nan else close


_isclose = Elementwise("isclose", _close, "bool")


@method
def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Where `|input - other| <= atol + rtol * |other|`."""
    require_tensor("isclose", input, other)
    if rtol < 0 or atol < 0:
        raise ValueError(f"isclose: expected tolerances of at least 0, got {rtol} and {atol}")
    return _isclose(input, other, float(rtol), float(atol), equal_nan=equal_nan)


@method
def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


@method
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether the shapes and all elements are the same."""
    require_tensor("equal", input, other)
    return input.shape == other.shape and bool(eq(input, other).all())


def refuse_any(op: str, faults: Tensor, error: type[Exception], message: str) -> None:
    """Raise if any of `faults` holds. The check runs on the device, so it compiles."""
    CheckRange(op, 0, 1, 0, error, message).run(faults.to(int32))


@method
def __contains__(self: Tensor, element: Any) -> bool:
    return bool(eq(self, element).any())
