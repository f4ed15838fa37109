"""Distributions of vectors and matrices."""

from __future__ import annotations

import math
from math import nan
from typing import Any, ClassVar

import gradloom as gl
from gradloom.distributions import constraints
from gradloom.distributions.constraints import independent, positive, real, real_vector
from gradloom.distributions.continuous import LOG_ROOT_TWO_PI, Beta, dirichlet_mode
from gradloom.distributions.distribution import (
    Distribution,
    ExponentialFamily,
    Parameter,
    Shape,
    Validate,
    validated,
)
from gradloom.distributions.transforms import correlation_factor
from gradloom.distributions.utils import diagonal_of, lazy_property, log_beta
from gradloom.graph.spec import ShapeError
from gradloom.linalg import cholesky, cholesky_ex, solve_triangular
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.rejection import dirichlet, standard_gamma

Matrix = Tensor | None
_MATRICES = {
    "covariance_matrix": constraints.positive_definite,
    "precision_matrix": constraints.positive_definite,
    "scale_tril": constraints.lower_cholesky,
}


class Dirichlet(ExponentialFamily):
    """Shares that sum to 1, with a density in proportion to `prod(x ** (concentration - 1))`."""

    arg_constraints: ClassVar[Any] = {"concentration": independent(positive, 1)}
    support: Any = constraints.simplex
    has_rsample = True
    concentration: Tensor

    def __init__(self, concentration: Tensor, validate_args: Validate = None) -> None:
        batch = self._keep({"concentration": 1}, {"concentration": concentration})
        super().__init__(batch, concentration.shape[-1:], validate_args)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.concentration.sum(-1, keepdim=True)

    @property
    def mode(self) -> Tensor:
        return dirichlet_mode(self.concentration)

    @property
    def variance(self) -> Tensor:
        return self.mean * (1 - self.mean) / (self.concentration.sum(-1, keepdim=True) + 1)

    def _log_volume(self) -> Tensor:
        return self.concentration.lgamma().sum(-1) - self.concentration.sum(-1).lgamma()

    def _mean_log(self) -> Tensor:
        return self.concentration.digamma() - self.concentration.sum(-1, keepdim=True).digamma()

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return dirichlet(self.concentration.expand(self._extended_shape(sample_shape)))

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return gl.xlogy(self.concentration - 1, value).sum(-1) - self._log_volume()

    def entropy(self) -> Tensor:
        return self._log_volume() - ((self.concentration - 1) * self._mean_log()).sum(-1)


def _times(matrices: Tensor, vectors: Tensor) -> Tensor:
    return (vectors.unsqueeze(-2) @ matrices.mT).squeeze(-2)


def _sum_of_squares(matrices: Tensor) -> Tensor:
    return matrices.square().sum((-2, -1))


def _log_determinant(triangles: Tensor) -> Tensor:
    return diagonal_of(triangles).log().sum(-1)


class _Covariant(Distribution):
    """It has a covariance, which it keeps as a Cholesky factor that the batch may share."""

    has_rsample = True
    _unbroadcasted_scale_tril: Any

    def _start_from(
        self, matrices: tuple[Matrix, ...], rank: int, validate_args: Validate, **other: Any
    ) -> None:
        """`matrices` are in the order of `_MATRICES`. An event has `rank` dimensions."""
        family, given = (
            type(self).__name__,
            {k: x for k, x in zip(_MATRICES, matrices) if x is not None},
        )
        if len(given) != 1:
            raise ValueError(f"{family}: expected one of {', '.join(_MATRICES)}, got {len(given)}")
        ((name, matrix),) = given.items()
        batch, size = self._keep({name: 2, "loc": 1}, given | other), matrix.shape[-1]
        if "loc" in other and other["loc"].shape[-1] != size:
            raise ShapeError(
                f"{family}: expected a loc of {size} elements, got {other['loc'].shape[-1]}"
            )
        Distribution.__init__(self, batch, (size,) * rank, validate_args)
        if name == "precision_matrix":
            # With its rows and columns reversed, this factorises as upper times lower.
            upper = cholesky(matrix.flip(-2, -1)).flip(-2, -1)
            ones = gl.eye(size, dtype=matrix.dtype, device=matrix.device)
            matrix = solve_triangular(upper.mT, ones, upper=False)
        self._unbroadcasted_scale_tril = cholesky(matrix) if name == "covariance_matrix" else matrix

    def _for_batch(self, matrix: Tensor) -> Tensor:
        return matrix.expand(self._batch_shape + matrix.shape[-2:])

    @lazy_property
    def scale_tril(self) -> Tensor:
        """The covariance's lower Cholesky factor."""
        return self._for_batch(self._unbroadcasted_scale_tril)

    @lazy_property
    def covariance_matrix(self) -> Tensor:
        """`scale_tril @ scale_tril.mT`."""
        return self._for_batch(self._unbroadcasted_scale_tril @ self._unbroadcasted_scale_tril.mT)

    @lazy_property
    def precision_matrix(self) -> Tensor:
        """The covariance's inverse."""
        return self._for_batch(self._unbroadcasted_scale_tril.cholesky_inverse())

    def _log_scale(self) -> Tensor:
        """Half the logarithm of the covariance's determinant."""
        return _log_determinant(self._unbroadcasted_scale_tril)

    def _whitened_size(self, columns: Tensor) -> Tensor:
        """The trace of `columns.mT @ precision_matrix @ columns`."""
        return _sum_of_squares(
            solve_triangular(self._unbroadcasted_scale_tril, columns, upper=False)
        )


