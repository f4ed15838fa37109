"""Dropout. No mask is stored: backward draws the same one again from the saved counter."""

from __future__ import annotations

from gradloom.graph import scalar as s
from gradloom.graph.dtypes import float32
from gradloom.graph.expr import Expr
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import DTypeError, Tensor, require_tensor
from gradloom.tensor.ops.layers.activations import SELU_ALPHA, SELU_SCALE, stored
from gradloom.tensor.ops.pointwise import elementwise
from gradloom.tensor.ops.random import keeps
from gradloom.tensor.ops.sampling import random_operands

__all__ = [
    "alpha_dropout", "dropout", "dropout1d", "dropout2d", "dropout3d", "feature_alpha_dropout",
]  # fmt: skip

# How far below zero SELU levels off.
_SATURATION = SELU_SCALE * SELU_ALPHA


@elementwise(kinds=["float"], exempt=[1, 2])
def _dropout(x: Expr, position: Expr, counter: Expr, p: Expr, scale: Expr) -> Expr:
    return x * s.where(keeps(position, counter, s.cast(p, float32)), scale, 0)


@elementwise(kinds=["float"], exempt=[1, 2])
def _alpha_dropout(x: Expr, position: Expr, counter: Expr, p: Expr, scale: Expr) -> Expr:
    kept = s.where(keeps(position, counter, s.cast(p, float32)), x, -_SATURATION)
    return (kept + _SATURATION * p) * scale


def _dropped(
    op: str, x: Tensor, p: float, training: bool, inplace: bool, shared: int, alpha: bool = False
) -> Tensor:
    """The last `shared` dimensions are kept or dropped together."""
    require_tensor(op, x)
    if not 0 <= p <= 1:
        raise ValueError(f"{op}: expected a probability in [0, 1], got {p}")
    if not training or not p:
        return x
    shape = x._spec.shape[: x.ndim - shared] + (1,) * shared
    divisor = ((1 - p) * (1 + p * _SATURATION**2)) ** 0.5 if alpha else 1 - p
    if not x.is_floating_point():
        raise DTypeError(f"{op}: expected a floating type, got {x.dtype}")
    operands = *random_operands(x.device, shape), p, 1 / divisor if p < 1 else 0
    return stored(op, _alpha_dropout if alpha else _dropout, x, inplace, *operands)


def _spatial(op: str, x: Tensor, *ranks: int) -> None:
    require_tensor(op, x)
    if x.ndim not in ranks:
        expected = " or ".join(map(str, ranks))
        raise ShapeError(f"{op}: expected {expected} dimensions, got shape {list(x.shape)}")


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zero each element with probability `p`, and divide the others by `1 - p`."""
    return _dropped("dropout", input, p, training, inplace, 0)


def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout of whole channels of (N, C, L) or (C, L)."""
    _spatial("dropout1d", input, 2, 3)
    return _dropped("dropout1d", input, p, training, inplace, 1)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout of whole channels of (N, C, H, W). Other ranks start with (N, C) too."""
    _spatial("dropout2d", input, 2, 3, 4, 5)
    return _dropped("dropout2d", input, p, training, inplace, input.ndim - 2)


def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout of whole channels of (N, C, D, H, W) or (C, D, H, W)."""
    _spatial("dropout3d", input, 4, 5)
    return _dropped("dropout3d", input, p, training, inplace, 3)


def alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """Dropout to SELU's lowest value, rescaled to keep a mean of 0 and a variance of 1."""
    return _dropped("alpha_dropout", input, p, training, inplace, 0, alpha=True)


def feature_alpha_dropout(
    input: Tensor, p: float = 0.5, training: bool = False, inplace: bool = False
) -> Tensor:
    """`alpha_dropout` of whole channels of (N, C, ...)."""
    _spatial("feature_alpha_dropout", input, 2, 3, 4, 5)
    return _dropped("feature_alpha_dropout", input, p, training, inplace, input.ndim - 2, True)
