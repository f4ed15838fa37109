"""Convolution. It, its transpose and its weight gradient are each other's gradients."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import lru_cache
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

from gradloom.backends import cudnn
from gradloom.graph.spec import Shape, ShapeError, Spec
from gradloom.kernels.convolution import lower_convolution, lower_weight_gradient
from gradloom.kernels.windows import Window
from gradloom.tensor.batching import first, is_shared
from gradloom.tensor.compile.trace import guard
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
from gradloom.tensor.ops.layouts import laid_out_like
from gradloom.tensor.ops.matmul import autocast
from gradloom.tensor.primitive import Grads, Needs, Primitive, prepared, specs_of

__all__ = [
    "conv1d", "conv2d", "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d",
    "conv_transpose3d",
]  # fmt: skip


class Geometry(NamedTuple):
    windows: tuple[Window, ...]
    groups: int
    transposed: bool = False

    @property
    def reversed(self) -> Geometry:
        return Geometry(self.windows, self.groups, not self.transposed)

    def times(self, count: int) -> Geometry:
        """For `count` examples side by side in the channels, each with weights of its own."""
        return self._replace(groups=self.groups * count)


def _by_library(x: Spec) -> bool:
    if x.device.type != "cuda":
        return False
    guard(cudnn, "gl.backends.cudnn.enabled", attrgetter("enabled"))
    return cudnn.enabled


def _side_by_side(x: Tensor) -> Tensor:
    """`[examples, batch, channels, ...]` as `[batch, examples * channels, ...]`."""
    return x.transpose(0, 1).flatten(1, 2)


@lru_cache(maxsize=4096)
def _per_channel(bias: Spec, shape: Shape) -> Spec:
    return bias.viewed(shape, (0, *bias.strides, *[0] * len(shape[2:])))


class _Convolution(Primitive):
    def __init__(self, label: str, x: Spec, weight: Spec, shape: Shape, geometry: Geometry) -> None:
        self.label, self.geometry, self.specs = label, geometry, (laid_out_like(shape, x, weight),)
        self.shape, self.x_shape, self.weight_shape = shape, x.shape, weight.shape

    def forward(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if bias is not None:
            bias = wrap(cell_of(bias), _per_channel(bias._spec, self.shape), bias._offset)
        attributes = *self.geometry, _by_library(x._spec)
        return launch(self.label, lower_convolution, attributes, (x, weight, bias), self.specs)[0]

    def save(self, needs: Needs, output: Tensor, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs[0] if needs[1] else None, inputs[1] if needs[0] else None

    def _weight_gradient(self, grad: Tensor, x: Tensor) -> Tensor:
        pair = (grad, x) if self.geometry.transposed else (x, grad)
        return _weight_gradient(self.backward_label, *pair, self.weight_shape, self.geometry)

    def vjp(self, grad: Tensor, needs: Needs, x: Tensor, weight: Tensor) -> Grads:
        label, backwards = self.backward_label, self.geometry.reversed
        return [
            convolve(label, grad, weight, None, self.x_shape, backwards) if needs[0] else None,
            self._weight_gradient(grad, x) if needs[1] else None,
            grad.sum((0, *range(2, grad.ndim))) if needs[2] else None,
        ]

    def shared_vjp(self, place: int, grad: Tensor, gather: Any, *saved: Any) -> Tensor | None:
        if place != 1:
            return None
        return self._weight_gradient(gather(grad).flatten(0, 1), gather(saved[0]).flatten(0, 1))

    def jvp(self, tangents: Grads, x: Tensor, weight: Tensor) -> Tensor:
        dx, dw, db = tangents
        terms = [] if db is None else [db.view(len(db), *[1] * len(self.shape[2:]))]
        terms += [] if dx is None else [self.apply(dx, weight, None)]
        terms += [] if dw is None else [self.apply(x, dw, None)]
        return sum(terms[1:], terms[0])

    def batch(self, x: Tensor, weight: Tensor, bias: Any) -> Tensor:
        count, (images, channels, *space) = len(x), self.shape
        if not count:
            return x.new_empty(0, *self.shape)
        if is_shared(weight) and is_shared(bias):
            shape, bias = (count * images, channels, *space), bias if bias is None else first(bias)
            out = convolve(self.label, x.flatten(0, 1), first(weight), bias, shape, self.geometry)
            return out.view(count, *self.shape)
        operands = _side_by_side(x), weight.flatten(0, 1), bias if bias is None else bias.flatten()
        shape = images, count * channels, *space
        out = convolve(self.label, *operands, shape, self.geometry.times(count))
        return out.view(images, count, channels, *space).transpose(0, 1)


def convolve(
    label: str, x: Tensor, weight: Tensor, bias: Tensor | None, shape: Shape, geometry: Geometry
) -> Tensor:
    """The result of `shape`, for operands that have been checked."""
    return _convolution_op(label, x._spec, weight._spec, shape, geometry).apply(x, weight, bias)


class _WeightGradient(Primitive):
    """From the input `x` of a convolution that is not transposed, and its result's gradient `y`."""

    def __init__(self, label: str, x: Spec, y: Spec, shape: Shape, geometry: Geometry) -> None:
        self.label, self.geometry = label, geometry._replace(transposed=False)
        self.shape, self.x_shape, self.y_shape = shape, x.shape, y.shape
        self.specs = (laid_out_like(shape, x, y),)

    def forward(self, x: Tensor, y: Tensor) -> Tensor:
        attributes = *self.geometry[:2], _by_library(x._spec)
        return launch(self.label, lower_weight_gradient, attributes, (x, y), self.specs)[0]

    def save(self, needs: Needs, output: Tensor, inputs: Sequence[Any]) -> Sequence[Any]:
        return inputs

    def vjp(self, grad: Tensor, needs: Needs, x: Tensor, y: Tensor) -> Grads:
        label, forward = self.label, self.geometry
        return [
            convolve(label, y, grad, None, self.x_shape, forward.reversed) if needs[0] else None,
            convolve(label, x, grad, None, self.y_shape, forward) if needs[1] else None,
        ]

    def jvp(self, tangents: Grads, x: Tensor, y: Tensor) -> Tensor:
        dx, dy = tangents
        terms = [self.apply(a, b) for a, b in ((dx, y), (x, dy)) if a is not None and b is not None]
        return sum(terms[1:], terms[0])

    def batch(self, x: Tensor, y: Tensor) -> Tensor:
        if not (count := len(x)):
            return x.new_empty(0, *self.shape)
        shape, geometry = (count * self.shape[0], *self.shape[1:]), self.geometry.times(count)
        out = _weight_gradient(self.label, _side_by_side(x), _side_by_side(y), shape, geometry)
        return out.view(count, *self.shape)


