"""Memory that a tensor shares with NumPy arrays, which may read and write it at any moment.

Nothing may count on such memory staying as it is. So an op takes a private copy of what it reads,
or runs at once, and a write is over before it returns. The sharing ends with the last array.
"""

from __future__ import annotations

import mmap
from sys import getrefcount
from types import SimpleNamespace
from typing import Any

import numpy as np

from gradloom.backends import backends
from gradloom.backends.cpu.printer import PADDING
from gradloom.graph.device import CPU
from gradloom.graph.nodes import Buffer
from gradloom.tensor.core import Cell, Tensor, wrap

# Copying a smaller operand costs less than cutting a deferred graph.
_LARGE_BYTES = 1 << 20
# The ids of the shared cells. While there is none, no op looks for one.
shared_cells: set[int] = set()


def bytes_at(address: int, nbytes: int, keeper: object = None, writable: bool = True) -> np.ndarray:
    """An array over any memory. It keeps `keeper` alive."""
    layout = {"data": (address, not writable), "shape": (nbytes,), "typestr": "|u1", "version": 3}
    return np.asarray(SimpleNamespace(__array_interface__=layout, keeper=keeper))


class SharedMemory:
    """A stretch of `root`, the array that all the others over it refer to.

    `allocation` is the allocator's block behind it, if the memory is ours.
    """

    def __init__(self, root: np.ndarray, address: int, nbytes: int, allocation: Any = None) -> None:
        self.root, self.allocation = root, allocation
        self.address, self.bytes = address, bytes_at(address, nbytes)
        self.is_writable = root.flags.writeable
        # A kernel loads the last vector of a row whole, which must not reach an unmapped page.
        self.is_padded = allocation is not None or -(address + nbytes) % mmap.PAGESIZE >= PADDING

    def is_reachable(self) -> bool:
        """Whether anything but its tensors can get at it."""
        return getrefcount(self.root) > _ALONE or not (self.allocation or self.root.flags.owndata)


_ALONE = (lambda owner: getrefcount(owner.root))(SimpleNamespace(root=object()))


class SharedCell(Cell):
    """Its buffer has a `SharedMemory`, and no other cell holds it."""

    __slots__ = ()

    def __del__(self, forget: Any = shared_cells.discard) -> None:
        forget(id(self))


def share(cell: Cell, memory: SharedMemory) -> None:
    cell.hold(Buffer(CPU, cell.buffer.dtype, cell.buffer.size, memory))
    cell.__class__ = SharedCell
    shared_cells.add(id(cell))


def unshare(cell: Cell) -> None:
    old = cell.buffer
    memory = old.memory.allocation or backends[CPU].upload(old.memory.bytes)
    cell.hold(Buffer(CPU, old.dtype, old.size, memory))
    cell.__class__ = Cell
    shared_cells.discard(id(cell))


def is_shared(tensor: Tensor | None) -> bool:
    if tensor is None or type(cell := tensor._cell) is not SharedCell:
        return False
    if not (is_reachable := cell.buffer.memory.is_reachable()):
        unshare(cell)
    return is_reachable


def is_used_in_place(tensor: Tensor) -> bool:
    """Whether a kernel had better work on the shared memory itself, at once, than on a copy."""
    is_large = tensor._spec.span * tensor._spec.dtype.itemsize >= _LARGE_BYTES
    return is_large and tensor._cell.buffer.memory.is_padded


def private_copy(tensor: Tensor, origin: object = None) -> Tensor:
    """The present value of a shared tensor, with the same strides and no history."""
    buffer, spec, offset = tensor._cell.buffer, tensor._spec, tensor._offset
    data = buffer.memory.bytes
    # Inside `vmap`, the offset stands for many.
    if type(offset) is int:
        start, offset = offset * spec.dtype.itemsize, 0
        data = data[start : start + spec.span * spec.dtype.itemsize]
    size = data.size // buffer.dtype.itemsize
    copy = Buffer(CPU, buffer.dtype, size, backends[CPU].upload(data))
    return wrap(Cell(copy, origin), spec, offset)


def array_over(tensor: Tensor) -> np.ndarray:
    """The array that is a shared tensor's elements."""
    memory, (_, dtype, shape, strides) = tensor._cell.buffer.memory, tensor._spec
    steps = [stride * dtype.itemsize for stride in strides]
    span = bytes_at(memory.address, memory.bytes.size, memory.root, memory.is_writable)
    return np.ndarray(shape, dtype.numpy, span, tensor._offset * dtype.itemsize, steps)
