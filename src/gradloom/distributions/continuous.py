"""Distributions of one real number."""

from __future__ import annotations

import math
from math import inf, nan, pi
from typing import Any, ClassVar

import gradloom as gl
from gradloom import special
from gradloom.distributions import constraints
from gradloom.distributions.constraints import nonnegative, positive, real, unit_interval
from gradloom.distributions.distribution import (
    Distribution,
    ExponentialFamily,
    Parameter,
    Shape,
    Validate,
    validated,
)
from gradloom.distributions.utils import log_beta
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.rejection import dirichlet, standard_gamma, von_mises

LOG_ROOT_TWO_PI = math.log(2 * pi) / 2


class _Symmetric(Distribution):
    """A standard shape, stretched by `scale` around `loc`."""

    arg_constraints: ClassVar[Any] = {"loc": real, "scale": positive}
    support: Any = real
    has_rsample = True
    loc: Tensor
    scale: Tensor

    def __init__(self, loc: Parameter, scale: Parameter, validate_args: Validate = None) -> None:
        self._start(validate_args, loc=loc, scale=scale)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    def _standardized(self, value: Tensor) -> Tensor:
        return (value - self.loc) / self.scale


class Normal(_Symmetric, ExponentialFamily):
    """The Gaussian with the mean `loc` and the standard deviation `scale`."""

    @property
    def stddev(self) -> Tensor:
        return self.scale

    @property
    def variance(self) -> Tensor:
        return self.scale.square()

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.loc + self._blank(self.loc, sample_shape).normal_() * self.scale

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return -0.5 * self._standardized(value).square() - self.scale.log() - LOG_ROOT_TWO_PI

    @validated
    def cdf(self, value: Tensor) -> Tensor:
        return special.ndtr(self._standardized(value))

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * special.ndtri(value)

    def entropy(self) -> Tensor:
        return self.scale.log() + (0.5 + LOG_ROOT_TWO_PI)


class Laplace(_Symmetric):
    """A density that falls as `exp(-|x - loc| / scale)`."""

    @property
    def variance(self) -> Tensor:
        return 2 * self.scale.square()

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        first, second = (self._blank(self.loc, sample_shape).exponential_() for _ in range(2))
        return self.loc + (first - second) * self.scale

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return -self._standardized(value).abs() - (2 * self.scale).log()

    @validated
    def cdf(self, value: Tensor) -> Tensor:
        z = self._standardized(value)
        return 0.5 - 0.5 * z.sign() * (-z.abs()).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc - self.scale * (value - 0.5).sign() * (-(2 * value - 1).abs()).log1p()

    def entropy(self) -> Tensor:
        return 1 + (2 * self.scale).log()


class Cauchy(_Symmetric):
    """The ratio of two Gaussians. Half of it lies within `scale` of `loc`."""

    @property
    def mean(self) -> Tensor:
        return gl.full_like(self.loc, nan)

    @property
    def variance(self) -> Tensor:
        return gl.full_like(self.loc, inf)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.loc + self._blank(self.loc, sample_shape).cauchy_() * self.scale

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return -self._standardized(value).square().log1p() - (pi * self.scale).log()

    @validated
    def cdf(self, value: Tensor) -> Tensor:
        return self._standardized(value).atan() / pi + 0.5

    def icdf(self, value: Tensor) -> Tensor:
        return self.loc + self.scale * (pi * (value - 0.5)).tan()

    def entropy(self) -> Tensor:
        return (4 * pi * self.scale).log()


class StudentT(_Symmetric):
    """Student's t with `df` degrees of freedom: a Gaussian with heavier tails."""

    arg_constraints: ClassVar[Any] = {"df": positive, "loc": real, "scale": positive}
    df: Tensor

    def __init__(
        self,
        df: Parameter,
        loc: Parameter = 0.0,
        scale: Parameter = 1.0,
        validate_args: Validate = None,
    ) -> None:
        self._start(validate_args, df=df, loc=loc, scale=scale)

    @property
    def mean(self) -> Tensor:
        return gl.where(self.df > 1, self.loc, nan)

    @property
    def variance(self) -> Tensor:
        finite = self.scale.square() * self.df / gl.where(self.df > 2, self.df - 2, 1)
        return gl.where(self.df > 2, finite, gl.where(self.df > 1, inf, nan))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise, half = self._blank(self.df, sample_shape).normal_(), self.df / 2
        return (
            self.loc + self.scale * noise * (standard_gamma(half.expand_as(noise)) / half).rsqrt()
        )

    def _log_width(self) -> Tensor:
        ratio = (self.df / 2).lgamma() - (self.df / 2 + 0.5).lgamma()
        return self.scale.log() + 0.5 * (pi * self.df).log() + ratio

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        falloff = (self._standardized(value).square() / self.df).log1p()
        return -0.5 * (self.df + 1) * falloff - self._log_width()

    def entropy(self) -> Tensor:
        half = self.df / 2
        return (half + 0.5) * ((half + 0.5).digamma() - half.digamma()) + self._log_width()


