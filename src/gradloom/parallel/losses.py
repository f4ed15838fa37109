"""Cross-entropy of logits whose classes are spread over ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradloom.graph.spec import ShapeError
from gradloom.parallel.checks import require_together
from gradloom.parallel.group import Group
from gradloom.parallel.layout import VocabLayout, logits_shard, without_padding
from gradloom.parallel.regions import copy_to_region, summed
from gradloom.parallel.scoring import Scorer, check_mask, flat_labels
from gradloom.parallel.shard import Shard
from gradloom.parallel.softmax import log_softmax
from gradloom.tensor.autograd.fused import FusedOp
from gradloom.tensor.autograd.graph import tracks
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.layers.cross_entropy import check_options, reduced
from gradloom.tensor.ops.layers.fused import require_floats
from gradloom.tensor.ops.layers.losses import chosen_reduction
from gradloom.tensor.primitive import Grads, Needs


def vocab_parallel_cross_entropy(
    logits: Tensor,
    target: Tensor,
    layout: VocabLayout,
    group: Group,
    *,
    weight: Tensor | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    mask: Tensor | None = None,
) -> Tensor:
    """`F.cross_entropy` over the last axis, from each rank's `logits` of `[..., its width]`.

    `target` holds global labels `[...]`, the same on every rank, or probabilities: this rank's
    columns or all `vocab_size`. `weight` has `vocab_size` entries. Rows where the boolean `mask`
    is False are ignored. Every rank gets the whole loss. With labels that takes one collective,
    and backward takes none.
    """
    op = "vocab_parallel_cross_entropy"
    shard = logits_shard(op, logits, layout, group)
    require_together(op, logits, target, weight, mask)
    require_floats(op, logits=logits)
    reduction, leading = chosen_reduction(op, reduction), logits.shape[:-1]
    check_options(op, layout.vocab_size, weight, label_smoothing)
    if target.is_floating_point() and target.ndim == logits.ndim:
        if ignore_index >= 0:
            raise ValueError(f"{op}: ignore_index applies to labels, got probabilities as target")
        check_mask(op, mask, leading)
        mask = logits.new_ones(leading, dtype=bool) if mask is None else mask
        own = _own_columns(op, target, leading, shard)
        name, real = f"{op} by {layout}", without_padding(logits, shard)
        losses = _against_probabilities(name, real, own, shard, weight, label_smoothing, mask)
        return reduced(losses, mask.to(losses.dtype), reduction, logits.dtype)
    scorer = Scorer(op, shard, int(ignore_index), float(label_smoothing))
    labels = flat_labels(op, target, leading, mask, scorer.ignored)
    rows = logits.reshape(leading.numel(), shard.width)
    fused = _AgainstLabels(scorer)
    losses, shares, *_ = (fused.definition if tracks(weight) else fused.apply)(rows, labels, weight)
    return reduced(losses.view(leading), shares, reduction, logits.dtype)


class _AgainstLabels(FusedOp):
    def __init__(self, scorer: Scorer) -> None:
        self.label, self.scorer = scorer.op, scorer

    def definition(self, x: Tensor, labels: Tensor, weight: Tensor | None) -> Sequence[Tensor]:
        return self.scorer.defined(without_padding(x, self.scorer.shard), labels, weight)

    def forward(self, x: Tensor, labels: Tensor, weight: Tensor | None) -> Sequence[Tensor]:
        return self.scorer.score(without_padding(x.detach(), self.scorer.shard), labels, weight)

    def backward(self, grad: Tensor, needs: Needs, *saved: Any) -> Grads:
        x, labels, weight, *kept = saved
        return [self.scorer.slopes(x, labels, weight, grad, kept, in_place=False), None, None]


def _own_columns(op: str, target: Tensor, leading: Any, shard: Shard) -> Tensor:
    """From probabilities in either form. A rank as wide as the vocabulary cannot tell which."""
    if tracks(target) and shard.size in shard.widths and shard.group.size > 1:
        raise NotImplementedError(
            f"{op}: probabilities that require grad need widths other than the vocabulary's"
        )
    if target.shape == (*leading, shard.width) and shard.width != shard.size:
        return without_padding(target, shard)
    if target.shape != (*leading, shard.size):
        raise ShapeError(
            f"{op}: expected probabilities of shape {[*leading, shard.width]} or "
            f"{[*leading, shard.size]}, got {list(target.shape)}"
        )
    if shard.width == shard.size and shard.start and shard.real:
        raise ShapeError(
            f"{op}: rank {shard.group.rank} is as wide as the vocabulary, so its columns of the "
            "probabilities cannot be told from all of them; give it another width"
        )
    return copy_to_region(target, shard.group).narrow(-1, shard.start, shard.real)


def _against_probabilities(
    name: str, x: Tensor, target: Tensor, shard: Shard, weight: Any, smoothing: float, mask: Tensor
) -> Tensor:
    # Masked first, so that a NaN in a row that does not count reaches no gradient.
    x, target = (each.where(mask.unsqueeze(-1), 0) for each in (x, target))
    scores = log_softmax(name, x, shard)
    terms = scores * (target.to(scores.dtype) * (1 - smoothing) + smoothing / shard.size)
    if weight is not None:
        terms = terms * copy_to_region(weight, shard.group).narrow(0, shard.start, shard.real)
    return summed(name, -terms.sum(-1), shard.group).where(mask, 0)
