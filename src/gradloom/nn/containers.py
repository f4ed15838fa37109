"""Lists and dicts whose entries are registered with the module that holds them."""

from __future__ import annotations

from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, ClassVar, Self

from gradloom.nn.module import Module
from gradloom.nn.parameter import Parameter
from gradloom.tensor.core import Tensor

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


class _Container(Module):
    _table: ClassVar[str] = "_modules"

    @property
    def _entries(self) -> dict[str, Any]:
        return getattr(self, self._table)

    def _put(self, key: str, value: Any) -> None:
        if self._table == "_parameters" and type(value) is Tensor:
            value = Parameter(value)
        self._register_member(self._table, key, value)

    def __len__(self) -> int:
        return len(self._entries)

    def extra_repr(self) -> str:
        return "\n".join(
            f"({name}): Parameter of {list(parameter.shape)}, {parameter.dtype}"
            for name, parameter in self._parameters.items()
            if parameter is not None and self._table == "_parameters"
        )


class _List(_Container):
    def _key(self, index: int) -> str:
        keys = list(self._entries)
        if not hasattr(index, "__index__"):
            raise TypeError(f"{type(self).__name__}: expected an integer or a slice, got {index!r}")
        if not -len(keys) <= index < len(keys):
            raise IndexError(
                f"{type(self).__name__}: index {index} is out of range for {len(keys)} entries"
            )
        return keys[index]

    def _renumber(self, values: list[Any]) -> None:
        self._entries.clear()
        self.extend(values)

    def _slice(self, entries: list[tuple[str, Any]]) -> Any:
        kind = ModuleList if self._table == "_modules" else ParameterList
        return kind(value for _, value in entries)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return self._slice(list(self._entries.items())[index])
        return self._entries[self._key(index)]

    def __setitem__(self, index: int, value: Any) -> None:
        self._put(self._key(index), value)

    def __delitem__(self, index: int | slice) -> None:
        values = list(self)
        del values[index]
        self._renumber(values)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries.values())

    def __iadd__(self, values: Iterable[Any]) -> Self:
        return self.extend(values)

    def __add__(self, values: Iterable[Any]) -> Any:
        return self._slice([(str(n), value) for n, value in enumerate([*self, *values])])

    def append(self, value: Any) -> Self:
        # A slice of a `Sequential` keeps its keys, so the next number may be taken.
        number = len(self)
        while str(number) in self._entries:
            number += 1
        self._put(str(number), value)
        return self

    def extend(self, values: Iterable[Any]) -> Self:
        for value in list(values):
            self.append(value)
        return self

    def insert(self, index: int, value: Any) -> Self:
        *values, checked = self.append(value)
        values.insert(index, checked)
        self._renumber(values)
        return self

    def pop(self, key: int | slice = -1) -> Any:
        value = self[key]
        del self[key]
        return value


class _Dict(_Container):
    def __getitem__(self, key: str) -> Any:
        return self._entries[key]

    def __setitem__(self, key: str, value: Any) -> None:
        self._put(key, value)

    def __delitem__(self, key: str) -> None:
        self.pop(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entries)

    def __contains__(self, key: str) -> bool:
        return key in self._entries

    def keys(self) -> KeysView[str]:
        return self._entries.keys()

    def values(self) -> ValuesView[Any]:
        return self._entries.values()

    def items(self) -> ItemsView[str, Any]:
        return self._entries.items()

    def pop(self, key: str) -> Any:
        return self._entries.pop(key)

    def clear(self) -> None:
        self._entries.clear()

    def update(self, entries: Any) -> None:
        for key, value in dict(entries).items():
            self[key] = value


class Sequential(_List):
    """Calls its modules in turn. Takes modules, or one dict of them by name."""

    def __init__(self, *modules: Any) -> None:
        super().__init__()
        if len(modules) == 1 and isinstance(modules[0], Mapping):
            for name, module in modules[0].items():
                self.add_module(name, module)
        else:
            self.extend(modules)

    def _slice(self, entries: list[tuple[str, Any]]) -> Sequential:
        return Sequential(dict(entries))

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_List):
    """A list of modules."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)


class ParameterList(_List):
    """A list of parameters. A plain tensor becomes one."""

    _table = "_parameters"

    def __init__(self, values: Iterable[Tensor] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)


class ModuleDict(_Dict):
    """Modules by name, in the order they were added."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        self.update(modules or ())


class ParameterDict(_Dict):
    """Parameters by name. A plain tensor becomes one."""

    _table = "_parameters"

    def __init__(self, parameters: Any = None) -> None:
        super().__init__()
        self.update(parameters or ())

    def get(self, key: str, default: Any = None) -> Any:
        return self._entries.get(key, default)

    def update(self, entries: Any) -> None:
        # PyTorch sorts a plain dict, and the order of parameters decides that of optimizer state.
        super().update(sorted(entries.items()) if type(entries) is dict else entries)
