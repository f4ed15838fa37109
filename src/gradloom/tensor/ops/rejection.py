"""Gamma, Dirichlet, von Mises, Poisson and binomial numbers, by rejection.

Every element makes a fixed number of attempts and keeps its first success, so nothing is read
back from the device. Fewer than one element in a million fails them all, and gets a central value.
"""

from __future__ import annotations

from collections.abc import Callable
from math import nan, pi
from typing import Any

from gradloom.graph import scalar as s
from gradloom.graph.derivative import with_derivative
from gradloom.graph.dtypes import DType, float64
from gradloom.graph.expr import Expr
from gradloom.tensor.core import DTypeError, Tensor, require_tensor
from gradloom.tensor.ops.conversion import finfo
from gradloom.tensor.ops.logic import refuse_any
from gradloom.tensor.ops.random import open_interval, philox, standard_normal, unit_interval
from gradloom.tensor.ops.rearranging import broadcast_tensors
from gradloom.tensor.ops.sampling import Bits, OptionalGenerator, sample
from gradloom.tensor.ops.special import to_precision
from gradloom.tensor.ops.special_formulas import gamma_quantile_slope, log_gamma_weight

__all__ = ["binomial", "poisson"]

# Below this mean, a count is found by adding up the probabilities of at most `_TERMS` values.
_SMALL, _TERMS = 10.0, 40


def _attempts(
    op: str, steps: list[Callable[..., Expr]], generator: OptionalGenerator, *given: Tensor
) -> Tensor:
    """Each step is a formula of the parameters and of the result so far, which is NaN at first."""
    require_tensor(op, *given)
    if not (dtype := given[0].dtype).is_floating_point:
        raise DTypeError(f"{op}: expected parameters of a floating type, got {dtype}")
    parameters = broadcast_tensors(*[x.detach().to(dtype.compute) for x in given])
    found = parameters[0].new_full(parameters[0].shape, nan)
    for step in steps:
        found = sample(op, step, found._spec, generator, found, *parameters)
    return found.to(dtype)


def _gamma_attempt(bits: Bits, dtype: DType, found: Expr, shape: Expr) -> Expr:
    """Marsaglia and Tsang's method, for a shape that is raised by 1 if it is below that."""
    z, u = standard_normal(*bits, dtype), open_interval(philox(*bits, bits[1])[0], dtype)
    d = s.where(shape < 1, shape + 1, shape) - 1 / 3
    step = z / s.sqrt(9 * d)
    growth = step * (3 + step * (3 + step))
    accepts = s.log(u) < 0.5 * z * z + d * (3 * s.log1p(step) - growth)
    return s.where(s.isnan(found) & accepts, d * (1 + step) * (1 + step) * (1 + step), found)


def _gamma_finish(bits: Bits, dtype: DType, found: Expr, shape: Expr) -> Expr:
    lowering = s.exp(s.log(open_interval(bits[0], dtype)) / shape)
    value = s.where(s.isnan(found), shape, found) * s.where(shape < 1, lowering, 1.0)
    return s.where(shape < 0, nan, value)


_reparameterised = to_precision(
    "standard_gamma",
    lambda shape, x, wide: with_derivative(
        x, (shape, lambda d: d * gamma_quantile_slope(shape, x, wide))
    ),
)


def standard_gamma(input: Tensor, generator: OptionalGenerator = None) -> Tensor:
    """Gamma numbers of shape `input` and rate 1. Each one's gradient is that of its quantile."""
    found = _attempts("standard_gamma", [*[_gamma_attempt] * 5, _gamma_finish], generator, input)
    return _reparameterised(input, found.clamp(min=finfo(found.dtype).tiny))


def dirichlet(input: Tensor, generator: OptionalGenerator = None) -> Tensor:
    """Shares that sum to 1 along the last dimension, with the concentrations in `input`."""
    # In logarithms, since the gamma numbers of a small shape underflow.
    shapes = input.to(input.dtype.compute)
    is_small, waits = shapes < 1, shapes.new_empty(shapes.shape).exponential_(generator=generator)
    logs = standard_gamma(shapes + is_small, generator).log() - is_small * waits / shapes
    limits = finfo(input.dtype)
    return logs.softmax(-1).clamp(limits.tiny, 1 - limits.eps / 2).to(input.dtype)


