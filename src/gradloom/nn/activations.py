"""Activations as layers. Each has the shape of its input, except `GLU`."""

from __future__ import annotations

from inspect import signature
from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.nn import functional as F
from gradloom.nn.init import constant_
from gradloom.nn.module import Module
from gradloom.nn.parameter import new_parameter
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.layers.windows import batched

__all__ = [
    "CELU",
    "ELU",
    "GELU",
    "GLU",
    "SELU",
    "Hardshrink",
    "Hardsigmoid",
    "Hardswish",
    "Hardtanh",
    "LeakyReLU",
    "LogSigmoid",
    "LogSoftmax",
    "Mish",
    "PReLU",
    "RReLU",
    "ReLU",
    "ReLU6",
    "SiLU",
    "Sigmoid",
    "Softmax",
    "Softmax2d",
    "Softmin",
    "Softplus",
    "Softshrink",
    "Softsign",
    "Tanh",
    "Tanhshrink",
    "Threshold",
]  # fmt: skip


class FunctionLayer(Module):
    """A layer that is `F.<function>(input, **settings)`.

    The settings are the constructor's arguments, which it keeps as attributes.
    """

    _function: str
    _settings: tuple[str, ...] = ()

    def __init_subclass__(cls, function: str | None = None, **options: Any) -> None:
        super().__init_subclass__(**options)
        if function is not None:
            cls._function = function
            if "__init__" in vars(cls):
                cls._settings = tuple(signature(cls.__init__).parameters)[1:]

    def forward(self, input: Tensor) -> Tensor:
        settings = {name: getattr(self, name) for name in self._settings}
        return getattr(F, self._function)(input, **settings)

    def extra_repr(self) -> str:
        values = {name: getattr(self, name) for name in self._settings}
        return ", ".join(f"{k}={v!r}" for k, v in values.items() if k != "inplace" or v)


class ReLU(FunctionLayer, function="relu"):
    """`max(x, 0)`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace


class LeakyReLU(FunctionLayer, function="leaky_relu"):
    """`x` where it is positive, else `negative_slope * x`."""

    def __init__(self, negative_slope: float = 0.01, inplace: bool = False) -> None:
        super().__init__()
        self.negative_slope, self.inplace = negative_slope, inplace


class ELU(FunctionLayer, function="elu"):
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.alpha, self.inplace = alpha, inplace


class CELU(FunctionLayer, function="celu"):
    """`x` where it is positive, else `alpha * (exp(x / alpha) - 1)`."""

    def __init__(self, alpha: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.alpha, self.inplace = alpha, inplace


class SELU(FunctionLayer, function="selu"):
    """An ELU scaled so that it keeps a mean of 0 and a variance of 1."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace


class GELU(FunctionLayer, function="gelu"):
    """`x * Phi(x)`, with the normal distribution function `Phi` or its tanh approximation."""

    def __init__(self, approximate: str = "none") -> None:
        super().__init__()
        self.approximate = approximate


class SiLU(FunctionLayer, function="silu"):
    """`x * sigmoid(x)`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace


class Mish(FunctionLayer, function="mish"):
    """`x * tanh(softplus(x))`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace


class Sigmoid(FunctionLayer, function="sigmoid"):
    """`1 / (1 + exp(-x))`."""


class LogSigmoid(FunctionLayer, function="logsigmoid"):
    """`log(sigmoid(x))`."""


class Tanh(FunctionLayer, function="tanh"):
    """`tanh(x)`."""


class Softplus(FunctionLayer, function="softplus"):
    """`log(1 + exp(beta * x)) / beta`, or `x` once `beta * x` is above `threshold`."""

    def __init__(self, beta: float = 1.0, threshold: float = 20.0) -> None:
        super().__init__()
        self.beta, self.threshold = beta, threshold


class Softsign(FunctionLayer, function="softsign"):
    """`x / (1 + |x|)`."""


class Hardtanh(FunctionLayer, function="hardtanh"):
    """`clamp(x, min_val, max_val)`."""

    def __init__(self, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> None:
        super().__init__()
        self.min_val, self.max_val, self.inplace = min_val, max_val, inplace


class ReLU6(Hardtanh):
    """`min(max(x, 0), 6)`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__(0.0, 6.0, inplace)

    def extra_repr(self) -> str:
        return "inplace=True" * bool(self.inplace)


class Hardsigmoid(FunctionLayer, function="hardsigmoid"):
    """`clamp(x / 6 + 1 / 2, 0, 1)`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace


class Hardswish(FunctionLayer, function="hardswish"):
    """`x * hardsigmoid(x)`."""

    def __init__(self, inplace: bool = False) -> None:
        super().__init__()
        self.inplace = inplace


class Threshold(FunctionLayer, function="threshold"):
    """`x` where it is above `threshold`, else `value`."""

    def __init__(self, threshold: float, value: float, inplace: bool = False) -> None:
        super().__init__()
        self.threshold, self.value, self.inplace = threshold, value, inplace


class GLU(FunctionLayer, function="glu"):
    """`a * sigmoid(b)`, for the two halves `a` and `b` of the input along `dim`."""

    def __init__(self, dim: int = -1) -> None:
        super().__init__()
        self.dim = dim


class Softmax(FunctionLayer, function="softmax"):
    """`exp(x) / sum(exp(x))` along `dim`."""

    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim


class LogSoftmax(FunctionLayer, function="log_softmax"):
    """`x - log(sum(exp(x)))` along `dim`."""

    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim


class Softmin(FunctionLayer, function="softmin"):
    """`softmax(-x)` along `dim`."""

    def __init__(self, dim: int | None = None) -> None:
        super().__init__()
        self.dim = dim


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
        return F.prelu(input, self.weight)

    def extra_repr(self) -> str:
        return f"num_parameters={self.num_parameters}"


class Hardshrink(FunctionLayer, function="hardshrink"):
    """`x` where `|x| > lambd`, else 0."""

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self.lambd = lambd

    def extra_repr(self) -> str:
        return str(self.lambd)


class Softshrink(FunctionLayer, function="softshrink"):
    """`x` moved towards 0 by `lambd`, and no further than 0."""

    def __init__(self, lambd: float = 0.5) -> None:
        super().__init__()
        self.lambd = lambd

    def extra_repr(self) -> str:
        return str(self.lambd)


class Tanhshrink(FunctionLayer, function="tanhshrink"):
    """`x - tanh(x)`."""


class Softmax2d(Module):
    """The softmax over the channels of `[N, C, H, W]` or `[C, H, W]`."""

    def forward(self, input: Tensor) -> Tensor:
        batched("Softmax2d", input, 2)
        return input.softmax(-3)


class RReLU(Module):
    """A leaky ReLU with slopes drawn from [`lower`, `upper`) in training, and else their mean."""

    def __init__(self, lower: float = 1 / 8, upper: float = 1 / 3, inplace: bool = False) -> None:
        super().__init__()
        self.lower, self.upper, self.inplace = lower, upper, inplace

    def forward(self, input: Tensor) -> Tensor:
        return F.rrelu(input, self.lower, self.upper, self.training, self.inplace)

    def extra_repr(self) -> str:
        return f"lower={self.lower}, upper={self.upper}" + ", inplace=True" * bool(self.inplace)
