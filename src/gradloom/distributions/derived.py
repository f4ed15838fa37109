"""Families that are a simpler one put through transforms."""

from __future__ import annotations

import math
from math import inf, nan, pi
from typing import Any, ClassVar

import gradloom as gl
from gradloom.distributions import constraints
from gradloom.distributions.composite import TransformedDistribution
from gradloom.distributions.constraints import nonnegative, positive, real
from gradloom.distributions.continuous import Cauchy, Exponential, Gamma, Normal, Uniform
from gradloom.distributions.distribution import Distribution, Parameter, Shape, Validate, validated
from gradloom.distributions.transforms import (
    AbsTransform,
    AffineTransform,
    ExpTransform,
    PowerTransform,
    StickBreakingTransform,
)
from gradloom.distributions.utils import broadcast_all, euler_constant, log_beta
from gradloom.tensor.core import Tensor


def _exponential(like: Tensor) -> Exponential:
    return Exponential(gl.ones_like(like), False)


class LogNormal(TransformedDistribution):
    """The exponential of `Normal(loc, scale)`."""

    arg_constraints: ClassVar[Any] = {"loc": real, "scale": positive}
    support: Any = positive
    loc: Tensor
    scale: Tensor

    def __init__(self, loc: Parameter, scale: Parameter, validate_args: Validate = None) -> None:
        self._keep({}, {"loc": loc, "scale": scale})
        super().__init__(Normal(self.loc, self.scale, False), ExpTransform(), validate_args)

    @property
    def mean(self) -> Tensor:
        return (self.loc + self.scale.square() / 2).exp()

    @property
    def mode(self) -> Tensor:
        return (self.loc - self.scale.square()).exp()

    @property
    def variance(self) -> Tensor:
        return self.scale.square().expm1() * self.mean.square()

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() + self.loc


class LogisticNormal(TransformedDistribution):
    """Shares that sum to 1, from Gaussians by `StickBreakingTransform`."""

    arg_constraints: ClassVar[Any] = {"loc": real, "scale": positive}
    support: Any = constraints.simplex

    def __init__(self, loc: Parameter, scale: Parameter, validate_args: Validate = None) -> None:
        loc, scale = (x if x.ndim else x.unsqueeze(0) for x in broadcast_all(loc, scale))
        self._keep({}, {"loc": loc, "scale": scale})
        super().__init__(Normal(loc, scale, False), StickBreakingTransform(), validate_args)


class _Folded(TransformedDistribution):
    """The size of a number that is symmetric around 0."""

    arg_constraints: ClassVar[Any] = {"scale": positive}
    support: Any = nonnegative
    scale: Tensor
    _whole: Any

    def __init__(self, scale: Parameter, validate_args: Validate = None) -> None:
        self._keep({}, {"scale": scale})
        super().__init__(self._whole(0, self.scale, False), AbsTransform(), validate_args)

    @property
    def mode(self) -> Tensor:
        return gl.zeros_like(self.scale)

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return gl.where(value >= 0, self.base_dist.log_prob(value) + math.log(2), -inf)

    @validated
    def cdf(self, value: Tensor) -> Tensor:
        return 2 * self.base_dist.cdf(value) - 1

    def icdf(self, prob: Tensor) -> Tensor:
        return self.base_dist.icdf((prob + 1) / 2)

    def entropy(self) -> Tensor:
        return self.base_dist.entropy() - math.log(2)


class HalfNormal(_Folded):
    """The size of `Normal(0, scale)`."""

    _whole = Normal

    @property
    def mean(self) -> Tensor:
        return self.scale * math.sqrt(2 / pi)

    @property
    def variance(self) -> Tensor:
        return self.scale.square() * (1 - 2 / pi)


class HalfCauchy(_Folded):
    """The size of `Cauchy(0, scale)`."""

    _whole = Cauchy

    @property
    def mean(self) -> Tensor:
        return gl.full_like(self.scale, inf)

    @property
    def variance(self) -> Tensor:
        return self.mean


