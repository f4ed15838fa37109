"""Reductions over dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

from gradloom.graph.dtypes import DType, bool_, int64, uint8
from gradloom.graph.expr import Expr, argument
from gradloom.graph.scalar import cast
from gradloom.graph.spec import Shape, ShapeError, Spec, broadcast_shapes
from gradloom.kernels.reduce import lower_reduce
from gradloom.tensor.autograd.graph import record
from gradloom.tensor.core import DTypeError, Tensor, axis_of, method, require_tensor
from gradloom.tensor.dispatch import launch
from gradloom.tensor.ops.views import integers

__all__ = ["all", "any", "count_nonzero", "mean", "sum"]

Dims = int | Sequence[int] | None


def reduced_axes(op: str, dim: Dims, rank: int) -> Shape:
    """The sorted axes that `dim` names. None and an empty list name them all."""
    if dim is None or not (dims := integers(op, (dim,))):
        return tuple(range(rank))
    axes = sorted(axis_of(op, each, rank) for each in dims)
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{op}: expected each dimension at most once, got {list(dims)}")
    return tuple(axes) if rank else ()


def kept_shape(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


def reduce_formula(
    label: str, op: str, formula: Expr, operands: Sequence[Tensor], axes: Shape, keepdim: bool
) -> Tensor:
    """Reduce `formula` of the broadcast operands with "add", "mul", "max" or "min", unrecorded.

    `formula` ends in a cast, whose type is that of the result.
    """
    spec, kept = _result_specs(label, formula.attribute, axes, *[x._spec for x in operands])
    (out,) = launch(label, lower_reduce, (formula, op, axes), operands, (spec,))
    if keepdim:
        out._spec = kept
    return out


@lru_cache(maxsize=4096)
def _result_specs(op: str, dtype: DType, axes: Shape, *specs: Spec) -> tuple[Spec, Spec]:
    shape = broadcast_shapes(op, [spec.shape for spec in specs])
    remaining = tuple(size for axis, size in enumerate(shape) if axis not in axes)
    return specs[0].like(remaining, dtype), specs[0].like(kept_shape(shape, axes), dtype)


@lru_cache
def cast_to(dtype: DType) -> Expr:
    return cast(argument(0), dtype)


@method
def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The sum over `dim`, added up in at least float32. Integers and booleans give int64."""
    require_tensor("sum", input)
    shape, axes = input._spec.shape, reduced_axes("sum", dim, input.ndim)
    dtype = dtype or (input.dtype if input.is_floating_point() else int64)
    out = reduce_formula("sum", "add", cast_to(dtype), [input], axes, keepdim)
    return record(
        "sum",
        out,
        [input],
        lambda grad, needs: [grad.reshape(kept_shape(shape, axes)).expand(shape)],
    )


@method
def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The average over `dim`, added up in at least float32."""
    require_tensor("mean", input)
    dtype = dtype or input.dtype
    if not dtype.is_floating_point:
        raise DTypeError(f"mean: expected a floating type, got {dtype}")
    count = prod(input._spec.shape[axis] for axis in reduced_axes("mean", dim, input.ndim))
    return (sum(input, dim, keepdim, dtype=dtype.compute) / count).to(dtype)


@method
def sum_to_size(self: Tensor, *size: Any) -> Tensor:
    """Undo a broadcast from `size`."""
    shape, has = integers("sum_to_size", size), self._spec.shape
    if broadcast_shapes("sum_to_size", [shape, has]) != has:
        raise ShapeError(f"sum_to_size: {list(shape)} does not broadcast to {list(has)}")
    padded = (1,) * (len(has) - len(shape)) + shape
    axes = [axis for axis, (want, now) in enumerate(zip(padded, has)) if want != now]
    return (sum(self, axes, dtype=self.dtype) if axes else self).view(shape)


def _truth(label: str, op: str, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
    require_tensor(label, x)
    out = reduce_formula(label, op, cast_to(bool_), [x], reduced_axes(label, dim, x.ndim), keepdim)
    return out.to(uint8) if x.dtype is uint8 else out


@method
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether any element over `dim` is not zero."""
    return _truth("any", "max", input, dim, keepdim)


@method
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether no element over `dim` is zero."""
    return _truth("all", "min", input, dim, keepdim)


@method
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements over `dim` are not zero."""
    require_tensor("count_nonzero", input)
    axes = reduced_axes("count_nonzero", dim, input.ndim)
    return reduce_formula("count_nonzero", "add", cast(cast_to(bool_), int64), [input], axes, False)
