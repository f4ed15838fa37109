"""3 x 3 convolution at stride 1 by Winograd's minimal filtering: down to a quarter of the products.

Results come in square *patches*. At each of the points that `filtering` carries inputs and weights
to, convolution is one matrix product: `[patch, input] @ [input, output]`. A program transforms a
block of one factor as it goes. The other factor, which is the smaller, is transformed *ahead*.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from copy import copy
from functools import partial
from math import prod
from typing import Any, NamedTuple

from gradloom.graph.dtypes import float32
from gradloom.graph.scalar import at_most, ceil_div, round_up
from gradloom.kernels.access import Access
from gradloom.kernels.convolution.filtering import FILTERINGS, Filtering, both_ways
from gradloom.kernels.convolution.regions import Region, flattened, store_turned
from gradloom.kernels.convolution.strips import GRADIENT_PROGRAMS, even_size, finer, share
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program, unravel
from gradloom.kernels.launch import Launcher
from gradloom.kernels.operand import Operand
from gradloom.kernels.pointwise import with_single_runs
from gradloom.kernels.reduce import lower_reduce
from gradloom.kernels.target import Target
from gradloom.kernels.tile import Tile
from gradloom.kernels.windows import Stencils

# The channels at a row and a column of a patch, or of its points.
Square = Callable[..., Tile]

_TAPS = 9
# The most that a block may have.
_PATCHES, _INPUTS, _OUTPUTS = 64, 64, 128
_GRADIENT_OUTPUTS = 64
_FEWEST_PATCHES = 12
# The inputs of a block of weights that one program transforms ahead.
_SLICE = 16
# The inputs whose weights are transposed at once. One input's nine taps would waste most lanes.
_TOGETHER = 16
# A cache line between the points keeps them in different cache sets.
_GAP = 16
# With fewer, the transforms cost more than they save.
_MIN_CHANNELS, _MIN_PATCHES = 16, 4
# With more, a gradient's factors would take too much memory to be transformed ahead.
_MOST_PATCHES_AHEAD = 512
_SCRATCH_BYTES = 3 << 20


class Blocks(NamedTuple):
    """The patches, as images, rows and columns: how many there are, and how many make a block."""

    total: tuple[Any, Any, Any]
    size: tuple[Any, Any, Any]

    @staticmethod
    def cut(total: tuple[int, int, int], most: int) -> Blocks:
        columns = even_size(total[2], min(most, _PATCHES))
        rows = even_size(total[1], min(most, _PATCHES) // columns)
        return Blocks(total, (even_size(total[0], most // (rows * columns)), rows, columns))

    @property
    def counts(self) -> list[Any]:
        return [*map(ceil_div, self.total, self.size)]


class _Block:
    """One block of patches, in a kernel. A patch's row in a matrix is its place in the block."""

    def __init__(self, k: Program, blocks: Any, index: Value, filtering: Filtering) -> None:
        self.k, self.filtering, (total, size) = k, filtering, blocks
        self.spans = [*map(k.span, unravel(index, Blocks(*blocks).counts), size, total)]
        self.shape = [stop - start for start, stop in self.spans]
        self.patches = prod(self.shape)

    def region(self, stage: Tile, frame: Any, halo: int, channels: Value) -> Region:
        """What the patches cover. `frame` has an image's size, and its first patch's corner."""
        side, (size, origin) = self.filtering.patch, frame
        corner = [at + start * side for at, (start, _) in zip(origin, self.spans[1:])]
        return Region(stage, size, corner, [n * side + halo for n in self.shape[1:]], channels)

    def images(self) -> Iterator[Value]:
        return self.k.range(*self.spans[0])

    def squares(self, image: Value, region: Region) -> Iterator[tuple[Value, Square]]:
        """Each patch's row in a matrix, and its pixels."""
        side, (_, rows, columns) = self.filtering.patch, self.shape
        for row in self.k.range(rows):
            for column in self.k.range(columns):
                patch = ((image - self.spans[0][0]) * rows + row) * columns + column
                yield patch, _square(region.at(row * side, column * side), region.size[1])


def _square(corner: Tile, pitch: Any) -> Square:
    """Of a tile that has a row for each place."""
    return lambda i, j: corner.at(i * pitch, 0).at(j, 0)


