"""Carries an operand from the index space of one step into that of another."""

from __future__ import annotations

from dataclasses import replace
from itertools import chain

from gradloom.graph.spec import Runs, Shape, coalesce, regroup
from gradloom.kernels.operand import Leaf, Operand


def _covers(leaf: Leaf) -> bool:
    """Whether `leaf` reaches each element of its buffer exactly once."""
    runs = sorted(chain(*leaf.axes), key=lambda run: -run[1])
    return leaf.offset == 0 and coalesce(runs) == ((leaf.buffer.size, 1),)


def _by_offset(leaf: Leaf, cover: Leaf) -> Runs | None:
    """`leaf`'s elements, in the order in which `cover` has their counterparts in its buffer."""
    pieces: list[tuple[int, Runs]] = []
    for own, covering in zip(leaf.axes, cover.axes):
        parts = regroup(own, tuple(size for size, _ in covering))
        if parts is None:
            return None
        pieces += [(stride, part) for (_, stride), part in zip(covering, parts)]
    return coalesce(chain(*(part for _, part in sorted(pieces, key=lambda piece: -piece[0]))))


def _through(leaf: Leaf, runs: Runs, view: Leaf) -> Leaf | None:
    """`view` holds positions along `runs`; this is where those positions lie in `leaf`'s buffer.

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

    highest, axes = digits(view.offset), []
    offset = leaf.offset + distance(highest)
    for axis in view.axes:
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
    return Leaf(leaf.buffer, offset, tuple(axes))


def reindexed(operand: Operand, cover: Leaf, view: Leaf, shape: Shape) -> Operand | None:
    """`operand` over `shape`, such that its leaf `cover` becomes `view` of the same buffer.

    None where strides cannot express that, or where lanes along the last axis would have to gather.
    """
    if cover == view and operand.shape == shape:
        return operand
    if not _covers(cover) or 0 in shape:
        return None
    moved = []
    for leaf in operand.all_leaves:
        runs = _by_offset(leaf, cover)
        new = runs and _through(leaf, runs, view)
        if not new or (shape and len(new.axes[-1]) > len(view.axes[-1])):
            return None
        moved.append(new)
    count = len(operand.targets)
    return replace(operand, shape=shape, targets=tuple(moved[:count]), leaves=tuple(moved[count:]))


def reindexed_one_to_one(operand: Operand, cover: Leaf, view: Leaf, shape: Shape) -> Operand | None:
    return reindexed(operand, cover, view, shape) if _covers(view) and _covers(cover) else None
