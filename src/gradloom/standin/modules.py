"""Builds the `torch` modules from the table."""

from __future__ import annotations

import importlib
import sys
from functools import partial
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from gradloom.standin import conventions
from gradloom.standin.lacking import lacking, listed
from gradloom.standin.table import MODULES, OPEN, SAME


def _sources(name: str) -> tuple[Any, ...] | None:
    return MODULES.get(name, MODULES.get(f"{name.rpartition('.')[0]}.*"))


def _is_open(name: str) -> bool:
    """Whether PyTorch's names in this module go unlisted, so that any is taken for one of them."""
    return name in OPEN or _sources(name) is None


def exists(name: str) -> bool:
    """Whether PyTorch has this module. Its parent has been imported."""
    parent, _, leaf = name.rpartition(".")
    return name in MODULES or _is_open(parent) or f"{leaf}/" in listed().get(parent, ())


def _names_in(source: Any) -> dict[str, Any]:
    if not isinstance(source, str):
        return source
    if not isinstance(module := resolve_name(source.rstrip("+")), ModuleType):
        return module
    if source.endswith("+"):
        names = [name for name in vars(module) if not name.startswith("__")]
        names = [name for name in names if _is_ours(getattr(module, name)) or name[0] != "_"]
    else:
        names = module.__all__
    found = {name: getattr(module, name) for name in names}
    return {name: each for name, each in found.items() if not isinstance(each, ModuleType)}


def _is_ours(value: Any) -> bool:
    return callable(value) and getattr(value, "__module__", "").startswith("gradloom")


def offered(module: str) -> dict[str, Any]:
    found = (_names_in(source) for source in _sources(module) or ())
    return {name: value for names in found for name, value in names.items()}


def fill(module: ModuleType) -> None:
    name = module.__name__
    if name == "torch":
        conventions.follow()
    if name in SAME:
        sys.modules[name] = importlib.import_module(*MODULES[name])
        return
    names = offered(name)
    # Importing a submodule sets its name here, so one that a function is named after goes first.
    for leaf in names:
        if not _is_open(name) and exists(f"{name}.{leaf}"):
            importlib.import_module(f"{name}.{leaf}")
    children = [path.rpartition(".")[2] for path in MODULES if path.rpartition(".")[0] == name]
    public = [each for each in (*names, *children) if each.isidentifier() and each[0] != "_"]
    vars(module).update(names, __all__=public, __getattr__=partial(_attribute, name))


def _attribute(module: str, name: str) -> Any:
    path, known = f"{module}.{name}", listed().get(module, ())
    if path in MODULES or f"{name}/" in known:
        return importlib.import_module(path)
    if name in known or (_is_open(module) and not name.startswith("__")):
        return lacking(path)
    raise AttributeError(f"module {module!r} has no attribute {name!r}")
