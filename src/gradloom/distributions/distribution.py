"""What all distributions share: shapes, validation and expansion."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any, Self

import gradloom as gl
from gradloom.distributions import constraints
from gradloom.distributions.constraints import Constraint
from gradloom.distributions.utils import _sum_rightmost, as_tensors, lazy_property
from gradloom.graph.spec import ShapeError, broadcast_shapes
from gradloom.tensor.autograd.linearization import Linearization
from gradloom.tensor.core import Size, Tensor, kind_of
from gradloom.tensor.ops.logic import refuse_any

Shape = Sequence[int]
Parameter = Tensor | float
Validate = bool | None


def validated(method: Callable[[Any, Tensor], Tensor]) -> Callable[[Any, Tensor], Tensor]:
    """For a method whose argument must lie in the support."""

    @wraps(method)
    def call(self: Distribution, value: Tensor) -> Tensor:
        if self._validate_args:
            self._validate_sample(value)
        return method(self, value if isinstance(value, Tensor) else as_tensors(value)[0])

    return call


class Distribution:
    """A batch of `batch_shape` distributions, over events of `event_shape`.

    A subclass sets its parameters, names their sets in `arg_constraints` and that of its samples
    in `support`, and then calls this constructor. Checks run on the device, so they compile.
    """

    has_rsample = False
    has_enumerate_support = False
    _validate_args = __debug__
    # The attributes that start with the batch's dimensions. `expand` needs them.
    _batched: tuple[str, ...] | None = None

    def __init__(
        self, batch_shape: Shape = (), event_shape: Shape = (), validate_args: Validate = None
    ) -> None:
        self._batch_shape, self._event_shape = Size(batch_shape), Size(event_shape)
        if validate_args is not None:
            self._validate_args = validate_args
        if self._validate_args:
            for name, constraint in (self._declared("arg_constraints") or {}).items():
                is_lazy = isinstance(getattr(type(self), name, None), lazy_property)
                if not constraints.is_dependent(constraint) and (name in vars(self) or not is_lazy):
                    self._require(f"the parameter {name}", constraint, getattr(self, name))
        super().__init__()

    def _keep(self, ranks: dict[str, int], parameters: dict[str, Any]) -> tuple[int, ...]:
        """Set the parameters, broadcast in all but their last `ranks` dimensions, to this batch."""
        tensors, batches = as_tensors(*parameters.values()), []
        for name, x in zip(parameters, tensors):
            if x.ndim < (rank := ranks.get(name, 0)):
                raise ShapeError(
                    f"{type(self).__name__}: expected {name} with at least {rank} dimensions, "
                    f"got shape {list(x.shape)}"
                )
            batches.append(tuple(x.shape)[: x.ndim - rank])
        batch = broadcast_shapes(type(self).__name__, batches)
        for name, x, own in zip(parameters, tensors, batches):
            setattr(self, name, x if own == batch else x.expand(batch + x.shape[len(own) :]))
        self._batched = tuple(parameters)
        return batch

    def _start(self, validate_args: Validate, **parameters: Any) -> None:
        """The constructor of a family whose parameters and events are scalars."""
        Distribution.__init__(self, self._keep({}, parameters), (), validate_args)

    def _declared(self, name: str) -> Any:
        try:
            return getattr(self, name)
        except NotImplementedError:
            advice = "define it, or pass validate_args=False"
            warnings.warn(f"{type(self).__name__} has no `{name}` to check; {advice}", stacklevel=3)
            return None

    def _require(self, what: str, constraint: Constraint, value: Any) -> None:
        # The message shows no tensor, since reading one would end a replay.
        shown = constraint._shown(lambda x: "..." if isinstance(x, Tensor) else str(x))
        name = type(self).__name__
        message = f"{name}: expected {what} to satisfy the constraint {shown}, got invalid values"
        faults = gl.as_tensor(constraint.check(as_tensors(value)[0].detach())).logical_not()
        refuse_any(name, faults, ValueError, message.replace("{", "{{").replace("}", "}}"))

    def _validate_sample(self, value: Tensor) -> None:
        name, event = type(self).__name__, self._event_shape
        if not isinstance(value, Tensor):
            raise ValueError(f"{name}: expected the value as a Tensor, got {kind_of(value)}")
        if value.shape[max(value.ndim - len(event), 0) :] != event:
            raise ShapeError(
                f"{name}: expected events of shape {list(event)}, got {list(value.shape)}"
            )
        broadcast_shapes(name, [tuple(value.shape), tuple(self._batch_shape + event)])
        if (support := self._declared("support")) is not None:
            self._require("the value", support, value)

    def _extended_shape(self, sample_shape: Shape = ()) -> Size:
        return Size((*sample_shape, *self._batch_shape, *self._event_shape))

    def _blank(self, like: Tensor, sample_shape: Shape) -> Tensor:
        """Room for samples, to fill with noise."""
        return like.new_empty(self._extended_shape(sample_shape))

    def _lacks(self, what: str) -> NotImplementedError:
        return NotImplementedError(f"{type(self).__name__} has no {what}")

    def _get_checked_instance(self, cls: type, _instance: Any = None) -> Any:
        """For a subclass's `expand`: the object to fill in."""
        if _instance is None and type(self).__init__ is not cls.__init__:  # type: ignore[misc]
            raise self._lacks("expand, which a subclass with its own __init__ must define")
        return object.__new__(type(self)) if _instance is None else _instance

    @staticmethod
    def set_default_validate_args(value: bool) -> None:
        """Whether distributions check their parameters and values, unless told otherwise."""
        if value not in (True, False):
            raise ValueError(f"set_default_validate_args: expected a bool, got {value!r}")
        Distribution._validate_args = value

    def expand(self, batch_shape: Shape, _instance: Any = None) -> Self:
        """This distribution with its parameters broadcast to `batch_shape`. Nothing is copied."""
        if self._batched is None:
            raise self._lacks("expand")
        new = object.__new__(type(self)) if _instance is None else _instance
        for name, value in vars(self).items():
            if name in self._batched:
                own = value.batch_shape if isinstance(value, Distribution) else value.shape
                setattr(new, name, value.expand((*batch_shape, *own[len(self._batch_shape) :])))
            elif not isinstance(getattr(type(self), name, None), lazy_property):
                vars(new).setdefault(name, value)
        new._batch_shape = Size(batch_shape)
        return new

    @property
    def batch_shape(self) -> Size:
        """The dimensions along which the parameters differ."""
        return self._batch_shape

    @property
    def event_shape(self) -> Size:
        """The shape of one sample of one distribution."""
        return self._event_shape

    @property
    def arg_constraints(self) -> Any:
        """The constraint of each parameter, by name."""
        raise self._lacks("arg_constraints")

    @property
    def support(self) -> Any:
        """The constraint of a sample."""
        raise self._lacks("support")

    @property
    def mean(self) -> Tensor:
        """The expected value."""
        raise self._lacks("mean")

    @property
    def mode(self) -> Tensor:
        """The likeliest value."""
        raise self._lacks("mode")

    @property
    def variance(self) -> Tensor:
        """The variance of each element."""
        raise self._lacks("variance")

    @property
    def stddev(self) -> Tensor:
        """The square root of the variance."""
        return self.variance.sqrt()

    def sample(self, sample_shape: Shape = ()) -> Tensor:
        """Draws of shape `sample_shape + batch_shape + event_shape`, without gradients."""
        with gl.no_grad():
            return self.rsample(sample_shape)

    def rsample(self, sample_shape: Shape = ()) -> Tensor:
        """As `sample`, with gradients to the parameters. See `has_rsample`."""
        raise self._lacks("rsample")

    def sample_n(self, n: int) -> Tensor:
        """`sample((n,))`."""
        return self.sample(Size((n,)))

    def log_prob(self, value: Tensor) -> Tensor:
        """The logarithm of the density or the mass of each event."""
        raise self._lacks("log_prob")

    def cdf(self, value: Tensor) -> Tensor:
        """The probability of a sample of at most `value`."""
        raise self._lacks("cdf")

    def icdf(self, value: Tensor) -> Tensor:
        """The inverse of `cdf`."""
        raise self._lacks("icdf")

    def enumerate_support(self, expand: bool = True) -> Tensor:
        """Every value along a new first dimension. The batch's have size 1 unless `expand`."""
        raise self._lacks("enumerate_support")

    def _enumerated(self, values: Tensor, expand: bool) -> Tensor:
        values = values.reshape(len(values), *[1] * len(self._batch_shape), *self._event_shape)
        return values.expand(self._extended_shape((len(values),))) if expand else values

    def entropy(self) -> Tensor:
        """The expected `-log_prob`."""
        raise self._lacks("entropy")

    def perplexity(self) -> Tensor:
        """`exp(entropy())`."""
        return self.entropy().exp()

    def __repr__(self) -> str:
        given = [(name, vars(self)[name]) for name in self.arg_constraints if name in vars(self)]
        parts = [f"{name}: {x if x.numel() == 1 else x.shape}" for name, x in given]
        return f"{type(self).__name__}({', '.join(parts)})"


