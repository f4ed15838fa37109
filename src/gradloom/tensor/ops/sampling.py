"""Tensors of random numbers. Each function takes `generator`, and the keywords of `gl.zeros`."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from gradloom.graph import scalar as s
from gradloom.graph.device import Device
from gradloom.graph.dtypes import DType, extremes, float32, float64, int64
from gradloom.graph.expr import Expr, argument
from gradloom.graph.spec import Shape, Spec, broadcast_shapes
from gradloom.kernels.sort import lower_sort
from gradloom.tensor.batching import active_levels, hidden
from gradloom.tensor.core import DTypeError, Tensor, method, require_tensor
from gradloom.tensor.dispatch import constant
from gradloom.tensor.mode import mode
from gradloom.tensor.ops.conversion import finfo
from gradloom.tensor.ops.creation import finished, new_spec, spec_like
from gradloom.tensor.ops.logic import refuse_any
from gradloom.tensor.ops.pointwise import as_number, run_formula
from gradloom.tensor.ops.random import (
    Generator,
    draw,
    open_interval,
    random_bits,
    standard_normal,
    unit_interval,
)
from gradloom.tensor.ops.writes import write
from gradloom.tensor.pairs import as_complex, spec_of_pairs
from gradloom.tensor.primitive import Primitive

__all__ = [
    "bernoulli", "normal", "rand", "rand_like", "randint", "randint_like", "randn", "randn_like",
    "randperm",
]  # fmt: skip

Bits = tuple[Expr, Expr]
OptionalGenerator = Generator | None


def _uniform(bits: Bits, dtype: DType, low: Expr, high: Expr) -> Expr:
    value = s.cast(s.fma(unit_interval(*bits, dtype), high - low, low), dtype)
    # Rounding may reach the bound that is excluded.
    return s.where(value < high, value, low)


def _normal(bits: Bits, dtype: DType, mean: Expr, std: Expr) -> Expr:
    return s.fma(standard_normal(*bits, dtype), std, mean)


def _exponential(bits: Bits, dtype: DType, rate: Expr) -> Expr:
    # Never 0, which sampling by `argmax(p / q)` would divide by.
    return -s.log1p(-s.at_least(unit_interval(*bits, dtype.compute), 2.0**-54)) / rate


def _cauchy(bits: Bits, dtype: DType, median: Expr, sigma: Expr) -> Expr:
    angle = math.pi * (open_interval(bits[0], dtype) - 0.5)
    return s.fma(s.sin(angle) / s.cos(angle), sigma, median)


def _log_normal(bits: Bits, dtype: DType, mean: Expr, std: Expr) -> Expr:
    return s.exp(_normal(bits, dtype, mean, std))


def _bernoulli(bits: Bits, dtype: DType, p: Expr) -> Expr:
    return unit_interval(*bits, float64 if dtype is float64 else float32) < p


def _integer(bits: Bits, dtype: DType, low: Expr, count: Expr) -> Expr:
    return low + (s.cast(bits[0], int64) << 31 | s.cast(bits[1] >> 1, int64)) % count


@lru_cache
def _formula(distribution: Callable[..., Expr], dtype: DType, parameters: int) -> Expr:
    position, counter, *rest = map(argument, range(2 + parameters))
    return s.cast(distribution(random_bits(position, counter), dtype, *rest), dtype)


def random_operands(
    device: Device, shape: Shape, generator: OptionalGenerator = None
) -> tuple[Tensor, Tensor]:
    """As `draw`. Inside `vmap`, each example gets positions of its own if it is to differ."""
    levels = active_levels() if mode.transforms else []
    if any(level.randomness == "error" for level in levels):
        raise RuntimeError(
            "vmap: the function draws random numbers; pass randomness='different' or 'same'"
        )
    levels = [level for level in levels if level.randomness == "different"]
    places, counter = draw(device, (*[level.size for level in levels], *shape), generator)
    for level in levels:
        places = hidden(places, level)
    return places, counter


def sample(
    op: str, distribution: Any, spec: Spec, generator: OptionalGenerator, *given: Tensor
) -> Tensor:
    """One draw of the formula `distribution(bits, dtype, *given)`."""
    operands = [*random_operands(spec.device, spec.shape, generator), *given]
    return run_formula(op, _formula(distribution, spec.dtype, len(given)), spec, operands)


def _continuous(
    op: str, distribution: Any, spec: Spec, generator: OptionalGenerator, *given: Any
) -> Tensor:
    if spec.dtype.is_complex and distribution in (_uniform, _normal):
        # The parts of a normal number share its variance.
        given = given if distribution is _uniform else (given[0], given[1] * 0.5**0.5)
        return as_complex(_continuous(op, distribution, spec_of_pairs(spec), generator, *given))
    if not spec.dtype.is_floating_point:
        raise DTypeError(f"{op}: expected a floating type, got {spec.dtype}")
    numbers = [constant(as_number(op, x), spec.dtype.compute, spec.device) for x in given]
    return sample(op, distribution, spec, generator, *numbers)


def _integers(op: str, spec: Spec, generator: OptionalGenerator, low: int, high: int) -> Tensor:
    low, high, (least, most) = operator.index(low), operator.index(high), extremes(spec.dtype)
    if not least <= low < high <= most + 1 or high - low >= 1 << 63:
        raise ValueError(f"{op}: expected low < high within {spec.dtype}, got {low} and {high}")
    bounds = (constant(number, int64, spec.device) for number in (low, high - low))
    return sample(op, _integer, spec, generator, *bounds)


def rand(*size: Any, generator: OptionalGenerator = None, **options: Any) -> Tensor:
    """Uniform in [0, 1)."""
    spec = new_spec("rand", size, options)
    return finished(_continuous("rand", _uniform, spec, generator, 0, 1), options)


def randn(*size: Any, generator: OptionalGenerator = None, **options: Any) -> Tensor:
    """Normal, with mean 0 and variance 1."""
    spec = new_spec("randn", size, options)
    return finished(_continuous("randn", _normal, spec, generator, 0, 1), options)


def rand_like(input: Tensor, *, generator: OptionalGenerator = None, **options: Any) -> Tensor:
    spec = spec_like("rand_like", input, options)
    return finished(_continuous("rand_like", _uniform, spec, generator, 0, 1), options)


def randn_like(input: Tensor, *, generator: OptionalGenerator = None, **options: Any) -> Tensor:
    spec = spec_like("randn_like", input, options)
    return finished(_continuous("randn_like", _normal, spec, generator, 0, 1), options)


def randint(
    low: Any = 0,
    high: Any = None,
    size: Any = None,
    *,
    generator: OptionalGenerator = None,
    **options: Any,
) -> Tensor:
    """Integers in [`low`, `high`). `randint(high, size)` starts at 0."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    if not isinstance(size, tuple | list):
        raise TypeError(f"randint: expected the size as a tuple, got {size!r}")
    spec = new_spec("randint", (size,), options, int64)
    return finished(_integers("randint", spec, generator, low, high), options)