_convolution_op = lru_cache(maxsize=4096)(_Convolution)
_weight_gradient_op = lru_cache(maxsize=4096)(_WeightGradient)


def _weight_gradient(label: str, x: Tensor, y: Tensor, shape: Shape, geometry: Geometry) -> Tensor:
    return _weight_gradient_op(label, x._spec, y._spec, shape, geometry).apply(x, y)


def _output_channels(
    op: str, x: Spec, weight: Spec, bias: Spec | None, groups: int, transposed: bool
) -> int:
    """Check that the operands suit one another."""
    operands = (x, weight) if bias is None else (x, weight, bias)
    if not x.dtype.is_floating_point or any(each.dtype is not x.dtype for each in operands):
        found = ", ".join(str(each.dtype) for each in operands)
        raise DTypeError(f"{op}: expected operands of one floating type, got {found}")
    (groups,), shape = per_axis(op, "groups", groups, 1), weight.shape
    if len(shape) != len(x.shape) or 0 in shape[2:] or shape[0] % groups:
        raise ShapeError(
            f"{op}: expected a weight of {len(x.shape)} dimensions, with a non-empty kernel and a "
            f"first size that is a multiple of groups={groups}, got {list(shape)}"
        )
    inputs, outputs = (shape[1] * groups, shape[0])[:: -1 if transposed else 1]
    if x.shape[1] != inputs:
        raise ShapeError(
            f"{op}: expected {inputs} input channels for a weight of {list(shape)} with "
            f"groups={groups}, got an input of {list(x.shape)}"
        )
    if bias is not None and bias.shape != (outputs,):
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


