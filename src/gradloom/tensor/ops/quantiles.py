"""Statistics that are read off a sorted order, and running extremes."""

from __future__ import annotations

from typing import Any, overload

from gradloom.graph.dtypes import extremes
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import DTypeError, Tensor, axis_of, method
from gradloom.tensor.ops.arithmetic import where
from gradloom.tensor.ops.exchange import as_tensor
from gradloom.tensor.ops.extremes import Extremes
from gradloom.tensor.ops.gathering import counting, gather_along
from gradloom.tensor.ops.logic import refuse_any
from gradloom.tensor.ops.scans import running_max, shifted
from gradloom.tensor.ops.sorting import element_at, sort_keys

__all__ = ["cummax", "cummin", "mode", "msort", "nanmedian", "nanquantile", "quantile"]


def _places(x: Tensor, axis: int) -> Tensor:
    """Each element's position along `axis`, to broadcast with `x`."""
    return counting(x, x.shape[axis]).view(x.shape[axis], *[1] * (x.ndim - axis - 1))


def _running_extreme(op: str, input: Tensor, dim: int, smallest: bool) -> Extremes:
    axis, x = axis_of(op, dim, input.ndim), input if input.ndim else input.view(1)
    keys = sort_keys(x, descending=smallest)
    if smallest and x.is_floating_point():
        keys = keys.masked_fill(x.isnan(), extremes(keys.dtype)[1])
    indices = running_max(op, where(keys == running_max(op, keys, axis), _places(x, axis), 0), axis)
    return Extremes(gather_along(op, x, axis, indices).view(input.shape), indices.view(input.shape))


@method
def cummax(input: Tensor, dim: int) -> Extremes:
    """The largest element so far along `dim`, and where it last occurred. NaN beats any number."""
    return _running_extreme("cummax", input, dim, smallest=False)


@method
def cummin(input: Tensor, dim: int) -> Extremes:
    """The smallest element so far along `dim`, and where it last occurred. NaN beats any number."""
    return _running_extreme("cummin", input, dim, smallest=True)


@method
def msort(input: Tensor) -> Tensor:
    """The values sorted along the first dimension."""
    return input.sort(0).values


def _filled_axis(op: str, x: Tensor, dim: int) -> int:
    axis = axis_of(op, dim, x.ndim)
    if x.ndim and not x.shape[axis]:
        raise ShapeError(f"{op}: expected at least one element, got shape {list(x.shape)}")
    return axis


@method
def mode(input: Tensor, dim: int = -1, keepdim: bool = False) -> Extremes:
    """The smallest of the most frequent elements along `dim`, and where it last occurs."""
    axis = _filled_axis("mode", input, dim)
    if not input.ndim:
        return input.sort()
    (ordered, order), places = input.detach().sort(axis), _places(input, axis)
    starts = running_max("mode", where(ordered != shifted(ordered, axis, -1, 0), places, 0), axis)
    end = (places - starts).argmax(axis, keepdim=True)
    return element_at("mode", input, axis, gather_along("mode", order, axis, end), keepdim)


@overload
def nanmedian(input: Tensor, dim: None = None, keepdim: bool = False) -> Tensor: ...
@overload
def nanmedian(input: Tensor, dim: int, keepdim: bool = False) -> Extremes: ...
@method
def nanmedian(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """`median` of the elements that are not NaN."""
    x = input.flatten() if dim is None else input
    axis = _filled_axis("nanmedian", x, dim or 0)
    if not x.ndim:
        return x.sort()
    middle = ((x == x).sum(axis, keepdim=True) - 1).clamp_min(0) >> 1
    index = gather_along("nanmedian", x.argsort(axis), axis, middle)
    found = element_at("nanmedian", x, axis, index, keepdim)
    return found.values if dim is None else found


# How each interpolation rounds a rank. Those with None mix the two neighbours.
_ROUNDINGS = {
    "lower": "floor",
    "higher": "ceil",
    "nearest": "round",
    "linear": None,
    "midpoint": None,
}


def _quantile(op: str, x: Tensor, q: Any, dim: int | None, keepdim: bool, how: str) -> Tensor:
    if how not in _ROUNDINGS:
        raise ValueError(f"{op}: expected an interpolation among {list(_ROUNDINGS)}, got {how!r}")
    if not x.is_floating_point():
        raise DTypeError(f"{op}: expected a floating type, got {x.dtype}")
    q = as_tensor(q, x.dtype.compute, x.device)
    if q.ndim > 1:
        raise ShapeError(f"{op}: expected a number or a vector as q, got shape {list(q.shape)}")
    refuse_any(op, ~((q >= 0) & (q <= 1)), ShapeError, f"{op}: expected q in [0, 1]")
    if dim is None or not x.ndim:
        lines, kept = x.flatten(), (1,) * x.ndim
    else:
        lines, kept = x.movedim(dim, -1), x.narrow(dim, 0, min(x.shape[dim], 1)).shape
    axis = _filled_axis(op, lines, -1)
    ordered, last = lines.sort().values, lines.shape[-1] - 1
    numbers = (lines == lines).sum(-1, keepdim=True)
    rank = q.flatten() * (numbers - 1).clamp_min(0)
    if op == "quantile":
        rank = where(numbers <= last, last, rank)

    def at(whole: Tensor) -> Tensor:
        return gather_along(op, ordered, axis, whole.long().clamp(0, last)).to(q.dtype)

    if rounding := _ROUNDINGS[how]:
        found = at(getattr(rank, rounding)())
    else:
        below = rank.detach().floor()
        found = at(below).lerp(at(rank.ceil()), rank - below if how == "linear" else 0.5)
    shape = kept if keepdim else lines.shape[:-1]
    return found.movedim(-1, 0).reshape((*q.shape, *shape)).to(x.dtype)


@method
def quantile(
    input: Tensor,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """The value that a share `q` of the elements along `dim` lie below, or NaN if there is one.

    A vector `q` adds a first dimension. Between two elements, `interpolation` is "linear",
    "lower", "higher", "midpoint" or "nearest".
    """
    return _quantile("quantile", input, q, dim, keepdim, interpolation)


@method
def nanquantile(
    input: Tensor,
    q: Any,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """`quantile` of the elements that are not NaN."""
    return _quantile("nanquantile", input, q, dim, keepdim, interpolation)
