"""The sets in which parameters and samples lie. `check(value)` tells which events do."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import gradloom as gl
from gradloom.distributions.utils import diagonal_of
from gradloom.tensor.core import Tensor

__all__ = [
    "Constraint", "MixtureSameFamilyConstraint", "boolean", "cat", "corr_cholesky", "dependent",
    "dependent_property", "greater_than", "greater_than_eq", "half_open_interval", "independent",
    "integer_interval", "interval", "is_dependent", "less_than", "lower_cholesky",
    "lower_triangular", "multinomial", "nonnegative", "nonnegative_integer", "one_hot", "positive",
    "positive_definite", "positive_integer", "positive_semidefinite", "real", "real_vector",
    "simplex", "square", "stack", "symmetric", "unit_interval",
]  # fmt: skip


class Constraint:
    """A set of values, each of which takes up the last `event_dim` dimensions of a tensor."""

    is_discrete = False
    event_dim = 0

    def check(self, value: Tensor) -> Tensor:
        """Whether each event is in the set."""
        raise NotImplementedError(f"{type(self).__name__} has no check")

    def _shown(self, show: Callable[[Any], str]) -> str:
        bounds = [f"{name}={show(x)}" for name, x in vars(self).items() if name.endswith("_bound")]
        return f"{type(self).__name__.lstrip('_')}({', '.join(bounds)})"

    def __repr__(self) -> str:
        return self._shown(format)


class _Dependent(Constraint):
    """A set that depends on a distribution's parameters, so that the class cannot know it."""

    def __init__(self, *, is_discrete: Any = None, event_dim: Any = None) -> None:
        self._known = {"is_discrete": is_discrete, "event_dim": event_dim}

    def _fact(self, name: str) -> Any:
        if self._known[name] is None:
            raise NotImplementedError(f"{name} of a dependent constraint is not known")
        return self._known[name]

    is_discrete = property(lambda self: self._fact("is_discrete"))
    event_dim = property(lambda self: self._fact("event_dim"))

    def __call__(self, **facts: Any) -> _Dependent:
        return _Dependent(**self._known | facts)

    def check(self, value: Tensor) -> Tensor:
        raise ValueError("check: expected an instance's constraint, got a dependent one")


class _DependentProperty(property, _Dependent):
    """A property that is a dependent constraint when it is read from the class."""

    def __init__(self, fn: Callable[[Any], Any] | None = None, **facts: Any) -> None:
        property.__init__(self, fn)
        _Dependent.__init__(self, **facts)

    def __call__(self, fn: Callable[[Any], Any]) -> Any:  # type: ignore[override]
        return _DependentProperty(fn, **self._known)


def is_dependent(constraint: Constraint) -> bool:
    """Whether the set is only known to an instance of a distribution."""
    return isinstance(constraint, _Dependent)


def _all_of(flags: Tensor, dims: int) -> Tensor:
    return flags.flatten(-dims).all(-1) if dims else flags


class _IndependentConstraint(Constraint):
    """`base_constraint`, with more dimensions to an event."""

    def __init__(self, base_constraint: Constraint, reinterpreted_batch_ndims: int) -> None:
        self.base_constraint = base_constraint
        self.reinterpreted_batch_ndims = reinterpreted_batch_ndims
        self.is_discrete = base_constraint.is_discrete
        self.event_dim = base_constraint.event_dim + reinterpreted_batch_ndims

    def check(self, value: Tensor) -> Tensor:
        if value.ndim < self.event_dim:
            raise ValueError(
                f"check: expected {self.event_dim} or more dimensions, got {value.ndim}"
            )
        return _all_of(self.base_constraint.check(value), self.reinterpreted_batch_ndims)

    def _shown(self, show: Callable[[Any], str]) -> str:
        base = self.base_constraint._shown(show)
        return f"IndependentConstraint({base}, {self.reinterpreted_batch_ndims})"


class MixtureSameFamilyConstraint(Constraint):
    """What lies in the support of every component."""

    def __init__(self, base_constraint: Constraint) -> None:
        self.base_constraint = base_constraint
        self.is_discrete, self.event_dim = base_constraint.is_discrete, base_constraint.event_dim

    def check(self, value: Tensor) -> Tensor:
        return self.base_constraint.check(value.unsqueeze(-1 - self.event_dim)).all(-1)


class _Real(Constraint):
    def check(self, value: Tensor) -> Tensor:
        return ~value.isnan()


class _Boolean(Constraint):
    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return (value == 0) | (value == 1)


class _Above(Constraint):
    def __init__(self, lower_bound: Any) -> None:
        self.lower_bound = lower_bound


class _Below(Constraint):
    def __init__(self, upper_bound: Any) -> None:
        self.upper_bound = upper_bound


class _Between(Constraint):
    def __init__(self, lower_bound: Any, upper_bound: Any) -> None:
        self.lower_bound, self.upper_bound = lower_bound, upper_bound


class _GreaterThan(_Above):
    def check(self, value: Tensor) -> Tensor:
        return value > self.lower_bound


class _GreaterThanEq(_Above):
    def check(self, value: Tensor) -> Tensor:
        return value >= self.lower_bound


