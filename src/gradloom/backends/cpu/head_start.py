"""Runs an executable's first launches on the workers, while the calling thread is in Python."""

from __future__ import annotations

import array
from bisect import bisect_right
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING

from gradloom.backends.allocator import Allocation
from gradloom.backends.base import HeadStart

if TYPE_CHECKING:
    from gradloom.backends.cpu.executable import CpuExecutable


class CpuHeadStart(HeadStart):
    """The pool serves one at a time. Another's start, or a fork, loses this one's work."""

    def __init__(self, executable: CpuExecutable, slots: Sequence[int]) -> None:
        self.executable, self.pool, self.slots = executable, executable.pool, slots
        self.launches = executable.launches
        # Slot 0 is for a check's failure, and there is no check here.
        self.numbers = {slot: number for number, slot in enumerate(slots, 1)}
        self.addresses = array.array("Q", bytes(8 * (len(slots) + 1)))
        # Held so that nothing is freed under the workers.
        self.memories: Sequence[Allocation] = ()
        # Counted in waves. `done` is known once it has stopped.
        self.allowed = 0
        self.done: int | None = None
        with self.pool.lock:
            if self.pool.staffed != self.pool.threads:
                self.pool.staff()
            self.pool.lend(self, executable.table.buffer_info()[0], self.addresses.buffer_info()[0])

    def give(
        self, slots: Iterable[int], memories: Sequence[Allocation], offsets: Sequence[int]
    ) -> None:
        self.memories = memories
        for slot in slots:
            if memories[slot] is not None and (number := self.numbers.get(slot)):
                self.addresses[number] = memories[slot].address + offsets[slot]

    def allow(self, count: int) -> None:
        self.allowed = bisect_right(self.executable.launch_counts, count)
        with self.pool.lock:
            if self.pool.borrower is self:
                self.pool.allow(self.allowed)

    def backlog(self) -> int:
        done, before = self.pool.done, self.executable.cycles_before
        is_served = self.pool.borrower is self and done < self.allowed
        return before[self.allowed] - before[done] if is_served else 0

    def stop(self) -> bool:
        with self.pool.lock:
            if self.pool.borrower is self:
                self.pool.pause()
                self.done = self.pool.done
                self.pool.lend(None)
        return self.done is not None

    def run(self, memories: Sequence[Allocation], offsets: Sequence[int]) -> None:
        assert self.done is not None
        own = [memories[slot] for slot in self.slots], [offsets[slot] for slot in self.slots]
        self.executable.run(*own, self.done)
