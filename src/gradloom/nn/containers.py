"""Lists and dicts whose entries are registered with the module that holds them."""

from __future__ import annotations

from collections import OrderedDict
from collections.abc import ItemsView, Iterable, Iterator, KeysView, Mapping, ValuesView
from typing import Any, Self

from gradloom.nn.module import Module
from gradloom.nn.parameter import Parameter
from gradloom.tensor.core import Tensor

__all__ = ["ModuleDict", "ModuleList", "ParameterDict", "ParameterList", "Sequential"]


class _Container(Module):
    """Its entries are its children."""

    def _all_entries(self) -> dict[str, Any]:
        return self._modules

    def _entry_keys(self) -> Mapping[str, Any]:
        return self._modules

    def _get_entry(self, key: str) -> Any:
        return self._modules[key]

    def _put_entry(self, key: str, value: Any) -> None:
        self.add_module(key, value)

    def _drop_entry(self, key: str) -> None:
        del self._modules[key]

    def __len__(self) -> int:
        return len(self._entry_keys())


class _OfParameters(_Container):
    """Its entries are its parameters, and any other values that were put in."""

    # Replaced at each change, so that shallow copies need not copy it.
    _keys: Mapping[str, Any] = {}

    def _all_entries(self) -> dict[str, Any]:
        return {key: getattr(self, key) for key in self._entry_keys()}

    def _entry_keys(self) -> Mapping[str, Any]:
        return {**self._keys, **self._parameters}

    def _get_entry(self, key: str) -> Any:
        if key not in self._parameters and key not in self._keys:
            raise KeyError(key)
        return getattr(self, key)

    def _put_entry(self, key: str, value: Any) -> None:
        if isinstance(value, Tensor) and not isinstance(value, Parameter):
            value = Parameter(value)
        if key in (keys := self._entry_keys()):
            setattr(self, key, value)
        else:
            # This checks the name, and holds the place of a parameter.
            self.register_parameter(key, value if isinstance(value, Parameter) else None)
            if not isinstance(value, Parameter | None):
                del self._parameters[key]
                setattr(self, key, value)
            self._keys = dict.fromkeys([*keys, key])

    def _drop_entry(self, key: str) -> None:
        delattr(self, key)

    def __delattr__(self, name: str) -> None:
        super().__delattr__(name)
        self._keys = dict.fromkeys(key for key in self._keys if key != name)

    def extra_repr(self) -> str:
        return "\n".join(
            f"({name}): Parameter of {list(parameter.shape)}, {parameter.dtype}"
            for name, parameter in self._parameters.items()
            if parameter is not None
        )


class _List(_Container):
    # Whether the slice of a subclass is made by that subclass, or is the plain container.
    _slices_keep_class = False

    def _key_at(self, index: int) -> str:
        keys = list(self._entry_keys())
        if not hasattr(index, "__index__"):
            raise TypeError(f"{type(self).__name__}: expected an integer or a slice, got {index!r}")
        if not -len(keys) <= index < len(keys):
            raise IndexError(
                f"{type(self).__name__}: index {index} is out of range for {len(keys)} entries"
            )
        return keys[index]

    def _append_all(self, values: Iterable[Any]) -> Self:
        for value in list(values):
            # A slice of a `Sequential` keeps its keys, so the next number may be taken.
            number = len(keys := self._entry_keys())
            while str(number) in keys:
                number += 1
            self._put_entry(str(number), value)
        return self

    def _renumber(self, values: list[Any]) -> None:
        for key in list(self._entry_keys()):
            self._drop_entry(key)
        self._append_all(values)

    def _plain_class(self) -> Any:
        return next(each for each in type(self).__mro__ if each.__module__ == __name__)

    def __getitem__(self, index: int | slice) -> Any:
        if not isinstance(index, slice):
            return self._get_entry(self._key_at(index))
        kind = type(self) if self._slices_keep_class else self._plain_class()
        entries = OrderedDict(list(self._all_entries().items())[index])
        return kind(entries if isinstance(self, Sequential) else list(entries.values()))

    def __setitem__(self, index: int, value: Any) -> None:
        self._put_entry(self._key_at(index), value)

    def __delitem__(self, index: int | slice) -> None:
        values = list(self)
        del values[index]
        self._renumber(values)

    def __iter__(self) -> Iterator[Any]:
        return iter(self._all_entries().values())

    def __iadd__(self, values: Iterable[Any]) -> Self:
        return self.extend(values)

    def __add__(self, values: Iterable[Any]) -> Any:
        return self._plain_class()().extend([*self, *values])

    def append(self, value: Any) -> Self:
        return self._append_all([value])

    def extend(self, values: Iterable[Any]) -> Self:
        return self._append_all(values)

    def insert(self, index: int, value: Any) -> Self:
        *values, checked = self._append_all([value])
        values.insert(index, checked)
        self._renumber(values)
        return self

    def pop(self, key: int | slice = -1) -> Any:
        value = self[key]
        del self[key]
        return value


