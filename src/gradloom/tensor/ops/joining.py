"""Joining tensors, and cutting one into views. Each is the other's gradient."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate, pairwise
from typing import Any

from gradloom.graph.dtypes import promote_types
from gradloom.graph.expr import argument
from gradloom.graph.scalar import cast, ceil_div
from gradloom.graph.spec import ShapeError, Spec
from gradloom.kernels.pointwise import lower_map
from gradloom.tensor.autograd.graph import record
from gradloom.tensor.core import Tensor, axis_of, method, require_tensor, wrap
from gradloom.tensor.dispatch import constant, empty, update
from gradloom.tensor.ops.limits import check_count
from gradloom.tensor.ops.views import integers, narrowed, selected
from gradloom.tensor.ops.writes import make_view

__all__ = [
    "cat",
    "chunk",
    "column_stack",
    "concat",
    "concatenate",
    "hstack",
    "split",
    "stack",
    "tensor_split",
    "unbind",
    "vstack",
]


def _listed(op: str, tensors: Sequence[Tensor]) -> list[Tensor]:
    if isinstance(tensors, Tensor):
        raise TypeError(f"{op}: expected a sequence of tensors, got one Tensor")
    if not (listed := list(tensors)):
        raise ValueError(f"{op}: expected at least one tensor")
    require_tensor(op, *listed)
    return listed


def cat(tensors: Sequence[Tensor], dim: int = 0, *, axis: int | None = None) -> Tensor:
    """Join tensors along a dimension that they already have."""
    given = _listed("cat", tensors)
    dtype = given[0].dtype
    for tensor in given:
        dtype = promote_types(dtype, tensor.dtype)
    # As in PyTorch, a tensor of shape [0] joins anything.
    parts = [tensor for tensor in given if tensor._spec.shape != (0,)] or given
    first = parts[0]._spec.shape
    axis = axis_of("cat", dim if axis is None else axis, len(first), scalars=False)
    for shape in (part._spec.shape for part in parts):
        if (
            len(shape) != len(first)
            or shape[:axis] + shape[axis + 1 :] != first[:axis] + first[axis + 1 :]
        ):
            raise ShapeError(
                f"cat: expected shapes that differ only in dimension {axis}, "
                f"got {list(first)} and {list(shape)}"
            )
    sizes = [part._spec.shape[axis] for part in parts]
    out = empty(parts[0]._spec.like((*first[:axis], sum(sizes), *first[axis + 1 :]), dtype))
    for part, start, size in zip(parts, accumulate(sizes, initial=0), sizes):
        target = wrap(out._cell, *narrowed(out._spec, axis, start, size))
        update("cat", lower_map, (cast(argument(0), dtype),), [part], [target])
    return record("cat", out, parts, lambda grad, needs: split(grad, sizes, axis))


def stack(tensors: Sequence[Tensor], dim: int = 0, *, axis: int | None = None) -> Tensor:
    """Join tensors of one shape along a new dimension."""
    parts = _listed("stack", tensors)
    for part in parts:
        if part._spec.shape != parts[0]._spec.shape:
            raise ShapeError(
                f"stack: expected equal shapes, got {list(parts[0].shape)} and {list(part.shape)}"
            )
    axis = axis_of("stack", dim if axis is None else axis, parts[0].ndim + 1)
    return cat([part.unsqueeze(axis) for part in parts], axis)


concat = cat


def concatenate(tensors: Sequence[Tensor], axis: int = 0, *, dim: int | None = None) -> Tensor:
    """`cat`, with NumPy's name for the dimension."""
    return cat(tensors, axis if dim is None else dim)


def hstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the second dimension, or vectors end to end."""
    parts = [part if part.ndim else part.view(1) for part in _listed("hstack", tensors)]
    return cat(parts, min(parts[0].ndim - 1, 1))


def vstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the first dimension. A vector is a row."""
    return cat([x if x.ndim > 1 else x.view(1, x.numel()) for x in _listed("vstack", tensors)])


def column_stack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the second dimension. A vector is a column."""
    parts = _listed("column_stack", tensors)
    return cat([x if x.ndim > 1 else x.view(x.numel(), 1) for x in parts], 1)


def _pieces(label: str, x: Tensor, cuts: list[tuple[Spec, int]], join: Any, axis: int) -> Any:
    """Views that share one gradient rule, so that backward builds the whole gradient once."""
    specs = [spec for spec, _ in cuts]

    def rule(grads: list[Any], needs: Any) -> list[Tensor]:
        zero = constant(0, specs[0].dtype, specs[0].device)
        return [
            join([zero.expand(s.shape) if g is None else g for g, s in zip(grads, specs)], axis)
        ]

    views = [make_view(x, spec, x._offset + shift) for spec, shift in cuts]
    return tuple(record(label, views, [x], rule))


@method
def split(
    tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0
) -> tuple[Tensor, ...]:
    """Views of one size, the last perhaps smaller, or of the sizes listed."""
    axis = axis_of("split", dim, tensor.ndim, scalars=False)
    total, sizes = tensor._spec.shape[axis], integers("split", (split_size_or_sections,))
    if not isinstance(split_size_or_sections, tuple | list):
        if sizes[0] < (1 if total else 0):
            raise ShapeError(f"split: expected a positive size, got {sizes[0]}")
        check_count("split", "pieces", ceil_div(total, sizes[0] or 1))
        sizes = tuple(min(sizes[0], total - at) for at in range(0, total, sizes[0] or 1)) or (0,)
    if sum(sizes) != total or min(sizes, default=0) < 0:
        raise ShapeError(f"split: expected sizes that add up to {total}, got {list(sizes)}")
    starts = accumulate(sizes, initial=0)
    cuts = [narrowed(tensor._spec, axis, start, size) for start, size in zip(starts, sizes)]
    return _pieces("split", tensor, cuts, cat, axis)


@method
def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    if chunks < 1:
        raise ShapeError(f"chunk: expected a positive count, got {chunks}")
    total = input._spec.shape[axis_of("chunk", dim, input.ndim, scalars=False)]
    size = ceil_div(total, chunks)
    check_count("chunk", "pieces", ceil_div(total, size) if size else chunks)
    return split(input, size or [0] * chunks, dim)


@method
def tensor_split(
    input: Tensor, indices_or_sections: int | Sequence[int], dim: int = 0
) -> tuple[Tensor, ...]:
    """That many views of nearly equal size, or views cut at the ascending indices listed."""
    total = input._spec.shape[axis_of("tensor_split", dim, input.ndim, scalars=False)]
    if isinstance(indices_or_sections, Sequence):
        cuts = [0, *(slice(at).indices(total)[1] for at in indices_or_sections), total]
        return split(input, [stop - start for start, stop in pairwise(cuts)], dim)
    if (count := indices_or_sections) < 1:
        raise ShapeError(f"tensor_split: expected a positive count, got {count}")
    check_count("tensor_split", "pieces", count)
    return split(input, [total // count + (n < total % count) for n in range(count)], dim)


@method
def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    axis = axis_of("unbind", dim, input.ndim, scalars=False)
    check_count("unbind", "pieces", input._spec.shape[axis])
    cuts = [selected(input._spec, axis, index) for index in range(input._spec.shape[axis])]
    return _pieces("unbind", input, cuts, stack, axis)