def _transform(
    between: Tile, function: Any, side: int, source: Square, to: Square, channels: Value
) -> None:
    """`both_ways` for all channels. Unrolled, its addresses would not fit in registers."""
    k, count, halfway = between.k, 0, _square(between, side)

    def along(sources: list[Tile], target: Callable[[int], Tile]) -> int:
        for channel in k.range(0, channels, k.width):
            values = function([k.load(x.memory, x.index(0, channel) + k.lane) for x in sources])
            for out, value in zip(map(target, range(len(values))), values):
                k.store(out.memory, out.index(0, channel) + k.lane, value)
        return len(values)

    for j in k.range(side):
        count = along([source(i, j) for i in range(side)], partial(halfway, j=j))
    for i in k.range(count):
        along([halfway(i, j) for j in range(side)], partial(to, i))


class _Points:
    """A matrix for each point, from a tile with a row for each."""

    def __init__(self, memory: Tile, rows: Any, columns: Any, packed: bool = False) -> None:
        self.k, self.stride = memory.k, memory.row_stride
        self.first = Tile(self.k, memory.memory, memory.offset, round_up(columns, self.k.width), 1)
        self.first = self.first.as_packed(rows) if packed else self.first

    def __call__(self, point: Any) -> Tile:
        return self.first.shifted(point * self.stride)

    def at(self, row: Any, column: Any) -> _Points:
        moved = copy(self)
        moved.first = self.first.at(row, column)
        return moved

    def square(self, row: Value, filtering: Filtering) -> Square:
        return lambda i, j: self(i * (filtering.patch + 2) + j).at(row, 0)

    def load(self, count: int, row: Value, column: Value) -> list[Value]:
        start = self.first.index(row, column) + self.k.lane
        return [self.k.load(self.first.memory, start + n * self.stride) for n in range(count)]

    def store(self, values: Sequence[Value], row: Value, column: Value) -> None:
        start = self.first.index(row, column) + self.k.lane
        for point, value in enumerate(values):
            self.k.store(self.first.memory, start + point * self.stride, value)


def _scratch(k: Program, filtering: Filtering, size: int) -> Tile:
    return k.scratch(filtering.points, size + _GAP, float32)


def _stage(k: Program, filtering: Filtering) -> Tile:
    """Room for a region of inputs, which is largest for one long row of patches, or of results."""
    side = filtering.patch
    inputs, results = (side + 2) * (side * _PATCHES + 2), side * side * _PATCHES
    return k.scratch(1, max((inputs + 1) * _INPUTS, (results + 1) * _OUTPUTS), float32)


class _Source(NamedTuple):
    """Images, in a kernel. With a `halo` they are inputs, and without one results."""

    x: Access
    frame: Any
    halo: int

    def transform(
        self, block: _Block, stage: Tile, first: Value, count: Value, to: _Points
    ) -> None:
        filtering, between = block.filtering, _scratch(block.k, block.filtering, _OUTPUTS)
        transform = filtering.inputs_to_points if self.halo else filtering.results_to_points
        region = block.region(stage, self.frame, self.halo, count)
        region.clear()
        for image in block.images():
            region.load(self.x, image, first, count)
            for patch, pixels in block.squares(image, region):
                points, side = to.square(patch, filtering), filtering.patch + self.halo
                _transform(between, transform, side, pixels, points, count)


def _transform_weights(
    weight: Access, at: Any, counts: Any, order: Any, filtering: Filtering, to: _Points
) -> None:
    """`weight` is `[groups, inputs, taps, outputs]`, and `at` a group, an input and an output.

    `order` says whether the taps are flipped, and how many inputs' taps lie one after another.
    """
    k, (group, front, first), (inputs, outputs) = weight.k, at, counts
    (flipped, together), taps = order, k.scratch(_TOGETHER * _TAPS, _OUTPUTS + _GAP, float32)
    rows = [taps.at(tap + flipped * (_TAPS - 1 - 2 * tap), 0) for tap in range(_TAPS)]
    for start in k.range(0, inputs, together):
        count = at_most(together, inputs - start)
        k.copy(taps, weight.tile(group, front + start).at(0, first), count * _TAPS, outputs)
        for channel in k.range(count):
            ahead = weight.tile(group, front + start + channel + together + 1).at(0, first)
            for output in k.range(0, outputs, k.width):
                for each in range(k.width):
                    ahead.prefetch(0, output + each)
                square = [row[channel * _TAPS, output + k.lane] for row in rows]
                to.store(both_ways(filtering.taps_to_points, square), start + channel, output)


