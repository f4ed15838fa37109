"""Variances, norms and log-sum-exp, each computed in at least float32."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import inf, prod
from typing import Any

from gradloom.graph import scalar as s
from gradloom.graph.dtypes import DType
from gradloom.graph.expr import Expr, argument
from gradloom.graph.spec import Shape, ShapeError
from gradloom.tensor.core import DTypeError, Tensor, method
from gradloom.tensor.mode import mode
from gradloom.tensor.ops.operators import published
from gradloom.tensor.ops.pointwise import Elementwise, elementwise
from gradloom.tensor.ops.reductions import Dims, Reduce, reduce_formula, reduced_axes
from gradloom.tensor.ops.writes import cast_to
from gradloom.tensor.primitive import ComposedOp, Grads, Needs, record

__all__ = ["logsumexp", "norm", "renorm", "std", "std_mean", "var", "var_mean"]


def _floating_axes(op: str, x: Tensor, dim: Dims) -> Shape:
    if not x.is_floating_point():
        raise DTypeError(f"{op}: expected a floating type, got {x.dtype}")
    return reduced_axes(op, dim, x.ndim)


def _result(kept: Tensor, axes: Shape, keepdim: bool, dtype: DType) -> Tensor:
    return (kept if keepdim else kept.squeeze(axes)).to(dtype)


@lru_cache
def _squared(dtype: DType, centred: bool) -> Expr:
    x = argument(0) - argument(1) if centred else argument(0)
    return s.cast(x * x, dtype)


_centred_slope = Elementwise("var_backward", lambda x, mean, grad: (x - mean) * (grad + grad))
_squares_slope = Elementwise("norm_backward", lambda x, grad: x * (grad + grad))


class _SumOfSquares(Reduce):
    """Of `x`, or of its distance from its own mean, at which the sum is stationary."""

    def _scaled_slopes(self, change: Tensor, x: Tensor, *mean: Tensor) -> Tensor:
        return (_centred_slope if mean else _squares_slope)(x, *mean, change)

    def vjp(self, grad: Tensor, needs: Needs, *saved: Any) -> Grads:
        return [self._scaled_slopes(grad, *saved)]

    def jvp(self, tangents: Grads, *saved: Any) -> Tensor:
        return self.total(self._scaled_slopes(tangents[0].to(self.spec.dtype), *saved))


def _sum_of_squares(label: str, axes: Shape, x: Tensor, *mean: Tensor) -> Tensor:
    op = _SumOfSquares(label, "add", _squared(x.dtype.compute, bool(mean)), axes, True, x._spec)
    return record(op, op.run(x, *mean), [x], [x, *mean])


@elementwise()
def _root(x: Expr) -> Expr:
    """A square root whose gradient at 0 is 0."""
    return s.where(x == 0, 0, s.sqrt(s.where(x == 0, 1, x)))


def _moments(
    op: str, x: Tensor, dim: Any, unbiased: bool | None, keepdim: bool, correction: float | None
) -> tuple[Tensor, Tensor]:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    if unbiased is not None and correction is not None:
        raise TypeError(f"{op}: expected one of unbiased and correction, got both")
    if x.dtype.is_complex:
        how = dim, unbiased, keepdim, correction
        spread = _moments("var", x.real, *how)[0] + _moments("var", x.imag, *how)[0]
        return _root(spread) if op.startswith("std") else spread, x.mean(dim, keepdim)
    axes = _floating_axes(op, x, dim)
    correction = int(unbiased is None or unbiased) if correction is None else correction
    mean = x.mean(axes, True, dtype=x.dtype.compute)
    freedom = max(prod(x._spec.shape[axis] for axis in axes) - correction, 0)
    spread = _sum_of_squares(op, axes, x, mean) / freedom
    spread = _root(spread) if op.startswith("std") else spread
    return _result(spread, axes, keepdim, x.dtype), _result(mean, axes, keepdim, x.dtype)


@method
def var(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """`sum((input - mean) ** 2) / (n - correction)` over `dim`."""
    return _moments("var", input, dim, unbiased, keepdim, correction)[0]


@method
def std(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`. The default `correction` is 1."""
    return _moments("std", input, dim, unbiased, keepdim, correction)[0]


