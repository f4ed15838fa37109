"""Products with a shard whose last rows are padding. Slicing it would copy its whole gradient."""

from __future__ import annotations

from typing import Any

from gradloom.graph.spec import Spec
from gradloom.kernels.matmul import lower_matmul
from gradloom.parallel.layout import with_padding, without_padding
from gradloom.parallel.shard import Shard
from gradloom.tensor.autograd.fused import FusedOp
from gradloom.tensor.core import Tensor
from gradloom.tensor.dispatch import empty, update
from gradloom.tensor.mode import no_grad
from gradloom.tensor.ops.matmul import autocast, linear
from gradloom.tensor.primitive import Grads, Needs


def new_gradient(spec: Spec, shard: Shard, slopes: Tensor, x: Tensor) -> Tensor:
    """`slopes.T @ x` in the real rows, and zeros in the padding."""
    gradient = empty(spec)
    real, padding = gradient.split([shard.real, shard.width - shard.real])
    update("linear_backward", lower_matmul, (), [slopes.T, x, None], [real])
    padding.zero_()
    return gradient


class _PaddedLinear(FusedOp):
    label = "linear"

    def __init__(self, shard: Shard) -> None:
        self.shard = shard

    def definition(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> list[Tensor]:
        bias = None if bias is None else without_padding(bias, self.shard)
        return [with_padding(linear(x, without_padding(weight, self.shard, 0), bias), self.shard)]

    def forward(self, *inputs: Any) -> list[Tensor]:
        with no_grad():
            return [self.definition(*inputs)[0].detach()]

    def backward(self, grad: Tensor, needs: Needs, x: Tensor, weight: Tensor, bias: Any) -> Grads:
        count, shard = x.shape[:-1].numel(), self.shard
        slopes = without_padding(grad, shard).reshape(count, shard.real)
        rows = x.reshape(count, x.shape[-1])
        return [
            (slopes @ weight[: shard.real]).view(x.shape) if needs[0] else None,
            new_gradient(weight._spec.like(), shard, slopes, rows) if needs[1] else None,
            with_padding(slopes.sum(0), shard) if needs[2] else None,
        ]


def padded_linear(x: Tensor, weight: Tensor, bias: Tensor | None, shard: Shard) -> Tensor:
    """`linear` of the real rows, and zeros for the others."""
    if shard.real == shard.width:
        return linear(x, weight, bias)
    return _PaddedLinear(shard).apply(*autocast(x, weight, bias))[0]
