"""Padding layers. `padding` is one amount, or a pair for each dimension from the last backwards."""

from __future__ import annotations

from gradloom.nn import functional as F
from gradloom.nn.module import Module
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.layers.windows import Sizes
from gradloom.tensor.ops.views import integers

__all__ = [
    "CircularPad1d",
    "CircularPad2d",
    "CircularPad3d",
    "ConstantPad1d",
    "ConstantPad2d",
    "ConstantPad3d",
    "ReflectionPad1d",
    "ReflectionPad2d",
    "ReflectionPad3d",
    "ReplicationPad1d",
    "ReplicationPad2d",
    "ReplicationPad3d",
    "ZeroPad1d",
    "ZeroPad2d",
    "ZeroPad3d",
]


class _PadNd(Module):
    _rank: int
    _mode = "constant"
    value: float | None = None

    def __init__(self, padding: Sizes) -> None:
        super().__init__()
        amounts = integers(type(self).__name__, (padding,))
        self.padding = amounts if isinstance(padding, tuple | list) else amounts * 2 * self._rank

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode, self.value)

    def extra_repr(self) -> str:
        return str(self.padding)


class _ConstantPadNd(_PadNd):
    def __init__(self, padding: Sizes, value: float) -> None:
        super().__init__(padding)
        self.value = value

    def extra_repr(self) -> str:
        return f"padding={self.padding}, value={self.value}"


class ConstantPad1d(_ConstantPadNd):
    """Pads the last dimension with `value`."""

    _rank = 1


class ConstantPad2d(_ConstantPadNd):
    """Pads the last two dimensions with `value`."""

    _rank = 2


class ConstantPad3d(_ConstantPadNd):
    """Pads the last three dimensions with `value`."""

    _rank = 3


class _ZeroPadNd(_ConstantPadNd):
    def __init__(self, padding: Sizes) -> None:
        super().__init__(padding, 0.0)

    def extra_repr(self) -> str:
        return str(self.padding)


class ZeroPad1d(_ZeroPadNd, ConstantPad1d):
    """Pads the last dimension with zeros."""


class ZeroPad2d(_ZeroPadNd, ConstantPad2d):
    """Pads the last two dimensions with zeros."""


class ZeroPad3d(_ZeroPadNd, ConstantPad3d):
    """Pads the last three dimensions with zeros."""


class ReflectionPad1d(_PadNd):
    """Pads the last dimension with a mirror image that does not repeat the edge."""

    _rank, _mode = 1, "reflect"


class ReflectionPad2d(_PadNd):
    """Pads the last two dimensions with a mirror image that does not repeat the edge."""

    _rank, _mode = 2, "reflect"


class ReflectionPad3d(_PadNd):
    """Pads the last three dimensions with a mirror image that does not repeat the edge."""

    _rank, _mode = 3, "reflect"


class ReplicationPad1d(_PadNd):
    """Pads the last dimension with copies of the edge."""

    _rank, _mode = 1, "replicate"


class ReplicationPad2d(_PadNd):
    """Pads the last two dimensions with copies of the edge."""

    _rank, _mode = 2, "replicate"


class ReplicationPad3d(_PadNd):
    """Pads the last three dimensions with copies of the edge."""

    _rank, _mode = 3, "replicate"


class CircularPad1d(_PadNd):
    """Pads the last dimension with the opposite end."""

    _rank, _mode = 1, "circular"


class CircularPad2d(_PadNd):
    """Pads the last two dimensions with the opposite end."""

    _rank, _mode = 2, "circular"


class CircularPad3d(_PadNd):
    """Pads the last three dimensions with the opposite end."""

    _rank, _mode = 3, "circular"
