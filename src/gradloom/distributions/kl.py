"""Kullback-Leibler divergences, in closed form."""

from __future__ import annotations

import math
import warnings
from collections.abc import Callable
from math import inf
from typing import Any

import gradloom as gl
from gradloom.distributions.composite import Independent, TransformedDistribution
from gradloom.distributions.continuous import (
    LOG_ROOT_TWO_PI,
    Beta,
    Cauchy,
    Exponential,
    Gamma,
    Laplace,
    Normal,
    Uniform,
)
from gradloom.distributions.derived import Gumbel, HalfNormal, Pareto
from gradloom.distributions.discrete import (
    Bernoulli,
    Binomial,
    Categorical,
    Geometric,
    OneHotCategorical,
    Poisson,
)
from gradloom.distributions.distribution import Distribution, ExponentialFamily
from gradloom.distributions.multivariate import (
    Dirichlet,
    Gaussian,
    LowRankMultivariateNormal,
    Wishart,
)
from gradloom.distributions.relaxed import ContinuousBernoulli
from gradloom.distributions.utils import _sum_rightmost, euler_constant, log_beta
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.logic import refuse_any

__all__ = ["kl_divergence", "register_kl"]

Rule = Callable[[Any, Any], Tensor]
_KL_REGISTRY: dict[tuple[type, type], Rule] = {}


def register_kl(type_p: type, type_q: type) -> Callable[[Rule], Rule]:
    """Decorates `rule(p, q)`, to serve these classes, and subclasses that have no rule."""
    if not (isinstance(type_p, type) and isinstance(type_q, type)):
        raise TypeError(f"register_kl: expected two classes, got {type_p!r} and {type_q!r}")

    def register(rule: Rule) -> Rule:
        _KL_REGISTRY[type_p, type_q] = rule
        return rule

    return register


def _undefined(p: Any, q: Any, reason: str = "") -> NotImplementedError:
    pair = f"{type(p).__name__} and {type(q).__name__}"
    return NotImplementedError(f"kl_divergence: has no rule for {pair}{reason}; see register_kl")


def kl_divergence(p: Distribution, q: Distribution) -> Tensor:
    """The mean over `p` of `p.log_prob(x) - q.log_prob(x)`, for each of the batch."""
    kinds_p, kinds_q = type(p).__mro__, type(q).__mro__
    if not (pairs := [(a, b) for a in kinds_p for b in kinds_q if (a, b) in _KL_REGISTRY]):
        raise _undefined(p, q)
    rule = _KL_REGISTRY[pairs[0]]
    if rule is not _KL_REGISTRY[min(pairs, key=lambda pair: kinds_q.index(pair[1]))]:
        message = f"kl_divergence: two rules suit {kinds_p[0].__name__} and {kinds_q[0].__name__}"
        warnings.warn(f"{message}; register one for this pair", RuntimeWarning, stacklevel=2)
    return rule(p, q)


@register_kl(Normal, Normal)
def _normals(p: Normal, q: Normal) -> Tensor:
    ratio = p.scale / q.scale
    return (ratio.square() + ((p.loc - q.loc) / q.scale).square() - 1) / 2 - ratio.log()


@register_kl(HalfNormal, HalfNormal)
def _half_normals(p: Any, q: Any) -> Tensor:
    return _normals(p.base_dist, q.base_dist)


@register_kl(Cauchy, Cauchy)
def _cauchys(p: Cauchy, q: Cauchy) -> Tensor:
    return (
        ((p.scale + q.scale).square() + (p.loc - q.loc).square()) / (4 * p.scale * q.scale)
    ).log()


def _outcomes(p: Tensor, q: Tensor, log_ratio: Tensor) -> Tensor:
    """What each outcome adds: nothing if `p` rules it out, and infinity if only `q` does."""
    is_void = (p == 0) | (q == 0)
    return gl.where((q == 0) & (p != 0), inf, p * gl.where(is_void, 0, log_ratio))


@register_kl(Categorical, Categorical)
@register_kl(OneHotCategorical, OneHotCategorical)
def _classes(p: Any, q: Any) -> Tensor:
    return _outcomes(p.probs, q.probs, p.logits - q.logits).sum(-1)


@register_kl(Bernoulli, Bernoulli)
def _trials(p: Any, q: Any) -> Tensor:
    successes = _outcomes(p.probs, q.probs, p._log_chance(1, 0) - q._log_chance(1, 0))
    return successes + _outcomes(
        1 - p.probs, 1 - q.probs, p._log_chance(0, 1) - q._log_chance(0, 1)
    )


