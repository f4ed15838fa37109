"""Layers that leave out their first argument, the size of the input, and learn it when called."""

from __future__ import annotations

from inspect import signature
from typing import Any

from gradloom.graph.device import Device
from gradloom.nn import convolution, norms
from gradloom.nn.linear import Linear
from gradloom.nn.uninitialized import (
    LazyModuleMixin,
    UninitializedBuffer,
    UninitializedParameter,
    is_lazy,
)
from gradloom.tensor.core import Tensor, require_tensor

__all__ = [
    "LazyBatchNorm1d", "LazyBatchNorm2d", "LazyBatchNorm3d", "LazyConv1d", "LazyConv2d",
    "LazyConv3d", "LazyConvTranspose1d", "LazyConvTranspose2d", "LazyConvTranspose3d",
    "LazyInstanceNorm1d", "LazyInstanceNorm2d", "LazyInstanceNorm3d", "LazyLinear",
]  # fmt: skip


class _LazyLayer(LazyModuleMixin):
    """Built for a size of 0. The real size goes to a twin on the meta device, for its shapes."""

    # The attribute that holds the size, and the axis of a batch that it is read from.
    _size_name: str
    _size_axis: int

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(0, *args, **kwargs)
        self._arguments = args, kwargs
        for name, x in (self._parameters | self._buffers).items():
            if x is not None and x.ndim:
                kind = UninitializedParameter if name in self._parameters else UninitializedBuffer
                setattr(self, name, kind(x.requires_grad, x.device, x.dtype))

    def reset_parameters(self: Any) -> None:
        if hasattr(self, "_arguments") and not self.has_uninitialized_params():
            super().reset_parameters()  # type: ignore[misc]

    def initialize_parameters(self: Any, input: Tensor, *_: Any, **__: Any) -> None:
        require_tensor(type(self).__name__, input)
        size, (args, kwargs) = input.shape[self._size_axis], self._arguments
        if self.has_uninitialized_params():
            with Device("meta"):
                twin = self.cls_to_become(size, *args, **kwargs)
            for name, x in (self._parameters | self._buffers).items():
                if is_lazy(x):
                    x.materialize(getattr(twin, name).shape)
            self.reset_parameters()
        setattr(self, self._size_name, size)
        del self._arguments


def _lazy(layer: type, size_name: str, axis: int, **defaults: Any) -> Any:
    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        # A default of the lazy form holds unless the argument is given, by name or by position.
        given = list(signature(layer).parameters)[1 : 1 + len(args)]
        left = {name: value for name, value in defaults.items() if name not in given}
        _LazyLayer.__init__(self, *args, **(left | kwargs))

    members = {"__init__": __init__, "__doc__": f"`{layer.__name__}` without `{size_name}`."}
    members |= {"cls_to_become": layer, "_size_name": size_name, "_size_axis": axis}
    return type(f"Lazy{layer.__name__}", (_LazyLayer, layer), members)


LazyLinear = _lazy(Linear, "in_features", -1)
LazyConv1d = _lazy(convolution.Conv1d, "in_channels", -2)
LazyConv2d = _lazy(convolution.Conv2d, "in_channels", -3)
LazyConv3d = _lazy(convolution.Conv3d, "in_channels", -4)
LazyConvTranspose1d = _lazy(convolution.ConvTranspose1d, "in_channels", -2)
LazyConvTranspose2d = _lazy(convolution.ConvTranspose2d, "in_channels", -3)
LazyConvTranspose3d = _lazy(convolution.ConvTranspose3d, "in_channels", -4)
LazyBatchNorm1d = _lazy(norms.BatchNorm1d, "num_features", 1)
LazyBatchNorm2d = _lazy(norms.BatchNorm2d, "num_features", 1)
LazyBatchNorm3d = _lazy(norms.BatchNorm3d, "num_features", 1)
_WITH_STATE = {"affine": True, "track_running_stats": True}
LazyInstanceNorm1d = _lazy(norms.InstanceNorm1d, "num_features", -2, **_WITH_STATE)
LazyInstanceNorm2d = _lazy(norms.InstanceNorm2d, "num_features", -3, **_WITH_STATE)
LazyInstanceNorm3d = _lazy(norms.InstanceNorm3d, "num_features", -4, **_WITH_STATE)
