"""Convolutional layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.graph.spec import Shape, ShapeError
from gradloom.kernels.windows import Window
from gradloom.nn import functional as F
from gradloom.nn.linear import reset_uniformly
from gradloom.nn.module import Module
from gradloom.nn.parameter import new_parameter
from gradloom.nn.sizes import reversed_and_repeated
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.layers import convolution
from gradloom.tensor.ops.layers.windows import Sizes, per_axis

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


class _ConvNd(Module):
    """Weight and bias start uniform within `1 / sqrt(weight[0].numel())` of zero."""

    _function: Callable[..., Tensor]

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Shape,
        stride: Shape,
        padding: Any,
        dilation: Shape,
        transposed: bool,
        output_padding: Shape,
        groups: int,
        bias: bool,
        padding_mode: str,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        name = type(self).__name__
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: expected a positive group count that divides {in_channels} input and "
                f"{out_channels} output channels, got {groups}"
            )
        modes = ("zeros",) if transposed else ("zeros", "reflect", "replicate", "circular")
        if padding_mode not in modes:
            raise ValueError(f"{name}: expected a padding_mode in {modes}, got {padding_mode!r}")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size, self.stride, self.dilation = kernel_size, stride, dilation
        self.padding, self.output_padding = padding, output_padding
        self.padding_mode, self.transposed = padding_mode, transposed
        if isinstance(padding, str):
            pairs = convolution.padding_pairs(name, padding, kernel_size, stride, dilation)
            amounts: Sequence[int] = [amount for pair in pairs[::-1] for amount in pair]
        else:
            amounts = reversed_and_repeated(padding, 2)
        self._reversed_padding_repeated_twice = amounts
        leading, other = (out_channels, in_channels)[:: -1 if self.transposed else 1]
        shape = leading, other // groups, *self.kernel_size
        self.weight = new_parameter(name, shape, device, dtype)
        self.register_parameter(
            "bias", new_parameter(name, (out_channels,), device, dtype) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_uniformly(self.weight, self.bias, math.prod(self.weight.shape[1:]))

    def extra_repr(self) -> str:
        zeros, ones = (0,) * len(self.kernel_size), (1,) * len(self.kernel_size)
        defaults = {"padding": zeros, "dilation": ones, "output_padding": zeros, "groups": 1}
        shown = [name for name, value in defaults.items() if getattr(self, name) != value]
        parts = [f"{name}={getattr(self, name)}" for name in ("kernel_size", "stride", *shown)]
        parts += ["bias=False"] * (self.bias is None)
        parts += [f"padding_mode={self.padding_mode}"] * (self.padding_mode != "zeros")
        return ", ".join([str(self.in_channels), str(self.out_channels), *parts])


def _geometry(layer: Any, kernel: Sizes, stride: Sizes, padding: Any, dilation: Sizes) -> Any:
    """Each with a number for every axis of `layer`. Padding may be a word."""
    name, rank = type(layer).__name__, layer._rank
    return (
        per_axis(name, "kernel_size", kernel, rank),
        per_axis(name, "stride", stride, rank),
        padding if isinstance(padding, str) else per_axis(name, "padding", padding, rank, 0),
        per_axis(name, "dilation", dilation, rank),
    )


class _Conv(_ConvNd):
    _rank: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        geometry: Any = _geometry(self, kernel_size, stride, padding, dilation)
        options: Any = False, (0,) * self._rank, groups, bias, padding_mode, device, dtype
        super().__init__(in_channels, out_channels, *geometry, *options)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = (
                F.pad(input, self._reversed_padding_repeated_twice, self.padding_mode),
                0,
            )
        return self._function(input, weight, bias, self.stride, padding, self.dilation, self.groups)


class Conv1d(_Conv):
    """`F.conv1d` on `[batch, in_channels, length]` with a learned weight and bias."""

    _rank, _function = 1, staticmethod(F.conv1d)


class Conv2d(_Conv):
    """`F.conv2d` on `[batch, in_channels, height, width]` with a learned weight and bias."""

    _rank, _function = 2, staticmethod(F.conv2d)


class Conv3d(_Conv):
    """`F.conv3d` on `[batch, in_channels, depth, height, width]` with a learned weight and bias."""

    _rank, _function = 3, staticmethod(F.conv3d)


class _ConvTransposeNd(_ConvNd):
    def _output_padding(
        self,
        input: Tensor,
        output_size: Sequence[int] | None,
        stride: Sequence[int],
        padding: Sequence[int],
        kernel_size: Sequence[int],
        num_spatial_dims: int,
        dilation: Sequence[int] | None = None,
    ) -> Sequence[int]:
        """The output padding that gives `output_size`, or the layer's own if that is None."""
        if output_size is None:
            return self.output_padding
        rank = num_spatial_dims
        windows = map(Window, kernel_size, stride, padding, dilation or [1] * rank)
        least = [window.covers(size) for window, size in zip(windows, input.shape[-rank:])]
        extra = [size - low for size, low in zip(output_size[-rank:], least)]
        if len(output_size) not in (rank, input.ndim) or not all(
            0 <= each < step for each, step in zip(extra, stride)
        ):
            most = [low + step - 1 for low, step in zip(least, stride)]
            raise ShapeError(
                f"{type(self).__name__}: expected an output_size from {least} to {most}, "
                f"got {list(output_size)}"
            )
        return extra


class _ConvTranspose(_ConvTransposeNd):
    _rank: int

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Sizes,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Sizes = 1,
        padding_mode: str = "zeros",
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        name = type(self).__name__
        padding = per_axis(name, "padding", padding, self._rank, 0)
        extra = per_axis(name, "output_padding", output_padding, self._rank, 0)
        geometry: Any = _geometry(self, kernel_size, stride, padding, dilation)
        options: Any = True, extra, groups, bias, padding_mode, device, dtype
        super().__init__(in_channels, out_channels, *geometry, *options)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size`, if given, takes the place of `output_padding`."""
        windows = self.stride, self.padding, self.kernel_size, self._rank, self.dilation
        extra = self._output_padding(input, output_size, *windows)
        geometry = self.stride, self.padding, extra, self.groups, self.dilation
        return self._function(input, self.weight, self.bias, *geometry)


class ConvTranspose1d(_ConvTranspose):
    """`F.conv_transpose1d` with a learned weight and bias."""

    _rank, _function = 1, staticmethod(F.conv_transpose1d)


class ConvTranspose2d(_ConvTranspose):
    """`F.conv_transpose2d` with a learned weight and bias."""

    _rank, _function = 2, staticmethod(F.conv_transpose2d)


class ConvTranspose3d(_ConvTranspose):
    """`F.conv_transpose3d` with a learned weight and bias."""

    _rank, _function = 3, staticmethod(F.conv_transpose3d)
