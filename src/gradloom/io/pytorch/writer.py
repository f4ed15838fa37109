"""Writes what `torch.load` opens."""

from __future__ import annotations

import codecs
import io
import pickle
import struct
import sys
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Mapping
from dataclasses import dataclass
from typing import IO, Any, NamedTuple

import numpy as np

from gradloom.graph.device import META, Device
from gradloom.graph.dtypes import DType
from gradloom.graph.formats import layout
from gradloom.graph.spec import dense
from gradloom.io.pytorch.layout import MAGIC_NUMBER, PROTOCOL_VERSION, STORAGE_CLASSES
from gradloom.io.structure import require_shallow, unsupported
from gradloom.nn.parameter import Parameter
from gradloom.tensor.batching import require_unbatched
from gradloom.tensor.core import Size, Tensor, wrap
from gradloom.tensor.dispatch import cell_of, to_host, whole
from gradloom.tensor.ops.exchange import from_numpy
from gradloom.tensor.ops.sparse.tensor import SparseTensor

# Records start at multiples of this, so that PyTorch can map them into memory.
_ALIGNMENT = 64
_HEADER_BYTES, _ZIP64_BYTES, _CHUNK_BYTES = 30, 20, 2**24
_PYTORCH_DEVICES = ("cpu", "cuda", "meta")


class Global(NamedTuple):
    """A name in PyTorch, which a pickle can refer to though nothing here can import it."""

    module: str
    name: str

    def __call__(self) -> None:
        """Pickle wants what it is told to call to be callable."""
        raise NotImplementedError


@dataclass
class _Storage:
    key: str
    elements: Tensor
    # Held so that its id stays its own.
    cell: object

    def chunks(self) -> Any:
        """The bytes, in parts, so that a large storage is never copied whole."""
        step = _CHUNK_BYTES // self.elements.element_size()
        for start in range(0, len(self.elements), step):
            part = to_host("save", self.elements[start : start + step])
            yield (part if sys.byteorder == "little" else part.byteswap()).view(np.uint8).data


def _rebuild(what: str) -> Global:
    return Global("torch._utils", f"_rebuild_{what}")


def _sparse_parts(x: SparseTensor) -> tuple[Any, ...]:
    if x.is_sparse_csr:
        return x.crow_indices(), x.col_indices(), x._values(), x.shape
    return x._indices(), x._values(), x.shape, x.is_coalesced()


