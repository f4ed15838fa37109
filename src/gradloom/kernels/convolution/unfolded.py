"""Convolution as matrix products over a small, sliding part of the unfolded input.

A program owns a *strip*: a stretch of columns from several *lines* (images, or planes of volumes),
side by side. It walks down the strip with a ring that has a slot for each vertical tap. A slot
holds one input row as a matrix `[other taps * channels, strip]`, so the ring is the unfolded input
of one output row, and most of it serves the next row too. Only shapes decide how sums are cut.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, NamedTuple

from gradloom.graph.dtypes import DType
from gradloom.graph.scalar import at_least, at_most, ceil_div, round_up, where
from gradloom.graph.spec import coalesce
from gradloom.kernels.access import Access
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program, unravel
from gradloom.kernels.launch import Launcher
from gradloom.kernels.operand import Leaf, Operand
from gradloom.kernels.pointwise import copy
from gradloom.kernels.reduce import lower_reduce
from gradloom.kernels.target import Target
from gradloom.kernels.tile import Tile
from gradloom.kernels.windows import Walk, Walks, as_arguments, from_arguments, load_or, within

# The ring stays in the second-level cache.
_RING_BYTES = 192 << 10
_FORWARD_COLUMNS = 32
_GRADIENT_COLUMNS = 128
_GRADIENT_OUTPUTS = 128
# A weight gradient is cut into about this many programs, whatever the thread count.
_GRADIENT_PROGRAMS = 16


def _budget(target: Target, dtype: DType) -> tuple[int, int]:
    """How many elements the ring, and a program's sums, may take."""
    size = dtype.compute.itemsize
    return min(_RING_BYTES, target.scratch_bytes // 4) // size, target.scratch_bytes // 4 // size


def fits(target: Target, walks: Walks, dtype: DType) -> bool:
    return walks[1].taps * 2 * target.panel <= _budget(target, dtype)[0]


class _Blocks(NamedTuple):
    """What one program takes at a time."""

    lines: Any
    width: Any
    # The distance between the rows of a slot.
    pitch: Any
    # The rows of a slot.
    chunk: Any
    # How many slots each output row replaces.
    fresh: Any
    height: Any = 1
    outputs: Any = 1


class _Ring:
    """Traces the walk down one strip."""

    def __init__(
        self, k: Program, x: Access, walks: Walks, blocks: _Blocks, strip: Value, channels: Value
    ) -> None:
        self.k, self.x, self.walks, self.blocks, self.channels = k, x, walks, blocks, channels
        planes, _, across = walks
        line_block, column_block = unravel(strip, (None, ceil_div(across.count, blocks.width)))
        self.first_line, self.last_line = k.span(
            line_block, blocks.lines, x.shape[0] * planes.count
        )
        self.left, right = k.span(column_block, blocks.width, across.count)
        self.width = right - self.left
        self.columns = (self.last_line - self.first_line) * self.width
        scratch = k.scratch(1, _budget(k.target, x.dtype)[0], x.dtype.compute)
        self.slots = Tile(k, scratch.memory, 0, blocks.pitch, 1)

    def lines(self) -> Iterator[tuple[Value, Value, Value]]:
        """Each line's image, plane and first column in the strip."""
        for line in self.k.range(self.first_line, self.last_line):
            image, plane = unravel(line, (None, self.walks[0].count))
            yield image, plane, (line - self.first_line) * self.width

    def advance(self, row: Value, top: Value, group: Value, front: Value, back: Value) -> Value:
        """Unfold rows [front, back) of the slots that `row` lacks. Returns its first tap's slot."""
        k, (planes, down, across), channels = self.k, self.walks, self.channels
        turn = row * self.blocks.fresh % down.taps
        for tap in k.range(where(row == top, 0, down.taps - self.blocks.fresh), down.taps):
            slot = where(turn + tap < down.taps, turn + tap, turn + tap - down.taps)
            source_row = down.source(row, tap)
            for other in k.range(front // channels, ceil_div(back, channels)):
                plane_tap, column_tap = unravel(other, (None, across.taps))
                origin = other * channels
                taken = at_least(front - origin, 0), at_most(back - origin, channels)
                rows = self.slots.at(slot * (back - front) + origin - front, 0)
                for image, plane, start in self.lines():
                    source = image, group * channels, planes.source(plane, plane_tap), source_row
                    self._unfold_line(rows.at(0, start), source, column_tap, taken)
                    # The next line overwrites what the last vector of this one spilled.
                    k.barrier()
        return turn

    def _unfold_line(self, to: Tile, source: Any, tap: Value, taken: tuple[Value, Value]) -> None:
        k, x, across, (image, first_channel, plane, row) = self.k, self.x, self.walks[2], source
        size = where(within(plane, x.shape[2]) & within(row, x.shape[3]), x.shape[4], 0)
        for column in k.range(0, self.width, k.width):
            inside = across.lanes_inside(k, self.left + column, tap, size)
            columns = across.source(self.left + column + k.lane, tap)
            for channel in k.range(*taken):
                at = image, first_channel + channel, plane, row, columns
                to[channel, column + k.lane] = load_or(k, 0, inside, x, at)

    def runs(self, turn: Value, joined: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Each run of slots' first tap, first slot and length, which is 1 unless `joined`."""
        taps = self.walks[1].taps
        for run in self.k.range(where(joined, 1 + (turn > 0), taps)):
            tap = where(joined, run * (taps - turn), run)
            slot = where(turn + tap < taps, turn + tap, turn + tap - taps)
            yield tap, slot, where(joined, where(run == 0, taps - turn, turn), 1)


def convolve(k: Program, x: Access, weight: Access, out: Access, walks: Any, blocks: Any) -> None:
    """`weight` is `[groups, outputs, vertical taps * other taps * inputs]`."""
    (group, strip, row_block, output_block), blocks = k.position, _Blocks(*blocks)
    planes, down, across = walks = from_arguments(walks)
    ring = _Ring(k, x, walks, blocks, strip, x.shape[1] // weight.shape[0])
    top, bottom = k.span(row_block, blocks.height, down.count)
    first, last = k.span(output_block, blocks.outputs, weight.shape[1])
    depth, outputs = weight.shape[2] // down.taps, last - first
    scratch = k.scratch(1, _budget(k.target, x.dtype)[1], x.dtype.compute)
    sums = Tile(k, scratch.memory, 0, blocks.pitch, 1)
    for front in k.range(0, depth, blocks.chunk):
        chunk = at_most(blocks.chunk, depth - front)
        for row in k.range(top, bottom):
            turn = ring.advance(row, top, group, front, front + chunk)
            for tap, slot, length in ring.runs(turn, chunk == depth):
                factors = weight.tile(group).at(first, tap * depth + front)
                tiles = sums.at((row - top) * outputs, 0), factors, ring.slots.at(slot * chunk, 0)
                k.dot(*tiles, outputs, ring.columns, length * chunk, add=front + tap > 0)
    for image, plane, start in ring.lines():
        for output in k.range(outputs):
            at = image, group * weight.shape[1] + first + output, planes.result(plane)
            for row in k.range(top, bottom):
                for column in k.lanes(ring.width):
                    total = sums[(row - top) * outputs + output, start + column]
                    out[(*at, down.result(row), across.result(ring.left + column))] = total


def convolve_gradient(
    k: Program, x: Access, y: Access, out: Access, walks: Any, blocks: Any, strips: Value
) -> None:
    """`out[part, group, input, taps..., output]` sums over one part of the strips' row blocks."""
    (part, group, chunk_block, output_block), blocks = k.position, _Blocks(*blocks)
    planes, down, across = walks = from_arguments(walks)
    parts, channels, dtype = out.shape[0], out.shape[2], x.dtype.compute
    front, back = k.span(chunk_block, blocks.chunk, planes.taps * across.taps * channels)
    first, last = k.span(output_block, blocks.outputs, out.shape[6])
    chunk, outputs = back - front, last - first
    scratch, turned = (k.scratch(1, _budget(k.target, dtype)[1], dtype) for _ in range(2))
    sums = Tile(k, scratch.memory, 0, round_up(outputs, k.width), 1)
    row_blocks = ceil_div(down.count, blocks.height)
    start, stop = (strips * row_blocks * edge // parts for edge in (part, part + 1))
    for piece in k.range(start, stop):
        strip, row_block = unravel(piece, (None, row_blocks))
        top, bottom = k.span(row_block, blocks.height, down.count)
        ring = _Ring(k, x, walks, blocks, strip, channels)
        packed = turned.as_packed(ring.columns)
        for row in k.range(top, bottom):
            for image, plane, column in ring.lines():
                line = y.tile(image, plane, row).at(ring.left, group * out.shape[6] + first)
                k.copy(packed.at(column, 0), line, ring.width, outputs)
            turn = ring.advance(row, top, group, front, back)
            for tap, slot, length in ring.runs(turn, k.value(True)):
                tiles = sums.at(tap * chunk, 0), ring.slots.at(slot * chunk, 0), packed
                k.dot(*tiles, length * chunk, outputs, ring.columns, (piece > start) | (row > top))
    for place in k.range(front, back):
        plane_tap, column_tap, channel = unravel(place, (None, across.taps, channels))
        for tap in k.range(down.taps):
            for output in k.lanes(outputs):
                total = sums[tap * chunk + place - front, output]
                out[part, group, channel, plane_tap, tap, column_tap, first + output] = total


def _even(extent: int, most: int, multiple: int = 1) -> int:
    """The size that cuts `extent` into the fewest near-equal blocks of about `most` at most."""
    return round_up(ceil_div(extent, ceil_div(extent, max(most, 1))), multiple)


def _strips(
    target: Target, x: Operand, walks: Walks, depth: int, columns: int, unit: int
) -> tuple[_Blocks, int]:
    """Strips of about `columns`, near a multiple of `unit` wide, and how many there are."""
    (planes, down, across), capacity = walks, _budget(target, x.dtype)[0]
    widest = max((capacity // down.taps - target.lanes) // target.panel, 1) * target.panel
    widest = min(widest, round_up(2 * columns, target.panel))
    width = min(_even(across.count, widest, target.panel), across.count)
    total = x.shape[0] * planes.count

    def cost(lines: int) -> float:
        whole, rest = divmod(total, lines)
        padded = whole * round_up(lines * width, unit) + round_up(rest * width, unit)
        return padded * (1 + abs(lines * width - columns) / columns / 32)

    lines = min(range(1, min(total, widest // width) + 1), key=cost)
    pitch = round_up((lines - 1) * width + round_up(width, target.lanes), target.lanes)
    advance, uneven = divmod(down.stride, down.spacing)
    fresh = down.taps if uneven else min(advance, down.taps)
    blocks = _Blocks(lines, width, pitch, _even(depth, capacity // (down.taps * pitch)), fresh)
    return blocks, ceil_div(total, lines) * ceil_div(across.count, width)


def _upwards(walk: Walk) -> Walk:
    """The same results in reverse order."""
    last = walk.count - 1
    return walk._replace(
        start=walk.source(last, 0), stride=-walk.stride, first=walk.result(last), step=-walk.step
    )


def _taps_of(weight: Operand, walks: Walks) -> Operand:
    ((buffer, offset, axes),) = weight.leaves
    taken = []
    for walk, ((_, stride),) in zip(walks, axes[3:]):
        offset += walk.first_tap * stride
        taken.append(coalesce([(walk.taps, stride * walk.tap_step)]))
    leaf = Leaf(buffer, offset, (*axes[:3], *taken))
    shape = (*weight.shape[:3], *(walk.taps for walk in walks))
    return Operand(shape, weight.dtype, (leaf,), weight.formulas)


def correlate(plan: Launcher, x: Operand, weight: Operand, out: Operand, walks: Walks) -> None:
    target, (planes, down, across), (groups, outputs) = plan.target, walks, weight.shape[:2]
    walks = planes, down if down.spacing > 0 else _upwards(down), across
    weight = _taps_of(weight, walks)
    ordered = weight.grouped(0, 1, (4, 3, 5, 2))
    depth = ordered.shape[2] // down.taps
    if ordered.dtype is not x.dtype.compute or ordered.leaves[0].axes[2] != (
        (depth * down.taps, 1),
    ):
        source, ordered = ordered, plan.temporary(ordered.shape, x.dtype.compute)
        copy(plan, source, ordered)
    # Large weights come from a distant cache, so each pass over them serves more columns.
    columns = _FORWARD_COLUMNS * (1 if outputs * ordered.shape[2] <= 1 << 16 else 2)
    blocks, strips = _strips(target, x, walks, depth, columns, target.panel)
    rows = _budget(target, x.dtype)[1] // blocks.pitch
    wanted = ceil_div(4 * target.parallelism, groups * strips)
    output_block = _even(outputs, min(rows // min(down.count, 4), max(outputs // wanted, 96)))
    wanted = ceil_div(wanted, ceil_div(outputs, output_block))
    height = _even(down.count, min(rows // output_block, max(down.count // wanted, 4)))
    blocks = blocks._replace(height=height, outputs=output_block)
    grid = groups, strips, ceil_div(down.count, height), ceil_div(outputs, output_block)
    flops = 2 * weight.numel * x.shape[0] * planes.count * down.count * across.count
    plan.launch(convolve, grid, x, ordered, out, as_arguments(walks), tuple(blocks), flops=flops)


def weight_gradient(
    plan: Launcher, x: Operand, y: Operand, out: Operand, walks: Walks, groups: int
) -> None:
    target, (planes, down, across), dtype = plan.target, walks, x.dtype.compute
    outputs, inputs, capacity = out.shape[0] // groups, out.shape[1], _budget(target, dtype)[1]
    depth = planes.taps * across.taps * inputs
    columns = min(_GRADIENT_COLUMNS, capacity // target.panel // 4)
    blocks, strips = _strips(target, x, walks, depth, columns, 1)
    widest = min(capacity // max(blocks.pitch, down.taps), _GRADIENT_OUTPUTS)
    output_block = _even(outputs, max(widest // target.panel, 1) * target.panel, target.panel)
    chunk = _even(depth, min(blocks.chunk, capacity // (down.taps * output_block)))
    grid = groups, ceil_div(depth, chunk), ceil_div(outputs, output_block)
    wanted = max(_GRADIENT_PROGRAMS // (groups * grid[1] * grid[2]), 1)
    height = _even(down.count, max(down.count // ceil_div(wanted, strips), 8))
    parts = min(wanted, strips * ceil_div(down.count, height))
    blocks = blocks._replace(chunk=chunk, height=height, outputs=output_block)
    sums = plan.temporary((parts, groups, *out.shape[1:], outputs), dtype)
    arguments = x, y.grouped(0, 2, 3, 4, 1), sums, as_arguments(walks), tuple(blocks), strips
    flops = 2 * y.numel * depth * down.taps
    plan.launch(convolve_gradient, (parts, *grid), *arguments, flops=flops)
    total = sums.select(0, 0) if parts == 1 else plan.temporary(sums.shape[1:], dtype)
    if parts > 1:
        lower_reduce(plan, sums, total, "add", (0,))
    copy(plan, total.grouped((0, 5), 1, 2, 3, 4), out)
