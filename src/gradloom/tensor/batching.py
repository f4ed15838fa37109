"""How a tensor inside `vmap` hides its batch.

It keeps the spec of one example. Only its offset changes: that becomes a `BatchOffset`, with a
stride for each `vmap` around it. So views, copies on write and autograd need not know of the batch.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NoReturn

from gradloom.graph.spec import Spec
from gradloom.tensor.core import Tensor, wrap
from gradloom.tensor.dispatch import cell_of
from gradloom.tensor.mode import mode

# The ids of the levels that exist. While it is empty no tensor is batched, which ops test first.
live_levels: set[int] = set()


class Level:
    """The hidden axis of one call of `vmap`."""

    __slots__ = ("randomness", "size")

    def __init__(self, size: int, randomness: str) -> None:
        self.size, self.randomness = size, randomness
        live_levels.add(id(self))

    def __del__(self, forget: Any = live_levels.discard) -> None:
        forget(id(self))


class BatchOffset:
    """Where an example starts: `start`, plus its index at each level times that level's stride."""

    __slots__ = ("start", "strides")

    def __init__(self, start: int, strides: dict[Level, int]) -> None:
        self.start, self.strides = start, strides

    def __add__(self, shift: int) -> BatchOffset:
        return BatchOffset(self.start + shift, self.strides)

    def mapped(self, scale: Callable[[int], int]) -> BatchOffset:
        return BatchOffset(scale(self.start), {at: scale(n) for at, n in self.strides.items()})

    def __sub__(self, other: BatchOffset) -> int:
        if type(other) is not BatchOffset or other.strides != self.strides:
            self._refuse()
        return self.start - other.start

    def _refuse(self, *_: Any) -> NoReturn:
        raise RuntimeError(
            "vmap: expected an ordinary tensor here, got one with a value for each example; "
            "return it from the mapped function, and use the result"
        )

    # Whatever reaches for the memory, past the batching rules, ends up in one of these.
    __index__ = __mul__ = __rmul__ = __radd__ = __rsub__ = __lt__ = __gt__ = _refuse


def start_of(offset: Any) -> int:
    """Where the first example starts."""
    return offset.start if type(offset) is BatchOffset else offset


def levels_of(*tensors: Tensor | None) -> list[Level]:
    """The levels that any of `tensors` is batched at."""
    found: list[Level] = []
    if live_levels:
        for x in tensors:
            if x is not None and type(offset := x._offset) is BatchOffset:
                found += [level for level in offset.strides if level not in found]
    return found


def active_levels() -> list[Level]:
    """The levels whose `vmap` this thread is inside, outermost first."""
    return [each for each in mode.transforms if type(each) is Level]


def exposed(x: Tensor, level: Level) -> Tensor:
    """An alias without history whose first axis is `level`, of stride 0 if `x` lacks that."""
    offset: Any = x._offset
    stride, (_, _, shape, strides) = 0, x._spec
    if type(offset) is BatchOffset and level in offset.strides:
        others = dict(offset.strides)
        stride = others.pop(level)
        offset = BatchOffset(offset.start, others) if others else offset.start
    return wrap(cell_of(x), x._spec.viewed((level.size, *shape), (stride, *strides)), offset)


def hidden(x: Tensor, level: Level) -> Tensor:
    """The inverse of `exposed`."""
    offset: Any = x._offset
    start, others = (offset.start, offset.strides) if type(offset) is BatchOffset else (offset, {})
    alias = first(x)
    alias._offset = BatchOffset(start, {**others, level: x._spec.strides[0]})  # type: ignore[assignment]
    return alias


def first(x: Tensor) -> Tensor:
    """The first example of an exposed tensor, without history."""
    spec = x._spec
    return wrap(cell_of(x), spec.viewed(spec.shape[1:], spec.strides[1:]), x._offset)


def is_shared(x: Tensor | None) -> bool:
    """Whether an exposed operand is the same for all examples."""
    return x is None or not x._spec.strides[0]


def aligned(x: Tensor, rank: int) -> Tensor:
    """An exposed tensor whose examples have `rank` axes, so that it broadcasts as they do."""
    (size, *shape), (stride, *strides) = x._spec.shape, x._spec.strides
    new = rank - len(shape)
    spec = x._spec.viewed((size, *[1] * new, *shape), (stride, *[0] * new, *strides))
    return wrap(cell_of(x), spec, x._offset)


def stacked(spec: Spec, size: int) -> Spec:
    """`size` examples of a dense `spec`, one after another."""
    return spec.viewed((size, *spec.shape), (prod(filter(None, spec.shape)), *spec.strides))


def require_unbatched(op: str, x: Tensor, problem: str) -> None:
    if live_levels and levels_of(x):
        raise RuntimeError(f"{op}: inside vmap, {problem}")


def require_room(op: str, target: Tensor, levels: Sequence[Level]) -> None:
    """Refuse to store a value for each example where there is room for only one."""
    if levels and not set(levels) <= set(levels_of(target)):
        raise RuntimeError(
            f"{op}: inside vmap, expected a target with a value for each example, got one that "
            "they share; compute a new tensor, or make the target with zeros_like or new_zeros"
        )
