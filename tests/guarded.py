"""Host memory that shows a kernel's stray writes, and its reads of what was never written."""

from contextlib import contextmanager
from types import SimpleNamespace
from unittest import mock

import numpy as np

import gradloom as gl
from gradloom.backends import backends
from gradloom.backends.allocator import Allocation
from gradloom.backends.cpu.allocator import aligned_bytes
from gradloom.backends.cpu.executable import CpuExecutable

_MARGIN = 256
# All ones is a NaN in every floating type.
_POISON = 0xFF


@contextmanager
def guarded_memory():
    """Give each allocation fresh, poisoned bytes between two margins, which are checked last."""
    backend, regions = backends[gl.device("cpu")], []

    def allocate(nbytes, capacity=0):
        regions.append(region := aligned_bytes(nbytes + 2 * _MARGIN))
        region[:] = _POISON
        block = Allocation()
        block.bytes, block.address = region[_MARGIN:-_MARGIN], region.ctypes.data + _MARGIN
        block.counters, block.home, block.nbytes = backend.counters, [], 0
        return block

    with mock.patch.object(backend.allocator, "allocate", allocate):
        yield
    for region in regions:
        size = len(region) - 2 * _MARGIN
        assert (region[:_MARGIN] == _POISON).all(), f"a write before a block of {size} bytes"
        assert (region[-_MARGIN:] == _POISON).all(), f"a write after a block of {size} bytes"


def confine_launches():
    """From now on a launch sees poison beyond its pointers' reach, and may change only what it
    says that it writes. Waves rely on both. Plans that were made before escape this."""
    real_run = CpuExecutable.run

    def run_confined(executable, launch, places, memories, offsets):
        copies, written = {}, []
        for pointer, (slot, start), writes in zip(launch.pointers, places, launch.writes):
            real, size = memories[slot], pointer.buffer.dtype.itemsize
            if real.address not in copies:
                copies[real.address] = aligned_bytes(len(real.bytes))
                copies[real.address][:] = _POISON
            reach = slice(*(offsets[slot] + start + x * size for x in (pointer.low, pointer.high)))
            copies[real.address][reach] = real.bytes[reach]
            written += [(real, reach)] * writes
        expected = {address: copy.copy() for address, copy in copies.items()}
        moved = [
            SimpleNamespace(address=copies[x.address].ctypes.data) if x.address in copies else x
            for x in memories
        ]
        real_run(CpuExecutable(executable.backend, [launch], [places], len(moved)), moved, offsets)
        for real, reach in written:
            real.bytes[reach] = expected[real.address][reach] = copies[real.address][reach]
        for address, copy in copies.items():
            assert np.array_equal(copy, expected[address]), f"{launch.function.name} writes astray"

    def run(executable, memories, offsets):
        for launch, places in zip(executable.launches, executable.places):
            run_confined(executable, launch, places, memories, offsets)

    CpuExecutable.run, CpuExecutable.head_start = run, lambda *_: None