class Uniform(Distribution):
    """Even over [`low`, `high`)."""

    has_rsample = True
    low: Tensor
    high: Tensor

    def __init__(self, low: Parameter, high: Parameter, validate_args: Validate = None) -> None:
        self._start(validate_args, low=low, high=high)

    @property
    def arg_constraints(self) -> Any:
        return {"low": constraints.less_than(self.high), "high": constraints.greater_than(self.low)}

    @constraints.dependent_property(is_discrete=False, event_dim=0)
    def support(self) -> Any:
        return constraints.interval(self.low, self.high)

    @property
    def mean(self) -> Tensor:
        return (self.low + self.high) / 2

    @property
    def mode(self) -> Tensor:
        return gl.full_like(self.low, nan)

    @property
    def variance(self) -> Tensor:
        return (self.high - self.low).square() / 12

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.low + self._blank(self.low, sample_shape).uniform_() * (self.high - self.low)

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        is_inside = (self.low <= value) & (value < self.high)
        return is_inside.to(self.low.dtype).log() - (self.high - self.low).log()

    @validated
    def cdf(self, value: Tensor) -> Tensor:
        return ((value - self.low) / (self.high - self.low)).clamp(0, 1)

    def icdf(self, value: Tensor) -> Tensor:
        return self.low + value * (self.high - self.low)

    def entropy(self) -> Tensor:
        return (self.high - self.low).log()


class Exponential(ExponentialFamily):
    """The wait for an event that comes at a steady `rate`."""

    arg_constraints: ClassVar[Any] = {"rate": positive}
    support: Any = nonnegative
    has_rsample = True
    rate: Tensor

    def __init__(self, rate: Parameter, validate_args: Validate = None) -> None:
        self._start(validate_args, rate=rate)

    @property
    def mean(self) -> Tensor:
        return 1 / self.rate

    @property
    def mode(self) -> Tensor:
        return gl.zeros_like(self.rate)

    @property
    def variance(self) -> Tensor:
        return 1 / self.rate.square()

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self._blank(self.rate, sample_shape).exponential_() / self.rate

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return self.rate.log() - self.rate * value

    @validated
    def cdf(self, value: Tensor) -> Tensor:
        return -(-self.rate * value).expm1()

    def icdf(self, value: Tensor) -> Tensor:
        return -(-value).log1p() / self.rate

    def entropy(self) -> Tensor:
        return 1 - self.rate.log()


class Gamma(ExponentialFamily):
    """A density in proportion to `x ** (concentration - 1) * exp(-rate * x)`."""

    arg_constraints: ClassVar[Any] = {"concentration": positive, "rate": positive}
    support: Any = nonnegative
    has_rsample = True
    concentration: Tensor
    rate: Tensor

    def __init__(
        self, concentration: Parameter, rate: Parameter, validate_args: Validate = None
    ) -> None:
        self._start(validate_args, concentration=concentration, rate=rate)

    @property
    def mean(self) -> Tensor:
        return self.concentration / self.rate

    @property
    def mode(self) -> Tensor:
        return (self.concentration - 1).clamp(min=0) / self.rate

    @property
    def variance(self) -> Tensor:
        return self.concentration / self.rate.square()

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        x = (
            standard_gamma(self.concentration.expand(self._extended_shape(sample_shape)))
            / self.rate
        )
        return x.clamp(min=gl.finfo(x.dtype).tiny)

    def log_prob(self, value: Any) -> Tensor:
        value = gl.as_tensor(value, dtype=self.rate.dtype, device=self.rate.device)
        if self._validate_args:
            self._validate_sample(value)
        a, rate = self.concentration, self.rate
        return a * rate.log() + gl.xlogy(a - 1, value) - rate * value - a.lgamma()

    @validated
    def cdf(self, value: Tensor) -> Tensor:
        return gl.igamma(self.concentration, self.rate * value)

    def entropy(self) -> Tensor:
        a = self.concentration
        return a - self.rate.log() + a.lgamma() + (1 - a) * a.digamma()


