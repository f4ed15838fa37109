"""Ops that change how a tensor is seen, and copy nothing unless they say so."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from itertools import chain
from math import prod
from typing import Any

from gradloom.graph.formats import contiguous_format, memory_format
from gradloom.graph.spec import Shape, ShapeError, Spec, broadcast, reshaped
from gradloom.tensor.autograd.graph import record
from gradloom.tensor.core import Tensor, axis_of, method
from gradloom.tensor.ops.limits import MAX_COUNT
from gradloom.tensor.ops.writes import converted, filled, make_view, write

__all__ = [
    "broadcast_to",
    "flatten",
    "movedim",
    "narrow",
    "permute",
    "reshape",
    "select",
    "squeeze",
    "t",
    "transpose",
    "unflatten",
    "unsqueeze",
]


def integers(op: str, values: Sequence[Any]) -> Shape:
    """Sizes or dimensions, given one by one or as one sequence."""
    if len(values) == 1 and isinstance(values[0], tuple | list):
        values = values[0]
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{op}: expected integers, got {values!r}") from None


def as_view(label: str, x: Tensor, spec: Spec, shift: int, undo: Callable[..., Tensor]) -> Tensor:
    """A view of `x` whose gradient is `undo(grad)`."""
    view = make_view(x, spec, x._offset + shift)
    return record(label, view, (x,), lambda grad, needs: (undo(grad),))


def part_of(label: str, x: Tensor, pick: Callable[[Spec], tuple[Spec, int]]) -> Tensor:
    """The view of some elements of `x`. `pick` gives its spec and shift for any spec like `x`'s."""
    whole = x._spec

    def undo(grad: Tensor) -> Tensor:
        zeros = filled(whole.packed(grad.dtype), 0)
        write(f"{label}_backward", part_of(label, zeros, pick), grad)
        return zeros

    return as_view(label, x, *pick(whole), undo)


