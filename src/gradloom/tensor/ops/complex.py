"""Complex numbers: their parts, and the elementwise ops that take them."""

from __future__ import annotations

import builtins
import operator
from math import inf, log, pi
from typing import Any

from gradloom.graph import scalar as s
from gradloom.graph.complex import conjugate, pair
from gradloom.graph.complex import imag as _im
from gradloom.graph.complex import real as _re
from gradloom.graph.derivative import with_derivative
from gradloom.graph.dtypes import float32, float64
from gradloom.graph.expr import Expr, argument
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import DTypeError, Tensor, method, require_tensor
from gradloom.tensor.ops.elementary import real_asinh, sign
from gradloom.tensor.ops.exchange import item
from gradloom.tensor.ops.operators import published
from gradloom.tensor.ops.pointwise import Elementwise, joined, of_two_parts, on_complex
from gradloom.tensor.ops.writes import ViewOp, make_view
from gradloom.tensor.pairs import as_complex, as_pairs
from gradloom.tensor.primitive import Grads, Needs, Primitive, record

__all__ = [
    "adjoint", "angle", "complex", "conj", "conj_physical", "imag", "is_conj", "is_neg", "isreal",
    "polar", "real", "resolve_conj", "resolve_neg", "sgn", "view_as_complex", "view_as_real",
]  # fmt: skip


class _Regroup(ViewOp):
    """From complex elements to pairs, or back. Each way is the other's gradient."""

    def __init__(self, label: str) -> None:
        self.label = label

    def apply(self, x: Tensor) -> Tensor:
        alias = as_pairs(x) if x.dtype.is_complex else as_complex(x)
        return record(self, make_view(x, alias._spec, alias._offset), (x,), ())

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        return (_regrouped(grad),)

    def jvp(self, tangents: Grads) -> Tensor:
        return _regrouped(tangents[0])


_TO_PAIRS, _TO_COMPLEX = _Regroup("view_as_real"), _Regroup("view_as_complex")


def _regrouped(x: Tensor) -> Tensor:
    """`view_as_real` or `view_as_complex`, of a copy if the layout allows no view."""
    try:
        return (_TO_PAIRS if x.dtype.is_complex else _TO_COMPLEX).apply(x)
    except ShapeError:
        return complex(*x.unbind(-1))


class OverPairs(Primitive):
    """`op`, which knows only pairs, for a real view of a complex base or the other way round.

    The flags say which of the inputs are complex, and whether the output is.
    """

    def __init__(self, op: Primitive, output: bool, *inputs: bool) -> None:
        self.op, self.label, self.output, self.inputs = op, op.label, output, inputs

    def _others(self, changes: Grads) -> Grads:
        return [
            _regrouped(x) if is_so and x is not None else x
            for x, is_so in zip(changes, self.inputs)
        ]

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        return self._others(self.op.vjp(_regrouped(grad) if self.output else grad, needs))

    def jvp(self, tangents: Grads) -> Tensor:
        tangent = self.op.jvp(self._others(tangents))
        return _regrouped(tangent) if self.output else tangent


method(staticmethod(OverPairs), "_over_pairs")


def _require_complex(op: str, x: Tensor) -> None:
    require_tensor(op, x)
    if not x.dtype.is_complex:
        raise DTypeError(f"{op}: expected a complex tensor, got {x.dtype}")


def view_as_real(input: Tensor) -> Tensor:
    """A view that has the real and imaginary parts along a new last dimension."""
    _require_complex("view_as_real", input)
    return _TO_PAIRS.apply(input)


def _require_parts(op: str, first: Tensor, *others: Tensor) -> None:
    require_tensor(op, first, *others)
    if first.dtype not in (float32, float64) or any(x.dtype is not first.dtype for x in others):
        found = " and ".join(str(x.dtype) for x in (first, *others))
        raise DTypeError(f"{op}: expected float32 or float64 throughout, got {found}")


