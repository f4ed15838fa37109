"""What a call's arguments are, apart from the values of their tensors."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable
from operator import is_
from types import MethodType
from typing import Any

import numpy as np

from gradloom.tensor.compile import purity
from gradloom.tensor.compile.lines import Author, author_of
from gradloom.tensor.core import Tensor

_MAX_DEPTH = 64
_BY_VALUE = {int, bool, str, bytes, type(None)}


class _Identical:
    """Stands for an object in a key, whatever that object's `==` says."""

    __slots__ = ("value",)

    def __init__(self, value: Any) -> None:
        self.value = value

    def __eq__(self, other: Any) -> bool:
        return type(other) is _Identical and purity.same(self.value, other.value)

    def __hash__(self) -> int:
        return id(self.value.__self__ if type(self.value) is MethodType else self.value)


class Signature:
    """Tuples, lists, dicts and dataclasses count by what they hold, and other objects by identity.

    Their tensors, each once, are in `tensors`, and the other values and all classes in `others`.
    Those of them that can be changed are in `containers`.
    """

    __slots__ = ("_seen", "containers", "key", "others", "tensors")

    def __init__(self, tree: Any) -> None:
        self.tensors: list[Tensor] = []
        self.others: list[Any] = []
        self.containers: list[Any] = []
        self._seen: dict[int, int] = {}
        self.key = self._describe(tree, 0)

    def is_same(self, other: Signature) -> bool:
        """Whether the two describe the very same objects."""
        ours, theirs = self.tensors + self.containers, other.tensors + other.containers
        return self.key == other.key and all(map(is_, ours, theirs))

    def _describe(self, value: Any, depth: int) -> Any:
        kind = type(value)
        if kind in _BY_VALUE:
            self.others.append(value)
            return kind, value
        if kind is not tuple and (first := self._seen.get(id(value))) is not None:
            return first
        if isinstance(value, Tensor):
            self._seen[id(value)] = len(self._seen)
            self.tensors.append(value)
            if not value.__dict__:
                return kind, value._spec
            parts: Any = value._spec, self._describe_all(vars(value).items(), depth)
            return (kind, *parts) if parts[1] else (kind, value._spec)
        if kind is tuple:
            return kind, self._describe_all(value, depth)
        if isinstance(value, tuple | list | dict) or dataclasses.is_dataclass(kind):
            self._seen[id(value)] = len(self._seen)
            self.containers.append(value)
            return kind, self._describe_all(self._parts(value), depth)
        self.others.append(value)
        # By repr, because 0.0 and -0.0 are equal and NaN is not.
        if isinstance(value, float | complex | np.number):
            return kind, repr(value)
        is_value = isinstance(value, purity.PLAIN) or author_of(kind.__module__) is Author.FRONT_END
        return (kind, value) if is_value and isinstance(value, Hashable) else _Identical(value)

    def _parts(self, value: Any) -> Any:
        if (kind := type(value)) is list:
            return value
        if kind is dict:
            return value.items()
        self.others.append(kind)
        parts = [*(value.items() if isinstance(value, dict) else ())]
        parts += value if isinstance(value, tuple | list) else ()
        attributes = dict(getattr(value, "__dict__", ()))
        for field in dataclasses.fields(value) if dataclasses.is_dataclass(value) else ():
            attributes[field.name] = getattr(value, field.name, None)
        return [*parts, getattr(value, "default_factory", None), *attributes.items()]

    def _describe_all(self, values: Any, depth: int) -> tuple[Any, ...]:
        if depth >= 2 * _MAX_DEPTH:
            raise ValueError(
                f"gl.compile: arguments and results may nest {_MAX_DEPTH} deep at most"
            )
        described = []
        for value in values:
            described.append(self._describe(value, depth + 1))
        return tuple(described)
