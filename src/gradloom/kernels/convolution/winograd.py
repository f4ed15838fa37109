"""3 x 3 convolution at stride 1 by Winograd's minimal filtering: 16 multiplications in place of 36.

Each 2 x 2 *patch* of results comes from 4 x 4 inputs. Sums and differences carry inputs and weights
to 16 *points*, where convolution is one matrix product over the channels for each, and carry the
products back. Lines are rows of patches. The only coefficients are 1 and 1/2, so rounding errors
stay near those of a direct sum.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import product
from math import prod
from typing import Any

from gradloom.graph.dtypes import float32
from gradloom.graph.scalar import at_most, ceil_div, clamp, round_up, where
from gradloom.kernels.access import Access
from gradloom.kernels.convolution.strips import (
    CACHE_LINE_BYTES,
    GRADIENT_PROGRAMS,
    Strip,
    Strips,
    even_size,
    share,
    store_gradient,
)
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program
from gradloom.kernels.launch import Launcher
from gradloom.kernels.operand import Operand
from gradloom.kernels.target import Target
from gradloom.kernels.tile import Tile
from gradloom.kernels.windows import Stencil, Stencils, prefetch, within

_POINTS = 16
_COLUMNS = 64
_MAX_PITCH = 128
_GRADIENT_CHANNELS = 96
# The elements of one point's matrix, and a gap that keeps the points in different cache sets.
_POINT_SIZE = _GRADIENT_CHANNELS * _MAX_PITCH
_GAP = CACHE_LINE_BYTES // float32.itemsize
# With fewer, the transforms cost more than they save.
_MIN_CHANNELS = 16
_MIN_PATCHES = 64
_WEIGHT_ROWS = 16


def _inputs_to_points(a: Value, b: Value, c: Value, d: Value) -> Sequence[Value]:
    return a - c, b + c, c - b, b - d


def _taps_to_points(a: Value, b: Value, c: Value) -> Sequence[Value]:
    return a, (a + c + b) * 0.5, (a + c - b) * 0.5, c


def _points_to_taps(a: Value, b: Value, c: Value, d: Value) -> Sequence[Value]:
    return a + (b + c) * 0.5, (b - c) * 0.5, (b + c) * 0.5 + d


def _results_to_points(a: Value, b: Value) -> Sequence[Value]:
    return a, a + b, a - b, -b


def _points_to_results(a: Value, b: Value, c: Value, d: Value) -> Sequence[Value]:
    return a + b + c, b - c - d


def _both_ways(transform: Callable[..., Sequence[Value]], square: Sequence[Value]) -> list[Value]:
    """Transform the columns, then the rows, of a row-major square."""
    side = round(len(square) ** 0.5)
    columns = [transform(*square[column::side]) for column in range(side)]
    return [value for row in zip(*columns) for value in transform(*row)]


def _points(k: Program, pitch: Value) -> Callable[[Any], Tile]:
    """A matrix in scratch memory for each point."""
    memory = k.scratch(1, _POINTS * (_POINT_SIZE + _GAP), float32).memory
    return lambda point: Tile(k, memory, point * (_POINT_SIZE + _GAP), pitch, 1)


def _patches(stencils: Stencils) -> tuple[int, int]:
    return ceil_div(stencils[1].count, 2), ceil_div(stencils[2].count, 2)


def suits(target: Target, x: Operand, stencils: Stencils, channels: int) -> bool:
    """`channels` is the smaller of a group's input and output counts."""
    planes, down, across = stencils
    patches = prod(_patches(stencils))
    return (
        x.dtype.compute is float32
        and target.scratch_bytes >= (3 * _POINTS + 5) * _POINT_SIZE * float32.itemsize
        and planes.count == planes.taps == x.shape[2] == 1
        and planes.start == planes.first == planes.first_tap == 0
        and all((w.taps, w.stride, abs(w.spacing), w.step) == (3, 1, 1, 1) for w in (down, across))
        and channels >= _MIN_CHANNELS
        and x.shape[0] * patches >= _MIN_PATCHES
        and 3 * patches <= down.count * across.count
    )


