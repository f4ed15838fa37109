"""Fits a launch's buffers into the bindings that an adapter allows.

Pointers into one buffer share a binding. A buffer that is too large to bind is bound only where the
launch reaches, and as several pages if that is still too much. If there are then too many bindings,
the smallest stretches are copied into one spare buffer for the launch.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gradloom.backends.webgpu.printer import BindingLayout
from gradloom.backends.webgpu.target import ALIGNMENT, WebGpuTarget
from gradloom.graph.scalar import round_up

# Stands for the spare buffer where a buffer's address would be.
SPARE = -1


class Reach(NamedTuple):
    """In bytes: a pointer into a buffer, and the stretch around it that the launch touches."""

    address: int
    buffer_size: int
    start: int
    low: int
    high: int
    written: bool


class BufferRange(NamedTuple):
    address: int
    start: int
    size: int


class Bound(NamedTuple):
    layout: BindingLayout
    windows: tuple[BufferRange, ...]
    # For each pointer, its bytes from the start of its first binding.
    starts: list[int]
    # Each stretch in the spare buffer, where it lies there, and whether it is copied back.
    spilled: list[tuple[BufferRange, int, bool]]
    spare_bytes: int


def _covering(reaches: Sequence[Reach]) -> BufferRange:
    low = min(reach.low for reach in reaches) // ALIGNMENT * ALIGNMENT
    high = round_up(max(reach.high for reach in reaches), 4)
    return BufferRange(reaches[0].address, low, min(high, reaches[0].buffer_size) - low)


def bind(label: str, reaches: Sequence[Reach], target: WebGpuTarget) -> Bound:
    page = target.page_bytes
    by_buffer: dict[int, list[Reach]] = {}
    for reach in reaches:
        by_buffer.setdefault(reach.address, []).append(reach)
    covered = {address: _covering(own) for address, own in by_buffer.items()}
    written = {address: any(r.written for r in own) for address, own in by_buffer.items()}

    def pages(reach: Reach) -> list[BufferRange]:
        if reach.buffer_size <= page:
            return [BufferRange(reach.address, 0, reach.buffer_size)]
        address, start, size = covered[reach.address]
        return [
            BufferRange(address, start + at, min(page, size - at)) for at in range(0, size, page)
        ]

    paged = {address: pages(own[0]) for address, own in by_buffer.items()}
    excess = sum(map(len, paged.values())) - target.most_bindings
    spilled, spare_bytes = [], 0
    cheapest = sorted(covered, key=lambda address: covered[address].size * (1 + written[address]))
    for address in cheapest[: excess + 1] if excess > 0 else ():
        spilled.append((covered[address], spare_bytes, written[address]))
        spare_bytes += round_up(covered[address].size, ALIGNMENT)
    if spare_bytes > page or len(spilled) < excess + (excess > 0):
        raise MemoryError(
            f"{label}: one kernel needs {sum(each.size for each in covered.values()):,} bytes in "
            f"{len(covered)} tensors, and the adapter binds {target.most_bindings} buffers of "
            f"{page:,} bytes; use smaller tensors"
        )
    origins = {address: windows[0].start for address, windows in paged.items()}
    for window, place, _ in spilled:
        paged[window.address] = [BufferRange(SPARE, 0, spare_bytes)]
        origins[window.address] = window.start - place
    written[SPARE] = any(copied_back for *_, copied_back in spilled)
    windows = tuple(dict.fromkeys(window for own in paged.values() for window in own))
    layout = BindingLayout(
        tuple(tuple(map(windows.index, paged[reach.address])) for reach in reaches),
        tuple(written[window.address] for window in windows),
    )
    starts = [reach.start - origins[reach.address] for reach in reaches]
    return Bound(layout, windows, starts, spilled, spare_bytes)
