"""Distributions of trials, classes and counts."""

from __future__ import annotations

import operator
from math import nan
from typing import Any, ClassVar

import gradloom as gl
from gradloom.distributions import constraints
from gradloom.distributions.constraints import nonnegative, nonnegative_integer, real, unit_interval
from gradloom.distributions.distribution import (
    Distribution,
    ExponentialFamily,
    Parameter,
    Shape,
    Validate,
    validated,
)
from gradloom.distributions.utils import lazy_property, logits_to_probs, probs_to_logits
from gradloom.nn.functional import logsigmoid
from gradloom.special import xlog1py
from gradloom.tensor.core import Size, Tensor
from gradloom.tensor.ops.rejection import standard_gamma

Chances = Parameter | None


class _Weighted(Distribution):
    """It is given `probs` or `logits`, and works out the other when asked."""

    _is_binary: bool
    # The one that was given.
    _param: Tensor

    def _start_from(
        self, probs: Any, logits: Any, validate_args: Validate, events: Shape = (), **others: Any
    ) -> None:
        if (probs is None) == (logits is None):
            raise ValueError(
                f"{type(self).__name__}: expected either probs or logits, and not both"
            )
        name, given = ("logits", logits) if probs is None else ("probs", probs)
        batch = self._keep({name: int(not self._is_binary)}, {name: given, **others})
        self._param, self._batched = getattr(self, name), (name, "_param", *others)
        Distribution.__init__(self, batch, events, validate_args)

    @lazy_property
    def logits(self) -> Tensor:
        """The logarithms of the probabilities or, for a trial, of its odds."""
        return probs_to_logits(self.probs, self._is_binary)

    @lazy_property
    def probs(self) -> Tensor:
        """The probabilities."""
        return logits_to_probs(self.logits, self._is_binary)

    @property
    def param_shape(self) -> Size:
        """The shape of `probs` and `logits`."""
        return self._param.shape


class Trials(_Weighted):
    """Of trials that succeed with the probability `probs`."""

    arg_constraints: ClassVar[Any] = {"probs": unit_interval, "logits": real}
    _is_binary = True

    def __init__(
        self, probs: Chances = None, logits: Chances = None, validate_args: Validate = None
    ) -> None:
        self._start_from(probs, logits, validate_args)

    def _log_chance(self, successes: Any, failures: Any) -> Tensor:
        return successes * logsigmoid(self.logits) + failures * logsigmoid(-self.logits)


class Bernoulli(Trials, ExponentialFamily):
    """1 with the probability `probs`, and otherwise 0."""

    support: Any = constraints.boolean
    has_enumerate_support = True

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return gl.where(self.probs == 0.5, nan, (self.probs > 0.5).to(self.probs.dtype))

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return gl.bernoulli(self.probs.detach().expand(self._extended_shape(sample_shape)))

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_chance(value, 1 - value)

    def entropy(self) -> Tensor:
        return -self._log_chance(self.probs, 1 - self.probs)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(_counting(self._param, 2), expand)


def _counting(like: Tensor, count: int) -> Tensor:
    return gl.arange(count, dtype=like.dtype, device=like.device)


class Geometric(Trials):
    """The failures before the first success."""

    support: Any = nonnegative_integer

    def __init__(
        self, probs: Chances = None, logits: Chances = None, validate_args: Validate = None
    ) -> None:
        super().__init__(probs, logits, validate_args)
        if self._validate_args and probs is not None:
            self._require("the parameter probs", constraints.positive, self.probs)

    @property
    def mean(self) -> Tensor:
        return 1 / self.probs - 1

    @property
    def mode(self) -> Tensor:
        return gl.zeros_like(self.probs)

    @property
    def variance(self) -> Tensor:
        return (1 / self.probs - 1) / self.probs

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        waits = self._blank(self.probs, sample_shape).exponential_()
        return (waits / -(-self.probs.detach()).log1p()).floor()

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return xlog1py(value, -self.probs) + self.probs.log()

    def entropy(self) -> Tensor:
        return -self._log_chance(self.probs, 1 - self.probs) / self.probs


