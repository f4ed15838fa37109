"""Convolution without a matrix tile, for groups of very few channels.

A program owns a block of one output plane. Taps that lie whole strides apart read the same grid of
input elements, so that grid is copied once, padded with zeros, into a *stage*. Each of those taps
is then a shifted view of it, and lanes run over the flattened block however short its rows are.
"""

from __future__ import annotations

from collections.abc import Iterator
from math import gcd, prod
from typing import Any, NamedTuple

from gradloom.graph.scalar import at_most, ceil_div, fma
from gradloom.kernels.access import Access
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program
from gradloom.kernels.launch import Launcher
from gradloom.kernels.operand import Operand
from gradloom.kernels.reduce import lower_reduce
from gradloom.kernels.target import Target
from gradloom.kernels.tile import Tile
from gradloom.kernels.windows import (
    Stencil,
    Stencils,
    as_arguments,
    from_arguments,
    load_or,
    prefetch,
    within,
)

# A stage and its sums stay in the first-level cache.
_STAGE_BYTES = 16 << 10
_MAX_HALO = 12
# Independent sums, to hide the latency of each.
_VECTORS = 8


class _Cut(NamedTuple):
    """Along one axis: a block's size, and `run` taps, `period` apart, that share a stage."""

    size: Any
    run: Any
    period: Any
    # How far apart in the stage those taps are.
    shift: Any

    @property
    def halo(self) -> Any:
        return (self.run - 1) * self.shift

    def runs(self, k: Program, stencil: Stencil) -> Iterator[tuple[Value, Value]]:
        """The start and stop of each run of taps."""
        for phase in k.range(at_most(self.period, stencil.taps)):
            for first in k.range(phase, stencil.taps, self.period * self.run):
                yield first, at_most(first + self.period * self.run, stencil.taps)

    def taps(self, k: Program, run: tuple[Value, Value]) -> Iterator[tuple[Value, Value]]:
        """Each tap of a run, and its offset in the stage."""
        offset = k.variable(0, uniform=True)
        for tap in k.range(*run, self.period):
            yield tap, offset.get()
            offset += self.shift


