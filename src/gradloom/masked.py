"""Reductions over the elements where a mask is true, under the names of `torch.masked`.

The mask is broadcast to the input. Without one, every element counts.
"""

from __future__ import annotations

from math import inf

from gradloom.graph.dtypes import DType, bool_
from gradloom.tensor.core import DTypeError, Tensor, require_tensor
from gradloom.tensor.ops.conversion import iinfo
from gradloom.tensor.ops.reductions import Dims

__all__ = ["amax", "amin", "log_softmax", "logsumexp", "mean", "softmax", "std", "sum", "var"]


def _kept(op: str, x: Tensor, mask: Tensor | None) -> Tensor:
    require_tensor(f"masked.{op}", x)
    return x.new_ones((), dtype=bool_).expand_as(x) if mask is None else mask.bool().expand_as(x)


def _filled(op: str, x: Tensor, mask: Tensor | None, value: float) -> Tensor:
    """With `value` in place of what is masked out, or the nearest that the type has."""
    dropped = ~_kept(op, x, mask)
    if abs(value) == inf and not x.is_floating_point():
        value = iinfo(x.dtype).max if value > 0 else iinfo(x.dtype).min
    return x.masked_fill(dropped, value)


def _floating(op: str, x: Tensor, dtype: DType | None) -> Tensor:
    require_tensor(f"masked.{op}", x)
    if not (x := x.to(dtype)).is_floating_point():
        raise DTypeError(f"masked.{op}: expected a floating type, got {x.dtype}")
    return x


def sum(
    input: Tensor,
    dim: Dims = None,
    *,
    keepdim: bool = False,
    dtype: DType | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The sum, which is 0 where no element counts."""
    return _filled("sum", input, mask, 0).sum(dim, bool(keepdim), dtype=dtype)


def amax(
    input: Tensor,
    dim: Dims = None,
    *,
    keepdim: bool = False,
    dtype: DType | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The largest element, or the type's lowest value where none counts."""
    return _filled("amax", input, mask, -inf).amax(dim, bool(keepdim)).to(dtype)


def amin(
    input: Tensor,
    dim: Dims = None,
    *,
    keepdim: bool = False,
    dtype: DType | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The smallest element, or the type's highest value where none counts."""
    return _filled("amin", input, mask, inf).amin(dim, bool(keepdim)).to(dtype)


def mean(
    input: Tensor,
    dim: Dims = None,
    *,
    keepdim: bool = False,
    dtype: DType | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The mean, which is NaN where no element counts."""
    x, kept = _floating("mean", input, dtype), _kept("mean", input, mask)
    total = sum(x, dim, keepdim=keepdim, dtype=x.dtype.compute, mask=kept)
    return (total / kept.sum(dim, bool(keepdim))).to(x.dtype)


def var(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    dtype: DType | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The variance. It divides by the count less `correction`, which is 1 by default."""
    if unbiased is not None and correction is not None:
        raise ValueError("masked.var: expected unbiased or correction, got both")
    correction = unbiased is not False if correction is None else correction
    x, kept = _floating("var", input, dtype), _kept("var", input, mask)
    wide = x.to(x.dtype.compute)
    distances = _filled("var", wide - mean(wide, dim, keepdim=True, mask=kept), kept, 0)
    count = (kept.sum(dim, bool(keepdim)).to(wide.dtype) - float(correction)).clamp(min=0)
    return (distances.square().sum(dim, bool(keepdim)) / count).to(x.dtype)


def std(
    input: Tensor,
    dim: Dims = None,
    unbiased: bool | None = None,
    *,
    correction: float | None = None,
    keepdim: bool = False,
    dtype: DType | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The square root of `var`."""
    x = _floating("std", input, dtype)
    wide = x.dtype.compute
    variance = var(x, dim, unbiased, correction=correction, keepdim=keepdim, dtype=wide, mask=mask)
    return variance.sqrt().to(x.dtype)


def logsumexp(
    input: Tensor,
    dim: Dims = None,
    *,
    keepdim: bool = False,
    dtype: DType | None = None,
    mask: Tensor | None = None,
) -> Tensor:
    """The logarithm of the sum of exponentials."""
    x = _filled("logsumexp", _floating("logsumexp", input, dtype), mask, -inf)
    return x.logsumexp(dim, bool(keepdim))


def softmax(
    input: Tensor, dim: int, *, dtype: DType | None = None, mask: Tensor | None = None
) -> Tensor:
    """The softmax along `dim`, which is 0 where the mask is false."""
    return _filled("softmax", _floating("softmax", input, dtype), mask, -inf).softmax(dim)


def log_softmax(
    input: Tensor, dim: int, *, dtype: DType | None = None, mask: Tensor | None = None
) -> Tensor:
    """The logarithm of `softmax`."""
    x = _filled("log_softmax", _floating("log_softmax", input, dtype), mask, -inf)
    return x.log_softmax(dim)
