"""`x[...]` and `x[...] = value`."""

from __future__ import annotations

import operator
from typing import Any

from gradloom.graph.spec import Spec
from gradloom.tensor.core import Tensor, method
from gradloom.tensor.ops.views import part_of, position_in


def _pick(spec: Spec, index: tuple[Any, ...]) -> tuple[Spec, int]:
    named = sum(item is not None and item is not ... for item in index)
    if named > len(spec.shape):
        raise IndexError(f"index: got {named} indices for a tensor of shape {list(spec.shape)}")
    if sum(item is ... for item in index) > 1:
        raise IndexError("index: expected at most one ellipsis")
    shape, strides, shift, axis = list[int](), list[int](), 0, 0
    for item in index:
        if item is None:
            shape.append(1)
            strides.append(spec.strides[axis] * spec.shape[axis] if axis < len(spec.shape) else 1)
        elif item is ...:
            skipped = slice(axis, axis := axis + len(spec.shape) - named)
            shape += spec.shape[skipped]
            strides += spec.strides[skipped]
        elif isinstance(item, slice):
            start, stop, step = item.indices(spec.shape[axis])
            if step < 0:
                raise ValueError(f"index: expected a positive step, got {step}; use flip()")
            shape.append(length := len(range(start, stop, step)))
            strides.append(spec.strides[axis] * (step if length > 1 else 1))
            shift += start * spec.strides[axis]
            axis += 1
        else:
            at = position_in("index", operator.index(item), axis, spec.shape[axis])
            shift += at * spec.strides[axis]
            axis += 1
    picked = spec.viewed((*shape, *spec.shape[axis:]), (*strides, *spec.strides[axis:]))
    return picked, 0 if 0 in picked.shape else shift


def basic_index(x: Tensor, index: tuple[Any, ...]) -> Tensor:
    """The view that integers, slices, None and an ellipsis pick."""
    return part_of("index", x, lambda spec: _pick(spec, index))


@method
def __getitem__(self: Tensor, index: Any) -> Tensor:
    return basic_index(self, index if isinstance(index, tuple) else (index,))


@method
def __setitem__(self: Tensor, index: Any, value: Any) -> None:
    self[index].copy_(value)
