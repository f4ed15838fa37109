"""Reductions over dimensions."""

from __future__ import annotations

import math
from collections.abc import Sequence
from functools import lru_cache
from typing import Any

from gradloom.graph.dtypes import DType, bool_, int64, uint8
from gradloom.graph.expr import Expr
from gradloom.graph.scalar import cast
from gradloom.graph.spec import Shape, ShapeError, Spec, broadcast, broadcast_shapes, reshaped
from gradloom.kernels.reduce import lower_reduce
from gradloom.tensor.batching import aligned, live_levels
from gradloom.tensor.core import DTypeError, Tensor, axis_of, method
from gradloom.tensor.dispatch import launch
from gradloom.tensor.mode import mode
from gradloom.tensor.ops.conversion import checked_type
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.views import integers
from gradloom.tensor.ops.writes import ViewOp, cast_to, filled
from gradloom.tensor.primitive import Grads, LinearOp, Needs, Primitive, record

__all__ = ["all", "any", "count_nonzero", "mean", "nanmean", "nansum", "prod", "sum"]

Dims = int | Sequence[int] | None


def reduced_axes(op: str, dim: Dims, rank: int) -> Shape:
    """The sorted axes that `dim` names. None and an empty list name them all."""
    if type(dim) is int and -rank <= dim < rank:
        return (dim % rank,)
    if dim is None or not (dims := integers(op, (dim,))):
        return tuple(range(rank))
    axes = sorted(axis_of(op, each, rank) for each in dims)
    if len(set(axes)) < len(axes):
        raise ShapeError(f"{op}: expected each dimension at most once, got {list(dims)}")
    return tuple(axes) if rank else ()


def _given(op: str, dtype: Any) -> DType | None:
    return None if dtype is None else checked_type(op, dtype)


def kept_shape(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else size for axis, size in enumerate(shape))


class Reduce(Primitive):
    """`formula` of the broadcast operands, reduced over `axes` with "add", "mul", "max" or "min".

    `formula` ends in a cast, whose type is that of the result. It has no derivatives of its own.
    """

    lowering = lower_reduce

    def __init__(
        self, label: str, op: str, formula: Expr, axes: Shape, keepdim: bool, *operands: Spec
    ) -> None:
        self.label, self.attributes, self.axes = label, (formula, op, axes), axes
        self.shape = broadcast_shapes(label, [spec.shape for spec in operands])
        self.kept = kept_shape(self.shape, axes)
        remaining = tuple(size for axis, size in enumerate(self.shape) if axis not in axes)
        self.launched = (operands[0].like(remaining, formula.attribute),)
        # The kernel's result has no reduced axes. This one may differ by axes of size 1.
        self.spec = operands[0].like(self.kept if keepdim else remaining, formula.attribute)

    def forward(self, *operands: Any) -> Tensor:
        (out,) = launch(self.label, lower_reduce, self.attributes, operands, self.launched)
        out._spec = self.spec
        return out

    def batch(self, *operands: Any) -> Tensor:
        (formula, op, _), axes = self.attributes, tuple(axis + 1 for axis in self.axes)
        widened = [aligned(x, len(self.shape)) for x in operands]
        out = reduce_formula(self.label, op, formula, widened, axes, False)
        return out.view(len(out), *self.spec.shape)

    def total(self, terms: Tensor) -> Tensor:
        """The sum of `terms` over the same axes, as a forward derivative takes it."""
        return sum(terms, self.axes).view(self.spec.shape)


_reduce = lru_cache(maxsize=4096)(Reduce)


def reduce_formula(
    label: str, op: str, formula: Expr, operands: Sequence[Tensor], axes: Shape, keepdim: bool
) -> Tensor:
    """A `Reduce`, without history."""
    return _reduce(label, op, formula, axes, keepdim, *[x._spec for x in operands]).run(*operands)


class _Sum(Reduce, LinearOp):
    def __init__(self, x: Spec, axes: Shape, dtype: DType, shape: Shape | bool) -> None:
        """`shape` is that of the result, or whether to keep the summed axes."""
        super().__init__("sum", "add", cast_to(dtype), axes, shape is True, x)
        if not isinstance(shape, bool):
            self.spec = self.spec.like(shape)

    def apply(self, x: Tensor) -> Tensor:
        out = self.run(x) if live_levels else self.forward(x)
        return record(self, out, (x,), ()) if mode.grad_enabled else out

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        return (_spread(grad._spec, self.axes, self.shape).apply(grad),)


