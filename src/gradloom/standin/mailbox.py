"""How a loader's batches cross between processes."""

from __future__ import annotations

import io
import os
import pickle
import struct
import sys
import tempfile
from multiprocessing import reduction
from typing import Any

import numpy as np

from gradloom.backends import backends
from gradloom.graph.device import CPU
from gradloom.graph.dtypes import DType
from gradloom.graph.spec import Shape, dense
from gradloom.io.pytorch.allowed import INTERNAL_ATTRIBUTES
from gradloom.tensor.core import Tensor
from gradloom.tensor.dispatch import empty, to_host
from gradloom.tensor.mode import eagerly

# Where the pickle starts, and its length. It follows the elements of its tensors.
_HEADER = struct.Struct("QQ")


class Mailbox:
    """Holds one value, in a file without a name that two processes take turns to use.

    Unlike a pipe it takes a whole batch without waiting for the reader. Unlike named shared memory
    it leaves nothing behind a killed process, and does not fill a container's small /dev/shm.
    """

    def __init__(self, handle: Any = None) -> None:
        self._file: Any
        if isinstance(handle, str):
            self._file = io.FileIO(os.open(handle, _WINDOWS_FLAGS), "r+")
        elif handle is not None:
            self._file = io.FileIO(handle.detach(), "r+")
        elif hasattr(os, "memfd_create"):
            self._file = io.FileIO(os.memfd_create("gradloom-batch"), "r+")
        else:
            self._file = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115

    def __reduce__(self) -> tuple[Any, ...]:
        """For a worker that is not forked."""
        if sys.platform == "win32":
            return Mailbox, (self._file.name,)
        return Mailbox, (reduction.DupFd(self._file.fileno()),)

    def put(self, value: Any) -> None:
        self._file.seek(_HEADER.size)
        _Pickler(stream := io.BytesIO(), self).dump(value)
        header = _HEADER.pack(self.append(stream.getbuffer()), stream.tell())
        self._file.seek(0)
        self.append(header)

    def take(self) -> Any:
        start, length = _HEADER.unpack(self._read(0, bytearray(_HEADER.size)))
        with eagerly():
            return _Unpickler(io.BytesIO(self._read(start, bytearray(length))), self).load()

    def append(self, data: Any) -> int:
        """Write `data`, and return where it starts."""
        start, left = self._file.tell(), memoryview(data)
        while left:
            left = left[self._file.write(left) :]
        return start

    def _read(self, start: int, into: Any) -> Any:
        self._file.seek(start)
        left = memoryview(into)
        while left:
            if not (count := self._file.readinto(left)):
                raise EOFError("DataLoader: a worker's batch is incomplete")
            left = left[count:]
        return into

    def tensor(self, start: int, dtype: DType, shape: Shape) -> Tensor:
        """Read straight into the new tensor's memory."""
        result = empty(dense(CPU, dtype, shape))
        elements = backends[CPU].view(result._cell.buffer.memory, 0, dtype, (result.numel(),))
        self._read(start, elements.view(np.uint8))
        return result

    def close(self) -> None:
        self._file.close()


_WINDOWS_FLAGS = os.O_RDWR | getattr(os, "O_BINARY", 0) | getattr(os, "O_TEMPORARY", 0)


class _Pickler(pickle.Pickler):
    def __init__(self, stream: io.BytesIO, mailbox: Mailbox) -> None:
        super().__init__(stream, pickle.HIGHEST_PROTOCOL)
        self._mailbox = mailbox

    def reducer_override(self, obj: Any) -> Any:
        is_plain = type(obj) is Tensor and vars(obj).keys() <= INTERNAL_ATTRIBUTES
        if not is_plain or obj.device is not CPU or obj.requires_grad:
            return NotImplemented
        start = self._mailbox.append(to_host("DataLoader", obj).reshape(-1).view(np.uint8))
        return Mailbox.tensor, (start, obj.dtype, obj._spec.shape)


class _Unpickler(pickle.Unpickler):
    def __init__(self, stream: io.BytesIO, mailbox: Mailbox) -> None:
        super().__init__(stream)
        self._mailbox = mailbox

    def find_class(self, module: str, name: str) -> Any:
        found = super().find_class(module, name)
        return self._mailbox.tensor if found is Mailbox.tensor else found
