"""Ops that change how a tensor is seen, and copy nothing unless they say so."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache
from itertools import chain
from math import prod
from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.graph.formats import contiguous_format, memory_format
from gradloom.graph.spec import Shape, ShapeError, Spec, broadcast, reshaped
from gradloom.tensor.core import Tensor, axis_of, method, wrap
from gradloom.tensor.dispatch import cell_of
from gradloom.tensor.ops.limits import MAX_COUNT
from gradloom.tensor.ops.reinterpret import reinterpreted
from gradloom.tensor.ops.writes import ViewOp, converted, filled, make_view, write
from gradloom.tensor.overriding import disable_torch_function
from gradloom.tensor.primitive import ComposedOp, Grads, LinearOp, Needs, record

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
    if len(values) == 1 and isinstance(values[0], (tuple, list)):
        values = values[0]
    try:
        return tuple(map(operator.index, values))
    except TypeError:
        raise TypeError(f"{op}: expected integers, got {values!r}") from None


# From a spec and further arguments: the spec of a view, and how far in it starts.
Pick = Callable[..., tuple[Spec, int]]


class _Part(ViewOp):
    def __init__(self, label: str, whole: Spec, pick: Pick, *args: Any) -> None:
        self.label, self.whole, self.pick, self.args = label, whole, pick, args
        self.spec, self.shift = pick(whole, *args)

    def of(self, x: Tensor) -> Tensor:
        return part_of(self.label, x, self.pick, *self.args)

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        return (_AmongZeros(self).apply(grad),)

    def jvp(self, tangents: Grads) -> Tensor:
        return self.of(tangents[0])


class _AmongZeros(ComposedOp, LinearOp):
    """A part in its place, and zeros in the rest of the whole."""

    def __init__(self, part: _Part) -> None:
        self.label, self.part = part.backward_label, part

    def forward(self, x: Tensor) -> Tensor:
        zeros = filled(self.part.whole.packed(x.dtype), 0, x)
        write(self.label, self.part.of(zeros), x)
        return zeros

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        return (self.part.of(grad),)


_part = lru_cache(maxsize=4096)(_Part)


def part_of(label: str, x: Tensor, pick: Pick, *args: Any) -> Tensor:
    """The view of some elements of `x` that `pick(spec, *args)` describes. `args` are hashable."""
    return _part(label, x._spec, pick, *args).apply(x)


class _Reshape(ViewOp):
    label = "view"

    def __init__(self, old: Shape, spec: Spec) -> None:
        self.old, self.spec = old, spec

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        return (_reshaped(grad, self.old),)

    def jvp(self, tangents: Grads) -> Tensor:
        return _reshaped(tangents[0], self.spec.shape)


@lru_cache(maxsize=4096)
def _reshape(op: str, spec: Spec, shape: Shape) -> _Reshape | None:
    """None if it takes a copy."""
    count, full = spec.numel, shape
    if shape.count(-1) == 1 and (known := -prod(shape)):
        full = tuple(count // known if size == -1 else size for size in shape)
    if prod(full) != count or min(full, default=0) < 0:
        raise ShapeError(
            f"{op}: cannot see {list(spec.shape)}, of {count} elements, as {list(shape)}"
        )
    if (new := reshaped(spec, full)) is None and op == "view":
        raise ShapeError(
            f"view: strides {spec.strides} cannot see {list(spec.shape)} as {list(full)}; "
            "use reshape()"
        )
    return new and _Reshape(spec.shape, new)


def _reshaped(x: Tensor, shape: Shape, op: str = "reshape") -> Tensor:
    if (found := _reshape(op, x._spec, shape)) is None:
        return _reshaped(contiguous(x), shape)
    return found.apply(x)


@method
def view(self: Tensor, *shape: Any, size: Any = None, dtype: DType | None = None) -> Tensor:
    """The same elements, shared, in a shape that the strides allow. One size may be -1.

    Given a type instead, it is the same bytes, read as that type.
    """
    if dtype is not None or (len(shape) == 1 and type(shape[0]) is DType):
        return reinterpreted(self, dtype or shape[0])
    return _reshaped(self, integers("view", shape if size is None else (size,)), "view")


@method
def reshape(input: Tensor, *sizes: Any, shape: Any = None) -> Tensor:
    """A view where the strides allow one, and otherwise a copy."""
    return _reshaped(input, integers("reshape", sizes if shape is None else (shape,)))


@method
def contiguous(self: Tensor, memory_format: memory_format = contiguous_format) -> Tensor:
    """This tensor if its memory is laid out as `memory_format` says, or else a copy that is."""
    if memory_format is not contiguous_format:
        return self.to(memory_format=memory_format)
    return self if self._spec.is_contiguous else converted("contiguous", self, self._spec.like())


@method
def as_subclass(self: Tensor, cls: type[Tensor]) -> Tensor:
    """A view of everything, with its history, as an object of `cls`."""
    if not (isinstance(cls, type) and issubclass(cls, Tensor)):
        raise TypeError(f"as_subclass: expected a subclass of Tensor, got {cls!r}")
    spec = self._spec
    return record(_Reshape(spec.shape, spec), make_view(self, spec, self._offset, cls), (self,), ())


def _make_subclass(cls: type[Tensor], data: Tensor, require_grad: bool = False) -> Tensor:
    """A leaf of `cls` that shares the elements of `data`."""
    leaf = wrap(cell_of(data), data._spec, data._offset, cls)
    with disable_torch_function():
        return leaf.requires_grad_(require_grad)


method(staticmethod(_make_subclass), "_make_subclass")


@method
def view_as(self: Tensor, other: Tensor) -> Tensor:
    """`view(other.shape)`."""
    return view(self, other._spec.shape)


@method
def reshape_as(self: Tensor, other: Tensor) -> Tensor:
    """`reshape(other.shape)`."""
    return reshape(self, other._spec.shape)


@method
def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """`input` with the dimensions from `start_dim` to `end_dim`, both included, merged into one."""
    shape = input._spec.shape
    first, last = (axis_of("flatten", dim, len(shape)) for dim in (start_dim, end_dim))
    if first > last:
        raise ShapeError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    return reshape(input, (*shape[:first], prod(shape[first : last + 1]), *shape[last + 1 :]))


@method
def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """A view with `dim` split into dimensions of `sizes`, of which one may be -1."""
    shape, axis = input._spec.shape, axis_of("unflatten", dim, input.ndim, scalars=False)
    known = abs(prod(sizes))
    sizes = [shape[axis] // known if size == -1 and known else size for size in sizes]
    if prod(sizes) != shape[axis]:
        raise ShapeError(f"unflatten: expected sizes with product {shape[axis]}, got {sizes}")
    return view(input, (*shape[:axis], *sizes, *shape[axis + 1 :]))


@method
def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """A view with a new dimension of size 1 at `dim`."""
    shape, axis = input._spec.shape, axis_of("unsqueeze", dim, input.ndim + 1)
    return _reshaped(input, (*shape[:axis], 1, *shape[axis:]), "view")


@method
def squeeze(input: Tensor, dim: int | Sequence[int] | None = None, *more: int) -> Tensor:
    """A view without the dimensions of size 1: all of them, or those among `dim`."""
    dims = range(input.ndim) if dim is None else integers("squeeze", (dim, *more))
    axes = {axis_of("squeeze", each, input.ndim) for each in dims}
    return view(input, [n for a, n in enumerate(input._spec.shape) if n != 1 or a not in axes])


class _Permute(ViewOp):
    def __init__(self, label: str, spec: Spec, dims: Shape) -> None:
        rank = len(spec.shape)
        axes = tuple(axis_of(label, dim, rank) for dim in dims)
        if sorted(axes) != list(range(rank)):
            raise ShapeError(f"{label}: expected each of {rank} dimensions once, got {dims}")
        self.label, self.axes, self.inverse = label, axes, tuple(map(axes.index, range(rank)))
        self.spec = spec.viewed([spec.shape[a] for a in axes], [spec.strides[a] for a in axes])

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        return (_permute(self.label, grad._spec, self.inverse).apply(grad),)

    def jvp(self, tangents: Grads) -> Tensor:
        return permute(tangents[0], self.axes)


_permute = lru_cache(maxsize=4096)(_Permute)


@method
def permute(input: Tensor, *order: Any, dims: Any = None) -> Tensor:
    """A view whose dimension `i` is dimension `dims[i]` of `input`."""
    given = integers("permute", order if dims is None else (dims,))
    return _permute("permute", input._spec, given).apply(input)


@lru_cache(maxsize=4096)
def _transpose(spec: Spec, dim0: int, dim1: int) -> _Permute:
    rank = len(spec.shape)
    a, b = axis_of("transpose", dim0, rank), axis_of("transpose", dim1, rank)
    return _Permute("transpose", spec, tuple({a: b, b: a}.get(n, n) for n in range(rank)))


@method
def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """A view with the dimensions `dim0` and `dim1` swapped."""
    if type(dim0) is not int or type(dim1) is not int:
        dim0, dim1 = axis_of("transpose", dim0, input.ndim), axis_of("transpose", dim1, input.ndim)
    return _transpose(input._spec, dim0, dim1).apply(input)


method(transpose, "swapaxes", "swapdims")


@method
def t(input: Tensor) -> Tensor:
    """The transpose of a matrix, as a view. A vector or a scalar stays as it is."""
    if input.ndim > 2:
        raise ShapeError(f"t: expected at most 2 dimensions, got shape {list(input.shape)}")
    return transpose(input, 0, -1)


@method
def movedim(input: Tensor, source: Any, destination: Any) -> Tensor:
    """A view with the dimensions `source` at `destination`, and the others in their order."""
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


class _Expand(ViewOp):
    label = "expand"

    def __init__(self, spec: Spec, wanted: Shape) -> None:
        old = spec.shape
        new = len(wanted) - len(old)
        shape = (*wanted[:new], *(has if to == -1 else to for has, to in zip(old, wanted[new:])))
        if (
            new < 0
            or min(shape, default=0) < 0
            or any(n not in (1, to) for n, to in zip(old, shape[new:]))
        ):
            raise ShapeError(f"expand: cannot broadcast {list(old)} to {list(wanted)}")
        self.spec = broadcast(spec, shape)

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        return (grad,)

    def jvp(self, tangents: Grads) -> Tensor:
        return tangents[0]


_expand = lru_cache(maxsize=4096)(_Expand)


@method
def expand(self: Tensor, *sizes: Any, size: Any = None) -> Tensor:
    """A view that repeats dimensions of size 1 up to `sizes`, without copying. -1 keeps a size."""
    return _expand(self._spec, integers("expand", sizes if size is None else (size,))).apply(self)


@method
def expand_as(self: Tensor, other: Tensor) -> Tensor:
    """`expand(other.shape)`."""
    return expand(self, other._spec.shape)


@method
def broadcast_to(input: Tensor, shape: Sequence[int]) -> Tensor:
    """A view of `shape`, which repeats `input` along new dimensions and those of size 1."""
    return expand(input, shape)


@lru_cache(maxsize=4096)
def narrowed(spec: Spec, axis: int, start: int, length: int) -> tuple[Spec, int]:
    shape = (*spec.shape[:axis], length, *spec.shape[axis + 1 :])
    return spec.viewed(shape, spec.strides), start * spec.strides[axis] if length else 0


@lru_cache(maxsize=4096)
def selected(spec: Spec, axis: int, index: int) -> tuple[Spec, int]:
    shape, strides = (values[:axis] + values[axis + 1 :] for values in (spec.shape, spec.strides))
    return spec.viewed(shape, strides), index * spec.strides[axis]


def position_in(op: str, index: int, axis: int, size: int) -> int:
    if not -size <= index < size:
        raise IndexError(f"{op}: index {index} is out of range for dimension {axis} of size {size}")
    return index % size


@method
def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """A view of `length` elements from `start` along `dim`."""
    axis = axis_of("narrow", dim, input.ndim, scalars=False)
    size, (start, length) = input._spec.shape[axis], integers("narrow", (start, length))
    first = start + size if start < 0 else start
    if first < 0 or length < 0 or first + length > size:
        raise IndexError(f"narrow: {length} elements from {start} do not fit in a size of {size}")
    return part_of("narrow", input, narrowed, axis, first, length)


@method
def select(input: Tensor, dim: int, index: int) -> Tensor:
    """A view of position `index` along `dim`, without that dimension."""
    axis = axis_of("select", dim, input.ndim, scalars=False)
    at = position_in("select", operator.index(index), axis, input._spec.shape[axis])
    return part_of("select", input, selected, axis, at)


@method
def __iter__(self: Tensor) -> Iterator[Tensor]:
    """A view of each position along the first dimension."""
    if not self.ndim:
        raise TypeError("iter: expected a tensor with at least one dimension, got a scalar")
    runs = self.split(MAX_COUNT) if len(self) > MAX_COUNT else [self]
    return chain.from_iterable(run.unbind(0) for run in runs)


def _reversed_axes(self: Tensor) -> Tensor:
    """A view with the dimensions in reverse order."""
    return permute(self, [*reversed(range(self.ndim))])


def _matrix_transpose(self: Tensor) -> Tensor:
    """A view with the last two dimensions swapped: each matrix of a batch, transposed."""
    return transpose(self, -2, -1)


method(property(_reversed_axes), "T")
method(property(_matrix_transpose), "mT")
