"""Distributions that are made of others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Self

import gradloom as gl
from gradloom.distributions import constraints
from gradloom.distributions.discrete import Categorical
from gradloom.distributions.distribution import Distribution, Shape, Validate, validated
from gradloom.distributions.transform import ComposeTransform, Transform, with_event_dim
from gradloom.distributions.utils import _sum_rightmost
from gradloom.graph.spec import ShapeError, broadcast_shapes
from gradloom.tensor.core import Tensor, kind_of


class Independent(Distribution):
    """`base_distribution`, with the last dimensions of its batch counted as part of an event."""

    arg_constraints: ClassVar[Any] = {}
    _batched = ("base_dist",)

    def __init__(
        self,
        base_distribution: Distribution,
        reinterpreted_batch_ndims: int,
        validate_args: Validate = None,
    ) -> None:
        batch = base_distribution.batch_shape
        if not 0 <= (cut := len(batch) - reinterpreted_batch_ndims) <= len(batch):
            raise ShapeError(
                f"Independent: expected to reinterpret from 0 to {len(batch)} dimensions, "
                f"got {reinterpreted_batch_ndims}"
            )
        self.base_dist, self.reinterpreted_batch_ndims = (
            base_distribution,
            reinterpreted_batch_ndims,
        )
        self.has_rsample = base_distribution.has_rsample
        self.has_enumerate_support = cut == len(batch) and base_distribution.has_enumerate_support
        super().__init__(batch[:cut], batch[cut:] + base_distribution.event_shape, validate_args)

    @constraints.dependent_property
    def support(self) -> Any:
        return with_event_dim(self.base_dist.support, len(self._event_shape))

    @property
    def mean(self) -> Tensor:
        return self.base_dist.mean

    @property
    def mode(self) -> Tensor:
        return self.base_dist.mode

    @property
    def variance(self) -> Tensor:
        return self.base_dist.variance

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.sample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return self.base_dist.rsample(sample_shape)

    def log_prob(self, value: Tensor) -> Tensor:
        return _sum_rightmost(self.base_dist.log_prob(value), self.reinterpreted_batch_ndims)

    def entropy(self) -> Tensor:
        return _sum_rightmost(self.base_dist.entropy(), self.reinterpreted_batch_ndims)

    def enumerate_support(self, expand: bool = True) -> Tensor:
        if self.reinterpreted_batch_ndims:
            raise self._lacks("enumeration of combinations")
        return self.base_dist.enumerate_support(expand)

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self.base_dist}, {self.reinterpreted_batch_ndims})"


def _base_batch(base: Distribution, chain: Transform, shape: Shape) -> Shape:
    """The batch that `base` needs for the transform of its samples to have `shape`."""
    own = chain.inverse_shape(shape)
    return own[: len(own) - len(base.event_shape)]


class TransformedDistribution(Distribution):
    """The samples of `base_distribution`, put through a transform or a list of them."""

    arg_constraints: ClassVar[Any] = {}
    _batched: tuple[str, ...] = ()

    def __init__(
        self,
        base_distribution: Distribution,
        transforms: Transform | Sequence[Transform],
        validate_args: Validate = None,
    ) -> None:
        given: Any = transforms if isinstance(transforms, list | tuple) else [transforms]
        self.transforms: list[Transform] = list(given)
        for each in self.transforms:
            if not isinstance(each, Transform):
                raise ValueError(
                    f"TransformedDistribution: expected a Transform, got {kind_of(each)}"
                )
        base, chain = base_distribution, ComposeTransform(self.transforms)
        shape, needed = base.batch_shape + base.event_shape, chain.domain.event_dim
        if len(shape) < needed:
            raise ShapeError(
                f"TransformedDistribution: expected a base with at least {needed} dimensions, "
                f"got shape {list(shape)}"
            )
        shape = chain.forward_shape(shape)
        if (batch := _base_batch(base, chain, shape)) != base.batch_shape:
            base = base.expand(batch)
        spare = len(base.event_shape) - needed
        self.base_dist = Independent(base, -spare) if spare < 0 else base
        cut = len(shape) - chain.codomain.event_dim - max(spare, 0)
        super().__init__(shape[:cut], shape[cut:], validate_args)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        new, shape = super().expand(batch_shape, _instance), (*batch_shape, *self._event_shape)
        batch = _base_batch(self.base_dist, ComposeTransform(self.transforms), shape)
        new.base_dist = self.base_dist.expand(batch)
        return new

    @constraints.dependent_property(is_discrete=False)
    def support(self) -> Any:
        if not self.transforms:
            return self.base_dist.support
        return with_event_dim(self.transforms[-1].codomain, len(self._event_shape))

    @property
    def has_rsample(self) -> bool:  # type: ignore[override]
        """Whether the base has it."""
        return self.base_dist.has_rsample

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        with gl.no_grad():
            return ComposeTransform(self.transforms)(self.base_dist.sample(sample_shape))

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        return ComposeTransform(self.transforms)(self.base_dist.rsample(sample_shape))

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        total: Any = 0
        rank = len(self._event_shape)
        for each in reversed(self.transforms):
            before, spare = each.inv(value), rank - each.codomain.event_dim
            total = total - _sum_rightmost(each.log_abs_det_jacobian(before, value), spare)
            value, rank = before, spare + each.domain.event_dim
        spare = rank - len(self.base_dist.event_shape)
        return total + _sum_rightmost(self.base_dist.log_prob(value), spare)

    def _oriented(self, probability: Tensor) -> Tensor:
        """A falling transform swaps the tails."""
        sign = ComposeTransform(self.transforms).sign
        if isinstance(sign, Tensor):
            return gl.where(sign < 0, 1 - probability, probability)
        return 1 - probability if sign < 0 else probability

    def cdf(self, value: Tensor) -> Tensor:
        return self._oriented(self.base_dist.cdf(ComposeTransform(self.transforms).inv(value)))

    def icdf(self, value: Tensor) -> Tensor:
        return ComposeTransform(self.transforms)(self.base_dist.icdf(self._oriented(value)))


class MixtureSameFamily(Distribution):
    """One of the components along the last batch dimension, chosen by a `Categorical`."""

    arg_constraints: ClassVar[Any] = {}

    def __init__(
        self,
        mixture_distribution: Categorical,
        component_distribution: Distribution,
        validate_args: Validate = None,
    ) -> None:
        mixture, components = mixture_distribution, component_distribution
        if not (isinstance(mixture, Categorical) and isinstance(components, Distribution)):
            raise ValueError(
                "MixtureSameFamily: expected a Categorical and a Distribution, "
                f"got {kind_of(mixture)} and {kind_of(components)}"
            )
        if components.batch_shape[-1:] != mixture.param_shape[-1:]:
            raise ShapeError(
                f"MixtureSameFamily: expected a batch that ends in {mixture.param_shape[-1]} "
                f"components, got {list(components.batch_shape)}"
            )
        batch = components.batch_shape[:-1]
        broadcast_shapes("MixtureSameFamily", [tuple(batch), tuple(mixture.batch_shape)])
        self.mixture_distribution, self.component_distribution = mixture, components
        self._batched = ("component_distribution",)
        # Where the components lie in a sample of them all.
        self._axis = -1 - len(components.event_shape)
        super().__init__(batch, components.event_shape, validate_args)

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        new = super().expand(batch_shape, _instance)
        new.mixture_distribution = self.mixture_distribution.expand(batch_shape)
        return new

    @constraints.dependent_property
    def support(self) -> Any:
        return constraints.MixtureSameFamilyConstraint(self.component_distribution.support)

    def _over_events(self, x: Tensor) -> Tensor:
        return x.reshape(x.shape + (1,) * len(self._event_shape))

    def _averaged(self, x: Tensor) -> Tensor:
        return (self._over_events(self.mixture_distribution.probs) * x).sum(self._axis)

    @property
    def mean(self) -> Tensor:
        return self._averaged(self.component_distribution.mean)

    @property
    def variance(self) -> Tensor:
        offsets = self.component_distribution.mean - self.mean.unsqueeze(self._axis)
        return self._averaged(self.component_distribution.variance + offsets.square())

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        chosen = self.mixture_distribution.expand(self._batch_shape).sample(sample_shape)
        every = self.component_distribution.sample(sample_shape)
        return every.take_along_dim(self._over_events(chosen.unsqueeze(-1)), self._axis).squeeze(
            self._axis
        )

    @validated
    def log_prob(self, value: Tensor) -> Tensor:
        each = self.component_distribution.log_prob(value.unsqueeze(self._axis))
        return (each + self.mixture_distribution.logits.log_softmax(-1)).logsumexp(-1)

    def cdf(self, value: Tensor) -> Tensor:
        return self._averaged(self.component_distribution.cdf(value.unsqueeze(self._axis)))

    def __repr__(self) -> str:
        return f"MixtureSameFamily({self.mixture_distribution}, {self.component_distribution})"
