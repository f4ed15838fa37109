"""`torch.save` and `torch.load`: PyTorch's format, with any object if the program asks for it."""

from __future__ import annotations

import importlib
import os
import pickle
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from types import FunctionType
from typing import IO, Any

from gradloom.graph.device import CPU, Device
from gradloom.graph.formats import strided
from gradloom.io import files
from gradloom.io.pytorch.allowed import INTERNAL_ATTRIBUTES
from gradloom.io.pytorch.layout import is_pytorch_file
from gradloom.io.pytorch.reader import Reader
from gradloom.io.pytorch.unpickler import RefusedError, full_name
from gradloom.io.pytorch.writer import Global, Writer
from gradloom.nn.module import Module
from gradloom.standin.pickled_names import pytorch_name, pytorch_state
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.core import Tensor

__all__ = [
    "DEFAULT_PROTOCOL", "SourceChangeWarning", "add_safe_globals", "clear_safe_globals",
    "default_restore_location", "get_safe_globals", "get_unsafe_globals_in_checkpoint", "load",
    "safe_globals", "save",
]  # fmt: skip

DEFAULT_PROTOCOL = 2
_NATIVE_MODULES = {"torch._C._nn": "torch.nn.functional", "torch._C": "torch"}
# Each is a class or a function, or a pair of one and its name in files.
_safe_globals: dict[Any, None] = {}


