"""Arithmetic, comparisons and selection, element by element."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from gradloom.graph import scalar as s
from gradloom.graph.derivative import with_derivative
from gradloom.graph.dtypes import bool_
from gradloom.graph.expr import Expr
from gradloom.tensor.core import DTypeError, Tensor, method
from gradloom.tensor.ops.pointwise import Elementwise, elementwise
from gradloom.tensor.ops.writes import in_place

__all__ = [
    "abs",
    "add",
    "div",
    "eq",
    "exp",
    "ge",
    "gt",
    "le",
    "log",
    "lt",
    "mul",
    "ne",
    "neg",
    "relu",
    "sigmoid",
    "sqrt",
    "sub",
    "tanh",
    "where",
]

NUMERIC = ("int", "float")


def unary(name: str, formula: Any, doc: str, *args: Any, **options: Any) -> Callable[..., Tensor]:
    """A function of one tensor, with its method and its in-place method."""
    op = Elementwise(name, formula, *args, **options)

    def function(input: Tensor) -> Tensor:
        return op(input)

    return _published(function, name, doc)


def binary(name: str, formula: Any, doc: str, *args: Any, **options: Any) -> Callable[..., Tensor]:
    op = Elementwise(name, formula, *args, **options)

    def function(input: Any, other: Any) -> Tensor:
        return op(input, other)

    return _published(function, name, doc)


def _published(function: Callable[..., Tensor], name: str, doc: str) -> Callable[..., Tensor]:
    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    in_place(method(function))
    return function


def as_operator(name: str, function: Callable[..., Tensor], reflects: bool = True) -> None:
    """Attach `__name__`, `__rname__` and `__iname__`."""

    def operand(self: Tensor, other: Any) -> Any:
        if isinstance(other, np.ndarray):
            return self.new_tensor(other, dtype=None)
        return other if isinstance(other, int | float | np.generic) else NotImplemented

    def forward(self: Tensor, other: Any) -> Any:
        other = other if isinstance(other, Tensor) else operand(self, other)
        return other if other is NotImplemented else function(self, other)

    def reflected(self: Tensor, other: Any) -> Any:
        other = operand(self, other)
        return other if other is NotImplemented else function(other, self)

    method(forward, f"__{name}__")
    if reflects:
        method(reflected, f"__r{name}__")
        in_place(function, f"__i{name}__")


_add = Elementwise("add", operator.add)
_sub = Elementwise("sub", operator.sub, kinds=NUMERIC)
_add_scaled = Elementwise("add", lambda a, b, alpha: s.fma(b, alpha, a), kinds=NUMERIC)


@method
def add(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    """`input + alpha * other`."""
    return _add(input, other) if alpha == 1 else _add_scaled(input, other, alpha)


@method
def sub(input: Any, other: Any, *, alpha: Any = 1) -> Tensor:
    """`input - alpha * other`."""
    return _sub(input, other) if alpha == 1 else _add_scaled(input, other, -alpha)


mul = binary("mul", operator.mul, "`input * other`.")
_divide = Elementwise("div", operator.truediv, "float")


@method
def div(input: Any, other: Any) -> Tensor:
    """`input / other`."""
    return _divide(input, other)


neg = unary("neg", operator.neg, "`-input`.", kinds=NUMERIC)
abs = unary("abs", operator.abs, "The absolute value.")
sqrt = unary("sqrt", s.sqrt, "The square root.", "float")
exp = unary("exp", s.exp, "`e ** input`.", "float")
log = unary("log", s.log, "The natural logarithm.", "float")
tanh = unary("tanh", s.tanh, "The hyperbolic tangent.", "float")
sigmoid = unary("sigmoid", s.sigmoid, "`1 / (1 + exp(-input))`.", "float")


def _relu(x: Expr) -> Expr:
    y = s.at_least(x, 0)
    return with_derivative(y, (x, lambda d: s.where(y <= 0, 0, d)))


relu = unary("relu", _relu, "`max(input, 0)`.", kinds=NUMERIC)


@elementwise(exempt=[0])
def _where(condition: Expr, yes: Expr, no: Expr) -> Expr:
    return s.where(condition, yes, no)


def where(condition: Tensor, input: Any, other: Any) -> Tensor:
    """`input` where `condition` holds, and `other` elsewhere."""
    if condition.dtype is not bool_:
        raise DTypeError(f"where: expected a condition of bool, got {condition.dtype}")
    return _where(condition, input, other)


eq = binary("eq", operator.eq, "`input == other`.", "bool")
ne = binary("ne", operator.ne, "`input != other`.", "bool")
lt = binary("lt", operator.lt, "`input < other`.", "bool")
le = binary("le", operator.le, "`input <= other`.", "bool")
gt = binary("gt", operator.gt, "`input > other`.", "bool")
ge = binary("ge", operator.ge, "`input >= other`.", "bool")

for _name, _function in {"add": add, "sub": sub, "mul": mul, "truediv": div}.items():
    as_operator(_name, _function)
for _function in (eq, ne, lt, le, gt, ge):
    as_operator(_function.__name__, _function, reflects=False)
method(neg, "__neg__")
method(abs, "__abs__")
