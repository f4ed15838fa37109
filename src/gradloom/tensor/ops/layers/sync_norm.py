"""Batch normalisation by the statistics of several ranks. A `group` is a `parallel.Group`."""

from __future__ import annotations

from math import prod
from typing import Any

from gradloom.tensor.core import Tensor
from gradloom.tensor.mode import switched
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.layers.norms import _moved, _with_running_statistics, channels_of
from gradloom.tensor.ops.logic import refuse_any
from gradloom.tensor.primitive import Grads, LinearOp, Needs

_OP = "SyncBatchNorm"


class _Collective(LinearOp):
    """A gather, or a sum that is scattered. Each is the other's gradient."""

    label = "sync_batch_norm"

    def __init__(self, group: Any, gathers: bool) -> None:
        self.group, self.gathers = group, gathers

    def forward(self, x: Tensor) -> Tensor:
        return self.group.all_gather(x) if self.gathers else self.group.reduce_scatter(x)

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        return [_Collective(self.group, not self.gathers).apply(grad)]


def sync_batch_norm(
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    momentum: Any,
    eps: float,
    group: Any,
) -> Tensor:
    """`batch_norm` in training, of this rank's rows of a batch. One collective goes each way."""
    channels = channels_of(_OP, x, weight, bias, running_mean, running_var)
    wide, axes = x.to(x.dtype.compute), (0, *range(2, x.ndim))
    count = prod(x.shape[axis] for axis in axes)
    # Sums of nothing are zeros that have a history, so an empty rank joins backward's collective.
    moments = wide.var_mean(axes, correction=0) if count else [wide.sum(axes)] * 2
    by_rank = _Collective(group, True).apply(cat([*moments, wide.new_full((1,), count)])[None])
    variances, means, counts = by_rank.split([channels, channels, 1], 1)
    total = (counts := counts.detach()).sum()
    message = f"{_OP}: expected more than 1 value per channel on all the ranks together"
    refuse_any(_OP, total == 1, ValueError, message)
    # The variance within the ranks plus that between them, in which nothing cancels.
    shares = counts / total.clamp(min=1)
    mean = (shares * means).sum(0)
    variance = (shares * (variances + (means - mean).square())).sum(0)
    if running_mean is not None and running_var is not None:
        with switched(grad_enabled=False):
            for old, new in (running_mean, mean), (running_var, variance * total / (total - 1)):
                old.copy_(_moved(old, new, momentum).where(total > 0, old))
    return _with_running_statistics(_OP, x, mean, variance, weight, bias, eps)
