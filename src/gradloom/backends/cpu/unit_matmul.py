"""The matrix product on a matrix unit. A program is one `dot`, and then its block's epilogue."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from gradloom.backends.cpu import unit_dot
from gradloom.backends.cpu.matmul import (
    EPILOGUE_AHEAD,
    SLAB,
    cut_depth,
    even_blocks,
    unpack,
    with_factor,
)
from gradloom.backends.cpu.matrix_units import MatrixUnit
from gradloom.backends.cpu.unit_dot import BAND, COLUMNS, ROUNDED, SPLIT, Terms
from gradloom.graph.dtypes import bfloat16, float32
from gradloom.graph.scalar import at_most, ceil_div
from gradloom.kernels.access import Access
from gradloom.kernels.blocks import GROUP, BlockFactor
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program
from gradloom.kernels.launch import Fixed, Launcher
from gradloom.kernels.operand import Operand
from gradloom.kernels.reduce import lower_reduce
from gradloom.kernels.rows import prefetch

if TYPE_CHECKING:
    from gradloom.backends.cpu.target import CpuTarget

# The sums of so many rows stay in the second-level cache, beside the packed `b`.
_MOST_ROWS = 512
_TERMS_OF_FLOAT32 = {"high": SPLIT, "medium": ROUNDED}


def unit_matmul(
    k: Program,
    a: Access,
    b: Any,
    out: Access,
    block: tuple[Value, ...],
    unit: MatrixUnit,
    terms: Terms,
    direct: bool,
) -> None:
    """`out[part, batch]` is the product over one part of the depth."""
    (part, batch, column_block, row_block), (height, width, part_depth) = k.position, block
    top, bottom = k.span(row_block, height, a.shape[1])
    left, right = k.span(column_block, width, out.shape[3])
    front, back = k.span(part, part_depth, a.shape[2])
    rows, columns = bottom - top, right - left
    if direct:
        sums = out.tile(part, batch).at(top, left)
    else:
        sums = k.scratch(_MOST_ROWS, COLUMNS + k.width, float32)
    slab = part_depth if isinstance(b, Access) else SLAB
    for start in k.range(front, back, slab):
        depth = at_most(slab, back - start)
        if isinstance(b, Access):
            right_side = b.tile(batch).at(start, left)
        else:
            right_side = k.scratch(SLAB, COLUMNS, float32, packed=True)
            unpack(k, right_side, b, (start, left), depth, columns)
        tiles = sums, a.tile(batch).at(top, start), right_side
        unit_dot.dot(k, unit, terms, tiles, (rows, columns, depth), start > front)
    for i in () if direct else k.range(rows):
        for j in k.lanes(columns):
            prefetch(out, part, batch, top + i + EPILOGUE_AHEAD, left + j)
            out[part, batch, top + i, left + j] = sums[i, j]


def _blocks(
    unit: MatrixUnit, copies: int, rows: int, columns: int, threads: int
) -> tuple[int, int]:
    """The height and width that finish soonest, counting what is packed again, and idle threads."""
    heights, widths = (
        {even_blocks(extent, ceil_div(extent, most) * n, BAND) for n in (1, 2, 3, 4, 6, 8, 16)}
        for extent, most in ((rows, _MOST_ROWS), (columns, COLUMNS))
    )

    def cost(size: tuple[int, int]) -> int:
        height, width = size
        turns = ceil_div(copies * ceil_div(rows, height) * ceil_div(columns, width), threads)
        # In multiply-adds: packing an element costs about 4 of float32's.
        return turns * (height * width + 4 * unit.speedup * (height + width))

    return min(sorted((height, width) for height in heights for width in widths), key=cost)


def try_product(
    launcher: Launcher,
    target: CpuTarget,
    a: Operand,
    b: Operand | BlockFactor,
    out: Operand,
    precision: str,
) -> bool:
    """As `Target.matmul`, if a matrix unit may be used and would pay."""
    (batches, rows, depth), columns = a.shape, out.shape[2]
    types = {a.dtype, b.dtype} if isinstance(b, Operand) else {a.dtype}
    terms = ROUNDED if bfloat16 in types else _TERMS_OF_FLOAT32.get(precision)
    if terms is None or not types <= {bfloat16, float32}:
        return False
    # Each term packs again. A block format is unpacked first, and its integer products are faster.
    cost = len(terms) if isinstance(b, Operand) else 2
    if target.factor_type(bfloat16, min(rows, columns, depth) // cost, cost) is not bfloat16:
        return False
    unit = target.matrix_unit()
    assert unit is not None
    part_depth, result, direct = cut_depth(launcher, a, out, GROUP)
    copies = result.shape[:2]
    height, width = _blocks(unit, copies[0] * batches, rows, columns, target.parallelism)
    grid = *copies, ceil_div(columns, width), ceil_div(rows, height)
    own, factor = with_factor(launcher, b, result, width)
    flops = 2 * out.numel * depth
    own.launch(
        unit_matmul,
        grid,
        *(a, factor, result, (height, width, part_depth), unit, Fixed(terms), direct),
        flops=flops,
        cycles=flops * len(terms) // (16 * unit.speedup) + a.cycles + out.cycles,
    )
    if copies[0] > 1:
        lower_reduce(launcher, result, out, "add", (0,))
    return True