# The pickler that is written in Python, since the one in C imports every name that it writes.
class Writer(pickle._Pickler):
    """Pickles one value as PyTorch would, and then writes it with the storages that it uses."""

    def __init__(self, value: Any, protocol: int = 2) -> None:
        self._pickle, self._storages = io.BytesIO(), dict[tuple[int, DType], _Storage]()
        self._is_zipped = True
        super().__init__(self._pickle, protocol)
        self._value = value

    def location(self, device: Device) -> str:
        """Where PyTorch is to put a storage that is on `device`."""
        return "cpu"

    def attributes(self, tensor: Tensor) -> dict[str, Any]:
        return {}

    def class_of(self, tensor: Tensor) -> type:
        return Tensor

    def name_of(self, value: Any) -> Global | None:
        """PyTorch's name for a type, a class or a function of ours."""
        if isinstance(value, DType):
            return Global("torch", value.name)
        return Global("torch", "Tensor") if value is Tensor else None

    def save(self, obj: Any, save_persistent_id: bool = True) -> None:
        if name := obj if type(obj) is Global else self.name_of(obj):
            line = f"{name.module}\n{name.name}\n"
            self.write(pickle.GLOBAL + line.encode())  # type: ignore[attr-defined]
        else:
            super().save(obj, save_persistent_id)  # type: ignore[misc]

    def persistent_id(self, obj: Any) -> Any:
        if type(obj) is not _Storage:
            return None
        x = obj.elements
        kind = Global("torch", STORAGE_CLASSES[x.dtype])
        saved = "storage", kind, obj.key, self.location(x.device), len(x)
        return saved if self._is_zipped else (*saved, None)

    def reducer_override(self, obj: Any) -> Any:
        if isinstance(obj, Tensor):
            return self._reduce_tensor(obj)
        if isinstance(obj, layout):
            return Global("torch.serialization", "_get_layout"), (f"torch.{obj.name}",)
        if isinstance(obj, Size):
            return Global("torch", "Size"), (tuple(obj),)
        if isinstance(obj, Device):
            return Global("torch", "device"), self.device_parts(obj)
        if type(obj) is bytes and not obj:
            # Pickle's own way needs `bytes`, which PyTorch's allow-list lacks.
            return codecs.encode, ("", "latin1")
        return NotImplemented

    def device_parts(self, device: Device) -> tuple[Any, ...]:
        return (device.type,) if device.index is None else (device.type, device.index)

    def _reduce_tensor(self, x: Tensor) -> tuple[Any, ...]:
        require_unbatched("save", x, "a tensor has a value for each example, which cannot be saved")
        if isinstance(x, SparseTensor):
            return _rebuild("sparse_tensor"), (x.layout, _sparse_parts(x))
        state, kind = self.attributes(x), self.class_of(x)
        if isinstance(x, Parameter):
            hooks: OrderedDict[int, Any] = OrderedDict()
            args = _Reduced(self._reduce_view(x, False)), x.requires_grad, hooks
            if state:
                return _rebuild("parameter_with_state"), (*args, state)
            return _rebuild("parameter"), args
        rebuild, args = self._reduce_view(x, x.requires_grad)
        if state or kind is not Tensor:
            return Global("torch._tensor", "_rebuild_from_type_v2"), (rebuild, kind, args, state)
        return rebuild, args

    def _reduce_view(self, x: Tensor, requires_grad: bool) -> tuple[Any, Any]:
        device, dtype, shape, strides = x._spec
        if device is META:
            return _rebuild("meta_tensor_no_storage"), (dtype, shape, strides, requires_grad)
        # A storage in a file has one type, so complex numbers and their parts get one each.
        if (key := (id(cell := cell_of(x)), dtype)) not in self._storages:
            spec = dense(device, dtype, (cell.buffer.nbytes // dtype.itemsize,))
            elements = wrap(whole(cell.buffer)._cell, spec)
            self._storages[key] = _Storage(str(len(self._storages)), elements, cell)
        view = self._storages[key], x._offset, shape, strides
        return _rebuild("tensor_v2"), (*view, requires_grad, OrderedDict())

    def write_archive(self, file: IO[bytes]) -> None:
        self.dump(self._value)
        counted = _Counted(file)
        with zipfile.ZipFile(counted, "w") as archive:  # type: ignore[call-overload]

            def record(name: str, nbytes: int, chunks: Any) -> None:
                info, is_large = zipfile.ZipInfo(f"archive/{name}"), nbytes >= zipfile.ZIP64_LIMIT
                header = _HEADER_BYTES + len(info.filename) + 4 + is_large * _ZIP64_BYTES
                padding = -(counted.tell() + header) % _ALIGNMENT
                info.extra = struct.pack(f"<2sH{padding}x", b"FB", padding)
                with archive.open(info, "w", force_zip64=is_large) as stream:
                    for chunk in chunks:
                        stream.write(chunk)

            small = {"data.pkl": self._pickle.getvalue(), "byteorder": b"little", "version": b"3\n"}
            for name, data in small.items():
                record(name, len(data), [data])
            for storage in self._storages.values():
                record(f"data/{storage.key}", storage.elements.nbytes, storage.chunks())

    def write_older_form(self, file: IO[bytes]) -> None:
        self._is_zipped = False
        self.dump(self._value)
        machine = {"protocol_version": PROTOCOL_VERSION, "little_endian": True}
        machine |= {"type_sizes": {"short": 2, "int": 4, "long": 4}}  # type: ignore[dict-item]
        for value in (MAGIC_NUMBER, PROTOCOL_VERSION, machine):
            pickle.dump(value, file, 2)
        file.write(self._pickle.getvalue())
        pickle.dump([storage.key for storage in self._storages.values()], file, 2)
        for storage in self._storages.values():
            file.write(len(storage.elements).to_bytes(8, "little"))
            for chunk in storage.chunks():
                file.write(chunk)


class _Reduced:
    """Pickles as the call that it is given."""

    def __init__(self, call: tuple[Any, ...]) -> None:
        self._call = call

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


class _Counted:
    """A stream that counts from where the archive starts, and that `zipfile` cannot seek in."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._count, self.flush = file, 0, file.flush

    def write(self, data: Any) -> int:
        self._file.write(data)
        self._count += len(data)
        return len(data)

    def tell(self) -> int:
        return self._count


def weights_only(value: Any, path: tuple[Any, ...] = ()) -> Any:
    """`value` in the types that `torch.load` opens by default."""
    require_shallow(path)
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, np.ndarray):
        return from_numpy(value)
    if isinstance(value, Device):
        return value if value.type in _PYTORCH_DEVICES else str(value)
    if value is None or isinstance(value, Tensor | DType | Size | layout):
        return value
    if type(value) in (bool, int, float, complex, str, bytes, bytearray):
        return value
    for kind in (list, tuple, set):
        if isinstance(value, kind):
            return kind(weights_only(item, (*path, n)) for n, item in enumerate(value))
    if not isinstance(value, Mapping):
        raise unsupported(value, path)
    items = {
        weights_only(key, (*path, key)): weights_only(item, (*path, key))
        for key, item in value.items()
    }
    if isinstance(value, OrderedDict) or hasattr(value, "_metadata"):
        items = OrderedDict(items)
        if hasattr(value, "_metadata"):
            vars(items)["_metadata"] = weights_only(value._metadata, (*path, "_metadata"))
    return Counter(items) if isinstance(value, Counter) else items
