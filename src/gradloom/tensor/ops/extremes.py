"""The largest and smallest elements, and where they are. NaN beats any number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, overload

from gradloom.graph import scalar as s
from gradloom.graph.dtypes import int64
from gradloom.graph.expr import Expr, argument
from gradloom.graph.spec import Shape, Spec
from gradloom.tensor.core import Tensor, axis_of, method
from gradloom.tensor.dispatch import positions
from gradloom.tensor.ops.arithmetic import maximum, minimum
from gradloom.tensor.ops.pointwise import Elementwise
from gradloom.tensor.ops.reductions import (
    Dims,
    Reduce,
    reduce_formula,
    reduced_axes,
)
from gradloom.tensor.ops.writes import cast_to
from gradloom.tensor.primitive import ComposedOp, Grads, Needs

__all__ = ["amax", "amin", "aminmax", "argmax", "argmin", "max", "min"]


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


class _Extreme(Reduce):
    """Ties share the derivative."""

    def save(self, needs: Needs, output: Tensor, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs[0], output

    def _shares(self, change: Tensor, x: Tensor, best: Tensor) -> Tensor:
        x, best = x.detach(), best.detach().view(self.kept)
        ties = reduce_formula(self.backward_label, "add", _TIES, [x, best], self.axes, True)
        return _shared(x, best, change, ties)

    def vjp(self, grad: Tensor, needs: Needs, x: Tensor, best: Tensor) -> Grads:
        return [self._shares(grad.reshape(self.kept), x, best)]

    def jvp(self, tangents: Grads, x: Tensor, best: Tensor) -> Tensor:
        return self.total(self._shares(tangents[0], x, best))


def _extreme(label: str, op: str, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    return _Extreme(label, op, cast_to(x.dtype), _axes(label, x, dim), keepdim, x._spec).apply(x)


class _LocatedExtreme(ComposedOp):
    """The extreme and its first index, which alone has the derivative."""

    def __init__(self, label: str, op: str, x: Spec, axes: Shape, keepdim: bool) -> None:
        self.label, self.axes, self.keepdim = label, axes, keepdim
        self.reduce = Reduce(label, op, cast_to(x.dtype), axes, keepdim, x)
        # Each element's position among those that it is reduced with.
        steps = dict(zip(axes, x.like(tuple(x.shape[axis] for axis in axes)).strides))
        self.places = x.device, x.shape, tuple(steps.get(axis, 0) for axis in range(len(x.shape)))

    def forward(self, x: Tensor) -> list[Tensor]:
        values = self.reduce.run(x)
        operands = [x, values.view(self.reduce.kept), positions(*self.places)]
        return [
            values,
            reduce_formula(self.label, "min", _FIRST, operands, self.axes, self.keepdim),
        ]

    def save(self, needs: Needs, output: Any, inputs: Sequence[Any]) -> Sequence[Any]:
        return output[1:]

    def _at(self, change: Tensor, indices: Tensor) -> Tensor:
        return _picked(change, positions(*self.places), indices.view(self.reduce.kept))

    def vjp(self, grads: Grads, needs: Needs, indices: Tensor) -> Grads:
        return [self._at(grads[0].reshape(self.reduce.kept), indices)]

    def jvp(self, tangents: Grads, indices: Tensor) -> Grads:
        return [self.reduce.total(self._at(tangents[0], indices)), None]


def _located(label: str, op: str, x: Tensor, dim: int | None, keepdim: bool) -> Extremes:
    axes = _axes(label, x, None if dim is None else axis_of(label, dim, x.ndim))
    return Extremes(*_LocatedExtreme(label, op, x._spec, axes, keepdim).apply(x))


@method
def amax(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The largest element over `dim`. Ties share the gradient."""
    return _extreme("amax", "max", input, dim, keepdim)


@method
def amin(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """The smallest element over `dim`. Ties share the gradient."""
    return _extreme("amin", "min", input, dim, keepdim)


class Range(NamedTuple):
    min: Tensor
    max: Tensor


@method
def aminmax(input: Tensor, *, dim: int | None = None, keepdim: bool = False) -> Range:
    """`amin` and `amax` along `dim`."""
    return Range(*(_extreme("aminmax", op, input, dim, keepdim) for op in ("min", "max")))


@method
def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first largest element along `dim`, or in the flattened tensor."""
    return _located("argmax", "max", input, dim, keepdim).indices


@method
def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first smallest element along `dim`, or in the flattened tensor."""
    return _located("argmin", "min", input, dim, keepdim).indices


def _overloaded(op: str, pairwise: Any, x: Tensor, dim: Any, keepdim: bool) -> Any:
    if isinstance(dim, Tensor):
        return pairwise(x, dim)
    return _extreme(op, op, x, None, keepdim) if dim is None else _located(op, op, x, dim, keepdim)


@overload
def max(input: Tensor, dim: Tensor | None = None, keepdim: bool = False) -> Tensor: ...
@overload
def max(input: Tensor, dim: int, keepdim: bool = False) -> Extremes: ...
@method
def max(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """The largest element; with `dim`, `(values, indices)` along it; with a tensor, `maximum`."""
    return _overloaded("max", maximum, input, dim, keepdim)


@overload
def min(input: Tensor, dim: Tensor | None = None, keepdim: bool = False) -> Tensor: ...
@overload
def min(input: Tensor, dim: int, keepdim: bool = False) -> Extremes: ...
@method
def min(input: Tensor, dim: Any = None, keepdim: bool = False) -> Any:
    """The smallest element; with `dim`, `(values, indices)` along it; with a tensor, `minimum`."""
    return _overloaded("min", minimum, input, dim, keepdim)
