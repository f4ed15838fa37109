"""Pooling layers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradloom.nn import functional as F
from gradloom.nn.module import Module
from gradloom.nn.sizes import single, tuple_maker
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.layers.pooling import OutputSize
from gradloom.tensor.ops.layers.pooling_variants import Ratios
from gradloom.tensor.ops.layers.windows import Sizes

__all__ = [
    "AdaptiveAvgPool1d", "AdaptiveAvgPool2d", "AdaptiveAvgPool3d", "AdaptiveMaxPool1d",
    "AdaptiveMaxPool2d", "AdaptiveMaxPool3d", "AvgPool1d", "AvgPool2d", "AvgPool3d",
    "FractionalMaxPool2d", "FractionalMaxPool3d", "LPPool1d", "LPPool2d", "LPPool3d", "MaxPool1d",
    "MaxPool2d", "MaxPool3d", "MaxUnpool1d", "MaxUnpool2d", "MaxUnpool3d",
]  # fmt: skip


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
    divisor_override: int | None = None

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


class _LPPoolNd(_Pool):
    _options, _shown = ("norm_type", "kernel_size", "stride", "ceil_mode"), 4

    def __init__(
        self,
        norm_type: float,
        kernel_size: Sizes,
        stride: Sizes | None = None,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.norm_type, self.kernel_size = norm_type, kernel_size
        self.stride, self.ceil_mode = stride, ceil_mode


class _FractionalMaxPoolNd(_Pool):
    _options = ("kernel_size", "output_size", "output_ratio", "return_indices", "_random_samples")
    _shown = 0
    _rank: int

    def __init__(
        self,
        kernel_size: Sizes,
        output_size: Sizes | None = None,
        output_ratio: Ratios | None = None,
        return_indices: bool = False,
        _random_samples: Tensor | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size, self.output_size, self.output_ratio = (
            None if each is None else tuple_maker(self._rank)(each)
            for each in (kernel_size, output_size, output_ratio)
        )
        if (output_size is None) == (output_ratio is None) or not all(
            0 < ratio < 1 for ratio in self.output_ratio or ()
        ):
            raise ValueError(
                f"{type(self).__name__}: expected either an output_size or an output_ratio between "
                f"0 and 1, got {output_size} and {output_ratio}"
            )
        self.return_indices = return_indices
        self.register_buffer("_random_samples", _random_samples)


class _MaxUnpoolNd(_Pool):
    _options, _shown = ("kernel_size", "stride", "padding"), 3
    _rank: int

    def __init__(self, kernel_size: Sizes, stride: Sizes | None = None, padding: Sizes = 0) -> None:
        super().__init__()
        sizes = kernel_size, kernel_size if stride is None else stride, padding
        self.kernel_size, self.stride, self.padding = map(tuple_maker(self._rank), sizes)

    def forward(  # type: ignore[override]
        self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None
    ) -> Tensor:
        sizes = self.kernel_size, self.stride, self.padding, output_size
        return self._function(input, indices, *sizes)


class MaxPool1d(_MaxPoolNd):
    """The largest element of each window: `F.max_pool1d`."""

    _function = staticmethod(F.max_pool1d)


class MaxPool2d(_MaxPoolNd):
    """The largest element of each window: `F.max_pool2d`."""

    _function = staticmethod(F.max_pool2d)


class MaxPool3d(_MaxPoolNd):
    """The largest element of each window: `F.max_pool3d`."""

    _function = staticmethod(F.max_pool3d)


class AvgPool1d(_AvgPoolNd):
    """The mean of each window: `F.avg_pool1d`."""

    _function = staticmethod(F.avg_pool1d)

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        sizes = self.kernel_size, self.stride, self.padding
        self.kernel_size, self.stride, self.padding = map(single, sizes)


class AvgPool2d(_AvgPoolNd):
    """The mean of each window: `F.avg_pool2d`."""

    _function = staticmethod(F.avg_pool2d)


class AvgPool3d(_AvgPoolNd):
    """The mean of each window: `F.avg_pool3d`."""

    _function = staticmethod(F.avg_pool3d)


class AdaptiveMaxPool1d(_AdaptiveMaxPoolNd):
    """Max pooling to a given size: `F.adaptive_max_pool1d`."""

    _function = staticmethod(F.adaptive_max_pool1d)


class AdaptiveMaxPool2d(_AdaptiveMaxPoolNd):
    """Max pooling to a given size: `F.adaptive_max_pool2d`."""

    _function = staticmethod(F.adaptive_max_pool2d)


class AdaptiveMaxPool3d(_AdaptiveMaxPoolNd):
    """Max pooling to a given size: `F.adaptive_max_pool3d`."""

    _function = staticmethod(F.adaptive_max_pool3d)


class AdaptiveAvgPool1d(_AdaptiveAvgPoolNd):
    """Average pooling to a given size: `F.adaptive_avg_pool1d`."""

    _function = staticmethod(F.adaptive_avg_pool1d)


class AdaptiveAvgPool2d(_AdaptiveAvgPoolNd):
    """Average pooling to a given size: `F.adaptive_avg_pool2d`."""

    _function = staticmethod(F.adaptive_avg_pool2d)


class AdaptiveAvgPool3d(_AdaptiveAvgPoolNd):
    """Average pooling to a given size: `F.adaptive_avg_pool3d`."""

    _function = staticmethod(F.adaptive_avg_pool3d)


class LPPool1d(_LPPoolNd):
    """The power sum of each window: `F.lp_pool1d`."""

    _function = staticmethod(F.lp_pool1d)


class LPPool2d(_LPPoolNd):
    """The power sum of each window: `F.lp_pool2d`."""

    _function = staticmethod(F.lp_pool2d)


class LPPool3d(_LPPoolNd):
    """The power sum of each window: `F.lp_pool3d`."""

    _function = staticmethod(F.lp_pool3d)


class FractionalMaxPool2d(_FractionalMaxPoolNd):
    """Max pooling at randomly uneven strides: `F.fractional_max_pool2d`."""

    _rank, _function = 2, staticmethod(F.fractional_max_pool2d)


class FractionalMaxPool3d(_FractionalMaxPoolNd):
    """Max pooling at randomly uneven strides: `F.fractional_max_pool3d`."""

    _rank, _function = 3, staticmethod(F.fractional_max_pool3d)


class MaxUnpool1d(_MaxUnpoolNd):
    """Puts maxima back where they were found: `F.max_unpool1d`."""

    _rank, _function = 1, staticmethod(F.max_unpool1d)


class MaxUnpool2d(_MaxUnpoolNd):
    """Puts maxima back where they were found: `F.max_unpool2d`."""

    _rank, _function = 2, staticmethod(F.max_unpool2d)


class MaxUnpool3d(_MaxUnpoolNd):
    """Puts maxima back where they were found: `F.max_unpool3d`."""

    _rank, _function = 3, staticmethod(F.max_unpool3d)
