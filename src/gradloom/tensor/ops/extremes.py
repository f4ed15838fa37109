"""The largest and smallest elements, and where they are. NaN beats any number."""

from __future__ import annotations

from typing import Any, NamedTuple

from gradloom.graph import scalar as s
from gradloom.graph.dtypes import int64
from gradloom.graph.expr import Expr, argument
from gradloom.graph.spec import Shape, dense
from gradloom.tensor.autograd.graph import record
from gradloom.tensor.core import Tensor, axis_of
from gradloom.tensor.dispatch import positions
from gradloom.tensor.ops.arithmetic import maximum, minimum
from gradloom.tensor.ops.pointwise import Elementwise
from gradloom.tensor.ops.reductions import (
    Dims,
    cast_to,
    kept_shape,
    reduce_formula,
    reduced_axes,
    reduction,
)

__all__ = ["amax", "amin", "argmax", "argmin", "max", "min"]


class Extremes(NamedTuple):
    values: Tensor
    indices: Tensor


def _attains(x: Expr, best: Expr) -> Expr:
    return (x == best) | s.isnan(x)


_TIES = s.cast(_attains(argument(0), argument(1)), int64)
_FIRST = s.cast(s.where(_attains(argument(0), argument(1)), argument(2), 2**63 - 1), int64)
_shared = Elementwise(
    "amax_backward",
    lambda x, best, grad, ties: s.where(_attains(x, best), grad / ties, 0),
    exempt=[3],
)
_picked = Elementwise(
    "max_backward", lambda grad, at, index: s.where(at == index, grad, 0), exempt=[1, 2]
)


def _axes(label: str, x: Tensor, dim: Dims) -> Shape:
    axes = reduced_axes(label, dim, x.ndim)
    if any(x._spec.shape[axis] == 0 for axis in axes):
        raise IndexError(f"{label}: expected elements to choose from, got shape {list(x.shape)}")
    return axes


def _extreme(label: str, op: str, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    axes = _axes(label, x, dim)
    out = reduce_formula(label, op, cast_to(x.dtype), [x], axes, keepdim)
    kept = kept_shape(x._spec.shape, axes)

    def rule(grad: Tensor, needs: Any, x: Tensor, best: Tensor) -> list[Tensor]:
        x, best = x.detach(), best.detach().view(kept)
        ties = reduce_formula(f"{label}_backward", "add", _TIES, [x, best], axes, True)
        return [_shared(x, best, grad.reshape(kept), ties)]

    return record(label, out, [x], rule, [x, out])


def _places(x: Tensor, axes: Shape) -> Tensor:
    """Each element's position among those that it is reduced with."""
    shape = x._spec.shape
    steps = dict(zip(axes, dense(x.device, int64, tuple(shape[axis] for axis in axes)).strides))
    return positions(x.device, shape, tuple(steps.get(axis, 0) for axis in range(x.ndim)))


def _located(label: str, op: str, x: Tensor, dim: int | None, keepdim: bool) -> Extremes:
    axes = _axes(label, x, None if dim is None else axis_of(label, dim, x.ndim))
    values = reduce_formula(label, op, cast_to(x.dtype), [x], axes, keepdim)
    kept, places = kept_shape(x._spec.shape, axes), _places(x, axes)
    indices = reduce_formula(label, "min", _FIRST, [x, values.view(kept), places], axes, keepdim)

    def rule(grad: Tensor, needs: Any, indices: Tensor, places: Tensor) -> list[Tensor]:
        return [_picked(grad.reshape(kept), places, indices.view(kept))]

    return Extremes(record(label, values, [x], rule, [indices, places]), indices)


@reduction
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The largest element over `dim`. Ties share the gradient."""
    return _extreme("amax", "max", input, dim, keepdim)


@reduction
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The smallest element over `dim`. Ties share the gradient."""
    return _extreme("amin", "min", input, dim, keepdim)


@reduction
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first largest element along `dim`, or in the flattened tensor."""
    return _located("argmax", "max", input, dim, keepdim).indices


@reduction
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first smallest element along `dim`, or in the flattened tensor."""
    return _located("argmin", "min", input, dim, keepdim).indices


def _overloaded(op: str, pairwise: Any, x: Tensor, dim: Any, keepdim: bool) -> Any:
    if isinstance(dim, Tensor):
        return pairwise(x, dim)
    return _extreme(op, op, x, None, keepdim) if dim is None else _located(op, op, x, dim, keepdim)


@reduction
def max(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """The largest element; with `dim`, `(values, indices)` along it; with a tensor, `maximum`."""
    return _overloaded("max", maximum, input, dim, keepdim)


@reduction
def min(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """The smallest element; with `dim`, `(values, indices)` along it; with a tensor, `minimum`."""
    return _overloaded("min", minimum, input, dim, keepdim)
