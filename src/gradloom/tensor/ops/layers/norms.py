"""Group, layer, RMS, instance and batch normalisation."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import lru_cache
from math import prod
from typing import Any

import numpy as np

from gradloom.graph.dtypes import DType
from gradloom.graph.expr import Expr, argument
from gradloom.graph.scalar import sqrt
from gradloom.graph.spec import Shape, ShapeError, Spec, dense
from gradloom.kernels.pointwise import lower_map
from gradloom.tensor.autograd.graph import tracks
from gradloom.tensor.batching import live_levels
from gradloom.tensor.core import DTypeError, Tensor, require_tensor
from gradloom.tensor.dispatch import constant, snapshot, update
from gradloom.tensor.mode import switched
from gradloom.tensor.ops.layers.fused import shaped
from gradloom.tensor.ops.layers.normalization import (
    Layout,
    Normalized,
    affine,
    layout_of,
    norm_gradients,
    normalize,
)
from gradloom.tensor.ops.pointwise import Elementwise, typed
from gradloom.tensor.ops.views import integers
from gradloom.tensor.primitive import prepared, specs_of

__all__ = [
    "batch_norm",
    "group_norm",
    "group_norm_backward",
    "group_norm_with_stats",
    "instance_norm",
    "layer_norm",
    "rms_norm",
]


def _require_shape(op: str, shape: Shape, **specs: Spec | None) -> None:
    for name, spec in specs.items():
        if spec is not None and not spec.dtype.is_floating_point:
            raise DTypeError(f"{op}: expected {name} of a floating type, got {spec.dtype}")
        if spec is not None and spec.shape != shape:
            raise ShapeError(
                f"{op}: expected {name} of shape {list(shape)}, got {list(spec.shape)}"
            )


def _specs(op: str, input: Tensor, *others: Tensor | None) -> list[Any]:
    require_tensor(op, input)
    return specs_of(op, input, *others)


@prepared
def _channels_of(op: str, input: Spec, *per_channel: Spec | None) -> int:
    _require_shape(op, shape := input.shape, input=input)
    if len(shape) < 2:
        raise ShapeError(f"{op}: expected input of [batch, channels, ...], got {list(shape)}")
    if prod(filter(None, shape)) >= 2**63:
        raise ShapeError(f"{op}: the size of an input of {list(shape)} overflows 64 bits")
    names = "weight", "bias", "running_mean", "running_var"
    _require_shape(op, shape[1:2], **dict(zip(names, per_channel)))
    return shape[1]


def channels_of(op: str, input: Tensor, *per_channel: Tensor | None) -> int:
    """After checking the weight, the bias, the running mean and the running variance."""
    return _channels_of(op, *_specs(op, input, *per_channel))


@prepared
def _grouped(op: str, num_groups: int, input: Spec, *per_channel: Spec | None) -> Layout:
    channels = _channels_of(op, input, *per_channel)
    if not hasattr(num_groups, "__index__"):
        raise TypeError(f"{op}: expected an integer number of groups, got {num_groups!r}")
    groups, (batch, _, *space) = operator.index(num_groups), input.shape
    if groups <= 0:
        raise ShapeError(f"{op}: expected a positive number of groups, got {groups}")
    if channels % groups:
        raise ShapeError(
            f"{op}: expected a number of groups that divides the {channels} channels, got {groups}"
        )
    if not channels or 0 in space:
        raise ShapeError(f"{op}: expected groups that are not empty, got {list(input.shape)}")
    shape = (batch, groups, channels // groups, *space)
    return layout_of(shape, (0,), (1,), (2,), tuple(range(3, len(shape))))


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`(input - mean) / sqrt(variance + eps) * weight + bias` over each group of channels.

    `input` is `[batch, channels, ...]` in any layout, and `weight` and `bias` are `[channels]`.
    The variance is biased and centred.
    """
    layout = _grouped("group_norm", num_groups, *_specs("group_norm", input, weight, bias))
    return normalize("group_norm", input, weight, bias, layout, eps).output


