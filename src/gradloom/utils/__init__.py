"""Tools under PyTorch's import paths. Each module is imported when it is first used."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    if name in ("checkpoint", "data", "tensorboard"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
