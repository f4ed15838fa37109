"""Where a difference would silently change a PyTorch program's result, tensors follow PyTorch.

This holds for the whole process, from the first `import torch`.
"""

from __future__ import annotations

import gradloom as gl
from gradloom.graph.device import Device
from gradloom.standin import accelerator, arrays, storage
from gradloom.tensor.core import method


def follow() -> None:
    Device._aliases["cuda"] = accelerator.device_for_cuda
    for module in (arrays, storage):
        for name, member in module.METHODS.items():
            method(member, name)
    # Libraries parse these.
    gl.dtype.__repr__ = lambda self: f"torch.{self.name}"  # type: ignore[method-assign]
    for kind in (gl.Size, gl.memory_format, gl.layout, type(gl.FloatTensor)):
        kind.__repr__ = _renamed(kind.__repr__)  # type: ignore[method-assign, assignment]


def _renamed(show: object) -> object:
    return lambda self: show(self).replace("gradloom.", "torch.", 1)  # type: ignore[operator]
