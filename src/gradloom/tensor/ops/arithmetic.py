"""Arithmetic, extremes and selection, element by element."""

from __future__ import annotations

import operator
from typing import Any, overload

from gradloom.graph import scalar as s
from gradloom.graph.derivative import with_derivative
from gradloom.graph.dtypes import bool_
from gradloom.graph.expr import Expr
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import DTypeError, Tensor, method, require_tensor
from gradloom.tensor.dispatch import constant
from gradloom.tensor.ops.operators import NUMERIC, as_operator, binary, published, unary
from gradloom.tensor.ops.pointwise import Elementwise, as_number, elementwise

__all__ = [
    "abs", "add", "addcdiv", "addcmul", "clamp", "clamp_max", "clamp_min", "clip", "lerp",
    "masked_fill", "maximum", "minimum", "mul", "neg", "pow", "reciprocal", "rsqrt", "sqrt",
    "square", "sub", "where",
]  # fmt: skip

_add = Elementwise("add", operator.add)
_sub = Elementwise("sub", operator.sub, kinds=NUMERIC)
_mul = Elementwise("mul", operator.mul)
_add_scaled = Elementwise("add", lambda a, b, alpha: s.fma(b, alpha, a), kinds=NUMERIC)


def _is_one(alpha: Any) -> bool:
    return not isinstance(alpha, Tensor) and alpha == 1


