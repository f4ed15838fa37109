"""Connectionist temporal classification.

A target of `L` labels has `2 * L + 1` states: its labels, with a blank before, between and after.
"""

from __future__ import annotations

from collections.abc import Sequence
from math import inf
from typing import Any

import numpy as np

from gradloom.graph import scalar as s
from gradloom.graph.derivative import with_derivative
from gradloom.graph.device import META
from gradloom.graph.dtypes import int32, int64
from gradloom.graph.spec import ShapeError
from gradloom.kernels.ctc import lower_sum_paths
from gradloom.tensor.autograd.fused import FusedOp
from gradloom.tensor.compile.trace import guarded_read, must_replay
from gradloom.tensor.core import DTypeError, Tensor, require_tensor
from gradloom.tensor.dispatch import from_host, launch
from gradloom.tensor.ops.arithmetic import where
from gradloom.tensor.ops.gathering import counting, gather_along
from gradloom.tensor.ops.joining import stack
from gradloom.tensor.ops.layers.fused import require_floats
from gradloom.tensor.ops.layers.losses import chosen_reduction, loss_type, reduce_losses
from gradloom.tensor.ops.layers.padding import pad
from gradloom.tensor.ops.lookup import check_range, take_rows
from gradloom.tensor.ops.pointwise import Elementwise
from gradloom.tensor.ops.views import integers
from gradloom.tensor.primitive import Grads, Needs

__all__ = ["ctc_loss"]

_NAME = "ctc_loss"
# Stands for the log of 0 where derivatives must stay finite.
_IMPOSSIBLE = -1e30

Lengths = Tensor | Sequence[int]

_posterior = Elementwise(
    "ctc_loss_backward",
    lambda grad, paths, loss, live: s.where(live & (grad != 0), -grad * s.exp(paths + loss), 0),
    exempt=[3],
)
_zero_with_slope = Elementwise(
    _NAME,
    lambda x, live: with_derivative(
        s.where(live, 0, 0), (x, lambda d: s.where(live, d * s.exp(x), 0))
    ),
    exempt=[1],
)


def _loss(paths: Tensor, lengths: Tensor, counts: Tensor) -> Tensor:
    """A sequence of no steps can only spell the empty target."""
    return where(lengths > 0, -paths, where(counts == 1, 0.0, inf).to(paths.dtype))


class _Lattice(FusedOp):
    """Each sequence's loss. The inputs are those of `lower_sum_paths`."""

    label = _NAME

    def definition(self, emissions: Tensor, *structure: Tensor) -> list[Tensor]:
        skips, lengths, counts = structure
        states, emissions = counting(skips, skips.shape[1]), emissions.clamp_min(_IMPOSSIBLE)
        paths = where(states == 0, emissions.new_zeros(skips.shape), _IMPOSSIBLE)
        for time, emitted in enumerate(emissions):
            moved, skipped = (pad(paths, (n, 0), value=_IMPOSSIBLE)[:, :-n] for n in (1, 2))
            ways = stack([paths, moved, where(skips != 0, skipped, _IMPOSSIBLE)])
            paths = where(lengths.unsqueeze(1) > time, ways.logsumexp(0) + emitted, paths)
        ends = (states < counts.unsqueeze(1)) & (states >= counts.unsqueeze(1) - 2)
        total = where(ends, paths, _IMPOSSIBLE).logsumexp(1)
        return [where(total > _IMPOSSIBLE / 2, -total, inf)]

    def _paths(self, label: str, inputs: Sequence[Tensor], reverse: bool) -> Tensor:
        return launch(label, lower_sum_paths, (reverse,), inputs, [inputs[0]._spec.like()])[0]

    def forward(self, *inputs: Any) -> list[Tensor]:
        emissions, _, lengths, counts = inputs
        onwards = self._paths(self.label, inputs, reverse=True) + emissions.detach()
        return [_loss(onwards[0, :, :2].logsumexp(1), lengths, counts), onwards]

    def kept(self, results: Sequence[Any]) -> Sequence[Any]:
        return results

    def backward(self, grad: Tensor, needs: Needs, *saved: Any) -> Grads:
        *inputs, loss, onwards = saved
        paths = self._paths(self.backward_label, inputs, reverse=False) + onwards
        live = _live(onwards, inputs[2])
        return [_posterior(grad.unsqueeze(1), paths, loss.unsqueeze(1), live), None, None, None]


