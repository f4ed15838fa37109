"""The output layer and its loss in one: only a chunk of a rank's logits exists at a time."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from gradloom.graph.expr import argument
from gradloom.kernels.cross_entropy import chunk_height, lower_add_product
from gradloom.kernels.matmul import lower_matmul
from gradloom.kernels.pointwise import lower_map
from gradloom.parallel.checks import require_features, require_together
from gradloom.parallel.group import Group
from gradloom.parallel.layout import VocabLayout, require_width, shard_by, with_padding
from gradloom.parallel.losses import vocab_parallel_cross_entropy
from gradloom.parallel.padded import new_gradient, padded_linear
from gradloom.parallel.regions import copy_to_region
from gradloom.parallel.scoring import Scorer, flat_labels
from gradloom.tensor.autograd.fused import FusedOp
from gradloom.tensor.autograd.graph import tracks
from gradloom.tensor.core import DTypeError, Tensor
from gradloom.tensor.dispatch import constant, launch, update
from gradloom.tensor.mode import no_grad
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.layers.cross_entropy import check_options, reduced
from gradloom.tensor.ops.layers.fused import require_floats
from gradloom.tensor.ops.layers.losses import chosen_reduction
from gradloom.tensor.ops.matmul import autocast, check_factors, linear
from gradloom.tensor.primitive import Grads, Needs

_SCALED = (argument(0) * argument(1),)
# Another op to the compiler, which would otherwise keep the first logits rather than repeat them.
_matmul_again = replace(lower_matmul)


def vocab_parallel_linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    layout: VocabLayout,
    group: Group,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    mask: Tensor | None = None,
) -> Tensor:
    """`F.linear_cross_entropy`, where `linear_weight` and `linear_bias` are this rank's rows.

    `input` is `[..., features]` and the same on every rank. Each chunk of rows takes one
    collective, and backward one more. The options are those of `vocab_parallel_cross_entropy`.
    """
    op = "vocab_parallel_linear_cross_entropy"
    require_width(op, "linear_weight", linear_weight, 0, shard := shard_by(op, layout, group), 2)
    if linear_bias is not None:
        require_width(op, "linear_bias", linear_bias, 0, shard, 1)
    require_features(op, input, linear_weight.shape[1])
    require_together(op, input, linear_weight, linear_bias, target, weight, mask)
    require_floats(op, input=input)
    ignore_index = -100 if ignore_index is None else ignore_index
    reduction, leading = chosen_reduction(op, reduction), input.shape[:-1]
    check_options(op, layout.vocab_size, weight, label_smoothing)
    x, matrix, bias = autocast(copy_to_region(input, group), linear_weight, linear_bias)
    check_factors(op, x, matrix, -1)
    if bias is not None and bias.dtype is not x.dtype:
        raise DTypeError(f"{op}: expected linear_bias of {x.dtype}, got {bias.dtype}")
    if target.is_floating_point() or tracks(weight):
        return vocab_parallel_cross_entropy(
            *(padded_linear(x, matrix, bias, shard), target, layout, group),
            weight=weight,
            ignore_index=ignore_index,
            reduction=reduction,
            label_smoothing=label_smoothing,
            mask=mask,
        )
    scorer = Scorer(op, shard, int(ignore_index), float(label_smoothing))
    labels = flat_labels(op, target, leading, mask, scorer.ignored)
    tensors = x.reshape(leading.numel(), x.shape[-1]), matrix, bias, labels, weight
    losses, shares, *_ = _InChunks(scorer, reduction != "none").apply(*tensors)
    losses = losses.view(leading) if reduction == "none" else losses
    return reduced(losses, shares, reduction, x.dtype)


class _Pass:
    """One walk over the chunks, which gathers the gradients that `needs` asks for."""

    def __init__(self, scorer: Scorer, tensors: Sequence[Any], needs: Sequence[bool]) -> None:
        self.scorer, self.needs, self.real = scorer, needs, scorer.shard.real
        values: list[Any] = [None if each is None else each.detach() for each in tensors]
        self.x, self.stored, self.bias, self.labels, self.weight = values
        self.matrix, self.dtype = self.stored[: self.real], self.x.dtype.compute
        self.x_grads: list[Tensor] = []
        self.matrix_grad: Any = None
        self.bias_grad: Any = 0

    def chunks(self) -> Iterator[slice]:
        """The same on every rank, whatever its width, and at least one."""
        (count, features), shard = self.x.shape, self.scorer.shard
        height = chunk_height(max(count, 1), features, shard.size)
        return (slice(start, start + height) for start in range(0, max(count, 1), height))

    def _product(self, op: Any, a: Tensor, b: Tensor, addend: Tensor | None) -> Tensor:
        spec = a._spec.like((len(a), b.shape[1]), self.dtype)
        addend = None if addend is None else addend.expand(spec.shape)
        return launch(self.scorer.op, op, (), [a, b, addend], [spec])[0]

    def logits(self, rows: slice, op: Any) -> Tensor:
        bias = None if self.bias is None else self.bias[: self.real]
        return self._product(op, self.x[rows], self.matrix.T, bias)

    def add(self, rows: slice, logits: Tensor, grad: Tensor, kept: Any) -> None:
        scorer, x = self.scorer, self.x[rows]
        slopes = scorer.slopes(logits, self.labels[rows], self.weight, grad, kept, in_place=True)
        if self.needs[0]:
            self.x_grads.append(self._product(lower_matmul, slopes, self.matrix, None))
        if self.needs[1] and self.matrix_grad is None:
            spec = self.stored._spec.like(dtype=self.dtype)
            self.matrix_grad = new_gradient(spec, scorer.shard, slopes, x)
        elif self.needs[1]:
            update(scorer.op, lower_add_product, (), [slopes.T, x], [self.matrix_grad[: self.real]])
        if self.needs[2]:
            self.bias_grad = self.bias_grad + slopes.sum(0)

    def gradients(self) -> list[Any]:
        return [
            cat(self.x_grads) if self.needs[0] else None,
            self.matrix_grad,
            with_padding(self.bias_grad, self.scorer.shard) if self.needs[2] else None,
        ]


class _InChunks(FusedOp):
    """A sum's gradients are made along with it, and backward only scales them."""

    def __init__(self, scorer: Scorer, summed: bool) -> None:
        self.label, self.scorer, self.summed = scorer.op, scorer, summed

    def definition(self, *inputs: Any) -> Sequence[Tensor]:
        (x, matrix, bias, labels, weight), real = inputs, self.scorer.shard.real
        logits = linear(x, matrix[:real], None if bias is None else bias[:real])
        losses, shares = self.scorer.defined(logits, labels, weight)
        return losses.sum() if self.summed else losses, shares

    def forward(self, *inputs: Any) -> list[Any]:
        scorer, parts = self.scorer, []
        walk = _Pass(scorer, inputs, [self.summed and tracks(x) for x in inputs[:3]])
        with no_grad():
            for rows in walk.chunks():
                logits = walk.logits(rows, lower_matmul)
                parts.append(scorer.score(logits, walk.labels[rows], walk.weight))
                if any(walk.needs):
                    walk.add(rows, logits, constant(1, walk.dtype, logits.device), parts[-1][1:])
                del logits
            losses, *kept = map(cat, zip(*parts))
            return [losses.sum() if self.summed else losses, *kept, *walk.gradients()]

    def backward(self, grad: Tensor, needs: Needs, *saved: Any) -> Grads:
        inputs, kept, grads, real = saved[:5], saved[5:8], saved[8:], self.scorer.shard.real
        if not self.summed:
            walk, grad = _Pass(self.scorer, inputs, needs), grad.expand(kept[0].shape)
            for rows in walk.chunks():
                walk.add(
                    rows, walk.logits(rows, _matmul_again), grad[rows], [x[rows] for x in kept]
                )
            return [*walk.gradients(), None, None]
        # Scaling in place spares a copy as large as the weight.
        for unscaled, need, stop in zip(grads, needs, (None, real, real)):
            if need:
                update(self.label, lower_map, _SCALED, [unscaled[:stop], grad], [unscaled[:stop]])
        return [*grads, None, None]
