"""From samples to a batch."""

from __future__ import annotations

import copy
from collections.abc import Callable, Iterable, Mapping, MutableMapping, MutableSequence, Sequence
from contextlib import suppress
from typing import Any

import numpy as np

from gradloom.graph.device import CPU
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import Tensor
from gradloom.tensor.dispatch import from_host, to_host
from gradloom.tensor.mode import mode
from gradloom.tensor.ops.exchange import from_numpy
from gradloom.tensor.ops.joining import stack

_HINT = "; a collate_fn can batch such samples"
# By the type of the first sample, or a tuple of types: the function that batches such samples.
Collators = dict[Any, Callable[..., Any]]


def _rebuilt(model: Any, parts: Iterable[Any]) -> Any:
    """`parts` in a container like `model`, or else a dict or a list. Tuples become lists."""
    plain = dict(zip(model, parts)) if isinstance(model, Mapping) else list(parts)
    if isinstance(model, tuple):
        return type(model)(*plain) if hasattr(model, "_fields") else plain
    with suppress(TypeError):
        if not isinstance(model, MutableMapping | MutableSequence):
            return type(model)(plain)
        # A copy keeps the attributes. One of them may hold the items, and must not be shared.
        rebuilt = copy.copy(model)
        for name, value in list(getattr(rebuilt, "__dict__", {}).items()):
            if type(value) in (dict, list):
                vars(rebuilt)[name] = value.copy()
        for key, part in plain.items() if isinstance(plain, dict) else enumerate(plain):
            rebuilt[key] = part
        return rebuilt
    return plain


def _require_equal(what: str, values: Iterable[Any]) -> None:
    first, *others = values
    for other in others:
        if other != first:
            raise ShapeError(
                f"default_collate: expected one {what}, got {first} and {other}{_HINT}"
            )


def _is_numeric(value: Any) -> bool:
    return isinstance(value, np.ndarray | np.generic) and value.dtype.kind not in "OSUMm"


def _refusal(batch: Sequence[Any]) -> TypeError:
    found = " and ".join(dict.fromkeys(type(each).__name__ for each in batch))
    return TypeError(
        "default_collate: expected tensors, numeric arrays, numbers, strings, dicts or sequences, "
        f"got {found}{_HINT}"
    )


def collate_tensors(batch: Sequence[Any], *, collate_fn_map: Collators | None = None) -> Tensor:
    if not all(isinstance(each, Tensor) for each in batch):
        return collate_numbers(batch)
    _require_equal("shape", (list(each.shape) for each in batch))
    kind = Tensor, CPU, batch[0].dtype, False
    # Many small copies are cheaper on the host than as a launch each.
    if all((type(x), x.device, x.dtype, x.requires_grad) == kind for x in batch):
        arrays = [to_host("default_collate", x) for x in batch]
        return from_host(np.stack(arrays), batch[0].dtype, mode.device)
    return stack(batch)


def collate_numbers(batch: Sequence[Any], *, collate_fn_map: Collators | None = None) -> Tensor:
    """Arrays and numbers. They become float64 only if one is that, or the first is a float."""
    _require_equal("shape", (list(getattr(each, "shape", ())) for each in batch))
    if not _is_numeric(array := np.array(batch)):
        raise _refusal(batch)
    if array.dtype == np.float64 and not isinstance(batch[0], float):
        types = (str(getattr(each, "dtype", "")) for each in batch)
        array = array if any(x.endswith("float64") for x in types) else array.astype(np.float32)
    return from_numpy(array)


def collate_text(batch: Sequence[Any], *, collate_fn_map: Collators | None = None) -> Any:
    return batch


default_collate_fn_map: Collators = {
    Tensor: collate_tensors,
    **dict.fromkeys((np.ndarray, (np.bool_, np.number, np.object_), float, int), collate_numbers),
    **dict.fromkeys((str, bytes), collate_text),
}


def collate(batch: Sequence[Any], *, collate_fn_map: Collators | None = None) -> Any:
    """Go into dicts and sequences, down to the types that `collate_fn_map` has a function for."""
    if not len(batch):
        raise ValueError("default_collate: expected at least one sample")
    first, collators = batch[0], collate_fn_map or {}
    fitting = (each for kind, each in collators.items() if isinstance(first, kind))
    if collator := collators.get(type(first)) or next(fitting, None):
        return collator(batch, collate_fn_map=collate_fn_map)
    columns: Iterable[Sequence[Any]]
    if all(isinstance(each, Mapping) for each in batch):
        # Keys that the first sample lacks are left out.
        _require_equal("set of keys", ({key for key in first if key in each} for each in batch))
        columns = ([each[key] for each in batch] for key in first)
    elif all(isinstance(each, Sequence) for each in batch):
        _require_equal("length", map(len, batch))
        columns = zip(*batch)
    else:
        raise _refusal(batch)
    return _rebuilt(first, [collate(each, collate_fn_map=collate_fn_map) for each in columns])


def default_collate(batch: Sequence[Any]) -> Any:
    """Stack tensors, arrays and numbers along a new first axis, inside dicts, tuples and lists.

    Python floats become float64 and integers int64. Strings stay as they are.
    """
    return collate(batch, collate_fn_map=default_collate_fn_map)


def default_convert(data: Any) -> Any:
    """`data` with its NumPy arrays as tensors: what a loader without batches does to a sample."""
    if _is_numeric(data):
        return from_numpy(np.asarray(data))
    if isinstance(data, Mapping):
        return _rebuilt(data, [default_convert(data[key]) for key in data])
    is_container = isinstance(data, Sequence) and not isinstance(data, str | bytes)
    return _rebuilt(data, [default_convert(each) for each in data]) if is_container else data