def group_norm_with_stats(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> tuple[Tensor, Tensor, Tensor]:
    """`group_norm`, with the `mean` and `rstd = 1 / sqrt(variance + eps)` that it used.

    Both are `[batch, groups]` in float32, or float64 for such input, and have no gradient.
    """
    layout = _grouped("group_norm", num_groups, *_specs("group_norm", input, weight, bias))
    out, mean, _, rstd = normalize("group_norm", input, weight, bias, layout, eps)
    mean, rstd = (snapshot(each).reshape(layout.shape[:2]).contiguous() for each in (mean, rstd))
    return out, mean, rstd


def group_norm_backward(
    grad: Tensor,
    input: Tensor,
    weight: Tensor | None,
    mean: Tensor,
    rstd: Tensor,
    num_groups: int,
    mask: Sequence[bool] = (True, True, True),
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The gradients of `group_norm`'s input, weight and bias; None where `mask` is false.

    It computes in float64 if any operand is float64, and in float32 otherwise. The bias gradient
    has that type, and the others have their operand's. The results have no gradient themselves.
    """
    op = "group_norm_backward"
    if len(mask) != 3:
        raise ValueError(f"{op}: expected a mask of three flags (input, weight, bias), got {mask}")
    if not any(mask):
        return None, None, None
    layout = _grouped(op, num_groups, *_specs(op, input, weight))
    require_tensor(op, grad, mean, rstd)
    _require_shape(op, input._spec.shape, grad=grad._spec)
    _require_shape(op, layout.shape[:2], mean=mean._spec, rstd=rstd._spec)
    if mask[1] and weight is None:
        raise ValueError(f"{op}: expected a weight, since its gradient is asked for, got None")
    dx, dw, db = norm_gradients(op, layout, mask, input.shape[1:2], grad, input, weight, mean, rstd)
    return dx, dw, db


@prepared
def _trailing(op: str, features: Any, input: Spec, *parameters: Spec | None) -> Layout:
    _require_shape(op, shape := input.shape, input=input)
    features = integers(op, (features,))
    cut = len(shape) - len(features)
    if not features or shape[max(cut, 0) :] != features:
        raise ShapeError(
            f"{op}: expected input whose shape ends in {list(features)}, of at least one "
            f"dimension, got {list(shape)}"
        )
    _require_shape(op, features, **dict(zip(("weight", "bias"), parameters)))
    return layout_of(shape, tuple(range(cut)), (), tuple(range(cut, len(shape))), ())


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """`(input - mean) / sqrt(variance + eps) * weight + bias` over the last dimensions.

    Those dimensions, `weight` and `bias` all have `normalized_shape`.
    """
    layout = _trailing("layer_norm", normalized_shape, *_specs("layer_norm", input, weight, bias))
    return normalize("layer_norm", input, weight, bias, layout, eps).output


def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """`input / sqrt(mean(input ** 2) + eps) * weight` over the last dimensions.

    `eps` defaults to the machine epsilon of the type that the arithmetic is done in.
    """
    layout = _trailing("rms_norm", normalized_shape, *_specs("rms_norm", input, weight))
    if eps is None:
        eps = float(np.finfo(input.dtype.compute.numpy).eps)
    return normalize("rms_norm", input, weight, None, layout, eps, centred=False).output


_reciprocal_deviation = Elementwise("norm", lambda variance, eps: 1 / sqrt(variance + eps))
_affine = Elementwise("norm", affine)
_moved = Elementwise("running_average", lambda old, new, rate: (1 - rate) * old + rate * new)


@lru_cache
def _both_moved(dtype: DType) -> tuple[Expr, ...]:
    mean, variance, new_mean, new_variance, rate, correction = map(argument, range(6))
    pairs = (mean, new_mean), (variance, new_variance * correction)
    return tuple(typed(_moved.formula(*pair, rate), dtype, dtype) for pair in pairs)


def _with_running_statistics(
    op: str, x: Tensor, mean: Any, variance: Any, weight: Any, bias: Any, eps: float
) -> Tensor:
    if mean is None or variance is None:
        raise ValueError(f"{op}: expected running_mean and running_var in evaluation, got None")
    shape = (x._spec.shape[1], *[1] * (x.ndim - 2))
    rstd = _reciprocal_deviation(variance.to(variance.dtype.compute), eps)
    view: Any = Tensor.view if live_levels or tracks(mean, rstd, weight, bias) else shaped
    weight = 1.0 if weight is None else view(weight, shape)
    bias = 0.0 if bias is None else view(bias, shape)
    return _affine(x, view(mean, shape), view(rstd, shape), weight, bias).to(x.dtype)


def _track(found: Normalized, count: int, mean: Tensor, variance: Tensor, momentum: Any) -> None:
    """Move the running statistics towards those `found`, each of which saw `count` values."""
    correction, (device, dtype, _, _) = count / (count - 1), found.mean._spec
    spec = dense(device, dtype, (found.mean.numel(),))
    if mean._spec == variance._spec == spec and type(momentum) is float and not live_levels:
        # The usual case is one op, since a network has dozens in each step.
        batch = shaped(found.mean, spec.shape), shaped(found.variance, spec.shape)
        numbers = constant(momentum, dtype, device), constant(correction, dtype, device)
        operands = mean, variance, *batch, *numbers
        update("running_average", lower_map, _both_moved(dtype), operands, (mean, variance))
        return
    with switched(grad_enabled=False):
        for running, new in ((mean, found.mean), (variance, found.variance * correction)):
            new = new.view(-1, len(running))
            running.copy_(_moved(running, new[0] if len(new) == 1 else new.mean(0), momentum))


@lru_cache(maxsize=1024)
def _per_channel(op: str, shape: Shape, per_sample: bool) -> tuple[Layout, int]:
    """The layout, and how many values each statistic is taken over."""
    positions = tuple(range(2, len(shape)))
    batch, space = ((0,), positions) if per_sample else ((), (0, *positions))
    if (count := prod(shape[axis] for axis in space)) == 1:
        raise ShapeError(
            f"{op}: expected more than 1 value per channel when training, got {list(shape)}"
        )
    return layout_of(shape, batch, (1,), (), space), count


def _channel_norm(
    op: str,
    x: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None,
    bias: Tensor | None,
    measures: bool,
    momentum: Any,
    eps: float,
    per_sample: bool,
) -> Tensor:
    channels_of(op, x, weight, bias, running_mean, running_var)
    if not measures:
        return _with_running_statistics(op, x, running_mean, running_var, weight, bias, eps)
    if (running_mean is None) != (running_var is None):
        raise ValueError(f"{op}: expected both running_mean and running_var or neither, got one")
    layout, count = _per_channel(op, x._spec.shape, per_sample)
    found = normalize(op, x, weight, bias, layout, eps, with_variance=running_mean is not None)
    if running_mean is not None and running_var is not None and 0 not in layout.shape:
        _track(found, count, running_mean, running_var, momentum)
    return found.output


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """`(input - mean) / sqrt(variance + eps) * weight + bias` for each channel of `[N, C, ...]`.

    In training it uses the batch's statistics, and moves the running ones by `momentum` towards
    the mean and the unbiased variance. An empty batch leaves them alone.
    """
    tensors = input, running_mean, running_var, weight, bias
    return _channel_norm("batch_norm", *tensors, training, momentum, eps, per_sample=False)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """As `batch_norm`, with statistics for each sample. The running ones follow their average."""
    tensors = input, running_mean, running_var, weight, bias
    return _channel_norm("instance_norm", *tensors, use_input_stats, momentum, eps, per_sample=True)