class Binomial(Trials):
    """The successes in `total_count` trials."""

    arg_constraints: ClassVar[Any] = {"total_count": nonnegative_integer, **Trials.arg_constraints}
    has_enumerate_support = True
    total_count: Tensor

    def __init__(
        self,
        total_count: Parameter = 1,
        probs: Chances = None,
        logits: Chances = None,
        validate_args: Validate = None,
    ) -> None:
        self._start_from(probs, logits, validate_args, total_count=total_count)
        self.total_count = self.total_count.to(self._param.dtype)

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> Any:
        return constraints.integer_interval(0, self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def mode(self) -> Tensor:
        return ((self.total_count + 1) * self.probs).floor().minimum(self.total_count)

    @property
    def variance(self) -> Tensor:
        return self.total_count * self.probs * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return gl.binomial(self.total_count.expand(self._extended_shape(sample_shape)), self.probs)

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        failures = self.total_count - value
        orders = (self.total_count + 1).lgamma() - (value + 1).lgamma() - (failures + 1).lgamma()
        return orders + self._log_chance(value, failures)

    def entropy(self) -> Tensor:
        logs = self.log_prob(self.enumerate_support(False))
        return -(logs.exp() * logs).sum(0)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if (most := int(self.total_count.max())) != self.total_count.min():
            raise self._lacks("enumeration where total_count varies over the batch")
        return self._enumerated(_counting(self._param, most + 1), expand)


class NegativeBinomial(Trials):
    """The successes before `total_count` failures, which need not be a whole number."""

    arg_constraints: ClassVar[Any] = {
        "total_count": constraints.greater_than_eq(0),
        "probs": constraints.half_open_interval(0.0, 1.0),
        "logits": real,
    }
    support: Any = nonnegative_integer
    total_count: Tensor

    def __init__(
        self,
        total_count: Parameter,
        probs: Chances = None,
        logits: Chances = None,
        validate_args: Validate = None,
    ) -> None:
        self._start_from(probs, logits, validate_args, total_count=total_count)
        self.total_count = self.total_count.to(self._param.dtype)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.logits.exp()

    @property
    def mode(self) -> Tensor:
        return ((self.total_count - 1) * self.logits.exp()).floor().clamp(min=0)

    @property
    def variance(self) -> Tensor:
        return self.mean / (-self.logits).sigmoid()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        counts = self.total_count.detach().expand(self._extended_shape(sample_shape))
        return gl.poisson(standard_gamma(counts) * self.logits.exp())

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        # With no trials at all there is one order, which these poles would make NaN.
        count = gl.where(self.total_count + value == 0, 1, self.total_count)
        orders = (count + value).lgamma() - count.lgamma() - (value + 1).lgamma()
        return orders + self._log_chance(value, self.total_count)


class Poisson(ExponentialFamily):
    """The events in a unit of time, when they come at a steady `rate`."""

    arg_constraints: ClassVar[Any] = {"rate": nonnegative}
    support: Any = nonnegative_integer
    rate: Tensor

    def __init__(self, rate: Parameter, validate_args: Validate = None) -> None:
        self._start(validate_args, rate=rate)

    @property
    def mean(self) -> Tensor:
        return self.rate

    @property
    def mode(self) -> Tensor:
        return self.rate.floor()

    @property
    def variance(self) -> Tensor:
        return self.rate

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return gl.poisson(self.rate.expand(self._extended_shape(sample_shape)))

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return gl.xlogy(value, self.rate) - self.rate - (value + 1).lgamma()


class Classes(_Weighted):
    """Of classes whose weights lie along the last dimension. They are scaled to sum to 1."""

    arg_constraints: ClassVar[Any] = {
        "probs": constraints.simplex,
        "logits": constraints.real_vector,
    }
    _is_binary = False
    # Whether an event has an element for each class.
    _has_vector_events = True

    def __init__(
        self,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: Validate = None,
    ) -> None:
        given = logits if probs is None else probs
        events = given.shape[-1:] if isinstance(given, Tensor) else ()
        if events:
            probs = None if probs is None else probs / probs.sum(-1, keepdim=True)
            logits = (
                None if logits is None else logits.to(gl.result_type(logits, 1.0)).log_softmax(-1)
            )
        self._start_from(probs, logits, validate_args, events if self._has_vector_events else ())
        self._num_events = events[0]  # type: ignore[misc]

    def _drawn(self, sample_shape: Shape) -> Tensor:
        count, rows = Size(sample_shape).numel(), self.probs.reshape(-1, self._num_events)
        drawn = gl.multinomial(rows, max(count, 1), True)[:, :count]
        return drawn.T.reshape((*sample_shape, *self._batch_shape))

    def _log_chance(self, ids: Tensor) -> Tensor:
        ids, logits = gl.broadcast_tensors(ids.long().unsqueeze(-1), self.logits)
        return logits.gather(-1, ids[..., :1]).squeeze(-1)

    def _one_hot(self, ids: Tensor) -> Tensor:
        classes = gl.arange(self._num_events, device=ids.device)
        return (ids.unsqueeze(-1) == classes).to(self._param.dtype)

    def _class_entropy(self) -> Tensor:
        # A masked class has a logit of -inf.
        return -(self.probs * self.logits.clamp(min=gl.finfo(self.logits.dtype).min)).sum(-1)


class Categorical(Classes):
    """An index along the last dimension, drawn by the weights `probs` or `exp(logits)`."""

    has_enumerate_support = True
    _has_vector_events = False

    @constraints.dependent_property(is_discrete=True, event_dim=0)
    def support(self) -> Any:
        return constraints.integer_interval(0, self._num_events - 1)

    @property
    def mean(self) -> Tensor:
        return self._param.new_full(self._batch_shape, nan)

    @property
    def mode(self) -> Tensor:
        return self.probs.argmax(-1)

    @property
    def variance(self) -> Tensor:
        return self.mean

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self._drawn(sample_shape)

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_chance(value)

    def entropy(self) -> Tensor:
        return self._class_entropy()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        return self._enumerated(gl.arange(self._num_events, device=self._param.device), expand)


class OneHotCategorical(Classes):
    """As `Categorical`, with each sample as a vector that has a single 1."""

    support: Any = constraints.one_hot
    has_enumerate_support = True

    @property
    def mean(self) -> Tensor:
        return self.probs

    @property
    def mode(self) -> Tensor:
        return self._one_hot(self.probs.argmax(-1))

    @property
    def variance(self) -> Tensor:
        return self.probs * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self._one_hot(self._drawn(sample_shape))

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        return self._log_chance(value.argmax(-1))

    def entropy(self) -> Tensor:
        return self._class_entropy()

    def enumerate_support(self, expand: bool = True) -> Tensor:
        classes = gl.arange(self._num_events, device=self._param.device)
        return self._enumerated(self._one_hot(classes), expand)


class OneHotCategoricalStraightThrough(OneHotCategorical):
    """Its `rsample` is one-hot, and has the gradient of `probs`."""

    has_rsample = True

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.sample(sample_shape) + (self.probs - self.probs.detach())


class Multinomial(Classes):
    """How often each class comes up in `total_count` draws."""

    def __init__(
        self,
        total_count: int = 1,
        probs: Tensor | None = None,
        logits: Tensor | None = None,
        validate_args: Validate = None,
    ) -> None:
        self.total_count = operator.index(total_count)
        super().__init__(probs, logits, validate_args)

    @constraints.dependent_property(is_discrete=True, event_dim=1)
    def support(self) -> Any:
        return constraints.multinomial(self.total_count)

    @property
    def mean(self) -> Tensor:
        return self.total_count * self.probs

    @property
    def variance(self) -> Tensor:
        return self.total_count * self.probs * (1 - self.probs)

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        drawn = self._drawn((self.total_count, *sample_shape)).movedim(0, -1)
        counts = drawn.new_zeros(self._extended_shape(sample_shape))
        return counts.scatter_add(-1, drawn, gl.ones_like(drawn)).to(self._param.dtype)

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        orders = (value.sum(-1) + 1).lgamma() - (value + 1).lgamma().sum(-1)
        return orders + (value * self.logits.clamp(min=gl.finfo(self.logits.dtype).min)).sum(-1)

    def entropy(self) -> Tensor:
        counts = _counting(self._param, self.total_count + 1)
        each = Binomial(self.total_count, self.probs.unsqueeze(-1), validate_args=False)
        repeats = (each.log_prob(counts).exp() * (counts + 1).lgamma()).sum((-2, -1))
        return self.total_count * self._class_entropy() - (counts[-1] + 1).lgamma() + repeats
