"""Activation functions. `inplace=True` stores the result in the input."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import pi, sqrt
from typing import Any

from gradloom.graph import scalar as s
from gradloom.graph.derivative import with_derivative
from gradloom.graph.dtypes import float64
from gradloom.graph.expr import Expr
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import Tensor, axis_of, require_tensor
from gradloom.tensor.dispatch import lock
from gradloom.tensor.ops import elementary
from gradloom.tensor.ops.elementary import sigmoid, tanh
from gradloom.tensor.ops.pointwise import Elementwise, elementwise
from gradloom.tensor.ops.sampling import rand_like
from gradloom.tensor.ops.writes import write

__all__ = [
    "celu", "celu_", "elu", "elu_", "gelu", "glu", "hardshrink", "hardsigmoid", "hardswish",
    "hardtanh", "hardtanh_", "leaky_relu", "leaky_relu_", "logsigmoid", "mish", "prelu", "relu",
    "relu6", "relu_", "rrelu", "rrelu_", "selu", "selu_", "sigmoid", "silu", "softplus",
    "softshrink", "softsign", "tanh", "tanhshrink", "threshold", "threshold_",
]  # fmt: skip

_FLOAT, _NUMERIC = ("float",), ("int", "float")


def stored(
    op: str, function: Callable[..., Tensor], input: Tensor, inplace: bool, *given: Any
) -> Tensor:
    if not inplace:
        return function(input, *given)
    with lock:
        return write(op, input, function(input, *given), derived=True)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(x, 0)`."""
    return stored("relu", elementary.relu, input, inplace)


