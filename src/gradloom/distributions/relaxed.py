"""Continuous stand-ins for trials and classes, whose samples have gradients."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import gradloom as gl
from gradloom.distributions import constraints
from gradloom.distributions.composite import TransformedDistribution
from gradloom.distributions.discrete import Chances, Classes, Trials
from gradloom.distributions.distribution import (
    ExponentialFamily,
    Parameter,
    Shape,
    Validate,
    validated,
)
from gradloom.distributions.transforms import ExpTransform, SigmoidTransform
from gradloom.distributions.utils import as_tensors, clamp_probs, probs_to_logits
from gradloom.nn.functional import logsigmoid
from gradloom.tensor.core import Tensor


class LogitRelaxedBernoulli(Trials):
    """The logit of a `RelaxedBernoulli`."""

    support: Any = constraints.real
    has_rsample = True

    def __init__(
        self,
        temperature: Parameter,
        probs: Chances = None,
        logits: Chances = None,
        validate_args: Validate = None,
    ) -> None:
        self.temperature = temperature
        super().__init__(probs, logits, validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        noise = clamp_probs(self._blank(self._param, sample_shape).uniform_()).logit()
        return (self.logits + noise) / self.temperature

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        noise = value * self.temperature - self.logits
        return logsigmoid(noise) + logsigmoid(-noise) + as_tensors(noise, self.temperature)[1].log()


class ExpRelaxedCategorical(Classes):
    """The logarithm of a `RelaxedOneHotCategorical`."""

    support: Any = constraints.real_vector
    has_rsample = True

    def __init__(
        self,
        temperature: Parameter,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: Validate = None,
    ) -> None:
        self.temperature = temperature
        super().__init__(probs, logits, validate_args)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        uniform = clamp_probs(self._blank(self._param, sample_shape).uniform_())
        return ((self.logits - (-uniform.log()).log()) / self.temperature).log_softmax(-1)

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        logs, count = (self.logits - value * self.temperature).log_softmax(-1), self._num_events
        return (
            logs.sum(-1)
            + math.lgamma(count)
            + (count - 1) * as_tensors(logs, self.temperature)[1].log()
        )


class _Relaxed(TransformedDistribution):
    arg_constraints: ClassVar[Any] = {}
    _base: Any
    _transform: Any

    def __init__(
        self,
        temperature: Parameter,
        probs: Chances = None,
        logits: Chances = None,
        validate_args: Validate = None,
    ) -> None:
        base = self._base(temperature, probs, logits, validate_args)
        super().__init__(base, self._transform(), False)
        self._validate_args = base._validate_args

    temperature = property(lambda self: self.base_dist.temperature)
    probs = property(lambda self: self.base_dist.probs)
    logits = property(lambda self: self.base_dist.logits)


class RelaxedBernoulli(_Relaxed):
    """A number between 0 and 1, which tends to a `Bernoulli` as the `temperature` falls."""

    arg_constraints: ClassVar[Any] = Trials.arg_constraints
    support: Any = constraints.unit_interval
    _base, _transform = LogitRelaxedBernoulli, SigmoidTransform


class RelaxedOneHotCategorical(_Relaxed):
    """The Gumbel softmax: shares that tend to a `OneHotCategorical` as the `temperature` falls."""

    arg_constraints: ClassVar[Any] = Classes.arg_constraints
    support: Any = constraints.simplex
    _base, _transform = ExpRelaxedCategorical, ExpTransform


class ContinuousBernoulli(Trials, ExponentialFamily):
    """A density on [0, 1] in proportion to `probs ** x * (1 - probs) ** (1 - x)`.

    `lims` is a hint: series keep it accurate around `probs=0.5`.
    """

    support: Any = constraints.unit_interval
    has_rsample = True

    def __init__(
        self,
        probs: Chances = None,
        logits: Chances = None,
        lims: Sequence[float] = (0.499, 0.501),
        validate_args: Validate = None,
    ) -> None:
        super().__init__(probs, logits, validate_args)

    def _of_logits(self, closed_form: Any, series: Sequence[float]) -> Tensor:
        """Near 0 the closed form cancels, and its Taylor series takes over."""
        is_near, near = self.logits.abs() < 0.25, gl.zeros_like(self.logits)
        for term in reversed(series):
            near = near * self.logits.clamp(-1, 1) + term
        return gl.where(is_near, near, closed_form(gl.where(is_near, 1, self.logits)))

    def _log_volume(self) -> Tensor:
        series = 0, 1 / 2, 1 / 24, 0, -1 / 2880, 0, 1 / 181440, 0, -1 / 9676800
        return self._of_logits(lambda t: t.relu() + (-(-t.abs()).expm1() / t.abs()).log(), series)

    @property
    def mean(self) -> Tensor:
        series = 1 / 2, 1 / 12, 0, -1 / 720, 0, 1 / 30240, 0, -1 / 1209600
        return self._of_logits(lambda t: 0.5 + 0.5 / (t / 2).tanh() - 1 / t, series)

    @property
    def variance(self) -> Tensor:
        series = 1 / 12, 0, -1 / 240, 0, 1 / 6048, 0, -1 / 172800, 0, 1 / 5322240
        return self._of_logits(lambda t: t**-2 - 0.25 * (t / 2).sinh() ** -2, series)

    def _tilt(self) -> tuple[Tensor, Tensor, Tensor]:
        """The finite logits, whether they are all but 0, and the same with 1 in those places."""
        tilt = probs_to_logits(self.probs, True)
        return tilt, (is_flat := tilt.abs() < 1e-4), gl.where(is_flat, 1, tilt)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.icdf(self._blank(self._param, sample_shape).uniform_())

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return value * self.logits - self._log_volume()

    @validated
    def cdf(self, value: Tensor) -> Tensor:
        (tilt, is_flat, safe), x = self._tilt(), value.clamp(0, 1)
        return gl.where(is_flat, x + tilt * x * (x - 1) / 2, (safe * x).expm1() / safe.expm1())

    def icdf(self, value: Tensor) -> Tensor:
        tilt, is_flat, safe = self._tilt()
        nearly = value - tilt * value * (value - 1) / 2
        return gl.where(is_flat, nearly, (value * safe.expm1()).log1p() / safe).clamp(0, 1)

    def entropy(self) -> Tensor:
        return self._log_volume() - self.mean * self.logits
