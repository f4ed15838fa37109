"""Running sums and products."""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import Any

from gradloom.graph.dtypes import DType, int64
from gradloom.graph.spec import Spec
from gradloom.kernels.scan import lower_scan
from gradloom.tensor.core import DTypeError, Tensor, axis_of, method
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.writes import filled, in_place
from gradloom.tensor.primitive import Grads, LinearOp, Needs, Primitive

__all__ = ["cumprod", "cumsum", "logcumsumexp"]


class _RunningSum(LinearOp):
    label, lowering = "cumsum", lower_scan

    def __init__(self, x: Spec, axis: int, reverse: bool) -> None:
        self.axis, self.reverse = axis, reverse
        self.attributes, self.specs = ("add", axis, reverse), (x.like(),)

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        return [_RunningSum(grad._spec, self.axis, not self.reverse).apply(grad)]

    def batch(self, x: Tensor) -> Tensor:
        return _RunningSum(x._spec, self.axis + 1, self.reverse).run(x)


class _RunningProduct(Primitive):
    """Its derivatives never divide, so those of every order are right at zeros."""

    label, lowering = "cumprod", lower_scan

    def __init__(self, x: Spec, axis: int) -> None:
        self.axis, self.attributes, self.specs = axis, ("mul", axis), (x.like(),)

    def save(self, needs: Needs, output: Tensor, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs[0], output

    def _solved(self, terms: Tensor, factors: Tensor, step: int) -> Tensor:
        """`y[i] = terms[i] + factors[i] * y[i + step]`, by doubling the step."""
        while abs(step) < terms.shape[self.axis]:
            terms = terms + factors * shifted(terms, self.axis, step, 0)
            factors, step = factors * shifted(factors, self.axis, step, 0), 2 * step
        return terms

    def vjp(self, grad: Tensor, needs: Needs, x: Tensor, out: Tensor) -> Grads:
        wide = x.dtype.compute
        after = self._solved(grad.to(wide), shifted(x.to(wide), self.axis, 1, 0), 1)
        return [shifted(out, self.axis, -1, 1) * after]

    def jvp(self, tangents: Grads, x: Tensor, out: Tensor) -> Tensor:
        wide = x.dtype.compute
        return self._solved(tangents[0].to(wide) * shifted(out, self.axis, -1, 1), x.to(wide), -1)

    def batch(self, x: Tensor) -> Tensor:
        return _RunningProduct(x._spec, self.axis + 1).run(x)


class _RunningMax(Primitive):
    lowering = lower_scan

    def __init__(self, label: str, x: Spec, axis: int) -> None:
        self.label, self.axis, self.attributes, self.specs = label, axis, ("max", axis), (x.like(),)

    def batch(self, x: Tensor) -> Tensor:
        return running_max(self.label, x, self.axis + 1)


def running_max(label: str, integers: Tensor, axis: int) -> Tensor:
    return _RunningMax(label, integers._spec, axis).run(integers)


def _operand(x: Tensor, dtype: DType | None) -> Tensor:
    x = x.to(dtype or (x.dtype if x.dtype.is_inexact else int64))
    return x if x.ndim else x.view(1)


@method
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """`out[i] = input[0] + ... + input[i]` along `dim`. Integers and booleans give int64."""
    axis, x = axis_of("cumsum", dim, input.ndim), _operand(input, dtype)
    return _RunningSum(x._spec, axis, False).apply(x).view(input.shape)


@method
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """`out[i] = input[0] * ... * input[i]` along `dim`. Integers and booleans give int64."""
    axis, x = axis_of("cumprod", dim, input.ndim), _operand(input, dtype)
    if x.dtype.is_complex:
        for doublings in range(max(x.shape[axis] - 1, 1).bit_length()):
            x = x * shifted(x, axis, -(2**doublings), 1)
        return x.view(input.shape)
    return _RunningProduct(x._spec, axis).apply(x).view(input.shape)


@method
def logcumsumexp(input: Tensor, dim: int) -> Tensor:
    """`log(cumsum(exp(input)))` along `dim`, without overflow."""
    if not input.is_floating_point():
        raise DTypeError(f"logcumsumexp: expected a floating type, got {input.dtype}")
    axis, x = axis_of("logcumsumexp", dim, input.ndim), _operand(input, input.dtype.compute)
    # Each round doubles how far back an element has looked.
    for doublings in range(max(x.shape[axis] - 1, 1).bit_length()):
        x = x.logaddexp(shifted(x, axis, -(2**doublings), -inf))
    return x.to(input.dtype).view(input.shape)


def shifted(x: Tensor, axis: int, distance: int, filler: float) -> Tensor:
    """`out[i] = x[i + distance]`, and `filler` past either end."""
    size = x.shape[axis]
    gap = min(abs(distance), size)
    edge = filled(x._spec.like(x.narrow(axis, 0, gap)._spec.shape), filler)
    if distance > 0:
        return cat([x.narrow(axis, gap, size - gap), edge], axis)
    return cat([edge, x.narrow(axis, 0, size - gap)], axis)


in_place(cumsum)
in_place(cumprod)
