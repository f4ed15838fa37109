"""Where a difference would silently change a PyTorch program's result, tensors follow PyTorch.

This holds for the whole process, from the first `import torch`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import gradloom as gl
from gradloom import nn
from gradloom.graph.device import Device
from gradloom.nn import containers
from gradloom.standin import accelerator, arrays, storage
from gradloom.tensor.core import method
from gradloom.tensor.ops.layers import conventions as layers
from gradloom.tensor.ops.tensor_classes import TENSOR_CLASSES

# These once had no underscore at the end, and PyTorch still answers to that.
_INITIALISERS = (
    *("uniform", "normal", "constant", "eye", "dirac", "xavier_uniform", "xavier_normal"),
    *("kaiming_uniform", "kaiming_normal", "orthogonal", "sparse"),
)


def follow() -> None:
    Device._aliases["cuda"] = accelerator.device_for_cuda
    for name, member in (arrays.METHODS | storage.METHODS).items():
        method(member, name)
    method(_reversed, "__reversed__")
    for name in _INITIALISERS:
        setattr(nn.init, name, getattr(nn.init, f"{name}_"))
    for owner, name, value in (
        (containers._List, "_slices_keep_class", True),
        (nn.Module, "_assign_keeps_ties", False),
        (gl.optim.Optimizer, "_adopts_groups", True),
        (gl.autocast, "_covers_all_devices", False),
        (layers, "nan_without_targets", True),
        (layers, "encoder_zeroes_padding", True),
        (layers, "attention_skips_out_proj", True),
        (nn.Module, "__copy__", _sharing_members),
    ):
        setattr(owner, name, value)
    # PyTorch has neither, and programs ask `hasattr(self, "weights")` about members of their own.
    del nn.Module.weights, nn.Module.biases
    for tensor_class in TENSOR_CLASSES.values():
        tensor_class.device = "cpu"
    # Libraries parse these.
    for kind in (gl.dtype, gl.Size, gl.memory_format, gl.layout, type(gl.FloatTensor)):
        for name in {"__repr__", "__str__"} & {*vars(kind)}:
            setattr(kind, name, _renamed(vars(kind)[name]))


def _reversed(self: gl.Tensor) -> gl.Tensor:
    return self.flip(0) if self.ndim else self


def _sharing_members(module: nn.Module) -> nn.Module:
    twin = object.__new__(type(module))
    vars(twin).update(vars(module))
    return twin


def _renamed(show: Callable[[Any], str]) -> Any:
    return lambda self: show(self).replace("gradloom.", "torch.", 1)