@published
def add(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    """`input + alpha * other`."""
    return _add.binary(input, other) if _is_one(alpha) else _add_scaled(input, other, alpha)


@published
def sub(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    """`input - alpha * other`."""
    return _sub.binary(input, other) if _is_one(alpha) else _add_scaled(input, other, -alpha)


@published
def mul(input: Any, other: Any) -> Tensor:
    """`input * other`."""
    return _mul.binary(input, other)


neg = unary("neg", operator.neg, "`-input`.", kinds=NUMERIC)
abs = unary("abs", operator.abs, "The absolute value.", kinds=NUMERIC)

_addcmul = Elementwise("addcmul", lambda x, a, b, value: s.fma(value * a, b, x), kinds=NUMERIC)
_addcdiv = Elementwise("addcdiv", lambda x, a, b, value: x + value * a / b, kinds=["float"])


@published
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`."""
    return _addcmul(input, tensor1, tensor2, value)


@published
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Any = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`."""
    return _addcdiv(input, tensor1, tensor2, value)


@elementwise(kinds=["float"])
def _lerp(start: Expr, end: Expr, weight: Expr) -> Expr:
    # From the nearer end, so that weights of 0 and 1 are exact.
    near = weight < 0.5
    return s.fma(s.where(near, weight, weight - 1), end - start, s.where(near, start, end))


@published
def lerp(input: Tensor, end: Tensor, weight: Any) -> Tensor:
    """`input + weight * (end - input)`."""
    return _lerp(input, end, weight)


def _square(x: Expr) -> Expr:
    return with_derivative(x * x, (x, lambda d: d * (x + x)))


def _reciprocal(x: Expr) -> Expr:
    y = 1 / x
    return with_derivative(y, (x, lambda d: -d * (y * y)))


def _rsqrt(x: Expr) -> Expr:
    y = 1 / s.sqrt(x)
    return with_derivative(y, (x, lambda d: -0.5 * d * (y * y * y)))


reciprocal = unary("reciprocal", _reciprocal, "`1 / input`.", "float")
sqrt = unary("sqrt", s.sqrt, "The square root.", "float")
rsqrt = unary("rsqrt", _rsqrt, "`1 / sqrt(input)`.", "float")

_POWERS: dict[float, Any] = {
    0: lambda x: with_derivative(s.where(x == 0, x, 0) + 1, (x, lambda d: s.where(False, d, 0))),
    1: lambda x: x * 1,
    2: _square,
    3: lambda x: with_derivative(x * x * x, (x, lambda d: d * (3 * (x * x)))),
    4: lambda x: with_derivative((x * x) * (x * x), (x, lambda d: d * (4 * x * (x * x)))),
    0.5: s.sqrt,
    -0.5: _rsqrt,
    -1: _reciprocal,
    -2: lambda x: with_derivative(1 / (x * x), (x, lambda d: -2 * d / (x * x * x))),
}


def _whole_power(base: Expr, exponent: Expr) -> Expr:
    """By squaring, over every bit that an exponent can have."""
    result, factor, bits = s.where((exponent & 1) == 1, base, 1), base, exponent
    for _ in range(62):
        factor, bits = factor * factor, bits >> 1
        result = s.where((bits & 1) == 1, result * factor, result)
    vanishes = ((exponent < 0) & (operator.abs(base) != 1)) | ((base == 0) & (exponent != 0))
    return s.where(vanishes, 0, result)


# The exponent is an operand of the fixed powers too, since it takes part in type promotion.
_fixed_powers = {
    exponent: Elementwise("pow", lambda x, _, formula=formula: formula(x), kinds=NUMERIC)
    for exponent, formula in _POWERS.items()
}
_float_power = Elementwise("pow", operator.pow)
_integer_power = Elementwise("pow", _whole_power, kinds=NUMERIC)


def is_floating(*operands: Any) -> bool:
    """Whether these tensors and numbers promote to a floating or complex type."""
    return any(
        x.dtype.is_inexact
        if isinstance(x, Tensor)
        else not isinstance(as_number("promote", x), int)
        for x in operands
    )


@published
def pow(input: Any, exponent: Any) -> Tensor:
    """`input ** exponent`. Either may be a number."""
    if not isinstance(exponent, Tensor):
        exponent = as_number("pow", exponent)
        if not is_floating(input, exponent) and exponent < 0:
            raise ValueError(f"pow: integers cannot take the negative integer power {exponent}")
        if exponent in _fixed_powers:
            return _fixed_powers[exponent].binary(input, exponent)
    return (_float_power if is_floating(input, exponent) else _integer_power)(input, exponent)


@published
def square(input: Tensor) -> Tensor:
    """`input ** 2`."""
    return _fixed_powers[2].binary(input, 2)


def _extreme(value: Expr, a: Expr, b: Expr, beaten: Any) -> Expr:
    """A tie shares the gradient."""

    def share(x: Expr, other: Expr) -> Any:
        return x, lambda d: s.where(beaten(x, other), 0, s.where(x == other, 0.5 * d, d))

    return with_derivative(value, share(a, b), share(b, a))


maximum = binary(
    "maximum",
    lambda a, b: _extreme(s.maximum(a, b), a, b, operator.lt),
    "The larger of each pair, or NaN if either is.",
)
minimum = binary(
    "minimum",
    lambda a, b: _extreme(s.minimum(a, b), a, b, operator.gt),
    "The smaller of each pair, or NaN if either is.",
)

_at_least = Elementwise("clamp", s.maximum)
_at_most = Elementwise("clamp", s.minimum)
_between = Elementwise("clamp", lambda x, low, high: s.minimum(s.maximum(x, low), high))


def clamp(input: Tensor, min: Any = None, max: Any = None) -> Tensor:
    """`input` limited to [`min`, `max`], which are numbers, tensors or None."""
    if min is None and max is None:
        raise ValueError("clamp: expected at least one of min and max, got neither")
    if max is None:
        return _at_least(input, min)
    return _at_most(input, max) if min is None else _between(input, min, max)


clip = published(clamp, "clip")


@published
def clamp_min(input: Tensor, min: Any) -> Tensor:
    """`clamp` from below only."""
    return _at_least(input, min)


@published
def clamp_max(input: Tensor, max: Any) -> Tensor:
    """`clamp` from above only."""
    return _at_most(input, max)


_where = Elementwise("where", s.where, exempt=[0])
_masked_fill = Elementwise("masked_fill", lambda x, mask, v: s.where(mask, v, x), exempt=[1])


def _require_mask(op: str, mask: Tensor) -> None:
    require_tensor(op, mask)
    if mask.dtype is not bool_:
        raise DTypeError(f"{op}: expected a mask of bool, got {mask.dtype}")


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Any, other: Any) -> Tensor: ...
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """`input` where `condition` holds, and `other` elsewhere. Alone, the indices where it holds."""
    if input is None and other is None:
        require_tensor("where", condition)
        return condition.nonzero(as_tuple=True)
    _require_mask("where", condition)
    return _where(condition, input, other)


def _self_where(self: Tensor, condition: Tensor, other: Any) -> Tensor:
    """This tensor where `condition` holds, and `other` elsewhere."""
    return where(condition, self, other)


method(_self_where, "where")


@published
def masked_fill(input: Tensor, mask: Tensor, value: Any) -> Tensor:
    """`input` with `value`, a number or a 0-d tensor, wherever `mask` holds."""
    require_tensor("masked_fill", input)
    _require_mask("masked_fill", mask)
    if not isinstance(value, Tensor):
        value = constant(as_number("masked_fill", value), input.dtype, input.device)
    elif value.ndim:
        raise ShapeError(f"masked_fill: expected a 0-d value, got shape {list(value.shape)}")
    return _masked_fill(input, mask, value.to(input.dtype))


as_operator("add", add, plain=_add)
as_operator("sub", sub, plain=_sub)
as_operator("mul", mul, plain=_mul)
as_operator("pow", pow)
method(neg, "__neg__")
method(abs, "__abs__")


@method
def __pos__(self: Tensor) -> Tensor:
    return self