@register_kl(Binomial, Binomial)
def _binomials(p: Binomial, q: Binomial) -> Tensor:
    message = "kl_divergence: has no rule for a Binomial q with more trials than p"
    refuse_any("kl_divergence", p.total_count < q.total_count, NotImplementedError, message)
    return gl.where(p.total_count > q.total_count, inf, p.total_count * _trials(p, q))


@register_kl(Geometric, Geometric)
def _geometrics(p: Geometric, q: Geometric) -> Tensor:
    return _trials(p, q) / p.probs


@register_kl(Poisson, Poisson)
def _poissons(p: Poisson, q: Poisson) -> Tensor:
    return gl.xlogy(p.rate, p.rate / q.rate) - p.rate + q.rate


@register_kl(Bernoulli, Poisson)
def _trial_from_poisson(p: Bernoulli, q: Poisson) -> Tensor:
    return q.rate - p.probs * q.rate.log() - p.entropy()


@register_kl(Dirichlet, Dirichlet)
def _dirichlets(p: Dirichlet, q: Dirichlet) -> Tensor:
    gap = ((p.concentration - q.concentration) * p._mean_log()).sum(-1)
    return gap + q._log_volume() - p._log_volume()


@register_kl(Gaussian, Gaussian)
def _gaussians(p: Gaussian, q: Gaussian) -> Tensor:
    if p.event_shape != q.event_shape:
        raise ShapeError(
            f"kl_divergence: expected one event shape, "
            f"got {list(p.event_shape)} and {list(q.event_shape)}"
        )
    if isinstance(p, LowRankMultivariateNormal) and isinstance(q, LowRankMultivariateNormal):
        # No matrix here is square in the event's size.
        scaled = (q._factor / q._diagonal * p._diagonal.sqrt()).mT
        explained = gl.linalg.solve_triangular(q._capacitance_tril, scaled, upper=False)
        own = (p._diagonal / q._diagonal).sum((-2, -1)) - explained.square().sum((-2, -1))
        spread = own + q._whitened_size(p._factor)
    else:
        spread = q._whitened_size(p._unbroadcasted_scale_tril)
    distance = q._whitened_size((p.loc - q.loc).unsqueeze(-1))
    return q._log_scale() - p._log_scale() + (spread + distance - p.event_shape[0]) / 2


@register_kl(Wishart, Wishart)
def _wisharts(p: Wishart, q: Wishart) -> Tensor:
    return p._cross_entropy(q) - p.entropy()


@register_kl(Independent, Independent)
def _independents(p: Independent, q: Independent) -> Tensor:
    if p.reinterpreted_batch_ndims != q.reinterpreted_batch_ndims:
        raise _undefined(p, q, " that reinterpret different dimensions")
    return _sum_rightmost(kl_divergence(p.base_dist, q.base_dist), p.reinterpreted_batch_ndims)


@register_kl(TransformedDistribution, TransformedDistribution)
def _transformed(p: TransformedDistribution, q: TransformedDistribution) -> Tensor:
    if p.transforms != q.transforms or p.event_shape != q.event_shape:
        raise _undefined(p, q, " whose transforms or events differ")
    return kl_divergence(p.base_dist, q.base_dist)


@register_kl(ExponentialFamily, ExponentialFamily)
def _by_differentiation(p: ExponentialFamily, q: ExponentialFamily) -> Tensor:
    if type(p) is not type(q):
        raise _undefined(p, q)
    return q._log_normalizer(*q._natural_params) - p._tangent_at(q._natural_params)


# The rest are the cross-entropy less the entropy. The first needs a few averages over `p`.


def _mean_log(p: Any) -> Tensor:
    match p:
        case Beta():
            return p.concentration1.digamma() - (p.concentration1 + p.concentration0).digamma()
        case Gamma():
            return p.concentration.digamma() - p.rate.log()
        case Exponential():
            return -euler_constant - p.rate.log()
        case Pareto():
            return p.scale.log() + 1 / p.alpha
    return (gl.xlogy(p.high, p.high) - gl.xlogy(p.low, p.low)) / (p.high - p.low) - 1


