"""Running sums and products."""

from __future__ import annotations

from typing import Any

from gradloom.graph.dtypes import DType, int64
from gradloom.kernels.scan import lower_scan
from gradloom.tensor.autograd.graph import record
from gradloom.tensor.core import Tensor, axis_of
from gradloom.tensor.dispatch import launch
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.reductions import reduction
from gradloom.tensor.ops.writes import filled, in_place

__all__ = ["cumprod", "cumsum"]


def _running_sum(x: Tensor, axis: int, reverse: bool) -> Tensor:
    (out,) = launch("cumsum", lower_scan, ("add", axis, reverse), [x], [x._spec.like()])
    return record("cumsum", out, [x], lambda grad, needs: [_running_sum(grad, axis, not reverse)])


def _operand(x: Tensor, dtype: DType | None) -> Tensor:
    x = x.to(dtype or (x.dtype if x.is_floating_point() else int64))
    return x if x.ndim else x.view(1)


@reduction
def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """`out[i] = input[0] + ... + input[i]` along `dim`. Integers and booleans give int64."""
    axis = axis_of("cumsum", dim, input.ndim)
    return _running_sum(_operand(input, dtype), axis, False).view(input.shape)


@reduction
def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """`out[i] = input[0] * ... * input[i]` along `dim`. Integers and booleans give int64."""
    axis, x = axis_of("cumprod", dim, input.ndim), _operand(input, dtype)
    (out,) = launch("cumprod", lower_scan, ("mul", axis), [x], [x._spec.like()])

    def rule(grad: Tensor, needs: Any, x: Tensor, out: Tensor) -> list[Tensor]:
        # Solves `after[i] = grad[i] + x[i + 1] * after[i + 1]` by doubling. With no division,
        # derivatives of every order are right at zeros.
        wide = x.dtype.compute
        after, factor, reach = grad.to(wide), _shifted(x.to(wide), axis, 1, 0), 1
        while reach < x.shape[axis]:
            later = _shifted(after, axis, reach, 0)
            after = after + factor * later
            factor, reach = factor * _shifted(factor, axis, reach, 0), 2 * reach
        return [_shifted(out, axis, -1, 1) * after]

    return record("cumprod", out, [x], rule, [x, out]).view(input.shape)


def _shifted(x: Tensor, axis: int, distance: int, filler: int) -> Tensor:
    """`out[i] = x[i + distance]`, and `filler` past either end."""
    size = x.shape[axis]
    gap = min(abs(distance), size)
    edge = filled(x._spec.like(x.narrow(axis, 0, gap)._spec.shape), filler)
    if distance > 0:
        return cat([x.narrow(axis, gap, size - gap), edge], axis)
    return cat([edge, x.narrow(axis, 0, size - gap)], axis)


in_place(cumsum)
in_place(cumprod)