def randint_like(
    input: Tensor,
    low: int = 0,
    high: int | None = None,
    *,
    generator: OptionalGenerator = None,
    **options: Any,
) -> Tensor:
    low, high = (0, low) if high is None else (low, high)
    spec = spec_like("randint_like", input, options)
    return finished(_integers("randint_like", spec, generator, low, high), options)


class _SortingOrder(Primitive):
    label, lowering = "randperm", lower_sort

    def __init__(self, keys: Spec) -> None:
        self.specs = None, keys


def randperm(n: int, *, generator: OptionalGenerator = None, **options: Any) -> Tensor:
    """The integers below `n` in random order."""
    spec = new_spec("randperm", (n,), options, int64)
    if n - 1 > extremes(spec.dtype)[1]:
        raise ValueError(f"randperm: expected a type that holds {n - 1}, got {spec.dtype}")
    keys = _integers("randperm", spec.like(dtype=int64), generator, 0, 1 << 62)
    _, order = _SortingOrder(keys._spec).run(keys)
    return finished(order.to(spec.dtype), options)


def _check_spread(op: str, std: Any) -> None:
    if isinstance(std, Tensor):
        refuse_any(op, ~(std >= 0), ValueError, f"{op}: expected each std to be at least 0")
    elif not std >= 0:
        raise ValueError(f"{op}: expected a std of at least 0, got {std}")


def normal(
    mean: Any = 0.0,
    std: Any = 1.0,
    size: Any = None,
    *,
    generator: OptionalGenerator = None,
    **options: Any,
) -> Tensor:
    """Normal. `mean` and `std` are tensors that broadcast, or numbers together with a `size`."""
    _check_spread("normal", std)
    tensors = [x.detach() for x in (mean, std) if isinstance(x, Tensor)]
    if bool(tensors) == (size is not None):
        raise TypeError("normal: expected either a tensor as mean or std, or a size")
    if not tensors:
        spec = new_spec("normal", (size,), options)
        return finished(_continuous("normal", _normal, spec, generator, mean, std), options)
    shape = broadcast_shapes("normal", [x._spec.shape for x in tensors])
    spec = new_spec("normal", shape, options, tensors[0].dtype, tensors[0].device)
    return (_continuous("normal", _normal, spec, generator, 0, 1) * std + mean).detach()


