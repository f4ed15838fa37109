"""Softmax and its logarithm."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.graph.spec import Spec
from gradloom.kernels.softmax import lower_softmax, lower_softmax_backward
from gradloom.tensor.core import DTypeError, Tensor, axis_of, method, require_tensor
from gradloom.tensor.mode import mode
from gradloom.tensor.primitive import Grads, Needs, Primitive

__all__ = ["log_softmax", "softmax"]


def _softmax_backward_data(
    grad_output: Tensor, output: Tensor, dim: int, input_dtype: DType
) -> Tensor:
    """The gradient of a softmax's input, for those who write their own backward."""
    centred = grad_output - (grad_output * output).sum(dim, keepdim=True)
    return (output * centred).to(input_dtype)


class _Softmax(Primitive):
    lowering = lower_softmax

    def __init__(self, label: str, x: Spec, axis: int, logarithm: bool) -> None:
        self.label, self.axis, self.logarithm = label, axis, logarithm
        self.attributes, self.specs = (axis, logarithm), (x.like(),)

    def save(self, needs: Needs, output: Tensor, inputs: Sequence[Any]) -> Sequence[Any]:
        return (output,)

    def vjp(self, grad: Tensor, needs: Needs, y: Tensor) -> Grads:
        if not mode.grad_enabled:
            return [_SoftmaxBackward(self.backward_label, y._spec, *self.attributes).run(y, grad)]
        if self.logarithm:
            return [grad - y.exp() * grad.sum(self.axis, keepdim=True)]
        return [_softmax_backward_data(grad, y, self.axis, y.dtype)]

    def jvp(self, tangents: Grads, y: Tensor) -> Tensor:
        (tangent,), weights = tangents, y.exp() if self.logarithm else y
        centred = tangent - (tangent * weights).sum(self.axis, keepdim=True)
        return centred if self.logarithm else y * centred

    def batch(self, *inputs: Any) -> Tensor:
        return type(self)(self.label, inputs[0]._spec, self.axis + 1, self.logarithm).run(*inputs)


class _SoftmaxBackward(_Softmax):
    """The gradient in one kernel, from the result and its gradient. It is never recorded."""

    lowering = lower_softmax_backward


def _softmax(op: str, x: Tensor, dim: int, dtype: DType | None, logarithm: bool) -> Tensor:
    require_tensor(op, x)
    x = x if dtype is None else x.to(dtype)
    if not x.is_floating_point():
        raise DTypeError(f"{op}: expected input of a floating type, got {x.dtype}")
    axis = axis_of(op, dim, x.ndim)
    if not x.ndim:
        return _softmax(op, x.unsqueeze(0), 0, dtype, logarithm).squeeze(0)
    return _Softmax(op, x._spec, axis, logarithm).apply(x)


@method
def softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """`exp(input) / exp(input).sum(dim)`, without overflow. `input` is cast to `dtype` first."""
    return _softmax("softmax", input, dim, dtype, logarithm=False)


@method
def log_softmax(input: Tensor, dim: int, dtype: DType | None = None) -> Tensor:
    """`input - log(exp(input).sum(dim))`, without overflow. `input` is cast to `dtype` first."""
    return _softmax("log_softmax", input, dim, dtype, logarithm=True)
