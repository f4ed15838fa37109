"""Losses over classes."""

from __future__ import annotations

from collections.abc import Sequence
from math import nan
from typing import Any

from gradloom.graph import scalar as s
from gradloom.graph.dtypes import DType, int64, uint8
from gradloom.graph.expr import argument
from gradloom.graph.spec import ShapeError
from gradloom.kernels.cross_entropy import (
    logit_slope,
    lower_cross_entropy,
    lower_linear_cross_entropy,
)
from gradloom.kernels.pointwise import lower_map
from gradloom.tensor.autograd.fused import FusedOp
from gradloom.tensor.autograd.graph import tracks
from gradloom.tensor.core import DTypeError, Tensor, require_tensor
from gradloom.tensor.dispatch import constant, launch, positions, update
from gradloom.tensor.ops.gathering import gather_along
from gradloom.tensor.ops.layers import conventions
from gradloom.tensor.ops.layers.fused import mapped, require_floats, shaped
from gradloom.tensor.ops.layers.losses import chosen_reduction, loss_type
from gradloom.tensor.ops.lookup import check_range, require_ids, take_rows
from gradloom.tensor.ops.matmul import autocast, check_factors, linear
from gradloom.tensor.ops.pointwise import Elementwise
from gradloom.tensor.ops.reductions import kept_shape
from gradloom.tensor.primitive import Grads, Needs

__all__ = ["cross_entropy", "linear_cross_entropy", "nll_loss"]

_IGNORED = -100
_SCALED = (argument(0) * argument(1),)

_unless = Elementwise("nll_loss", lambda x, a, b: s.where(a == b, 0, x), exempt=[1, 2])
_per_count = Elementwise("mean", lambda total, count: total / s.where(count == 0, 1, count))
# The gradient stays 0 beside the NaN.
_per_count_or_nan = Elementwise(
    "mean", lambda total, count: _per_count.formula(total, count) + s.where(count == 0, nan, 0)
)


def _class_axis(op: str, input: Tensor, target: Tensor) -> int:
    require_tensor(op, input, target)
    require_floats(op, input=input)
    if not input.ndim:
        raise ShapeError(f"{op}: expected input of [classes] or [batch, classes, ...], got []")
    return min(input.ndim - 1, 1)


def check_options(op: str, classes: int, weight: Tensor | None, smoothing: float = 0) -> None:
    require_floats(op, weight=weight)
    if not classes:
        raise ShapeError(f"{op}: expected at least one class, got 0")
    if weight is not None and weight._spec.shape != (classes,):
        raise ShapeError(f"{op}: expected weight of shape [{classes}], got {list(weight.shape)}")
    if not 0 <= smoothing <= 1:
        raise ValueError(f"{op}: expected label_smoothing in [0, 1], got {smoothing}")


def _labels(op: str, target: Tensor, shape: Sequence[int], classes: int, ignored: int) -> Tensor:
    """`target`, checked."""
    if not shape and target._spec.shape == (1,):
        target = target.view(())
    if target._spec.shape != tuple(shape):
        raise ShapeError(f"{op}: expected target of shape {list(shape)}, got {list(target.shape)}")
    target = target.to(int64) if target.dtype is uint8 else target
    require_ids(op, target)
    check_range(op, target, 0, classes, ignored, "target")
    return target


def reduced(losses: Tensor, shares: Tensor, reduction: str, dtype: DType) -> Tensor:
    """A mean divides by the weights of the targets that count, and is 0 if none does."""
    if reduction != "none":
        losses = losses.sum() if losses.ndim else losses
    if reduction == "mean" and conventions.nan_without_targets:
        losses = _per_count_or_nan(losses, shares.sum())
    elif reduction == "mean":
        losses = _per_count(losses, shares.sum())
    return losses.to(loss_type(dtype))


def _along(axis: int, x: Tensor) -> tuple[int, ...]:
    """The shape of a vector of classes that broadcasts to `x`."""
    return (x._spec.shape[axis], *[1] * (x.ndim - axis - 1))


