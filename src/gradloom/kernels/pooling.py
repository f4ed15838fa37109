"""Max pooling. Its gradient gathers too: each element looks at the windows that cover it."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any

from gradloom.graph.dtypes import DType, extremes, int32
from gradloom.graph.scalar import cast, ceil_div, isnan, where
from gradloom.kernels.access import Access
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program
from gradloom.kernels.launch import Launcher, lowering
from gradloom.kernels.operand import Operand
from gradloom.kernels.windows import (
    Walks,
    Window,
    as_arguments,
    as_volume,
    each_tap,
    forward_walks,
    from_arguments,
    transposed_walks,
    within,
)

# Up to this many taps along a row are unrolled, which lifts their masks out of the other loops.
_UNROLLED_TAPS = 3


def _cells(k: Program, out: Access, walks: Walks, block: Any) -> Iterator[tuple[Value, ...]]:
    """This program's results: their images, channels, planes, rows and columns, by walk."""
    (image, channel_block, plane, row_block), (channels, height) = k.position, block
    for channel in k.range(*k.span(channel_block, channels, out.shape[1])):
        for column in k.lanes(walks[2].count):
            for row in k.range(*k.span(row_block, height, walks[1].count)):
                yield image, channel, plane, row, column


def _sources(k: Program, x: Access, walks: Walks, cell: Any) -> Iterator[tuple[Value, ...]]:
    """The coordinates of each element of `x` that `cell` gathers, in row-major order of taps."""
    (planes, down, across), (image, channel, plane, row, column) = walks, cell
    for plane_tap in k.range(planes.taps):
        for row_tap in k.range(down.taps):
            at = image, channel, planes.source(plane, plane_tap), down.source(row, row_tap)
            with k.when(within(at[2], x.shape[2]) & within(at[3], x.shape[3])):
                for tap in each_tap(k, across.taps):
                    with k.when(across.lanes_inside(k, column - k.lane, tap, x.shape[4])):
                        yield *at, across.source(column, tap)


def _place(k: Program, x: Access, at: Sequence[Value], step: int, dtype: DType) -> Value:
    """The row-major index of `x[at]` within its channel, for lanes that are `step` apart."""
    offsets, row = k.lane * step, at[2] * x.shape[3] + at[3]
    return cast(row * x.shape[4] + (at[4] - offsets), dtype) + cast(offsets, dtype)


def max_pool(
    k: Program, x: Access, out: Access, indices: Access | None, walks: Any, block: Any
) -> None:
    """The first of equal elements wins, and the last NaN."""
    walks, dtype = from_arguments(walks), x.dtype.compute
    for cell in _cells(k, out, walks, block):
        best = k.variable(extremes(x.dtype)[0], dtype)
        place = k.variable(-1, int32 if indices is None else indices.dtype)
        for at in _sources(k, x, walks, cell):
            value = x[at]
            wins = (value > best) | isnan(value)
            best.set(where(wins, value, best))
            if indices is not None:
                here = _place(k, x, at, walks[2].stride, indices.dtype)
                place.set(where(wins | (place < 0), here, place))
        out[cell] = best
        if indices is not None:
            indices[cell] = place


def max_pool_gradient(
    k: Program, grad: Access, indices: Access, out: Access, walks: Any, block: Any
) -> None:
    walks = from_arguments(walks)
    for cell in _cells(k, out, walks, block):
        result = *cell[:2], *(walk.result(index) for walk, index in zip(walks, cell[2:]))
        place = _place(k, out, result, walks[2].step, indices.dtype)
        total = k.variable(0, out.dtype.compute)
        for at in _sources(k, grad, walks, cell):
            total += where(indices[at] == place, grad[at], 0)
        out[result] = total


def _launch(plan: Launcher, kernel: Callable[..., None], walks: Walks, *operands: Any) -> None:
    (planes, down, across), (images, channels) = walks, operands[0].shape[:2]
    rows = ceil_div(plan.target.grain, across.count * across.stride * down.stride)
    height, together = min(rows, down.count), max(rows // down.count, 1)
    grid = images, ceil_div(channels, together), planes.count, ceil_div(down.count, height)
    taps = images * channels * prod(walk.count * max(walk.taps, 1) for walk in walks)
    arguments = as_arguments(walks, _UNROLLED_TAPS)
    plan.launch(kernel, grid, *operands, arguments, (together, height), cycles=taps)


@lowering(stores=[0])
def lower_max_pool(
    plan: Launcher, x: Operand, out: Operand, indices: Operand | None, windows: Sequence[Window]
) -> None:
    x, out, indices = as_volume(x), as_volume(out), indices and as_volume(indices)
    _launch(plan, max_pool, forward_walks(windows, out.shape[2:]), x, out, indices)


@lowering(stores=[0])
def lower_max_pool_gradient(
    plan: Launcher, grad: Operand, indices: Operand, out: Operand, windows: Sequence[Window]
) -> None:
    grad, indices, out = map(as_volume, (grad, indices, out))
    for walks in transposed_walks(windows, out.shape[2:]):
        _launch(plan, max_pool_gradient, walks, grad, indices, out)
