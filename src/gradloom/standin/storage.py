"""Storages and addresses. Which tensors share a storage is a matter of their cells."""

from __future__ import annotations

import os
from collections.abc import Callable
from multiprocessing.heap import Arena
from multiprocessing.reduction import ForkingPickler
from typing import Any

import numpy as np

import gradloom as gl
from gradloom.graph.device import CPU, META, Device
from gradloom.graph.dtypes import DType, uint8
from gradloom.graph.spec import Spec, dense
from gradloom.standin.arrays import from_numpy, own_memory
from gradloom.tensor.core import Cell, Tensor, wrap
from gradloom.tensor.dispatch import cell_of, lock
from gradloom.tensor.sharing import SharedMemory, bytes_at, share

__all__ = ["Storage", "TypedStorage", "UntypedStorage"]


class Pointer(int):
    """An address that other code can read through, until the tensor is next written.

    A write may move a cell to other memory, so pointers are equal when their cells and offsets are.
    """

    place: tuple[int, int]

    def __new__(cls, address: int, place: tuple[int, int]) -> Pointer:
        pointer = super().__new__(cls, address)
        pointer.place = place
        return pointer

    def __eq__(self, other: object) -> bool:
        return self.place == other.place if isinstance(other, Pointer) else int(self) == other

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(self.place)

    def __add__(self, distance: int) -> Pointer:
        return Pointer(int(self) + distance, (self.place[0], self.place[1] + distance))

    def __reduce__(self) -> tuple[Any, ...]:
        return Pointer, (int(self), self.place)


def _start(x: Tensor) -> int:
    if x.device is META or not (cell := cell_of(x)).buffer.size:
        return 0
    # A GPU's memory has no address on the host. These are far apart, and never mapped.
    address = own_memory("data_ptr()", x).address if x.device is CPU else id(cell) << 40
    return Pointer(address, (id(cell), 0))


def data_ptr(self: Tensor) -> int:
    """The address of the first element."""
    return _start(self) + self._offset * self.element_size() if self.numel() else 0


class UntypedStorage:
    """The bytes behind a tensor and all of its views."""

    def __init__(self, size: Any = 0, *, device: Any = None) -> None:
        make: Any = gl.empty if isinstance(size, int) else gl.tensor
        self._tensor = size if isinstance(size, Tensor) else make(size, dtype=uint8, device=device)

    @classmethod
    def from_file(cls, filename: str, shared: bool = False, nbytes: int = 0) -> UntypedStorage:
        """Maps the file. Only with `shared` do writes reach it."""
        if not (nbytes := nbytes or os.path.getsize(filename)):
            return cls()
        return _MappedFile(np.memmap(filename, np.uint8, "r+" if shared else "c", shape=nbytes))

    @property
    def device(self) -> Device:
        return self._tensor.device

    @property
    def _cdata(self) -> int:
        return id(self._tensor._cell)

    def data_ptr(self) -> int:
        return _start(self._tensor)

    def nbytes(self) -> int:
        return self._tensor._cell.buffer.nbytes

    def element_size(self) -> int:
        return 1

    def size(self) -> int:
        return self.nbytes() // self.element_size()

    __len__ = size

    def untyped(self) -> UntypedStorage:
        return UntypedStorage(self._tensor)

    def _whole(self) -> Tensor:
        buffer = (cell := cell_of(self._tensor)).buffer
        return wrap(cell, dense(buffer.device, buffer.dtype, (buffer.size,)))

    def _as_bytes(self) -> Tensor:
        return self._whole().view(uint8)

    def _elements(self) -> Tensor:
        return self._as_bytes()

    def __getitem__(self, index: Any) -> Any:
        found = self._elements()[index]
        return type(self)(found.clone()) if found.ndim else found.item()

    def __setitem__(self, index: Any, value: Any) -> None:
        self._elements()[index] = value

    def tolist(self) -> list[Any]:
        return self._elements().tolist()

    def is_shared(self) -> bool:
        return is_shared(self._tensor)


