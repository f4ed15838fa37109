"""Exchange with NumPy that shares memory on the CPU, as PyTorch's does."""

from __future__ import annotations

from types import SimpleNamespace
from typing import Any

import numpy as np

import gradloom as gl
from gradloom.graph.device import CPU
from gradloom.graph.dtypes import TENSOR_TYPES, DType
from gradloom.graph.nodes import Buffer
from gradloom.graph.spec import dense
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.core import Cell, Tensor, wrap
from gradloom.tensor.dispatch import cell_of, copy_of, lock, materialised
from gradloom.tensor.ops.conversion import device_named
from gradloom.tensor.sharing import SharedCell, SharedMemory, array_over, bytes_at, share

__all__ = ["as_tensor", "asarray", "from_dlpack", "from_numpy", "frombuffer", "to_dlpack"]

_TYPES = {dtype.name: dtype for dtype in TENSOR_TYPES}
_copied = Tensor.numpy


def own_memory(op: str, x: Tensor) -> Any:
    """The memory of a tensor's cell, up to date and held by nothing else."""
    refuse_replay(f"{op} hands a tensor's memory to other code; call it outside")
    with lock:
        cell = cell_of(x)
        materialised(op, cell.buffer)
        if cell.buffer.holders > 1 or cell.buffer.literal is not None:
            cell.hold(copy_of(cell.buffer))
        return cell.buffer.memory


def numpy(self: Tensor, *, force: bool = False) -> np.ndarray:
    """An array that shares the elements of a CPU tensor. Of a GPU tensor, a copy."""
    is_plain = type(self._cell) in (Cell, SharedCell) and type(self._offset) is int
    if self.device is not CPU or not is_plain or not self.numel():
        return _copied(self)
    with lock:
        if type(memory := own_memory("numpy()", self)) is not SharedMemory:
            address, nbytes = memory.address, self._cell.buffer.nbytes
            root = bytes_at(address, nbytes, memory)
            share(self._cell, SharedMemory(root, address, nbytes, memory))
        return array_over(self)


def _array(self: Tensor, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
    return np.array(
        _copied(self) if copy else numpy(self), dtype, copy=False if copy is False else None
    )


def _dlpack(self: Tensor, **options: Any) -> Any:
    return numpy(self).__dlpack__(**options)


def _array_wrap(self: Tensor, array: np.ndarray, *context: Any) -> Tensor:
    """What NumPy makes of a tensor is a tensor again. PyTorch turns its bools into bytes."""
    return from_numpy(array.astype(np.uint8) if array.dtype == bool else array)


METHODS: dict[str, Any] = {
    "numpy": numpy,
    "__array__": _array,
    "__array_wrap__": _array_wrap,
    "__dlpack__": _dlpack,
}


def _can_share(array: Any) -> bool:
    return (
        isinstance(array, np.ndarray)
        and array.dtype.name in _TYPES
        and array.size > 0
        and array.dtype.isnative
        and array.flags.aligned
        and all(step >= 0 and step % array.itemsize == 0 for step in array.strides)
    )


def from_numpy(ndarray: np.ndarray) -> Tensor:
    """A CPU tensor that shares the elements of a NumPy array."""
    if not _can_share(ndarray):
        if isinstance(ndarray, np.ndarray) and ndarray.size and min((0, *ndarray.strides)) < 0:
            raise ValueError("from_numpy: expected strides of at least 0; pass array.copy()")
        with CPU:
            return gl.from_numpy(ndarray)
    dtype, root = _TYPES[ndarray.dtype.name], ndarray
    while isinstance(root.base, np.ndarray):
        root = root.base
    spec = dense(CPU, dtype, ndarray.shape)
    if not ndarray.flags.c_contiguous:
        spec = spec.viewed(spec.shape, tuple(step // dtype.itemsize for step in ndarray.strides))
    nbytes, stored = spec.span * dtype.itemsize, dtype.to_real()
    cell = Cell(Buffer(CPU, stored, nbytes // stored.itemsize))
    share(cell, SharedMemory(root, ndarray.__array_interface__["data"][0], nbytes))
    return wrap(cell, spec)


def as_tensor(data: Any, dtype: DType | None = None, device: Any = None) -> Tensor:
    """`data` as a tensor, which shares its memory if the type and the device allow."""
    if _can_share(data):
        return from_numpy(data).to(device_named(device), dtype)
    return gl.as_tensor(data, dtype, device)


def asarray(obj: Any, *, device: Any = None, **options: Any) -> Tensor:
    """As `as_tensor`. Bytes are read as `dtype`, and `copy` demands or forbids a copy."""
    if _can_share(obj):
        obj, device = from_numpy(obj), device_named(device)
    elif hasattr(obj, "_as_bytes"):
        obj = obj._as_bytes().view(options.get("dtype") or gl.get_default_dtype())
    return gl.asarray(obj, device=device, **options)


def frombuffer(
    buffer: Any, *, dtype: DType, count: int = -1, offset: int = 0, requires_grad: bool = False
) -> Tensor:
    """A CPU tensor over `count` elements of `dtype`, from `offset` bytes into a buffer."""
    array = np.frombuffer(buffer, dtype.numpy, count, offset)
    shared = from_numpy(array) if array.flags.writeable else gl.tensor(array, device=CPU)
    return shared.requires_grad_(requires_grad)


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor that shares the host memory of another library's array, or of a DLPack capsule."""
    if type(ext_tensor).__name__ != "PyCapsule":
        return from_numpy(np.from_dlpack(ext_tensor))
    # NumPy takes only an object that hands out a capsule, and then forbids writing.
    array = np.from_dlpack(SimpleNamespace(__dlpack__=lambda **options: ext_tensor))
    layout = array.__array_interface__
    layout["data"] = layout["data"][0], False
    return from_numpy(np.asarray(SimpleNamespace(__array_interface__=layout, keeper=array)))


def to_dlpack(tensor: Tensor) -> Any:
    """A DLPack capsule of what `numpy` gives."""
    return _dlpack(tensor)


DLPACK = {"from_dlpack": from_dlpack, "to_dlpack": to_dlpack}
