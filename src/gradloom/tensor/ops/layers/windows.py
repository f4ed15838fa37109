"""The arguments that convolution and pooling share."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from gradloom.graph.spec import Shape, ShapeError
from gradloom.kernels.windows import MAX_EXTENT, MAX_STRIDE, Window
from gradloom.tensor.core import DTypeError, Tensor, require_tensor
from gradloom.tensor.ops.views import integers

__all__: list[str] = []

Sizes = int | Sequence[int]


def named(op: str, function: Callable[..., Any]) -> Callable[..., Any]:
    """One rank's member of a family of ops."""
    function.__name__ = function.__qualname__ = op
    return function


def require_floating(op: str, x: Tensor) -> None:
    if not x.is_floating_point():
        raise DTypeError(f"{op}: expected a floating type, got {x.dtype}")


def per_axis(op: str, name: str, value: Sizes, rank: int, least: int = 1) -> Shape:
    """One number for each of `rank` axes, from one number or as many."""
    values = integers(f"{op}: {name}", (value,))
    if len(values) not in (1, rank):
        raise ShapeError(f"{op}: expected {name} of 1 or {rank} numbers, got {list(values)}")
    if min(values) < least:
        raise ShapeError(f"{op}: expected {name} of at least {least}, got {list(values)}")
    return values * (rank // len(values))


def batched(op: str, x: Tensor, rank: int) -> Tensor:
    """`x` as `[batch, channels, ...]` with `rank` further axes, none of them empty."""
    require_tensor(op, x)
    if len(shape := x._spec.shape) not in (rank + 1, rank + 2) or 0 in shape[-rank:]:
        raise ShapeError(
            f"{op}: expected an input of [batch, channels] or [channels], then {rank} non-empty "
            f"spatial dimensions, got {list(x.shape)}"
        )
    return x if len(shape) == rank + 2 else x.unsqueeze(0)


def batched_like(out: Tensor, x: Tensor) -> Tensor:
    return out if out.ndim == x.ndim else out.squeeze(0)


def check_extents(op: str, windows: Sequence[Window], sizes: Shape, counts: Shape) -> None:
    """An input of `sizes` gives a result of `counts`."""
    if min(counts) < 1:
        raise ShapeError(
            f"{op}: expected an output size of at least 1, got {list(counts)} from an input of "
            f"{list(sizes)}, windows that span {[each.reach for each in windows]} and padding of "
            f"{[each.padding for each in windows]}"
        )
    for window, size, count in zip(windows, sizes, counts):
        extent = max(size, count) + 2 * window.padding + window.reach
        if window.stride > MAX_STRIDE or extent > MAX_EXTENT:
            raise ShapeError(
                f"{op}: expected a stride of at most {MAX_STRIDE} and a padded size of at most "
                f"{MAX_EXTENT}, got {window.stride} and {extent}"
            )
