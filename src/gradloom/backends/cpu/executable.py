"""Runs launches on the host, from a table that native code replays."""

from __future__ import annotations

import array
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from itertools import accumulate, chain, pairwise
from operator import add, attrgetter
from typing import TYPE_CHECKING, Any

from gradloom.backends.allocator import Allocation
from gradloom.backends.base import Event, Executable, HeadStart, Places
from gradloom.backends.cpu.head_start import CpuHeadStart
from gradloom.backends.cpu.waves import pieces_of, waves_of
from gradloom.kernels.ir import KernelFunction
from gradloom.kernels.launch import Launch

if TYPE_CHECKING:
    from gradloom.backends.cpu.backend import CpuBackend

# A replay returns to Python after about this much work, so that Ctrl-C gets through.
_SLICE_CYCLES = 300_000_000
_SHORT_CYCLES = 500_000
_LAUNCH_WORDS = 4
_address_of = attrgetter("address")
# The address and the words of a `%Slice` in `pool.ll`, the number of its first row, and the table.
_Slice = tuple[int, Any, int, Any]


@lru_cache(maxsize=4096)
def _prepared(backend: CpuBackend, launch: Launch) -> tuple[int, int, list[int], list[int]]:
    """Its code, its pieces, its arguments, and where in those each pointer has two blank words."""
    assert isinstance(launch.function, KernelFunction)
    words: list[Any] = []
    blanks = []
    for argument in launch.arguments:
        if type(argument) is int:
            words.append(argument)
        elif type(argument) is float:
            words += struct.unpack("q", struct.pack("d", argument))
        else:
            blanks.append(len(words))
            words += 0, 0
    return backend.address(launch.function), pieces_of(launch), words, blanks


@lru_cache
def _packer(words: int) -> Callable[..., bytes]:
    return struct.Struct(f"{words}Q").pack


def _slice(table: array.array[int], start: int, stop: int) -> _Slice:
    first = table.buffer_info()[0] + 8 * _LAUNCH_WORDS * start
    words = array.array("q", (0, 0, first, stop - start))
    return words.buffer_info()[0], words, start, table


def _after(done: int, slices: list[_Slice]) -> list[_Slice]:
    """What is left of them after so many rows."""
    ends = ((table, start, start + words[3]) for _, words, start, table in slices)
    return [_slice(table, max(start, done), stop) for table, start, stop in ends if stop > done]


def _slices(table: array.array[int], cycles: list[int]) -> list[_Slice]:
    starts, total = [], _SLICE_CYCLES
    for number, own in enumerate(cycles):
        if total >= _SLICE_CYCLES:
            starts.append(number)
            total = 0
        total += own
    return [_slice(table, *ends) for ends in pairwise([*starts, len(cycles)])]


class CpuExecutable(Executable):
    def __init__(
        self, backend: CpuBackend, launches: Sequence[Launch], places: Places, slots: int
    ) -> None:
        self.backend, self.pool, self.launches = backend, backend.pool, launches
        self.pack, self.counters, self.places = _packer(slots + 2), backend.counters, places
        records: list[int] = []
        words: list[int] = []
        for launch, own in zip(launches, places):
            address, pieces, arguments, blanks = _prepared(backend, launch)
            records += address, 8 * (used := len(words)), launch.programs, pieces
            words += arguments
            for at, (slot, offset) in zip(blanks, own):
                words[used + at], words[used + at + 1] = slot + 1, offset
        self.is_parallel = max(records[3::_LAUNCH_WORDS]) > 1
        cycles = [launch.cycles for launch in launches]
        self.replay: Callable[[bytes], int] = (
            self.pool.replay_keeping_gil if sum(cycles) < _SHORT_CYCLES else self.pool.replay
        )
        self.arguments = array.array("q", words)
        base = self.arguments.buffer_info()[0]
        records[1::_LAUNCH_WORDS] = [base + offset for offset in records[1::_LAUNCH_WORDS]]
        self.records = array.array("q", records)
        self.slices = _slices(self.records, cycles)
        # The first launch of each row of the table that `slices` cut.
        self.leaders = launches
        self.pieces: list[array.array[int]] = []
        # For a head start: for each wave, how many launches it and those before it are taken from.
        self.slot_count, self.launch_counts = slots, list[int]()

    def overlap(self) -> None:
        """A row of the new table is a launch, or the kernel `wave` on the pieces of several."""
        if self.pool.threads == 1:
            return
        waves = waves_of(self.launches, self.places, self.pool.threads)
        table, cycles = array.array("q"), []
        for wave in waves:
            members = [self.launches[n] for n in wave]
            rows = [self.records[n * _LAUNCH_WORDS : (n + 1) * _LAUNCH_WORDS] for n in wave]
            cycles.append(sum(each.cycles for each in members))
            if len(wave) == 1:
                table += rows[0]
                continue
            pieces = [
                (kernel, arguments, programs * n // count, programs * (n + 1) // count)
                for kernel, arguments, programs, count in rows
                for n in range(count)
            ]
            self.pieces.append(words := array.array("q", chain(*pieces)))
            table.extend((self.pool.wave, words.buffer_info()[0], len(pieces), pieces_of(*members)))
        with self.pool.lock:
            self.slices, self.leaders = (
                _slices(table, cycles),
                [self.launches[n] for n, *_ in waves],
            )
            self.is_parallel = max(table[3::_LAUNCH_WORDS]) > 1
            self.table, self.cycles_before = table, [0, *accumulate(cycles)]
            if not any(launch.error for launch in self.launches):
                self.launch_counts = list(accumulate((max(wave) + 1 for wave in waves), max))

    def head_start(self, slots: Sequence[int] | None = None) -> HeadStart | None:
        if not self.launch_counts or self.pool.threads == 1 or self.backend.timeline is not None:
            return None
        return CpuHeadStart(self, range(self.slot_count) if slots is None else slots)

    def run(self, memories: Sequence[Allocation], offsets: Sequence[int], done: int = 0) -> None:
        """`done` counts the waves that a head start has run."""
        pool, timeline = self.pool, self.backend.timeline
        self.counters.launches += len(self.launches)
        with pool.lock:
            if self.is_parallel and pool.staffed != pool.threads:
                pool.staff()
            slices, leaders, replay = self.slices, self.leaders, self.replay
            if done:
                slices = _after(done, slices)
            elif timeline is not None:
                slices = [_slice(self.records, n, n + 1) for n in range(len(self.launches))]
                leaders, replay = self.launches, partial(self._timed, timeline, iter(self.launches))
            for address, words, start, _ in slices:
                # Most eager ops have two or three operands, and a loop would triple this cost.
                if len(memories) == 3:
                    (a, b, c), (i, j, k) = memories, offsets
                    call = self.pack(
                        pool.address, address, a.address + i, b.address + j, c.address + k
                    )
                elif len(memories) == 2:
                    (a, b), (i, j) = memories, offsets
                    call = self.pack(pool.address, address, a.address + i, b.address + j)
                else:
                    call = self.pack(
                        pool.address, address, *map(add, map(_address_of, memories), offsets)
                    )
                if (failed := replay(call)) >= 0:
                    error = leaders[start + failed].error
                    assert error is not None
                    raise error(words[1])

    def _timed(self, timeline: list[Event], launches: Iterator[Launch], call: bytes) -> int:
        start = time.perf_counter_ns()
        failed = self.replay(call)
        elapsed = time.perf_counter_ns() - start
        timeline.append(Event(next(launches), start, elapsed))
        return failed
