"""The CPU's matrix product: packing and cache blocking around the register tile.

A program owns a block of the result. For each slab of the depth it takes bands of `a` through its
packed columns of `b`, which stay in the second-level cache. A thread keeps what it has packed for
its next program, so blocks can be small enough for a faster core to take more of them.

Only the cut of the depth affects rounding, and it depends on the shape alone.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple

from gradloom.backends.cpu.printer import MEMO
from gradloom.graph.scalar import at_most, ceil_div, round_up
from gradloom.kernels.access import Access
from gradloom.kernels.blocks import GROUP, PANEL, BlockFactor, Group
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program
from gradloom.kernels.launch import Launcher
from gradloom.kernels.operand import Operand
from gradloom.kernels.reduce import lower_reduce
from gradloom.kernels.rows import prefetch
from gradloom.kernels.tile import Tile

if TYPE_CHECKING:
    from gradloom.backends.cpu.target import CpuTarget

SLAB = 256
# An epilogue touches short stretches of cold rows, so it asks for them this many rows ahead.
EPILOGUE_AHEAD = 2
_SLAB_BYTES = 256 << 10
_PACKED_BYTES = 1024 << 10
_SUMS_BYTES = 1536 << 10
_MAX_COLUMNS = 1024
_BAND = 48
_PROGRAMS_PER_THREAD = 8
# With this few rows, `b` is read where it lies, a few long rows at a time.
_THIN_ROWS, _THIN_SLAB = 12, 8
# A result smaller than this has too few blocks to share out, so its depth is cut instead.
_SMALL_RESULT = 64 * 64
_MAX_DEPTH_PARTS = 32


class _Variant(NamedTuple):
    packs_a: bool
    packs_b: bool
    # Sum in the result itself, not in scratch memory that an epilogue then stores band by band.
    direct: bool


def unpack(
    k: Program, out: Tile, b: Any, corner: tuple[Value, Value], depth: Value, columns: Value
) -> None:
    """As `k.copy` from a `BlockFactor`. It writes whole groups and panels."""
    (format, codes, scales, turned), (start, left) = b, corner

    def fill(tile: Tile, row: Value, column: Value, rows: Value, groups: Any) -> None:
        """`tile[j, i]` is the matrix's element at `row + i` and `column + j`."""
        for i in k.range(0, rows, k.width):
            to = replace(tile.at(0, i), panel_stride=None)
            for number in k.range(groups):
                at = (row + i) // PANEL, (row + i) % PANEL + k.lane, column // GROUP + number
                for j, weight in enumerate(Group(format, codes, scales, *at).weights()):
                    to[number * GROUP + j, k.lane] = weight

    if not turned:
        fill(out, left, start, columns, depth // GROUP)
        return
    step = max(GROUP, k.target.panel)
    stage = k.scratch(step, SLAB + k.width, out.dtype)
    for first in k.range(0, columns, step):
        fill(stage, start, left + first, depth, (count := at_most(step, columns - first)) // GROUP)
        k.copy(out.at(0, first), stage.T, depth, count)


def matmul(
    k: Program, a: Access, b: Any, out: Access, block: tuple[Value, ...], variant: _Variant
) -> None:
    """`out[part, batch]` is the product over one part of the depth."""
    part, batch, region, column_block, row_block = k.position
    height, width, region_height, part_depth, slab, keeps = block
    dtype = out.dtype.compute
    top = region * region_height + row_block * height
    bottom = at_most(top + height, at_most((region + 1) * region_height, a.shape[1]))
    left, right = k.span(column_block, width, out.shape[3])
    front, back = k.span(part, part_depth, a.shape[2])
    columns = right - left
    panels = k.scratch(1, _PACKED_BYTES // dtype.itemsize, dtype)
    band_copy = k.scratch(SLAB, _BAND + 8, dtype)
    if variant.direct:
        sums = out.tile(part, batch).at(top, left)
    else:
        scratch = k.scratch(1, _SUMS_BYTES // dtype.itemsize, dtype)
        sums = Tile(k, scratch.memory, 0, round_up(columns, k.width), 1)
    block_of_b = (part * out.shape[1] + batch) * out.shape[3] + left
    is_packed = k.load(MEMO, 0) == block_of_b
    with k.when(keeps):
        k.store(MEMO, 0, block_of_b)
    for start in k.range(front, back, slab):
        depth = at_most(slab, back - start)
        right_side = panels.at(0, keeps * (start - front) * width).as_packed(depth)
        if not isinstance(b, Access):
            with k.when(~is_packed):
                unpack(k, right_side, b, (start, left), depth, columns)
        elif variant.packs_b:
            with k.when(~is_packed):
                k.copy(right_side, b.tile(batch).at(start, left), depth, columns)
        else:
            right_side = b.tile(batch).at(start, left)
        for row in k.range(top, bottom, _BAND):
            rows, band = at_most(_BAND, bottom - row), a.tile(batch).at(row, start)
            if variant.packs_a:
                k.copy(band_copy, band.T, depth, rows)
                band = band_copy.T
            # With one slab nothing is carried over, so every band can use the same scratch rows.
            totals = sums.at((row - top) * (variant.direct or back - front > slab), 0)
            k.dot(totals, band, right_side, rows, columns, depth, add=start > front)
            with k.when(not variant.direct and start + slab >= back):
                for i in k.range(rows):
                    for j in k.lanes(columns):
                        prefetch(out, part, batch, row + i + EPILOGUE_AHEAD, left + j)
                        out[part, batch, row + i, left + j] = totals[i, j]


def even_blocks(extent: int, count: int, multiple: int = 1) -> int:
    """The size that cuts `extent` into at most `count` near-equal blocks."""
    return round_up(ceil_div(extent, count), multiple)


def _regions(
    target: CpuTarget, shape: tuple[int, int, int], widest: int, kept: int, reads_a: int, unit: int
) -> tuple[int, int]:
    """The height and width of the regions that each share one packed block of `b`.

    Picks the cut that finishes soonest, counting what is packed or read again, and idle threads.
    A thread can keep a block that is at most `kept` wide.
    """
    (copies, rows, columns), threads = shape, target.parallelism
    fewest = ceil_div(columns, widest)
    candidates = []
    cuts = fewest, round_up(fewest, threads), *[fewest << n for n in range(6)]
    for width in {even_blocks(columns, across, unit) for across in cuts}:
        across = copies * ceil_div(columns, width)
        for down in {1, threads, ceil_div(threads, across)}:
            height = even_blocks(rows, down, 6)
            regions = across * ceil_div(rows, height)
            # In multiply-adds: packing an element costs about 12.
            each = height * width + reads_a * height + 12 * width
            # A region that is short, or is not kept, is one program, which threads cannot share.
            is_shared = height >= 4 * _BAND and width <= kept
            turns = max(regions / threads, 1) if is_shared else ceil_div(regions, threads)
            candidates.append((turns * each, height, -width))
    _, height, width = min(candidates)
    return height, -width


def cut_depth(launcher: Launcher, a: Operand, out: Operand, step: int) -> tuple[int, Operand, bool]:
    """The depth of a part, the result with a first axis of parts, and whether to sum in it."""
    (batches, _, depth), columns, dtype = a.shape, out.shape[2], out.dtype.compute
    parts = min(depth // SLAB, _MAX_DEPTH_PARTS) if out.numel < _SMALL_RESULT else 1
    part_depth = even_blocks(depth, parts & -2 or 1, step)
    parts = ceil_div(depth, part_depth)
    result = (
        out.split(0, 1, batches) if parts == 1 else launcher.temporary((parts, *out.shape), dtype)
    )
    *_, row_runs, column_runs = result.all_views[0].axes
    whole_vectors = column_runs == ((columns, 1),) and columns % launcher.target.lanes == 0
    direct = result.is_plain and result.dtype is dtype and whole_vectors and len(row_runs) == 1
    return part_depth, result, direct


def with_factor(
    launcher: Launcher, b: Operand | BlockFactor, result: Operand, width: int
) -> tuple[Launcher, Any]:
    """The launcher for blocks of `width` columns, and `b` as its kernel's argument."""
    if isinstance(b, Operand):
        return launcher.wide_for(result, width), b
    # A block format's panel holds no more lanes than one vector has.
    return launcher, tuple(b)


def lower_matmul(
    launcher: Launcher, target: CpuTarget, a: Operand, b: Operand | BlockFactor, out: Operand
) -> None:
    (batches, rows, depth), columns, dtype = a.shape, out.shape[2], out.dtype.compute
    # Cuts keep to whole groups of a block format, which is always packed.
    step, (down, along) = (1, b.strides[1:]) if isinstance(b, Operand) else (GROUP, (0, 0))
    part_depth, result, direct = cut_depth(launcher, a, out, step)
    parts, unit = result.shape[0], max(step, target.panel)
    unpacked_rows = 2 * _BAND if down <= 4 * target.panel else _THIN_ROWS
    variant = _Variant(
        # A tile would read a cache line of a long-strided `a` for every step.
        packs_a=a.dtype is not dtype or (a.strides[2] > _BAND and columns > 2 * target.panel),
        packs_b=along != 1 or getattr(b, "dtype", None) is not dtype or rows > unpacked_rows,
        direct=direct,
    )
    deepest = SLAB if variant.packs_b or down <= SLAB else _THIN_SLAB
    slab = even_blocks(part_depth, ceil_div(part_depth, deepest), max(step, 4))
    widest = min(_SLAB_BYTES // (slab * dtype.itemsize), _MAX_COLUMNS) // unit * unit
    reads_a = 12 if variant.packs_a else 4
    shape, kept = (parts * batches, rows, columns), _PACKED_BYTES // (part_depth * dtype.itemsize)
    region_height, width = _regions(target, shape, widest, kept, reads_a, unit)
    keeps = width <= kept
    grid = parts, batches, ceil_div(rows, region_height), ceil_div(columns, width)
    regions = grid[0] * grid[1] * grid[2] * grid[3]
    pieces = ceil_div(region_height, _SUMS_BYTES // (width * dtype.itemsize) // _BAND * _BAND)
    if keeps:
        wanted = ceil_div(_PROGRAMS_PER_THREAD * target.parallelism, regions)
        # Short blocks keep their sums in the cache from one slab to the next.
        cached = ceil_div(region_height, 4 * _BAND) if part_depth > slab else 1
        pieces = max(pieces, cached, min(wanted, region_height // (_BAND // 2)))
    # Whole bands of a transposed `a` start on cache lines.
    height = even_blocks(region_height, pieces, _BAND if variant.packs_a and keeps else 6)
    block = height, width, region_height, part_depth, slab, int(keeps)
    flops = 2 * out.numel * depth
    grid_of_blocks = (*grid, ceil_div(region_height, height))
    own, factor = with_factor(launcher, b, result, width)
    own.launch(matmul, grid_of_blocks, a, factor, result, block, variant, flops=flops)
    if parts > 1:
        lower_reduce(launcher, result, out, "add", (0,))