def _picked(
    scores: Tensor, labels: Tensor, weight: Tensor | None, axis: int, ignored: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    """From primitives: each row's loss under the log-probabilities `scores`, and its weight."""
    classes, dtype = scores._spec.shape[axis], scores.dtype.compute
    skipped = constant(ignored, int64, scores.device)
    safe = _unless(labels, labels, skipped)
    shares = (
        constant(1, dtype, scores.device) if weight is None else take_rows("nll_loss", weight, safe)
    )
    shares = _unless(shares.to(dtype), labels, skipped)
    losses = -gather_along("nll_loss", scores, axis, safe.unsqueeze(axis)).squeeze(axis) * shares
    if smoothing:
        weighted = scores if weight is None else scores * weight.view(_along(axis, scores))
        losses = (1 - smoothing) * losses - smoothing / classes * weighted.sum(axis, dtype=dtype)
    return _unless(losses, labels, skipped), shares


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = _IGNORED,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """`-weight[target] * input[target]` for log-probabilities. Shapes are as in `cross_entropy`."""
    op = "nll_loss"
    reduction = chosen_reduction(op, reduction, size_average, reduce)
    axis, shape = _class_axis(op, input, target), input._spec.shape
    check_options(op, shape[axis], weight)
    labels = _labels(op, target, shape[:axis] + shape[axis + 1 :], shape[axis], ignore_index)
    return reduced(*_picked(input, labels, weight, axis, ignore_index, 0), reduction, input.dtype)


def _defined(
    x: Tensor, labels: Tensor, weight: Tensor | None, axis: int, ignored: int, smoothing: float
) -> tuple[Tensor, Tensor]:
    return _picked(x.log_softmax(axis, x.dtype.compute), labels, weight, axis, ignored, smoothing)


def _logit_gradient(
    x: Any, place: Any, label: Any, ignored: Any, grad: Any, top: Any, gain: Any, *rest: Any
) -> Any:
    slope = logit_slope(s.exp(x - top), gain, place == label, *rest)
    return s.where(label == ignored, 0, grad * slope)


class _CrossEntropy(FusedOp):
    """Each row's loss and its weight, from the logits, the labels and the classes' weights."""

    label = "cross_entropy"

    def __init__(self, axis: int, ignored: int, smoothing: float) -> None:
        self.attributes = axis, ignored, smoothing

    def definition(self, x: Tensor, labels: Tensor, weight: Tensor | None) -> Sequence[Tensor]:
        return _defined(x, labels, weight, *self.attributes)

    def forward(self, x: Tensor, labels: Tensor, weight: Tensor | None) -> list[Any]:
        rows = labels._spec.like(dtype=x.dtype.compute)
        for_backward = rows if tracks(x) else None
        specs = rows, rows, for_backward, for_backward
        return launch(self.label, lower_cross_entropy, self.attributes, [x, labels, weight], specs)

    def backward(self, grad: Tensor, needs: Needs, *saved: Any) -> Grads:
        (x, labels, weight, shares, *statistics), (axis, ignored, smoothing) = (
            saved,
            self.attributes,
        )
        along, device, dtype = _along(axis, x), x.device, x.dtype.compute
        kept = kept_shape(x._spec.shape, (axis,))
        numbers = smoothing, smoothing / along[0]
        operands = [
            *(x, positions(device, along), shaped(labels, kept), constant(ignored, int64, device)),
            *(shaped(each, kept) for each in (grad, *statistics, shares)),
            shaped(weight, along) if smoothing else None,
            *(constant(number, dtype, device) if smoothing else None for number in numbers),
        ]
        slopes = mapped(self.backward_label, _logit_gradient, x._spec.packed(), *operands)
        return [slopes, None, None]


def _against_probabilities(
    x: Tensor, target: Tensor, weight: Tensor | None, axis: int, reduction: str, smoothing: float
) -> Tensor:
    dtype = x.dtype.compute
    if smoothing:
        target = target.to(dtype) * (1 - smoothing) + smoothing / x._spec.shape[axis]
    terms = x.log_softmax(axis, dtype) * target
    losses = -(terms if weight is None else terms * weight.view(_along(axis, x))).sum(axis)
    if reduction != "none":
        losses = losses.mean() if reduction == "mean" else losses.sum()
    return losses.to(loss_type(x.dtype))


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = _IGNORED,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """`-weight[target] * log_softmax(input)[target]`, for logits of `[C]` or `[N, C, ...]`.

    `target` holds labels, in the shape of `input` without `C`, or probabilities in its whole shape.
    `label_smoothing` spreads that share of the target evenly over the classes. A label outside
    `[0, C)` raises `IndexError` unless it is `ignore_index`. If all are ignored the mean is 0.
    """
    op = "cross_entropy"
    reduction = chosen_reduction(op, reduction, size_average, reduce)
    axis, shape = _class_axis(op, input, target), input._spec.shape
    check_options(op, shape[axis], weight, label_smoothing)
    if target._spec.shape == shape and target.is_floating_point():
        if ignore_index >= 0:
            raise ValueError(f"{op}: ignore_index applies to labels, got probabilities as target")
        return _against_probabilities(input, target, weight, axis, reduction, label_smoothing)
    labels = _labels(op, target, shape[:axis] + shape[axis + 1 :], shape[axis], ignore_index)
    fused = _CrossEntropy(axis, int(ignore_index), float(label_smoothing))
    losses, shares, *_ = (fused.definition if tracks(weight) else fused.apply)(
        input, labels, weight
    )
    return reduced(losses, shares, reduction, input.dtype)


class _LinearCrossEntropy(FusedOp):
    """The inputs are the rows, the linear weight and bias, the labels and the classes' weights.

    If the losses are `summed`, forward makes the gradients too, and backward only scales them.
    """

    label = "linear_cross_entropy"

    def __init__(self, summed: bool, ignored: int, smoothing: float) -> None:
        self.summed, self.attributes = summed, (ignored, smoothing)

    def definition(self, *inputs: Any) -> Sequence[Tensor]:
        x, matrix, bias, labels, weight = inputs
        losses, shares = _defined(linear(x, matrix, bias), labels, weight, 1, *self.attributes)
        return losses.sum() if self.summed else losses, shares

    def _launch(self, label: str, inputs: Sequence[Any], scales: Any, needs: Needs) -> list[Any]:
        dtype = inputs[0].dtype.compute
        specs = [x._spec.like(dtype=dtype) if need else None for x, need in zip(inputs, needs[:3])]
        specs[:0] = [inputs[3]._spec.like(dtype=dtype)] * 2
        return launch(label, lower_linear_cross_entropy, self.attributes, [*inputs, scales], specs)

    def forward(self, *inputs: Any) -> list[Any]:
        needs = [self.summed and tracks(x) for x in inputs[:3]]
        losses, *others = self._launch(self.label, inputs, None, needs)
        return [losses.sum() if self.summed else losses, *others]

    def kept(self, results: Sequence[Any]) -> Sequence[Any]:
        return results[2:]

    def backward(self, grad: Tensor, needs: Needs, *saved: Any) -> Grads:
        label, inputs = self.backward_label, saved[:5]
        if not self.summed:
            return [*self._launch(label, inputs, grad.expand_as(inputs[3]), needs)[2:], None, None]
        # Scaling in place spares a copy as large as the weight.
        grads = saved[5:]
        for unscaled, need in zip(grads, needs):
            if need:
                update(label, lower_map, _SCALED, [unscaled, grad], [unscaled])
        return [*grads, None, None]


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    reduction: str = "mean",
    ignore_index: int | None = None,
    label_smoothing: float = 0.0,
    options: object = None,
) -> Tensor:
    """`cross_entropy(linear(input, linear_weight, linear_bias), target)`, in little memory.

    `input` is `[..., features]`, `linear_weight` is `[classes, features]` and `target` is `[...]`.
    Only a chunk of the logits exists at a time. For a sum or a mean the gradients are computed
    along with the loss, so evaluate under `no_grad`. `options` is a hint, and is not needed.

    Probabilities as the target, and a weight of `[classes, ..., features]`, take all the logits.
    """
    op = "linear_cross_entropy"
    reduction = chosen_reduction(op, reduction)
    require_tensor(op, input, linear_weight, target)
    require_floats(op, input=input, linear_bias=linear_bias)
    x, matrix, bias = autocast(input, linear_weight, linear_bias)
    check_factors(op, x, matrix, -1)
    leading, outputs, features = x.shape[:-1], matrix.shape[:-1], x.shape[-1]
    if not outputs:
        raise ShapeError(f"{op}: expected linear_weight of [classes, features], got [{features}]")
    if bias is not None and bias.shape != outputs:
        raise ShapeError(f"{op}: expected linear_bias of {list(outputs)}, got {list(bias.shape)}")
    if bias is not None and bias.dtype is not x.dtype:
        raise DTypeError(f"{op}: expected linear_bias of {x.dtype}, got {bias.dtype}")
    check_options(op, outputs[0], weight, label_smoothing)
    ignored = _IGNORED if ignore_index is None else int(ignore_index)
    if len(outputs) > 1 or target.is_floating_point() or tracks(weight):
        if len(leading) not in ((1,) if len(outputs) > 1 else (0, 1)):
            raise ShapeError(f"{op}: expected input of [batch, features], got {list(x.shape)}")
        bias = None if bias is None else bias.flatten()
        logits = linear(x, matrix.flatten(0, -2), bias).view(*leading, *outputs)
        return cross_entropy(
            logits, target, weight, None, ignored, None, reduction, label_smoothing
        )
    labels = _labels(op, target, leading, outputs[0], ignored).reshape(leading.numel())
    tensors = x.reshape(leading.numel(), features), matrix, bias, labels, weight
    fused = _LinearCrossEntropy(reduction != "none", ignored, float(label_smoothing))
    losses, shares, *_ = fused.apply(*tensors)
    losses = losses.view(leading) if reduction == "none" else losses
    return reduced(losses, shares, reduction, x.dtype)
