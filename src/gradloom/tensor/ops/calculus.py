"""Integrals and slopes of sampled functions, and covariances."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import DTypeError, Tensor, axis_of, method
from gradloom.tensor.mode import mode
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.logic import refuse_any
from gradloom.tensor.ops.reductions import Dims
from gradloom.tensor.ops.views import integers

__all__ = ["corrcoef", "cov", "cumulative_trapezoid", "gradient", "trapezoid", "trapz"]


def _along(x: Tensor, axis: int, rank: int) -> Tensor:
    """A vector that lies along `axis` when it is broadcast."""
    return x.view(len(x), *[1] * (rank - axis - 1))


def _trapezoids(op: str, y: Tensor, x: Tensor | None, dx: Any, dim: int) -> tuple[Tensor, int]:
    """The area under each interval, and the dimension that they lie along."""
    axis = axis_of(op, dim, y.ndim, scalars=False)
    count = max(y.shape[axis] - 1, 0)
    heights = y.narrow(axis, 0, count) + y.narrow(axis, y.shape[axis] - count, count)
    if x is None:
        return heights * (1 if dx is None else dx) / 2, axis
    if dx is not None:
        raise TypeError(f"{op}: expected one of x and dx, got both")
    if x.ndim == 1 and len(x) != y.shape[axis]:
        raise ShapeError(f"{op}: expected {y.shape[axis]} points in x, got {len(x)}")
    x = _along(x, axis, y.ndim) if x.ndim == 1 else x
    return heights * x.diff(dim=axis - y.ndim) / 2, axis - y.ndim


def trapezoid(y: Tensor, x: Tensor | None = None, *, dx: Any = None, dim: int = -1) -> Tensor:
    """The integral along `dim` by the trapezoid rule, at the points `x` or at steps of `dx`."""
    areas, axis = _trapezoids("trapezoid", y, x, dx, dim)
    return areas.sum(axis)


trapz = trapezoid


def cumulative_trapezoid(
    y: Tensor, x: Tensor | None = None, *, dx: Any = None, dim: int = -1
) -> Tensor:
    """`trapezoid` up to each point after the first."""
    areas, axis = _trapezoids("cumulative_trapezoid", y, x, dx, dim)
    return areas.cumsum(axis)


def _slopes(y: Tensor, axis: int, spacing: Any, edge_order: int) -> Tensor:
    """At each point, the slope of the parabola through it and its nearest neighbours."""
    size, y = y.shape[axis], y.movedim(axis, -1)
    if size <= edge_order:
        raise ShapeError(f"gradient: expected more than {edge_order} points, got {size}")
    if isinstance(spacing, Tensor) and spacing.ndim:
        if spacing.shape != (size,):
            raise ShapeError(f"gradient: expected {size} coordinates, got {list(spacing.shape)}")
        steps = spacing.diff()
    else:
        steps = y.new_ones(size - 1, dtype=y.dtype if y.dtype.is_inexact else mode.dtype) * spacing
    chords = y.diff() / steps
    bends = chords.diff() / (steps[1:] + steps[:-1])
    first, last = chords[..., :1], chords[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * steps[:1], last + bends[..., -1:] * steps[-1:]
    return cat([first, chords[..., :-1] + bends * steps[:-1], last], -1).movedim(-1, axis)


def gradient(
    input: Tensor, *, spacing: Any = None, dim: Dims = None, edge_order: int = 1
) -> tuple[Tensor, ...]:
    """The slope along each of `dim`, by central differences.

    `spacing` is a step, or a list with a step or a vector of coordinates for each dimension.
    """
    dims = range(input.ndim) if dim is None else integers("gradient", (dim,))
    spacing = 1 if spacing is None else spacing
    spacings = spacing if isinstance(spacing, Sequence) else [spacing] * len(dims)
    if edge_order not in (1, 2):
        raise ValueError(f"gradient: expected an edge_order of 1 or 2, got {edge_order}")
    if len(spacings) != len(dims):
        raise ShapeError(f"gradient: expected {len(dims)} spacings, got {len(spacings)}")
    return tuple(
        _slopes(input, axis_of("gradient", each, input.ndim, scalars=False), step, edge_order)
        for each, step in zip(dims, spacings)
    )


@method
def cov(
    input: Tensor,
    *,
    correction: int = 1,
    fweights: Tensor | None = None,
    aweights: Tensor | None = None,
) -> Tensor:
    """The covariance matrix of variables, which are rows, over observations, which are columns.

    `fweights` say how often each observation was made, and `aweights` how much it matters.
    """
    if input.ndim > 2:
        raise ShapeError(f"cov: expected at most 2 dimensions, got shape {list(input.shape)}")
    x = input if input.ndim == 2 else input.reshape(1, input.numel())
    x = x if x.dtype.is_inexact else x.to(mode.dtype)
    if fweights is not None and fweights.dtype.kind != "int":
        raise DTypeError(f"cov: expected fweights of an integer type, got {fweights.dtype}")
    weights = x.new_ones(x.shape[1], dtype=x.dtype.to_real().compute)
    for given in (fweights, aweights):
        if given is not None:
            if given.shape != weights.shape:
                raise ShapeError(f"cov: expected {len(weights)} weights, got {list(given.shape)}")
            refuse_any("cov", given < 0, ShapeError, "cov: expected weights of at least 0")
            weights = weights * given
    total = weights.sum()
    lost = correction if aweights is None else correction * (weights * aweights).sum() / total
    centred = x - (x * weights).sum(1, keepdim=True) / total
    return ((centred * weights) @ centred.mH / (total - lost).clamp_min(0)).squeeze().to(x.dtype)


@method
def corrcoef(input: Tensor) -> Tensor:
    """Pearson's correlation between each two rows."""
    covariance = cov(input)
    if not covariance.ndim:
        return covariance / covariance
    spread = covariance.diagonal().real.sqrt()
    ratios = covariance / spread / spread.unsqueeze(1)
    if ratios.is_complex():
        return ratios.real.clamp(-1, 1) + 1j * ratios.imag.clamp(-1, 1)
    return ratios.clamp(-1, 1)