def _trials(op: str, spec: Spec, generator: OptionalGenerator, p: Any) -> Tensor:
    if isinstance(p, Tensor):
        refuse_any(
            op, ~((p >= 0) & (p <= 1)), ValueError, f"{op}: expected probabilities in [0, 1]"
        )
        return sample(op, _bernoulli, spec, generator, p.expand(spec.shape))
    if not 0 <= p <= 1:
        raise ValueError(f"{op}: expected a probability in [0, 1], got {p}")
    wide = float64 if spec.dtype is float64 else float32
    return sample(op, _bernoulli, spec, generator, constant(p, wide, spec.device))


@method
def bernoulli(
    input: Tensor, p: float | None = None, *, generator: OptionalGenerator = None
) -> Tensor:
    """1 with the probability in `input`, or else `p` if that is given, and otherwise 0."""
    require_tensor("bernoulli", input)
    return _trials("bernoulli", input._spec.packed(), generator, input if p is None else p)


@method
def bernoulli_(self: Tensor, p: Any = 0.5, *, generator: OptionalGenerator = None) -> Tensor:
    """Set each element to 1 with probability `p`, a number or a tensor, and otherwise to 0."""
    return write("bernoulli_", self, _trials("bernoulli_", self._spec.packed(), generator, p))


def _refill(
    op: str, distribution: Any, x: Tensor, generator: OptionalGenerator, *given: Any
) -> Tensor:
    return write(op, x, _continuous(op, distribution, x._spec.packed(), generator, *given))


@method
def uniform_(
    self: Tensor, a: float = 0, b: float = 1, *, generator: OptionalGenerator = None
) -> Tensor:
    """Fill with random numbers that are spread evenly from `a` to `b`."""
    if not a <= b:
        raise ValueError(f"uniform_: expected a lower bound and an upper one, got {a} and {b}")
    return _refill("uniform_", _uniform, self, generator, a, b)


@method
def normal_(
    self: Tensor, mean: float = 0, std: float = 1, *, generator: OptionalGenerator = None
) -> Tensor:
    """Fill with Gaussian random numbers of this mean and standard deviation."""
    _check_spread("normal_", std)
    return _refill("normal_", _normal, self, generator, mean, std)


@method
def exponential_(self: Tensor, lambd: float = 1, *, generator: OptionalGenerator = None) -> Tensor:
    """Fill with random numbers of the density `lambd * exp(-lambd * x)`."""
    if not lambd > 0:
        raise ValueError(f"exponential_: expected a rate above 0, got {lambd}")
    return _refill("exponential_", _exponential, self, generator, lambd)


@method
def geometric_(self: Tensor, p: float, *, generator: OptionalGenerator = None) -> Tensor:
    """Fill with the number of trials up to the first success, each of probability `p`."""
    if not 0 < p < 1:
        raise ValueError(f"geometric_: expected a probability between 0 and 1, got {p}")
    spec = self._spec.packed(float64 if self.dtype is float64 else float32)
    waits = _continuous("geometric_", _exponential, spec, generator, -math.log1p(-p))
    return write("geometric_", self, waits.ceil())


@method
def cauchy_(
    self: Tensor, median: float = 0, sigma: float = 1, *, generator: OptionalGenerator = None
) -> Tensor:
    """Fill with Cauchy numbers, half of which lie within `sigma` of `median`."""
    if not sigma > 0:
        raise ValueError(f"cauchy_: expected a sigma above 0, got {sigma}")
    return _refill("cauchy_", _cauchy, self, generator, median, sigma)


@method
def log_normal_(
    self: Tensor, mean: float = 1, std: float = 2, *, generator: OptionalGenerator = None
) -> Tensor:
    """Fill with numbers whose logarithms are Gaussian, of this mean and standard deviation."""
    if not std > 0:
        raise ValueError(f"log_normal_: expected a std above 0, got {std}")
    return _refill("log_normal_", _log_normal, self, generator, mean, std)


@method
def random_(
    self: Tensor, low: int | None = None, to: Any = ..., *, generator: OptionalGenerator = None
) -> Tensor:
    """Fill with integers in [`low`, `to`), or below `low` if that is the only bound.

    With no upper bound, or with `to=None`, they go up to the last that the type holds exactly.
    """
    low, to = (0, low) if to is ... else (low or 0, to)
    if to is None:
        is_float = self.is_floating_point()
        last = int(2 / finfo(self.dtype).eps) if is_float else extremes(self.dtype)[1]
        # The count must fit in int64.
        to = min(last + 1, low + (1 << 63) - 1)
    return write("random_", self, _integers("random_", self._spec.packed(), generator, low, to))
