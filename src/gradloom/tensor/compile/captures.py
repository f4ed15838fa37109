"""Guards for what a function reaches by name: its variables and its arguments' attributes."""

from __future__ import annotations

import dis
import inspect
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from itertools import pairwise
from numbers import Number
from types import CellType, CodeType, FunctionType, MemberDescriptorType, ModuleType
from typing import Any

from gradloom.tensor.compile.trace import Trace, guard

_ABSENT = object()
_MAX_SEARCHED = 10_000
# What holds a name, how to speak of it, and how to read it from its holder.
_Name = tuple[Any, str, Callable[[Any], Any]]


def same(old: Any, new: Any) -> bool:
    """Whether a trace that saw `old` holds for `new`: one object, or equal plain values."""
    if old is new:
        return True
    if type(old) is not type(new):
        return False
    if isinstance(new, tuple):
        return len(old) == len(new) and all(map(same, old, new))
    return isinstance(new, int | float | str) and repr(old) == repr(new)


def guard_captures(function: Callable[..., Any], objects: list[Any]) -> list[Any]:
    """Trace again when a variable of `function` is rebound, or an attribute of an argument is.

    Returns all that they hold now, and the `objects` that were passed.
    """
    if isinstance(function, partial):
        given = [*objects, *function.args, *function.keywords.values()]
        return guard_captures(function.func, given)
    names: list[_Name] = []
    for each in objects:
        if not callable(each):
            held = [*getattr(each, "__dict__", ()), *getattr(type(each), "__slots__", ())]
            names += _attributes(each, [name for name in held if name[:1] != "_"])
    if inspect.ismethod(function):
        # Only those that the method reads, since others may count steps or hold logs.
        owner, function = function.__self__, function.__func__
        names += _attributes(owner, _read_from_self(type(owner), function))
    if isinstance(function := inspect.unwrap(function), FunctionType):
        names += _variables(function)
    return [*objects, *(_guarded(*name) for name in names)]


def guard_holders(trace: Trace, captured: list[Any]) -> None:
    """Trace again when a list, dict or object holds another tensor where `trace` found one.

    It looks into what was `captured` and the modules that have guards, and one level further.
    """
    used = {id(each.real) for each in trace.inputs if each.seen is each.real}
    owners = [owner for owner, *_ in trace.guards.values() if callable(owner)]
    holders = {id(each): _entries(each) for each in (*captured, *owners)}
    inner = [each for entries in holders.values() for _, each in _items(entries)]
    holders |= {id(each): each for each in inner if isinstance(each, list | dict)}
    for entries in holders.values():
        if held := [(key, each) for key, each in _items(entries) if id(each) in used]:
            guard(entries, "a tensor in a list, dict or object", partial(_still_holds, held))


def _entries(holder: Any) -> Any:
    return holder if isinstance(holder, list | dict) else getattr(holder, "__dict__", None)


def _items(entries: Any) -> list[tuple[Any, Any]]:
    """Without private names: the tables of a module have a guard of their own."""
    if not isinstance(entries, list | dict) or len(entries) > _MAX_SEARCHED:
        return []
    pairs = enumerate(entries) if isinstance(entries, list) else dict.items(entries)
    return [(key, each) for key, each in pairs if not (isinstance(key, str) and key[:1] == "_")]


def _still_holds(held: list[tuple[Any, Any]], entries: Any) -> bool:
    try:
        return all(entries[key] is each for key, each in held)
    except LookupError:
        return False


def _guarded(owner: Any, cause: str, read: Callable[[Any], Any]) -> Any:
    held = read(owner)
    guard(owner, cause, lambda owner: (now := read(owner)) is held or same(held, now))
    return held


def _instructions(code: CodeType) -> Iterator[dis.Instruction]:
    """Those of `code` and of the functions inside it, without the ones that only shuffle."""
    yield from (i for i in dis.get_instructions(code) if i.opname not in ("COPY", "EXTENDED_ARG"))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _instructions(constant)


def _attributes_of_first(code: CodeType) -> Iterator[str]:
    for load, access in pairwise(_instructions(code)):
        # One instruction may load two variables.
        loaded = load.argval[-1:] if isinstance(load.argval, tuple) else (load.argval,)
        if access.opname in ("LOAD_ATTR", "LOAD_METHOD") and loaded == code.co_varnames[:1]:
            yield access.argval


def _read_from_self(kind: type, method: Any) -> list[str]:
    """Each `self.name` in `method`, and in the methods and properties that it leads to."""
    names: dict[str, None] = {}
    functions = [method]
    for function in functions:
        function = function.fget if isinstance(function, property) else function
        if callable(function) and isinstance(function := inspect.unwrap(function), FunctionType):
            for name in _attributes_of_first(function.__code__):
                if name not in names:
                    names[name] = None
                    functions.append(inspect.getattr_static(kind, name, None))
    return list(names)


def _attributes(owner: Any, names: Iterable[str]) -> Iterator[_Name]:
    for name in names:
        found = inspect.getattr_static(owner, name, _ABSENT)
        computed = hasattr(found, "__get__") and not isinstance(found, MemberDescriptorType)
        if found is not _ABSENT and (not computed or name in getattr(owner, "__dict__", ())):
            cause = f"the attribute {name!r} of {type(owner).__name__}"
            yield owner, cause, partial(_attribute, name)


def _attribute(name: str, owner: Any) -> Any:
    return getattr(owner, name, _ABSENT)


def _global(name: str, namespace: dict[str, Any]) -> Any:
    return namespace.get(name, _ABSENT)


def _contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _ABSENT


def _variables(function: FunctionType) -> Iterator[_Name]:
    code = function.__code__
    variables: dict[str, tuple[Any, Callable[[Any], Any]]] = {
        step.argval: (function.__globals__, partial(_global, step.argval))
        for step in _instructions(code)
        if step.opname == "LOAD_GLOBAL"
    }
    for name, cell in zip(code.co_freevars, function.__closure__ or ()):
        variables[name] = cell, _contents
    for name, (owner, read) in variables.items():
        # A closed-over number is a constant of the trace.
        if (value := read(owner)) is not _ABSENT and not isinstance(value, Number | ModuleType):
            yield owner, f"the variable {name!r}", read