def transform_weights(
    k: Program, weight: Access, out: Access, sizes: Any, order: Any, filtering: Filtering
) -> None:
    *place, piece = group, output_block, input_block, _ = k.position
    front, back = k.span(input_block, sizes[0], weight.shape[1])
    first, last = k.span(output_block, sizes[1], weight.shape[3])
    start, stop = k.span(piece, _SLICE, back - front)
    to = _Points(out.tile(*place), back - front, last - first, packed=True).at(start, 0)
    counts = stop - start, last - first
    _transform_weights(weight, (group, front + start, first), counts, order, filtering, to)


def transform_images(
    k: Program, x: Access, frame: Any, out: Access, blocks: Any, size: Value, how: Any
) -> None:
    (group, index, channel_block, piece), (filtering, has_halo) = k.position, how
    block, channels = _Block(k, blocks, index, filtering), x.shape[1] // out.shape[0]
    first, last = k.span(channel_block, size, channels)
    start, stop = k.span(piece, k.target.panel, last - first)
    memory = out.tile(group, index, channel_block)
    to = _Points(memory, block.patches, last - first, packed=not has_halo).at(0, start)
    source, stage = _Source(x, frame, 2 * has_halo), _stage(k, filtering)
    with k.when(start < stop):
        source.transform(block, stage, group * channels + first + start, stop - start, to)


def _factor(
    k: Program, x: Access, frame: Any, halo: int, filtering: Filtering, stage: Tile
) -> Callable[..., _Points]:
    """Gives a block of images at the points. Without a `frame`, `x` was transformed ahead."""
    room = None if frame is None else _scratch(k, filtering, _PATCHES * _INPUTS)

    def points(block: _Block, place: Any, first: Value, count: Value) -> _Points:
        to = _Points(room or x.tile(*place), block.patches, count, packed=not halo)
        if room is not None:
            _Source(x, frame, halo).transform(block, stage, first, count, to)
        return to

    return points


def winograd(
    k: Program,
    x: Access,
    weight: Access,
    out: Access,
    frames: Any,
    blocks: Any,
    channels: Any,
    order: Any,
    filtering: Filtering,
) -> None:
    (group, output_block, index), (inputs, outputs, chunk, most) = k.position, channels
    block, stage = _Block(k, blocks, index, filtering), _stage(k, filtering)
    first, last = k.span(output_block, most, outputs)
    sums = _Points(_scratch(k, filtering, _PATCHES * _OUTPUTS), block.patches, last - first)
    inputs_at = _factor(k, x, frames[0], 2, filtering, stage)
    for input_block in k.range(ceil_div(inputs, chunk)):
        front = input_block * chunk
        counts = at_most(chunk, inputs - front), last - first
        left = inputs_at(block, (group, index, input_block), group * inputs + front, counts[0])
        if frames[0] is None:
            right = _Points(_scratch(k, filtering, _INPUTS * _OUTPUTS), *counts, packed=True)
            _transform_weights(weight, (group, front, first), counts, order, filtering, right)
        else:
            right = _Points(weight.tile(group, output_block, input_block), *counts, packed=True)
        for point in k.range(filtering.points):
            tiles = sums(point), left(point), right(point)
            k.dot(*tiles, block.patches, counts[1], counts[0], add=front > 0)
    between = _scratch(k, filtering, _OUTPUTS)
    region = block.region(stage, frames[1], 0, last - first)
    for image in block.images():
        for patch, pixels in block.squares(image, region):
            points, side = sums.square(patch, filtering), filtering.patch + 2
            _transform(between, filtering.points_to_results, side, points, pixels, last - first)
        region.store(out, image, group * outputs + first, last - first)