def _log_mean_exp(p: Any, t: Tensor) -> Tensor:
    """Of `exp(-t * x)`."""
    match p:
        case Normal():
            return (t * p.scale).square() / 2 - t * p.loc
        case Gumbel():
            return (1 + t * p.scale).lgamma() - t * p.loc
        case Gamma() | Exponential():
            return -p.mean * p.rate * (t / p.rate).log1p()
    width = t * (p.high - p.low)
    return (-(-width).expm1() / width).log() - t * p.low


def _mean_distance(p: Any, point: Tensor) -> Tensor:
    z = (point - p.loc).abs() / p.scale
    if isinstance(p, Laplace):
        return p.scale * (z + (-z).exp())
    return p.scale * (z * (z / math.sqrt(2)).erf() + 2 * (-z.square() / 2 - LOG_ROOT_TWO_PI).exp())


def _cross_entropy(p: Any, q: Any) -> Tensor:
    """The mean over `p` of `-q.log_prob`, if `p` stays within the support of `q`."""
    match q:
        case Normal():
            spread = (p.variance + (p.mean - q.loc).square()) / q.variance
            return spread / 2 + q.scale.log() + LOG_ROOT_TWO_PI
        case Laplace():
            return _mean_distance(p, q.loc) / q.scale + (2 * q.scale).log()
        case Exponential():
            return q.rate * p.mean - q.rate.log()
        case Gamma():
            a = q.concentration
            return q.rate * p.mean - (a - 1) * _mean_log(p) + a.lgamma() - a * q.rate.log()
        case Beta():
            a, b = q.concentration1, q.concentration0
            mirrored: Any = (
                Beta(p.concentration0, p.concentration1, False)
                if isinstance(p, Beta)
                else Uniform(1 - p.high, 1 - p.low, False)
            )
            return log_beta(a, b) - (a - 1) * _mean_log(p) - (b - 1) * _mean_log(mirrored)
        case Gumbel():
            tail = (q.loc / q.scale + _log_mean_exp(p, 1 / q.scale)).exp()
            return (p.mean - q.loc) / q.scale + tail + q.scale.log()
        case Pareto():
            return (q.alpha + 1) * _mean_log(p) - q.alpha.log() - q.alpha * q.scale.log()
        case ContinuousBernoulli():
            return q._log_volume() - p.mean * q.logits
    return q.entropy()


def _ends(p: Any) -> tuple[Any, Any]:
    return getattr(p.support, "lower_bound", -inf), getattr(p.support, "upper_bound", inf)


def _by_averages(p: Any, q: Any) -> Tensor:
    (low, high), (least, most) = _ends(p), _ends(q)
    escapes = gl.as_tensor((low < least) | (high > most), device=p.mean.device)
    return gl.where(escapes, inf, _cross_entropy(p, q) - p.entropy())


def _infinite(p: Any, q: Any) -> Tensor:
    """For a `p` that can always fall outside the support of `q`."""
    return gl.full_like(p.mean + q.mean, inf)


# For each class of `p`: the classes of `q` that may cover it, and those that cannot.
_BOUNDED = Beta, ContinuousBernoulli, Uniform
_ONE_SIDED = Exponential, Gamma, Pareto
_PAIRS: dict[type, tuple[tuple[type, ...], tuple[type, ...]]] = {
    Beta: ((*_BOUNDED, Exponential, Gamma, Normal), (Pareto,)),
    ContinuousBernoulli: ((ContinuousBernoulli, Uniform, Exponential, Normal), (Pareto,)),
    Uniform: ((*_BOUNDED, *_ONE_SIDED, Gumbel, Normal), ()),
    Exponential: ((Exponential, Gamma, Gumbel, Normal), (*_BOUNDED, Pareto)),
    Gamma: ((Exponential, Gamma, Gumbel, Normal), (*_BOUNDED, Pareto)),
    Pareto: ((*_ONE_SIDED, Normal), _BOUNDED),
    Gumbel: ((Gumbel, Normal), (*_BOUNDED, *_ONE_SIDED)),
    Laplace: ((Laplace, Normal), (*_BOUNDED, *_ONE_SIDED)),
    Normal: ((Gumbel, Laplace), (*_BOUNDED, *_ONE_SIDED)),
    Poisson: ((), (Bernoulli, Binomial)),
}
for _p, _groups in _PAIRS.items():
    for _rule, _kinds in zip((_by_averages, _infinite), _groups):
        _KL_REGISTRY.update({(_p, _q): _rule for _q in _kinds})