def _capacity(target: Target, x: Operand | Access) -> int:
    return min(_STAGE_BYTES, target.scratch_bytes // 4) // x.dtype.compute.itemsize


class _OutputTile:
    """Traces the work on one block."""

    def __init__(self, k: Program, x: Access, stencils: Any, cuts: Any) -> None:
        self.k, self.x, self.stencils = k, x, from_arguments(stencils)
        self.rows, self.columns = (_Cut(*cut) for cut in cuts)
        self.top, self.bottom = k.span(k.position[-2], self.rows.size, self.stencils[1].count)
        self.left, self.right = k.span(k.position[-1], self.columns.size, self.stencils[2].count)
        self.pitch = self.columns.size + self.columns.halo
        self.length = (self.bottom - self.top) * self.pitch
        self.vectors = [k.lane + n * k.width for n in range(min(_VECTORS, 128 // k.width or 1))]
        self.step = len(self.vectors) * k.width
        self.stage = self.scratch()

    def scratch(self) -> Tile:
        size = _capacity(self.k.target, self.x) + _MAX_HALO + self.step
        return self.k.scratch(1, size, self.x.dtype.compute)

    def copy(
        self, to: Tile, x: Access, at: Any, stencils: Any, taps: Any, height: Value, width: Value
    ) -> None:
        """`height` rows of what `taps` see of the plane `x[at]`, with zeros from column `width`."""
        k, (down, across) = self.k, stencils
        exists = within(at[2], x.shape[2])
        vectors = ceil_div(self.pitch, k.width)
        # From the right, so that what a row's last vector spills into the next is overwritten.
        for vector in k.range(vectors):
            column = (vectors - 1 - vector) * k.width
            inside = across.lanes_inside(k, self.left + column, taps[1], width)
            columns = across.source(self.left + column + k.lane, taps[1])
            for row in k.range(height):
                source, place = down.source(self.top + row, taps[0]), row * self.pitch + column
                prefetch(
                    x, at[0], at[1] + 1, at[2], source, across.source(self.left + column, taps[1])
                )
                to[0, place + k.lane] = 0
                with k.when(exists & within(source, x.shape[3])):
                    to[0, place + k.lane] = load_or(k, 0, inside, x, (*at, source, columns))
                k.barrier()
        for place in k.range(0, self.step + self.columns.halo, k.width):
            to[0, height * self.pitch + place + k.lane] = 0
        k.barrier()

    def stages(self, image: Value, channel: Value, plane: Value) -> Iterator[tuple[Any, ...]]:
        """Fill the stage for each plane tap, run of row taps and run of column taps."""
        k, (planes, down, across) = self.k, self.stencils
        height = self.bottom - self.top + self.rows.halo
        for plane_tap in k.range(planes.taps):
            at = image, channel, planes.source(plane, plane_tap)
            for rows in self.rows.runs(k, down):
                for columns in self.columns.runs(k, across):
                    first = rows[0], columns[0]
                    self.copy(
                        self.stage, self.x, at, (down, across), first, height, self.x.shape[4]
                    )
                    yield plane_tap, rows, columns
                    k.barrier()

    def views(self, plane_tap: Value, rows: Any, columns: Any) -> Iterator[tuple[Any, Tile]]:
        """Each staged tap's place in the weight, and its view of the stage."""
        for row_tap, row in self.rows.taps(self.k, rows):
            for column_tap, column in self.columns.taps(self.k, columns):
                taps = tuple(map(Stencil.tap, self.stencils, (plane_tap, row_tap, column_tap)))
                yield taps, self.stage.at(0, row * self.pitch + column)


def depthwise(k: Program, x: Access, weight: Access, out: Access, stencils: Any, cuts: Any) -> None:
    (image, group, output, plane, *_), block = k.position, _OutputTile(k, x, stencils, cuts)
    (planes, down, across), sums = block.stencils, block.scratch()
    for place in k.range(0, block.length, block.step):
        for lanes in block.vectors:
            sums[0, place + lanes] = 0
    for channel in k.range(weight.shape[2]):
        for staged in block.stages(image, group * weight.shape[2] + channel, plane):
            for place in k.range(0, block.length, block.step):
                totals = {lanes: k.variable(sums[0, place + lanes]) for lanes in block.vectors}
                for taps, view in block.views(*staged):
                    factor = weight[(group, output, channel, *taps)]
                    for lanes, total in totals.items():
                        total.set(fma(factor, view[0, place + lanes], total))
                for lanes, total in totals.items():
                    sums[0, place + lanes] = total
    k.barrier()
    at = image, group * weight.shape[1] + output, planes.result(plane)
    for row in k.range(block.top, block.bottom):
        for column in k.lanes(block.left, block.right):
            prefetch(out, image, at[1] + 1, at[2], down.result(row), across.result(column - k.lane))
            result = sums[0, (row - block.top) * block.pitch + column - block.left]
            out[(*at, down.result(row), across.result(column))] = result


def depthwise_gradient(
    k: Program, x: Access, y: Access, out: Access, stencils: Any, cuts: Any
) -> None:
    """`out` is `[images, planes, blocks down, blocks across, groups, outputs, inputs, taps...]`."""
    (image, group, output, plane, *corner), block = k.position, _OutputTile(k, x, stencils, cuts)
    (outputs, inputs), factors, whole = out.shape[5:7], block.scratch(), Stencil(None, 1, 0, 1, 1)
    at, height = (image, group * outputs + output, plane), block.bottom - block.top
    block.copy(factors, y, at, (whole, whole), (0, 0), height, block.right)
    vectors = block.vectors[:4]
    for channel in k.range(inputs):
        for staged in block.stages(image, group * inputs + channel, plane):
            for taps, view in block.views(*staged):
                totals = {lanes: k.variable(0, out.dtype) for lanes in vectors}
                for place in k.range(0, block.length, len(vectors) * k.width):
                    for lanes, total in totals.items():
                        total.set(fma(factors[0, place + lanes], view[0, place + lanes], total))
                result = k.across("add", sum(totals.values()))
                out[(image, plane, *corner, group, output, channel, *taps)] = result


def _blocks(target: Target, x: Operand, stencils: Stencils) -> tuple[tuple[int, ...], Any]:
    """How many blocks there are down and across, and their cuts."""
    cuts, capacity = [], _capacity(target, x)
    for stencil in stencils[1:]:
        period, shift = (step // gcd(stencil.stride, stencil.spacing) for step in stencil[3:5])
        run = min(ceil_div(stencil.taps, period), _MAX_HALO // shift + 1)
        cuts.append(_Cut(stencil.count, run, period, shift))
    rows, columns = cuts
    widest = capacity // (min(rows.size, 8) + rows.halo) - columns.halo
    across = ceil_div(columns.size, widest)
    columns = columns._replace(size=ceil_div(columns.size, across))
    down = ceil_div(rows.size, capacity // (columns.size + columns.halo) - rows.halo)
    rows = rows._replace(size=ceil_div(rows.size, down))
    return (down, across), (tuple(rows), tuple(columns))


def correlate(
    launcher: Launcher, x: Operand, weight: Operand, out: Operand, stencils: Stencils
) -> None:
    stencils = tuple(stencil.ascending for stencil in stencils)
    blocks, cuts = _blocks(launcher.target, x, stencils)
    grid = x.shape[0], *weight.shape[:2], stencils[0].count, *blocks
    flops = 2 * prod(
        (x.shape[0], *weight.shape[:3], *(stencil.count * stencil.taps for stencil in stencils))
    )
    arguments = x, weight, out, as_arguments(stencils), cuts
    launcher.launch(depthwise, grid, *arguments, cycles=flops // 8 + out.cycles, flops=flops)


def weight_gradient(
    launcher: Launcher, x: Operand, y: Operand, out: Operand, stencils: Stencils, groups: int
) -> None:
    (blocks, cuts), outputs = _blocks(launcher.target, x, stencils), out.shape[0] // groups
    images, planes, flops = y.shape[0], y.shape[2], 2 * y.numel * prod(out.shape[1:])
    shape = images, planes, *blocks, groups, outputs, *out.shape[1:]
    sums = launcher.temporary(shape, x.dtype.compute)
    grid, arguments = (images, groups, outputs, planes, *blocks), (as_arguments(stencils), cuts)
    launcher.launch(
        depthwise_gradient, grid, x, y, sums, *arguments, cycles=flops // 8, flops=flops
    )
    lower_reduce(launcher, sums.grouped(range(4), (4, 5), 6, 7, 8, 9), out, "add", (0,))