class Gumbel(TransformedDistribution):
    """The largest of many draws: `cdf(x) = exp(-exp((loc - x) / scale))`."""

    arg_constraints: ClassVar[Any] = {"loc": real, "scale": positive}
    support: Any = real
    loc: Tensor
    scale: Tensor

    def __init__(self, loc: Parameter, scale: Parameter, validate_args: Validate = None) -> None:
        self._keep({}, {"loc": loc, "scale": scale})
        steps = [ExpTransform().inv, AffineTransform(self.loc, -self.scale)]
        super().__init__(_exponential(self.loc), steps, validate_args)

    @property
    def mean(self) -> Tensor:
        return self.loc + euler_constant * self.scale

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return (pi * self.scale).square() / 6

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        shortfall = (self.loc - value) / self.scale
        return shortfall - shortfall.exp() - self.scale.log()

    def cdf(self, value: Tensor) -> Tensor:
        return (-((self.loc - value) / self.scale).exp()).exp()

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc - self.scale * (-value.log()).log()

    def entropy(self) -> Tensor:
        return self.scale.log() + (1 + euler_constant)


class Weibull(TransformedDistribution):
    """A lifetime: `cdf(x) = 1 - exp(-(x / scale) ** concentration)`."""

    arg_constraints: ClassVar[Any] = {"scale": positive, "concentration": positive}
    support: Any = positive
    scale: Tensor
    concentration: Tensor

    def __init__(
        self, scale: Parameter, concentration: Parameter, validate_args: Validate = None
    ) -> None:
        self._keep({}, {"scale": scale, "concentration": concentration})
        steps = [PowerTransform(1 / self.concentration), AffineTransform(0, self.scale)]
        super().__init__(_exponential(self.scale), steps, validate_args)

    def _moment(self, n: int) -> Tensor:
        return self.scale**n * (1 + n / self.concentration).lgamma().exp()

    @property
    def mean(self) -> Tensor:
        return self._moment(1)

    @property
    def mode(self) -> Tensor:
        return self.scale * (1 - 1 / self.concentration).clamp(min=0) ** (1 / self.concentration)

    @property
    def variance(self) -> Tensor:
        return self._moment(2) - self._moment(1).square()

    def entropy(self) -> Tensor:
        k = self.concentration
        return euler_constant * (1 - 1 / k) + (self.scale / k).log() + 1