@method
def var_mean(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`var` and `mean` over `dim`."""
    return _moments("var_mean", input, dim, unbiased, keepdim, correction)


@method
def std_mean(
    input: Tensor,
    dim: Any = None,
    unbiased: bool | None = None,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> tuple[Tensor, Tensor]:
    """`std` and `mean` over `dim`."""
    return _moments("std_mean", input, dim, unbiased, keepdim, correction)


@elementwise()
def _power(x: Expr, p: Expr) -> Expr:
    """`|x| ** p`, with a gradient of 0 at 0."""
    return s.where(x == 0, s.where(p < 0, inf, 0.0), abs(s.where(x == 0, 1, x)) ** p)


@method
def norm(
    input: Tensor,
    p: Any = "fro",
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """`sum(|input| ** p) ** (1 / p)` over `dim`. "fro" is 2; 0 counts; `inf` takes the largest."""
    if p == "nuc":
        # `linalg` is built on this module.
        from gradloom.tensor.ops.linalg.norms import matrix_norm

        dims = tuple(range(input.ndim)) if dim is None else dim
        return matrix_norm(input, p, dims, keepdim, dtype=dtype)
    x = input if dtype is None else input.to(dtype)
    x = x.abs() if x.dtype.is_complex else x
    axes, wide = _floating_axes("norm", x, dim), x.dtype.compute
    if p in ("fro", None, 2):
        kept = _root(_sum_of_squares("norm", axes, x))
    elif isinstance(p, str):
        raise ValueError(f"norm: expected a number or 'fro' as p, got {p!r}")
    elif p in (inf, -inf):
        return (x.abs().amax if p > 0 else x.abs().amin)(axes, keepdim)
    elif p in (0, 1):
        kept = (x.abs() if p else x != 0).sum(axes, True, dtype=wide)
    else:
        kept = _power(_power(x.to(wide), p).sum(axes, True), 1 / p)
    return _result(kept, axes, keepdim, x.dtype)


@published
def renorm(input: Tensor, p: float, dim: int, maxnorm: float) -> Tensor:
    """`input`, with each slice along `dim` scaled down to a `p`-norm of at most `maxnorm`."""
    if input.ndim < 2 or p <= 0 or maxnorm < 0:
        raise ShapeError(
            "renorm: expected at least 2 dimensions, a positive p and a maxnorm of at least 0, "
            f"got shape {list(input.shape)}, {p} and {maxnorm}"
        )
    _floating_axes("renorm", input, dim)
    others = [axis for axis in range(input.ndim) if axis != dim % input.ndim]
    size = norm(input, p, others, True, dtype=input.dtype.compute)
    return (input * (maxnorm / (size + 1e-7)).masked_fill(~(size > maxnorm), 1)).to(input.dtype)


def _shift(top: Expr) -> Expr:
    return s.where(abs(top) == inf, 0, top)


_shifted_log = Elementwise("logsumexp", lambda total, top: s.log(total) + _shift(top))
_weighted = Elementwise("logsumexp_backward", lambda x, out, grad: grad * s.exp(x - out))


class _LogSumExp(ComposedOp):
    """In the compute type, with the reduced axes kept."""

    label = "logsumexp"

    def __init__(self, axes: Shape) -> None:
        self.axes = axes

    def forward(self, x: Tensor) -> Tensor:
        wide = x.dtype.compute
        top = reduce_formula(self.label, "max", cast_to(wide), [x], self.axes, True)
        terms = s.cast(s.exp(argument(0) - _shift(argument(1))), wide)
        total = reduce_formula(self.label, "add", terms, [x, top], self.axes, True)
        return _shifted_log(total, top)

    def save(self, needs: Needs, output: Tensor, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs[0], output

    def vjp(self, grad: Tensor, needs: Needs, x: Tensor, out: Tensor) -> Grads:
        return [_weighted(x, out, grad)]

    def jvp(self, tangents: Grads, x: Tensor, out: Tensor) -> Tensor:
        return _weighted(x, out, tangents[0]).sum(self.axes, keepdim=True)


@method
def logsumexp(input: Tensor, dim: Dims, keepdim: bool = False) -> Tensor:
    """`log(sum(exp(input)))` over `dim`, without overflow."""
    x = input if input.dtype.is_inexact else input.to(mode.dtype)
    axes = reduced_axes("logsumexp", dim, x.ndim)
    return _result(_LogSumExp(axes).apply(x), axes, keepdim, x.dtype)
