"""Flips, repeats, windows, diagonals and grids."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

from gradloom.graph import scalar as s
from gradloom.graph.dtypes import int64
from gradloom.graph.spec import ShapeError, Spec, broadcast_shapes
from gradloom.kernels.pointwise import lower_flip
from gradloom.tensor.batching import require_unbatched, start_of
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.core import Tensor, axis_of, method, require_tensor
from gradloom.tensor.dispatch import constant, positions
from gradloom.tensor.ops.gathering import counting, put_slices, resized, take_slices
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.lookup import check_range, require_ids
from gradloom.tensor.ops.pointwise import Elementwise
from gradloom.tensor.ops.scans import cumsum
from gradloom.tensor.ops.sorting import searchsorted
from gradloom.tensor.ops.views import integers, part_of
from gradloom.tensor.ops.writes import ViewOp, base_of, filled, in_place, window, write
from gradloom.tensor.primitive import Grads, LinearOp, Needs

__all__ = [
    "as_strided",
    "broadcast_tensors",
    "diag",
    "diag_embed",
    "diagonal",
    "flip",
    "meshgrid",
    "repeat_interleave",
    "roll",
    "tile",
    "trace",
    "tril",
    "triu",
]


class _Flip(LinearOp):
    label, lowering = "flip", lower_flip

    def __init__(self, x: Spec, axes: Sequence[int]) -> None:
        self.attributes, self.specs = (tuple(sorted(axes)),), (x.like(),)

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        return [self.apply(grad)]

    def batch(self, x: Tensor) -> Tensor:
        return _Flip(x._spec, [axis + 1 for axis in self.attributes[0]]).run(x)


@method
def flip(input: Tensor, *axes: Any, dims: Any = None) -> Tensor:
    """A copy with the order along each of `dims` reversed."""
    given = integers("flip", axes if dims is None else (dims,))
    flipped = [axis_of("flip", dim, input.ndim) for dim in given]
    if len(set(flipped)) < len(flipped):
        raise ShapeError(f"flip: expected each dimension at most once, got {list(given)}")
    return _Flip(input._spec, flipped if input.ndim else ()).apply(input)


@method
def roll(input: Tensor, shifts: Any, dims: Any = None) -> Tensor:
    """Shift along `dims`; what leaves one end enters the other. Without `dims`, as if flattened."""
    if dims is None or not (dims := integers("roll", (dims,))):
        return roll(input.flatten(), shifts, 0).view(input.shape)
    if len(shifts := integers("roll", (shifts,))) != len(dims):
        raise ShapeError(f"roll: expected a shift for each of {list(dims)}, got {list(shifts)}")
    for shift, dim in zip(shifts, dims):
        size = input.shape[axis_of("roll", dim, input.ndim, scalars=False)]
        cut = -shift % max(size, 1)
        input = cat(input.split([cut, size - cut], dim)[::-1], dim)
    return input


@method
def repeat(self: Tensor, *repeats: Any) -> Tensor:
    """Copies side by side, so many along each dimension. Extra counts add leading dimensions."""
    counts = integers("repeat", repeats)
    if len(counts) < self.ndim or min(counts, default=0) < 0:
        raise ShapeError(
            f"repeat: expected at least {self.ndim} counts, none negative, got {list(counts)}"
        )
    pairs = list(zip(counts, (1,) * (len(counts) - self.ndim) + self._spec.shape))
    spread = self.view([*chain(*((1, size) for _, size in pairs))]).expand([*chain(*pairs)])
    return spread.contiguous().clone().view([count * size for count, size in pairs])


@method
def tile(input: Tensor, *counts: Any, dims: Any = None) -> Tensor:
    """`repeat`, where the counts of leading dimensions may be left out."""
    given = integers("tile", counts if dims is None else (dims,))
    return repeat(input, (1,) * (input.ndim - len(given)) + given)


@method
def repeat_interleave(
    input: Tensor, repeats: Any = None, dim: int | None = None, *, output_size: int | None = None
) -> Tensor:
    """Each slice along `dim`, `repeats` times in a row. `repeats` may give a count for each.

    Counts in a tensor compile only with `output_size`, their sum.
    """
    op = "repeat_interleave"
    if repeats is None:
        input, repeats = counting(input, input.numel()).to(input.dtype), input
    x = input.flatten() if dim is None else input
    axis = axis_of(op, dim or 0, x.ndim, scalars=False)
    shape, size = x._spec.shape, x.shape[axis]
    if not isinstance(repeats, Tensor):
        if repeats < 0 or output_size not in (None, size * repeats):
            raise ShapeError(f"{op}: cannot repeat {size} slices {repeats} times to {output_size}")
        spread = x.unsqueeze(axis + 1).expand(resized(shape, axis, size, repeats))
        return spread.contiguous().clone().view(resized(shape, axis, size * repeats))
    require_ids(op, repeats)
    if repeats._spec.shape not in ((), (1,), (size,)):
        raise ShapeError(f"{op}: expected 1 or {size} counts, got shape {list(repeats.shape)}")
    counts = repeats.expand(size)
    check_range(op, counts, 0, 2**31, what="count", error=ValueError)
    if output_size is None:
        refuse_replay(f"{op} has a result whose shape depends on the data; pass output_size")
        require_unbatched(op, counts, "counts that differ between examples need output_size")
        output_size = counts.sum().item()
    else:
        check_range(op, counts.sum(), output_size, output_size + 1, what="sum", error=ShapeError)
    if repeats.numel() == 1 and size and output_size % size == 0:
        return repeat_interleave(x, output_size // size, axis)
    ids = searchsorted(cumsum(counts, 0), counting(x, output_size), right=True)
    return take_slices(op, x, axis, ids)


class _Unfold(ViewOp):
    label = "unfold"

    def __init__(self, spec: Spec, axis: int, size: int, step: int) -> None:
        self.whole, self.window, stride = spec.shape, (axis, size, step), spec.strides[axis]
        self.count = (spec.shape[axis] - size) // step + 1
        self.spec = spec.viewed(
            (*resized(spec.shape, axis, self.count), size),
            (*resized(spec.strides, axis, stride * step if self.count > 1 else stride), stride),
        )

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        axis, size, step = self.window
        ids = counting(grad, self.count).unsqueeze(1) * step + counting(grad, size)
        zeros = constant(0, grad.dtype, grad.device).expand(self.whole)
        return [put_slices(self.backward_label, zeros, axis, ids, grad.movedim(-1, axis + 1), True)]

    def jvp(self, tangents: Grads) -> Tensor:
        return unfold(tangents[0], *self.window)


@method
def unfold(self: Tensor, dimension: int, size: int, step: int) -> Tensor:
    """A view of the windows of `size`, `step` apart. Each window lies along a new last axis."""
    spec, axis = self._spec, axis_of("unfold", dimension, self.ndim)
    if not self.ndim:
        return unfold(self.view(1), 0, size, step)[0]
    length = spec.shape[axis]
    if not 0 <= size <= length or step < 1:
        raise ShapeError(
            f"unfold: expected a size of at most {length} and a positive step, "
            f"got {size} and {step}"
        )
    return _Unfold(spec, axis, size, step).apply(self)


@method
def as_strided(input: Tensor, size: Any, stride: Any, storage_offset: int | None = None) -> Tensor:
    """A view with any shape and strides, within the dense `input` or what it is a view of."""
    shape, strides = integers("as_strided", (size,)), integers("as_strided", (stride,))
    shift = 0 if storage_offset is None else storage_offset - start_of(input.storage_offset())
    spec = input._spec.viewed(shape, strides)
    is_inside = input._spec.is_dense and 0 <= shift <= input.numel() - spec.span
    if not is_inside and (base := base_of(input)) is not None:
        input, shift = base, shift + input._offset - base._offset
    if (
        len(shape) != len(strides)
        or min(shift, 0, *shape, *strides) < 0
        or shift + spec.span > input.numel()
        or not input._spec.is_dense
    ):
        raise ShapeError(
            f"as_strided: expected a view within a dense input of {input.numel()} elements, got "
            f"shape {list(shape)}, strides {list(strides)} and an offset of {shift} into it"
        )
    return window(input, spec, shift)


def _triangle(op: str, x: Tensor, diagonal: int, keep: Elementwise) -> Tensor:
    if x.ndim < 2:
        raise ShapeError(f"{op}: expected at least 2 dimensions, got shape {list(x.shape)}")
    row, column = (positions(x.device, x._spec.shape[-2:], steps) for steps in ((1, 0), (0, 1)))
    return keep(x, row, column, constant(integers(op, (diagonal,))[0], int64, x.device))


_lower = Elementwise("tril", lambda x, i, j, k: s.where(j - i <= k, x, 0), exempt=[1, 2, 3])
_upper = Elementwise("triu", lambda x, i, j, k: s.where(j - i >= k, x, 0), exempt=[1, 2, 3])


@method
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero the elements `[..., i, j]` with `j - i > diagonal`."""
    return _triangle("tril", input, diagonal, _lower)


