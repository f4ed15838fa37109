"""Invertible functions that turn one distribution into another."""

from __future__ import annotations

import math
from typing import Any

import gradloom as gl
from gradloom.distributions import constraints
from gradloom.distributions.constraints import independent, positive, real, real_vector
from gradloom.distributions.transform import (
    CatTransform,
    ComposeTransform,
    IndependentTransform,
    Shape,
    StackTransform,
    Transform,
    identity_transform,
    with_event_dim,
)
from gradloom.distributions.transform import _InverseTransform as _InverseTransform
from gradloom.distributions.utils import (
    _sum_rightmost,
    as_tensors,
    diagonal_of,
    triangle_side,
    tril_matrix_to_vec,
    vec_to_tril_matrix,
)
from gradloom.graph.spec import ShapeError, broadcast_shapes
from gradloom.nn.functional import logsigmoid, softplus
from gradloom.tensor.core import Size, Tensor

__all__ = [
    "AbsTransform", "AffineTransform", "CatTransform", "ComposeTransform", "CorrCholeskyTransform",
    "CumulativeDistributionTransform", "ExpTransform", "IndependentTransform",
    "LowerCholeskyTransform", "PositiveDefiniteTransform", "PowerTransform", "ReshapeTransform",
    "SigmoidTransform", "SoftmaxTransform", "SoftplusTransform", "StackTransform",
    "StickBreakingTransform", "TanhTransform", "Transform", "identity_transform",
]  # fmt: skip


class _Rising(Transform):
    """A rising function of each real number."""

    domain, bijective, _settings = real, True, ()
    sign: Any = 1


class ExpTransform(_Rising):
    """`exp(x)`."""

    codomain = positive

    def _call(self, x: Tensor) -> Tensor:
        return x.exp()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x


def _inside_unit_interval(y: Tensor) -> Tensor:
    limits = gl.finfo(y.dtype)
    return y.clamp(limits.tiny, 1 - limits.eps)


class SigmoidTransform(_Rising):
    """`sigmoid(x)`, which never quite reaches 0 or 1."""

    codomain = constraints.unit_interval

    def _call(self, x: Tensor) -> Tensor:
        return _inside_unit_interval(x.sigmoid())

    def _inverse(self, y: Tensor) -> Tensor:
        return _inside_unit_interval(y).logit()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x) + logsigmoid(-x)