def _inferred(op: str, shape: Shape, x: Tensor) -> Shape:
    count, full = x.numel(), shape
    if shape.count(-1) == 1 and (known := -prod(shape)):
        full = tuple(count // known if size == -1 else size for size in shape)
    if prod(full) != count or min(full, default=0) < 0:
        raise ShapeError(f"{op}: cannot see {list(x.shape)}, of {count} elements, as {list(shape)}")
    return full


@method
def view(self: Tensor, *shape: Any) -> Tensor:
    old = self._spec.shape
    spec = reshaped(self._spec, new := _inferred("view", integers("view", shape), self))
    if spec is None:
        raise ShapeError(
            f"view: strides {self.stride()} cannot see {list(old)} as {list(new)}; use reshape()"
        )
    return as_view("view", self, spec, 0, lambda grad: reshape(grad, old))


@method
def reshape(input: Tensor, *sizes: Any, shape: Any = None) -> Tensor:
    """A view where the strides allow one, and otherwise a copy."""
    old = input._spec.shape
    new = _inferred("reshape", integers("reshape", sizes if shape is None else (shape,)), input)
    if (spec := reshaped(input._spec, new)) is None:
        input, spec = contiguous(input), input._spec.like(new)
    return as_view("view", input, spec, 0, lambda grad: reshape(grad, old))


@method
def contiguous(self: Tensor, memory_format: memory_format = contiguous_format) -> Tensor:
    if memory_format is not contiguous_format:
        return self.to(memory_format=memory_format)
    return self if self._spec.is_contiguous else converted("contiguous", self, self._spec.like())


@method
def view_as(self: Tensor, other: Tensor) -> Tensor:
    return view(self, other._spec.shape)


@method
def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    return reshape(self, other._spec.shape)


@method
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    shape = input._spec.shape
    first, last = (axis_of("flatten", dim, len(shape)) for dim in (start_dim, end_dim))
    if first > last:
        raise ShapeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    return reshape(input, (*shape[:first], prod(shape[first : last + 1]), *shape[last + 1 :]))


@method
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    shape, axis = input._spec.shape, axis_of("unflatten", dim, input.ndim, scalars=False)
    known = abs(prod(sizes))
    sizes = [shape[axis] // known if size == -1 and known else size for size in sizes]
    if prod(sizes) != shape[axis]:
        raise ShapeError(f"unflatten: expected sizes with product {shape[axis]}, got {sizes}")
    return view(input, (*shape[:axis], *sizes, *shape[axis + 1 :]))


@method
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    shape, axis = input._spec.shape, axis_of("unsqueeze", dim, input.ndim + 1)
    return view(input, (*shape[:axis], 1, *shape[axis:]))


@method
def squeeze(input: Tensor, dim: int | Sequence[int] | None = None, *more: int) -> Tensor:
    dims = range(input.ndim) if dim is None else integers("squeeze", (dim, *more))
    axes = {axis_of("squeeze", each, input.ndim) for each in dims}
    return view(input, [n for a, n in enumerate(input._spec.shape) if n != 1 or a not in axes])


@method
def permute(input: Tensor, *order: Any, dims: Any = None) -> Tensor:
    spec = input._spec
    given = integers("permute", order if dims is None else (dims,))
    axes = [axis_of("permute", dim, len(spec.shape)) for dim in given]
    if sorted(axes) != list(range(len(spec.shape))):
        raise ShapeError(
            f"permute: expected each of {len(spec.shape)} dimensions once, got {given}"
        )
    moved = spec.viewed([spec.shape[a] for a in axes], [spec.strides[a] for a in axes])
    return as_view(
        "permute", input, moved, 0, lambda grad: permute(grad, [*map(axes.index, sorted(axes))])
    )


@method
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    spec = input._spec
    a, b = axis_of("transpose", dim0, len(spec.shape)), axis_of("transpose", dim1, len(spec.shape))
    shape, strides = list(spec.shape), list(spec.strides)
    if a != b:
        shape[a], shape[b], strides[a], strides[b] = shape[b], shape[a], strides[b], strides[a]
    swapped = spec.viewed(shape, strides)
    return as_view("transpose", input, swapped, 0, lambda grad: transpose(grad, a, b))


method(transpose, "swapaxes", "swapdims")


@method
def t(input: Tensor) -> Tensor:
    if input.ndim > 2:
        raise ShapeError(f"t: expected at most 2 dimensions, got shape {list(input.shape)}")
    return transpose(input, 0, -1)


@method
def movedim(input: Tensor, source: Any, destination: Any) -> Tensor:
    sources, places = (
        [axis_of("movedim", dim, input.ndim) for dim in integers("movedim", (dims,))]
        for dims in (source, destination)
    )
    if not len(set(sources)) == len(set(places)) == len(sources) == len(places):
        raise ShapeError(
            f"movedim: expected matching, distinct dimensions, got {source} and {destination}"
        )
    rest = (axis for axis in range(input.ndim) if axis not in sources)
    moved = dict(zip(places, sources))
    return permute(input, [moved[a] if a in moved else next(rest) for a in range(input.ndim)])


@method
def expand(self: Tensor, *sizes: Any) -> Tensor:
    old, wanted = self._spec.shape, integers("expand", sizes)
    new = len(wanted) - len(old)
    shape = (*wanted[:new], *(has if to == -1 else to for has, to in zip(old, wanted[new:])))
    if (
        new < 0
        or min(shape, default=0) < 0
        or any(n not in (1, to) for n, to in zip(old, shape[new:]))
    ):
        raise ShapeError(f"expand: cannot broadcast {list(old)} to {list(wanted)}")
    return as_view("expand", self, broadcast(self._spec, shape), 0, lambda grad: grad)


@method
def expand_as(self: Tensor, other: Tensor) -> Tensor:
    return expand(self, other._spec.shape)


@method
def broadcast_to(input: Tensor, shape: Sequence[int]) -> Tensor:
    return expand(input, shape)


def narrowed(spec: Spec, axis: int, start: int, length: int) -> tuple[Spec, int]:
    shape = (*spec.shape[:axis], length, *spec.shape[axis + 1 :])
    return spec.viewed(shape, spec.strides), start * spec.strides[axis] if length else 0


def selected(spec: Spec, axis: int, index: int) -> tuple[Spec, int]:
    shape, strides = (values[:axis] + values[axis + 1 :] for values in (spec.shape, spec.strides))
    return spec.viewed(shape, strides), index * spec.strides[axis]


def position_in(op: str, index: int, axis: int, size: int) -> int:
    if not -size <= index < size:
        raise IndexError(f"{op}: index {index} is out of range for dimension {axis} of size {size}")
    return index % size


@method
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    axis = axis_of("narrow", dim, input.ndim, scalars=False)
    size, (start, length) = input._spec.shape[axis], integers("narrow", (start, length))
    first = start + size if start < 0 else start
    if first < 0 or length < 0 or first + length > size:
        raise IndexError(f"narrow: {length} elements from {start} do not fit in a size of {size}")
    return part_of("narrow", input, lambda spec: narrowed(spec, axis, first, length))


@method
def select(input: Tensor, dim: int, index: int) -> Tensor:
    axis = axis_of("select", dim, input.ndim, scalars=False)
    at = position_in("select", operator.index(index), axis, input._spec.shape[axis])
    return part_of("select", input, lambda spec: selected(spec, axis, at))


@method
def __iter__(self: Tensor) -> Iterator[Tensor]:
    if not self.ndim:
        raise TypeError("iter: expected a tensor with at least one dimension, got a scalar")
    runs = self.split(MAX_COUNT) if len(self) > MAX_COUNT else [self]
    return chain.from_iterable(run.unbind(0) for run in runs)


Tensor.T = property(lambda self: permute(self, [*reversed(range(self.ndim))]))  # type: ignore[attr-defined]
Tensor.mT = property(lambda self: transpose(self, -2, -1))  # type: ignore[attr-defined]