def _live(x: Tensor, lengths: Tensor) -> Tensor:
    """Which rows of `x[time, sequence, ...]` lie within their sequence."""
    return counting(x, len(x)).view(len(x), 1, 1) < lengths.unsqueeze(1)


def _lengths(name: str, given: Lengths, scores: Tensor, most: int) -> Tensor:
    if not isinstance(given, Tensor):
        given = from_host(np.array(integers(_NAME, (given,)), np.int64), int64, scores.device)
    if given.dtype.kind != "int":
        raise DTypeError(f"{_NAME}: expected integer {name}s, got {given.dtype}")
    if given.numel() != scores.shape[1]:
        raise ShapeError(f"{_NAME}: expected {scores.shape[1]} {name}s, got {given.numel()}")
    lengths = given.to(scores.device, int64).flatten()
    check_range(_NAME, lengths, 0, most + 1, what=name, error=ValueError)
    return lengths


def _in_rows(targets: Tensor, sizes: Tensor, given: Lengths) -> Tensor:
    """Targets that lie end to end, as a row each."""
    total = len(targets)
    check_range(
        _NAME, sizes.sum(), total, total + 1, what="sum of target lengths", error=ValueError
    )
    if not isinstance(given, Tensor):
        longest = max(integers(_NAME, (given,)), default=0)
    elif given.device is META or must_replay():
        longest = total
    else:
        longest = guarded_read(_NAME, given, lambda array: int(array.max(initial=0)))
    places = (sizes.cumsum(0) - sizes).unsqueeze(1) + counting(sizes, min(longest, total))
    return take_rows(_NAME, targets, places.clamp(0, max(total - 1, 0)))


def ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Tensor:
    """Minus the log-probability of all the alignments of `log_probs[T, N, C]` with each target.

    `targets` are padded rows `[N, S]`, or one vector with them end to end. `N` may be left out.
    The mean first divides each loss by its target's length. A target that cannot be aligned has an
    infinite loss or, with `zero_infinity`, no loss and no gradient.

    The gradient is with respect to logits: it assumes that `log_probs` come from `log_softmax`.
    """
    reduction = chosen_reduction(_NAME, reduction)
    require_tensor(_NAME, log_probs, targets)
    require_floats(_NAME, log_probs=log_probs)
    scores = (log_probs.unsqueeze(1) if log_probs.ndim == 2 else log_probs).to(
        log_probs.dtype.compute
    )
    if (
        scores.ndim != 3
        or not len(scores)
        or not targets.ndim
        or targets.shape[:-1] not in ((), scores.shape[1:2])
    ):
        raise ShapeError(
            f"{_NAME}: expected log_probs of [T, N, C] with at least one step, and targets of "
            f"[N, S] or a vector, got {list(log_probs.shape)} and {list(targets.shape)}"
        )
    steps, batch, classes = scores.shape
    if not 0 <= blank < classes:
        raise ValueError(f"{_NAME}: expected a blank in [0, {classes - 1}], got {blank}")
    lengths = _lengths("input length", input_lengths, scores, steps)
    sizes = _lengths("target length", target_lengths, scores, targets.shape[-1])
    targets = targets.to(scores.device, int64)
    if targets.ndim == 1:
        targets = targets[None] if log_probs.ndim == 2 else _in_rows(targets, sizes, target_lengths)
    labels = where(counting(sizes, targets.shape[1]) < sizes.unsqueeze(1), targets, blank)
    check_range(_NAME, labels, 0, classes, what="target")
    states = pad(pad(labels.unsqueeze(2), (1, 0), value=blank).flatten(1), (0, 1), value=blank)
    skips = (states != pad(states, (2, 0), value=blank)[:, :-2]).to(int32)
    emissions = gather_along(_NAME, scores, 2, states.expand(steps, *states.shape))
    losses = _Lattice().apply(emissions, skips, lengths.to(int32), (2 * sizes + 1).to(int32))[0]
    if scores.requires_grad:
        # PyTorch's gradient has the probabilities added to it, which `log_softmax` takes out again.
        losses = losses + _zero_with_slope(scores, _live(scores, lengths)).sum((0, 2))
    if zero_infinity:
        losses = where(losses == inf, 0, losses)
    if reduction == "mean":
        losses = losses / sizes.clamp_min(1)
    losses = losses.view(batch if log_probs.ndim == 3 else ())
    return reduce_losses(losses, reduction, loss_type(log_probs.dtype))
