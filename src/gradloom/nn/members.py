"""The parameters, buffers and children of a module."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from gradloom.nn.hooks import CALL_TABLES, Hooked
from gradloom.nn.parameter import Parameter
from gradloom.tensor.core import Tensor

if TYPE_CHECKING:
    from gradloom.nn.module import Module

TABLES = ("_parameters", "_modules", "_buffers")


class unless_member:
    """A method that gives way to a member of its name, which other code is free to use."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.function = function

    def __get__(self, module: Members | None, owner: type | None = None) -> Any:
        if module is not None and module._table_of(self.function.__name__):
            return module.__getattr__(self.function.__name__)
        return self.function.__get__(module, owner)


class Members(Hooked):
    """The attribute protocol of `Module`."""

    # Set it on a class whose other bases need their `__init__` called too.
    call_super_init = False

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if (args or kwargs) and not self.call_super_init:
            raise TypeError(f"{type(self).__name__}: Module.__init__() takes no arguments")
        vars(self).update({table: {} for table in TABLES})
        vars(self).update(_non_persistent_buffers_set=set(), training=True)
        if self.call_super_init:
            super().__init__(*args, **kwargs)

    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    # Hidden from `typing.get_type_hints`, which could not find `Module`.
    if TYPE_CHECKING:
        _modules: dict[str, Module | None]
    _non_persistent_buffers_set: set[str]
    training: bool

    def __getattr__(self, name: str) -> Any:
        attributes = self.__dict__
        if "_modules" in attributes:
            for table in TABLES:
                if name in (members := attributes[table]):
                    return members[name]
        elif name in ("training", *TABLES):
            raise AttributeError(f"{type(self).__name__}: call super().__init__() first")
        if isinstance(descriptor := getattr(type(self), name, None), property):
            # The property itself raised an AttributeError, which says more than ours would.
            return descriptor.__get__(self)
        raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")

    def _table_of(self, name: str) -> str | None:
        return next((table for table in TABLES if name in vars(self).get(table, ())), None)

    def __setattr__(self, name: str, value: Any) -> None:
        table = old = self._table_of(name)
        is_buffer = isinstance(value, Tensor) and hasattr(value, "_is_buffer")
        if isinstance(value, Parameter | Members):
            table = "_modules" if isinstance(value, Members) else "_parameters"
        elif is_buffer:
            table = old or "_buffers"
        if table is None:
            if hasattr(getattr(type(self), name, None), "__set__"):
                object.__setattr__(self, name, value)
            else:
                vars(self)[name] = value
            if name in CALL_TABLES:
                self._intercept_calls()
            return
        if name in vars(self) or old not in (None, table):
            Members.__delattr__(self, name)
        # By the public methods, which libraries replace to see each tensor arrive.
        if table == "_parameters":
            self.register_parameter(name, value)
        elif table == "_modules":
            self._admit_member(table, name, value)
        elif value.persistent if is_buffer else name not in self._non_persistent_buffers_set:
            self.register_buffer(name, value)
        else:
            self.register_buffer(name, value, persistent=False)

    def __delattr__(self, name: str) -> None:
        if (table := self._table_of(name)) is None:
            object.__delattr__(self, name)
        else:
            del vars(self)[table][name]
            self._non_persistent_buffers_set.discard(name)

    def __dir__(self) -> list[str]:
        members = [name for table in TABLES for name in getattr(self, table)]
        return sorted({*super().__dir__(), *filter(str.isidentifier, members)})

    def _store_member(self, table: str, name: str, value: Any) -> None:
        getattr(self, table)[name] = value

    def _admit_member(self, table: str, name: str, value: Any) -> None:
        kind = {"_parameters": Parameter, "_modules": Members, "_buffers": Tensor}[table]
        if value is not None and not isinstance(value, kind):
            expected = "Module" if kind is Members else kind.__name__
            raise TypeError(
                f"{type(self).__name__}.{name}: expected a {expected} or None, "
                f"got {type(value).__name__}"
            )
        for hook in self._registration_hooks[table].values():
            if value is None and kind is Parameter:
                break
            if (changed := hook(self, name, value)) is not None:
                value = changed
        self._store_member(table, name, value)

    def _register_member(self, table: str, name: str, value: Any) -> None:
        if not isinstance(name, str):
            raise TypeError(f"{type(self).__name__}: expected a string as name, got {name!r}")
        if not name or "." in name:
            raise KeyError(f"{type(self).__name__}: expected a name without a dot, got {name!r}")
        if name not in getattr(self, table) and hasattr(self, name):
            gives_way = isinstance(inspect.getattr_static(self, name, None), unless_member)
            if not gives_way or self._table_of(name):
                raise KeyError(f"{type(self).__name__}: the attribute {name!r} already exists")
        self._admit_member(table, name, value)

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        self._register_member("_parameters", name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Add state that is not trained. It is in `state_dict()` if `persistent`."""
        self._register_member("_buffers", name, tensor)
        self._non_persistent_buffers_set.discard(name)
        if not persistent:
            self._non_persistent_buffers_set.add(name)

    def add_module(self, name: str, module: Members | None) -> None:
        self._register_member("_modules", name, module)

    def register_module(self, name: str, module: Members | None) -> None:
        self.add_module(name, module)