class Gaussian(_Covariant):
    """What both forms of the multivariate normal share."""

    support: Any = real_vector
    loc: Tensor

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        distance = self._whitened_size((value - self.loc).unsqueeze(-1))
        return -0.5 * distance - self._log_scale() - self._event_shape[0] * LOG_ROOT_TWO_PI

    def entropy(self) -> Tensor:
        entropy = self._log_scale() + self._event_shape[0] * (0.5 + LOG_ROOT_TWO_PI)
        return entropy.expand(self._batch_shape)


class MultivariateNormal(Gaussian):
    """A Gaussian vector, given its covariance, the inverse of that, or its Cholesky factor."""

    arg_constraints: ClassVar[Any] = {"loc": real_vector, **_MATRICES}

    def __init__(
        self,
        loc: Tensor,
        covariance_matrix: Matrix = None,
        precision_matrix: Matrix = None,
        scale_tril: Matrix = None,
        validate_args: Validate = None,
    ) -> None:
        self._start_from(
            (covariance_matrix, precision_matrix, scale_tril), 1, validate_args, loc=loc
        )

    @property
    def variance(self) -> Tensor:
        return self._unbroadcasted_scale_tril.square().sum(-1).expand(self.loc.shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = self._blank(self.loc, sample_shape).normal_()
        return self.loc + _times(self._unbroadcasted_scale_tril, noise)


class LowRankMultivariateNormal(Gaussian):
    """A Gaussian vector with the covariance `cov_factor @ cov_factor.mT + diag(cov_diag)`."""

    arg_constraints: ClassVar[Any] = {
        "loc": real_vector,
        "cov_factor": independent(real, 2),
        "cov_diag": independent(positive, 1),
    }
    cov_factor: Tensor
    cov_diag: Tensor

    def __init__(
        self, loc: Tensor, cov_factor: Tensor, cov_diag: Tensor, validate_args: Validate = None
    ) -> None:
        given = {"loc": loc, "cov_factor": cov_factor, "cov_diag": cov_diag}
        batch = self._keep({"loc": 1, "cov_factor": 2, "cov_diag": 1}, given)
        if not loc.shape[-1] == cov_factor.shape[-2] == cov_diag.shape[-1]:
            raise ShapeError(
                "LowRankMultivariateNormal: expected shapes [..., n], [..., n, rank] and [..., n], "
                f"got {[list(x.shape) for x in given.values()]}"
            )
        super().__init__(batch, loc.shape[-1:], validate_args)
        # By Woodbury's identity, only a matrix of the factor's rank is ever factorised.
        self._factor, self._diagonal = cov_factor, cov_diag.unsqueeze(-1)
        ones = gl.eye(cov_factor.shape[-1], dtype=loc.dtype, device=loc.device)
        self._capacitance_tril = cholesky(ones + cov_factor.mT @ (cov_factor / self._diagonal))

    @lazy_property
    def _unbroadcasted_scale_tril(self) -> Tensor:
        return cholesky(self._factor @ self._factor.mT + self._diagonal.squeeze(-1).diag_embed())

    @property
    def variance(self) -> Tensor:
        return self.cov_factor.square().sum(-1) + self.cov_diag

    def _log_scale(self) -> Tensor:
        return _log_determinant(self._capacitance_tril) + self._diagonal.log().sum((-2, -1)) / 2

    def _whitened_size(self, columns: Tensor) -> Tensor:
        scaled = columns / self._diagonal
        explained = solve_triangular(self._capacitance_tril, self._factor.mT @ scaled, upper=False)
        return (columns * scaled).sum((-2, -1)) - _sum_of_squares(explained)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        own = self._blank(self.loc, sample_shape).normal_()
        shared = own.new_empty((*own.shape[:-1], self._factor.shape[-1])).normal_()
        return self.loc + _times(self._factor, shared) + self.cov_diag.sqrt() * own


class Wishart(_Covariant, ExponentialFamily):
    """The sum of the outer products of `df` Gaussian vectors that have the given covariance."""

    support: Any = constraints.positive_definite
    df: Tensor

    def __init__(
        self,
        df: Parameter,
        covariance_matrix: Matrix = None,
        precision_matrix: Matrix = None,
        scale_tril: Matrix = None,
        validate_args: Validate = None,
    ) -> None:
        self._start_from((covariance_matrix, precision_matrix, scale_tril), 2, validate_args, df=df)
        self.df = self.df.to(self._unbroadcasted_scale_tril.dtype)

    @property
    def arg_constraints(self) -> Any:
        return {**_MATRICES, "df": constraints.greater_than(self._event_shape[0] - 1)}

    @property
    def mean(self) -> Tensor:
        return self.df[..., None, None] * self.covariance_matrix

    @property
    def mode(self) -> Tensor:
        excess = self.df[..., None, None] - self._event_shape[0] - 1
        return gl.where(excess > 0, excess, nan) * self.covariance_matrix

    @property
    def variance(self) -> Tensor:
        own = diagonal_of(self.covariance_matrix).unsqueeze(-1)
        return self.df[..., None, None] * (self.covariance_matrix.square() + own * own.mT)

    def _half_degrees(self) -> Tensor:
        return (self.df.unsqueeze(-1) - gl.arange(self._event_shape[0], device=self.df.device)) / 2

    def _log_volume(self) -> Tensor:
        size = self._event_shape[0]
        return self.df * (self._log_scale() + size * math.log(2) / 2) + (self.df / 2).mvlgamma(size)

    def _mean_log_determinant(self) -> Tensor:
        return (self._half_degrees().digamma() + math.log(2)).sum(-1) + 2 * self._log_scale()

    def rsample(self, sample_shape: Shape = (), max_try_correction: int | None = None) -> Tensor:
        """By Bartlett's decomposition. A sample that rounding has made singular is drawn again."""

        def drawn() -> Tensor:
            noise = self._blank(self.df, sample_shape).normal_()
            lengths = (2 * standard_gamma(self._half_degrees().expand(noise.shape[:-1]))).sqrt()
            factor = self._unbroadcasted_scale_tril @ (noise.tril(-1) + lengths.diag_embed())
            return factor @ factor.mT

        sample = drawn()
        for _ in range(3 if max_try_correction is None else max_try_correction):
            is_sound = cholesky_ex(sample.detach()).info[..., None, None] == 0
            sample = gl.where(is_sound, sample, drawn())
        return sample

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        trace = (self.precision_matrix * value).sum((-2, -1))
        power = self.df - self._event_shape[0] - 1
        return (power * value.slogdet().logabsdet - trace) / 2 - self._log_volume()

    def _cross_entropy(self, other: Wishart) -> Tensor:
        trace = self.df * other._whitened_size(self._unbroadcasted_scale_tril)
        power = other.df - self._event_shape[0] - 1
        return other._log_volume() + (trace - power * self._mean_log_determinant()) / 2

    def entropy(self) -> Tensor:
        return self._cross_entropy(self)


class LKJCholesky(Distribution):
    """The Cholesky factor of correlations `C`, whose density is `det(C) ** (concentration - 1)`."""

    arg_constraints: ClassVar[Any] = {"concentration": positive}
    support: Any = constraints.corr_cholesky
    concentration: Tensor

    def __init__(
        self, dim: int, concentration: Parameter = 1.0, validate_args: Validate = None
    ) -> None:
        if dim < 2:
            raise ValueError(f"LKJCholesky: expected a dim of at least 2, got {dim}")
        self.dim = dim
        super().__init__(
            self._keep({}, {"concentration": concentration}), (dim, dim), validate_args
        )

    def _columns(self) -> tuple[Tensor, Tensor]:
        """A column's partial correlations are symmetric Beta numbers: their count and shape."""
        counts = gl.arange(self.dim - 1, 0, -1, device=self.concentration.device)
        counts = counts.to(self.concentration.dtype)
        return counts, self.concentration.unsqueeze(-1) + (counts - 1) / 2

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        shapes = self._columns()[1].unsqueeze(-2).expand((*self._batch_shape, self.dim, -1))
        partial = 2 * Beta(shapes, shapes, False).sample(sample_shape) - 1
        return correlation_factor(gl.cat([partial, partial[..., :1]], -1).tril(-1))

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        counts, shapes = self._columns()
        volume = counts * ((2 * shapes - 1) * math.log(2) + log_beta(shapes, shapes))
        return ((2 * shapes - 2) * diagonal_of(value)[..., 1:].log() - volume).sum(-1)