@elementwise(kinds=_FLOAT)
def _silu(x: Expr) -> Expr:
    gate = s.sigmoid(x)
    return with_derivative(x * gate, (x, lambda d: d * (gate * s.fma(x, 1 - gate, 1))))


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`."""
    return stored("silu", _silu, input, inplace)


def _gelu_by_erf(x: Expr) -> Expr:
    gate = s.fma(s.erf(x * sqrt(0.5)), 0.5, 0.5)
    return with_derivative(x * gate, (x, lambda d: d * s.fma(x, _density(x), gate)))


def _density(x: Expr) -> Expr:
    return s.exp(-0.5 * x * x) * (1 / sqrt(2 * pi))


# A minimax fit of p, for which P(X > a) = 1 / (2 p(a)^8) to within 1.3e-8 for a >= 0.
_TAIL_ROOT = (
    1.0, 0.09973573251, 0.04475980074, 8.688609473e-3, 8.176212038e-4,
    2.652766518e-4, 1.273107634e-5, 1.023607279e-5, -1.635023428e-6, 3.174152085e-7,
)  # fmt: skip


def _polynomial(x: Expr, coefficients: Sequence[Any]) -> Expr:
    """Odd and even powers are two short chains. The constant is added last, to round less."""
    odd, even = (
        reduce(lambda total, lower: s.fma(total, x * x, lower), coefficients[n::2][::-1])
        for n in (1, 2)
    )
    return s.fma(s.fma(even, x, odd), x, coefficients[0])


def _gelu_by_fit(x: Expr) -> Expr:
    """Right to float32 rounding, with no exponential in the value or in the first derivative."""
    size = s.at_most(abs(x), 1000)
    root = eighth = _polynomial(size, _TAIL_ROOT)
    for _ in range(3):
        eighth = eighth * eighth
    # The slope at -size, by differentiating the fit.
    numerator = [(1 - 8 * power) * term / 2 for power, term in enumerate(_TAIL_ROOT)]
    low, near = _polynomial(size, numerator) / (eighth * root), s.clamp(x, -30, 30)
    slope = with_derivative(
        s.where(x < 0, low, 1 - low), (x, lambda d: d * (_density(near) * (2 - near * near)))
    )
    value = s.fma(size / eighth, -0.5, s.at_least(x, 0))
    return with_derivative(value, (x, lambda d: d * slope))


def _gelu_by_tanh(x: Expr) -> Expr:
    # (1 + tanh(u)) / 2 is sigmoid(2u). It has saturated before the clamp, which keeps u finite.
    linear = 2 * sqrt(2 / pi)
    cubic, near = 0.044715 * linear, s.clamp(x, -30, 30)
    gate = s.sigmoid(near * s.fma(near * near, cubic, linear))
    steepness = near * s.fma(near * near, 3 * cubic, linear)
    return with_derivative(x * gate, (x, lambda d: d * (gate * s.fma(steepness, 1 - gate, 1))))


_gelu = Elementwise("gelu", lambda x, formula: formula(x), kinds=_FLOAT)


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`x * P(X <= x)` for a standard normal X, or its "tanh" approximation."""
    require_tensor("gelu", input)
    if approximate not in ("none", "tanh"):
        raise ValueError(f"gelu: expected 'none' or 'tanh' as approximate, got {approximate!r}")
    exact = _gelu_by_erf if input.dtype is float64 else _gelu_by_fit
    return _gelu(input, formula=exact if approximate == "none" else _gelu_by_tanh)


def _activation(name: str, formula: Any) -> Callable[..., Tensor]:
    """Called with a tensor, `inplace`, and the formula's parameters."""
    op = Elementwise(name, formula, kinds=_FLOAT)
    return partial(stored, name, op)


def _leaky(x: Expr, slope: Expr) -> Expr:
    return s.where(x > 0, x, x * slope)


_leaky_relu, _prelu = _activation("leaky_relu", _leaky), _activation("prelu", _leaky)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `negative_slope * x` elsewhere."""
    return _leaky_relu(input, inplace, negative_slope)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with a learnt slope: one in all, or one for each channel of (N, C, ...)."""
    require_tensor("prelu", input, weight)
    channels = input.shape[1] if input.ndim > 1 else 1
    if weight.ndim > 1 or weight.numel() not in (1, channels):
        raise ShapeError(
            f"prelu: expected 1 weight or one for each of {channels} channels, "
            f"got shape {list(weight.shape)}"
        )
    shape = [weight.numel() if axis == 1 else 1 for axis in range(input.ndim)]
    return _prelu(input, False, weight.reshape(shape))


def _exponential_linear(x: Expr, gain: Expr, depth: Expr, rate: Expr) -> Expr:
    z = x * rate
    # The usual slope, `expm1(z) + 1`, rounds to 0 long before `exp(z)` does.
    curve = with_derivative(s.expm1(z), (z, lambda d: d * s.exp(z)))
    return s.where(x > 0, x * gain, depth * curve)


_elu = _activation("elu", _exponential_linear)
SELU_SCALE, SELU_ALPHA = 1.0507009873554805, 1.6732632423543772


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x) - 1)` elsewhere."""
    return _elu(input, inplace, 1, alpha, 1)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`1.0507 * elu(x, 1.6733)`, which keeps a mean of 0 and a variance of 1."""
    return _elu(input, inplace, SELU_SCALE, SELU_SCALE * SELU_ALPHA, 1)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where it is positive, and `alpha * (exp(x / alpha) - 1)` elsewhere."""
    if not alpha:
        raise ValueError("celu: expected an alpha other than 0")
    return _elu(input, inplace, 1, alpha, 1 / alpha)


def _soft_positive(x: Expr) -> Expr:
    """`log(1 + exp(x))`, without overflow."""
    return s.at_least(x, 0) + s.log1p(s.exp(-abs(x)))


@elementwise(kinds=_FLOAT)
def _softplus(x: Expr, beta: Expr, threshold: Expr) -> Expr:
    z = x * beta
    curve = with_derivative(_soft_positive(z) / beta, (x, lambda d: d * s.sigmoid(z)))
    return s.where(z > threshold, x, curve)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, and `x` itself where `beta * x > threshold`."""
    return _softplus(input, beta, threshold)


@elementwise(kinds=_FLOAT)
def _logsigmoid(x: Expr) -> Expr:
    return with_derivative(-_soft_positive(-x), (x, lambda d: d * s.sigmoid(-x)))


def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))`."""
    return _logsigmoid(input)


@elementwise(kinds=_FLOAT)
def _mish(x: Expr) -> Expr:
    near = s.at_most(x, 20)
    e = s.exp(near)
    inverse = 1 / s.fma(e, e + 2, 2)
    gate = e * (e + 2) * inverse
    slope = s.fma(near * (4 * e * inverse), (e + 1) * inverse, gate)
    return with_derivative(x * gate, (x, lambda d: d * slope))


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return stored("mish", _mish, input, inplace)


def clipped(x: Expr, low: Any, high: Any) -> Expr:
    """A clamp whose gradient is 0 at the bounds too."""
    return s.where(x <= low, low, s.where(x >= high, high, x))


def _hard_gate(x: Expr) -> Expr:
    return (clipped(x, -3, 3) + 3) / 6


_hardtanh = partial(stored, "hardtanh", Elementwise("hardtanh", clipped, kinds=_NUMERIC))
_hardsigmoid = _activation("hardsigmoid", _hard_gate)
_hardswish = _activation("hardswish", lambda x: x * _hard_gate(x))
_threshold = Elementwise(
    "threshold", lambda x, edge, value: s.where(x <= edge, value, x), kinds=_NUMERIC
)
_softsign = Elementwise("softsign", lambda x: x / (1 + abs(x)), "float")
_glu = Elementwise("glu", lambda a, b: a * s.sigmoid(b), kinds=_FLOAT)


def _in_kind(op: str, x: Tensor, *numbers: Any) -> Sequence[Any]:
    """Beside a tensor of integers they are cut to integers, so that it keeps its type."""
    require_tensor(op, x)
    return numbers if x.is_floating_point() else [int(number) for number in numbers]


def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """`x` limited to [`min_val`, `max_val`]."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: expected min_val <= max_val, got {min_val} and {max_val}")
    return _hardtanh(input, inplace, *_in_kind("hardtanh", input, min_val, max_val))


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """`x` limited to [0, 6]."""
    return _hardtanh(input, inplace, 0, 6)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return _hardsigmoid(input, inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return _hardswish(input, inplace)


def threshold(input: Tensor, threshold: float, value: float, inplace: bool = False) -> Tensor:
    """`x` where it is above `threshold`, and `value` elsewhere."""
    numbers = _in_kind("threshold", input, threshold, value)
    return stored("threshold", _threshold, input, inplace, *numbers)


def softsign(input: Tensor) -> Tensor:
    """`x / (1 + |x|)`."""
    return _softsign(input)


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """`a * sigmoid(b)`, for the two halves of `input` along `dim`."""
    require_tensor("glu", input)
    axis = axis_of("glu", dim, input.ndim, scalars=False)
    if input.shape[axis] % 2:
        raise ShapeError(f"glu: expected an even size along {dim}, got shape {list(input.shape)}")
    return _glu(*input.split([input.shape[axis] // 2] * 2, axis))


_hardshrink = _activation("hardshrink", lambda x, edge: s.where(abs(x) <= edge, 0, x))
_softshrink = _activation(
    "softshrink", lambda x, edge: s.where(abs(x) <= edge, 0, s.where(x > 0, x - edge, x + edge))
)
_tanhshrink = _activation("tanhshrink", lambda x: x - s.tanh(x))


def hardshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """`x` where `|x| > lambd`, and 0 elsewhere."""
    return _hardshrink(input, False, lambd)


def softshrink(input: Tensor, lambd: float = 0.5) -> Tensor:
    """`x` moved towards 0 by `lambd`, and no further than 0."""
    if lambd < 0:
        raise ValueError(f"softshrink: expected a lambd of at least 0, got {lambd}")
    return _softshrink(input, False, lambd)


def tanhshrink(input: Tensor) -> Tensor:
    """`x - tanh(x)`."""
    return _tanhshrink(input, False)


def rrelu(
    input: Tensor,
    lower: float = 1 / 8,
    upper: float = 1 / 3,
    training: bool = False,
    inplace: bool = False,
) -> Tensor:
    """`leaky_relu` with slopes drawn from [`lower`, `upper`) in training, and else their mean."""
    require_tensor("rrelu", input)
    if lower > upper:
        raise ValueError(f"rrelu: expected lower <= upper, got {lower} and {upper}")
    share = rand_like(input) if training else 0.5
    return _leaky_relu(input, inplace, lower + (upper - lower) * share)


def relu_(input: Tensor) -> Tensor:
    """`relu` in place."""
    return relu(input, True)


def leaky_relu_(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`leaky_relu` in place."""
    return leaky_relu(input, negative_slope, True)


def rrelu_(
    input: Tensor, lower: float = 1 / 8, upper: float = 1 / 3, training: bool = False
) -> Tensor:
    """`rrelu` in place."""
    return rrelu(input, lower, upper, training, True)


def elu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    """`elu` in place."""
    return elu(input, alpha, True)


def selu_(input: Tensor) -> Tensor:
    """`selu` in place."""
    return selu(input, True)


def celu_(input: Tensor, alpha: float = 1.0) -> Tensor:
    """`celu` in place."""
    return celu(input, alpha, True)


def hardtanh_(input: Tensor, min_val: float = -1.0, max_val: float = 1.0) -> Tensor:
    """`hardtanh` in place."""
    return hardtanh(input, min_val, max_val, True)


def threshold_(input: Tensor, threshold: float, value: float) -> Tensor:
    """`threshold` in place."""
    numbers = _in_kind("threshold_", input, threshold, value)
    return stored("threshold_", _threshold, input, True, *numbers)
