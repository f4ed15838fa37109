"""Reductions over dimensions."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from functools import lru_cache, wraps
from typing import Any, TypeVar

from gradloom.graph.dtypes import DType, bool_, int64, uint8
from gradloom.graph.expr import Expr, argument
from gradloom.graph.scalar import cast
from gradloom.graph.spec import Shape, ShapeError, Spec, broadcast_shapes
from gradloom.kernels.reduce import lower_reduce
from gradloom.tensor.autograd.graph import record
from gradloom.tensor.core import DTypeError, Tensor, axis_of, method, require_tensor
from gradloom.tensor.dispatch import launch
from gradloom.tensor.ops.conversion import checked_type
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.views import integers

__all__ = ["all", "any", "count_nonzero", "mean", "nanmean", "nansum", "prod", "sum"]

Dims = int | Sequence[int] | None
Function = TypeVar("Function", bound=Callable[..., Any])
_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


def reduction(function: Function) -> Function:
    """Make `function` a method that checks for a tensor, and takes `axis` and `keepdims` too."""

    @wraps(function)
    def call(input: Tensor, *args: Any, **options: Any) -> Any:
        require_tensor(function.__name__, input)
        if options:
            options = {_NUMPY_NAMES.get(name, name): value for name, value in options.items()}
            if options.get("dtype") is not None:
                options["dtype"] = checked_type(function.__name__, options["dtype"])
        return function(input, *args, **options)

    return method(call)  # type: ignore[return-value]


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


@reduction
def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The sum over `dim`, added up in at least float32. Integers and booleans give int64."""
    shape, axes = input._spec.shape, reduced_axes("sum", dim, input.ndim)
    dtype = dtype or (input.dtype if input.is_floating_point() else int64)
    out = reduce_formula("sum", "add", cast_to(dtype), [input], axes, keepdim)
    return record(
        "sum",
        out,
        [input],
        lambda grad, needs: [grad.reshape(kept_shape(shape, axes)).expand(shape)],
    )


@reduction
def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The average over `dim`, added up in at least float32."""
    dtype = dtype or input.dtype
    if not dtype.is_floating_point:
        raise DTypeError(f"mean: expected a floating type, got {dtype}")
    count = math.prod(input._spec.shape[axis] for axis in reduced_axes("mean", dim, input.ndim))
    return (sum(input, dim, keepdim, dtype=dtype.compute) / count).to(dtype)


@reduction
def nansum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """`sum` with NaN as 0."""
    return sum(input.masked_fill(input.isnan(), 0), dim, keepdim, dtype=dtype)


@reduction
def nanmean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """`mean` of the elements that are not NaN."""
    dtype = dtype or input.dtype
    if not dtype.is_floating_point:
        raise DTypeError(f"nanmean: expected a floating type, got {dtype}")
    total = nansum(input, dim, keepdim, dtype=dtype.compute)
    return (total / sum(~input.isnan(), dim, keepdim)).to(dtype)


def _cofactors(rows: Tensor, scale: Tensor) -> Tensor:
    """`scale` times the product of the rest of each row. It never divides, so zeros are safe."""
    length = rows.shape[-1]
    if length <= 1:
        return scale.expand(rows.shape)
    half = length // 2
    left, right, odd = rows.split([half, half, length % 2], -1)
    paired, single = _cofactors(cat([left * right, odd], -1), scale).split([half, length % 2], -1)
    return cat([paired * right, paired * left, single], -1)


@reduction
def prod(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The product along `dim`, or of all elements. Integers and booleans give int64."""
    axes = reduced_axes(
        "prod", None if dim is None else axis_of("prod", dim, input.ndim), input.ndim
    )
    dtype = dtype or (input.dtype if input.is_floating_point() else int64)
    out = reduce_formula("prod", "mul", cast_to(dtype), [input], axes, keepdim)

    def rule(grad: Tensor, needs: Any, x: Tensor) -> list[Tensor]:
        x = x.to(dtype.compute)
        if len(axes) == x.ndim:
            return [_cofactors(x.flatten(), grad.reshape(1)).reshape(x.shape)]
        scale = grad.reshape(kept_shape(x._spec.shape, axes)).movedim(axes, -1)
        return [_cofactors(x.movedim(axes, -1), scale).movedim(-1, axes)]

    return record("prod", out, [input], rule, [input])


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
    out = reduce_formula(label, op, cast_to(bool_), [x], reduced_axes(label, dim, x.ndim), keepdim)
    return out.to(uint8) if x.dtype is uint8 else out


@reduction
def any(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether any element over `dim` is not zero."""
    return _truth("any", "max", input, dim, keepdim)


@reduction
def all(input: Tensor, dim: Dims = None, keepdim: bool = False) -> Tensor:
    """Whether no element over `dim` is zero."""
    return _truth("all", "min", input, dim, keepdim)


@reduction
def count_nonzero(input: Tensor, dim: Dims = None) -> Tensor:
    """How many elements over `dim` are not zero."""
    axes = reduced_axes("count_nonzero", dim, input.ndim)
    return reduce_formula("count_nonzero", "add", cast(cast_to(bool_), int64), [input], axes, False)
