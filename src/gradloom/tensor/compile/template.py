"""Python objects that a call made, in a form that can be built again around other tensors."""

from __future__ import annotations

import copyreg
import io
import pickle
from collections.abc import Container
from enum import Enum
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

from gradloom.graph.device import Device
from gradloom.graph.dtypes import DType
from gradloom.tensor.compile import purity
from gradloom.tensor.core import Tensor


class Shared:
    """The base of results that every replay may hand back as the one same object."""


_SHARED = Shared, type, ModuleType, BuiltinFunctionType, Enum, Device, DType


class Template:
    """Its tensors join `tensors`. The objects whose ids are `known` stay themselves.

    A container that the call was `passed` stands for the one that a later call is passed.
    It is a pickle that never leaves the process. `pickle.PicklingError` says what will not go in.
    """

    def __init__(
        self, value: Any, tensors: list[Tensor], passed: list[Any], known: Container[int]
    ) -> None:
        writer = _Writer(file := io.BytesIO(), tensors, passed, known)
        try:
            writer.dump(value)
            self._pickle, self._shared = file.getvalue(), writer.shared
            self._tensor = writer.persistent_id(value) if isinstance(value, Tensor) else None
            self.build(tensors, passed)
        except Exception as error:
            raise pickle.PicklingError(error) from None

    def build(self, tensors: list[Tensor], passed: list[Any]) -> Any:
        if self._tensor is not None:
            return tensors[self._tensor]
        reader = _Reader(io.BytesIO(self._pickle))
        reader.objects = tensors + self._shared + passed
        return reader.load()


class _Writer(pickle.Pickler):
    """Tensor `n` is written as `n`, and passed and shared objects count back from the end."""

    def __init__(
        self, file: io.BytesIO, tensors: list[Tensor], passed: list[Any], known: Container[int]
    ) -> None:
        super().__init__(file, pickle.HIGHEST_PROTOCOL)
        self._tensors, self._known = tensors, known
        self._passed = {id(each): n - len(passed) for n, each in enumerate(passed)}
        self.shared: list[Any] = []

    def persistent_id(self, value: Any) -> int | None:
        if id(value) in self._passed:
            return self._passed[id(value)]
        if isinstance(value, Tensor) and id(value) not in self._known:
            if not any(value is each for each in self._tensors):
                self._tensors.append(value)
            return next(n for n, each in enumerate(self._tensors) if each is value)
        if isinstance(value, FunctionType) and id(value) not in self._known:
            if value.__closure__ or value.__defaults__ or value.__kwdefaults__:
                raise TypeError(f"the function {value.__name__} has variables of its own")
        elif id(value) not in self._known and not isinstance(value, _SHARED):
            return None
        self.shared.insert(0, value)
        return -len(self.shared) - len(self._passed)

    def reducer_override(self, value: Any) -> Any:
        """A class's own `__reduce__` or `__getstate__` may leave something out."""
        kind = type(value)
        if next(each for each in kind.__mro__ if purity.is_native(each)) is not object:
            return NotImplemented
        slots = copyreg._slotnames(kind)  # type: ignore[attr-defined]
        filled = {name: getattr(value, name) for name in slots if hasattr(value, name)}
        state = filled, dict(getattr(value, "__dict__", ()))
        return object.__new__, (kind,), state, None, None, _restore


def _restore(value: Any, state: tuple[dict[str, Any], dict[str, Any]]) -> None:
    slots, attributes = state
    for name, each in slots.items():
        object.__setattr__(value, name, each)
    if attributes:
        value.__dict__.update(attributes)


class _Reader(pickle.Unpickler):
    objects: list[Any]

    def persistent_load(self, number: int) -> Any:
        return self.objects[number]
