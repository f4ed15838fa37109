"""Gather and scatter along one axis, and the places of a mask's true elements.

Operands are seen as `[outer, along, inner]`. All stay in bounds whatever the ids are.
"""

from gradloom.graph.scalar import ceil_div, clamp
from gradloom.kernels.access import Access
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program
from gradloom.kernels.launch import Launcher, lowering
from gradloom.kernels.operand import Operand
from gradloom.kernels.pointwise import copy, fill

# How many neighbouring lines a program that walks along them takes.
_LINE_BLOCK = 256


def around(operand: Operand, axis: int) -> Operand:
    return operand.grouped(range(axis), axis, range(axis + 1, len(operand.shape)))


def _as_lines(operand: Operand, axis: int) -> Operand:
    """`around`, for lanes that take a line each: without inner axes, they take the outer ones."""
    seen = around(operand, axis)
    return seen.grouped(2, 1, 0) if seen.shape[2] == 1 else seen


def gather_columns(k: Program, table: Access, ids: Access, out: Access, height: Value) -> None:
    outer, block = k.position
    for place in k.range(*k.span(block, height, out.shape[1])):
        for inner in k.lanes(out.shape[2]):
            at = clamp(ids[outer, place, inner], 0, table.shape[1] - 1)
            out[outer, place, inner] = table[outer, at, inner]


def gather_in_rows(
    k: Program, table: Access, ids: Access, out: Access, height: Value, width: Value
) -> None:
    row_block, block = k.position
    for row in k.range(*k.span(row_block, height, out.shape[0])):
        for place in k.lanes(*k.span(block, width, out.shape[1])):
            at = clamp(ids[row, place, 0], 0, table.shape[1] - 1)
            out[row, place, 0] = table[row, at, 0]


@lowering(loads=[1], stores=[0])
def lower_gather(launcher: Launcher, table: Operand, ids: Operand, out: Operand, axis: int) -> None:
    """`out[o, j, i] = table[o, ids[o, j, i], i]`."""
    if not table.numel or not out.numel:
        fill(launcher, out, 0)
        return
    operands = tuple(around(operand, axis) for operand in (table, ids, out))
    (outer, count, inner), grain = operands[2].shape, launcher.target.grain
    cycles = 2 * out.cycles + 2 * out.numel
    if inner > 1:
        height = ceil_div(grain, inner)
        grid = outer, ceil_div(count, height)
        launcher.launch(gather_columns, grid, *operands, height, cycles=cycles)
    else:
        height = ceil_div(grain, count)
        grid = ceil_div(outer, height), ceil_div(count, grain)
        launcher.launch(gather_in_rows, grid, *operands, height, grain, cycles=cycles)


def scatter_lines(
    k: Program,
    source: Access,
    ids: Access,
    out: Access,
    add: bool,
    width: Value,
    places: tuple[Value, Value],
) -> None:
    """A lane owns a line of `out` and applies its ids in order."""
    outer, block = k.position
    for place in k.range(*places):
        for line in k.lanes(*k.span(block, width, ids.shape[2])):
            at = clamp(ids[outer, place, line], 0, out.shape[1] - 1)
            value = source[outer, place, line]
            out[outer, at, line] = out[outer, at, line] + value if add else value


@lowering(loads=[0, 1, 2])
def lower_scatter_along(
    launcher: Launcher,
    source: Operand,
    ids: Operand,
    base: Operand | None,
    out: Operand,
    axis: int,
    add: bool,
) -> None:
    """`base` or zeros, with `source[o, j, i]` added to or put in `[o, ids[o, j, i], i]`."""
    if not out.numel:
        return
    widened = add and out.dtype.compute is not out.dtype
    totals = launcher.temporary(out.shape, out.dtype.compute) if widened else out
    if base is None:
        fill(launcher, totals, 0)
    else:
        copy(launcher, base, totals)
    operands = tuple(_as_lines(operand, axis) for operand in (source, ids, totals))
    outer, count, lines = operands[1].shape
    # Lines that lie far apart would evict each other from the cache.
    width = _LINE_BLOCK if operands[2].strides[2] == 1 else launcher.target.lanes
    grid = outer, ceil_div(lines, width)
    for start in range(0, count, launcher.target.longest_loop):
        places = start, min(start + launcher.target.longest_loop, count)
        launcher.launch(scatter_lines, grid, *operands, add, width, places, cycles=4 * ids.numel)
    if widened:
        copy(launcher, totals, out)


def compact(k: Program, mask: Access, counts: Access, out: Access, width: Value) -> None:
    (block,) = k.position
    for place in k.lanes(*k.span(block, width, mask.shape[0])):
        with k.when(mask[place]):
            out[counts[place] - 1] = place


@lowering()
def lower_compact(launcher: Launcher, mask: Operand, counts: Operand, out: Operand) -> None:
    """The places where the flat `mask` is true. `counts` is its running sum."""
    grain = launcher.target.grain
    launcher.launch(compact, (ceil_div(mask.numel, grain),), mask, counts, out, grain)
