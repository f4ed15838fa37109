"""Convolution as matrix products over a small, sliding part of the unfolded input.

Lines are images, or planes of volumes. A program walks down its strip with a ring that has a slot
for each vertical tap. A slot holds one input row as a matrix `[other taps * channels, strip]`, so
the ring is the unfolded input of one output row, and most of it serves the next row too.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import prod
from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.graph.scalar import at_most, ceil_div, round_up, where
from gradloom.kernels.access import Access
from gradloom.kernels.convolution import one_tap
from gradloom.kernels.convolution.strips import (
    CACHE_LINE_BYTES,
    GRADIENT_PROGRAMS,
    Strip,
    Strips,
    even_size,
    finer,
    share,
    store_gradient,
)
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program, unravel
from gradloom.kernels.launch import Launcher
from gradloom.kernels.operand import Operand
from gradloom.kernels.pointwise import copy
from gradloom.kernels.target import Target
from gradloom.kernels.tile import Tile
from gradloom.kernels.windows import (
    Stencils,
    as_arguments,
    each_tap,
    from_arguments,
    load_or,
    prefetch,
    taps_of,
    within,
)

# The ring stays in the second-level cache.
_RING_BYTES = 192 << 10
_COLUMNS = 64
# Weights that stay in the second-level cache can be passed over more often, by narrower strips.
_FEW_WEIGHTS = 1 << 16
_GRADIENT_OUTPUTS = 128
_UNROLLED_TAPS = 7
# Of a product, below which unfolding would take most of the time.
_FEWEST_ROWS = 24


def _ring_size(target: Target, dtype: DType) -> int:
    return min(_RING_BYTES // dtype.compute.itemsize, _sums_size(target, dtype))


def _sums_size(target: Target, dtype: DType) -> int:
    return target.scratch_bytes // 4 // dtype.compute.itemsize


def _taps(stencils: Stencils) -> Any:
    return prod(stencil.taps for stencil in stencils)


def fits(target: Target, stencils: Stencils, dtype: DType) -> bool:
    return _taps(stencils) * (target.panel + target.lanes) <= _ring_size(target, dtype)


class _Ring:
    """Traces the walk down one strip."""

    def __init__(
        self, k: Program, x: Access, stencils: Stencils, strip: Strip, motion: Any
    ) -> None:
        self.k, self.x, self.stencils, self.strip = k, x, stencils, strip
        self.turn, *self.fresh = motion
        scratch = k.scratch(1, _ring_size(k.target, x.dtype), x.dtype.compute)
        self.slots = Tile(k, scratch.memory, 0, strip.pitch, 1)

    @staticmethod
    def motion(stencils: Stencils) -> tuple[int, int, int]:
        """How far the ring turns for each output row, and the range of taps that are then new."""
        down = stencils[1]
        rows, uneven = divmod(down.stride, down.spacing)
        rows = down.taps if uneven or abs(rows) > down.taps else rows
        return rows % down.taps, *((down.taps - rows, down.taps) if rows > 0 else (0, -rows))

    def advance(
        self, row: Value, top: Value, first_channel: Value, channels: Value
    ) -> Iterator[tuple[Value, Tile, Value]]:
        """Fill the slots that `row` lacks. Then yield the ring's rows in the order of their taps,
        as two runs at most: where each starts in that order, its tile and its length.
        """
        k, (planes, down, across) = self.k, self.stencils
        turn, rows = row * self.turn % down.taps, planes.taps * across.taps * channels
        lacking = (where(row == top, *ends) for ends in zip((0, down.taps), self.fresh))
        for tap in k.range(*lacking):
            slot = where(turn + tap < down.taps, turn + tap, turn + tap - down.taps)
            for plane_tap in k.range(planes.taps):
                first_row = slot * rows + plane_tap * across.taps * channels
                for start, image, plane in self.strip.lines(planes.count):
                    at = (
                        image,
                        first_channel,
                        planes.source(plane, plane_tap),
                        down.source(row, tap),
                    )
                    self._unfold(self.slots.at(first_row, start), at, channels)
        wrapped, head = turn * rows, (down.taps - turn) * rows
        for run in k.range(1 + (turn > 0)):
            yield run * head, self.slots.at((1 - run) * wrapped, 0), where(run == 0, head, wrapped)

    def _unfold(self, to: Tile, source: Any, channels: Value) -> None:
        k, x, (_, down, across) = self.k, self.x, self.stencils
        image, first_channel, plane, row = source
        size = where(within(plane, x.shape[2]) & within(row, x.shape[3]), x.shape[4], 0)
        for column in k.range(0, self.strip.width, k.width):
            index = self.strip.left + column
            for channel in k.range(channels):
                at = image, first_channel + channel, plane
                # There are too many channels for the processor to follow their rows by itself.
                prefetch(x, *at, row + down.stride, across.source(index, across.taps // 2))
                for tap in each_tap(k, across.taps):
                    inside, columns = (
                        across.lanes_inside(k, index, tap, size),
                        across.source(index + k.lane, tap),
                    )
                    value = load_or(k, 0, inside, x, (*at, row, columns))
                    to[tap * channels + channel, column + k.lane] = value


def convolve(
    k: Program,
    x: Access,
    weight: Access,
    out: Access,
    stencils: Any,
    strips: Any,
    motion: Any,
    block: Any,
) -> None:
    """`weight` is `[groups, outputs, inputs * taps]`, as `ordered` leaves it."""
    (group, index, row_block, output_block), (height, chunk, most_outputs) = k.position, block
    planes, down, across = stencils = from_arguments(stencils)
    ring = _Ring(k, x, stencils, strip := Strip(k, Strips(*strips), index), motion)
    top, bottom = k.span(row_block, height, down.count)
    first, last = k.span(output_block, most_outputs, weight.shape[1])
    inputs, outputs = x.shape[1] // weight.shape[0], last - first
    scratch = k.scratch(1, _sums_size(k.target, x.dtype), x.dtype.compute)
    sums = Tile(k, scratch.memory, 0, strip.pitch, 1)
    for front in k.range(0, inputs, chunk):
        channels = at_most(chunk, inputs - front)
        factors = weight.tile(group).at(first, front * _taps(stencils))
        for row in k.range(top, bottom):
            for start, unfolded, depth in ring.advance(row, top, group * inputs + front, channels):
                tiles = sums.at((row - top) * outputs, 0), factors.at(0, start), unfolded
                k.dot(*tiles, outputs, strip.columns, depth, add=front + start > 0)
    for start, image, plane in strip.lines(planes.count):
        for output in k.range(outputs):
            channel = group * weight.shape[1] + first + output
            for row in k.range(top, bottom):
                at = planes.result(plane), down.result(row)
                for column in k.lanes(strip.width):
                    index = strip.left + column
                    prefetch(out, image, channel + 1, *at, across.result(index - k.lane))
                    total = sums[(row - top) * outputs + output, start + column]
                    out[(image, channel, *at, across.result(index))] = total


def convolve_gradient(
    k: Program,
    x: Access,
    y: Access,
    out: Access,
    stencils: Any,
    strips: Any,
    motion: Any,
    block: Any,
) -> None:
    """`out[part, group, input, taps..., output]` sums over one part of the strips' row blocks."""
    (part, group, input_block, output_block), (height, chunk, most_outputs) = k.position, block
    planes, down, across = stencils = from_arguments(stencils)
    strips, inputs, dtype = Strips(*strips), out.shape[2], x.dtype.compute
    front, back = k.span(input_block, chunk, inputs)
    first, last = k.span(output_block, most_outputs, out.shape[6])
    channels, outputs = back - front, last - first
    scratch, turned = (k.scratch(1, _sums_size(k.target, dtype), dtype) for _ in range(2))
    sums = Tile(k, scratch.memory, 0, round_up(outputs, k.width), 1)
    row_blocks = ceil_div(down.count, height)
    start, stop = share(k, part, out.shape[0], strips.number * row_blocks)
    for piece in k.range(start, stop):
        index, row_block = unravel(piece, (None, row_blocks))
        top, bottom = k.span(row_block, height, down.count)
        ring = _Ring(k, x, stencils, strip := Strip(k, strips, index), motion)
        packed = turned.as_packed(strip.columns)
        for row in k.range(top, bottom):
            for column, image, plane in strip.lines(planes.count):
                corner = strip.left, group * out.shape[6] + first
                line, following = (y.tile(image, plane, row + n).at(*corner) for n in (0, 1))
                for place in k.range(0, strip.width, CACHE_LINE_BYTES // y.dtype.itemsize):
                    for output in k.range(outputs):
                        following.prefetch(place, output)
                k.copy(packed.at(column, 0), line, strip.width, outputs)
            for place, unfolded, rows in ring.advance(row, top, group * inputs + front, channels):
                tiles = sums.at(place, 0), unfolded, packed
                k.dot(*tiles, rows, outputs, strip.columns, add=(piece > start) | (row > top))
    for taps in k.range(_taps(stencils)):
        tap, plane_tap, column_tap = unravel(taps, (None, planes.taps, across.taps))
        for channel in k.range(channels):
            for output in k.lanes(outputs):
                at = part, group, front + channel, plane_tap, tap, column_tap, first + output
                out[at] = sums[taps * channels + channel, output]


def _cut(
    target: Target, x: Operand, stencils: Stencils, columns: int, unit: int
) -> tuple[Strips, int]:
    """The strips, and how many channels of one fit in the ring."""
    room = _ring_size(target, x.dtype) // _taps(stencils)
    strips = Strips.cut(
        target, x.shape[0] * stencils[0].count, stencils[2].count, columns, room, unit
    )
    return strips, room // strips.pitch


def with_adjacent_inputs(launcher: Launcher, weight: Operand) -> Operand:
    """Transposed once, for the phases of a strided gradient, which each pick some of its taps."""
    source = weight.grouped(0, 1, 3, 4, 5, 2)
    copy(launcher, source, turned := launcher.temporary(source.shape, weight.dtype))
    return turned.grouped(0, 1, 5, 2, 3, 4)


def ordered(launcher: Launcher, weight: Operand, chunk: int, dtype: DType) -> Operand:
    """In `dtype`, with each chunk of input channels in the order of the ring's rows."""
    (groups, outputs, inputs), taps = weight.shape[:3], prod(weight.shape[3:])
    if taps == 1 and weight.dtype is dtype and weight.strides[2] <= 1:
        return weight.grouped(0, 1, range(2, 6))
    matrix = launcher.temporary((groups, outputs, inputs * taps), dtype)
    whole, rest = divmod(inputs, chunk)
    for start, count, size in (0, whole, chunk), (inputs - rest, 1, rest):
        if size:
            part = weight.narrow(2, start, count * size).split(2, count, size)
            to = matrix.narrow(2, start * taps, count * size * taps)
            copy(launcher, part.grouped(0, 1, (2, 5, 4, 6, 3)), to)
    return matrix


def correlate(
    launcher: Launcher, x: Operand, weight: Operand, out: Operand, stencils: Stencils
) -> None:
    target, down, weight = launcher.target, stencils[1], taps_of(weight, stencils)
    groups, outputs, inputs = weight.shape[:3]
    columns = _COLUMNS // 2 if weight.numel // groups <= _FEW_WEIGHTS else _COLUMNS
    strips, room = _cut(target, x, stencils, columns, target.panel)
    chunk, rows = even_size(inputs, room), _sums_size(target, x.dtype) // strips.pitch
    # Cutting the outputs and the rows changes no sum, so that may follow the thread count.
    wanted = ceil_div(4 * target.parallelism, groups * strips.number)
    block = even_size(outputs, min(rows // min(down.count, 4), max(outputs // wanted, 96)))
    wanted = ceil_div(wanted, ceil_div(outputs, block))
    height = even_size(down.count, min(rows // block, max(down.count // wanted, 4)))
    block, height = finer(
        target, groups * strips.number, (outputs, block, _FEWEST_ROWS), (down.count, height, 1)
    )
    grid = groups, strips.number, ceil_div(down.count, height), ceil_div(outputs, block)
    matrix = ordered(launcher, weight, chunk, weight.dtype.compute)
    operands = x, matrix, out, as_arguments(stencils, _UNROLLED_TAPS)
    cuts = tuple(strips), _Ring.motion(stencils), (height, chunk, block)
    flops = 2 * weight.numel * strips.total * down.count * strips.length
    launcher.launch(convolve, grid, *operands, *cuts, flops=flops)


def weight_gradient(
    launcher: Launcher, x: Operand, y: Operand, out: Operand, stencils: Stencils, groups: int
) -> None:
    if groups == 1 and one_tap.is_identity(x, stencils):
        # The sums come out transposed, so this puts them in the weight's own order.
        x, y, out = y, x, out.grouped(1, 0, 2, 3, 4)
    target, down, capacity = launcher.target, stencils[1], _sums_size(launcher.target, x.dtype)
    outputs, inputs, taps = out.shape[0] // groups, out.shape[1], _taps(stencils)
    strips, room = _cut(target, x, stencils, min(_COLUMNS, capacity // target.panel // 4), 1)
    widest = min(capacity // max(strips.pitch, taps), _GRADIENT_OUTPUTS)
    block = even_size(outputs, max(widest // target.panel, 1) * target.panel, target.panel)
    chunk = even_size(inputs, min(room, capacity // (taps * block)))
    grid = groups, ceil_div(inputs, chunk), ceil_div(outputs, block)
    wanted = max(GRADIENT_PROGRAMS // prod(grid), 1)
    height = even_size(down.count, max(down.count // ceil_div(wanted, strips.number), 8))
    parts = min(wanted, strips.number * ceil_div(down.count, height))
    along = (inputs, chunk, ceil_div(_FEWEST_ROWS, taps)), (outputs, block, target.panel)
    chunk, block = finer(target, parts * groups, *along)
    grid = groups, ceil_div(inputs, chunk), ceil_div(outputs, block)
    sums = launcher.temporary((parts, groups, *out.shape[1:], outputs), x.dtype.compute)
    operands = x, y.grouped(0, 2, 3, 4, 1), sums, as_arguments(stencils, _UNROLLED_TAPS)
    cuts = tuple(strips), _Ring.motion(stencils), (height, chunk, block)
    flops = 2 * y.numel * inputs * taps
    launcher.launch(convolve_gradient, (parts, *grid), *operands, *cuts, flops=flops)
    store_gradient(launcher, sums, out)