class _Dict(_Container):
    def __getitem__(self, key: str) -> Any:
        return self._get_entry(key)

    def __setitem__(self, key: str, value: Any) -> None:
        self._put_entry(key, value)

    def __delitem__(self, key: str) -> None:
        self._get_entry(key)
        self._drop_entry(key)

    def __iter__(self) -> Iterator[str]:
        return iter(self._entry_keys())

    def __contains__(self, key: str) -> bool:
        return key in self._entry_keys()

    def keys(self) -> KeysView[str]:
        return self._entry_keys().keys()

    def values(self) -> ValuesView[Any]:
        return self._all_entries().values()

    def items(self) -> ItemsView[str, Any]:
        return self._all_entries().items()

    def pop(self, key: str) -> Any:
        value = self[key]
        del self[key]
        return value

    def clear(self) -> None:
        for key in list(self._entry_keys()):
            self._drop_entry(key)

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
            self._append_all(modules)

    def __mul__(self, times: int) -> Sequential:
        return Sequential(*self).__imul__(times)

    __rmul__ = __mul__

    def __imul__(self, times: int) -> Self:
        """The same modules again, so the repeats share their weights."""
        if times <= 0:
            raise ValueError(f"Sequential: expected a positive count of repeats, got {times}")
        return self._append_all(list(self) * (times - 1))

    def forward(self, input: Any) -> Any:
        for module in self:
            input = module(input)
        return input


class ModuleList(_List):
    """A list of modules."""

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self._append_all(() if modules is None else modules)


class ParameterList(_OfParameters, _List):
    """A list of parameters. A plain tensor becomes one."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__()
        self._append_all(() if values is None else values)


class ModuleDict(_Dict):
    """Modules by name, in the order they were added."""

    def __init__(self, modules: Any = None) -> None:
        super().__init__()
        if modules is not None:
            self.update(modules)


class ParameterDict(_OfParameters, _Dict):
    """Parameters by name. A plain tensor becomes one."""

    def __init__(self, parameters: Any = None) -> None:
        super().__init__()
        if parameters is not None:
            self.update(parameters)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401

    def setdefault(self, key: str, default: Any = None) -> Any:
        if key not in self:
            self[key] = default
        return self[key]

    def popitem(self) -> tuple[str, Any]:
        if not self:
            raise KeyError("popitem: the ParameterDict is empty")
        return (key := next(reversed(self))), self.pop(key)

    def update(self, entries: Any) -> None:
        # PyTorch sorts a plain dict, and the order of parameters decides that of optimizer state.
        super().update(sorted(entries.items()) if type(entries) is dict else entries)

    def copy(self) -> ParameterDict:
        return ParameterDict(self.items())

    def fromkeys(self, keys: Iterable[str], default: Any = None) -> ParameterDict:
        return ParameterDict((key, default) for key in keys)

    def __reversed__(self) -> Iterator[str]:
        return reversed(list(self))

    def __or__(self, other: Any) -> ParameterDict:
        return self.copy().__ior__(other)

    def __ror__(self, other: Any) -> ParameterDict:
        return ParameterDict(other).__ior__(self)

    def __ior__(self, other: Any) -> Self:
        self.update(other)
        return self
