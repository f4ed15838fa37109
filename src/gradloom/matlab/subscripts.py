"""Subscripts that count from 0 as Python's do, and select as MATLAB's do.

No dimension is dropped, each subscript selects along its own dimension, and a lone subscript runs
through the elements in column-major order.
"""

from __future__ import annotations

from math import prod
from typing import Any

import numpy as np

import gradloom as gl
from gradloom.graph.spec import ShapeError
from gradloom.matlab.formats import padded, size_text, trimmed
from gradloom.tensor.compile.varying import derived, layout, uploaded
from gradloom.tensor.core import Tensor


def column_major(tensor: Tensor, shape: tuple[int, ...]) -> Tensor:
    """MATLAB's `reshape`."""
    flipped = tensor.permute(tuple(range(tensor.ndim))[::-1]).reshape(shape[::-1])
    return flipped.permute(tuple(range(len(shape)))[::-1])


def _selector(part: Any, size: int, tensor: Tensor) -> slice | Tensor:
    """A forward slice, or the positions as a vector."""
    if isinstance(part, slice):
        span = range(*part.indices(size))
        if span.step > 0:
            return slice(span.start, span.stop, span.step)
        part = span
    if isinstance(part, Tensor) and part.dtype is not gl.bool:
        given = column_major(part.detach(), (part.numel(),)).to(device=tensor.device)
        # A fraction is sent out of range, which the lookup refuses.
        return gl.where(given == given.floor(), given + size * (given < 0), size).long()
    found = derived(_positions, part, size)
    if type(found) is np.ndarray and found.size == 1:
        return slice(found.item(), found.item() + 1)
    return uploaded(found, found.shape, gl.int64, tensor.device)


def _positions(part: Any, size: int) -> np.ndarray:
    found = np.asarray(part).ravel(order="F")
    if found.dtype.kind == "b":
        if found.size != size:
            raise IndexError(f"subscript: expected a mask of {size} elements, got {found.size}")
        found = np.flatnonzero(found)
    if found.dtype.kind not in "iuf" or (found % 1 != 0).any():
        raise IndexError(f"subscript: expected whole numbers, a slice or a mask, got {part!r}")
    if (outside := found[(found < -size) | (found >= size)]).size:
        raise IndexError(
            f"subscript: expected a position below {size}, counted from 0, got {outside[0]}"
        )
    return np.where(found < 0, found + size, found).astype(np.int64)


def _folded(tensor: Tensor, parts: list[Any]) -> tuple[Tensor, list[slice | Tensor]]:
    """`tensor` with a dimension for each subscript: the last takes all that remain."""
    for place, part in enumerate(parts):
        if part is Ellipsis:
            rest = [slice(None)] * (tensor.ndim - len(parts) + 1)
            parts = [*parts[:place], *rest, *parts[place + 1 :]]
            break
    if not parts:
        raise IndexError("subscript: expected at least one subscript, got none")
    if (count := len(parts)) != tensor.ndim:
        shape = padded(tensor.shape, count)
        tensor = column_major(tensor, (*shape[: count - 1], prod(shape[count - 1 :])))
    return tensor, [_selector(part, size, tensor) for part, size in zip(parts, tensor.shape)]


def _selected(tensor: Tensor, selectors: list[slice | Tensor]) -> Tensor:
    tensor = tensor[tuple(each if isinstance(each, slice) else slice(None) for each in selectors)]
    for axis, each in enumerate(selectors):
        if isinstance(each, Tensor):
            tensor = tensor.index_select(axis, each)
    return tensor


def read(tensor: Tensor, parts: list[Any]) -> tuple[Tensor, bool]:
    """The selection, and whether its dimensions are still those of `tensor`."""
    result = _selected(*_folded(tensor, parts))
    if result.ndim > 1:
        return result, result.ndim >= tensor.ndim
    (part,), shape = parts, trimmed(tensor.shape)
    everything = isinstance(part, slice) and part == slice(None)
    given = (1, -1) if isinstance(part, slice) else trimmed(layout(np.shape, part))
    is_mask = getattr(part, "dtype", None) in (gl.bool, np.dtype(bool))
    if everything or (is_mask and shape[0] != 1):
        return result.reshape(result.numel(), 1), False
    if len(shape) == len(given) == 2 and 1 in shape and 1 in given:
        return result.reshape((1, result.numel()) if shape[0] == 1 else (result.numel(), 1)), False
    return result[None] if -1 in given or is_mask else column_major(result, given), False


def written(tensor: Tensor, parts: list[Any], value: Tensor) -> Tensor:
    """A copy of `tensor` with `value` in the selected places."""
    mask = parts[0] if len(parts) == value.numel() == 1 else None
    if isinstance(mask, Tensor) and mask.dtype is gl.bool and mask.shape == tensor.shape:
        # No size depends on the mask, so this can be accelerated.
        return gl.where(mask.to(device=tensor.device), value.reshape(()), tensor)
    folded, selectors = _folded(tensor, parts)
    shape = tuple(
        len(range(size)[each]) if isinstance(each, slice) else len(each)
        for each, size in zip(selectors, folded.shape)
    )
    if value.numel() == 1:
        value = value.reshape(()).expand(shape)
    elif value.numel() == prod(shape) and (
        len(shape) == 1 or [n for n in value.shape if n != 1] == [n for n in shape if n != 1]
    ):
        value = column_major(value, shape)
    else:
        raise ShapeError(
            f"assignment: expected a scalar or a {size_text(trimmed(shape))} array, "
            f"got {size_text(value.shape)}"
        )
    if not all(isinstance(each, slice) for each in selectors):
        selectors = [
            (gl.arange(size, device=tensor.device)[each] if isinstance(each, slice) else each)[
                (..., *[None] * (len(shape) - 1 - axis))
            ]
            for axis, (each, size) in enumerate(zip(selectors, folded.shape))
        ]
    result = folded.clone()
    result[tuple(selectors)] = value
    return result if result.ndim == tensor.ndim else column_major(result, tuple(tensor.shape))
