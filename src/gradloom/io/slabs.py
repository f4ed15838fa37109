"""Arrays that are too large to hold, and so pass through a few rows at a time."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator, Mapping
from itertools import accumulate
from math import prod
from typing import Any, BinaryIO, NamedTuple

import numpy as np

_SLAB_BYTES = 8 << 20
# NumPy's names for the types of tensors, and those of safetensors.
KINDS = {
    "float64": "F64",
    "float32": "F32",
    "float16": "F16",
    "bfloat16": "BF16",
    "bool": "BOOL",
    "complex64": "C64",
    **{f"int{bits}": f"I{bits}" for bits in (8, 16, 32, 64)},
    **{f"uint{bits}": f"U{bits}" for bits in (8, 16, 32, 64)},
}


class Slabs(NamedTuple):
    """Stands in for an array. `rows(start, count)` gives that part of it, in C order."""

    dtype: Any
    shape: tuple[int, ...]
    rows: Callable[[int, int], np.ndarray]


def in_slabs(array: np.ndarray | Slabs) -> Iterator[np.ndarray]:
    if not isinstance(array, Slabs):
        yield array
    elif row_bytes := prod(array.shape[1:]) * array.dtype.itemsize:
        length, height = array.shape[0], max(1, _SLAB_BYTES // row_bytes)
        for start in range(0, length, height):
            yield array.rows(start, min(height, length - start))


class SlabWriter:
    """Writes a safetensors file in parts, which that library cannot.

    The metadata comes last, so that it can describe the data. It may not outgrow `longest`.
    """

    def __init__(self, file: BinaryIO, arrays: Mapping[str, Any], longest: dict[str, str]) -> None:
        # Wide types first, so that every array is aligned.
        ordered = sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize)
        ends = [0, *accumulate(prod(x.shape) * x.dtype.itemsize for _, x in ordered)]
        self._entries = {
            name: {"dtype": KINDS[x.dtype.name], "shape": x.shape, "data_offsets": ends[n : n + 2]}
            for n, (name, x) in enumerate(ordered)
        }
        self._file, self._room = file, -(-len(self._header(longest)) // 8) * 8
        self._places = {name: 8 + self._room + end for (name, _), end in zip(ordered, ends)}

    def _header(self, metadata: dict[str, str]) -> bytes:
        return json.dumps({"__metadata__": metadata, **self._entries}).encode()

    def append(self, name: str, data: memoryview) -> None:
        self._file.seek(self._places[name])
        self._places[name] += self._file.write(data)

    def finish(self, metadata: dict[str, str]) -> None:
        self._file.seek(0)
        self._file.write(
            self._room.to_bytes(8, "little") + self._header(metadata).ljust(self._room)
        )
