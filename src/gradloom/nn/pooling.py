"""Pooling layers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradloom.nn.module import Module
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.layers import pooling
from gradloom.tensor.ops.layers.pooling import OutputSize
from gradloom.tensor.ops.layers.windows import Sizes

__all__ = [
    "AdaptiveAvgPool1d",
    "AdaptiveAvgPool2d",
    "AdaptiveAvgPool3d",
    "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d",
    "AdaptiveMaxPool3d",
    "AvgPool1d",
    "AvgPool2d",
    "AvgPool3d",
    "MaxPool1d",
    "MaxPool2d",
    "MaxPool3d",
]


class _Pool(Module):
    """Calls its function with the attributes that are its options, and shows the first few."""

    _function: Callable[..., Any]
    _options: tuple[str, ...]
    _shown: int

    def forward(self, input: Tensor) -> Any:
        return self._function(input, *(getattr(self, name) for name in self._options))

    def extra_repr(self) -> str:
        return ", ".join(f"{name}={getattr(self, name)}" for name in self._options[: self._shown])


class _MaxPoolNd(_Pool):
    _options = ("kernel_size", "stride", "padding", "dilation", "ceil_mode", "return_indices")
    _shown = 5

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        dilation: Sizes = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.dilation = padding, dilation
        self.return_indices, self.ceil_mode = return_indices, ceil_mode


class _AvgPoolNd(_Pool):
    _options = (
        "kernel_size",
        "stride",
        "padding",
        "ceil_mode",
        "count_include_pad",
        "divisor_override",
    )
    _shown = 3

    def __init__(
        self,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        padding: Sizes = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.stride = kernel_size, kernel_size if stride is None else stride
        self.padding, self.ceil_mode = padding, ceil_mode
        self.count_include_pad, self.divisor_override = count_include_pad, divisor_override


class _AdaptiveMaxPoolNd(_Pool):
    _options, _shown = ("output_size", "return_indices"), 1

    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__()
        self.output_size, self.return_indices = output_size, return_indices


class _AdaptiveAvgPoolNd(_Pool):
    _options, _shown = ("output_size",), 1

    def __init__(self, output_size: OutputSize) -> None:
        super().__init__()
        self.output_size = output_size


class MaxPool1d(_MaxPoolNd):
    """The largest element of each window: `F.max_pool1d`."""

    _function = staticmethod(pooling.max_pool1d)


class MaxPool2d(_MaxPoolNd):
    """The largest element of each window: `F.max_pool2d`."""

    _function = staticmethod(pooling.max_pool2d)


class MaxPool3d(_MaxPoolNd):
    """The largest element of each window: `F.max_pool3d`."""

    _function = staticmethod(pooling.max_pool3d)


class AvgPool1d(_AvgPoolNd):
    """The mean of each window: `F.avg_pool1d`."""

    _function = staticmethod(pooling.avg_pool1d)


class AvgPool2d(_AvgPoolNd):
    """The mean of each window: `F.avg_pool2d`."""

    _function = staticmethod(pooling.avg_pool2d)


class AvgPool3d(_AvgPoolNd):
    """The mean of each window: `F.avg_pool3d`."""

    _function = staticmethod(pooling.avg_pool3d)


class AdaptiveMaxPool1d(_AdaptiveMaxPoolNd):
    """Max pooling to a given size: `F.adaptive_max_pool1d`."""

    _function = staticmethod(pooling.adaptive_max_pool1d)


class AdaptiveMaxPool2d(_AdaptiveMaxPoolNd):
    """Max pooling to a given size: `F.adaptive_max_pool2d`."""

    _function = staticmethod(pooling.adaptive_max_pool2d)


class AdaptiveMaxPool3d(_AdaptiveMaxPoolNd):
    """Max pooling to a given size: `F.adaptive_max_pool3d`."""

    _function = staticmethod(pooling.adaptive_max_pool3d)


class AdaptiveAvgPool1d(_AdaptiveAvgPoolNd):
    """Average pooling to a given size: `F.adaptive_avg_pool1d`."""

    _function = staticmethod(pooling.adaptive_avg_pool1d)


class AdaptiveAvgPool2d(_AdaptiveAvgPoolNd):
    """Average pooling to a given size: `F.adaptive_avg_pool2d`."""

    _function = staticmethod(pooling.adaptive_avg_pool2d)


class AdaptiveAvgPool3d(_AdaptiveAvgPoolNd):
    """Average pooling to a given size: `F.adaptive_avg_pool3d`."""

    _function = staticmethod(pooling.adaptive_avg_pool3d)
