"""Scalar arithmetic, spelled once for formulas (`Expr`) and for kernels (`Value`).

A function written with these operators and functions can be traced as either. Python numbers take
the type of the value they meet.
"""

from typing import Any

from gradloom.graph.dtypes import DType


def apply(op: str, *args: Any, attribute: Any = None) -> Any:
    for arg in args:
        if isinstance(arg, Scalar):
            return arg.apply(op, args, attribute)
    raise TypeError(f"{op}: expected at least one traced operand, got {args}")


def _operation(op: str) -> Any:
    return lambda *args: apply(op, *args)


def _reflected(op: str) -> Any:
    return lambda a, b: apply(op, b, a)


class Scalar:
    """A symbolic number. Comparisons build values too, so hashing goes by identity."""

    __slots__ = ()

    def apply(self, op: str, args: tuple[Any, ...], attribute: Any) -> Any:
        raise NotImplementedError

    __add__, __radd__ = _operation("add"), _reflected("add")
    __sub__, __rsub__ = _operation("sub"), _reflected("sub")
    __mul__, __rmul__ = _operation("mul"), _reflected("mul")
    __truediv__, __rtruediv__ = _operation("div"), _reflected("div")
    __pow__, __rpow__ = _operation("pow"), _reflected("pow")
    # For indices: neither operand may be negative. Signed data takes `quotient` and `remainder`.
    __floordiv__, __rfloordiv__ = _operation("udiv"), _reflected("udiv")
    __mod__, __rmod__ = _operation("urem"), _reflected("urem")
    __and__, __rand__ = _operation("and"), _reflected("and")
    __or__, __ror__ = _operation("or"), _reflected("or")
    __xor__, __rxor__ = _operation("xor"), _reflected("xor")
    __lshift__, __rlshift__ = _operation("shl"), _reflected("shl")
    __rshift__ = _operation("shr")
    __lt__, __gt__ = _operation("lt"), _reflected("lt")
    __le__, __ge__ = _operation("le"), _reflected("le")
    __eq__, __ne__ = _operation("eq"), _operation("ne")
    __neg__, __abs__, __invert__ = _operation("neg"), _operation("abs"), _operation("not")
    __hash__ = object.__hash__

    def __bool__(self) -> bool:
        raise TypeError("a symbolic value has no truth while tracing: use where() or k.when()")


exp, expm1, log, log1p = map(_operation, ("exp", "expm1", "log", "log1p"))
sqrt, tanh, sigmoid, erf = map(_operation, ("sqrt", "tanh", "sigmoid", "erf"))
sin, cos, atan2 = map(_operation, ("sin", "cos", "atan2"))
floor, ceil, trunc, round_even = map(_operation, ("floor", "ceil", "trunc", "round"))
where, fma, copysign, isnan = map(_operation, ("where", "fma", "copysign", "isnan"))
# One instruction each: the result is the first operand unless the second is strictly beyond it,
# so a NaN survives in first place only.
at_least, at_most = _operation("max"), _operation("min")
# Division that rounds towards zero, and what it leaves. An integer divisor of 0 counts as 1.
quotient, remainder = _operation("quot"), _operation("rem")
# The upper half of the product of two uint32 values.
multiply_high = _operation("mulhi")


def cast(x: Any, dtype: DType) -> Any:
    """Convert to `dtype`. A storage type rounds or wraps, and is then held in its compute type."""
    return apply("cast", x, attribute=dtype)


def bitcast(x: Any, dtype: DType) -> Any:
    return apply("bitcast", x, attribute=dtype)


def clamp(x: Any, low: Any, high: Any) -> Any:
    return at_most(at_least(x, low), high)


def maximum(a: Any, b: Any) -> Any:
    """The larger operand, or NaN if either is."""
    return where(isnan(b), b, at_least(a, b))


def minimum(a: Any, b: Any) -> Any:
    return where(isnan(b), b, at_most(a, b))


def ceil_div(a: Any, b: Any) -> Any:
    return (a + (b - 1)) // b


def round_up(a: Any, b: Any) -> Any:
    return ceil_div(a, b) * b
