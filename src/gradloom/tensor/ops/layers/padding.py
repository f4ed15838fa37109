"""Padding."""

from __future__ import annotations

from collections.abc import Sequence

from gradloom.graph.spec import Shape, ShapeError
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.dispatch import to_host
from gradloom.tensor.ops.gathering import resized
from gradloom.tensor.ops.indexing import basic_index
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.pointwise import as_number
from gradloom.tensor.ops.views import integers
from gradloom.tensor.ops.writes import filled, write
from gradloom.tensor.primitive import ComposedOp, Grads, Needs

__all__ = ["pad"]

_MODES = ["constant", "reflect", "replicate", "circular"]


def _inside(x: Tensor, margins: Sequence[Shape]) -> Tensor:
    cuts = (slice(max(a, 0), max(n - max(b, 0), 0)) for n, (a, b) in zip(x.shape, margins))
    return basic_index(x, tuple(cuts))


class _PadWithConstant(ComposedOp):
    label = "pad"

    def __init__(self, pairs: Sequence[Shape], value: float) -> None:
        self.pairs, self.undone, self.value = pairs, [(-a, -b) for a, b in pairs], value

    def forward(self, x: Tensor) -> Tensor:
        shape = tuple(size + before + after for size, (before, after) in zip(x.shape, self.pairs))
        out = filled(x._spec.like(shape), self.value, x)
        write(self.label, _inside(out, self.pairs), _inside(x, self.undone))
        return out

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        if any(min(pair) < 0 for pair in self.pairs):
            return [_PadWithConstant(self.undone, 0).apply(grad)]
        return [_inside(grad, self.pairs)]

    def jvp(self, tangents: Grads) -> Tensor:
        return _PadWithConstant(self.pairs, 0).apply(tangents[0])


def _margin(x: Tensor, axis: int, width: int, mode: str, at_end: bool) -> Tensor:
    """The `width` slices that come before `x`, or after it."""
    size = x.shape[axis]
    if mode == "replicate":
        return x.narrow(axis, size - 1 if at_end else 0, 1).expand(resized(x.shape, axis, width))
    if mode == "reflect":
        return x.narrow(axis, size - 1 - width if at_end else 1, width).flip(axis)
    return x.narrow(axis, 0 if at_end else size - width, width)


def _with_copies(x: Tensor, axis: int, before: int, after: int, mode: str) -> Tensor:
    size = x.shape[axis]
    if mode == "circular" and min(before, after) < 0:
        x = x.narrow(axis, max(-before, 0), size := size + min(before, 0) + min(after, 0))
        before, after = max(before, 0), max(after, 0)
    limit = {"reflect": size - 1, "circular": size}.get(mode, max(before, after) if size else 0)
    if max(before, after) > limit:
        raise ShapeError(
            f"pad: expected {mode} padding of at most {limit} on dimension {axis} of "
            f"{list(x.shape)}, got ({before}, {after})"
        )
    kept = x.narrow(axis, max(-before, 0), size + min(before, 0) + min(after, 0))
    first = [_margin(x, axis, before, mode, at_end=False)] if before > 0 else []
    last = [_margin(x, axis, after, mode, at_end=True)] if after > 0 else []
    return cat([*first, kept, *last], axis)


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Widen the last dimensions. `pad` is (before, after) for the last, then for the one before...

    `mode` is "constant", "reflect", "replicate" or "circular". A negative amount crops.
    """
    require_tensor("pad", input)
    amounts = integers("pad", pad)
    if len(amounts) % 2 or len(amounts) > 2 * input.ndim:
        raise ShapeError(f"pad: expected at most {input.ndim} pairs of amounts, got {amounts}")
    pairs = [*zip(amounts[::2], amounts[1::2]), *[(0, 0)] * (input.ndim - len(amounts) // 2)][::-1]
    if any(size + min(a, 0) + min(b, 0) < 0 for size, (a, b) in zip(input.shape, pairs)):
        raise ShapeError(f"pad: {amounts} crops more than a shape of {list(input.shape)} holds")
    if mode == "constant":
        if isinstance(value, Tensor):
            value = to_host("pad", value).item()
        return _PadWithConstant(pairs, as_number("pad", value or 0)).apply(input)
    if mode not in _MODES:
        raise ValueError(f"pad: expected a mode among {_MODES}, got {mode!r}")
    if value:
        raise ValueError(f"pad: expected no value with mode {mode!r}, got {value}")
    out = input
    for axis, (before, after) in reversed([*enumerate(pairs)]):
        out = _with_copies(out, axis, before, after, mode) if before or after else out
    return input.clone() if out is input else out
