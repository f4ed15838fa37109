"""Memory, reused by size class: fresh memory costs more than most kernels take to run."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from heapq import heappop, heappush
from typing import Any

from gradloom.backends.base import Counters

_ALWAYS_KEPT_BYTES = 16 << 20
_SMALL_ARENA_BYTES = 256 << 10

# A number that tells a piece of memory from every other, and the object that owns it.
Reserved = tuple[int, Any]


class Allocation:
    __slots__ = ("address", "bytes", "counters", "home", "nbytes")
    address: int
    bytes: Any
    counters: Counters
    home: list[Reserved]
    nbytes: int

    def __del__(self) -> None:
        try:
            self.counters.live_bytes -= self.nbytes
            self.home.append((self.address, self.bytes))
        except AttributeError:
            # Ctrl-C struck before it was filled in.
            return


class LowestFirst(list[Reserved]):
    """A free list that gives a repeated step the same blocks, in whatever order they came back."""

    # Bound now, since at exit blocks are freed after the module's names have gone.
    def append(self, block: Reserved, push: Any = heappush) -> None:
        push(self, block)

    def pop(self, index: Any = 0) -> Reserved:
        return heappop(self)


class Allocator:
    """`reserve(nbytes)` gets new memory, or raises MemoryError. `released` is told what goes."""

    def __init__(
        self,
        counters: Counters,
        reserve: Callable[[int], Reserved],
        place: str,
        free_list: type[list[Reserved]] = list,
        released: Callable[[list[Reserved]], object] = lambda _: None,
    ) -> None:
        self.counters, self._new, self._place, self._released = counters, reserve, place, released
        self._free: defaultdict[int, list[Reserved]] = defaultdict(free_list)
        self._reserved = 0
        self._arena_sizes: list[int] = []

    def allocate_arena(self, nbytes: int) -> Allocation:
        """Takes any earlier arena that is idle and large enough, so a new size maps no memory."""
        if nbytes < _SMALL_ARENA_BYTES:
            return self.allocate(nbytes)
        sizes = self._arena_sizes
        if capacity := next((n for n in sizes if n >= nbytes and self._free[n]), 0):
            return self.allocate(nbytes, capacity)
        step = 1 << nbytes.bit_length() - 4
        self._arena_sizes = sorted({*sizes, capacity := (nbytes + step - 1) & -step})
        return self.allocate(nbytes, capacity)

    def allocate(self, nbytes: int, capacity: int = 0) -> Allocation:
        if not capacity:
            # A size class is at most an eighth more than was asked for.
            step = 64 if nbytes < 1024 else 1 << nbytes.bit_length() - 4
            capacity = (nbytes + step - 1) & -step or step
        home = self._free[capacity]
        try:
            found = home.pop()
        except IndexError:
            found, home = self._obtain(capacity, nbytes)
        block, counters = Allocation(), self.counters
        block.address, block.bytes = found
        block.counters, block.home, block.nbytes = counters, home, nbytes
        counters.live_bytes += nbytes
        if counters.live_bytes > counters.peak_bytes:
            counters.peak_bytes = counters.live_bytes
        return block

    def _obtain(self, capacity: int, nbytes: int) -> tuple[Reserved, list[Reserved]]:
        """A block for which none is idle, and the list that it goes back to."""
        # Idle blocks may add half to the most that was ever in use, so changing shapes cannot
        # grow the process without bound.
        needed = max(self.counters.peak_bytes, self.counters.live_bytes + capacity)
        for limit in (needed * 3 // 2 + _ALWAYS_KEPT_BYTES - capacity, 0):
            self.release(down_to=limit)
            with suppress(MemoryError, ValueError, OverflowError):
                found = self._new(capacity)
                self._reserved += capacity
                return found, self._free[capacity]
        raise self.shortage(f"allocate {nbytes:,} bytes ({nbytes / 2**30:,.1f} GiB)")

    def shortage(self, task: str) -> MemoryError:
        return MemoryError(
            f"cannot {task} on {self._place}, with {self.counters.live_bytes:,} bytes in use: "
            "try a smaller batch, or checkpointing"
        )

    def release(self, down_to: int = 0) -> None:
        """Give idle blocks back, longest-known size first, until `down_to` bytes are held."""
        if self._reserved <= down_to:
            return
        idle = []
        for capacity, blocks in list(self._free.items()):
            with suppress(IndexError):
                while self._reserved > down_to:
                    idle.append(blocks.pop())
                    self._reserved -= capacity
        if idle:
            self._released(idle)