def _transform_inputs(
    k: Program, x: Access, strip: Strip, geometry: Any, first: Value, channels: Value
) -> Callable[[Any], Tile]:
    """`[channels, strip]` at each point."""
    (patch_rows, top, left), points = geometry, _points(k, strip.pitch)
    across = Stencil(None, 4, left, 2, 1)
    for start, image, patch_row in strip.lines(patch_rows):
        rows = [top + 2 * patch_row + tap for tap in range(4)]
        for column in k.range(0, strip.width, k.width):
            index = strip.left + column
            for channel in k.range(channels):
                at, square = (image, first + channel, 0), {}
                for row in rows[2:]:
                    prefetch(x, *at, row + 2, across.source(index, 1))
                for tap in range(4):
                    values = [k.variable(0, float32) for _ in rows]
                    with k.when(across.lanes_inside(k, index, tap, x.shape[4])):
                        for variable, row in zip(values, rows):
                            source = (
                                clamp(row, 0, x.shape[3] - 1),
                                across.source(index + k.lane, tap),
                            )
                            variable.set(x[(*at, *source)])
                    square.update({(row, tap): value for row, value in enumerate(values)})
                inputs = [
                    where(within(rows[row], x.shape[3]), square[row, tap], 0)
                    for row, tap in sorted(square)
                ]
                for point, value in enumerate(_both_ways(_inputs_to_points, inputs)):
                    points(point)[channel, start + column + k.lane] = value
    return points


def transform_weights(k: Program, weight: Access, out: Access, flipped: bool) -> None:
    group, block = k.position
    for channel in k.lanes(weight.shape[2]):
        for output in k.range(*k.span(block, _WEIGHT_ROWS, weight.shape[1])):
            taps = [weight[group, output, channel, 0, i, j] for i, j in product(range(3), repeat=2)]
            for point, value in enumerate(
                _both_ways(_taps_to_points, taps[:: -1 if flipped else 1])
            ):
                out[group, point, output, channel] = value


def winograd(
    k: Program, x: Access, weight: Access, out: Access, strips: Any, geometry: Any, block: Any
) -> None:
    """`weight` is `[groups, points, outputs, inputs]`."""
    (group, output_block, index), (chunk, most_outputs) = k.position, block
    strip, inputs = Strip(k, Strips(*strips), index), weight.shape[3]
    first, last = k.span(output_block, most_outputs, weight.shape[2])
    sums, results = _points(k, strip.pitch), k.scratch(2, 2 * _MAX_PITCH, float32)
    for front in k.range(0, inputs, chunk):
        channels = at_most(chunk, inputs - front)
        points = _transform_inputs(k, x, strip, geometry, group * inputs + front, channels)
        for point in k.range(_POINTS):
            tiles = sums(point), weight.tile(group, point).at(first, front), points(point)
            k.dot(*tiles, last - first, strip.columns, channels, add=front > 0)
    left = 2 * strip.left
    for output in k.range(last - first):
        channel = group * weight.shape[2] + first + output
        for start, image, patch_row in strip.lines(geometry[0]):
            for column in k.range(0, strip.width, k.width):
                products = [sums(n)[output, start + column + k.lane] for n in range(_POINTS)]
                patch = _both_ways(_points_to_results, products)
                for half in range(2):
                    k.target.interleave(k, results.at(half, 2 * column), *patch[2 * half :][:2])
            k.barrier()
            for row in k.range(2 * patch_row, at_most(2 * patch_row + 2, out.shape[3])):
                for column in k.lanes(left, at_most(left + 2 * strip.width, out.shape[4])):
                    prefetch(out, image, channel + 2, 0, row, column - k.lane)
                    out[image, channel, 0, row, column] = results[row & 1, column - left]


def _transform_results(
    k: Program, y: Access, strip: Strip, patch_rows: Value, first: Value, outputs: Value
) -> Callable[[Any], Tile]:
    """`[strip, outputs]` at each point, from `y` of `[images, rows, columns, channels]`."""
    pitch, left = round_up(outputs, k.width), 2 * strip.left
    points, turned = (
        _points(k, pitch),
        Tile(k, k.scratch(4, _POINT_SIZE, float32).memory, 0, pitch, 1),
    )
    width = at_most(2 * strip.width, y.shape[2] - left)
    for start, image, patch_row in strip.lines(patch_rows):
        height = at_most(y.shape[1] - 2 * patch_row, 2)
        for row in k.range(height):
            line = y.tile(image, 2 * patch_row + row).at(left, first)
            k.copy(turned.at(row * width, 0), line, width, outputs)
        for patch in k.range(strip.width):
            for output in k.range(0, outputs, k.width):
                results = [
                    where(
                        (row < height) & (column < width),
                        turned[row * width + column, output + k.lane],
                        0,
                    )
                    for row, column in product((0, 1), (2 * patch, 2 * patch + 1))
                ]
                for point, value in enumerate(_both_ways(_results_to_points, results)):
                    points(point)[start + patch, output + k.lane] = value
    return points


