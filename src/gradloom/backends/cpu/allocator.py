"""Host memory that vectors can be loaded from."""

from __future__ import annotations

import threading
from dataclasses import dataclass, field

import numpy as np

from gradloom.backends.allocator import Allocator, Reserved
from gradloom.backends.base import Counters
from gradloom.backends.cpu.printer import PADDING
from gradloom.graph.scalar import round_up

_ALIGNMENT = 128
_LARGE_BYTES = 1 << 20
_LEAST_SEGMENT_BYTES = 64 << 20


def aligned_bytes(nbytes: int) -> np.ndarray:
    raw = np.empty(nbytes + _ALIGNMENT + PADDING, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + nbytes]


def _reserve(nbytes: int) -> Reserved:
    memory = aligned_bytes(nbytes)
    return memory.ctypes.data, memory


@dataclass
class _Segment:
    """A stretch that large blocks are cut from. The system provides a page when it is first used.

    Ctrl-C may lose a gap, but can never list one twice.
    """

    address: int
    memory: np.ndarray
    # The start and stop of each free part, in order, leaving out the blocks that have `returned`.
    gaps: list[tuple[int, int]]
    returned: list[Reserved] = field(default_factory=list)
    # Nothing past this has been used yet.
    touched: int = 0

    def merge(self) -> None:
        blocks = [self.returned.pop() for _ in range(len(self.returned))]
        freed = [(start := at - self.address, start + len(memory)) for at, memory in blocks]
        merged: list[tuple[int, int]] = []
        for start, stop in sorted(self.gaps + freed):
            merged.append((merged.pop()[0] if merged and merged[-1][1] == start else start, stop))
        self.gaps = merged

    def cut(self, gap: int, nbytes: int) -> Reserved:
        start, stop = self.gaps[gap]
        self.gaps[gap : gap + 1] = [(start + nbytes, stop)] if start + nbytes < stop else []
        self.touched = max(self.touched, start + nbytes)
        return self.address + start, self.memory[start : start + nbytes]


class HostAllocator(Allocator):
    """Large blocks are split and joined, so memory that held activations can hold gradients."""

    def __init__(self, counters: Counters) -> None:
        super().__init__(counters, _reserve, "cpu")
        self._segments: list[_Segment] = []
        self._lock = threading.Lock()

    def _obtain(self, capacity: int, nbytes: int) -> tuple[Reserved, list[Reserved]]:
        # The lock's holder may be the very code that a signal handler has interrupted.
        if nbytes < _LARGE_BYTES or self._lock.locked():
            return super()._obtain(capacity, nbytes)
        size = round_up(nbytes, _ALIGNMENT)
        with self._lock:
            segment, gap = self._best_gap(size) or (self._grow(size, nbytes), 0)
            return segment.cut(gap, size), segment.returned

    def _best_gap(self, size: int) -> tuple[_Segment, int] | None:
        """The one that takes the fewest new pages, and of those the smallest."""
        best, least = None, (size + 1, 0)
        for segment in self._segments:
            if segment.returned:
                segment.merge()
            for gap, (start, stop) in enumerate(segment.gaps):
                if stop - start >= size:
                    cost = max(start + size - segment.touched, 0), stop - start
                    if cost < least:
                        best, least = (segment, gap), cost
        return best

    def _grow(self, size: int, nbytes: int) -> _Segment:
        """Each segment is as large as all the others, so there are few."""
        held = sum(len(segment.memory) for segment in self._segments)
        self._drop_idle_segments()
        try:
            address, memory = _reserve(max(size, held, _LEAST_SEGMENT_BYTES))
        except (MemoryError, ValueError, OverflowError):
            (address, memory), _ = super()._obtain(size, nbytes)
            self._reserved -= size
        self._segments.append(segment := _Segment(address, memory, [(0, len(memory))]))
        return segment

    def _drop_idle_segments(self) -> None:
        for segment in self._segments:
            segment.merge()
        self._segments = [each for each in self._segments if each.gaps != [(0, len(each.memory))]]

    def release(self, down_to: int = 0) -> None:
        super().release(down_to)
        if not (down_to or self._lock.locked()):
            with self._lock:
                self._drop_idle_segments()
