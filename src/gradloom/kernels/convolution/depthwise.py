"""Convolution without a matrix tile, for groups of very few channels.

Lanes lie along a row. The innermost loop runs down the rows with one tap, so that the tap's weight
and its mask against the padding are made once.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any

from gradloom.graph.scalar import at_most, ceil_div, fma
from gradloom.kernels.access import Access
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program, unravel
from gradloom.kernels.launch import Launcher
from gradloom.kernels.operand import Operand
from gradloom.kernels.reduce import lower_reduce
from gradloom.kernels.windows import Walks, as_arguments, from_arguments, within

_BLOCK = 2048
_BLOCK_ROWS = 32
# A weight gradient is cut into about this many programs, whatever the thread count.
_GRADIENT_PROGRAMS = 256


def _taps(k: Program, x: Access, walks: Walks, plane: Value) -> Iterator[tuple[Value, Value]]:
    """The taps over planes and rows, less those whose plane is padding."""
    planes, down, _ = walks
    for plane_tap in k.range(planes.taps):
        with k.when(within(planes.source(plane, plane_tap), x.shape[2])):
            for tap in k.range(down.taps):
                yield plane_tap, tap


def depthwise(
    k: Program, x: Access, weight: Access, out: Access, walks: Any, height: Value, width: Value
) -> None:
    image, group, output, plane, row_block, column_block = k.position
    planes, down, across = walks = from_arguments(walks)
    top, bottom = k.span(row_block, height, down.count)
    left, right = k.span(column_block, width, across.count)
    sums = k.scratch(1, max(_BLOCK, k.width), x.dtype.compute)
    for place in k.range(0, height * width, k.width):
        sums[0, place + k.lane] = 0
    for channel in k.range(weight.shape[2]):
        for plane_tap, tap in _taps(k, x, walks, plane):
            rows = down.inside(tap, x.shape[3], top, bottom)
            source = image, group * weight.shape[2] + channel, planes.source(plane, plane_tap)
            for column_tap in k.range(across.taps):
                factor = weight[group, output, channel, plane_tap, tap, column_tap]
                for column in k.range(left, right, k.width):
                    inside = across.lanes_inside(k, column, column_tap, x.shape[4])
                    columns = across.source(column + k.lane, column_tap)
                    for row in k.range(*rows):
                        at = 0, (row - top) * width + (column - left) + k.lane
                        total = k.variable(sums[at])
                        with k.when(inside):
                            value = x[(*source, down.source(row, tap), columns)]
                            total.set(fma(factor, value, total))
                        sums[at] = total
    result = image, group * weight.shape[1] + output, planes.result(plane)
    for row in k.range(top, bottom):
        for column in k.lanes(left, right):
            total = sums[0, (row - top) * width + column - left]
            out[(*result, down.result(row), across.result(column))] = total


def correlate(plan: Launcher, x: Operand, weight: Operand, out: Operand, walks: Walks) -> None:
    (planes, down, across), lanes = walks, plan.target.lanes
    vectors = max(_BLOCK // lanes, 1)
    width = min(ceil_div(across.count, lanes), max(vectors // min(down.count, _BLOCK_ROWS), 1))
    height, width = min(down.count, vectors // width), width * lanes
    blocks = ceil_div(down.count, height), ceil_div(across.count, width)
    grid = x.shape[0], *weight.shape[:2], planes.count, *blocks
    flops = 2 * weight.numel * x.shape[0] * prod(walk.count for walk in walks)
    arguments = x, weight, out, as_arguments(walks), height, width
    plan.launch(depthwise, grid, *arguments, cycles=flops // 8 + out.cycles, flops=flops)


def depthwise_gradient(k: Program, x: Access, y: Access, out: Access, walks: Any) -> None:
    """`out[part, group, output, input, taps...]` sums over one part of the images' planes."""
    part, group, output, channel, plane_tap = k.position
    planes, down, across = from_arguments(walks)
    lines, parts = x.shape[0] * planes.count, out.shape[0]
    for tap in k.range(down.taps):
        top, bottom = down.inside(tap, x.shape[3], 0, down.count)
        for column_tap in k.range(across.taps):
            total = k.variable(0, out.dtype)
            for line in k.range(lines * part // parts, lines * (part + 1) // parts):
                image, plane = unravel(line, (None, planes.count))
                source = image, group * out.shape[3] + channel, planes.source(plane, plane_tap)
                with k.when(within(source[2], x.shape[2])):
                    for column in k.range(0, across.count, k.width):
                        inside = across.lanes_inside(k, column, column_tap, x.shape[4])
                        columns = across.source(column + k.lane, column_tap)
                        # A sum of its own lets this column overlap with the next.
                        partial = k.variable(0, out.dtype)
                        with k.when(inside & (k.lane < at_most(across.count - column, k.width))):
                            for row in k.range(top, bottom):
                                value = x[(*source, down.source(row, tap), columns)]
                                at = image, group * out.shape[2] + output, plane, row
                                partial.set(fma(y[(*at, column + k.lane)], value, partial))
                        total += partial
            out[part, group, output, channel, plane_tap, tap, column_tap] = k.across("add", total)


def weight_gradient(
    plan: Launcher, x: Operand, y: Operand, out: Operand, walks: Walks, groups: int
) -> None:
    grid = groups, out.shape[0] // groups, *out.shape[1:3]
    lines, plane = y.shape[0] * y.shape[2], prod(x.shape[3:])
    # Every tap passes over a part, so a part should stay in the cache.
    parts = min(max(_GRADIENT_PROGRAMS // prod(grid), lines * plane // _BLOCK, 1), lines)
    sums = plan.temporary((parts, *grid, *out.shape[3:]), x.dtype.compute)
    flops = 2 * y.numel * prod(out.shape[1:])
    arguments = x, y, sums, as_arguments(walks)
    plan.launch(depthwise_gradient, (parts, *grid), *arguments, cycles=flops // 4, flops=flops)
    lower_reduce(plan, sums.grouped(0, (1, 2), 3, 4, 5, 6), out, "add", (0,))