def winograd_gradient(
    k: Program, x: Access, y: Access, out: Access, strips: Any, geometry: Any, block: Any
) -> None:
    """`out[part, group, input, taps..., output]` sums over one part of the strips."""
    (part, group, input_block, output_block), (chunk, most_outputs) = k.position, block
    front, back = k.span(input_block, chunk, out.shape[2])
    first, last = k.span(output_block, most_outputs, out.shape[6])
    strips, channels, outputs = Strips(*strips), back - front, last - first
    sums = _points(k, round_up(outputs, k.width))
    start, stop = share(k, part, out.shape[0], strips.number)
    for index in k.range(start, stop):
        strip = Strip(k, strips, index)
        inputs = _transform_inputs(k, x, strip, geometry, group * out.shape[2] + front, channels)
        results = _transform_results(
            k, y, strip, geometry[0], group * out.shape[6] + first, outputs
        )
        for point in k.range(_POINTS):
            tiles = sums(point), inputs(point), results(point)
            k.dot(*tiles, channels, outputs, strip.columns, add=index > start)
    for channel in k.range(channels):
        for output in k.lanes(outputs):
            taps = _both_ways(_points_to_taps, [sums(n)[channel, output] for n in range(_POINTS)])
            for tap, value in enumerate(taps):
                out[(part, group, front + channel, 0, *divmod(tap, 3), first + output)] = value


def _cut(target: Target, x: Operand, stencils: Stencils, unit: int) -> tuple[Strips, Any]:
    """The strips; and the rows of patches in an image, with the first patch's corner in `x`."""
    down, across = _patches(stencils)
    strips = Strips.cut(target, x.shape[0] * down, across, _COLUMNS, _MAX_PITCH, unit)
    return strips, (down, *(stencil.ascending.start for stencil in stencils[1:]))


def correlate(
    launcher: Launcher, x: Operand, weight: Operand, out: Operand, stencils: Stencils
) -> None:
    target, (groups, outputs, inputs) = launcher.target, weight.shape[:3]
    spaced = launcher.temporary((groups, _POINTS, outputs * inputs + _GAP), float32)
    points = spaced.narrow(2, 0, outputs * inputs).split(2, outputs, inputs)
    grid = groups, ceil_div(outputs, _WEIGHT_ROWS)
    launcher.launch(
        transform_weights, grid, weight, points, stencils[1].spacing < 0, cycles=weight.numel
    )
    strips, geometry = _cut(target, x, stencils, target.panel)
    room = _POINT_SIZE // strips.pitch
    wanted = ceil_div(2 * target.parallelism, groups * strips.number)
    block = even_size(inputs, room), even_size(outputs, min(room, max(outputs // wanted, 64)))
    flops = 2 * points.numel * strips.total * strips.length
    arguments = x, points, out, tuple(strips), geometry, block
    launcher.launch(
        winograd, (groups, ceil_div(outputs, block[1]), strips.number), *arguments, flops=flops
    )


def weight_gradient(
    launcher: Launcher, x: Operand, y: Operand, out: Operand, stencils: Stencils, groups: int
) -> None:
    target, outputs, inputs = launcher.target, out.shape[0] // groups, out.shape[1]
    strips, geometry = _cut(target, x, stencils, 1)
    widest = _GRADIENT_CHANNELS // target.panel * target.panel
    block = (
        even_size(inputs, _POINT_SIZE // max(strips.pitch, widest)),
        even_size(outputs, widest, target.panel),
    )
    grid = groups, ceil_div(inputs, block[0]), ceil_div(outputs, block[1])
    parts = min(max(GRADIENT_PROGRAMS // prod(grid), 1), strips.number)
    sums = launcher.temporary((parts, groups, *out.shape[1:], outputs), float32)
    flops = 2 * _POINTS * out.shape[0] * inputs * strips.total * strips.length
    arguments = x, y.grouped(0, (2, 3), 4, 1), sums, tuple(strips), geometry, block
    launcher.launch(winograd_gradient, (parts, *grid), *arguments, flops=flops)
    store_gradient(launcher, sums, out)
