"""Folds a batch norm's running statistics into the layer before it, for evaluation."""

from __future__ import annotations

import copy
from typing import Any

from gradloom.nn.parameter import Parameter
from gradloom.tensor.core import Tensor

__all__ = [
    "fuse_conv_bn_eval",
    "fuse_conv_bn_weights",
    "fuse_linear_bn_eval",
    "fuse_linear_bn_weights",
]


def fuse_conv_bn_weights(
    conv_w: Tensor,
    conv_b: Tensor | None,
    bn_rm: Tensor,
    bn_rv: Tensor,
    bn_eps: float,
    bn_w: Tensor | None,
    bn_b: Tensor | None,
    transpose: bool = False,
) -> tuple[Parameter, Parameter]:
    """The weight and the bias of a convolution that does the norm's work too."""
    scale = (bn_rv + bn_eps).rsqrt() * (1 if bn_w is None else bn_w)
    weight = conv_w * scale.reshape(-1, *[1] * (conv_w.ndim - 1 - transpose))
    bias = ((0 if conv_b is None else conv_b) - bn_rm) * scale + (0 if bn_b is None else bn_b)
    return (
        Parameter(weight.to(conv_w.dtype), conv_w.requires_grad),
        Parameter(bias.to((conv_w if conv_b is None else conv_b).dtype), _trains(conv_b)),
    )


def _trains(bias: Tensor | None) -> bool:
    return bias is not None and bias.requires_grad


def fuse_linear_bn_weights(
    linear_w: Tensor,
    linear_b: Tensor | None,
    bn_rm: Tensor,
    bn_rv: Tensor,
    bn_eps: float,
    bn_w: Tensor,
    bn_b: Tensor,
) -> tuple[Parameter, Parameter]:
    """The weight and the bias of a linear layer that does the norm's work too."""
    return fuse_conv_bn_weights(linear_w, linear_b, bn_rm, bn_rv, bn_eps, bn_w, bn_b)


def fuse_conv_bn_eval(conv: Any, bn: Any, transpose: bool = False) -> Any:
    """A copy of `conv` that computes `bn(conv(x))`. Both must be in evaluation mode."""
    if conv.training or bn.training or bn.running_mean is None:
        raise ValueError("fusion: expected layers in evaluation mode, with running statistics")
    fused, statistics = copy.deepcopy(conv), (bn.running_mean, bn.running_var, bn.eps)
    fused.weight, fused.bias = fuse_conv_bn_weights(
        conv.weight, conv.bias, *statistics, bn.weight, bn.bias, transpose
    )
    return fused


def fuse_linear_bn_eval(linear: Any, bn: Any) -> Any:
    """A copy of `linear` that computes `bn(linear(x))`. Both must be in evaluation mode."""
    return fuse_conv_bn_eval(linear, bn)
