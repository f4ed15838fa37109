"""The CPU's matrix product: packing and cache blocking around the register tile.

A program owns a block of the result. For each slab of the depth it packs its columns of `b`, which
then stay in the second-level cache, and takes `a` through them a band of rows at a time. Only the
depth's cut affects rounding, and it depends on the shape alone.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from gradloom.graph.scalar import at_most, ceil_div, round_up
from gradloom.kernels.access import Access
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program
from gradloom.kernels.launch import Launcher
from gradloom.kernels.operand import Operand
from gradloom.kernels.reduce import lower_reduce
from gradloom.kernels.tile import Tile

if TYPE_CHECKING:
    from gradloom.backends.cpu.target import CpuTarget

_SLAB = 384
_PACKED_BYTES = 192 << 10
_MAX_COLUMNS = 512
_MAX_ROWS = 1536
_PARTIAL_BYTES = 1536 << 10
_BAND = 48
# A result smaller than this has too few blocks to share out, so its depth is cut instead.
_SMALL_RESULT = 64 * 64
_MAX_DEPTH_PARTS = 32


def matmul(
    k: Program,
    a: Access,
    b: Access,
    out: Access,
    block: tuple[Value, Value, Value, Value],
    packs_a: bool,
    direct: bool,
) -> None:
    """`out[part, batch]` is the product over one part of the depth.

    A `direct` result is summed in place. Any other is summed in scratch memory and then stored,
    which runs its epilogue while the band is still in the cache.
    """
    (part, batch, column_block, row_block), (height, width, part_depth, slab) = k.position, block
    dtype = out.dtype.compute
    top, bottom = k.span(row_block, height, a.shape[1])
    left, right = k.span(column_block, width, b.shape[2])
    front, back = k.span(part, part_depth, a.shape[2])
    columns = right - left
    panels = k.scratch(1, _PACKED_BYTES // dtype.itemsize, dtype)
    band_copy = k.scratch(_SLAB, _BAND + k.width, dtype)
    if direct:
        sums = out.tile(part, batch).at(top, left)
    else:
        scratch = k.scratch(1, _PARTIAL_BYTES // dtype.itemsize, dtype)
        sums = Tile(k, scratch.memory, 0, round_up(columns, k.width), 1)
    for start in k.range(front, back, slab):
        depth = at_most(slab, back - start)
        packed = panels.as_packed(depth)
        k.copy(packed, b.tile(batch).at(start, left), depth, columns)
        for row in k.range(top, bottom, _BAND):
            rows, band = at_most(_BAND, bottom - row), a.tile(batch).at(row, start)
            if packs_a:
                k.copy(band_copy, band.T, depth, rows)
                band = band_copy.T
            # With one slab nothing is carried over, so every band can use the same scratch rows.
            totals = sums.at((row - top) * (direct or back - front > slab), 0)
            k.dot(totals, band, packed, rows, columns, depth, add=start > front)
            with k.when(not direct and start + slab >= back):
                for i in k.range(rows):
                    for j in k.lanes(columns):
                        out[part, batch, row + i, left + j] = totals[i, j]


def _even_blocks(extent: int, count: int, multiple: int) -> int:
    """The size that cuts `extent` into at most `count` near-equal blocks."""
    return round_up(ceil_div(extent, count), multiple)


def _block_shape(
    target: CpuTarget, copies: int, rows: int, columns: int, slab: int, itemsize: int
) -> tuple[int, int]:
    """The height and width that finish soonest, counting packing and threads left idle."""
    panel, threads = target.panel, target.parallelism
    widest = min(_PACKED_BYTES // (slab * itemsize), _MAX_COLUMNS) // panel * panel
    fewest = ceil_div(columns, max(widest, panel))
    candidates = []
    for across in {fewest, round_up(fewest, threads), *(fewest << n for n in range(6))}:
        width = _even_blocks(columns, across, panel)
        tallest = min(_MAX_ROWS, _PARTIAL_BYTES // (width * itemsize) // _BAND * _BAND)
        least = ceil_div(rows, tallest)
        needed = ceil_div(threads, copies * ceil_div(columns, width))
        for down in {least, max(least, needed), round_up(least, threads)}:
            height = _even_blocks(rows, down, 6)
            programs = copies * ceil_div(rows, height) * ceil_div(columns, width)
            # Reading an element into a block costs about as much as 12 multiply-adds.
            time = ceil_div(programs, threads) * (height * width + 12 * (height + width))
            candidates.append((time, -height, width))
    _, height, width = min(candidates)
    return -height, width


def lower_matmul(plan: Launcher, target: CpuTarget, a: Operand, b: Operand, out: Operand) -> None:
    (batches, rows, depth), columns, dtype = a.shape, b.shape[2], out.dtype.compute
    parts = min(depth // 256, _MAX_DEPTH_PARTS) if out.numel < _SMALL_RESULT else 1
    part_depth = ceil_div(depth, parts & -2 or 1)
    parts = ceil_div(depth, part_depth)
    deepest = min(_SLAB, _PACKED_BYTES // (target.panel * dtype.itemsize))
    slab = ceil_div(part_depth, ceil_div(part_depth, deepest))
    height, width = _block_shape(target, parts * batches, rows, columns, slab, dtype.itemsize)
    result = out.split(0, 1, batches) if parts == 1 else plan.temporary((parts, *out.shape), dtype)
    direct = (
        result.is_plain
        and result.dtype is dtype
        and result.all_leaves[0].axes[3] == ((columns, 1),)
        and len(result.all_leaves[0].axes[2]) == 1
        and columns % target.lanes == 0
    )
    # A tile reads a long-strided `a` one cache line per step, which pays only if it is used once.
    packs_a = a.dtype is not dtype or (a.strides[2] > _BAND and width > 2 * target.panel)
    grid = parts, batches, ceil_div(columns, width), ceil_div(rows, height)
    block = height, width, part_depth, slab
    plan.launch(matmul, grid, a, b, result, block, packs_a, direct, flops=2 * out.numel * depth)
    if parts > 1:
        lower_reduce(plan, result, out, "add", (0,))
