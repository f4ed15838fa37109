"""Host memory, reused by size class: fresh pages cost more to fault in than most kernels to run."""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress

import numpy as np

from gradloom.backends.base import Counters
from gradloom.backends.cpu.printer import PADDING

_ALIGNMENT = 128
_ALWAYS_KEPT_BYTES = 16 << 20


def aligned_bytes(nbytes: int) -> np.ndarray:
    raw = np.empty(nbytes + _ALIGNMENT + PADDING, np.uint8)
    start = -raw.ctypes.data % _ALIGNMENT
    return raw[start : start + nbytes]


class Block:
    __slots__ = ("address", "bytes", "counters", "home", "nbytes")
    address: int
    bytes: np.ndarray
    counters: Counters
    home: list[tuple[np.ndarray, int]]
    nbytes: int

    def __del__(self) -> None:
        self.counters.live_bytes -= self.nbytes
        self.home.append((self.bytes, self.address))


class Allocator:
    def __init__(self, counters: Counters) -> None:
        self.counters = counters
        self._free: defaultdict[int, list[tuple[np.ndarray, int]]] = defaultdict(list)
        self._reserved = 0

    def allocate(self, nbytes: int) -> Block:
        # A size class is at most an eighth more than was asked for.
        step = 64 if nbytes < 1024 else 1 << nbytes.bit_length() - 4
        capacity = (nbytes + step - 1) & -step or step
        home = self._free[capacity]
        try:
            found = home.pop()
        except IndexError:
            found = self._reserve(capacity, nbytes)
        block, counters = Block(), self.counters
        block.bytes, block.address = found
        block.counters, block.home, block.nbytes = counters, home, nbytes
        counters.live_bytes += nbytes
        if counters.live_bytes > counters.peak_bytes:
            counters.peak_bytes = counters.live_bytes
        return block

    def _reserve(self, capacity: int, nbytes: int) -> tuple[np.ndarray, int]:
        # Idle blocks may add half to the most that was ever in use, so changing shapes cannot
        # grow the process without bound.
        needed = max(self.counters.peak_bytes, self.counters.live_bytes + capacity)
        for limit in (needed * 3 // 2 + _ALWAYS_KEPT_BYTES - capacity, 0):
            self.release(down_to=limit)
            with suppress(MemoryError, ValueError, OverflowError):
                memory = aligned_bytes(capacity)
                self._reserved += capacity
                return memory, memory.ctypes.data
        raise MemoryError(f"cannot allocate {nbytes:,} bytes ({nbytes / 2**30:,.1f} GiB) on cpu")

    def release(self, down_to: int = 0) -> None:
        """Give idle blocks back, longest-known size first, until `down_to` bytes are held."""
        if self._reserved <= down_to:
            return
        for capacity, blocks in list(self._free.items()):
            with suppress(IndexError):
                while self._reserved > down_to:
                    blocks.pop()
                    self._reserved -= capacity