def winograd_gradient(
    k: Program,
    x: Access,
    y: Access,
    out: Access,
    frames: Any,
    blocks: Any,
    channels: Any,
    filtering: Filtering,
) -> None:
    """`out[part, output, input and tap]` sums over one part of the blocks."""
    (part, group, input_block, output_block), (inputs, outputs, chunk, most) = k.position, channels
    front, back = k.span(input_block, chunk, inputs)
    first, last = k.span(output_block, most, outputs)
    rows, columns, stage = back - front, last - first, _stage(k, filtering)
    sums = _Points(_scratch(k, filtering, _INPUTS * _GRADIENT_OUTPUTS), rows, columns)
    inputs_at = _factor(k, x, frames[0], 2, filtering, stage)
    results_at = _factor(k, y, frames[1], 0, filtering, stage)
    start, stop = share(k, part, out.shape[0], prod(Blocks(*blocks).counts))
    for index in k.range(start, stop):
        block = _Block(k, blocks, index, filtering)
        left = inputs_at(block, (group, index, input_block), group * inputs + front, rows)
        right = results_at(block, (group, index, output_block), group * outputs + first, columns)
        for point in k.range(filtering.points):
            tiles = sums(point), left(point).T, right(point)
            k.dot(*tiles, rows, columns, block.patches, add=index > start)
    taps = k.scratch(_INPUTS * _TAPS + k.width, _GRADIENT_OUTPUTS, float32)
    for row in k.range(rows):
        for column in k.range(0, columns, k.width):
            values = both_ways(filtering.points_to_taps, sums.load(filtering.points, row, column))
            for tap, value in enumerate(values):
                taps[row * _TAPS + tap, column + k.lane] = value
    corner = part, group * outputs + first, front * _TAPS
    store_turned(lambda row: taps.at(row, 0), out, corner, columns, rows * _TAPS)


def _patches(x: Operand, stencils: Stencils, filtering: Filtering) -> tuple[int, int, int]:
    _, down, across = (ceil_div(stencil.count, filtering.patch) for stencil in stencils)
    return x.shape[0], down, across


def _products(x: Operand, stencils: Stencils, filtering: Filtering) -> int:
    """For one input and one output. Transforming their weight costs as much as a few patches."""
    return filtering.points * (prod(_patches(x, stencils, filtering)) + _MIN_PATCHES)


def _cheapest(x: Operand, stencils: Stencils) -> Filtering:
    return min(FILTERINGS, key=lambda filtering: _products(x, stencils, filtering))


def suits(target: Target, x: Operand, stencils: Stencils, channels: int) -> bool:
    """`channels` is the smaller of a group's input and output counts."""
    planes, down, across = stencils
    direct = _TAPS * x.shape[0] * down.count * across.count
    return (
        x.dtype.compute is float32
        and target.scratch_bytes >= _SCRATCH_BYTES
        and planes.count == planes.taps == x.shape[2] == 1
        and planes.start == planes.first == planes.first_tap == 0
        and all((w.taps, w.stride, abs(w.spacing), w.step) == (3, 1, 1, 1) for w in (down, across))
        and channels >= _MIN_CHANNELS
        and 3 * _products(x, stencils, _cheapest(x, stencils)) <= 2 * direct
    )


def _frames(x: Operand, stencils: Stencils) -> tuple[Any, Any]:
    """For the inputs and for the results, an image's size and its first patch's corner."""
    _, down, across = stencils
    corner = down.ascending.start, across.ascending.start
    return (x.shape[3:], corner), ((down.count, across.count), (0, 0))


def _ahead(launcher: Launcher, grid: Sequence[int], filtering: Filtering, size: int) -> Operand:
    return launcher.temporary((*grid, filtering.points, round_up(size, _GAP) + _GAP), float32)


