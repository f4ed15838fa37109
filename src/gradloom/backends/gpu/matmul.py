"""The GPU's matrix product: a workgroup tile, of which each thread keeps a square in registers.

Operands are loaded by coordinates, so an axis may have several runs, as an unfolded image has.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from gradloom.graph.scalar import at_most, ceil_div, fma, round_up, where
from gradloom.kernels.access import Access
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program, unravel
from gradloom.kernels.launch import Launcher
from gradloom.kernels.operand import Operand
from gradloom.kernels.reduce import lower_reduce
from gradloom.kernels.tile import Tile

# Fewer programs than this leave a large GPU idle, so tiles shrink and the depth is cut.
ENOUGH_PROGRAMS = 128
_SHORTEST_PART, _LONGEST_PART = 256, 8192
_STAGE_BYTES = 4096
_DEEPEST_SLAB = 16
# A tile pays off beyond this many multiply-adds, and where it would not be nearly empty.
_FEW_PRODUCTS, _THIN = 1 << 20, 8


class _Shape(NamedTuple):
    """A square of `threads` by `threads`, each with `sums` by `sums` results."""

    threads: int
    sums: int

    @property
    def side(self) -> int:
        return self.threads * self.sums


_LARGE, _MEDIUM, _SMALL = _Shape(16, 8), _Shape(16, 4), _Shape(8, 4)


def _picked(index: Value, choices: Sequence[Any]) -> Any:
    chosen = choices[0]
    for number, choice in enumerate(choices[1:], 1):
        chosen = where(index == number, choice, chosen)
    return chosen


def matmul(
    k: Program,
    factors: tuple[Access, Access],
    out: Access,
    part_depth: Value,
    shape: _Shape,
    along_depth: tuple[bool, bool],
) -> None:
    """`out[part, batch, i, j]` sums `a[batch, i, :] * b[batch, j, :]` over one part of the depth.

    Lanes load `along_depth` of a factor where that is the way its elements lie in memory.
    """
    (part, batch, *blocks), (threads, count), side = k.position, shape, shape.side
    dtype = out.dtype.compute
    slab = min(_STAGE_BYTES // (side * dtype.itemsize), _DEEPEST_SLAB)
    # The spare column keeps a transposing store off a single bank.
    stage = Tile(k, k.scratch(1, 2 * slab * (side + 1), dtype).memory, 0, side + 1, 1)
    stages = stage, stage.at(slab, 0)
    front, back = k.span(part, part_depth, factors[0].shape[2])
    owned = k.lane // threads, k.lane % threads
    sums = [[k.variable(0, dtype) for _ in range(count)] for _ in range(count)]
    for start in k.range(front, back, slab):
        for x, staged, block, along in zip(factors, stages, blocks, along_depth):
            run = slab if along else side
            for first in k.range(0, side * slab // run, k.width // run):
                outer, inner = k.lane // run + first, k.lane % run
                line, step = (outer, inner) if along else (inner, outer)
                at = at_most(block * side + line, x.shape[1] - 1), at_most(start + step, back - 1)
                staged[step, line] = where(start + step < back, x[(batch, *at)], 0)
        k.barrier()
        for step in k.range(slab):
            left, right = (
                [staged[step, own + n * threads] for n in range(count)]
                for staged, own in zip(stages, owned)
            )
            for row, factor in zip(sums, left):
                for total, other in zip(row, right):
                    total.set(fma(factor, other, total))
        k.barrier()
    # Loops, so that a long epilogue is compiled once.
    for i in k.range(count):
        totals = [_picked(i, column) for column in zip(*sums)]
        for j in k.range(count):
            row, column = (b * side + own + n * threads for b, own, n in zip(blocks, owned, (i, j)))
            with k.when((row < out.shape[2]) & (column < out.shape[3])):
                out[part, batch, row, column] = _picked(j, totals)


def dot_products(
    k: Program, factors: tuple[Access, Access], out: Access, part_depth: Value
) -> None:
    """As `matmul`, with one result to a thread."""
    (part, batch, block), (a, b), (_, _, rows, columns) = k.position, factors, out.shape
    k.has_short_loops = True
    for place in k.lanes(*k.span(block, k.width, rows * columns)):
        row, column = unravel(place, (rows, columns))
        total = k.variable(0, out.dtype.compute)
        for step in k.range(*k.span(part, part_depth, a.shape[2])):
            total.set(fma(a[batch, row, step], b[batch, column, step], total))
        out[part, batch, row, column] = total


def lies_along_last(x: Operand) -> bool:
    outer, inner = (abs(stride) or x.numel for stride in x.strides[1:])
    return inner <= outer


def lower_matmul(launcher: Launcher, a: Operand, b: Operand, out: Operand) -> None:
    b = b.grouped(0, 2, 1)
    if not lies_along_last(out):
        a, b, out = b, a, out.grouped(0, 2, 1)
    (batches, rows, columns), depth, dtype = out.shape, a.shape[2], out.dtype.compute

    def tiles(shape: _Shape) -> tuple[int, int]:
        return ceil_div(rows, shape.side), ceil_div(columns, shape.side)

    def programs(shape: _Shape) -> int:
        return batches * tiles(shape)[0] * tiles(shape)[1]

    def suits(shape: _Shape) -> bool:
        fills = programs(shape) * max(depth // (4 * _SHORTEST_PART), 1) >= ENOUGH_PROGRAMS
        return fills and min(rows, columns) > shape.side * 3 // 4

    shape = next(filter(suits, (_LARGE, _MEDIUM)[dtype.itemsize > 4 :]), _SMALL)
    wanted = max(min(ENOUGH_PROGRAMS // programs(shape), depth // _SHORTEST_PART), 1)
    part_depth = min(round_up(ceil_div(depth, wanted), _DEEPEST_SLAB), _LONGEST_PART)
    parts = ceil_div(depth, part_depth)
    result = (
        out.grouped((), 0, 1, 2) if parts == 1 else launcher.temporary((parts, *out.shape), dtype)
    )
    arguments, products = ((a, b), result, part_depth), out.numel * depth
    if products <= _FEW_PRODUCTS or min(rows, columns) < _THIN:
        grid = parts, batches, ceil_div(rows * columns, launcher.target.lanes)
        launcher.launch(dot_products, grid, *arguments, flops=2 * products)
    else:
        target = launcher.target if shape is _SMALL else launcher.target.wide
        variant = shape, (lies_along_last(a), lies_along_last(b))
        replace(launcher, target=target).launch(
            matmul, (parts, batches, *tiles(shape)), *arguments, *variant, flops=2 * products
        )
    if parts > 1:
        lower_reduce(launcher, result, out, "add", (0,))
