"""The geometry of windows that slide over up to three axes, for convolution and pooling."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from math import gcd
from typing import Any, NamedTuple

from gradloom.graph.dtypes import int32, uint32
from gradloom.graph.scalar import cast, ceil_div
from gradloom.kernels.access import Access
from gradloom.kernels.ir import Value
from gradloom.kernels.language import Program
from gradloom.kernels.launch import Fixed
from gradloom.kernels.operand import Operand

# Positions are tested against the padding in 32 bits.
MAX_STRIDE = 1 << 20
MAX_EXTENT = 1 << 30


class Window(NamedTuple):
    """Along one axis, tap `t` of window `i` covers `i * stride - padding + t * dilation`."""

    taps: int = 1
    stride: int = 1
    padding: int = 0
    dilation: int = 1

    @property
    def reach(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def covers(self, count: int) -> int:
        """The shortest unpadded size that holds `count` windows."""
        return (count - 1) * self.stride + self.reach - 2 * self.padding


class Stencil(NamedTuple):
    """Along one axis, `count` results that each gather `taps` elements of a source."""

    count: Any
    taps: Any
    start: Any
    stride: Any
    spacing: Any
    first: Any = 0
    step: Any = 1
    # Which of the window's taps these are.
    first_tap: Any = 0
    tap_step: Any = 1

    def source(self, index: Any, tap: Any) -> Any:
        return index * self.stride + (self.start + tap * self.spacing)

    def result(self, index: Any) -> Any:
        return index * self.step + self.first

    def tap(self, tap: Any) -> Any:
        return tap * self.tap_step + self.first_tap

    @property
    def ascending(self) -> Stencil:
        """The same taps, in the order of their sources."""
        if self.spacing > 0:
            return self
        last = self.taps - 1
        start, first_tap = self.source(0, last), self.tap(last)
        return self._replace(
            start=start, spacing=-self.spacing, first_tap=first_tap, tap_step=-self.tap_step
        )

    def lanes_inside(self, k: Program, index: Any, tap: Any, size: Any) -> Value:
        """Whether `tap` lies within `size` for result `index + k.lane`, in 32-bit arithmetic."""
        places = cast(k.lane * self.stride, int32) + cast(self.source(index, tap), int32)
        return cast(places, uint32) < cast(size, uint32)


Stencils = tuple[Stencil, ...]


def within(index: Any, size: Any) -> Value:
    return (index >= 0) & (index < size)


def each_tap(k: Program, taps: Value | int) -> Iterable[Any]:
    """Unrolled where the kernel is specialised on the count."""
    return range(taps) if isinstance(taps, int) else k.range(taps)


def load_or(k: Program, padding: float, inside: Value, x: Access, at: tuple[Any, ...]) -> Value:
    """`x[at]` in the lanes that are `inside`, and `padding` in the others."""
    value = k.variable(padding, x.dtype.compute)
    with k.when(inside):
        value.set(x[at])
    return value.get()


def prefetch(x: Access, *at: Any) -> None:
    """Ask for the memory behind `x[at]`, which may be out of range."""
    for view in x.targets or x.views:
        if view.memory is not None:
            x.k.prefetch(view.memory, view.index(at))


def as_volume(x: Operand) -> Operand:
    """With leading spatial axes of size 1, so that there are three."""
    return x.grouped(0, 1, *[()] * (5 - len(x.shape)), *range(2, len(x.shape)))


def taps_of(weight: Operand, stencils: Stencils) -> Operand:
    """The taps of `[groups, outputs, inputs, taps...]` that the stencils use."""
    for axis, stencil in enumerate(stencils, 3):
        weight = weight.narrow(axis, stencil.first_tap, stencil.taps, stencil.tap_step)
    return weight


def _three(windows: Sequence[Window]) -> tuple[Window, ...]:
    return (*[Window()] * (3 - len(windows)), *windows)


def forward_stencils(windows: Sequence[Window], counts: Sequence[int]) -> Stencils:
    """Each window gathers the elements that it covers."""
    return tuple(
        Stencil(count, each.taps, -each.padding, each.stride, each.dilation)
        for each, count in zip(_three(windows), counts)
    )


def transposed_stencils(windows: Sequence[Window], sizes: Sequence[int]) -> Iterator[Stencils]:
    """Each element gathers the windows that cover it.

    Elements that lie a stride apart are covered by the same taps, so each phase is one stencil.
    """
    return product(*map(_phases, _three(windows), sizes))


def _phases(window: Window, size: int) -> Iterator[Stencil]:
    taps, stride, padding, dilation = window
    common = gcd(stride, dilation)
    period = stride // common
    first_taps = {(tap * dilation - padding) % stride: tap for tap in range(min(period, taps))}
    for phase in range(min(stride, size)):
        tap = first_taps.get(phase, taps)
        start = (phase + padding - tap * dilation) // stride
        counts = ceil_div(size - phase, stride), len(range(tap, taps, period))
        yield Stencil(*counts, start, 1, -dilation // common, phase, stride, tap, period)


def as_arguments(stencils: Stencils, unrolled_taps: int = 0) -> tuple[tuple[Any, ...], ...]:
    """Kernels are specialised on the steps that their lanes take, and on a few taps along a row."""
    *outer, across = stencils
    taps = Fixed(across.taps) if across.taps <= unrolled_taps else across.taps
    across = across._replace(taps=taps, stride=Fixed(across.stride), step=Fixed(across.step))
    return tuple(map(tuple, (*outer, across)))


def from_arguments(arguments: Sequence[Sequence[Any]]) -> Stencils:
    return tuple(Stencil(*each) for each in arguments)
