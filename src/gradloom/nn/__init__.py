"""Layers and losses."""

from gradloom._exports import gather

__all__ = gather("gradloom.nn", globals())


def __getattr__(name):
    import importlib

    if name == "utils":
        return importlib.import_module("gradloom.nn.utils")
    raise AttributeError(name)
