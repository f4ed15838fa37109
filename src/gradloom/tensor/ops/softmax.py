"""Softmax and its logarithm."""

from __future__ import annotations

from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.kernels.softmax import lower_softmax, lower_softmax_backward
from gradloom.tensor.autograd.graph import record
from gradloom.tensor.core import DTypeError, Tensor, axis_of, require_tensor
from gradloom.tensor.dispatch import launch
from gradloom.tensor.mode import mode
from gradloom.tensor.ops.reductions import reduction

__all__ = ["log_softmax", "softmax"]


def _softmax(op: str, x: Tensor, dim: int, dtype: DType | None, logarithm: bool) -> Tensor:
    require_tensor(op, x)
    x = x if dtype is None else x.to(dtype)
    if not x.is_floating_point():
        raise DTypeError(f"{op}: expected input of a floating type, got {x.dtype}")
    options = axis, _ = axis_of(op, dim, x.ndim), logarithm
    if not x.ndim:
        return _softmax(op, x.unsqueeze(0), 0, dtype, logarithm).squeeze(0)
    spec = x._spec.like()
    (out,) = launch(op, lower_softmax, options, [x], [spec])

    def rule(grad: Tensor, needs: Any, y: Tensor) -> list[Tensor]:
        if not mode.grad_enabled:
            return launch(f"{op}_backward", lower_softmax_backward, options, [y, grad], [spec])
        if logarithm:
            return [grad - y.exp() * grad.sum(axis, keepdim=True)]
        return [y * (grad - (grad * y).sum(axis, keepdim=True))]

    return record(op, out, [x], rule, [out])


@reduction
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """`exp(input) / exp(input).sum(dim)`, without overflow. `input` is cast to `dtype` first."""
    return _softmax("softmax", input, dim, dtype, logarithm=False)


@reduction
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """`input - log(exp(input).sum(dim))`, without overflow. `input` is cast to `dtype` first."""
    return _softmax("log_softmax", input, dim, dtype, logarithm=True)
