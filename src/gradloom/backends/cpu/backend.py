"""Runs launches on the host, from a table that native code replays."""

from __future__ import annotations

import array
import struct
import time
from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from operator import add, attrgetter
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from gradloom.backends.allocator import Allocation
from gradloom.backends.base import Backend, Counters, Event, Executable, Places
from gradloom.backends.code_cache import CodeCache, default_directory
from gradloom.backends.cpu.allocator import HostAllocator
from gradloom.backends.cpu.jit import Jit
from gradloom.backends.cpu.machine import Machine, usable_cores
from gradloom.backends.cpu.pool import MAX_THREADS, Pool
from gradloom.backends.cpu.printer import ENTRY, print_kernel, print_routine
from gradloom.backends.cpu.target import CpuTarget
from gradloom.graph.dtypes import DType
from gradloom.graph.spec import Shape
from gradloom.kernels.ir import KernelFunction
from gradloom.kernels.launch import Launch

# Less work than this is not worth handing to another thread.
_CHUNK_CYCLES = 6_000
# A replay returns to Python after about this much work, so that Ctrl-C gets through.
_SLICE_CYCLES = 300_000_000
_SHORT_CYCLES = 500_000
_LAUNCH_WORDS = 4
_address_of = attrgetter("address")
# The address and the words of a `%Slice` in `pool.ll`, and the number of its first launch.
_SliceTable = tuple[int, Any, int]


class CpuBackend(Backend):
    target: CpuTarget

    def __init__(self, lanes: int | None = None) -> None:
        machine, threads = Machine.host(), min(usable_cores(), MAX_THREADS)
        self.target = CpuTarget(machine, threads, lanes)
        self.counters = Counters()
        self.allocator = HostAllocator(self.counters)
        self.jit = Jit(machine, CodeCache(default_directory()))
        # Scratch tiles are each aligned, which takes a little more than their sizes.
        self.pool = Pool(self.jit, threads, self.target.scratch_bytes + 4096)
        self._addresses: WeakKeyDictionary[KernelFunction, int] = WeakKeyDictionary()
        self._routines: dict[KernelFunction, str] = {}
        self._symbols: dict[str, int] = {}

    def set_threads(self, threads: int) -> None:
        if not 1 <= threads <= MAX_THREADS:
            raise ValueError(f"set_num_threads: expected 1 to {MAX_THREADS}, got {threads}")
        self.pool.threads = self.target.parallelism = threads

    def allocate(self, nbytes: int) -> Allocation:
        return self.allocator.allocate(nbytes)

    def allocate_arena(self, nbytes: int) -> Allocation:
        return self.allocator.allocate_arena(nbytes)

    def upload(self, array: np.ndarray) -> Allocation:
        block = self.allocate(array.nbytes)
        np.ndarray(array.shape, array.dtype, block.bytes)[...] = array
        self.counters.uploaded_bytes += array.nbytes
        return block

    def write(self, memory: Allocation, start: int, data: np.ndarray) -> None:
        memory.bytes[start : start + data.size] = data
        self.counters.uploaded_bytes += data.size

    def read(self, memory: Allocation, start: int, nbytes: int) -> np.ndarray:
        self.counters.downloaded_bytes += nbytes
        return memory.bytes[start : start + nbytes].copy()

    def view(self, memory: Allocation, start: int, dtype: DType, shape: Shape) -> np.ndarray:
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

    def address(self, kernel: KernelFunction) -> int:
        if (address := self._addresses.get(kernel)) is None:
            address = self._addresses[kernel] = self._load(print_kernel(kernel, self._symbol))
        return address

    def _symbol(self, routine: KernelFunction) -> str:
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


def pieces_of(launch: Launch) -> int:
    """How many threads it could keep busy."""
    return max(min(launch.programs, launch.cycles // _CHUNK_CYCLES), 1)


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


class CpuExecutable(Executable):
    def __init__(
        self, backend: CpuBackend, launches: Sequence[Launch], places: Places, slots: int
    ) -> None:
        self.backend, self.pool, self.launches = backend, backend.pool, launches
        self.pack, self.counters = _packer(slots + 2), backend.counters
        records: list[int] = []
        words: list[int] = []
        # The number of each slice's first launch.
        starts, cycles, total = [], _SLICE_CYCLES, 0
        for number, (launch, own) in enumerate(zip(launches, places)):
            address, pieces, arguments, blanks = _prepared(backend, launch)
            records += address, 8 * (used := len(words)), launch.programs, pieces
            words += arguments
            for at, (slot, offset) in zip(blanks, own):
                words[used + at], words[used + at + 1] = slot + 1, offset
            if cycles >= _SLICE_CYCLES:
                starts.append(number)
                cycles = 0
            cycles += launch.cycles
            total += launch.cycles
        self.is_parallel = max(records[3::_LAUNCH_WORDS]) > 1
        self.replay: Callable[[bytes], int] = (
            self.pool.replay_keeping_gil if total < _SHORT_CYCLES else self.pool.replay
        )
        self.arguments = array.array("q", words)
        base = self.arguments.buffer_info()[0]
        records[1::_LAUNCH_WORDS] = [base + offset for offset in records[1::_LAUNCH_WORDS]]
        self.records = array.array("q", records)
        self.slices = list(map(self._slice, starts, [*starts[1:], len(launches)]))

    def _slice(self, start: int, stop: int) -> _SliceTable:
        first = self.records.buffer_info()[0] + 8 * _LAUNCH_WORDS * start
        words = array.array("q", (0, 0, first, stop - start))
        return words.buffer_info()[0], words, start

    def run(self, memories: Sequence[Allocation], offsets: Sequence[int]) -> None:
        pool, timeline = self.pool, self.backend.timeline
        self.counters.launches += len(self.launches)
        with pool.lock:
            if self.is_parallel and pool.staffed != pool.threads:
                pool.staff()
            slices, replay = self.slices, self.replay
            if timeline is not None:
                slices = [self._slice(n, n + 1) for n in range(len(self.launches))]
                replay = partial(self._timed, timeline, iter(self.launches))
            for address, words, start in slices:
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
                    error = self.launches[start + failed].error
                    assert error is not None
                    raise error(words[1])

    def _timed(self, timeline: list[Event], launches: Iterator[Launch], call: bytes) -> int:
        start = time.perf_counter_ns()
        failed = self.replay(call)
        elapsed = time.perf_counter_ns() - start
        timeline.append(Event(next(launches), start, elapsed))
        return failed
