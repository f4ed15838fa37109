"""Rectangles of an image, turned in scratch memory so that lanes run over the channels.

Channels fill vectors however short an image's rows are, and a window's taps need no shuffles.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

from gradloom.graph.scalar import at_most, clamp, round_up, where
from gradloom.kernels.access import Access
from gradloom.kernels.ir import Value
from gradloom.kernels.launch import Launcher
from gradloom.kernels.operand import Operand
from gradloom.kernels.pointwise import with_single_runs
from gradloom.kernels.tile import Tile
from gradloom.kernels.windows import prefetch, within

# The most pixels that a region may have.
MOST_PIXELS = 4096
# Channels are turned back this many pixels at a time, which stay in the first-level cache.
_TURNED_PIXELS = 256


def flattened(launcher: Launcher, x: Operand) -> Operand:
    """A volume of one plane as `[image, channel, pixel]`, to take tiles of."""
    return with_single_runs(launcher, x.grouped(0, 1, (2, 3, 4)))


class Region:
    """A rectangle as `[row, column, channel]` in `stage`, which needs room for one more pixel.

    It may reach outside the `image`, and is loaded with zeros there.
    """

    def __init__(self, stage: Tile, image: Any, corner: Any, size: Any, channels: Any) -> None:
        self.k = k = stage.k
        self.stage, self.corner, self.size, self.width = stage, corner, size, image[1]
        self.pitch = round_up(channels, k.width)
        # The part that is inside.
        self.top, self.left = (clamp(k.value(at), 0, end) for at, end in zip(corner, image))
        ends = (clamp(k.value(at + count), 0, end) for at, count, end in zip(corner, size, image))
        self.rows, self.columns = (end - at for end, at in zip(ends, (self.top, self.left)))
        # Where each of its pixels goes, so that a vector of them may span several short rows.
        self.places = k.scratch(1, MOST_PIXELS + 2 * k.width, k.target.index)
        for row in k.range(self.rows):
            first = self.at(self.top - corner[0] + row, self.left - corner[1]).offset
            for column in k.range(0, self.columns, k.width):
                places = first + (column + k.lane) * self.pitch
                self.places[0, row * self.columns + column + k.lane] = places
        self.places[0, self.rows * self.columns + k.lane] = self.at(size[0], 0).offset

    def at(self, row: Any, column: Any) -> Tile:
        """A pixel, counted from the corner. The tile's next rows are the pixels to its right."""
        offset = self.stage.offset + row * (self.size[1] * self.pitch) + column * self.pitch
        return Tile(self.k, self.stage.memory, offset, self.pitch, 1)

    def _pixel(self, number: Value) -> Tile:
        return Tile(self.k, self.stage.memory, self.places[0, number], self.pitch, 1)

    def _runs(self) -> Iterator[tuple[Value, Value, Value]]:
        """For each run of adjacent pixels, where it starts here and in the image, and its size."""
        joined = self.columns == self.width
        size = where(joined, self.rows * self.columns, self.columns)
        for run in self.k.range(where(joined, at_most(self.rows, 1), self.rows)):
            yield run * self.columns, (self.top + run) * self.width + self.left, size

    def clear(self) -> None:
        """Write the zeros, which then serve for any number of loads."""
        k, (top, left) = self.k, self.corner
        for row in k.range(self.size[0]):
            line, start = self.at(row, 0), clamp(self.left - left, 0, self.size[1])
            stop = start + where(within(top + row - self.top, self.rows), self.columns, 0)
            for first, last in (0, start), (stop, self.size[1]):
                for place in k.range(first * self.pitch, last * self.pitch, k.width):
                    line[0, place + k.lane] = 0

    def load(self, x: Access, image: Value, first_channel: Value, channels: Value) -> None:
        k, planes = self.k, x.tile(image).at(first_channel, 0)
        if _has_adjacent_channels(x):
            for number, start, size in self._runs():
                for pixel in k.range(size):
                    to, line = self._pixel(number + pixel), planes.T.at(start + pixel, 0)
                    for channel in k.range(0, channels, k.width):
                        to[0, channel + k.lane] = line[0, channel + k.lane]
            return
        for channel in k.range(0, channels, k.width):
            lines = [planes.at(at_most(channel + n, channels - 1), 0) for n in range(k.width)]
            for number, start, size in self._runs():
                # What the last vector of a run spills, the next run overwrites.
                for pixel in k.range(0, size, k.width):
                    vectors = [_vector(line, start + pixel, start + size) for line in lines]
                    for n, vector in enumerate(k.target.transposed(k, vectors)):
                        self._pixel(number + pixel + n)[0, channel + k.lane] = vector
                    for line in lines:
                        line.prefetch(k.width, start + pixel)

    def store(self, out: Access, image: Value, first_channel: Value, channels: Value) -> None:
        for number, start, size in self._runs():
            if _has_adjacent_channels(out):
                for pixel in self.k.range(size):
                    line = self._pixel(number + pixel)
                    for channel in self.k.lanes(channels):
                        out[image, first_channel + channel, start + pixel] = line[0, channel]
            else:
                corner = image, first_channel, start
                store_turned(lambda j, at=number: self._pixel(at + j), out, corner, channels, size)


def _has_adjacent_channels(x: Access) -> bool:
    """Such an image is turned already."""
    _, stride = (x.targets or x.views)[0].axes[1][-1]
    return type(stride) is int and stride == 1


def _vector(line: Tile, start: Value, stop: Value) -> Value:
    """Only adjacent elements may be read past their end."""
    lanes = start + line.k.lane
    return line[0, lanes if type(line.column_stride) is int else at_most(lanes, stop - 1)]


def store_turned(
    source: Callable[..., Tile], out: Access, corner: Any, rows: Any, columns: Any
) -> None:
    """`out[..., top + i, left + j] = source(j)[0, i]`, where `corner` is `(..., top, left)`.

    `source` is read up to a whole number of vectors both ways.
    """
    k, (*leading, top, left) = out.k, corner
    turned = k.scratch(k.width, _TURNED_PIXELS + k.width, out.dtype.compute)
    for first in k.range(0, rows, k.width):
        for start in k.range(0, columns, _TURNED_PIXELS):
            size = at_most(_TURNED_PIXELS, columns - start)
            for j in k.range(0, size, k.width):
                vectors = [source(start + j + n)[0, first + k.lane] for n in range(k.width)]
                for i, vector in enumerate(k.target.transposed(k, vectors)):
                    turned[i, j + k.lane] = vector
            for line in k.range(at_most(k.width, rows - first)):
                row = top + first + line
                for j in k.lanes(size):
                    prefetch(out, *leading, row + k.width, left + start + j - k.lane)
                    out[(*leading, row, left + start + j)] = turned[line, j]