class TypedStorage(UntypedStorage):
    """A storage counted in the elements of its tensor."""

    @property
    def dtype(self) -> DType:
        return self._tensor.dtype

    def element_size(self) -> int:
        return self.dtype.itemsize

    def _elements(self) -> Tensor:
        return self._whole().view(self.dtype)


Storage = TypedStorage


class _MappedFile(UntypedStorage):
    """Its slices stay in the file until they are read, as safetensors expects."""

    def __init__(self, array: np.ndarray) -> None:
        self._array, self._tensor = array, from_numpy(array)

    def __getitem__(self, index: Any) -> Any:
        found = self._array[index]
        return _MappedFile(found) if found.ndim else int(found)

    def untyped(self) -> UntypedStorage:
        return self

    def _as_bytes(self) -> Tensor:
        is_shared = getattr(self._array, "mode", None) == "r+"
        return self._tensor if is_shared else gl.tensor(self._array, device=CPU)


def _arena_of(x: Tensor) -> Arena | None:
    """The memory of a tensor that other processes share."""
    if type(memory := x._cell.buffer.memory) is not SharedMemory:
        return None
    keeper = getattr(memory.root.base, "keeper", None)
    return keeper if isinstance(keeper, Arena) else None


def _move_to(arena: Arena, cell: Cell) -> None:
    address, nbytes = np.frombuffer(arena.buffer, np.uint8).ctypes.data, cell.buffer.nbytes
    share(cell, SharedMemory(bytes_at(address, nbytes, arena), address, nbytes))


def share_memory_(self: Tensor) -> Tensor:
    """Move a CPU tensor to memory that child processes share."""
    if self.device is CPU and self.numel() and _arena_of(self) is None:
        with lock:
            memory, nbytes = own_memory("share_memory_()", self), self._cell.buffer.nbytes
            (arena := Arena(nbytes)).buffer[:] = memory.bytes[:nbytes].data
            _move_to(arena, self._cell)
    return self


def is_shared(self: Tensor) -> bool:
    """Whether other processes can share the memory."""
    return _arena_of(self) is not None


def _attached(arena: Arena, kind: type[Tensor], stored: DType, spec: Spec, offset: int) -> Tensor:
    cell = gl.empty(arena.size // stored.itemsize, dtype=stored, device=META)._cell
    _move_to(arena, cell)
    return wrap(cell, spec, offset, kind)


def _sent(x: Tensor) -> Any:
    """How a tensor goes to another process: by reference if it is shared, or else as a copy."""
    if (arena := _arena_of(x)) is None:
        return x.__reduce_ex__(4)
    parts = arena, type(x), x._cell.buffer.dtype, x._spec, x._offset
    return _attached, parts, {"requires_grad": x.requires_grad}


for _kind in (Tensor, gl.nn.Parameter):
    ForkingPickler.register(_kind, _sent)

_set_to_tensor = Tensor.set_


def set_(self: Tensor, source: Any = None, *args: Any, **options: Any) -> Tensor:
    """Share the elements of `source`, a tensor or a storage, from now on."""
    if isinstance(source, UntypedStorage):
        source = source._whole().view(self.dtype)
    return _set_to_tensor(self, source, *args, **options)


def swap_tensors(t1: Tensor, t2: Tensor) -> None:
    """Exchange all that two leaves hold. Each keeps its identity."""
    if not (t1.is_leaf and t2.is_leaf):
        raise RuntimeError("swap_tensors: expected two leaves; detach() them first")
    states = [(type(x), x.data, x.requires_grad, x.grad, vars(x)) for x in (t2, t1)]
    for x, state in zip((t1, t2), states):
        x.requires_grad_(False).grad = None
        x.__class__, x.data, x.requires_grad, x.grad, x.__dict__ = state


UTILITIES = {"swap_tensors": swap_tensors}
METHODS: dict[str, Callable[..., Any]] = {
    "data_ptr": data_ptr,
    "set_": set_,
    "is_shared": is_shared,
    "share_memory_": share_memory_,
    "storage": lambda self: TypedStorage(self),
    "untyped_storage": lambda self: UntypedStorage(self),
}
