"""Host memory that shows a kernel's stray writes, and its reads of what was never written."""

from contextlib import contextmanager
from unittest import mock

import gradloom as gl
from gradloom.backends import backends
from gradloom.backends.allocator import Allocation
from gradloom.backends.cpu.allocator import aligned_bytes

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
