"""The gamma function, the normal distribution's integrals, Bessel functions and their kin."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import partial
from math import inf, pi
from typing import Any

from gradloom.graph import scalar as s
from gradloom.graph.derivative import with_derivative
from gradloom.graph.dtypes import float64
from gradloom.graph.expr import Expr
from gradloom.tensor.core import Tensor, method, require_tensor
from gradloom.tensor.ops import special_formulas as formulas
from gradloom.tensor.ops.conversion import get_default_dtype, result_type
from gradloom.tensor.ops.operators import UnaryFunction, published
from gradloom.tensor.ops.pointwise import Elementwise
from gradloom.tensor.ops.writes import in_place

__all__ = [
    "digamma", "erfc", "i0", "igamma", "igammac", "lgamma", "mvlgamma", "polygamma", "sinc",
]  # fmt: skip


def to_precision(name: str, formula: Callable[..., Expr]) -> Callable[..., Tensor]:
    """An elementwise op whose formula is told, as `wide`, whether the result is float64."""
    op = Elementwise(name, formula, "float")

    def call(*operands: Any, **options: Any) -> Tensor:
        if not any(isinstance(x, Tensor) for x in operands):
            require_tensor(name, *operands)
        dtype = result_type(operands[0], operands[-1])
        dtype = dtype if dtype.is_floating_point else get_default_dtype()
        return op(*operands, wide=dtype is float64, **options)

    return call


def _unary(name: str, formula: Callable[..., Expr], doc: str) -> UnaryFunction:
    op = to_precision(name, formula)

    def function(input: Tensor) -> Tensor:
        return op(input)

    function.__name__ = function.__qualname__ = name
    function.__doc__ = doc
    return function


def _sinc(x: Expr, wide: bool) -> Expr:
    angle = pi * x
    # Near 0 the quotient's slope would be the difference of two large numbers.
    terms = [(-1) ** n / math.factorial(2 * n + 1) for n in range(9 if wide else 5)]
    return s.where(
        abs(angle) < 0.5, formulas.polynomial(angle * angle, terms), s.sin(angle) / angle
    )


def _entropy(x: Expr, wide: bool) -> Expr:
    value = s.where(x == 0, 0.0, s.where(x < 0, -inf, -x * s.log(x)))
    return with_derivative(value, (x, lambda d: -d * (1 + s.log(x))))


def _ndtr(x: Expr, wide: bool) -> Expr:
    return 0.5 * formulas.erfc(-x * formulas.ROOT_HALF, wide)


lgamma = published(_unary("lgamma", formulas.log_gamma, "`log(|gamma(input)|)`."))
digamma = published(_unary("digamma", formulas.digamma, "The derivative of `lgamma`."))
erfc = published(_unary("erfc", formulas.erfc, "`1 - erf(input)`, accurate for large inputs."))
sinc = published(_unary("sinc", _sinc, "`sin(pi * input) / (pi * input)`, and 1 at 0."))
erfcx = _unary("erfcx", formulas.erfcx, "`exp(input ** 2) * erfc(input)`.")
ndtr = _unary("ndtr", _ndtr, "The standard normal distribution's probability up to `input`.")
ndtri = _unary("ndtri", formulas.ndtri, "The inverse of `ndtr`.")
log_ndtr = _unary("log_ndtr", formulas.log_ndtr, "`log(ndtr(input))`, accurate in both tails.")
entr = _unary("entr", _entropy, "`-input * log(input)`: 0 at 0, and `-inf` below.")
_BESSEL = "The modified Bessel function of the first kind and order"
i0 = published(_unary("i0", partial(formulas.bessel, order=0), f"{_BESSEL} 0."))
i1 = _unary("i1", partial(formulas.bessel, order=1), f"{_BESSEL} 1.")
i0e = _unary("i0e", partial(formulas.scaled_bessel, order=0), "`exp(-|input|) * i0(input)`.")
i1e = _unary("i1e", partial(formulas.scaled_bessel, order=1), "`exp(-|input|) * i1(input)`.")

_polygamma = to_precision("polygamma", formulas.polygamma)
_zeta = to_precision("zeta", formulas.zeta)
_lower_gamma = to_precision("igamma", partial(formulas.incomplete_gamma, upper=False))
_upper_gamma = to_precision("igammac", partial(formulas.incomplete_gamma, upper=True))
_xlog1py = Elementwise(
    "xlog1py", lambda x, y: x * s.log1p(s.where((x == 0) & ((y <= -1) | (y == inf)), 0, y)), "float"
)


def polygamma(n: int, input: Tensor) -> Tensor:
    """The `n`th derivative of `digamma`."""
    # 170! is the last factorial that float64 holds.
    if not 0 <= (n := operator.index(n)) <= 170:
        raise ValueError(f"polygamma: expected an order from 0 to 170, got {n}")
    return _polygamma(input, n=n) if n else digamma(input)


def _polygamma_method(self: Tensor, n: int) -> Tensor:
    """The `n`th derivative of `digamma`."""
    return polygamma(n, self)


_polygamma_method.__name__ = "polygamma"
in_place(method(_polygamma_method))


@published
def mvlgamma(input: Tensor, p: int) -> Tensor:
    """The logarithm of the multivariate gamma function in `p` dimensions."""
    require_tensor("mvlgamma", input)
    if p < 1:
        raise ValueError(f"mvlgamma: expected at least one dimension, got {p}")
    x = input if input.is_floating_point() else input.to(get_default_dtype())
    halves = x.new_ones(p, dtype=x.dtype.compute).cumsum(0) / 2 - 0.5
    total = lgamma(x.unsqueeze(-1) - halves).sum(-1)
    return (total + p * (p - 1) / 4 * math.log(pi)).to(x.dtype)


@published
def igamma(input: Tensor, other: Tensor) -> Tensor:
    """The probability up to `other` of a gamma distribution whose shape is `input`."""
    return _lower_gamma(input, other)


@published
def igammac(input: Tensor, other: Tensor) -> Tensor:
    """`1 - igamma(input, other)`, accurate where that is small."""
    return _upper_gamma(input, other)


def zeta(input: Any, other: Any) -> Tensor:
    """Hurwitz's zeta function: the sum of `(other + n) ** -input` over all n from 0."""
    return _zeta(input, other)


def xlog1py(input: Any, other: Any) -> Tensor:
    """`input * log1p(other)`, and 0 where `input` is 0."""
    return _xlog1py(input, other)