def _images_ahead(
    launcher: Launcher, x: Operand, frame: Any, groups: int, blocks: Blocks, size: int, how: Any
) -> Operand:
    grid = groups, prod(blocks.counts), ceil_div(x.shape[1] // groups, size)
    out = _ahead(launcher, grid, how[0], prod(blocks.size) * round_up(size, launcher.target.panel))
    pieces = ceil_div(size, launcher.target.panel)
    launcher.launch(transform_images, (*grid, pieces), x, frame, out, tuple(blocks), size, how)
    return out


def correlate(
    launcher: Launcher, x: Operand, weight: Operand, out: Operand, stencils: Stencils
) -> None:
    target, (groups, outputs, inputs) = launcher.target, weight.shape[:3]
    filtering, frames = _cheapest(x, stencils), _frames(x, stencils)
    patches, chunk = _patches(x, stencils, filtering), even_size(inputs, _INPUTS, target.lanes)
    weight = with_single_runs(launcher, weight.narrow(3, 0, 1).grouped(0, 2, (3, 4, 5), 1))
    order = int(stencils[1].spacing < 0), _TOGETHER if weight.strides[1:3] == (_TAPS, 1) else 1
    x, wanted = flattened(launcher, x), ceil_div(4 * target.parallelism, groups)
    # Cutting the patches and the outputs changes no sum, so that may follow the thread count.
    if prod(patches) < outputs:
        # Each block transforms the weights anew, so the blocks are twice as long and half as wide.
        along = prod(patches), 2 * _PATCHES, _FEWEST_PATCHES
        blocks = Blocks.cut(
            patches, *finer(target, groups * ceil_div(outputs, target.panel), along)
        )
        widest = min(outputs * prod(blocks.counts) // wanted, _OUTPUTS // 2)
        most = even_size(outputs, widest, target.panel)
        x = _images_ahead(launcher, x, frames[0], groups, blocks, chunk, (filtering, True))
        frames = None, frames[1]
    else:
        blocks = Blocks.cut(patches, min(max(prod(patches) // wanted, _FEWEST_PATCHES), _PATCHES))
        widest = outputs * prod(blocks.counts) // target.parallelism
        most = even_size(outputs, min(max(widest, target.panel), _OUTPUTS), target.panel)
        grid = groups, ceil_div(outputs, most), ceil_div(inputs, chunk)
        points = _ahead(launcher, grid, filtering, chunk * most)
        launcher.launch(
            transform_weights,
            (*grid, ceil_div(chunk, _SLICE)),
            weight,
            points,
            (chunk, most),
            order,
            filtering,
        )
        weight = points
    launcher.launch(
        winograd,
        (groups, ceil_div(outputs, most), prod(blocks.counts)),
        *(x, weight, out.grouped(0, 1, (2, 3, 4)), frames, tuple(blocks)),
        *((inputs, outputs, chunk, most), order, filtering),
        flops=2 * filtering.points * prod(patches) * groups * inputs * outputs,
    )


def weight_gradient(
    launcher: Launcher, x: Operand, y: Operand, out: Operand, stencils: Stencils, groups: int
) -> None:
    target, outputs, inputs = launcher.target, out.shape[0] // groups, out.shape[1]
    filtering, frames = _cheapest(x, stencils), _frames(x, stencils)
    blocks = Blocks.cut(patches := _patches(x, stencils, filtering), _PATCHES)
    x, y, out = flattened(launcher, x), flattened(launcher, y), out.grouped((), 0, range(1, 5))
    chunk = even_size(inputs, _INPUTS, target.lanes)
    most = even_size(outputs, _GRADIENT_OUTPUTS, target.panel)
    grid = groups, ceil_div(inputs, chunk), ceil_div(outputs, most)
    # A part ends with a transform and a sum, so it should have two blocks or more.
    parts = max(min(GRADIENT_PROGRAMS // prod(grid), prod(blocks.counts) // 2), 1)
    along = (inputs, chunk, target.lanes), (outputs, most, target.panel)
    chunk, most = finer(target, parts * groups, *along)
    grid = groups, ceil_div(inputs, chunk), ceil_div(outputs, most)
    if min(grid[1:]) > 1 and prod(patches) <= _MOST_PATCHES_AHEAD:
        x = _images_ahead(launcher, x, frames[0], groups, blocks, chunk, (filtering, True))
        y = _images_ahead(launcher, y, frames[1], groups, blocks, most, (filtering, False))
        frames = None, None
    sums = out if parts == 1 else launcher.temporary((parts, *out.shape[1:]), float32)
    launcher.launch(
        winograd_gradient,
        (parts, *grid),
        *(x, y, sums, frames, tuple(blocks), (inputs, outputs, chunk, most), filtering),
        flops=2 * filtering.points * prod(patches) * groups * inputs * outputs,
    )
    if parts > 1:
        lower_reduce(launcher, sums, out.select(0, 0), "add", (0,))