class SoftplusTransform(_Rising):
    """`log(1 + exp(x))`."""

    codomain = positive

    def _call(self, x: Tensor) -> Tensor:
        return softplus(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return y + (-(-y).expm1()).log()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(x)


class TanhTransform(_Rising):
    """`tanh(x)`. It rounds to 1 early, so give it `cache_size=1` to score its own samples."""

    codomain = constraints.interval(-1.0, 1.0)

    def _call(self, x: Tensor) -> Tensor:
        return x.tanh()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return logsigmoid(2 * x) + logsigmoid(-2 * x) + math.log(4)


class CumulativeDistributionTransform(Transform):
    """The `cdf` of a distribution."""

    codomain, bijective = constraints.unit_interval, True
    sign: Any = 1

    def __init__(self, distribution: Any, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.distribution, self.domain = distribution, distribution.support

    def _call(self, x: Tensor) -> Tensor:
        return self.distribution.cdf(x)

    def _inverse(self, y: Tensor) -> Tensor:
        return self.distribution.icdf(y)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return self.distribution.log_prob(x)


class AbsTransform(Transform):
    """`|x|`."""

    domain, codomain, _settings = real, positive, ()

    def _call(self, x: Tensor) -> Tensor:
        return x.abs()

    def _inverse(self, y: Tensor) -> Tensor:
        return y


class _Broadcasting(Transform):
    """Its settings broadcast with its argument."""

    bijective = True

    def forward_shape(self, shape: Shape) -> Shape:
        own = [tuple(getattr(getattr(self, name), "shape", ())) for name in self._settings or ()]
        return Size(broadcast_shapes(type(self).__name__, [tuple(shape), *own]))

    def inverse_shape(self, shape: Shape) -> Shape:
        return self.forward_shape(shape)


class AffineTransform(_Broadcasting):
    """`loc + scale * x`, for events of `event_dim` dimensions."""

    _settings = ("loc", "scale", "event_dim")

    def __init__(self, loc: Any, scale: Any, event_dim: int = 0, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.loc, self.scale = loc, scale
        self.domain = self.codomain = with_event_dim(real, event_dim)

    @property
    def sign(self) -> Any:
        scale = self.scale
        return scale.sign() if isinstance(scale, Tensor) else int(scale > 0) - int(scale < 0)

    def _call(self, x: Tensor) -> Tensor:
        return self.loc + self.scale * x

    def _inverse(self, y: Tensor) -> Tensor:
        return (y - self.loc) / self.scale

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        stretch = as_tensors(x, self.scale)[1].abs().log()
        return _sum_rightmost(stretch.expand(self.forward_shape(x.shape)), self.event_dim)


class PowerTransform(_Broadcasting):
    """`x ** exponent`, for positive numbers."""

    domain, codomain, _settings = positive, positive, ("exponent",)

    def __init__(self, exponent: Any, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        (self.exponent,) = as_tensors(exponent)

    @property
    def sign(self) -> Any:
        return self.exponent.sign()

    def _call(self, x: Tensor) -> Tensor:
        return x**self.exponent

    def _inverse(self, y: Tensor) -> Tensor:
        return y ** (1 / self.exponent)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (self.exponent * y / x).abs().log()


def _with_end(transform: Transform, shape: Shape, old: Shape, new: Shape) -> Size:
    """`shape`, which ends in `old`, with `new` in its place."""
    if (cut := len(shape) - len(old)) < 0 or tuple(shape[cut:]) != tuple(old):
        name = type(transform).__name__
        raise ShapeError(f"{name}: expected a shape that ends in {list(old)}, got {list(shape)}")
    return Size((*shape[:cut], *new))


class ReshapeTransform(Transform):
    """Events of `in_shape` as events of `out_shape`."""

    bijective, _settings = True, ("in_shape", "out_shape")

    def __init__(self, in_shape: Shape, out_shape: Shape, cache_size: int = 0) -> None:
        super().__init__(cache_size)
        self.in_shape, self.out_shape = Size(in_shape), Size(out_shape)
        if self.in_shape.numel() != self.out_shape.numel():
            raise ShapeError(
                f"ReshapeTransform: expected one size, got {list(in_shape)} and {list(out_shape)}"
            )
        self.domain, self.codomain = (
            independent(real, len(in_shape)),
            independent(real, len(out_shape)),
        )

    def _call(self, x: Tensor) -> Tensor:
        return x.reshape(self.forward_shape(x.shape))

    def _inverse(self, y: Tensor) -> Tensor:
        return y.reshape(self.inverse_shape(y.shape))

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return x.new_zeros(_with_end(self, x.shape, self.in_shape, ()))

    def forward_shape(self, shape: Shape) -> Shape:
        return _with_end(self, shape, self.in_shape, self.out_shape)

    def inverse_shape(self, shape: Shape) -> Shape:
        return _with_end(self, shape, self.out_shape, self.in_shape)


class SoftmaxTransform(Transform):
    """`softmax(x)` along the last dimension. It is not one to one."""

    domain, codomain, _settings = real_vector, constraints.simplex, ()

    def _call(self, x: Tensor) -> Tensor:
        return x.softmax(-1)

    def _inverse(self, y: Tensor) -> Tensor:
        return y.log()


def _before(running: Tensor, first: float) -> Tensor:
    """A running total or product, moved on by one so that it leaves out the present element."""
    return gl.cat([running.new_full((*running.shape[:-1], 1), first), running], -1)


class StickBreakingTransform(Transform):
    """`n` numbers as `n + 1` shares: each breaks its part off what is left. Zeros share evenly."""

    domain, codomain, bijective, _settings = real_vector, constraints.simplex, True, ()

    def _offsets(self, x: Tensor) -> Tensor:
        return gl.arange(x.shape[-1], 0, -1, dtype=x.dtype, device=x.device).log()

    def _call(self, x: Tensor) -> Tensor:
        parts = _inside_unit_interval((x - self._offsets(x)).sigmoid())
        left = _before((1 - parts).cumprod(-1), 1)
        return gl.cat([parts * left[..., :-1], left[..., -1:]], -1)

    def _inverse(self, y: Tensor) -> Tensor:
        left = y[..., 1:].flip(-1).cumsum(-1).flip(-1).clamp(min=gl.finfo(y.dtype).tiny)
        return y[..., :-1].log() - left.log() + self._offsets(left)

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (logsigmoid(self._offsets(x) - x) + y[..., :-1].log()).sum(-1)

    def forward_shape(self, shape: Shape) -> Shape:
        return Size((*shape[:-1], shape[-1] + 1))

    def inverse_shape(self, shape: Shape) -> Shape:
        return Size((*shape[:-1], shape[-1] - 1))


class LowerCholeskyTransform(Transform):
    """The lower triangle of a matrix, with the exponential of its diagonal."""

    domain, codomain, _settings = independent(real, 2), constraints.lower_cholesky, ()

    def _call(self, x: Tensor) -> Tensor:
        return x.tril(-1) + diagonal_of(x).exp().diag_embed()

    def _inverse(self, y: Tensor) -> Tensor:
        return y.tril(-1) + diagonal_of(y).log().diag_embed()


class PositiveDefiniteTransform(Transform):
    """The matrix whose Cholesky factor is the `LowerCholeskyTransform` of `x`."""

    domain, codomain, _settings = independent(real, 2), constraints.positive_definite, ()

    def _call(self, x: Tensor) -> Tensor:
        return (lower := LowerCholeskyTransform()(x)) @ lower.mT

    def _inverse(self, y: Tensor) -> Tensor:
        return LowerCholeskyTransform().inv(gl.linalg.cholesky(y))


def correlation_factor(partial: Tensor) -> Tensor:
    """Rows of length 1, from the partial correlations below the diagonal."""
    eps = gl.finfo(partial.dtype).eps
    partial = partial.clamp(eps - 1, 1 - eps)
    left = _before((1 - partial[..., :-1].square()).sqrt().cumprod(-1), 1)
    return (partial + gl.eye(partial.shape[-1], dtype=partial.dtype, device=partial.device)) * left


class CorrCholeskyTransform(Transform):
    """`n (n - 1) / 2` numbers as the Cholesky factor of a correlation matrix of side `n`."""

    domain, codomain, bijective, _settings = real_vector, constraints.corr_cholesky, True, ()

    def _squares_left(self, y: Tensor) -> Tensor:
        return tril_matrix_to_vec(1 - _before(y[..., :-1].square().cumsum(-1), 0), -1)

    def _call(self, x: Tensor) -> Tensor:
        return correlation_factor(vec_to_tril_matrix(x.tanh(), -1))

    def _inverse(self, y: Tensor) -> Tensor:
        return (tril_matrix_to_vec(y, -1) * self._squares_left(y).rsqrt()).atanh()

    def log_abs_det_jacobian(self, x: Tensor, y: Tensor) -> Tensor:
        return (self._squares_left(y).log() / 2 + TanhTransform().log_abs_det_jacobian(x, y)).sum(
            -1
        )

    def forward_shape(self, shape: Shape) -> Shape:
        side = triangle_side("CorrCholeskyTransform", shape[-1]) + 1
        return Size((*shape[:-1], side, side))

    def inverse_shape(self, shape: Shape) -> Shape:
        side = shape[-1]
        return _with_end(self, shape, (side, side), (side * (side - 1) // 2,))
