"""Reads what `torch.save` wrote, as a zip archive or in the older form."""

from __future__ import annotations

import io
import os
import pickle
import struct
import sys
import zipfile
import zlib
from collections.abc import Callable, Mapping
from math import prod
from typing import IO, Any

import numpy as np

from gradloom.graph.device import CPU, META, Device
from gradloom.graph.dtypes import TENSOR_TYPES, DType, bool_, uint8
from gradloom.graph.formats import layout, sparse_coo, strided
from gradloom.graph.spec import Spec, dense
from gradloom.io.pytorch.allowed import AllowList, set_attributes, sizes
from gradloom.io.pytorch.layout import MAGIC_NUMBER, STORAGE_CLASSES, ZIP_START, is_tar
from gradloom.io.pytorch.unpickler import (
    BYTES_PER_BYTE,
    Budget,
    RefusedError,
    Survey,
    Unpickler,
    expect,
    shown,
)
from gradloom.io.tensor_file import FileFormatError
from gradloom.nn.parameter import Parameter
from gradloom.tensor.core import Size, Tensor, wrap
from gradloom.tensor.dispatch import cell_of, empty, from_host
from gradloom.tensor.ops.sparse.creation import sparse_coo_tensor, sparse_csr_tensor

_CHUNK_BYTES, _TENSOR_BYTES = 2**20, 256
_DAMAGE = (
    *(ValueError, TypeError, LookupError, AttributeError, ArithmeticError, EOFError, RuntimeError),
    *(zipfile.BadZipFile, zlib.error, struct.error),
)
_STORAGE_TYPES = {"torch.storage.UntypedStorage": uint8} | {
    f"{module}.{name}": dtype
    for dtype, name in STORAGE_CLASSES.items()
    for module in ("torch", "torch.cuda")
}


