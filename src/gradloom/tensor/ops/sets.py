"""Distinct elements, membership and histograms."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf, prod
from typing import Any, Literal, NamedTuple, overload

from gradloom.graph.dtypes import bool_, float32, int64
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import DTypeError, Tensor, axis_of, method, require_tensor
from gradloom.tensor.dispatch import constant
from gradloom.tensor.ops.arithmetic import where
from gradloom.tensor.ops.conversion import result_type
from gradloom.tensor.ops.gathering import counting, scatter_along, take_slices
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.logic import refuse_any
from gradloom.tensor.ops.lookup import scatter_rows, take_rows
from gradloom.tensor.ops.masks import true_places
from gradloom.tensor.ops.pointwise import as_number
from gradloom.tensor.ops.sorting import searchsorted
from gradloom.tensor.ops.writes import filled

__all__ = ["histc", "histogram", "histogramdd", "isin", "unique", "unique_consecutive"]

# Up to this many candidates, `isin` compares with each, which is quicker than a search.
_FEW = 16


def _lexical_order(rows: Tensor) -> Tensor:
    """The order of a matrix's rows. Neighbouring columns merge by rank until one is left."""
    columns = rows.T
    while len(columns) > 1:
        ranks = searchsorted(columns.sort().values, columns)
        ranks = cat([ranks, ranks[-1:]]) if len(ranks) % 2 else ranks
        columns = ranks[::2] * len(rows) + ranks[1::2]
    return columns[0].argsort() if len(columns) else counting(rows, len(rows))


def _runs(op: str, input: Tensor, dim: int | None, sort: bool, inverse: bool, counts: bool) -> Any:
    x = input.detach().flatten() if dim is None else input.detach()
    axis = axis_of(op, dim or 0, x.ndim, scalars=False)
    size = x.shape[axis]
    rows = x.movedim(axis, 0).reshape(size, prod(x.shape) // max(size, 1))
    order = _lexical_order(rows) if sort else counting(x, size)
    rows = take_rows(op, rows, order)
    first = cat([filled(order[:1]._spec.like(dtype=bool_), 1), (rows[1:] != rows[:-1]).any(1)])
    starts = true_places(op, first)
    results = [take_slices(op, x, axis, take_rows(op, order, starts))]
    if inverse:
        places = scatter_along(op, size, 0, order, first.cumsum(0) - 1)
        results.append(places.view(input.shape) if dim is None else places)
    if counts:
        results.append(cat([starts, filled(starts._spec.like((1,)), size)])[1:] - starts)
    return tuple(results) if inverse or counts else results[0]


@overload
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: Literal[False] = False,
    return_counts: Literal[False] = False,
    dim: int | None = None,
) -> Tensor: ...
@overload
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any: ...
@method
def unique(
    input: Tensor,
    sorted: bool = True,
    return_inverse: bool = False,
    return_counts: bool = False,
    dim: int | None = None,
) -> Any:
    """The distinct elements, or slices along `dim`, in order.

    If asked, it also gives each one's place among them, and their counts.
    """
    return _runs("unique", input, dim, True, return_inverse, return_counts)


@overload
def unique_consecutive(
    input: Tensor,
    return_inverse: Literal[False] = False,
    return_counts: Literal[False] = False,
    dim: int | None = None,
) -> Tensor: ...
@overload
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any: ...
@method
def unique_consecutive(
    input: Tensor, return_inverse: bool = False, return_counts: bool = False, dim: int | None = None
) -> Any:
    """As `unique`, but only equal neighbours merge, and nothing is sorted."""
    return _runs("unique_consecutive", input, dim, False, return_inverse, return_counts)


def isin(
    elements: Any, test_elements: Any, *, assume_unique: bool = False, invert: bool = False
) -> Tensor:
    """Which of `elements` are among `test_elements`. One of the two may be a number."""
    if not isinstance(test_elements, Tensor):
        require_tensor("isin", elements)
        found = elements == as_number("isin", test_elements)
    elif not isinstance(elements, Tensor):
        found = (test_elements == as_number("isin", elements)).any()
    elif test_elements.numel() <= _FEW:
        found = (elements.unsqueeze(-1) == test_elements.flatten()).any(-1)
    else:
        dtype = result_type(elements, test_elements)
        ordered, x = test_elements.detach().to(dtype).flatten().sort().values, elements.to(dtype)
        found = take_rows("isin", ordered, searchsorted(ordered[:-1], x)) == x
    return ~found if invert else found


