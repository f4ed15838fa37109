"""New arrays, from MATLAB's size and class arguments."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gradloom.matlab.array import CLASS_NAMES, Array, common, host_value, wrap
from gradloom.matlab.formats import trimmed
from gradloom.matlab.gpu import gpu_device, gpuArray
from gradloom.matlab.options import choice, split, whole
from gradloom.tensor.compile.varying import derived, drawn, uploaded
from gradloom.tensor.ops.creation import full

CLASSES = {name: dtype for dtype, name in CLASS_NAMES.items()}


def sizes(op: str, arguments: Sequence[Any]) -> tuple[int, ...]:
    """From `m, n, ...`, from a vector of them, or from one `n`, which means n x n."""
    numbers = np.ravel(arguments[0]).tolist() if len(arguments) == 1 else arguments
    shape = [whole(op, "a size", each, least=0) for each in numbers]
    return trimmed(shape * 2 if len(shape) == 1 else shape)


def created(op: str, arguments: Sequence[Any], fill: float | Callable[..., np.ndarray]) -> Any:
    """An array of one number, or of `fill(shape, dtype)`.

    The `arguments` are sizes, then a class name, "gpuArray", or "like" and an array.
    """
    numbers, words = split(arguments)
    shape, (kind, dtype, device) = sizes(op, numbers), common([])
    rest = iter(words)
    for word in rest:
        word = choice(op, "the class", word, (*CLASSES, "gpuArray", "like"))
        if word == "gpuArray":
            kind, device = gpuArray, gpu_device()
        elif word != "like":
            dtype = CLASSES[word]
        elif (prototype := next(rest, None)) is None:
            raise TypeError(f"{op}: expected an array after 'like', got none")
        else:
            kind, dtype, device = common([prototype])
    if callable(fill):
        values = drawn(lambda: fill(shape, dtype.numpy))
    elif kind is Array:
        values = np.full(shape, fill, dtype.numpy)
    else:
        return wrap(full(shape, fill, dtype=dtype, device=device), kind=kind)
    if kind is Array:
        return derived(host_value, values)
    return wrap(uploaded(values, shape, dtype, device), kind=kind)


def zeros(*arguments: Any) -> Any:
    """`zeros(m, n, ...)` or `zeros(sizes)`, then a class such as "single", or "like", X."""
    return created("zeros", arguments, 0.0)


def ones(*arguments: Any) -> Any:
    """As `zeros`."""
    return created("ones", arguments, 1.0)


def linspace(start: float, stop: float, n: int = 100) -> np.ndarray:
    """A 1 x n row of evenly spaced doubles."""
    count = whole("linspace", "n", n, least=0)
    return np.linspace(stop if count == 1 else start, stop, count).reshape(1, count)