@prepared
def _checked(op: str, x: Spec, weight: Spec, bias: Spec | None, *options: Any) -> _Convolution:
    stride, padding, dilation, groups = options
    outputs = _output_channels(op, x, weight, bias, groups, transposed=False)
    kernel, sizes = weight.shape[2:], x.shape[2:]
    strides = per_axis(op, "stride", stride, len(sizes))
    dilations = per_axis(op, "dilation", dilation, len(sizes))
    pairs = padding_pairs(op, padding, kernel, strides, dilations)
    windows = tuple(map(Window, kernel, strides, (before for before, _ in pairs), dilations))
    counts = tuple(
        (size + sum(pair) - window.reach) // window.stride + 1
        for size, pair, window in zip(sizes, pairs, windows)
    )
    check_extents(op, windows, sizes, counts)
    shape = x.shape[0], outputs, *counts
    return _Convolution(op, x, weight, shape, Geometry(windows, int(groups)))


@prepared
def _checked_transposed(
    op: str, x: Spec, weight: Spec, bias: Spec | None, *options: Any
) -> _Convolution:
    (stride, padding, output_padding, dilation, groups), sizes = options, x.shape[2:]
    outputs = _output_channels(op, x, weight, bias, groups, transposed=True)
    extras = per_axis(op, "output_padding", output_padding, len(sizes), 0)
    strides = per_axis(op, "stride", stride, len(sizes))
    dilations = per_axis(op, "dilation", dilation, len(sizes))
    if any(extra >= max(*steps) for extra, *steps in zip(extras, strides, dilations)):
        raise ShapeError(
            f"{op}: expected an output_padding below the stride {list(strides)} or the "
            f"dilation {list(dilations)}, got {list(extras)}"
        )
    paddings = per_axis(op, "padding", padding, len(sizes), 0)
    windows = tuple(map(Window, weight.shape[2:], strides, paddings, dilations))
    counts = tuple(
        window.covers(size) + extra for size, extra, window in zip(sizes, extras, windows)
    )
    check_extents(op, windows, sizes, counts)
    shape = x.shape[0], outputs, *counts
    return _Convolution(op, x, weight, shape, Geometry(windows, int(groups), True))


def _applied(
    op: str, rank: int, checked: Any, input: Tensor, weight: Tensor, bias: Any, options: Any
) -> Tensor:
    require_tensor(op, weight)
    operands = autocast(batched(op, input, rank), weight, bias)
    return batched_like(checked(op, *specs_of(op, *operands), *options).apply(*operands), input)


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
        options = stride, padding, dilation, groups
        return _applied(op, rank, _checked, input, weight, bias, options)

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
        options = stride, padding, output_padding, dilation, groups
        return _applied(op, rank, _checked_transposed, input, weight, bias, options)

    return named(op, function)


if TYPE_CHECKING:
    from gradloom.tensor.signatures import (
        conv1d,
        conv2d,
        conv3d,
        conv_transpose1d,
        conv_transpose2d,
        conv_transpose3d,
    )
else:
    conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
    conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed_convolution, (1, 2, 3))


def conv_tbc(input: Tensor, weight: Tensor, bias: Tensor, pad: int = 0) -> Tensor:
    """`conv1d` of `[time, batch, in]` with a weight of `[kernel, in, out]`."""
    require_tensor("conv_tbc", input, weight, bias)
    out = conv1d(input.permute(1, 2, 0), weight.permute(2, 1, 0), bias, padding=pad)
    return out.permute(2, 0, 1).contiguous()
