"""Runs launches on the host, from a table that native code replays."""

from __future__ import annotations

import array
import struct
import time
from collections.abc import Iterator, Sequence
from functools import lru_cache
from operator import add, attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gradloom.backends.allocator import Allocator, Block
from gradloom.backends.base import Backend, Counters, Event, Executable, Places
from gradloom.backends.code_cache import CodeCache, default_directory
from gradloom.backends.cpu.allocator import reserve
from gradloom.backends.cpu.jit import Jit
from gradloom.backends.cpu.machine import Machine, usable_cores
from gradloom.backends.cpu.pool import MAX_THREADS, Pool
from gradloom.backends.cpu.printer import ENTRY, print_kernel, print_routine
from gradloom.backends.cpu.target import CpuTarget
from gradloom.graph.dtypes import DType
from gradloom.graph.spec import Shape
from gradloom.kernels.ir import Function
from gradloom.kernels.launch import Launch

# Less work than this is not worth handing to another thread.
_CHUNK_CYCLES = 6_000
# A replay returns to Python after about this much work, so that Ctrl-C gets through.
_SLICE_CYCLES = 300_000_000
_SHORT_CYCLES = 500_000
_LAUNCH_WORDS = 4
_address_of = attrgetter("address")


class CpuBackend(Backend):
    target: CpuTarget

    def __init__(self, lanes: int | None = None) -> None:
        machine, threads = Machine.host(), min(usable_cores(), MAX_THREADS)
        self.target = CpuTarget(machine, threads, lanes)
        self.counters = Counters()
        self.allocator = Allocator(self.counters, reserve, "cpu")
        self.jit = Jit(machine, CodeCache(default_directory()))
        # Scratch tiles are each aligned, which takes a little more than their sizes.
        self.pool = Pool(self.jit, threads, self.target.scratch_bytes + 4096)
        self._addresses: WeakKeyDictionary[Function, int] = WeakKeyDictionary()
        self._routines: dict[Function, str] = {}
        self._symbols: dict[str, int] = {}

    def set_threads(self, threads: int) -> None:
        if not 1 <= threads <= MAX_THREADS:
            raise ValueError(f"set_num_threads: expected 1 to {MAX_THREADS}, got {threads}")
        self.pool.threads = self.target.parallelism = threads

    def allocate(self, nbytes: int) -> Block:
        return self.allocator.allocate(nbytes)

    def allocate_arena(self, nbytes: int) -> Block:
        return self.allocator.allocate_arena(nbytes)

    def upload(self, array: np.ndarray) -> Block:
        block = self.allocate(array.nbytes)
        np.ndarray(array.shape, array.dtype, block.bytes)[...] = array
        self.counters.uploaded_bytes += array.nbytes
        return block

    def write(self, memory: Block, start: int, data: np.ndarray) -> None:
        memory.bytes[start : start + data.size] = data
        self.counters.uploaded_bytes += data.size

    def read(self, memory: Block, start: int, nbytes: int) -> np.ndarray:
        self.counters.downloaded_bytes += nbytes
        return memory.bytes[start : start + nbytes].copy()

    def view(self, memory: Block, start: int, dtype: DType, shape: Shape) -> np.ndarray:
        return np.ndarray(shape, dtype.numpy, memory.bytes, start if all(shape) else 0)

    def build(self, launches: Sequence[Launch], places: Places, slots: int) -> Executable:
        return CpuExecutable(self, launches, places, slots)

    def synchronize(self) -> None:
        """A launch has finished by the time it returns."""

    def describe(self) -> dict[str, str]:
        machine = self.target.machine
        return {
            "processor": f"{machine.cpu} ({machine.triple.partition('-')[0]})",
            "threads": str(self.pool.threads),
            "vectors": f"{machine.vector_bytes * 8} bits, {machine.vector_registers} registers",
            "code cache": str(self.jit.cache.directory),
        }

    def address(self, kernel: Function) -> int:
        if kernel not in self._addresses:
            source = print_kernel(kernel, self._symbol)
            self._addresses[kernel] = self._load(source)
        return self._addresses[kernel]

    def _symbol(self, routine: Function) -> str:
        if routine not in self._routines:
            source = print_routine(routine, self._symbol)
            name = f"{routine.name}_{self.jit.key(source)[:16]}"
            self._symbols[name] = self._load(source)
            self._routines[routine] = name
        return self._routines[routine]

    def _load(self, source: str) -> int:
        machine = self.target.machine
        if machine.is_x86 and " half" in source and not machine.has("f16c"):
            raise NotImplementedError("float16 needs a processor with F16C; bfloat16 does not")
        imports = {name: at for name, at in list(self._symbols.items()) if name in source}
        return self.jit.load(source, [ENTRY], imports)[0]


