"""Sums, products and extremes over any axes.

A long reduction is cut into parts by its shape alone, and the parts are reduced in turn. That keeps
rounding errors small and the result independent of the thread count.
"""

from collections.abc import Sequence
from math import gcd
from typing import Any

from gradloom.graph.scalar import apply, at_most, ceil_div, isnan, maximum, minimum, where
from gradloom.kernels.access import Access
from gradloom.kernels.gpu.bands import Band, in_bands
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program, identity
from gradloom.kernels.launch import Fixed, Launcher, lowering
from gradloom.kernels.operand import Operand
from gradloom.kernels.pointwise import fill
from gradloom.kernels.rows import RowTiling, grid_of

_PART_VECTORS, _GPU_PART_VECTORS = 512, 16
_PART_ROWS = 64
_ROWS_AT_ONCE, _FEW_ROWS = 8, 4
_COLUMN_BLOCK = 1024


def combine(op: str, total: Any, term: Any) -> Any:
    """Extremes pass NaN on."""
    if op in ("max", "min"):
        return (maximum if op == "max" else minimum)(total, term)
    return apply(op, total, term)


def reduce_rows(
    k: Program, x: Access, out: Access, op: str, count: Value, height: Value, width: Value
) -> None:
    """`out[kept, i, j]` reduces block (i, j) of the matrix `x[kept]`, with lanes along its rows."""
    block, part_row, part_column = k.position
    dtype = x.dtype.compute
    for kept in k.range(*k.span(block, count, x.shape[0])):
        total = k.variable(identity(op, dtype), dtype)
        for row in k.range(*k.span(part_row, height, x.shape[1])):
            for column in k.lanes(*k.span(part_column, width, x.shape[2])):
                total.set(combine(op, total, x[kept, row, column]))
        result = k.across(op, total)
        if op in ("max", "min") and dtype.is_floating_point:
            result = where(k.across("max", isnan(total)), float("nan"), result)
        out[kept, part_row, part_column] = result


def reduce_columns(k: Program, x: Access, out: Access, op: str, height: Value) -> None:
    """`out[part, outer]` reduces `height` rows of `x[:, outer]`, with a lane for each column."""
    part, outer, block = k.position
    dtype = x.dtype.compute
    first, last = k.span(block, _COLUMN_BLOCK, x.shape[2])
    totals = k.scratch(1, _COLUMN_BLOCK, dtype)
    for column in k.lanes(last - first):
        totals[0, column] = identity(op, dtype)
    top, bottom = k.span(part, height, x.shape[0])
    for start in k.range(top, bottom, _ROWS_AT_ONCE):
        for column in k.lanes(last - first):
            total = k.variable(totals[0, column])
            for row in k.range(start, at_most(start + _ROWS_AT_ONCE, bottom)):
                total.set(combine(op, total, x[row, outer, first + column]))
            totals[0, column] = total
    for column in k.lanes(last - first):
        out[part, outer, first + column] = totals[0, column]


def reduce_few_rows(k: Program, x: Access, out: Access, op: str, rows: int) -> None:
    """As `reduce_columns`, in one pass."""
    (_, outer, block), dtype = k.position, x.dtype.compute
    for column in k.lanes(*k.span(block, _COLUMN_BLOCK, x.shape[2])):
        total = k.constant(identity(op, dtype), dtype)
        for row in range(rows):
            total = combine(op, total, x[row, outer, column])
        out[0, outer, column] = total


def reduce_band(k: Program, tiling: RowTiling, x: Access, out: Access, op: str) -> None:
    """A GPU's `reduce_columns`, of `x[outer, column, row]`."""
    band, dtype = Band(k, tiling, x), x.dtype.compute
    total = k.variable(identity(op, dtype), dtype)
    for at, is_inside in band.elements():
        total.set(where(is_inside, combine(op, total, x[at]), total))
    for at, (totals,) in band.gathered(total):
        total.set(identity(op, dtype))
        for row in k.range(band.depth):
            total.set(combine(op, total, totals(row)))
        out[at] = total


@lowering(loads=[0], stores=[0])
def lower_reduce(
    launcher: Launcher, x: Operand, out: Operand, op: str, axes: Sequence[int]
) -> None:
    """`out` has the shape of `x` without `axes`."""
    if not x.numel:
        fill(launcher, out, identity(op, out.dtype))
        return
    others = [axis for axis in range(len(x.shape)) if axis not in axes]
    kept = x.in_memory_order(others)
    out = out.grouped([others.index(axis) for axis in kept])
    x = x.grouped(kept, x.in_memory_order(axes))
    columns = gcd(x.straight_run(0), out.straight_run(0))
    kept_stride, reduced_stride = (stride or x.numel for stride in x.strides)
    short_rows = x.straight_run(1) < min(columns, launcher.target.lanes // 2)
    if columns > 1 and (kept_stride < reduced_stride or short_rows):
        (_by_bands if launcher.target.is_gpu else _by_columns)(launcher, x, out, op, columns)
    else:
        _by_rows(launcher, x, out, op)


def _by_rows(launcher: Launcher, x: Operand, out: Operand, op: str) -> None:
    kept, columns = x.shape[0], x.straight_run(1)
    rows = x.shape[1] // columns
    lanes, vectors = launcher.target.lanes, _PART_VECTORS
    if launcher.target.is_gpu:
        lanes, vectors = launcher.target.widened(columns).lanes, _GPU_PART_VECTORS
    part = vectors * lanes
    width = min(columns, part)
    height = min(rows, max(part // max(width, lanes), 1))
    count = max(launcher.target.grain // (height * width), 1)
    parts = (ceil_div(rows, height), ceil_div(columns, width))
    whole = parts == (1, 1)
    partial = (
        out.split(0, kept, 1, 1) if whole else launcher.temporary((kept, *parts), x.dtype.compute)
    )
    grid = (ceil_div(kept, count), *parts)
    arguments = x.split(1, rows, columns), partial, op, count, height, width
    launcher.wide(width).launch(reduce_rows, grid, *arguments)
    if not whole:
        lower_reduce(launcher, partial, out, op, (1, 2))


def _by_columns(launcher: Launcher, x: Operand, out: Operand, op: str, columns: int) -> None:
    kept, rows = x.shape
    parts, outer = ceil_div(rows, _PART_ROWS), kept // columns
    partial = (
        out.split(0, 1, kept) if parts == 1 else launcher.temporary((parts, kept), x.dtype.compute)
    )
    grid = (parts, outer, ceil_div(columns, _COLUMN_BLOCK))
    x = x.grouped(1, 0).split(1, outer, columns)
    sums = partial.split(1, outer, columns)
    if rows <= _FEW_ROWS:
        launcher.launch(reduce_few_rows, grid, x, sums, op, Fixed(rows))
        return
    launcher.wide(columns).launch(reduce_columns, grid, x, sums, op, _PART_ROWS)
    if parts > 1:
        lower_reduce(launcher, partial, out, op, (0,))


def _by_bands(launcher: Launcher, x: Operand, out: Operand, op: str, columns: int) -> None:
    kept = x.shape[0]
    x = x.split(0, kept // columns, columns)
    wide, tiling = in_bands(launcher, x)
    grid = outer, parts, _ = grid_of(x, tiling)
    partial = (
        out.split(0, 1, kept) if parts == 1 else launcher.temporary((parts, kept), x.dtype.compute)
    )
    wide.launch(reduce_band, grid, tiling, x, partial.split(1, outer, columns), op)
    if parts > 1:
        lower_reduce(launcher, partial, out, op, (0,))