class Pareto(TransformedDistribution):
    """A power law from `scale` up: `cdf(x) = 1 - (scale / x) ** alpha`."""

    arg_constraints: ClassVar[Any] = {"alpha": positive, "scale": positive}
    scale: Tensor
    alpha: Tensor

    def __init__(self, scale: Parameter, alpha: Parameter, validate_args: Validate = None) -> None:
        self._keep({}, {"scale": scale, "alpha": alpha})
        steps = [ExpTransform(), AffineTransform(0, self.scale)]
        super().__init__(Exponential(self.alpha, False), steps, validate_args)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:
        return constraints.greater_than_eq(self.scale)

    @property
    def mean(self) -> Tensor:
        return self.alpha * self.scale / (self.alpha - 1).clamp(min=0)

    @property
    def mode(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.mean.square() / (self.alpha * (self.alpha - 2).clamp(min=0))

    def entropy(self) -> Tensor:
        return (self.scale / self.alpha).log() + 1 + 1 / self.alpha


class InverseGamma(TransformedDistribution):
    """The reciprocal of `Gamma(concentration, rate)`."""

    arg_constraints: ClassVar[Any] = Gamma.arg_constraints
    support: Any = positive
    concentration: Tensor
    rate: Tensor

    def __init__(
        self, concentration: Parameter, rate: Parameter, validate_args: Validate = None
    ) -> None:
        self._keep({}, {"concentration": concentration, "rate": rate})
        base = Gamma(self.concentration, self.rate, False)
        super().__init__(base, PowerTransform(-self.rate.new_ones(())), validate_args)

    @property
    def mean(self) -> Tensor:
        return self.rate / (self.concentration - 1).clamp(min=0)

    @property
    def mode(self) -> Tensor:
        return self.rate / (self.concentration + 1)

    @property
    def variance(self) -> Tensor:
        return self.mean.square() / (self.concentration - 2).clamp(min=0)

    def entropy(self) -> Tensor:
        a = self.concentration
        return a + self.rate.log() + a.lgamma() - (1 + a) * a.digamma()


class Kumaraswamy(TransformedDistribution):
    """Much like `Beta`, with `cdf(x) = 1 - (1 - x ** concentration1) ** concentration0`."""

    arg_constraints: ClassVar[Any] = {"concentration1": positive, "concentration0": positive}
    support: Any = constraints.unit_interval
    concentration1: Tensor
    concentration0: Tensor

    def __init__(
        self, concentration1: Parameter, concentration0: Parameter, validate_args: Validate = None
    ) -> None:
        self._keep({}, {"concentration1": concentration1, "concentration0": concentration0})
        a, b = self.concentration1, self.concentration0
        steps = [PowerTransform(1 / b), AffineTransform(1.0, -1.0), PowerTransform(1 / a)]
        super().__init__(Uniform(gl.zeros_like(a), 1, False), steps, validate_args)

    def _moment(self, n: int) -> Tensor:
        return (
            self.concentration0 * log_beta(1 + n / self.concentration1, self.concentration0).exp()
        )

    @property
    def mean(self) -> Tensor:
        return self._moment(1)

    @property
    def mode(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return gl.where((a < 1) | (b < 1), nan, ((a - 1) / (a * b - 1)) ** (1 / a))

    @property
    def variance(self) -> Tensor:
        return self._moment(2) - self._moment(1).square()

    def entropy(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return 1 - 1 / b + (1 - 1 / a) * ((b + 1).digamma() + euler_constant) - (a * b).log()


class GeneralizedPareto(Distribution):
    """What exceeds `loc`: a power law, exponential or bounded, by the sign of `concentration`."""

    arg_constraints: ClassVar[Any] = {"loc": real, "scale": positive, "concentration": real}
    has_rsample = True
    loc: Tensor
    scale: Tensor
    concentration: Tensor

    def __init__(
        self,
        loc: Parameter,
        scale: Parameter,
        concentration: Parameter,
        validate_args: Validate = None,
    ) -> None:
        self._start(validate_args, loc=loc, scale=scale, concentration=concentration)

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:
        end = gl.where(self.concentration < 0, self.loc - self.scale / self.concentration, inf)
        return constraints.interval(self.loc, end)

    @property
    def mean(self) -> Tensor:
        return self.loc + self.scale / gl.where(self.concentration < 1, 1 - self.concentration, nan)

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        c = self.concentration
        return (self.scale / (1 - c)).square() / gl.where(c < 0.5, 1 - 2 * c, nan)

    def _bent(self, function: Any, x: Tensor) -> Tensor:
        """`function(concentration * x) / concentration`, whose limit at 0 is `x`."""
        is_flat = self.concentration == 0
        c = gl.where(is_flat, 1, self.concentration)
        return gl.where(is_flat, x, function(self.concentration * x) / c)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(self._blank(self.loc, sample_shape).uniform_())

    @validated
    def log_survival_function(self, value: Tensor) -> Tensor:
        """`log(1 - cdf(value))`."""
        return -self._bent(gl.log1p, (value - self.loc) / self.scale)

    def log_prob(self, value: Tensor) -> Tensor:
        return (1 + self.concentration) * self.log_survival_function(value) - self.scale.log()

    def log_cdf(self, value: Tensor) -> Tensor:
        """`log(cdf(value))`."""
        return self.cdf(value).log()

    def cdf(self, value: Tensor) -> Tensor:
        return -self.log_survival_function(value).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * self._bent(gl.expm1, -(-value).log1p())

    def entropy(self) -> Tensor:
        return self.scale.log() + self.concentration + 1
