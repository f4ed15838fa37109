"""Affine maps."""

from __future__ import annotations

import math
from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.nn import init
from gradloom.nn.module import Module
from gradloom.nn.parameter import new_parameter
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.matmul import linear

__all__ = ["Linear"]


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
        bound = 1 / math.sqrt(self.in_features) if self.in_features else 0.0
        init.uniform_(self.weight, -bound, bound)
        if self.bias is not None:
            init.uniform_(self.bias, -bound, bound)

    def forward(self, input: Tensor) -> Tensor:
        return linear(input, self.weight, self.bias)

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )
