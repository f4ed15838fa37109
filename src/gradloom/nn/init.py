"""Initial values for parameters. Each function fills its tensor in place and returns it."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from gradloom.graph import scalar as s
from gradloom.graph.device import CPU
from gradloom.graph.dtypes import float64
from gradloom.graph.spec import ShapeError
from gradloom.nn.parameter import refuse_shard, shard_of
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.dispatch import empty, from_host
from gradloom.tensor.ops.pointwise import elementwise
from gradloom.tensor.ops.random import Generator

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "sparse_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_LINEAR = ["linear", "sigmoid", *(f"conv{t}{n}d" for t in ("", "_transpose") for n in (1, 2, 3))]
_GAINS = dict.fromkeys(_LINEAR, 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on a weight's deviation that makes up for `nonlinearity`."""
    if nonlinearity == "leaky_relu":
        return math.sqrt(2 / (1 + (0.01 if param is None else param) ** 2))
    if nonlinearity not in _GAINS:
        raise ValueError(
            f"calculate_gain: expected leaky_relu, {', '.join(_GAINS)}, got {nonlinearity!r}"
        )
    return _GAINS[nonlinearity]


def _values(op: str, tensor: Tensor, least: int = 0, most: float = math.inf) -> Tensor:
    """An alias without history, for a tensor of `least` to `most` dimensions."""
    require_tensor(op, tensor)
    if not least <= tensor.ndim <= most:
        ranks = least if least == most else f"{least} to {most}".replace("to inf", "or more")
        raise ShapeError(f"{op}: expected {ranks} dimensions, got shape {list(tensor.shape)}")
    return tensor.detach()


def _to_draw(op: str, tensor: Tensor, generator: Generator | None) -> tuple[Tensor, Any]:
    """What to fill and from where. A shard draws its own part of the whole parameter's values."""
    values, shard = _values(op, tensor), shard_of(tensor)
    return (values, generator) if shard is None else shard.to_draw(values, generator)


def _assign(op: str, tensor: Tensor, array: np.ndarray) -> Tensor:
    refuse_shard(op, tensor)
    tensor.detach().copy_(from_host(array.reshape(tensor.shape), float64, CPU))
    return tensor


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    shape, shard = _values("fan in and fan out", tensor, 2).shape, shard_of(tensor)
    outputs, inputs, *window = shape if shard is None else shard.whole_shape(shape)
    return inputs * math.prod(window), outputs * math.prod(window)


def _calculate_correct_fan(tensor: Tensor, mode: str) -> int:
    fans = dict(zip(("fan_in", "fan_out"), _calculate_fan_in_and_fan_out(tensor)))
    if mode.lower() not in fans:
        raise ValueError(f"kaiming: expected the mode 'fan_in' or 'fan_out', got {mode!r}")
    return fans[mode.lower()]


def constant_(tensor: Tensor, val: float) -> Tensor:
    _values("constant_", tensor).fill_(val)
    return tensor


def zeros_(tensor: Tensor) -> Tensor:
    return _no_grad_fill_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    return _no_grad_fill_(tensor, 1)


def uniform_(
    tensor: Tensor, a: float = 0.0, b: float = 1.0, generator: Generator | None = None
) -> Tensor:
    values, generator = _to_draw("uniform_", tensor, generator)
    values.uniform_(a, b, generator=generator)
    return tensor


def normal_(
    tensor: Tensor, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> Tensor:
    values, generator = _to_draw("normal_", tensor, generator)
    values.normal_(mean, std, generator=generator)
    return tensor


@elementwise()
def _inverse_erf(y: Any) -> Any:
    # Winitzki's approximation, good to three digits, then Newton's method.
    log = s.log((1 - y) * (1 + y))
    middle = 2 / (math.pi * 0.147) + log / 2
    x = s.where(y < 0, -1.0, 1.0) * s.sqrt(abs(s.sqrt(middle * middle - log / 0.147) - middle))
    for _ in range(3):
        x = x - (s.erf(x) - y) * s.exp(x * x) * (math.sqrt(math.pi) / 2)
    return x


def trunc_normal_(
    tensor: Tensor,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> Tensor:
    """Normal values, given that they lie in `[a, b]`. The bounds are not scaled by `std`."""
    values, generator = _to_draw("trunc_normal_", tensor, generator)
    if not (std > 0 and a <= b):
        raise ValueError(f"trunc_normal_: expected std > 0 and a <= b, got {std}, {a} and {b}")
    scale, edge = std * math.sqrt(2), 1 - 2.0**-53
    # Kept off -1 and 1, whose inverses are infinite and would land on a far bound.
    low, high = (min(max(math.erf((x - mean) / scale), -edge), edge) for x in (a, b))
    drawn = _no_grad_uniform_(empty(values._spec.like(dtype=float64)), low, high, generator)
    values.copy_((_inverse_erf(drawn) * scale + mean).clamp(a, b))
    return tensor


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_calculate_fan_in_and_fan_out(tensor)), 1))