class _LessThan(_Below):
    def check(self, value: Tensor) -> Tensor:
        return value < self.upper_bound


class _Interval(_Between):
    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value <= self.upper_bound)


class _HalfOpenInterval(_Between):
    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value < self.upper_bound)


def _is_whole(value: Tensor) -> Any:
    return value.frac() == 0 if value.is_floating_point() else True


class _IntegerInterval(_Between):
    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & (value <= self.upper_bound) & _is_whole(value)


class _IntegerGreaterThan(_Above):
    is_discrete = True

    def check(self, value: Tensor) -> Tensor:
        return (value >= self.lower_bound) & _is_whole(value)


class _OneHot(Constraint):
    is_discrete, event_dim = True, 1

    def check(self, value: Tensor) -> Tensor:
        return boolean.check(value).all(-1) & (value.sum(-1) == 1)


class _Simplex(Constraint):
    event_dim = 1

    def check(self, value: Tensor) -> Tensor:
        # A long row of rounded shares may be several roundings from 1.
        rounding = 4 * gl.finfo(value.dtype).eps if value.is_floating_point() else 0
        return (value >= 0).all(-1) & ((value.sum(-1) - 1).abs() < max(1e-6, rounding))


class _Multinomial(_Below):
    is_discrete, event_dim = True, 1

    def check(self, value: Tensor) -> Tensor:
        return (value >= 0).all(-1) & (value.sum(-1) <= self.upper_bound)


class _LowerTriangular(Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return _all_of(value.tril() == value, 2)


class _LowerCholesky(Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        return lower_triangular.check(value) & (diagonal_of(value) > 0).all(-1)


class _CorrCholesky(Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        rounding = 10 * value.shape[-1] * gl.finfo(value.dtype).eps
        return lower_cholesky.check(value) & ((value.norm(2, -1) - 1).abs() <= rounding).all(-1)


class _Square(Constraint):
    event_dim = 2

    def check(self, value: Tensor) -> Tensor:
        if value.shape[-1] != value.shape[-2]:
            return value.new_zeros(value.shape[:-2], dtype=gl.bool)
        return self._check_square(value.detach())

    def _check_square(self, value: Tensor) -> Tensor:
        return value.new_ones(value.shape[:-2], dtype=gl.bool)


class _Symmetric(_Square):
    def _check_square(self, value: Tensor) -> Tensor:
        return _all_of(value.isclose(value.mT, atol=1e-6), 2)


class _PositiveSemidefinite(_Symmetric):
    def _check_square(self, value: Tensor) -> Tensor:
        return super()._check_square(value) & (gl.linalg.eigvalsh(value.nan_to_num()) >= 0).all(-1)


class _PositiveDefinite(_Symmetric):
    def _check_square(self, value: Tensor) -> Tensor:
        return super()._check_square(value) & (gl.linalg.cholesky_ex(value).info == 0)


class _Stack(Constraint):
    """A constraint for each index along `dim`."""

    def __init__(self, cseq: Sequence[Constraint], dim: int = 0) -> None:
        self.cseq, self.dim = list(cseq), dim
        self.is_discrete = any(each.is_discrete for each in self.cseq)
        rank = max(each.event_dim for each in self.cseq)
        self.event_dim = rank + (dim + rank < 0)

    def check(self, value: Tensor) -> Tensor:
        return gl.stack([c.check(x) for c, x in zip(self.cseq, value.unbind(self.dim))], self.dim)


class _Cat(Constraint):
    """A constraint for each stretch along `dim`."""

    def __init__(
        self, cseq: Sequence[Constraint], dim: int = 0, lengths: Sequence[int] | None = None
    ) -> None:
        self.cseq, self.dim = list(cseq), dim
        self.lengths = [1] * len(self.cseq) if lengths is None else list(lengths)
        self.is_discrete = any(each.is_discrete for each in self.cseq)
        self.event_dim = max(each.event_dim for each in self.cseq)

    def check(self, value: Tensor) -> Tensor:
        parts = zip(self.cseq, value.split(self.lengths, self.dim), strict=True)
        return gl.cat([each.check(x) for each, x in parts], self.dim)


dependent, dependent_property, independent = (
    _Dependent(),
    _DependentProperty,
    _IndependentConstraint,
)
greater_than, greater_than_eq, less_than = _GreaterThan, _GreaterThanEq, _LessThan
interval, half_open_interval, integer_interval = _Interval, _HalfOpenInterval, _IntegerInterval
multinomial, cat, stack = _Multinomial, _Cat, _Stack
real, boolean, one_hot, simplex = _Real(), _Boolean(), _OneHot(), _Simplex()
real_vector, unit_interval = independent(real, 1), interval(0.0, 1.0)
positive, nonnegative = greater_than(0.0), greater_than_eq(0.0)
nonnegative_integer, positive_integer = _IntegerGreaterThan(0), _IntegerGreaterThan(1)
lower_triangular, lower_cholesky = _LowerTriangular(), _LowerCholesky()
corr_cholesky, square, symmetric = _CorrCholesky(), _Square(), _Symmetric()
positive_semidefinite, positive_definite = _PositiveSemidefinite(), _PositiveDefinite()
