"""Gathers the `__all__` of each module in a package."""

import importlib
import pkgutil
from typing import Any


def gather(package: str, namespace: dict[str, Any]) -> list[str]:
    names = []
    for found in pkgutil.iter_modules(importlib.import_module(package).__path__):
        if not found.ispkg:
            module = importlib.import_module(f"{package}.{found.name}")
            if found.name not in ("functional", "init"):
                for name in getattr(module, "__all__", ()):
                    namespace[name] = getattr(module, name)
                    names.append(name)
    return names
