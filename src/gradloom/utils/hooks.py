"""The handle that registering a hook returns."""

from gradloom.tensor.autograd.handles import RemovableHandle

__all__ = ["RemovableHandle"]
