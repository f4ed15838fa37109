"""Normalisation layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradloom.graph.dtypes import DType, int64
from gradloom.graph.spec import Shape, ShapeError
from gradloom.nn import init
from gradloom.nn.module import Module
from gradloom.nn.parameter import new_parameter
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.ops.creation import ones, zeros
from gradloom.tensor.ops.layers import norms
from gradloom.tensor.ops.views import integers

__all__ = [
    "BatchNorm1d",
    "BatchNorm2d",
    "BatchNorm3d",
    "GroupNorm",
    "InstanceNorm1d",
    "InstanceNorm2d",
    "InstanceNorm3d",
    "LayerNorm",
    "RMSNorm",
]


class _Norm(Module):
    """A weight that starts at 1 and a bias that starts at 0, each of them optional."""

    def __init__(
        self, shape: Shape, weight: bool, bias: bool, device: Any, dtype: DType | None
    ) -> None:
        super().__init__()
        for name, wanted in (("weight", weight), ("bias", weight and bias)):
            parameter = new_parameter(type(self).__name__, shape, device, dtype) if wanted else None
            self.register_parameter(name, parameter)
        _Norm.reset_parameters(self)

    def reset_parameters(self) -> None:
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class GroupNorm(_Norm):
    """Normalises each sample of `[N, num_channels, ...]` over each group of its channels."""

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: Any = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        if num_groups <= 0 or num_channels % num_groups:
            raise ValueError(
                "GroupNorm: expected a positive number of groups that divides the "
                f"{num_channels} channels, got {num_groups}"
            )
        super().__init__((num_channels,), affine, bias, device, dtype)
        self.num_groups, self.num_channels = num_groups, num_channels
        self.eps, self.affine = eps, affine

    def forward(self, input: Tensor) -> Tensor:
        return norms.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return (
            f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}, "
            f"bias={self.bias is not None}"
        )


class LayerNorm(_Norm):
    """Normalises `[..., *normalized_shape]` over its last dimensions."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        shape = integers("LayerNorm", (normalized_shape,))
        super().__init__(shape, elementwise_affine, bias, device, dtype)
        self.normalized_shape, self.eps, self.elementwise_affine = shape, eps, elementwise_affine

    def forward(self, input: Tensor) -> Tensor:
        return norms.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return (
            f"{self.normalized_shape}, eps={self.eps}, "
            f"elementwise_affine={self.elementwise_affine}, bias={self.bias is not None}"
        )


class RMSNorm(_Norm):
    """Divides `[..., *normalized_shape]` by the root mean square of its last dimensions."""

    def __init__(
        self,
        normalized_shape: int | Sequence[int],
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        shape = integers("RMSNorm", (normalized_shape,))
        super().__init__(shape, elementwise_affine, False, device, dtype)
        self.normalized_shape, self.eps, self.elementwise_affine = shape, eps, elementwise_affine

    def forward(self, x: Tensor) -> Tensor:
        return norms.rms_norm(x, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        affine = self.elementwise_affine
        return f"{self.normalized_shape}, eps={self.eps}, elementwise_affine={affine}"


class _ChannelNorm(_Norm):
    """A norm for each channel, which may keep running statistics for evaluation."""

    _ranks: tuple[int, ...]

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: Any = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__((num_features,), affine, bias, device, dtype)
        self.num_features, self.eps, self.momentum = num_features, eps, momentum
        self.affine, self.track_running_stats = affine, track_running_stats
        buffers = {
            "running_mean": zeros(num_features, dtype=dtype, device=device),
            "running_var": ones(num_features, dtype=dtype, device=device),
            "num_batches_tracked": zeros((), dtype=int64, device=device),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer if track_running_stats else None)

    def reset_running_stats(self) -> None:
        if self.track_running_stats:
            self.running_mean.zero_()
            self.running_var.fill_(1)
            self.num_batches_tracked.zero_()

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        super().reset_parameters()

    def _check(self, input: Tensor) -> None:
        name = type(self).__name__
        require_tensor(name, input)
        if input.ndim not in self._ranks:
            ranks = " or ".join(map(str, self._ranks))
            raise ShapeError(f"{name}: expected {ranks} dimensions, got {list(input.shape)}")

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"bias={self.bias is not None}, track_running_stats={self.track_running_stats}"
        )


class _BatchNorm(_ChannelNorm):
    def forward(self, input: Tensor) -> Tensor:
        self._check(input)
        momentum, running = self.momentum or 0.0, (self.running_mean, self.running_var)
        if self.training and not self.track_running_stats:
            running = None, None
        elif self.training and self.num_batches_tracked is not None:
            self.num_batches_tracked.add_(1)
            if self.momentum is None:
                momentum = 1 / self.num_batches_tracked.to(self.running_mean.dtype.compute)
        measures = self.training or self.running_mean is None
        return norms.batch_norm(
            input, *running, self.weight, self.bias, measures, momentum, self.eps
        )


class BatchNorm1d(_BatchNorm):
    """Normalises each channel of `[N, C]` or `[N, C, L]` over the batch and the positions.

    Training moves the running statistics, which evaluation uses, by `momentum`. With a `momentum`
    of None they are the plain average over all batches.
    """

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """As `BatchNorm1d`, for `[N, C, H, W]`."""

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """As `BatchNorm1d`, for `[N, C, D, H, W]`."""

    _ranks = (5,)


class _InstanceNorm(_ChannelNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: Any = None,
        dtype: DType | None = None,
        *,
        bias: bool = True,
    ) -> None:
        options = eps, momentum, affine, track_running_stats, device, dtype
        super().__init__(num_features, *options, bias=bias)

    def forward(self, input: Tensor) -> Tensor:
        self._check(input)
        batch = input if input.ndim == self._ranks[-1] else input.unsqueeze(0)
        tensors = batch, self.running_mean, self.running_var, self.weight, self.bias
        measures = self.training or not self.track_running_stats
        out = norms.instance_norm(*tensors, measures, self.momentum or 0.0, self.eps)
        return out if batch is input else out.squeeze(0)


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of each sample of `[N, C, L]` or `[C, L]` over its positions."""

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """As `InstanceNorm1d`, for `[N, C, H, W]` or `[C, H, W]`."""

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """As `InstanceNorm1d`, for `[N, C, D, H, W]` or `[C, D, H, W]`."""

    _ranks = (4, 5)