@method
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Zero the elements `[..., i, j]` with `j - i < diagonal`."""
    return _triangle("triu", input, diagonal, _upper)


in_place(tril)
in_place(triu)


def _diagonal(spec: Spec, offset: int, a: int, b: int) -> tuple[Spec, int]:
    others = [axis for axis in range(len(spec.shape)) if axis not in (a, b)]
    row, column = max(-offset, 0), max(offset, 0)
    length = max(min(spec.shape[a] - row, spec.shape[b] - column), 0)
    shape, strides = ([each[axis] for axis in others] for each in (spec.shape, spec.strides))
    down, across = spec.strides[a], spec.strides[b]
    picked = spec.viewed([*shape, length], [*strides, down + across])
    return picked, row * down + column * across if picked.numel else 0


@method
def diagonal(input: Tensor, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Tensor:
    """A view of the elements `[i, i + offset]` of `dim1` and `dim2`, as a new last dimension."""
    a, b = (axis_of("diagonal", dim, input.ndim, scalars=False) for dim in (dim1, dim2))
    if a == b:
        raise ShapeError(f"diagonal: expected two different dimensions, got {dim1} and {dim2}")
    return part_of("diagonal", input, _diagonal, *integers("diagonal", (offset,)), a, b)


@method
def diag_embed(input: Tensor, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """Square matrices of zeros with the last dimension of `input` on a diagonal."""
    side = input.shape[axis_of("diag_embed", -1, input.ndim, scalars=False)] + abs(offset)
    out = filled(input._spec.like((*input.shape[:-1], side, side)), 0, input)
    write("diag_embed", diagonal(out, offset, -2, -1), input)
    return out.movedim((-2, -1), (dim1, dim2))


@method
def diag(input: Tensor, diagonal: int = 0) -> Tensor:
    """The matrix with a vector on its diagonal, or a copy of a matrix's diagonal."""
    if input.ndim not in (1, 2):
        raise ShapeError(f"diag: expected a vector or a matrix, got shape {list(input.shape)}")
    return diag_embed(input, diagonal) if input.ndim == 1 else input.diagonal(diagonal).clone()


