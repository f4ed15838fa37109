"""Shapes and strides."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from functools import lru_cache
from math import prod
from operator import ge, mul
from typing import NamedTuple

from gradloom.graph.device import Device
from gradloom.graph.dtypes import DType, complex_types

Shape = tuple[int, ...]
# One logical axis as nested (size, stride) runs, outermost first. A plain axis has one run; axes
# that were merged without being adjacent in memory have several.
Runs = tuple[tuple[int, int], ...]


class Spec(NamedTuple):
    """All that a kernel needs to know of a tensor, short of where it starts."""

    device: Device
    dtype: DType
    shape: Shape
    strides: Shape

    @property
    def numel(self) -> int:
        return prod(self.shape)

    @property
    def span(self) -> int:
        """The number of elements from the first to the last, gaps included."""
        _, _, shape, strides = self
        return 0 if 0 in shape else 1 + sum(map(mul, shape, strides)) - sum(strides)

    @property
    def is_contiguous(self) -> bool:
        return _is_contiguous(self.shape, self.strides)

    @property
    def is_dense(self) -> bool:
        """Whether the elements fill their span exactly, in any axis order."""
        return _is_dense(self.shape, self.strides)

    @property
    def overlaps_itself(self) -> bool:
        reach = 1
        for stride, size in sorted(zip(self.strides, self.shape)):
            if size > 1 and stride < reach:
                return 0 not in self.shape
            reach += (size - 1) * stride
        return False

    def viewed(self, shape: Iterable[int], strides: Iterable[int]) -> Spec:
        return Spec(self.device, self.dtype, tuple(shape), tuple(strides))

    def like(self, shape: Shape | None = None, dtype: DType | None = None) -> Spec:
        """A contiguous spec on the same device."""
        return dense(self.device, dtype or self.dtype, self.shape if shape is None else shape)

    def packed(self, dtype: DType | None = None) -> Spec:
        """A dense spec with the same shape and the same order of axes in memory."""
        return dense(self.device, dtype or self.dtype, self.shape, memory_order(self.strides))


def _is_packed(runs: Iterable[tuple[int, int]]) -> bool:
    (_, stride), *rest = coalesce(runs)
    return stride == 1 and not rest


@lru_cache(maxsize=4096)
def _is_contiguous(shape: Shape, strides: Shape) -> bool:
    return 0 in shape or _is_packed(zip(shape, strides))


@lru_cache(maxsize=4096)
def _is_dense(shape: Shape, strides: Shape) -> bool:
    return 0 in shape or _is_packed((shape[a], strides[a]) for a in memory_order(strides))


@lru_cache(maxsize=4096)
def dense_size(spec: Spec) -> int | None:
    """The size of the buffer that `spec` fills exactly, or None if it has gaps or repeats."""
    return spec.numel if spec.is_dense else None


@lru_cache(maxsize=4096)
def dense(device: Device, dtype: DType, shape: Shape, order: Shape | None = None) -> Spec:
    """A spec without gaps. `order` lists the axes from outermost to innermost in memory."""
    if dtype.is_complex:
        # Nearly every new tensor gets its spec here, before any op is launched on it.
        complex_types.add(dtype)
    strides, step = [0] * len(shape), 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return Spec(device, dtype, tuple(shape), tuple(strides))


def memory_order(strides: Sequence[int]) -> Shape:
    """The axes from outermost to innermost. Broadcast axes keep their place."""
    if all(map(ge, strides, strides[1:])):
        return tuple(range(len(strides)))
    moving = iter(sorted((a for a, s in enumerate(strides) if s), key=lambda a: -strides[a]))
    return tuple(next(moving) if stride else axis for axis, stride in enumerate(strides))


def coalesce(runs: Iterable[tuple[int, int]]) -> Runs:
    """The same elements in the same order, in as few runs as possible, and at least one."""
    merged: list[tuple[int, int]] = []
    for size, stride in runs:
        if merged and merged[-1][1] == size * stride:
            merged[-1] = (merged[-1][0] * size, stride)
        elif size != 1:
            merged.append((size, stride))
    return tuple(merged) or ((1, 1),)


def regroup(runs: Runs, shape: Shape) -> tuple[Runs, ...] | None:
    """Deal `runs` out to the axes of `shape`, or None where an axis would cut a run unevenly."""
    if 0 in shape:
        return tuple(((size, 1),) for size in shape)
    left, axes = list(runs), []
    for wanted in reversed(shape):
        taken = []
        while wanted > 1:
            size, stride = left.pop()
            part = min(size, wanted)
            if size % part or wanted % part:
                return None
            taken.append((part, stride))
            wanted //= part
            if size > part:
                left.append((size // part, stride * part))
        axes.append(coalesce(reversed(taken)) if len(taken) != 1 else (taken[0],))
    return tuple(reversed(axes))


@lru_cache(maxsize=4096)
def reshaped(spec: Spec, shape: Shape) -> Spec | None:
    """`spec` under another shape, or None if that takes a copy."""
    if spec.is_contiguous:
        return spec.like(shape)
    axes = regroup(coalesce(zip(spec.shape, spec.strides)), shape)
    if axes is None or any(len(runs) > 1 for runs in axes):
        return None
    strides, step = [], 1
    for ((size, stride),) in reversed(axes):
        strides.append(stride if size > 1 else step)
        step = strides[-1] * size
    return spec.viewed(shape, reversed(strides))


def broadcast_shapes(op: str, shapes: Sequence[Shape]) -> Shape:
    if len(distinct := set(shapes) - {()}) < 2:
        return tuple(distinct.pop()) if distinct else ()
    rank = max(map(len, shapes))
    result = []
    for sizes in zip(*((1,) * (rank - len(shape)) + shape for shape in shapes)):
        wide = set(sizes) - {1}
        if len(wide) > 1:
            listed = " and ".join(str(list(shape)) for shape in shapes if shape)
            raise ShapeError(f"{op}: expected shapes that broadcast together, got {listed}")
        result.append(wide.pop() if wide else 1)
    return tuple(result)


def broadcast(spec: Spec, shape: Shape) -> Spec:
    if spec.shape == shape:
        return spec
    new = len(shape) - len(spec.shape)
    kept = zip(spec.shape, spec.strides, shape[new:])
    return spec.viewed(shape, [0] * new + [step if has == to else 0 for has, step, to in kept])


class ShapeError(RuntimeError, ValueError):
    """An operand's shape does not suit the operation."""