class _Spread(ViewOp):
    """A sum's result, repeated along the `axes` of `shape` that were summed."""

    label = "expand"

    def __init__(self, total: Spec, axes: Shape, shape: Shape) -> None:
        self.old, self.axes = total.shape, axes
        self.spec = broadcast(reshaped(total, kept_shape(shape, axes)), shape)  # type: ignore[arg-type]

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        if self.spec.numel == math.prod(self.old):
            return (grad.reshape(self.old),)
        return (_sum(grad._spec, self.axes, grad._spec.dtype, self.old).apply(grad),)

    def jvp(self, tangents: Grads) -> Tensor:
        return _spread(tangents[0]._spec, self.axes, self.spec.shape).apply(tangents[0])


_sum, _spread = lru_cache(maxsize=4096)(_Sum), lru_cache(maxsize=4096)(_Spread)


@method
def sum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The sum over `dim`, added up in at least float32. Integers and booleans give int64."""
    spec = input._spec
    dtype = _given("sum", dtype) or (spec.dtype if spec.dtype.is_inexact else int64)
    return _sum(spec, reduced_axes("sum", dim, len(spec.shape)), dtype, bool(keepdim)).apply(input)


@method
def mean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The average over `dim`, added up in at least float32."""
    dtype = _given("mean", dtype) or input.dtype
    if not dtype.is_inexact:
        raise DTypeError(f"mean: expected a floating type, got {dtype}")
    count = math.prod(input._spec.shape[axis] for axis in reduced_axes("mean", dim, input.ndim))
    return (sum(input, dim, keepdim, dtype=dtype.compute) / count).to(dtype)


@method
def nansum(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """`sum` with NaN as 0."""
    return sum(input.masked_fill(input.isnan(), 0), dim, keepdim, dtype=dtype)


@method
def nanmean(
    input: Tensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """`mean` of the elements that are not NaN."""
    dtype = _given("nanmean", dtype) or input.dtype
    if not dtype.is_inexact:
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


class _Product(Reduce):
    def save(self, needs: Needs, output: Tensor, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs

    def _slopes(self, scale: Tensor, x: Tensor) -> Tensor:
        x, axes = x.to(self.spec.dtype.compute), self.axes
        if len(axes) == x.ndim:
            return _cofactors(x.flatten(), scale.reshape(1)).reshape(x.shape)
        scale = scale.reshape(self.kept).movedim(axes, -1)
        return _cofactors(x.movedim(axes, -1), scale).movedim(-1, axes)

    def vjp(self, grad: Tensor, needs: Needs, x: Tensor) -> Grads:
        return [self._slopes(grad, x)]

    def jvp(self, tangents: Grads, x: Tensor) -> Tensor:
        return self.total(tangents[0] * self._slopes(filled(self.spec, 1), x))


@method
def prod(
    input: Tensor, dim: int | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The product along `dim`, or of all elements. Integers and booleans give int64."""
    axes = reduced_axes(
        "prod", None if dim is None else axis_of("prod", dim, input.ndim), input.ndim
    )
    dtype = _given("prod", dtype) or (input.dtype if input.dtype.is_inexact else int64)
    if dtype.is_complex:
        rows = input.flatten() if len(axes) == input.ndim else input.movedim(axes, -1)
        rows = cat([rows.new_ones(*rows.shape[:-1], 1), rows], -1)
        total = rows.cumprod(-1, dtype=dtype)[..., -1].clone()
        return total.view(kept_shape(input.shape, axes)) if keepdim else total
    return _Product("prod", "mul", cast_to(dtype), axes, keepdim, input._spec).apply(input)


@lru_cache(maxsize=4096)
def _sum_to(spec: Spec, shape: Shape) -> _Sum | None:
    if broadcast_shapes("sum_to_size", [shape, has := spec.shape]) != has:
        raise ShapeError(f"sum_to_size: {list(shape)} does not broadcast to {list(has)}")
    padded = (1,) * (len(has) - len(shape)) + shape
    axes = tuple(axis for axis, (want, now) in enumerate(zip(padded, has)) if want != now)
    return _Sum(spec, axes, spec.dtype, shape) if axes else None


@method
def sum_to_size(self: Tensor, *size: Any) -> Tensor:
    """Undo a broadcast from `size`."""
    op = _sum_to(self._spec, shape := integers("sum_to_size", size))
    return self.view(shape) if op is None else op.apply(self)


def _truth(label: str, op: str, x: Tensor, dim: Dims, keepdim: bool) -> Tensor:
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
    axes = reduced_axes("count_nonzero", dim, input.ndim)
    return reduce_formula("count_nonzero", "add", cast(cast_to(bool_), int64), [input], axes, False)
