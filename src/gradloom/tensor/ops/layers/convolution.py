"""Convolution. It, its transpose and its weight gradient are each other's gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from gradloom.graph.spec import Shape, ShapeError
from gradloom.kernels.convolution import lower_convolution, lower_weight_gradient
from gradloom.kernels.windows import Window
from gradloom.tensor.autograd.graph import record, tracks
from gradloom.tensor.core import DTypeError, Tensor, require_tensor, wrap
from gradloom.tensor.dispatch import cell_of, launch
from gradloom.tensor.ops.layers.windows import (
    Sizes,
    batched,
    batched_like,
    check_extents,
    named,
    per_axis,
)
from gradloom.tensor.ops.matmul import autocast

__all__ = [
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
]


class Geometry(NamedTuple):
    windows: tuple[Window, ...]
    groups: int
    transposed: bool = False

    @property
    def reversed(self) -> Geometry:
        return self._replace(transposed=not self.transposed)


def convolve(
    label: str, x: Tensor, weight: Tensor, bias: Tensor | None, shape: Shape, geometry: Geometry
) -> Tensor:
    """The result of `shape`, for operands that have been checked."""
    spec, addend, x_shape, weight_shape = x._spec.like(shape), None, x._spec.shape, weight.shape
    spatial = range(2, len(shape))
    if bias is not None:
        strides = 0, *bias._spec.strides, *(0 for _ in spatial)
        addend = wrap(cell_of(bias), bias._spec.viewed(shape, strides), bias._offset)
    (out,) = launch(label, lower_convolution, geometry, (x, weight, addend), (spec,))
    name = label if label.endswith("backward") else f"{label}_backward"

    def rule(grad: Tensor, needs: tuple[bool, ...], x: Tensor, weight: Tensor) -> list[Any]:
        pair = (grad, x) if geometry.transposed else (x, grad)
        return [
            convolve(name, grad, weight, None, x_shape, geometry.reversed) if needs[0] else None,
            _weight_gradient(name, *pair, tuple(weight_shape), geometry) if needs[1] else None,
            grad.sum((0, *spatial)) if needs[2] else None,
        ]

    saved = x if tracks(weight) else None, weight if tracks(x) else None
    return record(label, out, (x, weight, bias), rule, saved)


def _weight_gradient(label: str, x: Tensor, y: Tensor, shape: Shape, geometry: Geometry) -> Tensor:
    forward, x_shape, y_shape = geometry._replace(transposed=False), x._spec.shape, y._spec.shape
    (out,) = launch(label, lower_weight_gradient, forward[:2], (x, y), (x._spec.like(shape),))

    def rule(grad: Tensor, needs: tuple[bool, ...], x: Tensor, y: Tensor) -> list[Any]:
        return [
            convolve(label, y, grad, None, x_shape, forward.reversed) if needs[0] else None,
            convolve(label, x, grad, None, y_shape, forward) if needs[1] else None,
        ]

    return record(label, out, (x, y), rule, (x, y))


def _output_channels(
    op: str, x: Tensor, weight: Tensor, bias: Tensor | None, groups: int, transposed: bool
) -> int:
    """Check that the operands suit one another."""
    operands = (x, weight) if bias is None else (x, weight, bias)
    require_tensor(op, *operands)
    if not x.is_floating_point() or any(each.dtype is not x.dtype for each in operands):
        found = ", ".join(str(each.dtype) for each in operands)
        raise DTypeError(f"{op}: expected operands of one floating type, got {found}")
    (groups,), shape = per_axis(op, "groups", groups, 1), weight._spec.shape
    if len(shape) != x.ndim or 0 in shape[2:] or shape[0] % groups:
        raise ShapeError(
            f"{op}: expected a weight of {x.ndim} dimensions, with a non-empty kernel and a first "
            f"size that is a multiple of groups={groups}, got {list(shape)}"
        )
    inputs, outputs = (shape[1] * groups, shape[0])[:: -1 if transposed else 1]
    if x.shape[1] != inputs:
        raise ShapeError(
            f"{op}: expected {inputs} input channels for a weight of {list(shape)} with "
            f"groups={groups}, got an input of {list(x.shape)}"
        )
    if bias is not None and bias._spec.shape != (outputs,):
        raise ShapeError(f"{op}: expected a bias of [{outputs}], got {list(bias.shape)}")
    return outputs


def padding_pairs(
    op: str, padding: Sizes | str, kernel: Sequence[int], stride: Shape, dilation: Shape
) -> list[tuple[int, int]]:
    """The padding before and after each axis."""
    if not isinstance(padding, str):
        return [(each, each) for each in per_axis(op, "padding", padding, len(kernel), 0)]
    if padding not in ("same", "valid"):
        raise ShapeError(f"{op}: expected padding of numbers, 'same' or 'valid', got {padding!r}")
    if padding == "same" and max(stride) > 1:
        raise ShapeError(f"{op}: expected a stride of 1 with padding='same', got {list(stride)}")
    totals = ((taps - 1) * step * (padding == "same") for taps, step in zip(kernel, dilation))
    return [(total // 2, total - total // 2) for total in totals]


def _convolution(rank: int) -> Callable[..., Tensor]:
    op = f"conv{rank}d"

    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes | str = 0,
        dilation: Sizes = 1,
        groups: int = 1,
    ) -> Tensor:
        """`out[n, o, i] = bias[o] + sum(weight[o, c, t] * input[n, c, i * stride - padding + t *
        dilation])` over the taps `t` and the channels `c` of `o`'s group, with zeros outside.

        `input` is `[batch, in, ...]`, where the batch may be left out, and `weight` is
        `[out, in / groups, kernel...]`. `padding` may also be "same" or "valid".
        """
        x, weight, bias = autocast(batched(op, input, rank), weight, bias)
        outputs = _output_channels(op, x, weight, bias, groups, transposed=False)
        kernel, sizes = weight._spec.shape[2:], x._spec.shape[2:]
        strides = per_axis(op, "stride", stride, rank)
        dilations = per_axis(op, "dilation", dilation, rank)
        pairs = padding_pairs(op, padding, kernel, strides, dilations)
        windows = tuple(map(Window, kernel, strides, (before for before, _ in pairs), dilations))
        counts = tuple(
            (size + sum(pair) - window.reach) // window.stride + 1
            for size, pair, window in zip(sizes, pairs, windows)
        )
        check_extents(op, windows, sizes, counts)
        shape, geometry = (len(x), outputs, *counts), Geometry(windows, int(groups))
        return batched_like(convolve(op, x, weight, bias, shape, geometry), input)

    return named(op, function)


def _transposed_convolution(rank: int) -> Callable[..., Tensor]:
    op = f"conv_transpose{rank}d"

    def function(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Sizes = 1,
        padding: Sizes = 0,
        output_padding: Sizes = 0,
        groups: int = 1,
        dilation: Sizes = 1,
    ) -> Tensor:
        """The gradient of a convolution with respect to its input, plus `bias`.

        `weight` is `[in, out / groups, kernel...]`. A size `n` becomes
        `(n - 1) * stride - 2 * padding + (kernel - 1) * dilation + 1 + output_padding`.
        """
        x, weight, bias = autocast(batched(op, input, rank), weight, bias)
        outputs = _output_channels(op, x, weight, bias, groups, transposed=True)
        sizes, extras = x._spec.shape[2:], per_axis(op, "output_padding", output_padding, rank, 0)
        strides = per_axis(op, "stride", stride, rank)
        dilations = per_axis(op, "dilation", dilation, rank)
        if any(extra >= max(*steps) for extra, *steps in zip(extras, strides, dilations)):
            raise ShapeError(
                f"{op}: expected an output_padding below the stride {list(strides)} or the "
                f"dilation {list(dilations)}, got {list(extras)}"
            )
        paddings = per_axis(op, "padding", padding, rank, 0)
        windows = tuple(map(Window, weight._spec.shape[2:], strides, paddings, dilations))
        counts = tuple(
            window.covers(size) + extra for size, extra, window in zip(sizes, extras, windows)
        )
        check_extents(op, windows, sizes, counts)
        shape, geometry = (len(x), outputs, *counts), Geometry(windows, int(groups), True)
        return batched_like(convolve(op, x, weight, bias, shape, geometry), input)

    return named(op, function)


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed_convolution, (1, 2, 3))
