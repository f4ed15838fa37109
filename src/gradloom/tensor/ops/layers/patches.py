"""The sliding windows of an image as columns, and back. Each is the other's gradient."""

from __future__ import annotations

from functools import lru_cache
from math import prod

import numpy as np

from gradloom.graph.dtypes import bool_, float32
from gradloom.graph.spec import Shape, ShapeError
from gradloom.kernels.windows import Window
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.ops.layers.resampling import Taps, resample
from gradloom.tensor.ops.layers.windows import (
    Sizes,
    batched,
    check_extents,
    per_axis,
    require_floating,
)

__all__ = ["fold", "unfold"]


@lru_cache(maxsize=256)
def _table(window: Window, size: int, count: int) -> Taps:
    """Tap 0 of each of `count` windows, then tap 1 of each, and so on. Padding has no weight."""
    starts = np.arange(count) * window.stride - window.padding
    places = (np.arange(window.taps)[:, None] * window.dilation + starts).reshape(1, -1)
    return Taps(places.clip(0, size - 1), 1.0 * ((places >= 0) & (places < size)), size)


def _geometry(
    op: str, sizes: Shape, kernel: Sizes, dilation: Sizes, padding: Sizes, stride: Sizes
) -> tuple[list[Taps], Shape, Shape]:
    """For each axis: its table, the taps of a window, and how many windows there are."""
    taps, strides = per_axis(op, "kernel_size", kernel, 2), per_axis(op, "stride", stride, 2)
    paddings = per_axis(op, "padding", padding, 2, 0)
    windows = tuple(map(Window, taps, strides, paddings, per_axis(op, "dilation", dilation, 2)))
    counts = tuple((n + 2 * w.padding - w.reach) // w.stride + 1 for n, w in zip(sizes, windows))
    check_extents(op, windows, sizes, counts)
    return list(map(_table, windows, sizes, counts)), taps, counts


def _mapped(op: str, x: Tensor, tables: list[Taps]) -> Tensor:
    if x.dtype is bool_:
        return resample(op, x.to(float32), tables) > 0
    require_floating(op, x)
    return resample(op, x, tables)


def unfold(
    input: Tensor, kernel_size: Sizes, dilation: Sizes = 1, padding: Sizes = 0, stride: Sizes = 1
) -> Tensor:
    """The `L` windows of a convolution over `[N, C, H, W]`, as `[N, C * kernel elements, L]`."""
    sizes = batched("unfold", input, 2)._spec.shape[2:]
    tables, taps, counts = _geometry("unfold", sizes, kernel_size, dilation, padding, stride)
    *batch, channels = input.shape[:-2]
    spread = _mapped("unfold", input, tables).unflatten(-1, (taps[1], counts[1]))
    columns = spread.unflatten(-3, (taps[0], counts[0])).transpose(-3, -2).contiguous()
    return columns.view(*batch, channels * prod(taps), prod(counts))


def fold(
    input: Tensor,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Tensor:
    """Columns as `unfold` gives them, added back into an image `[N, C, *output_size]`."""
    require_tensor("fold", input)
    sizes = per_axis("fold", "output_size", output_size, 2)
    tables, taps, counts = _geometry("fold", sizes, kernel_size, dilation, padding, stride)
    if input.ndim not in (2, 3) or input.shape[-2] % prod(taps) or input.shape[-1] != prod(counts):
        raise ShapeError(
            f"fold: expected an input of [batch, channels * {prod(taps)}, {prod(counts)}], "
            f"where the batch may be left out, got {list(input.shape)}"
        )
    columns = input.unflatten(-1, counts).unflatten(-3, (input.shape[-2] // prod(taps), *taps))
    spread = columns.transpose(-3, -2).flatten(-2).flatten(-3, -2)
    return _mapped("fold", spread, [table.transposed for table in tables])
