"""Depthwise convolution with a channel to each lane, for images of one plane and many channels.

A program turns a block of a few channels into a `Region`. There a tap is one aligned load and one
multiply-add for a whole vector of channels, whatever the stride and however short the rows.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from itertools import product
from math import prod
from typing import Any, NamedTuple

from gradloom.graph.scalar import at_most, ceil_div, fma, round_up
from gradloom.kernels.access import Access
from gradloom.kernels.convolution.regions import MOST_PIXELS, Region, flattened
from gradloom.kernels.convolution.strips import even_size, share
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program, unravel
from gradloom.kernels.launch import Fixed, Launcher
from gradloom.kernels.operand import Operand
from gradloom.kernels.pointwise import with_single_runs
from gradloom.kernels.reduce import lower_reduce
from gradloom.kernels.target import Target
from gradloom.kernels.tile import Tile
from gradloom.kernels.windows import Stencil, Stencils, as_arguments, from_arguments

_CHANNELS, _MOST_TAPS, _MOST_PHASES = 64, 256, 4
# A region of this size stays near the first-level cache.
_REGION_BYTES = 32 << 10
# The sums that are kept in registers: pixels of the result, or taps of the gradient.
_PIXELS, _TAPS = 8, 10
# Partial sums are tiny, so there can be one for each thread of a large machine.
_GRADIENT_PROGRAMS = 64


class _Axis(NamedTuple):
    """How the `count` places of a stencil are cut into blocks, and what a block reads."""

    count: Any
    block: Any
    # From a place's own position in the source: its lowest tap, and how many elements taps span.
    low: Any
    span: Any

    def reads(self, stencil: Stencil) -> Any:
        return (self.block - 1) * stencil.stride + self.span


class _Block:
    """The two regions of one block, in a kernel."""

    def __init__(self, k: Program, frame: Any, stencils: Stencils, index: Value) -> None:
        images, axes = frame[:2], [_Axis(*axis) for axis in frame[2]]
        places = unravel(index, [ceil_div(axis.count, axis.block) for axis in axes])
        spans = [k.span(place, axis.block, axis.count) for place, axis in zip(places, axes)]
        self.axes, self.shape = axes, [stop - start for start, stop in spans]
        along = [*zip(spans, axes, stencils[1:])]
        corners = [
            [start * stencil.stride + axis.low for (start, _), axis, stencil in along],
            [start * stencil.step for (start, _), _, stencil in along],
        ]
        sizes = [
            [axis.reads(stencil) for _, axis, stencil in along],
            [axis.block * stencil.step for _, axis, stencil in along],
        ]
        self.source, self.result = (
            Region(k.scratch(MOST_PIXELS + 1, k.width, frame[3]), *geometry, k.width)
            for geometry in zip(images, corners, sizes)
        )

    def seen(self, stencils: Stencils, row: Any, column: Any, taps: Sequence[Any]) -> Tile:
        """The pixel of the source that `taps` see from a place in the block."""
        along = zip(stencils[1:], (row, column), taps, self.axes)
        return self.source.at(*(each.source(at, tap) - axis.low for each, at, tap, axis in along))


def _vectors(k: Program, block: Value, total: Value) -> Iterator[tuple[Value, Value, Value]]:
    """For each vector of a block of channels: its place in it, its first channel and its count."""
    first, last = k.span(block, _CHANNELS, total)
    for channel in k.range(first, last, k.width):
        yield channel - first, channel, at_most(k.width, last - channel)


def channelwise(
    k: Program,
    x: Access,
    weight: Access,
    out: Access,
    phases: Any,
    frame: Any,
    sizes: tuple[Value, Value],
    tile: tuple[int, int],
) -> None:
    """`weight` is `[channel, tap]`. A `tile` of the result's pixels is summed in registers."""
    (images, channels, index), (most_images, taps_across) = k.position, sizes
    phases = [*map(from_arguments, phases)]
    block, weights = _Block(k, frame, phases[0], index), k.scratch(_MOST_TAPS, _CHANNELS, frame[3])
    first, last = k.span(channels, _CHANNELS, weight.shape[0])
    k.copy(weights, weight.tile().at(first, 0).T, weight.shape[1], last - first)
    block.source.clear()

    def correlate(stencils: Stencils, factors: Tile, top: Value, left: Value) -> None:
        _, down, across = stencils
        sums = {at: k.variable(0, frame[3]) for at in product(*map(range, tile))}
        for i in k.range(down.taps):
            for j in k.range(across.taps):
                factor = factors[down.tap(i) * taps_across + across.tap(j), k.lane]
                for (row, column), total in sums.items():
                    line = block.seen(stencils, top + row, left, (i, j))
                    total.set(fma(factor, line[column * across.stride, k.lane], total))
        for (row, column), total in sums.items():
            line = block.result.at(down.result(top + row), across.result(left))
            line[column * across.step, k.lane] = total

    for image in k.range(*k.span(images, most_images, x.shape[0])):
        for place, channel, count in _vectors(k, channels, weight.shape[0]):
            block.source.load(x, image, channel, count)
            for top in k.range(0, block.shape[0], tile[0]):
                for left in k.range(0, block.shape[1], tile[1]):
                    for stencils in phases:
                        correlate(stencils, weights.at(0, place), top, left)
            block.result.store(out, image, channel, count)


