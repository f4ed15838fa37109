"""Layers that only rearrange their input."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradloom.nn.activations import FunctionLayer
from gradloom.nn.module import Module
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.layers.windows import Sizes

__all__ = [
    "ChannelShuffle", "Flatten", "Fold", "Identity", "PixelShuffle", "PixelUnshuffle", "Unflatten",
    "Unfold",
]  # fmt: skip


class Identity(Module):
    """Returns its input. It takes any arguments, so that it can stand in for another layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Module):
    """Merges the dimensions from `start_dim` to `end_dim`, both included."""

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim, self.end_dim = start_dim, end_dim

    def forward(self, input: Tensor) -> Tensor:
        return input.flatten(self.start_dim, self.end_dim)

    def extra_repr(self) -> str:
        return f"start_dim={self.start_dim}, end_dim={self.end_dim}"


class Unflatten(Module):
    """Splits `dim` into `unflattened_size`, of which one entry may be -1."""

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim, self.unflattened_size = dim, unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        return input.unflatten(self.dim, self.unflattened_size)

    def extra_repr(self) -> str:
        return f"dim={self.dim}, unflattened_size={self.unflattened_size}"


class PixelShuffle(FunctionLayer, function="pixel_shuffle"):
    """[..., C * r * r, H, W] to [..., C, H * r, W * r], for the factor `r`."""

    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = upscale_factor


class PixelUnshuffle(FunctionLayer, function="pixel_unshuffle"):
    """[..., C, H * r, W * r] to [..., C * r * r, H, W], for the factor `r`."""

    def __init__(self, downscale_factor: int) -> None:
        super().__init__()
        self.downscale_factor = downscale_factor


class ChannelShuffle(FunctionLayer, function="channel_shuffle"):
    """Interleaves the `groups` runs of channels of [N, C, ...]."""

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups


class Unfold(FunctionLayer, function="unfold"):
    """The sliding windows of an image, as columns: `F.unfold`."""

    def __init__(
        self, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
    ) -> None:
        super().__init__()
        self.kernel_size, self.dilation, self.padding = kernel_size, dilation, padding
        self.stride = stride


class Fold(FunctionLayer, function="fold"):
    """Columns added back into an image: `F.fold`."""

    def __init__(
        self,
        output_size: Sizes,
        kernel_size: Sizes,
        dilation: Sizes = 1,
        padding: Sizes = 0,
        stride: Sizes = 1,
    ) -> None:
        super().__init__()
        self.output_size, self.kernel_size, self.dilation = output_size, kernel_size, dilation
        self.padding, self.stride = padding, stride
