"""The parameters, buffers and children of a module, and the guards that follow their changes."""

from __future__ import annotations

import inspect
import itertools
from collections.abc import Callable
from functools import partial
from operator import attrgetter
from typing import TYPE_CHECKING, Any

from gradloom.nn.hooks import Hook
from gradloom.nn.parameter import Parameter
from gradloom.tensor.compile.captures import same
from gradloom.tensor.compile.trace import before_replay, guard, refuse_in_trace
from gradloom.tensor.core import Tensor
from gradloom.tensor.mode import mode

if TYPE_CHECKING:
    from gradloom.nn.module import Module

_TABLES = ("_parameters", "_modules", "_buffers")
_ABSENT = object()
_revisions = itertools.count(1)


def _structure(module: Members) -> tuple[Any, ...]:
    return module._revision, *module._module_hooks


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
        vars(self)["_made_in_trace"] = mode.trace and mode.trace.first_node
        vars(self).update(
            _module_hooks={}, _non_persistent_buffers_set=set(), _training_flag=True, _revision=0
        )

    _parameters: dict[str, Parameter | None]
    _buffers: dict[str, Tensor | None]
    # Hidden from `typing.get_type_hints`, which could not find `Module`.
    if TYPE_CHECKING:
        _modules: dict[str, Module | None]
    _non_persistent_buffers_set: set[str]
    _module_hooks: dict[object, Hook]
    _training_flag: bool
    # Changes whenever a member or a plain attribute is really replaced.
    _revision: int

    def _guard_members(self) -> None:
        """Make the trace in progress, if any, depend on this module being as it is."""
        if mode.trace is None or "_revision" not in vars(self):
            return
        # One that the trace itself made, such as a slice of a container, no replay will see again.
        if vars(self)["_made_in_trace"] != mode.trace.first_node:
            guard(self, f"an attribute or hook of {type(self).__name__}", _structure)

    def _before_change(self) -> None:
        self._guard_members()
        if "_revision" in (attributes := vars(self)):
            attributes["_revision"] = next(_revisions)

    @property
    def training(self) -> bool:
        if mode.trace is not None:
            guard(self, f"the training flag of {type(self).__name__}", attrgetter("_training_flag"))
        return self._training_flag

    @training.setter
    def training(self, training: bool) -> None:
        if mode.trace is not None:
            _ = self.training
            before_replay(partial(vars(self).update, _training_flag=training))
        vars(self)["_training_flag"] = training

    def __getattr__(self, name: str) -> Any:
        attributes = self.__dict__
        if "_revision" in attributes:
            if mode.trace is not None:
                self._guard_members()
            for table in _TABLES:
                if name in (members := attributes[table]):
                    return members[name]
        elif name in ("_module_hooks", "_training_flag", *_TABLES):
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
            self._guard_members()
            if not same(vars(self).get(name, _ABSENT), value):
                self._before_change()
            vars(self)[name] = value

    def __delattr__(self, name: str) -> None:
        self._before_change()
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
        self._guard_members()
        if members.get(name, _ABSENT) is value:
            return
        if table == "_buffers" and members.get(name) is not None:
            refuse_in_trace(f"this replaces the buffer {name!r}; copy_() into it instead")
        if name in vars(self) or self._table_of(name) not in (None, table):
            delattr(self, name)
        self._before_change()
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