def channelwise_gradient(
    k: Program, x: Access, y: Access, out: Access, stencils: Any, frame: Any, together: int
) -> None:
    """`out[part, tap, channel]` sums over one part of the images' blocks."""
    (part, channels), (parts, taps, total) = k.position, out.shape
    stencils, sums = from_arguments(stencils), k.scratch(_MOST_TAPS, _CHANNELS, out.dtype)
    for tap in k.range(taps):
        for channel in k.lanes(_CHANNELS):
            sums[tap, channel] = 0

    def accumulate(block: _Block, to: Tile, first: Value) -> None:
        # The last group repeats the last tap, with the same sum each time.
        group = [at_most(first + n, taps - 1) for n in range(together)]
        totals = [k.variable(to[tap, k.lane]) for tap in group]
        views = [block.seen(stencils, 0, 0, unravel(t, (None, stencils[2].taps))) for t in group]
        for row in k.range(block.shape[0]):
            line = row * stencils[1].stride * block.source.size[1]
            for column in k.range(block.shape[1]):
                factor = block.result.at(row, column)[0, k.lane]
                for view, total in zip(views, totals):
                    total.set(fma(factor, view[line + column * stencils[2].stride, k.lane], total))
        for tap, total in zip(group, totals):
            to[tap, k.lane] = total

    blocks = prod(ceil_div(count, block) for count, block, *_ in frame[2])
    for piece in k.range(*share(k, part, parts, x.shape[0] * blocks)):
        image, index = unravel(piece, (None, blocks))
        block = _Block(k, frame, stencils, index)
        block.source.clear()
        for place, channel, count in _vectors(k, channels, total):
            block.source.load(x, image, channel, count)
            block.result.load(y, image, channel, count)
            for first in k.range(0, taps, together):
                accumulate(block, sums.at(0, place), first)
    first, last = k.span(channels, _CHANNELS, total)
    for tap in k.range(taps):
        for channel in k.lanes(first, last):
            out[part, tap, channel] = sums[tap, channel - first]


