"""How convolutions cut their work into programs.

Rows of an image are too short to be the columns of a product. So a program of `unfolded` owns a
*strip*: one stretch from each of several *lines*, side by side.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from gradloom.graph.scalar import ceil_div, round_up
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program, unravel
from gradloom.kernels.launch import Launcher
from gradloom.kernels.operand import Operand
from gradloom.kernels.pointwise import copy
from gradloom.kernels.reduce import lower_reduce
from gradloom.kernels.target import Target

# The sum of a weight gradient is cut to make about this many programs, whatever the thread count.
GRADIENT_PROGRAMS = 16
CACHE_LINE_BYTES = 64


def even_size(extent: int, most: int, multiple: int = 1) -> int:
    """The size that cuts `extent` into the fewest near-equal blocks of about `most` at most."""
    return round_up(ceil_div(extent, ceil_div(extent, max(most, 1))), multiple)


def finer(target: Target, others: int, *axes: tuple[int, int, int]) -> list[int]:
    """Block sizes, halved in turn until each thread has a program.

    An axis is its extent, the size that is best for one thread, and the least size, of which a
    block is a multiple. `others` counts the programs along the remaining axes.
    """
    extents, sizes, units = map(list, zip(*axes))
    while others * prod(map(ceil_div, extents, sizes)) < target.parallelism:
        n = max(range(len(axes)), key=lambda n: sizes[n] / units[n])
        if sizes[n] <= units[n]:
            break
        sizes[n] = round_up(ceil_div(sizes[n], 2), units[n])
    return sizes


class Strips(NamedTuple):
    """`total` lines of `length`, taken `lines` at a time in stretches of `width`."""

    total: Any
    length: Any
    lines: Any
    width: Any
    # Room for a strip's columns, and for what its last vector spills.
    pitch: Any

    @staticmethod
    def cut(target: Target, total: int, length: int, columns: int, room: int, unit: int) -> Strips:
        """About `columns` wide, near a multiple of `unit`, and with a pitch of `room` at most."""
        widest = (room - target.lanes) // target.panel * target.panel
        widest = min(widest, round_up(2 * columns, target.panel))
        width = min(even_size(length, widest, target.panel), length)

        def cost(lines: int) -> float:
            whole, rest = divmod(total, lines)
            padded = whole * round_up(lines * width, unit) + round_up(rest * width, unit)
            return padded * (1 + abs(lines * width - columns) / columns / 32)

        lines = min(range(1, min(total, widest // width) + 1), key=cost)
        pitch = round_up((lines - 1) * width + round_up(width, target.lanes), target.lanes)
        return Strips(total, length, lines, width, pitch)

    @property
    def number(self) -> Any:
        return ceil_div(self.total, self.lines) * ceil_div(self.length, self.width)


class Strip:
    """One strip, in a kernel."""

    def __init__(self, k: Program, strips: Strips, index: Value) -> None:
        line_block, column_block = unravel(index, (None, ceil_div(strips.length, strips.width)))
        self.first_line, self.last_line = k.span(line_block, strips.lines, strips.total)
        self.left, right = k.span(column_block, strips.width, strips.length)
        self.k, self.pitch, self.width = k, strips.pitch, right - self.left
        self.columns = (self.last_line - self.first_line) * self.width

    def lines(self, *extents: Any) -> Iterator[tuple[Value, ...]]:
        """Each line's first column in the strip, its image, and its place among `extents`."""
        for line in self.k.range(self.first_line, self.last_line):
            yield (line - self.first_line) * self.width, *unravel(line, (None, *extents))
            # The next line overwrites what the last vector of this one spilled.
            self.k.barrier()


def share(k: Program, part: Value, parts: Value, count: Any) -> Sequence[Value]:
    """The start and stop of one of `parts` near-equal shares of `count`."""
    return [k.value(count * edge // parts) for edge in (part, part + 1)]


def store_gradient(launcher: Launcher, sums: Operand, out: Operand) -> None:
    """Add up `[parts, groups, inputs, taps..., outputs]`, and turn it to the weight's layout."""
    total = sums.select(0, 0)
    if sums.shape[0] > 1:
        lower_reduce(
            launcher, sums, total := launcher.temporary(total.shape, sums.dtype), "add", (0,)
        )
    copy(launcher, total.grouped((0, 5), 1, 2, 3, 4), out)