class ExponentialFamily(Distribution):
    """A density `exp(statistics(x) . parameters - log_normalizer(parameters) + carrier(x))`.

    A subclass that gives `_natural_params`, `_log_normalizer` and `_mean_carrier_measure` gets its
    entropy, and the divergence between two of its kind, by differentiation.
    """

    @property
    def _natural_params(self) -> Sequence[Tensor]:
        raise self._lacks("_natural_params")

    @property
    def _mean_carrier_measure(self) -> Any:
        raise self._lacks("_mean_carrier_measure")

    def _log_normalizer(self, *natural_params: Tensor) -> Tensor:
        raise self._lacks("_log_normalizer")

    def _tangent_at(self, others: Sequence[Any]) -> Tensor:
        """The log normaliser's tangent plane at this distribution, evaluated at `others`."""
        own = self._natural_params
        linearized = Linearization(lambda *each: [self._log_normalizer(*each)], own)
        (total,) = linearized.outputs
        for x, other, mean in zip(own, others, linearized.vjp([gl.ones_like(total)])):
            total = total + _sum_rightmost((other - x) * mean, x.ndim - len(self._batch_shape))
        return total

    def entropy(self) -> Tensor:
        return self._tangent_at([0] * len(self._natural_params)) - self._mean_carrier_measure