def _smallest(phases: Sequence[Stencils]) -> list[_Axis]:
    """The axes, with blocks of one tile."""
    axes = []
    tile = (1, _PIXELS) if max(down.count for _, down, _ in phases) == 1 else (2, _PIXELS // 2)
    for stencils, block in zip([*zip(*phases)][1:], tile):
        ends = [each.source(0, tap) for each in stencils if each.taps for tap in (0, each.taps - 1)]
        low, high = min(ends, default=0), max(ends, default=0)
        axes.append(_Axis(max(each.count for each in stencils), block, low, high - low + 1))
    return axes


def _extents(axes: Sequence[_Axis], stencils: Stencils) -> list[int]:
    """A bound on both regions."""
    pairs = zip(axes, stencils[1:])
    return [max(axis.reads(stencil), axis.block * stencil.step) for axis, stencil in pairs]


def suits(target: Target, x: Operand, weight: Sequence[int], phases: Sequence[Stencils]) -> bool:
    """`weight` is the shape `[groups, outputs, inputs, taps...]`."""
    return (
        weight[0] >= target.lanes
        and tuple(weight[1:4]) == (1, 1, 1)
        and prod(weight[4:]) <= _MOST_TAPS
        and len(phases) <= _MOST_PHASES
        and all(planes[:3] == (x.shape[2], 1, 0) == (1, 1, 0) for planes, _, _ in phases)
        and prod(_extents(_smallest(phases), phases[0])) <= MOST_PIXELS // 4
    )


def _frame(
    target: Target, x: Operand, y: Operand, phases: Sequence[Stencils]
) -> tuple[tuple[Any, ...], int]:
    """What a `_Block` is made from, and how many there are. Blocks grow along the rows first."""
    axes, dtype = _smallest(phases), x.dtype.compute
    room = _REGION_BYTES // (target.lanes * dtype.itemsize)
    # Wide windows need large blocks, or most of a region would be their margin.
    room = min(max(room, 6 * prod(axis.span for axis in axes)), MOST_PIXELS)
    for n in 1, 0:
        axis, stencil, extents = axes[n], phases[0][n + 1], _extents(axes, phases[0])
        other = extents[0] + min(3 * axes[0].span, axes[0].count - 1) if n else extents[1]
        spare = max(room // other - extents[n], 0) // max(stencil.stride, stencil.step)
        most = axis.block + spare // axis.block * axis.block
        axes[n] = axis._replace(block=round_up(even_size(axis.count, most), axis.block))
    blocks = prod(ceil_div(axis.count, axis.block) for axis in axes)
    return (x.shape[3:], y.shape[3:], tuple(map(tuple, axes)), Fixed(dtype)), blocks


def correlate(
    launcher: Launcher, x: Operand, weight: Operand, out: Operand, phases: Sequence[Stencils]
) -> None:
    """Each of the `phases` gives some of the result's pixels, and all of them give all."""
    frame, blocks = _frame(launcher.target, x, out, phases)
    images, channel_blocks = x.shape[0], ceil_div(x.shape[1], _CHANNELS)
    # Cutting the images changes no sum, so that may follow the thread count.
    most = even_size(images, images * channel_blocks * blocks // (8 * launcher.target.parallelism))
    flops = 2 * images * x.shape[1] * sum(prod(s.count * s.taps for s in each) for each in phases)
    launcher.launch(
        channelwise,
        (ceil_div(images, most), channel_blocks, blocks),
        flattened(launcher, x),
        with_single_runs(launcher, weight.grouped(0, range(1, 6))),
        out.grouped(0, 1, (2, 3, 4)),
        *(tuple(map(as_arguments, phases)), frame, (most, weight.shape[5])),
        Fixed(tuple(axis.block for axis in _smallest(phases))),
        cycles=flops // 16 + x.numel + out.numel + out.cycles,
        flops=flops,
    )


def weight_gradient(
    launcher: Launcher, x: Operand, y: Operand, out: Operand, stencils: Stencils, groups: int
) -> None:
    frame, blocks = _frame(launcher.target, x, y, [stencils])
    taps, channel_blocks = prod(out.shape[1:]), ceil_div(groups, _CHANNELS)
    parts = min(ceil_div(_GRADIENT_PROGRAMS, channel_blocks), x.shape[0] * blocks)
    sums = launcher.temporary((parts, taps, groups), x.dtype.compute)
    launcher.launch(
        channelwise_gradient,
        (parts, channel_blocks),
        *(flattened(launcher, x), flattened(launcher, y), sums, as_arguments(stencils), frame),
        Fixed(even_size(taps, _TAPS)),
        cycles=y.numel * taps // 8 + x.numel + y.numel,
        flops=2 * y.numel * taps,
    )
    lower_reduce(launcher, sums, out.grouped(range(1, 5), 0), "add", (0,))