def xavier_uniform_(
    tensor: Tensor, gain: float = 1.0, generator: Generator | None = None
) -> Tensor:
    """Uniform, with deviation `gain * sqrt(2 / (fan_in + fan_out))`."""
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return _no_grad_uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: Tensor, gain: float = 1.0, generator: Generator | None = None) -> Tensor:
    """Normal, with deviation `gain * sqrt(2 / (fan_in + fan_out))`."""
    return _no_grad_normal_(tensor, 0.0, _xavier_std(tensor, gain), generator)


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    return calculate_gain(nonlinearity, a) / math.sqrt(max(_calculate_correct_fan(tensor, mode), 1))


def kaiming_uniform_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Uniform, with deviation `gain / sqrt(fan)`. `a` is the slope of a leaky ReLU."""
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return _no_grad_uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: Tensor,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> Tensor:
    """Normal, with deviation `gain / sqrt(fan)`. `a` is the slope of a leaky ReLU."""
    return _no_grad_normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def eye_(tensor: Tensor) -> Tensor:
    rows, columns = _values("eye_", tensor, 2, 2).shape
    return tensor if tensor.is_meta else _assign("eye_", tensor, np.eye(rows, columns))


def dirac_(tensor: Tensor, groups: int = 1) -> Tensor:
    """A convolution weight that passes each input channel of each group through unchanged."""
    outputs, inputs, *window = _values("dirac_", tensor, 3, 5).shape
    if groups < 1 or outputs % groups:
        raise ValueError(f"dirac_: expected groups that divide {outputs} outputs, got {groups}")
    if tensor.is_meta:
        return tensor
    weight = np.zeros(tensor.shape)
    centre: Any = (..., *(size // 2 for size in window))
    weight[centre] = np.tile(np.eye(outputs // groups, inputs), (groups, 1))
    return _assign("dirac_", tensor, weight)


def orthogonal_(tensor: Tensor, gain: float = 1, generator: Generator | None = None) -> Tensor:
    """`gain` times orthonormal rows or columns, whichever are fewer, of `tensor.flatten(1)`."""
    values = _values("orthogonal_", tensor, 2).flatten(1)
    if values.is_meta or not values.numel():
        return tensor
    matrix = _no_grad_normal_(empty(values._spec.like(dtype=float64)), generator=generator).numpy()
    wide = matrix.shape[0] < matrix.shape[1]
    q, r = np.linalg.qr(matrix.T if wide else matrix)
    # With these signs every orthogonal matrix is equally likely.
    q = q * np.copysign(gain, gain * np.diag(r))
    return _assign("orthogonal_", tensor, q.T if wide else q)


def sparse_(
    tensor: Tensor, sparsity: float, std: float = 0.01, generator: Generator | None = None
) -> Tensor:
    """Normal values, with the fraction `sparsity` of each column set to zero."""
    spec = _values("sparse_", tensor, 2, 2)._spec.like(dtype=float64)
    if not 0 <= sparsity <= 1:
        raise ValueError(f"sparse_: expected a sparsity in [0, 1], got {sparsity}")
    if tensor.is_meta:
        return tensor
    matrix = _no_grad_normal_(empty(spec), 0, std, generator).numpy()
    order = _no_grad_uniform_(empty(spec), generator=generator).numpy().argsort(0)
    zeros = math.ceil(sparsity * len(matrix))
    return _assign("sparse_", tensor, np.where(order < zeros, 0.0, matrix))


# Libraries replace the public names for a while, so the functions here call each other by these.
_no_grad_fill_, _no_grad_zero_ = constant_, zeros_
_no_grad_uniform_, _no_grad_normal_, _no_grad_trunc_normal_ = uniform_, normal_, trunc_normal_