@lru_cache(maxsize=4096)
def _words(launch: Launch) -> tuple[list[int], list[int]]:
    """Its arguments, with two words left blank for each pointer, and where those start."""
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
    return words, blanks


class CpuExecutable(Executable):
    def __init__(
        self, backend: CpuBackend, launches: Sequence[Launch], places: Places, slots: int
    ) -> None:
        self.backend, self.pool, self.launches = backend, backend.pool, launches
        self.pack = struct.Struct(f"{slots + 1}Q").pack
        # Launches repeat from layer to layer.
        known: dict[Any, Any] = {}
        records: list[int] = []
        words: list[int] = []
        for launch, own in zip(launches, places):
            if launch not in known:
                assert isinstance(launch.function, Function)
                pieces = max(min(launch.programs, launch.cycles // _CHUNK_CYCLES), 1)
                known[launch] = backend.address(launch.function), pieces, *_words(launch)
            address, pieces, arguments, blanks = known[launch]
            records += address, 8 * (used := len(words)), launch.programs, pieces
            words += arguments
            for at, (slot, offset) in zip(blanks, own):
                words[used + at], words[used + at + 1] = slot + 1, offset
        # The arguments, then the two words that a failure fills.
        self.arguments = array.array("q", [*words, 0, 0])
        start = self.arguments.buffer_info()[0]
        self.status = start + 8 * len(words)
        records[1::_LAUNCH_WORDS] = [start + offset for offset in records[1::_LAUNCH_WORDS]]
        self.records = array.array("q", records)
        self.is_parallel = max(records[3::_LAUNCH_WORDS]) > 1
        # Each slice is the address of its first record, its length and that record's number.
        self.slices: list[list[int]] = []
        start, cycles, total = self.records.buffer_info()[0], _SLICE_CYCLES, 0
        for number, launch in enumerate(launches):
            if cycles >= _SLICE_CYCLES:
                self.slices.append([start + 8 * _LAUNCH_WORDS * number, 0, number])
                cycles = 0
            self.slices[-1][1] += 1
            cycles += launch.cycles
            total += launch.cycles
        self.replay = self.pool.replay_keeping_gil if total < _SHORT_CYCLES else self.pool.replay

    def run(self, memories: Sequence[Block], offsets: Sequence[int]) -> None:
        pool = self.pool
        slots = self.pack(self.status, *map(add, map(_address_of, memories), offsets))
        self.backend.counters.launches += len(self.launches)
        with pool.lock:
            if self.is_parallel and pool.staffed != pool.threads:
                pool.staff()
            timeline = self.backend.timeline
            for first, count, number in self.slices if timeline is None else self._timed(timeline):
                failed = self.replay(pool.address, first, count, slots)
                if failed >= 0:
                    error = self.launches[number + failed].error
                    assert error is not None
                    raise error(self.arguments[-1])

    def _timed(self, timeline: list[Event]) -> Iterator[list[int]]:
        """A slice for each launch, timed until the next is asked for."""
        for number, launch in enumerate(self.launches):
            record = [self.slices[0][0] + 8 * _LAUNCH_WORDS * number, 1, number]
            start = time.perf_counter_ns()
            yield record
            timeline.append(Event(launch, start, time.perf_counter_ns() - start))