def view_as_complex(input: Tensor) -> Tensor:
    """A view in which each pair along the last dimension is one complex number."""
    _require_parts("view_as_complex", input)
    if input.shape[-1:] != (2,):
        raise ShapeError(f"view_as_complex: expected a last size of 2, got {list(input.shape)}")
    return _TO_COMPLEX.apply(input)


def complex(real: Tensor, imag: Tensor) -> Tensor:
    """`real + 1j * imag`."""
    _require_parts("complex", real, imag)
    return joined(real, imag)


def polar(abs: Tensor, angle: Tensor) -> Tensor:
    """`abs * exp(1j * angle)`."""
    _require_parts("polar", abs, angle)
    size, turn = argument(0), argument(1)
    return of_two_parts("polar", pair(size * s.cos(turn), size * s.sin(turn)), abs, angle)


def real(input: Tensor) -> Tensor:
    """A view of the real parts. A real tensor is itself."""
    require_tensor("real", input)
    return view_as_real(input).select(-1, 0) if input.dtype.is_complex else input


def imag(input: Tensor) -> Tensor:
    """A view of the imaginary parts of a complex tensor."""
    _require_complex("imag", input)
    return view_as_real(input).select(-1, 1)


def _assigning(part: Any) -> Any:
    def assign(self: Tensor, value: Any) -> None:
        part(self).copy_(value)

    return assign


method(property(real, _assigning(real)), "real")
method(property(imag, _assigning(imag)), "imag")


def _phase(z: Expr) -> Expr:
    value = s.atan2(_im(z), _re(z))
    return s.where(z == 0, with_derivative(value), value)


def _real_phase(x: Expr) -> Expr:
    return with_derivative(s.where(s.isnan(x), x, s.where(x < 0, pi, 0.0)))


_conj = Elementwise("conj", conjugate)
_sgn = Elementwise("sgn", lambda z: s.where(z == 0, 0, z / abs(z)))
_angle = Elementwise("angle", _real_phase, "float")
_isreal = Elementwise("isreal", lambda z: _im(z) == 0, "bool")


@method
def conj(input: Tensor) -> Tensor:
    """The complex conjugate, as a new tensor. A real tensor is itself."""
    require_tensor("conj", input)
    return _conj(input) if input.dtype.is_complex else input


@method
def adjoint(input: Tensor) -> Tensor:
    """The conjugate of each matrix of a batch, transposed."""
    return conj(input).mT


def _conjugate_transpose(self: Tensor) -> Tensor:
    """The conjugate of a matrix, transposed."""
    if self.ndim not in (0, 2):
        raise ShapeError(f"H: expected a matrix, got shape {list(self.shape)}; use mH for a batch")
    return conj(self).T


method(property(adjoint), "mH")
method(property(_conjugate_transpose), "H")


@published
def conj_physical(input: Tensor) -> Tensor:
    """The same as `conj`."""
    return conj(input)


@method
def resolve_conj(input: Tensor) -> Tensor:
    """This tensor, since `conj` leaves nothing to be done later."""
    require_tensor("resolve_conj", input)
    return input


@method
def is_conj(input: Tensor) -> bool:
    """Whether a conjugation has been left to be done later: never."""
    require_tensor("is_conj", input)
    return False


resolve_neg, is_neg = method(resolve_conj, "resolve_neg"), method(is_conj, "is_neg")


@published
def sgn(input: Tensor) -> Tensor:
    """`input / abs(input)`, and 0 at 0. For real numbers that is `sign`."""
    require_tensor("sgn", input)
    return _sgn(input) if input.dtype.is_complex else sign(input)


@method
def angle(input: Tensor) -> Tensor:
    """The argument in radians, from -pi to pi."""
    return _angle(input)


@method
def isreal(input: Tensor) -> Tensor:
    """Which elements have an imaginary part of 0."""
    require_tensor("isreal", input)
    return _isreal(input) if input.dtype.is_complex else input.new_ones(input.shape, dtype=bool)