def _totals(op: str, bins: Tensor, count: int, weights: Tensor | None = None) -> Tensor:
    """The weight that falls in each of `count` bins. Bin -1 takes what lies outside."""
    terms = constant(1, int64, bins.device).expand(bins.shape) if weights is None else weights
    return scatter_rows(op, terms, bins + 1, count + 1)[1:]


def _limits(op: str, x: Tensor, bins: int, given: Any, margin: float) -> tuple[Tensor, Tensor]:
    """The `given` outer edges or else those of `x`, moved apart by `margin` if they are equal."""
    if bins < 1:
        raise ShapeError(f"{op}: expected at least one bin, got {bins}")
    if given is None and x.numel():
        low, high = x.aminmax()
    else:
        low, high = (constant(end, x.dtype, x.device) for end in given or (0, margin < 1))
    sound = (-inf < low) & (low <= high) & (high < inf)
    refuse_any(op, ~sound, ShapeError, f"{op}: expected a finite range, with its lower end first")
    return where(low == high, low - margin, low), where(low == high, high + margin, high)


@method
def histc(input: Tensor, bins: int = 100, min: float = 0, max: float = 0) -> Tensor:
    """The counts in equal bins from `min` to `max` or, if those are equal, over all of `input`."""
    if input.is_complex():
        raise DTypeError(f"histc: expected a real type, got {input.dtype}")
    x = input.detach().flatten().to(input.dtype.compute if input.is_floating_point() else float32)
    low, high = _limits("histc", x, bins, (min, max) if min != max or not len(x) else None, 1)
    place = ((x - low) * bins / (high - low)).long().clamp(0, bins - 1)
    return _totals("histc", where((x >= low) & (x <= high), place, -1), bins).to(input.dtype)


class Histogram(NamedTuple):
    hist: Tensor
    bin_edges: Any


def _edges(op: str, x: Tensor, bins: Any, limits: Any) -> Tensor:
    if isinstance(bins, Tensor):
        if bins.ndim != 1 or len(bins) < 2:
            raise ShapeError(f"{op}: expected at least two edges, got shape {list(bins.shape)}")
        return bins.detach().clone()
    low, high = _limits(op, x, bins, limits, 0.5)
    steps, width = counting(x, bins + 1), (high - low) / bins
    # From the nearer end, so that both ends are exact.
    return where(2 * steps <= bins, low + steps * width, high - (bins - steps) * width)


def histogramdd(
    input: Tensor,
    bins: Any,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Histogram:
    """The `histogram` of the points `[..., d]`, with `bins` and two of `range` for each axis."""
    op = "histogram"
    if not input.is_floating_point():
        raise DTypeError(f"{op}: expected a floating type, got {input.dtype}")
    rank = input.size(-1)
    bins = bins if isinstance(bins, Sequence) else [bins] * rank
    if len(bins) != rank or (range is not None and len(range) != 2 * rank):
        raise ShapeError(f"{op}: expected bins and a range for each of {rank} dimensions")
    if weight is not None and weight.numel() * rank != input.numel():
        raise ShapeError(f"{op}: expected a weight for each point, got shape {list(weight.shape)}")
    columns, edges = input.detach().reshape(-1, rank).unbind(1), list[Tensor]()
    flat, volumes = constant(0, int64, input.device), constant(1, input.dtype, input.device)
    for n, x in enumerate(columns):
        edges.append(cuts := _edges(op, x, bins[n], range and range[2 * n : 2 * n + 2]))
        place = flat * (len(cuts) - 1) + searchsorted(cuts[1:-1], x, right=True)
        flat = where((flat >= 0) & (x >= cuts[0]) & (x <= cuts[-1]), place, -1)
        volumes = volumes.unsqueeze(-1) * cuts.diff()
    weights = None if weight is None else weight.detach().flatten()
    hist = _totals(op, flat, volumes.numel(), weights).to(input.dtype).view(volumes.shape)
    return Histogram(hist / hist.sum() / volumes if density else hist, tuple(edges))


@method
def histogram(
    input: Tensor,
    bins: Any = 100,
    *,
    range: Sequence[float] | None = None,
    weight: Tensor | None = None,
    density: bool = False,
) -> Histogram:
    """The count or `weight` in each bin, and the edges. `bins` is a count or the edges."""
    hist, (edges,) = histogramdd(input.reshape(-1, 1), [bins], range, weight, density)
    return Histogram(hist, edges)
