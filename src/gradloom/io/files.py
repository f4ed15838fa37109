"""`save` and `load`. A file is safetensors, with one metadata entry that holds the rest as JSON."""

from __future__ import annotations

import json
import os
import re
import zlib
from collections.abc import Mapping
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy

from gradloom.graph.device import Device
from gradloom.graph.dtypes import bfloat16
from gradloom.io.atomic import atomic_path
from gradloom.io.structure import Arrays, decode, encode
from gradloom.tensor.compile.trace import refuse_in_trace
from gradloom.tensor.ops.exchange import tensor

FORMAT_VERSION = 1
# A single entry, because safetensors orders several differently each time.
_METADATA_KEY = "gradloom"
# How a zip archive and a pickle begin.
_PYTORCH_STARTS = (b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")


class FileFormatError(ValueError, RuntimeError):
    """A file is damaged, or is not one that `load` reads."""


def _checksum(structure: Any, arrays: Arrays) -> int:
    total = zlib.crc32(json.dumps(structure).encode())
    for name, array in sorted(arrays.items()):
        total = zlib.crc32(f"{name}{array.dtype.name}{array.shape}".encode(), total)
        total = zlib.crc32(array.reshape(-1).view(np.uint8).data, total)
    return total


def save(obj: Any, f: Any) -> None:
    """Write tensors and plain values, nested in dicts, lists and tuples, to a path or binary file.

    A flat dict of tensors gives a plain safetensors file. A path keeps its old contents until the
    new ones are whole on disk.
    """
    refuse_in_trace("gl.save would write its file only once; call it outside")
    if not hasattr(f, "write") and not isinstance(f, str | os.PathLike):
        raise TypeError(f"save: expected a path or a file after the object, got {type(f).__name__}")
    arrays: Arrays = {}
    structure = encode(obj, arrays)
    header = {"version": FORMAT_VERSION, "crc32": _checksum(structure, arrays), "value": structure}
    metadata = {_METADATA_KEY: json.dumps(header, separators=(",", ":"))}
    if hasattr(f, "write"):
        f.write(safetensors.numpy.save(arrays, metadata))
        return
    with atomic_path(f) as temporary:
        try:
            safetensors.numpy.save_file(arrays, temporary, metadata)
        except safetensors.SafetensorError as error:
            if code := re.search(r"os error (\d+)", str(error)):
                raise OSError(int(code[1]), os.strerror(int(code[1]))) from None
            raise ValueError(f"save: cannot write {os.fspath(f)!r}: {error}") from None


def load(f: Any, map_location: Any = None, *, weights_only: bool | None = None) -> Any:
    """Read what `save` wrote, or any safetensors file, from a path or binary file.

    Tensors go to the device `map_location`, by default the CPU. A file never runs code, whatever
    `weights_only` says.
    """
    refuse_in_trace("gl.load would read its file only once; call it outside")
    # Files record no device: every tensor counts as saved from the CPU.
    if isinstance(map_location, Mapping):
        map_location = map_location.get("cpu")
    place = map_location if callable(map_location) else None
    device = Device("cpu" if place or map_location is None else map_location)

    def as_tensor(array: np.ndarray) -> Any:
        result = tensor(array, device=device)
        placed = place(result, "cpu") if place else None
        return result if placed is None else placed

    if not hasattr(f, "read"):
        return _read(Path(f), os.fspath(f), as_tensor)
    with TemporaryDirectory() as folder:
        (copy := Path(folder, "stream")).write_bytes(f.read())
        return _read(copy, str(getattr(f, "name", "the stream")), as_tensor)


def _read(path: Path, name: str, as_tensor: Any) -> Any:
    with path.open("rb") as file:
        start = file.read(9)
    if start.startswith(_PYTORCH_STARTS) and start[8:] != b"{":
        converted = os.path.splitext(name)[0] + ".safetensors"
        raise FileFormatError(
            f"load: {name!r} looks like a PyTorch pickle, which gradloom does not read. "
            "Convert its state dict where PyTorch is installed:\n"
            "  import torch, safetensors.torch\n"
            "  safetensors.torch.save_file({k: v.contiguous().clone() for k, v in "
            f"torch.load({name!r}, 'cpu').items()}}, {converted!r})"
        )
    try:
        with safetensors.safe_open(path, framework="np") as opened:
            text = (opened.metadata() or {}).get(_METADATA_KEY)
            arrays = {key: _array(opened, key, name) for key in opened.offset_keys()}
        if text is None:
            return {key: as_tensor(arrays.pop(key)) for key in list(arrays)}
        header = json.loads(text)
        if header["version"] != FORMAT_VERSION:
            raise FileFormatError(
                f"load: {name!r} has format version {header['version']!r}, and this gradloom "
                f"reads version {FORMAT_VERSION}; upgrade gradloom"
            )
        if header["crc32"] != _checksum(header["value"], arrays):
            raise ValueError("its contents do not match their checksum")
        return decode(header["value"], arrays, as_tensor)
    except FileFormatError:
        raise
    except (safetensors.SafetensorError, ValueError, TypeError, KeyError, RecursionError) as error:
        raise FileFormatError(
            f"load: {name!r} is damaged, or is no safetensors file that gradloom reads "
            f"({ascii(str(error))[1:-1]})"
        ) from None


def _array(opened: Any, key: str, name: str) -> np.ndarray:
    if (kind := opened.get_slice(key).get_dtype()) == "BF16":
        # NumPy knows the type only once it has been asked for.
        _ = bfloat16.numpy
    try:
        return opened.get_tensor(key)
    except AttributeError:
        # How safetensors reports a type that NumPy lacks.
        raise FileFormatError(
            f"load: {key!r} in {name!r} has the unsupported type {kind}"
        ) from None
