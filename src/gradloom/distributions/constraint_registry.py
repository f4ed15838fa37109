"""For each constraint, a transform onto it from unconstrained numbers."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradloom.distributions import constraints, transforms
from gradloom.distributions.constraints import Constraint
from gradloom.distributions.transforms import AffineTransform, ComposeTransform, Transform

__all__ = ["ConstraintRegistry", "biject_to", "transform_to"]


class ConstraintRegistry:
    """Call it with a constraint to get a transform onto that set."""

    def __init__(self) -> None:
        self._registry: dict[type, Callable[[Any], Transform]] = {}

    def register(self, constraint: Any, factory: Any = None) -> Any:
        """Serve a class of constraints with `factory(constraint)`. It is a decorator too."""
        if factory is None:
            return lambda factory: self.register(constraint, factory)
        kind = type(constraint) if isinstance(constraint, Constraint) else constraint
        if not (isinstance(kind, type) and issubclass(kind, Constraint)):
            raise TypeError(f"register: expected a constraint or its class, got {constraint!r}")
        self._registry[kind] = factory
        return factory

    def __call__(self, constraint: Constraint) -> Transform:
        if (factory := self._registry.get(type(constraint))) is None:
            raise NotImplementedError(f"no transform is registered for {type(constraint).__name__}")
        return factory(constraint)


def _above(c: Any) -> Transform:
    return ComposeTransform([transforms.ExpTransform(), AffineTransform(c.lower_bound, 1)])


def _below(c: Any) -> Transform:
    return ComposeTransform([transforms.ExpTransform(), AffineTransform(c.upper_bound, -1)])


def _between(c: Any) -> Transform:
    low, high, sigmoid = c.lower_bound, c.upper_bound, transforms.SigmoidTransform()
    if isinstance(low, int | float) and isinstance(high, int | float) and (low, high) == (0, 1):
        return sigmoid
    return ComposeTransform([sigmoid, AffineTransform(low, high - low)])


def _with_common_sets(own: dict[Constraint, type[Transform]]) -> ConstraintRegistry:
    onto = ConstraintRegistry()
    factories: dict[Any, Callable[[Any], Transform]] = {
        constraints.real: lambda c: transforms.identity_transform,
        constraints.greater_than: _above,
        constraints.greater_than_eq: _above,
        constraints.less_than: _below,
        constraints.interval: _between,
        constraints.half_open_interval: _between,
        constraints.corr_cholesky: lambda c: transforms.CorrCholeskyTransform(),
        constraints.independent: lambda c: transforms.IndependentTransform(
            onto(c.base_constraint), c.reinterpreted_batch_ndims
        ),
        constraints.cat: lambda c: transforms.CatTransform([*map(onto, c.cseq)], c.dim, c.lengths),
        constraints.stack: lambda c: transforms.StackTransform([*map(onto, c.cseq)], c.dim),
    }
    for constraint, factory in factories.items():
        onto.register(constraint, factory)
    for constraint, kind in own.items():
        onto.register(constraint, lambda c, kind=kind: kind())
    return onto


# One to one, with a Jacobian: for densities.
biject_to = _with_common_sets({constraints.simplex: transforms.StickBreakingTransform})
# Perhaps with numbers to spare: for optimising.
transform_to = _with_common_sets(
    {
        constraints.simplex: transforms.SoftmaxTransform,
        constraints.lower_cholesky: transforms.LowerCholeskyTransform,
        constraints.positive_definite: transforms.PositiveDefiniteTransform,
        constraints.positive_semidefinite: transforms.PositiveDefiniteTransform,
    }
)