def _von_mises_attempt(bits: Bits, dtype: DType, found: Expr, kappa: Expr) -> Expr:
    """Best and Fisher's wrapped Cauchy envelope, in half angles so that small ones keep digits."""
    least = 0.5 + 0.5 / (s.sqrt(1 + 4 * kappa * kappa) + 2 * kappa)
    turn = pi * (open_interval(bits[0], dtype) - 0.5)
    half = s.atan2(s.sqrt(least / (least + 2 * kappa)) * s.sin(turn), s.cos(turn))
    level = least + 2 * kappa * s.sin(half) * s.sin(half)
    accepts = s.log(open_interval(bits[1], dtype) / level) <= 1 - level
    return s.where(s.isnan(found) & accepts, 2 * half, found)


def von_mises(concentration: Tensor) -> Tensor:
    """Angles around 0."""
    return _attempts("von_mises", [_von_mises_attempt] * 14, None, concentration).nan_to_num()


def _log_poisson(count: Expr, rate: Expr, dtype: DType) -> Expr:
    return log_gamma_weight(count + 1, rate, dtype is float64) - s.log(rate)


def _proposal(bits: Bits, dtype: DType, a: Expr, b: Expr, centre: Expr) -> tuple[Expr, Expr]:
    """Hörmann's transformed rejection: a count, and a uniform height under the hat there."""
    u = open_interval(bits[0], dtype) - 0.5
    edge = 0.5 - abs(u)
    count = s.floor((2 * a / edge + b) * u + centre)
    return count, open_interval(bits[1], dtype) / (a / (edge * edge) + b)


def _by_inversion(bits: Bits, dtype: DType, first: Expr, ratio: Callable[[int], Expr]) -> Expr:
    """Where the running total of the probabilities passes a draw. Each is `ratio` of the last."""
    left, term = unit_interval(*bits, dtype), first
    count: Any = 0.0
    for n in range(1, _TERMS):
        left, term = left - term, term * ratio(n)
        # Rounding may leave the total just short of the draw.
        count += s.cast((left >= 0) & (term > 1e-12), dtype)
    return count


def _poisson_attempt(bits: Bits, dtype: DType, found: Expr, rate: Expr) -> Expr:
    b = 0.931 + 2.53 * s.sqrt(rate)
    count, height = _proposal(bits, dtype, 0.02483 * b - 0.059, b, rate + 0.43)
    accepts = s.log(height * (1.1239 + 1.1328 / (b - 3.4))) <= _log_poisson(count, rate, dtype)
    return s.where(s.isnan(found) & (count >= 0) & accepts, count, found)


def _poisson_finish(bits: Bits, dtype: DType, found: Expr, rate: Expr) -> Expr:
    small = _by_inversion(bits, dtype, s.exp(-rate), lambda n: rate / n)
    return s.where(rate < _SMALL, small, s.where(s.isnan(found), s.floor(rate), found))


def poisson(input: Tensor, generator: OptionalGenerator = None) -> Tensor:
    """Poisson counts with the rates in `input`, in its type."""
    require_tensor("poisson", input)
    refuse_any("poisson", ~(input >= 0), ValueError, "poisson: expected rates of at least 0")
    return _attempts("poisson", [*[_poisson_attempt] * 11, _poisson_finish], generator, input)


def _binomial_attempt(bits: Bits, dtype: DType, found: Expr, n: Expr, p: Expr) -> Expr:
    """It counts the rarer outcome."""
    p = s.at_most(p, 1 - p)
    spread = s.sqrt(n * p * (1 - p))
    b = 1.15 + 2.53 * spread
    count, height = _proposal(bits, dtype, 0.0248 * b + 0.01 * p - 0.0873, b, n * p + 0.5)

    def log_weight(k: Expr) -> Expr:
        return _log_poisson(k, n * p, dtype) + _log_poisson(n - k, n * (1 - p), dtype)

    bound = log_weight(count) - log_weight(s.floor((n + 1) * p))
    accepts = s.log(height * (2.83 + 5.1 / b) * spread) <= bound
    return s.where(s.isnan(found) & (count >= 0) & (count <= n) & accepts, count, found)


def _binomial_finish(bits: Bits, dtype: DType, found: Expr, n: Expr, p: Expr) -> Expr:
    rare = s.at_least(s.at_most(p, 1 - p), 0.0)
    odds = rare / (1 - rare)
    ratio = lambda k: s.at_least(n - (k - 1), 0.0) * odds / k  # noqa: E731
    small = _by_inversion(bits, dtype, s.exp(n * s.log1p(-rare)), ratio)
    count = s.where(n * rare < _SMALL, small, s.where(s.isnan(found), s.floor(n * rare), found))
    return s.where(p > 0.5, n - count, count)


def binomial(count: Tensor, prob: Tensor, generator: OptionalGenerator = None) -> Tensor:
    """The successes in `count` trials that each have the probability `prob`."""
    steps = [*[_binomial_attempt] * 12, _binomial_finish]
    return _attempts("binomial", steps, generator, count, prob)
