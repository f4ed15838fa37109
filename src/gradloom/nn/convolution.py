"""Convolutional layers."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.graph.spec import Shape, ShapeError
from gradloom.kernels.windows import Window
from gradloom.nn import init
from gradloom.nn.module import Module
from gradloom.nn.parameter import new_parameter
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.layers import convolution
from gradloom.tensor.ops.layers.padding import pad
from gradloom.tensor.ops.layers.windows import Sizes, per_axis

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


class _ConvNd(Module):
    """Weight and bias start uniform within `1 / sqrt(weight[0].numel())` of zero."""

    _rank: int
    _function: Callable[..., Tensor]
    transposed = False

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
        super().__init__()
        name, rank = type(self).__name__, self._rank
        if groups < 1 or in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{name}: expected a positive group count that divides {in_channels} input and "
                f"{out_channels} output channels, got {groups}"
            )
        modes = ("zeros",) if self.transposed else ("zeros", "reflect", "replicate", "circular")
        if padding_mode not in modes:
            raise ValueError(f"{name}: expected a padding_mode in {modes}, got {padding_mode!r}")
        self.in_channels, self.out_channels, self.groups = in_channels, out_channels, groups
        self.kernel_size = per_axis(name, "kernel_size", kernel_size, rank)
        self.stride = per_axis(name, "stride", stride, rank)
        self.dilation = per_axis(name, "dilation", dilation, rank)
        self.padding: Any = padding
        if self.transposed or not isinstance(padding, str):
            self.padding = per_axis(name, "padding", padding, rank, 0)  # type: ignore[arg-type]
        self.padding_mode, self.output_padding = padding_mode, (0,) * rank
        self._padding_amounts()
        leading, other = (out_channels, in_channels)[:: -1 if self.transposed else 1]
        shape = leading, other // groups, *self.kernel_size
        self.weight = new_parameter(name, shape, device, dtype)
        self.register_parameter(
            "bias", new_parameter(name, (out_channels,), device, dtype) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        fan_in = math.prod(self.weight.shape[1:])
        bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)

    def _padding_amounts(self) -> list[int]:
        """In the order that `pad` takes them."""
        geometry = self.padding, self.kernel_size, self.stride, self.dilation
        pairs = convolution.padding_pairs(type(self).__name__, *geometry)
        return [amount for pair in reversed(pairs) for amount in pair]

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        padding = self.padding
        if self.padding_mode != "zeros":
            input, padding = pad(input, self._padding_amounts(), self.padding_mode), 0
        return self._function(input, weight, bias, self.stride, padding, self.dilation, self.groups)

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._rank, (1,) * self._rank
        defaults = {"padding": zeros, "dilation": ones, "output_padding": zeros, "groups": 1}
        shown = [name for name, value in defaults.items() if getattr(self, name) != value]
        parts = [f"{name}={getattr(self, name)}" for name in ("kernel_size", "stride", *shown)]
        parts += ["bias=False"] * (self.bias is None)
        parts += [f"padding_mode={self.padding_mode}"] * (self.padding_mode != "zeros")
        return ", ".join([str(self.in_channels), str(self.out_channels), *parts])


class Conv1d(_ConvNd):
    """`F.conv1d` on `[batch, in_channels, length]` with a learned weight and bias."""

    _rank, _function = 1, staticmethod(convolution.conv1d)


class Conv2d(_ConvNd):
    """`F.conv2d` on `[batch, in_channels, height, width]` with a learned weight and bias."""

    _rank, _function = 2, staticmethod(convolution.conv2d)


class Conv3d(_ConvNd):
    """`F.conv3d` on `[batch, in_channels, depth, height, width]` with a learned weight and bias."""

    _rank, _function = 3, staticmethod(convolution.conv3d)


class _ConvTransposeNd(_ConvNd):
    transposed = True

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
        geometry = kernel_size, stride, padding, dilation, groups
        super().__init__(in_channels, out_channels, *geometry, bias, padding_mode, device, dtype)
        name = type(self).__name__
        self.output_padding = per_axis(name, "output_padding", output_padding, self._rank, 0)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size`, if given, takes the place of `output_padding`."""
        extra = self.output_padding if output_size is None else self._reach(input, output_size)
        geometry = self.stride, self.padding, extra, self.groups, self.dilation
        return self._function(input, self.weight, self.bias, *geometry)

    def _reach(self, input: Tensor, output_size: Sequence[int]) -> Shape:
        """The output padding that gives `output_size`."""
        windows = map(Window, self.kernel_size, self.stride, self.padding, self.dilation)
        least = [window.covers(size) for window, size in zip(windows, input.shape[-self._rank :])]
        extra = tuple(size - low for size, low in zip(output_size[-self._rank :], least))
        if len(output_size) not in (self._rank, input.ndim) or not all(
            0 <= each < stride for each, stride in zip(extra, self.stride)
        ):
            most = [low + stride - 1 for low, stride in zip(least, self.stride)]
            raise ShapeError(
                f"{type(self).__name__}: expected an output_size from {least} to {most}, "
                f"got {list(output_size)}"
            )
        return extra


class ConvTranspose1d(_ConvTransposeNd):
    """`F.conv_transpose1d` with a learned weight and bias."""

    _rank, _function = 1, staticmethod(convolution.conv_transpose1d)


class ConvTranspose2d(_ConvTransposeNd):
    """`F.conv_transpose2d` with a learned weight and bias."""

    _rank, _function = 2, staticmethod(convolution.conv_transpose2d)


class ConvTranspose3d(_ConvTransposeNd):
    """`F.conv_transpose3d` with a learned weight and bias."""

    _rank, _function = 3, staticmethod(convolution.conv_transpose3d)
