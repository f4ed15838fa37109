"""The allow-list: Python's and NumPy's plain values, each made from checked arguments."""

from __future__ import annotations

import codecs
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import numpy as np

from gradloom.io.pytorch.unpickler import Budget, RefusedError, Unpickler, expect, shown

_ARRAY_TYPE = re.compile(r"[biufc]\d{1,2}|[SU]\d{1,6}")
_MAX_RANK, _ATTRIBUTE_BYTES = 64, 128
# gradloom's own notes on a tensor, which no file holds.
INTERNAL_ATTRIBUTES = frozenset({"_frozen_leaf", "_retained_by", "_loaded_from", "_shard"})


def sizes(values: Any) -> tuple[int, ...]:
    """A shape or its strides."""
    if len(expect(values, tuple, list)) > _MAX_RANK:
        raise ValueError(f"expected at most {_MAX_RANK} dimensions, got {len(values)}")
    if not all(type(value) is int and 0 <= value < 2**63 for value in values):
        raise ValueError("expected sizes that are integers from 0 to 2^63")
    return tuple(values)


def set_attributes(target: Any, state: Any, budget: Budget) -> None:
    """Give `target` plain attributes. None may hide a method or run a property."""
    for attributes in state if isinstance(state, tuple) and len(state) == 2 else (state,):
        for name, value in expect({} if attributes is None else attributes, dict).items():
            budget.spend(_ATTRIBUTE_BYTES)
            member = getattr(type(target), expect(name, str), None)
            is_special = name in INTERNAL_ATTRIBUTES or name.startswith("__")
            if is_special or callable(member) or hasattr(member, "__get__"):
                raise RefusedError(f"it sets the attribute {shown(name)}, which is not allowed")
            vars(target)[name] = value


def set_state(target: Any, state: Any) -> None:
    """As pickle does, for an object whose class is trusted."""
    if hasattr(target, "__setstate__"):
        target.__setstate__(state)
        return
    attributes, slots = state if isinstance(state, tuple) else (state, None)
    if attributes:
        vars(target).update(attributes)
    for name, value in (slots or {}).items():
        setattr(target, name, value)


def _of_scalars(kind: type, *allowed: type) -> Callable[..., Any]:
    return lambda *args: kind(*(expect(each, *allowed) for each in args))


