"""From samples to a batch."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Mapping, MutableMapping, Sequence
from typing import Any

import numpy as np

from gradloom.graph.device import CPU
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.exchange import from_numpy
from gradloom.tensor.ops.joining import stack

_HINT = "; a collate_fn can batch such samples"


def _rebuilt(model: Any, parts: Iterable[Any]) -> Any:
    """A container like `model` that holds `parts`. Plain tuples become lists."""
    if isinstance(model, MutableMapping):
        rebuilt = copy.copy(model) if isinstance(model, dict) else {}
        rebuilt.update(zip(model, parts))
        return rebuilt
    if isinstance(model, Mapping):
        return dict(zip(model, parts))
    return type(model)(*parts) if hasattr(model, "_fields") else list(parts)


def _require_equal(what: str, values: Iterable[Any]) -> None:
    first, *others = values
    for other in others:
        if other != first:
            raise ShapeError(
                f"default_collate: expected one {what}, got {first} and {other}{_HINT}"
            )


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSUMm"


def _stacked(tensors: Sequence[Tensor]) -> Tensor:
    kind = CPU, tensors[0].dtype, False
    # Many small copies are cheaper on the host than as a launch each.
    if all((x.device, x.dtype, x.requires_grad) == kind for x in tensors):
        return from_numpy(np.stack([x.numpy() for x in tensors]))
    return stack(tensors)


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack tensors, arrays and numbers along a new first axis, inside dicts, tuples and lists.

    Python floats become float64 and integers int64. Strings stay as they are.
    """
    if not len(batch):
        raise ValueError("default_collate: expected at least one sample")
    first = batch[0]
    if isinstance(first, str | bytes):
        return batch
    if all(isinstance(each, Tensor) for each in batch):
        _require_equal("shape", (list(each.shape) for each in batch))
        return _stacked(batch)
    if isinstance(first, Tensor | int | float) or _is_numeric(first):
        _require_equal("shape", (list(getattr(each, "shape", ())) for each in batch))
        if _is_numeric(array := np.array(batch)):
            return from_numpy(array)
    elif all(isinstance(each, Mapping) for each in batch):
        _require_equal("set of keys", map(set, batch))
        return _rebuilt(first, [default_collate([each[key] for each in batch]) for key in first])
    elif all(isinstance(each, Sequence) for each in batch):
        _require_equal("length", map(len, batch))
        return _rebuilt(first, map(default_collate, zip(*batch)))
    found = " and ".join(dict.fromkeys(type(each).__name__ for each in batch))
    raise TypeError(
        "default_collate: expected tensors, numeric arrays, numbers, strings, dicts or sequences, "
        f"got {found}{_HINT}"
    )


def default_convert(data: Any) -> Any:
    """`data` with its NumPy arrays as tensors: what a loader without batches does to a sample."""
    if _is_numeric(data):
        return from_numpy(np.asarray(data))
    if isinstance(data, Mapping):
        return _rebuilt(data, map(default_convert, data.values()))
    return _rebuilt(data, map(default_convert, data)) if isinstance(data, list | tuple) else data