@method
def __complex__(self: Tensor) -> builtins.complex:
    return builtins.complex(item(self))


def _times_i(z: Expr) -> Expr:
    return pair(-_im(z), _re(z))


def _over_i(z: Expr) -> Expr:
    return pair(_im(z), -_re(z))


# The inverse functions are in Kahan's form, which keeps the signs of zeros along the branch cuts.
def _asin(z: Expr) -> Expr:
    a, b = s.sqrt(1 - z), s.sqrt(1 + z)
    return pair(s.atan2(_re(z), _re(a * b)), real_asinh(_im(conjugate(a) * b)))


def _acos(z: Expr) -> Expr:
    a, b = s.sqrt(1 - z), s.sqrt(1 + z)
    return pair(2 * s.atan2(_re(a), _re(b)), real_asinh(_im(conjugate(b) * a)))


def _acosh(z: Expr) -> Expr:
    a, b = s.sqrt(z - 1), s.sqrt(z + 1)
    return pair(real_asinh(_re(conjugate(a) * b)), 2 * s.atan2(_im(a), _re(b)))


def _atanh(z: Expr) -> Expr:
    return 0.5 * (s.log1p(z) - s.log1p(-z))


def _power(a: Expr, b: Expr) -> Expr:
    value = a**b
    return with_derivative(
        value,
        (a, lambda d: s.where(b == 0, 0, d * b * a ** (b - 1))),
        (b, lambda d: s.where((a == 0) & (_re(b) >= 0), 0, d * value * s.log(a))),
    )


def _with_slope(value: Any, slope: Any) -> Any:
    """A formula that is written in parts, with its derivative in whole numbers."""
    return lambda z: with_derivative(value(z), (z, lambda d: d * slope(z)))


def _sinh(z: Expr) -> Expr:
    return _over_i(s.sin(_times_i(z)))


def _cosh(z: Expr) -> Expr:
    return s.cos(_times_i(z))


# These have one formula for real and complex numbers.
on_complex |= dict.fromkeys(
    (
        *("add", "sub", "mul", "div", "neg", "abs", "addcmul", "addcdiv", "reciprocal", "pow"),
        *("sqrt", "rsqrt", "exp", "expm1", "log", "log1p", "sin", "cos", "tanh", "atanh"),
        *("sigmoid", "where", "masked_fill", "eq", "ne", "isnan", "isclose", "conj", "sgn"),
        *("isreal", "logical_and", "logical_or", "logical_xor", "logical_not"),
        *("tril", "triu", "tanhshrink", "softsign"),
    )
)
on_complex |= {
    "angle": _phase,
    "lerp": lambda start, end, weight: s.fma(weight, end - start, start),
    "exp2": lambda z: s.exp(z * log(2)),
    "log2": lambda z: s.log(z) / log(2),
    "log10": lambda z: s.log(z) / log(10),
    operator.pow: _power,
    "tan": _with_slope(lambda z: _over_i(s.tanh(_times_i(z))), lambda z: 1 / (s.cos(z) * s.cos(z))),
    "sinh": _with_slope(_sinh, _cosh),
    "cosh": _with_slope(_cosh, _sinh),
    "asin": _with_slope(_asin, lambda z: 1 / s.sqrt(1 - z * z)),
    "acos": _with_slope(_acos, lambda z: -1 / s.sqrt(1 - z * z)),
    "atan": _with_slope(lambda z: _over_i(_atanh(_times_i(z))), lambda z: 1 / (1 + z * z)),
    "asinh": _with_slope(lambda z: _times_i(_asin(_over_i(z))), lambda z: 1 / s.sqrt(1 + z * z)),
    "acosh": _with_slope(_acosh, lambda z: 1 / (s.sqrt(z - 1) * s.sqrt(z + 1))),
    "isinf": lambda z: (abs(_re(z)) == inf) | (abs(_im(z)) == inf),
    "isfinite": lambda z: (abs(_re(z)) < inf) & (abs(_im(z)) < inf),
}
