"""Activations as layers. Each has the shape of its input, except `GLU`."""

from __future__ import annotations

from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.nn import functional as F
from gradloom.nn.init import constant_
from gradloom.nn.module import Module
from gradloom.nn.parameter import new_parameter
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.layers.activations import prelu

__all__ = [
    "CELU", "ELU", "GELU", "GLU", "SELU", "Hardshrink", "Hardsigmoid", "Hardswish", "Hardtanh",
    "LeakyReLU", "LogSigmoid", "LogSoftmax", "Mish", "PReLU", "ReLU", "ReLU6", "SiLU", "Sigmoid",
    "Softmax", "Softmin", "Softplus", "Softshrink", "Softsign", "Tanh", "Tanhshrink", "Threshold",
]  # fmt: skip


class FunctionLayer(Module):
    """A layer that is `F.<function>(input, **settings)`. Each setting is an attribute."""

    def __init__(self, function: str, **settings: Any) -> None:
        super().__init__()
        self._function, self._settings = function, tuple(settings)
        vars(self).update(settings)

    def forward(self, input: Tensor) -> Tensor:
        settings = {name: getattr(self, name) for name in self._settings}
        return getattr(F, self._function)(input, **settings)

    def extra_repr(self) -> str:
        values = {name: getattr(self, name) for name in self._settings}
        return ", ".join(f"{k}={v!r}" for k, v in values.items() if k != "inplace" or v)


class ReLU(FunctionLayer):
    """`max(x, 0)`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__("relu", inplace=inplace)


class ReLU6(FunctionLayer):
    """`min(max(x, 0), 6)`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__("relu6", inplace=inplace)


class LeakyReLU(FunctionLayer):
    """`x` where it is positive, else `negative_slope * x`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__("leaky_relu", negative_slope=negative_slope, inplace=inplace)


class ELU(FunctionLayer):
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__("elu", alpha=alpha, inplace=inplace)


class CELU(FunctionLayer):
    """`x` where it is positive, else `alpha * (exp(x / alpha) - 1)`."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__("celu", alpha=alpha, inplace=inplace)


class SELU(FunctionLayer):
    """An ELU scaled so that it keeps a mean of 0 and a variance of 1."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__("selu", inplace=inplace)


class GELU(FunctionLayer):
    """`x * Phi(x)`, with the normal distribution function `Phi` or its tanh approximation."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__("gelu", approximate=approximate)


class SiLU(FunctionLayer):
    """`x * sigmoid(x)`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__("silu", inplace=inplace)


class Mish(FunctionLayer):
    """`x * tanh(softplus(x))`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__("mish", inplace=inplace)


class Sigmoid(FunctionLayer):
    """`1 / (1 + exp(-x))`."""

    def __init__(self) -> None:
        super().__init__("sigmoid")


class LogSigmoid(FunctionLayer):
    """`log(sigmoid(x))`."""

    def __init__(self) -> None:
        super().__init__("logsigmoid")


class Tanh(FunctionLayer):
    """`tanh(x)`."""

    def __init__(self) -> None:
        super().__init__("tanh")


class Softplus(FunctionLayer):
    """`log(1 + exp(beta * x)) / beta`, or `x` once `beta * x` is above `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__("softplus", beta=beta, threshold=threshold)


class Softsign(FunctionLayer):
    """`x / (1 + |x|)`."""

    def __init__(self) -> None:
        super().__init__("softsign")


class Hardtanh(FunctionLayer):
    """`clamp(x, min_val, max_val)`."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__("hardtanh", min_val=min_val, max_val=max_val, inplace=inplace)


class Hardsigmoid(FunctionLayer):
    """`clamp(x / 6 + 1 / 2, 0, 1)`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__("hardsigmoid", inplace=inplace)


class Hardswish(FunctionLayer):
    """`x * hardsigmoid(x)`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__("hardswish", inplace=inplace)


class Threshold(FunctionLayer):
    """`x` where it is above `threshold`, else `value`."""

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        super().__init__("threshold", threshold=threshold, value=value, inplace=inplace)


class GLU(FunctionLayer):
    """`a * sigmoid(b)`, for the two halves `a` and `b` of the input along `dim`."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__("glu", dim=dim)


class Softmax(FunctionLayer):
    """`exp(x) / sum(exp(x))` along `dim`."""

    def __init__(self, dim: int | None = None) -> None:
        super().__init__("softmax", dim=dim)


class LogSoftmax(FunctionLayer):
    """`x - log(sum(exp(x)))` along `dim`."""

    def __init__(self, dim: int | None = None) -> None:
        super().__init__("log_softmax", dim=dim)


class Softmin(FunctionLayer):
    """`softmax(-x)` along `dim`."""

    def __init__(self, dim: int | None = None) -> None:
        super().__init__("softmin", dim=dim)


class PReLU(Module):
    """A leaky ReLU whose slope is learned: one in all, or one for each channel of dimension 1."""

    def __init__(
        self,
        num_parameters: int = 1,
        init: float = 0.25,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        self.num_parameters, self.init = num_parameters, init
        self.weight = new_parameter("PReLU", (num_parameters,), device, dtype)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        constant_(self.weight, self.init)

    def forward(self, input: Tensor) -> Tensor:
        return prelu(input, self.weight)

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}"


class Hardshrink(FunctionLayer):
    """`x` where `|x| > lambd`, else 0."""

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__("hardshrink", lambd=lambd)


class Softshrink(FunctionLayer):
    """`x` moved towards 0 by `lambd`, and no further than 0."""

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__("softshrink", lambd=lambd)


class Tanhshrink(FunctionLayer):
    """`x - tanh(x)`."""

    def __init__(self) -> None:
        super().__init__("tanhshrink")
