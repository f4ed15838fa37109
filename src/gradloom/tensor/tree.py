"""Tensors inside nested tuples, lists, dicts and dataclasses."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from gradloom.tensor.core import Tensor

_MAX_DEPTH = 64


class Other:
    """Anything that is no tensor and no container: equal by value if hashable, else by identity."""

    __slots__ = ("key", "value")

    def __init__(self, value: Any) -> None:
        self.value = value
        # By repr, because 0.0 and -0.0 are equal and NaN is not.
        comparable = repr(value) if isinstance(value, float) else value
        self.key = type(value), id(value) if type(value).__hash__ is None else comparable

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Other) and self.key == other.key

    def __hash__(self) -> int:
        return hash(self.key)

    def __repr__(self) -> str:
        return repr(self.value)


class Branch(NamedTuple):
    kind: type
    keys: tuple[Any, ...] | None
    # Each child is a `Branch`, an `Other`, or the number of a tensor.
    children: tuple[Any, ...]


def flatten(tree: Any, tensors: list[Tensor]) -> Any:
    """The structure of `tree`. Its tensors join `tensors`, each once."""
    numbers = {id(tensor): n for n, tensor in enumerate(tensors)} if tensors else {}
    return _flatten(tree, tensors, numbers, 0)


def _flatten(tree: Any, tensors: list[Tensor], numbers: dict[int, int], depth: int) -> Any:
    if isinstance(tree, Tensor):
        if (number := numbers.setdefault(id(tree), len(tensors))) == len(tensors):
            tensors.append(tree)
        return number
    keys: tuple[Any, ...] | None
    if isinstance(tree, tuple | list):
        keys, children = None, tree
    elif isinstance(tree, dict):
        keys, children = tuple(tree), list(tree.values())
    elif dataclasses.is_dataclass(tree) and not isinstance(tree, type):
        keys = tuple(field.name for field in dataclasses.fields(tree))
        children = [getattr(tree, key) for key in keys]
    elif type(tree).__hash__ is None and isinstance(tree, Collection):
        raise TypeError(
            f"cannot look for tensors in a {type(tree).__name__}; "
            "pass a tensor (gl.from_numpy), a list, a dict or an immutable value"
        )
    else:
        return Other(tree)
    if depth == _MAX_DEPTH:
        raise ValueError(f"arguments and results may nest {_MAX_DEPTH} deep at most")
    structures = [_flatten(child, tensors, numbers, depth + 1) for child in children]
    return Branch(type(tree), keys, tuple(structures))


def unflatten(structure: Any, tensors: list[Tensor]) -> Any:
    if isinstance(structure, int):
        return tensors[structure]
    if isinstance(structure, Other):
        return structure.value
    kind, keys, children = structure
    values = [unflatten(child, tensors) for child in children]
    if keys is None:
        return kind._make(values) if hasattr(kind, "_make") else kind(values)
    rebuilt = kind.__new__(kind)
    for key, value in zip(keys, values):
        if isinstance(rebuilt, dict):
            rebuilt[key] = value
        else:
            object.__setattr__(rebuilt, key, value)
    return rebuilt


def others(structure: Any) -> Iterator[Other]:
    if isinstance(structure, Other):
        yield structure
    elif isinstance(structure, Branch):
        for child in structure.children:
            yield from others(child)