@method
def trace(input: Tensor) -> Tensor:
    """The sum of a matrix's diagonal."""
    if input.ndim != 2:
        raise ShapeError(f"trace: expected a matrix, got shape {list(input.shape)}")
    return diagonal(input).sum()


def broadcast_tensors(*tensors: Tensor) -> tuple[Tensor, ...]:
    """Views of the tensors, all expanded to one shape."""
    require_tensor("broadcast_tensors", *tensors)
    shape = broadcast_shapes("broadcast_tensors", [(), *(each._spec.shape for each in tensors)])
    return tuple(each.expand(shape) for each in tensors)


def meshgrid(*tensors: Any, indexing: str | None = None) -> tuple[Tensor, ...]:
    """Views in which vector `n` runs along dimension `n`. "xy" swaps the first two dimensions."""
    vectors = tensors[0] if len(tensors) == 1 and isinstance(tensors[0], Sequence) else tensors
    require_tensor("meshgrid", *vectors)
    if indexing not in (None, "ij", "xy"):
        raise ValueError(f"meshgrid: expected indexing 'ij' or 'xy', got {indexing!r}")
    if any(each.ndim > 1 for each in vectors):
        shapes = [list(each.shape) for each in vectors]
        raise ShapeError(f"meshgrid: expected scalars or vectors, got shapes {shapes}")
    rank = len(vectors)
    grids = broadcast_tensors(
        *(each.view(resized((1,) * rank, n, each.numel())) for n, each in enumerate(vectors))
    )
    return tuple(each.transpose(0, 1) for each in grids) if indexing == "xy" and rank > 1 else grids