class _Bounded:
    """A file that takes no length on trust: Python allocates what `read` is asked for."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self.tell, self.readline = file, file.tell, lambda: file.readline(4096)
        self.start, self.end = file.tell(), file.seek(0, os.SEEK_END)
        file.seek(self.start)

    def read(self, count: int) -> bytes:
        return self._file.read(count if count < 4096 else min(count, self.end - self.tell()))


class Reader:
    """One open, seekable file. `name` stands for it in errors.

    A storage becomes a flat tensor on the device that `device_for` gives for its saved location,
    such as "cuda:0". Then `place(storage, location)` may give another in its stead.
    """

    def __init__(
        self,
        file: IO[bytes],
        name: str,
        device_for: Callable[[str], Device] = lambda location: CPU,
        place: Callable[[Tensor, str], Tensor | None] | None = None,
        trusted: Mapping[str, Any] | None = None,
    ) -> None:
        self.file, self.name, self._device_for, self._place = file, name, device_for, place
        self._bounded = _Bounded(file)
        self._budget = Budget(self._bounded.end - self._bounded.start)
        self._storages: dict[str, Tensor] = {}
        self._is_swapped = False
        self._is_outside = False
        self.allowed = allowed = AllowList(self._budget, trusted or {})
        for dtype in TENSOR_TYPES:
            allowed.allow(f"torch.{dtype.name}", dtype)
        for storage, dtype in _STORAGE_TYPES.items():
            allowed.allow(storage, dtype)
        allowed.allow("torch.Tensor", Tensor)
        allowed.allow("torch.nn.parameter.Parameter", Parameter, self._parameter)
        allowed.allow("torch.Size", Size, _size)
        allowed.allow("torch.device", Device, self._device)
        allowed.allow_function("torch._tensor._rebuild_from_type_v2", self._of_class)
        allowed.allow_function("torch.serialization._get_layout", _layout)
        for suffix, maker in {
            "tensor": self._tensor,
            "tensor_v2": self._tensor,
            "tensor_v3": self._retyped_tensor,
            "parameter": self._parameter,
            "parameter_with_state": self._parameter,
            "sparse_tensor": self._sparse_tensor,
            "meta_tensor_no_storage": self._meta_tensor,
            "device_tensor_from_cpu_tensor": self._device_tensor,
            "device_tensor_from_numpy": self._device_tensor,
        }.items():
            allowed.allow_function(f"torch._utils._rebuild_{suffix}", maker)

    def load(self) -> Any:
        return self.read(self.unpickle)

    def names(self) -> set[str]:
        """Those of the classes and functions that the file needs."""
        survey = Survey(self._budget, {})
        self.read(lambda stream: survey.load(stream, lambda key: None))
        return survey.names

    def unpickle(self, stream: Any) -> Any:
        return self.allowed.load(stream, self.persistent_load)

    def device_named(self, name: str) -> Device:
        """What a `torch.device` among the values becomes."""
        return Device(name)

    def set_state(self, tensor: Tensor, state: Any) -> None:
        set_attributes(tensor, state, self._budget)

    def read(self, unpickle: Callable[[Any], Any]) -> Any:
        start = self.file.read(512)
        self.file.seek(self._bounded.start)
        try:
            if start.startswith(ZIP_START):
                return self._read_archive(unpickle)
            if is_tar(start):
                raise RefusedError("it is a tar archive, as PyTorch wrote until 2017")
            return self._read_older_form(unpickle)
        except RefusedError as error:
            raise RefusedError(f"cannot load {self.name!r}: {error}") from None
        except (*_DAMAGE, pickle.UnpicklingError) as error:
            if self._is_outside:
                raise
            cause = "its pickle is malformed" if isinstance(error, LookupError) else shown(error)
            raise FileFormatError(
                f"{self.name!r} is damaged, or is no PyTorch file that gradloom reads ({cause})"
            ) from None

    def _read_archive(self, unpickle: Callable[[Any], Any]) -> Any:
        try:
            archive = zipfile.ZipFile(self.file)
        except (zipfile.BadZipFile, OSError):
            raise ValueError("its zip directory is missing; it may be truncated") from None
        # Every record is in one folder, which is named after the file as it was first saved.
        records = {info.filename.partition("/")[2]: info for info in archive.infolist()}
        if "constants.pkl" in records:
            raise RefusedError(
                "it is a TorchScript archive, which holds a program; save the model's state_dict()"
            )

        def record(name: str, nbytes: int | None = None) -> np.ndarray:
            if (info := records.get(name)) is None:
                raise ValueError(f"it lacks the record {name}")
            if nbytes not in (None, info.file_size):
                raise ValueError(f"expected {nbytes:,} bytes in {name}, got {info.file_size:,}")
            if info.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
                raise ValueError(f"{name} is compressed by an unknown method")
            if not 0 <= info.header_offset <= self._bounded.end - info.compress_size:
                raise ValueError(f"{name} lies outside the file")
            if getattr(info, "CRC", None) == 0:
                # PyTorch can be told to write no checksums. `zipfile` skips one that is absent.
                del info.CRC
            with archive.open(info) as stream:
                return self._bytes(stream, info.file_size)

        order = record("byteorder").tobytes() if "byteorder" in records else b"little"
        self._is_swapped = order != sys.byteorder.encode()
        if order not in (b"little", b"big"):
            raise ValueError("its byte order is unknown")
        self._elements = lambda key, nbytes: record(f"data/{key}", nbytes)
        if packed := records.get("data.pkl"):
            # So that a compressed pickle cannot take much longer than its size suggests.
            self._budget.spend(BYTES_PER_BYTE * max(packed.file_size - packed.compress_size, 0))
        return unpickle(io.BytesIO(record("data.pkl").data))

    def _read_older_form(self, unpickle: Callable[[Any], Any]) -> Any:
        def plain() -> Any:
            return Unpickler(self._budget).load(self._bounded, lambda key: None)

        if plain() != MAGIC_NUMBER:
            raise ValueError("it is a pickle that torch.save did not write")
        plain(), plain()
        # The elements come last, and only the pickle knows how many bytes each takes.
        start, types = self.file.tell(), dict[str, DType]()

        def note(saved: Any) -> None:
            if expect(saved, tuple)[0] == "storage":
                types[expect(saved[2], str)] = saved[1]

        survey = Survey(Budget(self._bounded.end - start), _STORAGE_TYPES)
        survey.load(self._bounded, note)
        for name in survey.names:
            if name.startswith("torch.") and name.endswith("Storage"):
                self.allowed.find(name)
        places = {}
        for key in expect(plain(), list):
            count = int.from_bytes(self.file.read(8), "little")
            nbytes = count * expect(types[expect(key, str)], DType).itemsize
            places[key] = self.file.tell(), nbytes
            if nbytes > self._bounded.end - self.file.tell():
                raise ValueError(f"it is truncated within storage {key}")
            self.file.seek(nbytes, os.SEEK_CUR)
        end, self._is_swapped = self.file.tell(), sys.byteorder != "little"

        def elements(key: str, nbytes: int) -> np.ndarray:
            if nbytes != places[key][1]:
                raise ValueError(f"expected {nbytes:,} bytes in storage {key}")
            resume = self.file.tell()
            self.file.seek(places[key][0])
            data = self._bytes(self.file, nbytes)
            self.file.seek(resume)
            return data

        self._elements = elements
        self.file.seek(start)
        value = unpickle(self._bounded)
        # The stream may go on with another file.
        self.file.seek(end)
        return value

    def _bytes(self, stream: IO[bytes], count: int) -> np.ndarray:
        self._budget.spend(count)
        data = np.empty(count, np.uint8)
        for start in range(0, count, _CHUNK_BYTES):
            wanted = min(_CHUNK_BYTES, count - start)
            if len(chunk := stream.read(wanted)) != wanted:
                raise ValueError("it is truncated")
            data.data[start : start + wanted] = chunk
        return data

    def outside(self, function: Callable[..., Any], *args: Any) -> Any:
        """Call code whose errors are no sign of a damaged file."""
        before, self._is_outside = self._is_outside, True
        result = function(*args)
        self._is_outside = before
        return result

    def persistent_load(self, saved: Any) -> Any:
        """A storage or, in the older form, a model's class, which comes with its source."""
        before, self._is_outside = self._is_outside, False
        value = saved[1] if expect(saved, tuple)[0] == "module" else self._storage(*saved[1:])
        self._is_outside = before
        return value

    def _storage(self, dtype: Any, key: Any, location: Any, count: Any, part: Any = None) -> Tensor:
        nbytes = sizes([count])[0] * expect(dtype, DType).itemsize
        # An empty storage may stand for tensors of several types.
        if expect(key, str) not in self._storages or not count:
            device = self.outside(self._device_for, expect(location, str))
            if device is META:
                storage = empty(dense(META, dtype, (count,)))
            else:
                array = self._elements(key, nbytes)
                array = array != 0 if dtype is bool_ else array.view(dtype.numpy)
                array = array.byteswap() if self._is_swapped else array
                storage = self.outside(from_host, array, dtype, device)
            self._storages[key] = self._placed(storage, location)
        storage = self._storages[key]
        if storage.dtype is not dtype:
            raise ValueError(f"storage {key} has two types, {storage.dtype} and {dtype}")
        return storage if part is None else self._tensor(storage, part[1], (part[2],), (1,))

    def _placed(self, storage: Tensor, location: str) -> Tensor:
        placed = self.outside(self._place, storage, location) if self._place else None
        return storage if placed is None else placed

    def _tensor(
        self,
        storage: Any,
        offset: Any,
        shape: Any,
        strides: Any,
        requires_grad: Any = False,
        hooks: Any = None,
        lazy: Any = None,
    ) -> Tensor:
        if expect(storage, Tensor).ndim != 1 or not storage.is_contiguous():
            raise TypeError("expected a storage, got a tensor")
        spec, (offset,) = _spec(storage.device, storage.dtype, shape, strides), sizes([offset])
        if spec.numel and offset + spec.span > len(storage):
            raise ValueError(
                f"a tensor of shape {list(spec.shape)}, strides {list(spec.strides)} and offset "
                f"{offset} lies outside its storage of {len(storage):,} elements"
            )
        # PyTorch may leave a conjugation or a negation for later.
        for step in ("conj", "neg"):
            if expect(lazy or {}, dict).get(step) is True:
                self._budget.spend(storage.nbytes)
                storage = getattr(storage.detach(), step)().contiguous()
        view = wrap(cell_of(storage), spec, storage._offset + offset if spec.numel else 0)
        return self._finished(view, requires_grad)

    def _retyped_tensor(self, *args: Any) -> Tensor:
        """Its storage is bytes, and its type comes after the hooks."""
        storage, dtype = expect(args[0], Tensor), expect(args[6], DType)
        self._budget.spend(storage.nbytes)
        return self._tensor(storage.view(dtype), *args[1:6], *args[7:])

    def _sparse_tensor(self, kind: Any, parts: Any) -> Tensor:
        if expect(kind, layout) is strided:
            raise ValueError("a sparse tensor is marked as dense")
        count = 2 if kind is sparse_coo else 3
        shape = sizes(expect(parts, tuple)[count])
        for part in parts[:count]:
            # Checking the indices takes memory for each element, even of an expanded view.
            self._budget.spend(8 * expect(part, Tensor).numel())
        if kind is sparse_coo:
            made = sparse_coo_tensor(parts[0], parts[1], shape, is_coalesced=parts[3:] == (True,))
        else:
            made = sparse_csr_tensor(parts[0], parts[1], parts[2], shape)
        return self._finished(made, False)

    def _meta_tensor(self, dtype: Any, shape: Any, strides: Any, requires_grad: Any) -> Tensor:
        spec = _spec(META, expect(dtype, DType), shape, strides)
        storage = empty(dense(META, dtype, (spec.span,)))
        return self._finished(wrap(cell_of(storage), spec), requires_grad)

    def _device_tensor(self, data: Any, dtype: Any, location: Any, requires_grad: Any) -> Tensor:
        """From a device that has no storages, such as a TPU."""
        self._budget.spend(8 * expect(data, Tensor, np.ndarray).nbytes)
        device = self.outside(self._device_for, str(expect(location, str, Device)))
        if isinstance(data, np.ndarray):
            data = from_host(data.astype(expect(dtype, DType).numpy), dtype, device)
        return self._finished(data.detach().to(device, expect(dtype, DType)), requires_grad)

    def _finished(self, tensor: Tensor, requires_grad: Any) -> Tensor:
        self._budget.spend(_TENSOR_BYTES)
        # So that `load_state_dict` can name the file whose tensors do not fit.
        vars(tensor)["_loaded_from"] = self.name
        return tensor.requires_grad_() if expect(requires_grad, int) else tensor

    def _parameter(
        self, data: Any, requires_grad: Any = True, hooks: Any = None, state: Any = None
    ) -> Tensor:
        parameter = self._finished(Parameter(expect(data, Tensor), False), requires_grad)
        self.set_state(parameter, state)
        return parameter

    def _of_class(self, rebuild: Any, kind: Any, args: Any, state: Any) -> Tensor:
        """A tensor that has attributes, or whose class is a subclass."""
        if not issubclass(expect(kind, type), Tensor):
            raise TypeError(f"expected a class of tensors, got {kind.__name__}")
        plain = expect(self.allowed.call(rebuild, expect(args, tuple)), Tensor)
        tensor = wrap(cell_of(plain), plain._spec, plain._offset, kind)
        self.set_state(self._finished(tensor, plain.requires_grad), state)
        return tensor

    def _device(self, kind: Any, index: Any = None) -> Device:
        suffix = "" if index is None else f":{sizes([index])[0]}"
        self._budget.spend(_TENSOR_BYTES + len(expect(kind, str)))
        return self.device_named(kind + suffix)


def _layout(name: Any) -> layout:
    if (found := expect(name, str).removeprefix("torch.")) not in layout.__members__:
        raise RefusedError(f"it holds the layout {shown(name)}, which gradloom lacks")
    return layout[found]


def _size(values: Any) -> Size:
    return Size(expect(value, int) for value in expect(values, tuple, list))


def _spec(device: Device, dtype: DType, shape: Any, strides: Any) -> Spec:
    spec = Spec(device, dtype, sizes(shape), sizes(strides))
    if len(spec.shape) != len(spec.strides) or prod(filter(None, spec.shape)) >= 2**59:
        raise ValueError(f"no tensor has shape {list(shape)} and strides {list(strides)}")
    # An axis that is never stepped along may have any stride, even one too large for a kernel.
    unused = [size == 1 or not spec.numel for size in spec.shape]
    return spec.viewed(shape, (1 if x and s >= 2**31 else s for x, s in zip(unused, strides)))