class SourceChangeWarning(Warning):
    """Programs filter this out. The source that an older file holds is never compared."""


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Let files call these classes and functions, even with `weights_only=True`."""
    _safe_globals.update(dict.fromkeys(safe_globals))


def get_safe_globals() -> list[Any]:
    return list(_safe_globals)


def clear_safe_globals() -> None:
    _safe_globals.clear()


@contextmanager
def safe_globals(safe_globals: Iterable[Any]) -> Iterator[None]:
    """As `add_safe_globals`, for the length of a block."""
    add_safe_globals(added := [each for each in safe_globals if each not in _safe_globals])
    try:
        yield
    finally:
        for each in added:
            _safe_globals.pop(each, None)


def _renamed(value: Any) -> Global | None:
    is_ours = isinstance(value, type | FunctionType) and str(value.__module__).startswith(
        "gradloom"
    )
    return pytorch_name(value) if is_ours else None


def _trusted() -> dict[str, Any]:
    def named(value: Any) -> tuple[str, Any]:
        return ".".join(_renamed(value) or (value.__module__, value.__qualname__)), value

    return dict(each[::-1] if isinstance(each, tuple) else named(each) for each in _safe_globals)


class _Writer(Writer):
    def location(self, device: Device) -> str:
        return "cpu" if device is CPU else f"cuda:{device.index or 0}"

    def attributes(self, tensor: Tensor) -> dict[str, Any]:
        return {name: x for name, x in vars(tensor).items() if name not in INTERNAL_ATTRIBUTES}

    def class_of(self, tensor: Tensor) -> type:
        return type(tensor)

    def name_of(self, value: Any) -> Global | None:
        return super().name_of(value) or _renamed(value)

    def reducer_override(self, obj: Any) -> Any:
        is_dense = isinstance(obj, Tensor) and obj.layout is strided
        if is_dense and type(obj).__reduce_ex__ is not Tensor.__reduce_ex__:
            return NotImplemented
        if isinstance(obj, Module):
            reduced: Any = obj.__reduce_ex__(DEFAULT_PROTOCOL)
            make, args, *rest = reduced
            if rest and isinstance(rest[0], dict) and "_modules" in rest[0]:
                rest[0] = pytorch_state(obj, rest[0])
            return make, args, *rest
        return super().reducer_override(obj)


def save(
    obj: Any,
    f: Any,
    pickle_module: Any = pickle,
    pickle_protocol: int = DEFAULT_PROTOCOL,
    _use_new_zipfile_serialization: bool = True,
    _disable_byteorder_record: bool = False,
) -> None:
    """Write any object that pickles. A path keeps its old contents until the new ones are whole."""
    refuse_replay("torch.save would write its file only once; call it outside")
    if not hasattr(f, "write") and not isinstance(f, str | os.PathLike):
        raise TypeError(f"save: expected a path or a file after the object, got {type(f).__name__}")
    kind: Any = _Writer
    if pickle_module.Pickler is not pickle.Pickler:
        if issubclass(pickle_module.Pickler, pickle.Pickler):
            raise NotImplementedError(
                f"save: expected pickle or dill, got {pickle_module.__name__}"
            )
        kind = type("Writer", (_Writer, pickle_module.Pickler), {})
    writer = kind(obj, pickle_protocol)
    with files.opened_for_writing(f) as file:
        (writer.write_archive if _use_new_zipfile_serialization else writer.write_older_form)(file)


def default_restore_location(storage: Tensor, location: str) -> Tensor:
    return storage.to(location)


class _Reader(Reader):
    def __init__(self, file: IO[bytes], name: str, map_location: Any = None) -> None:
        def device_for(location: str) -> Device:
            if isinstance(map_location, Mapping):
                return Device(map_location.get(location, location))
            return Device(location if map_location is None else map_location)

        def place(storage: Tensor, location: str) -> Tensor:
            placed = map_location(storage, location)
            return default_restore_location(storage, location) if placed is None else placed

        if callable(map_location):
            super().__init__(file, name, place=place, trusted=_trusted())
        else:
            super().__init__(file, name, device_for, trusted=_trusted())

    def device_named(self, name: str) -> Device:
        try:
            return Device(name)
        except RuntimeError:
            # A setting such as "cuda:3" should not keep a file from opening with fewer GPUs.
            return Device(name.partition(":")[0])


class _TrustingReader(_Reader):
    """Runs whatever the file says, with a real unpickler."""

    def load_with(self, pickle_module: Any, options: dict[str, Any]) -> Any:
        reader, names = self, self.allowed.names

        class Unpickler(pickle_module.Unpickler):
            def find_class(self, module: str, name: str) -> Any:
                if (path := full_name(module, name)).startswith("torch.") and path in names:
                    return names[path]
                # A function such as `torch.sigmoid` is pickled as a member of this.
                if name == "_VariableFunctionsClass" and module.startswith("torch"):
                    return importlib.import_module("torch")
                return super().find_class(_NATIVE_MODULES.get(module, module), name)

            def persistent_load(self, saved: Any) -> Any:
                return reader.persistent_load(saved)

        options = {"encoding": "utf-8", **options}
        return self.read(lambda stream: self.outside(Unpickler(stream, **options).load))

    def set_state(self, tensor: Tensor, state: Any) -> None:
        if type(tensor).__setstate__ is not Tensor.__setstate__:
            tensor.__setstate__(state)
            return
        for attributes in state if isinstance(state, tuple) else (state,):
            tensor.__setstate__(attributes or {})


def _is_set(variable: str) -> bool:
    return os.environ.get(variable, "").lower() in ("1", "y", "yes", "true")


def load(
    f: Any,
    map_location: Any = None,
    pickle_module: Any = None,
    *,
    weights_only: bool | None = None,
    mmap: bool | None = None,
    **pickle_load_args: Any,
) -> Any:
    """Read what `save` wrote. It runs code only with `weights_only=False` or a `pickle_module`.

    Tensors go to the devices that they were saved from, unless `map_location` says otherwise.
    `mmap` is a hint: the elements are read at once.
    """
    refuse_replay("torch.load would read its file only once; call it outside")
    if weights_only is None:
        weights_only = pickle_module is None and not _is_set("TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD")
    weights_only = weights_only or _is_set("TORCH_FORCE_WEIGHTS_ONLY_LOAD")
    if weights_only and pickle_module is not None:
        raise RuntimeError("load: expected weights_only=True or a pickle_module, got both")
    with files.opened_for_reading(f) as (file, name):
        if name.endswith(".safetensors") and not is_pytorch_file(files.peek(file)):
            return files.load(f, map_location)
        if not files.peek(file):
            raise EOFError(f"load: there is nothing to read in {name!r}")
        if not weights_only:
            reader = _TrustingReader(file, name, map_location)
            return reader.load_with(pickle_module or pickle, pickle_load_args)
        safe = _Reader(file, name, map_location)
        safe.allowed.encoding = pickle_load_args.get("encoding", "utf-8").replace("bytes", "latin1")
        try:
            return safe.load()
        except RefusedError as error:
            raise RefusedError(f"Weights only load failed: {error}.{_ADVICE}") from None


_ADVICE = (
    " If you trust the file, allow a name with torch.serialization.add_safe_globals([...]), or "
    "pass weights_only=False, which lets the file run any code."
)


def get_unsafe_globals_in_checkpoint(f: Any) -> list[str]:
    """The names in a file that `weights_only=True` would refuse. Nothing is run."""
    with files.opened_for_reading(f) as (file, name):
        reader = _Reader(file, name)
        return sorted(reader.names() - reader.allowed.names.keys())


TOP_LEVEL = {"save": save, "load": load}