class AllowList(Unpickler):
    """Knows plain values, what `allow` adds, and the classes and functions that are `trusted`."""

    def __init__(self, budget: Budget, trusted: Mapping[str, Any]) -> None:
        super().__init__(budget)
        self.names, self._trusted = dict(trusted), {id(each) for each in trusted.values()}
        self._makers: dict[int, Callable[..., Any]] = {}
        # By id: NumPy's objects that still wait for their state. Setting it twice is not safe.
        self._blank: dict[int, Any] = {}
        makers: dict[Any, Any] = {
            OrderedDict: self._ordered_dict,
            Counter: lambda counts=(): Counter(self._ordered_dict(counts)),
            set: lambda items=(): set(map(self.key, expect(items, list, tuple))),
            frozenset: lambda items=(): frozenset(map(self.key, expect(items, list, tuple))),
            bytes: lambda: b"",
            bytearray: self._bytearray,
            complex: _of_scalars(complex, float, int),
            range: lambda *args: range(*(_small(each) for each in args)),
            slice: _of_scalars(slice, int, type(None)),
            codecs.encode: self._encode,
            np.dtype: self._array_type,
            np.ndarray: None,
        }
        for kind, maker in makers.items():
            self.allow(f"{kind.__module__}.{kind.__name__}", kind, maker)
        for core in ("numpy.core", "numpy._core"):
            self.allow_function(f"{core}.multiarray._reconstruct", self._blank_array)
            self.allow_function(f"{core}.multiarray.scalar", self._scalar)
            self.allow_function(f"{core}.numeric._frombuffer", self._array)

    def allow(self, name: str, value: Any, maker: Callable[..., Any] | None = None) -> None:
        """Let `name` stand for `value`. A pickle that calls it calls `maker`."""
        self.names[name] = value
        if maker is not None:
            self._makers[id(value)] = maker

    def allow_function(self, name: str, maker: Callable[..., Any]) -> None:
        self.allow(name, maker, maker)

    def find(self, name: str) -> Any:
        return self.names[name] if name in self.names else super().find(name)

    def is_trusted(self, target: Any) -> bool:
        return id(type(target)) in self._trusted

    def call(self, function: Any, args: tuple[Any, ...]) -> Any:
        if maker := self._makers.get(id(function)):
            return maker(*args)
        return function(*args) if id(function) in self._trusted else super().call(function, args)

    def create(self, kind: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if id(kind) in self._trusted:
            return kind.__new__(kind, *args, **kwargs)
        return super().create(kind, args, kwargs)

    def build(self, target: Any, state: Any) -> None:
        if self._blank.pop(id(target), None) is not None:
            (self._fill_array if isinstance(target, np.ndarray) else _order_bytes)(target, state)
        elif type(target) is OrderedDict:
            set_attributes(target, state, self.budget)
        elif self.is_trusted(target):
            set_state(target, state)
        else:
            super().build(target, state)

    def _ordered_dict(self, items: Any = ()) -> OrderedDict[Any, Any]:
        pairs = items.items() if isinstance(items, dict) else expect(items, list, tuple)
        checked = (expect(pair, list, tuple) for pair in pairs)
        return OrderedDict((self.key(key), value) for key, value in checked)

    def _encode(self, text: Any, encoding: Any) -> bytes:
        """How protocol 2 holds bytes."""
        if expect(encoding, str) not in ("latin1", "latin-1"):
            raise RefusedError(f"it uses the codec {shown(encoding)}, which is not allowed")
        return expect(text, str).encode("latin-1")

    def _bytearray(self, data: Any = b"", *encoding: Any) -> bytearray:
        return bytearray(self._encode(data, *encoding) if encoding else expect(data, bytes))

    def _array_type(self, code: Any, *flags: Any) -> np.dtype[Any]:
        if not _ARRAY_TYPE.fullmatch(expect(code, str)):
            raise RefusedError(f"it holds NumPy's type {shown(code)}, which is no number or text")
        dtype = np.dtype(code, False, True)
        return self._blank.setdefault(id(dtype), dtype)

    def _blank_array(self, *unused: Any) -> np.ndarray:
        array = np.empty(0, np.int8)
        return self._blank.setdefault(id(array), array)

    def _array(self, data: Any, dtype: Any, shape: Any, order: Any) -> np.ndarray:
        if isinstance(data, str):
            data = data.encode(self.encoding, "surrogateescape")
        self.budget.spend(len(expect(data, bytes, bytearray)))
        if len(data) != prod(shape := sizes(shape)) * expect(dtype, np.dtype).itemsize:
            raise ValueError(f"an array of {list(shape)} {dtype} has {len(data):,} bytes")
        return np.ndarray(shape, dtype.str, bytearray(data), order=expect(order, str))

    def _scalar(self, dtype: Any, data: Any) -> Any:
        return self._array(data, dtype, (), "C")[()]

    def _fill_array(self, target: np.ndarray, state: Any) -> None:
        _, shape, dtype, is_fortran, data = expect(state, tuple)
        array = self._array(data, dtype, shape, "F" if is_fortran is True else "C")
        target.__setstate__(array.__reduce__()[2])  # type: ignore[arg-type]


def _small(number: Any) -> int:
    if abs(expect(number, int)) >= 2**63:
        raise ValueError("expected an integer of at most 64 bits")
    return number


def _order_bytes(dtype: np.dtype[Any], state: Any) -> None:
    """Only the byte order is taken: a state's flags could make NumPy read numbers as pointers."""
    ordered = dtype.newbyteorder(expect(expect(state, tuple)[1], str))
    dtype.__setstate__(ordered.__reduce__()[2])  # type: ignore[attr-defined]
