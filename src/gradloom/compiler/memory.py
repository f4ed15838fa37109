"""Where buffers live: updates in place where that is safe, and temporaries by lifetime."""

from __future__ import annotations

from bisect import bisect_left, insort
from collections.abc import Collection, Sequence
from heapq import heappop, heappush

import numpy as np

from gradloom.backends.base import Place
from gradloom.compiler import rules
from gradloom.compiler.steps import Step

_ALIGNMENT = 128
# Stages are not worth their calls to save fewer bytes than this.
_SLACK_BYTES = 16 << 10
_MOST_STAGES = 16

# The first and the last launch that uses a buffer, and its bytes.
Lifetime = tuple[int, int, int]


def with_safe_updates(
    steps: Sequence[Step], preserved: Collection[int], count: int, ask: rules.Ask
) -> tuple[list[Step], list[int], dict[int, int]]:
    """Copy a buffer before its update wherever its old contents are still needed.

    `count` buffers have numbers so far. Gives the steps, and a schedule's `copies` and `roots`.
    """
    last_read = {buffer: number for number, step in enumerate(steps) for buffer in step.reads}
    safe: list[Step] = []
    copies: list[int] = []
    roots: dict[int, int] = {}
    for number, step in enumerate(steps):
        template, waiting = step.template, list(step.updates)
        for index in template.outline.writes if waiting else ():
            if template.buffers[index].replaces is None:
                continue
            old = waiting.pop(0)
            outlives = old in preserved or last_read[old] > number or old in waiting
            if outlives or ask(rules.reads_elsewhere, index, template):
                safe.append(
                    Step(ask(rules.copy_of, index, template), (old, count + len(copies)), [])
                )
                copies.append(old)
                old = safe[-1].writes[0]
            roots[step.buffers[index]] = roots.get(old, old)
        safe.append(step)
    return safe, copies, roots


def stage_starts(lifetimes: Sequence[Lifetime], launches: int) -> list[int]:
    """Where to cut a plan, so that it holds no more than it must, or little more in a few stages.

    Memory is allocated and released only between stages. Within one, temporaries take turns.
    A donated input's lifetime starts at -1, and a result's ends at `launches`.
    """
    if sum(size for first, last, size in lifetimes if first < 0 or last >= launches) < _SLACK_BYTES:
        return [0]
    first, last, size = np.array(lifetimes, np.float64).T
    born, died = first.astype(np.intp) + 1, last.astype(np.intp) + 2

    def peak(sizes: np.ndarray) -> float:
        bins = launches + 3
        return (np.bincount(born, sizes, bins) - np.bincount(died, sizes, bins)).cumsum().max()

    def next_start(start: int, budget: float) -> int:
        present, later = size * (last >= start), size * (first >= start)

        def exceeds(stop: int) -> bool:
            inside = later * (last < stop)
            return present @ (first < stop) - inside.sum() + peak(inside) > budget

        if not exceeds(launches):
            return launches
        return start + 1 + bisect_left(range(start + 2, launches), True, key=exceeds)

    least = peak(size)
    for slack in (0, least / 32, least / 8):
        starts = [0]
        while len(starts) <= _MOST_STAGES:
            if (start := next_start(starts[-1], least + slack + _SLACK_BYTES)) >= launches:
                return starts
            starts.append(start)
    return starts


def reused_buffers(lifetimes: Sequence[Lifetime]) -> tuple[list[Place], list[int]]:
    """Slots that each hold one buffer at a time, and their sizes. `lifetimes` are in order."""
    places: list[Place] = []
    sizes: list[int] = []
    busy: list[tuple[int, int]] = []
    idle: list[tuple[int, int]] = []
    for first, last, needed in lifetimes:
        while busy and busy[0][0] < first:
            _, slot = heappop(busy)
            insort(idle, (sizes[slot], slot))
        if (at := bisect_left(idle, (needed, 0))) < len(idle) and idle[at][0] <= 2 * needed:
            _, slot = idle.pop(at)
        else:
            slot = len(sizes)
            sizes.append(needed)
        heappush(busy, (last, slot))
        places.append((slot, 0))
    return places, sizes


def one_arena(lifetimes: Sequence[Lifetime]) -> tuple[list[Place], list[int]]:
    """Offsets at which buffers that are alive at the same time do not overlap, and the total.

    `lifetimes` are in order. Each takes the smallest gap that fits, or else the arena grows.
    """
    places: list[Place] = []
    busy: list[tuple[int, int, int]] = []
    # Each gap three times: by size, by where it starts and by where it stops.
    gaps: list[tuple[int, int]] = []
    stop_of: dict[int, int] = {}
    start_of: dict[int, int] = {}
    end = 0

    def add(start: int, stop: int) -> None:
        insort(gaps, (stop - start, start))
        stop_of[start], start_of[stop] = stop, start

    def take(start: int) -> int:
        del start_of[stop := stop_of.pop(start)]
        gaps.remove((stop - start, start))
        return stop

    for first, last, nbytes in lifetimes:
        while busy and busy[0][0] < first:
            _, start, stop = heappop(busy)
            if start in start_of:
                take(start := start_of[start])
            add(start, take(stop) if stop in stop_of else stop)
        size = (nbytes + _ALIGNMENT - 1) & -_ALIGNMENT or _ALIGNMENT
        at = bisect_left(gaps, (size, 0))
        start = gaps[at][1] if at < len(gaps) else start_of.get(end, end)
        if start in stop_of and (stop := take(start)) > start + size:
            add(start + size, stop)
        end = max(end, start + size)
        heappush(busy, (last, start, start + size))
        places.append((0, start))
    return places, [end]
