"""Random numbers for a part of a tensor: the ones that a draw of the whole would put there."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from gradloom.graph.device import Device
from gradloom.graph.spec import Shape
from gradloom.tensor.core import Tensor, wrap
from gradloom.tensor.mode import mode, switched
from gradloom.tensor.ops.random import Generator, resolved

# From the shape of a draw: the axis that is cut, where this part starts on it, and its whole size.
FindPart = Callable[[Shape], tuple[int, int, int] | None]


class PartGenerator(Generator):
    """Draws from `base`, which advances as it would for the whole."""

    def __init__(self, base: Generator | None, cut: FindPart) -> None:
        self.base, self.cut = resolved(base), cut
        # It has no stream of its own to start.
        self.device = self.base.device

    def __eq__(self, other: Any) -> bool:
        """So that a replay serves each batch that is cut alike."""
        return type(other) is PartGenerator and (self.base, self.cut) == (other.base, other.cut)

    def __hash__(self) -> int:
        return hash((self.base, self.cut))

    def _owner(self) -> Generator:
        return self.base._owner()

    def _draw(self, device: Device, shape: Shape) -> tuple[Tensor, Tensor]:
        if (cut := self.cut(shape)) is None:
            return self.base._draw(device, shape)
        axis, start, size = cut
        whole, counter = self.base._draw(device, (*shape[:axis], size, *shape[axis + 1 :]))
        strides = whole._spec.strides
        offset = whole._offset + start * strides[axis]
        return wrap(whole._cell, whole._spec.viewed(shape, strides), offset), counter


def drawing_part(axis: int, start: int, size: int) -> Any:
    """Inside, a draw is the part from `start` of one that has `size` along `axis`."""
    return switched(generator=PartGenerator(None, lambda shape: (axis, start, size)))


@dataclass(frozen=True)
class _BatchRows:
    """Finds the batch in a draw: an axis of its length, or else a first axis flattened from it."""

    start: int
    count: int
    total: int
    likeliest: int = 0

    def __call__(self, shape: Shape) -> tuple[int, int, int] | None:
        for axis in (self.likeliest, 0, 1):
            if shape[axis : axis + 1] == (self.count,):
                return axis, self.start, self.total
        if shape and self.count and shape[0] % self.count == 0:
            return 0, self.start * shape[0] // self.count, self.total * shape[0] // self.count
        return None


def drawing_rows(start: int, count: int, total: int) -> Any:
    """Inside, draws are those of `count` rows from `start` in a batch of `total`."""
    return switched(generator=PartGenerator(None, _BatchRows(start, count, total)))


def drawing_time_major() -> Any:
    """Inside, the batch is the second axis of a draw, even if the first is as long."""
    if (
        isinstance(generator := mode.generator, PartGenerator)
        and type(rows := generator.cut) is _BatchRows
    ):
        generator = PartGenerator(generator.base, replace(rows, likeliest=1))
    return switched(generator=generator)
