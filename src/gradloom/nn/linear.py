"""Affine maps."""

from __future__ import annotations

import math
from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.nn import functional as F
from gradloom.nn import init
from gradloom.nn.module import Module
from gradloom.nn.parameter import new_parameter
from gradloom.tensor.core import Tensor

__all__ = ["Bilinear", "Linear"]


def reset_uniformly(weight: Tensor, bias: Tensor | None, fan_in: int) -> None:
    bound = 1 / math.sqrt(fan_in) if fan_in else 0.0
    init.uniform_(weight, -bound, bound)
    if bias is not None:
        init.uniform_(bias, -bound, bound)


class Linear(Module):
    """`y = x @ weight.T + bias`, from `[..., in_features]` to `[..., out_features]`.

    Weight and bias start uniform within `1 / sqrt(in_features)` of zero.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.in_features, self.out_features = in_features, out_features
        self.weight = new_parameter("Linear", (out_features, in_features), device, dtype)
        self.register_parameter(
            "bias", new_parameter("Linear", (out_features,), device, dtype) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_uniformly(self.weight, self.bias, math.prod(self.weight.shape[1:]))

    def forward(self, input: Tensor) -> Tensor:
        return F.linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )


class NonDynamicallyQuantizableLinear(Linear):
    """The output projection of `MultiheadAttention`, which libraries tell apart by this class."""


class Bilinear(Module):
    """`y[o] = x1 @ weight[o] @ x2 + bias[o]`, over the last dimension of two inputs."""

    def __init__(
        self,
        in1_features: int,
        in2_features: int,
        out_features: int,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        shape = out_features, in1_features, in2_features
        self.out_features, self.in1_features, self.in2_features = shape
        self.weight = new_parameter("Bilinear", shape, device, dtype)
        self.register_parameter(
            "bias", new_parameter("Bilinear", shape[:1], device, dtype) if bias else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        reset_uniformly(self.weight, self.bias, self.in1_features)

    def forward(self, input1: Tensor, input2: Tensor) -> Tensor:
        return F.bilinear(input1, input2, self.weight, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in1_features={self.in1_features}, in2_features={self.in2_features}, "
            f"out_features={self.out_features}, bias={self.bias is not None}"
        )
