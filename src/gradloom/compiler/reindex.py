"""Carries an operand from the index space of one step into that of another."""

from __future__ import annotations

from functools import lru_cache
from itertools import chain

from gradloom.graph.spec import Runs, Shape, coalesce, regroup
from gradloom.kernels.operand import Axes, Operand, StridedView


def _covers(view: StridedView) -> bool:
    """Whether `view` reaches each element of its buffer exactly once."""
    return view.offset == 0 and _in_memory_order(view.axes) == ((view.buffer.size, 1),)


@lru_cache(maxsize=2048)
def _in_memory_order(axes: Axes) -> Runs:
    return coalesce(sorted(chain(*axes), key=lambda run: -run[1]))


def _by_offset(axes: Axes, cover: Axes) -> Runs | None:
    """A view's elements, in the order in which `cover` has their counterparts in its buffer."""
    pieces: list[tuple[int, Runs]] = []
    for own, covering in zip(axes, cover):
        parts = regroup(own, tuple(size for size, _ in covering))
        if parts is None:
            return None
        pieces += [(stride, part) for (_, stride), part in zip(covering, parts)]
    return coalesce(chain(*(part for _, part in sorted(pieces, key=lambda piece: -piece[0]))))


def _through(runs: Runs, start: int, seen_as: Axes) -> tuple[int, Axes] | None:
    """From `start`, `seen_as` holds positions along `runs`; this is the offset and axes of those.

    A position is a number with one digit for each run. Strides add up only while no digit carries.
    """
    sizes = [size for size, _ in reversed(runs)]
    strides = [stride for _, stride in reversed(runs)]

    def digits(position: int) -> list[int]:
        found = []
        for size in sizes[:-1]:
            position, digit = divmod(position, size)
            found.append(digit)
        return [*found, position]

    def distance(steps: list[int]) -> int:
        return sum(digit * stride for digit, stride in zip(steps, strides))

    highest, axes = digits(start), []
    offset = distance(highest)
    for axis in seen_as:
        mapped = []
        for count, step in reversed(axis):
            while count > 1:
                steps = digits(step)
                fits = min((s // d for s, d in zip(sizes, steps) if d), default=count)
                if all((count - 1) * digit < size for digit, size in zip(steps, sizes)):
                    fits = count
                if fits < 2 or count % fits:
                    return None
                mapped.append((fits, distance(steps)))
                highest = [top + (fits - 1) * digit for top, digit in zip(highest, steps)]
                count, step = count // fits, step * fits
        axes.append(coalesce(reversed(mapped)))
    if any(top >= size for top, size in zip(highest, sizes)):
        return None
    return offset, tuple(axes)


def reindexed(
    operand: Operand, cover: StridedView, seen_as: StridedView, shape: Shape
) -> Operand | None:
    """`operand` over `shape`, such that its view `cover` becomes `seen_as` of the same buffer.

    None where strides cannot express that, or where lanes along the last axis would have to gather.
    """
    if cover == seen_as and operand.shape == shape:
        return operand
    if not _covers(cover) or 0 in shape:
        return None
    moved = []
    for buffer, offset, axes in operand.all_views:
        if (found := _carried(axes, cover.axes, seen_as.offset, seen_as.axes)) is None:
            return None
        moved.append(StridedView(buffer, offset + found[0], found[1]))
    count = len(operand.targets)
    targets, views = tuple(moved[:count]), tuple(moved[count:])
    return Operand(shape, operand.dtype, views, operand.formulas, targets)


@lru_cache(maxsize=2048)
def _carried(axes: Axes, cover: Axes, start: int, seen_as: Axes) -> tuple[int, Axes] | None:
    """What a view's offset gains, and its new axes."""
    runs = _by_offset(axes, cover)
    found = _through(runs, start, seen_as) if runs else None
    return None if not found or (seen_as and len(found[1][-1]) > len(seen_as[-1])) else found


def reindexed_one_to_one(
    operand: Operand, cover: StridedView, seen_as: StridedView, shape: Shape
) -> Operand | None:
    return (
        reindexed(operand, cover, seen_as, shape) if _covers(seen_as) and _covers(cover) else None
    )
