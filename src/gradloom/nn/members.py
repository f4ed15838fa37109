"""The parameters, buffers and children of a module."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradloom.nn.hooks import Hook
from gradloom.nn.parameter import Parameter
from gradloom.tensor.core import Tensor

if TYPE_CHECKING:
    from gradloom.nn.module import Module

_TABLES = ("_parameters", "_modules", "_buffers")
_ABSENT = object()


class unless_member:
    """A method that gives way to a member of its name, which PyTorch code is free to use."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __get__(self, module: Members | None, owner: type | None = None) -> Any:
        if module is not None and module._table_of(self.function.__name__):
            return module.__getattr__(self.function.__name__)
        return self.function.__get__(module, owner)


class Members:
    """The attribute protocol of `Module`."""

    def __init__(self) -> None:
        vars(self).update({table: {} for table in _TABLES})
        vars(self).update(_module_hooks={}, _non_persistent_buffers_set=set(), training=True)

    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    # Hidden from `typing.get_type_hints`, which could not find `Module`.
    if TYPE_CHECKING:
        _modules: dict[str, Module | None]
    _non_persistent_buffers_set: set[str]
    _module_hooks: dict[object, Hook]
    training: bool

    def __getattr__(self, name: str) -> Any:
        attributes = self.__dict__
        if "_modules" in attributes:
            for table in _TABLES:
                if name in (members := attributes[table]):
                    return members[name]
        elif name in ("_module_hooks", "training", *_TABLES):
            raise AttributeError(f"{type(self).__name__}: call super().__init__() first")
        if isinstance(descriptor := getattr(type(self), name, None), property):
            # The property itself raised an AttributeError, which says more than ours would.
            return descriptor.__get__(self)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _table_of(self, name: str) -> str | None:
        return next((table for table in _TABLES if name in vars(self).get(table, ())), None)

    def __setattr__(self, name: str, value: Any) -> None:
        table = self._table_of(name)
        if isinstance(value, Parameter | Members):
            self._store_member(
                "_modules" if isinstance(value, Members) else "_parameters", name, value
            )
        elif table is not None:
            self._store_member(table, name, value)
        elif hasattr(getattr(type(self), name, None), "__set__"):
            object.__setattr__(self, name, value)
        else:
            vars(self)[name] = value

    def __delattr__(self, name: str) -> None:
        if (table := self._table_of(name)) is None:
            object.__delattr__(self, name)
        else:
            del vars(self)[table][name]
            self._non_persistent_buffers_set.discard(name)

    def __dir__(self) -> list[str]:
        members = [name for table in _TABLES for name in getattr(self, table)]
        return sorted({*super().__dir__(), *filter(str.isidentifier, members)})

    def _store_member(self, table: str, name: str, value: Any) -> None:
        kind = {"_parameters": Parameter, "_modules": Members, "_buffers": Tensor}[table]
        if value is not None and not isinstance(value, kind):
            expected = "Module" if kind is Members else kind.__name__
            raise TypeError(
                f"{type(self).__name__}.{name}: expected a {expected} or None, "
                f"got {type(value).__name__}"
            )
        if not name or "." in name:
            raise KeyError(f"{type(self).__name__}: expected a name without a dot, got {name!r}")
        inherited = inspect.getattr_static(type(self), name, _ABSENT)
        if inherited is not _ABSENT and not isinstance(inherited, unless_member):
            raise KeyError(f"{type(self).__name__}: the attribute {name!r} already exists")
        members = getattr(self, table)
        if name in vars(self) or self._table_of(name) not in (None, table):
            delattr(self, name)
        members[name] = value

    def _register_member(self, table: str, name: str, value: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"{type(self).__name__}: expected a string as name, got {name!r}")
        if name in vars(self) or self._table_of(name) not in (None, table):
            raise KeyError(f"{type(self).__name__}: the attribute {name!r} already exists")
        self._store_member(table, name, value)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._register_member("_parameters", name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add state that is not trained. It is in `state_dict()` if `persistent`."""
        self._register_member("_buffers", name, tensor)
        self._non_persistent_buffers_set.discard(name)
        if not persistent:
            self._non_persistent_buffers_set.add(name)