class Chi2(Gamma):
    """The sum of the squares of `df` standard Gaussians."""

    arg_constraints: ClassVar[Any] = {"df": positive}

    def __init__(self, df: Parameter, validate_args: Validate = None) -> None:
        super().__init__(df / 2, 0.5, validate_args)

    @property
    def df(self) -> Tensor:
        """The degrees of freedom."""
        return 2 * self.concentration


class Beta(ExponentialFamily):
    """A density in proportion to `x ** (concentration1 - 1) * (1 - x) ** (concentration0 - 1)`."""

    arg_constraints: ClassVar[Any] = {"concentration1": positive, "concentration0": positive}
    support: Any = unit_interval
    has_rsample = True
    concentration1: Tensor
    concentration0: Tensor

    def __init__(
        self, concentration1: Parameter, concentration0: Parameter, validate_args: Validate = None
    ) -> None:
        self._start(validate_args, concentration1=concentration1, concentration0=concentration0)

    @property
    def mean(self) -> Tensor:
        return self.concentration1 / (self.concentration1 + self.concentration0)

    @property
    def mode(self) -> Tensor:
        return dirichlet_mode(gl.stack([self.concentration1, self.concentration0], -1))[..., 0]

    @property
    def variance(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return a * b / ((a + b).square() * (a + b + 1))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        pairs = gl.stack([self.concentration1, self.concentration0], -1)
        return dirichlet(pairs.expand((*sample_shape, *pairs.shape)))[..., 0]

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        a, b = self.concentration1, self.concentration0
        return gl.xlogy(a - 1, value) + special.xlog1py(b - 1, -value) - log_beta(a, b)

    def entropy(self) -> Tensor:
        a, b = self.concentration1, self.concentration0
        both = (a + b).digamma()
        return log_beta(a, b) - (a - 1) * (a.digamma() - both) - (b - 1) * (b.digamma() - both)


def dirichlet_mode(concentration: Tensor) -> Tensor:
    """Where every corner is a pole, it is the first corner."""
    excess, all_poles = (concentration - 1).clamp(min=0), (concentration < 1).all(-1, keepdim=True)
    excess = excess + (all_poles & (gl.arange(excess.shape[-1], device=excess.device) == 0))
    return excess / excess.sum(-1, keepdim=True)


class FisherSnedecor(Distribution):
    """The F distribution: a ratio of chi-squared numbers, each over its degrees of freedom."""

    arg_constraints: ClassVar[Any] = {"df1": positive, "df2": positive}
    support: Any = positive
    has_rsample = True
    df1: Tensor
    df2: Tensor

    def __init__(self, df1: Parameter, df2: Parameter, validate_args: Validate = None) -> None:
        self._start(validate_args, df1=df1, df2=df2)

    @property
    def mean(self) -> Tensor:
        return self.df2 / gl.where(self.df2 > 2, self.df2 - 2, nan)

    @property
    def mode(self) -> Tensor:
        return gl.where(self.df1 > 2, (self.df1 - 2) / self.df1 * self.df2 / (self.df2 + 2), nan)

    @property
    def variance(self) -> Tensor:
        m, n = self.df1, gl.where(self.df2 > 4, self.df2, nan)
        return 2 * n.square() * (m + n - 2) / (m * (n - 2).square() * (n - 4))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        above, below = (
            Gamma(df / 2, df, False).rsample(sample_shape) for df in (self.df1, self.df2)
        )
        return (above / below).clamp(min=gl.finfo(above.dtype).tiny)

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        a, b, ratio = self.df1 / 2, self.df2 / 2, self.df1 / self.df2
        return (
            a * ratio.log()
            + (a - 1) * value.log()
            - (a + b) * (ratio * value).log1p()
            - log_beta(a, b)
        )


class VonMises(Distribution):
    """An angle whose density is in proportion to `exp(concentration * cos(x - loc))`."""

    arg_constraints: ClassVar[Any] = {"loc": real, "concentration": positive}
    support: Any = real
    loc: Tensor
    concentration: Tensor

    def __init__(
        self, loc: Parameter, concentration: Parameter, validate_args: Validate = None
    ) -> None:
        self._start(validate_args, loc=loc, concentration=concentration)

    @property
    def mean(self) -> Tensor:
        return self.loc

    @property
    def mode(self) -> Tensor:
        return self.loc

    @property
    def variance(self) -> Tensor:
        return 1 - special.i1e(self.concentration) / special.i0e(self.concentration)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        angles = von_mises(self.concentration.expand(self._extended_shape(sample_shape)))
        return (angles + self.loc.detach() + pi) % (2 * pi) - pi

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        falloff = -2 * self.concentration * ((value - self.loc) / 2).sin().square()
        return falloff - (2 * pi * special.i0e(self.concentration)).log()
