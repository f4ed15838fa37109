"""Speculative execution: the workers begin a step's plan while Python is still recording it.

A recording that opens as an earlier one did will probably go on as that did. So its plan is begun,
and each launch is allowed once the ops that it comes from have been recorded again. The flush takes
the run over if it finds that very plan, and drops it if not. No result depends on the guess.
"""

from __future__ import annotations

from typing import TYPE_CHECKING
from weakref import WeakKeyDictionary, WeakValueDictionary, ref

import numpy as np

from gradloom.backends import backends
from gradloom.compiler.early import EarlyRun
from gradloom.graph.device import CPU
from gradloom.graph.expr import same
from gradloom.tensor.lazy.plans import CachedPlan, Entry

if TYPE_CHECKING:
    from gradloom.tensor.lazy.graph import LazyGraph

# How many ops make a recording's opening, and how many pass between two looks at it.
STRIDE = 8
# With less work than this for each op, following the recording costs more than it saves.
_LEAST_CYCLES = 20_000
# While each thread has this much to do, the recording need not be compared yet.
_AMPLE_CYCLES = 1_000_000
# Beginning early may add one part in this many to the peak of memory.
_SHARE_OF_PEAK = 32

# The first ops, and whether gradients were on: evaluation often opens as training does.
Opening = tuple[tuple[Entry, ...], bool]
# For each opening, its latest plan. For each plan, the next that had the same opening.
_latest: WeakValueDictionary[Opening, CachedPlan] = WeakValueDictionary()
_followers: WeakKeyDictionary[CachedPlan, ref[CachedPlan]] = WeakKeyDictionary()


def remember(opening: Opening, cached: CachedPlan) -> None:
    if _is_worthwhile(cached) or _latest:
        if previous := _latest.get(opening):
            _followers[previous] = ref(cached)
        if previous or _is_worthwhile(cached):
            _latest[opening] = cached


def guess(opening: Opening) -> Speculation | None:
    previous = _latest.get(opening) if _latest else None
    follower = previous and _followers.get(previous)
    cached = follower() if follower else None
    if cached is None or cached.plan.runs_before_overlap or not _is_worthwhile(cached):
        return None
    return Speculation(cached) if backends[CPU].target.parallelism > 1 else None


def _is_worthwhile(cached: CachedPlan) -> bool:
    return cached.plan.early_cycles >= _LEAST_CYCLES * cached.op_count


class Speculation:
    def __init__(self, cached: CachedPlan) -> None:
        self.cached, self.slots = cached, {n: slot for slot, n in enumerate(cached.feeds)}
        self.run = EarlyRun(cached.plan, len(cached.feeds) + len(cached.literals))
        # How many entries and inputs are known to suit the plan.
        self.entries = self.inputs = 0
        # For each input that is a Python number, its vector and its place there.
        self.literals: dict[int, tuple[np.ndarray, int]] = {}
        backend = backends[CPU]
        for slot, ((_, dtype), numbers) in enumerate(cached.literals.items(), len(cached.feeds)):
            memory = self.run.memories[slot] = backend.allocate(len(numbers) * dtype.itemsize)
            vector = backend.view(memory, 0, dtype, (len(numbers),))
            self.literals |= {number: (vector, place) for place, number in enumerate(numbers)}

    def follow(self, graph: LazyGraph) -> bool:
        """Allow what has been recorded since the last call. False if the guess was wrong."""
        counters = backends[CPU].counters
        spare = counters.peak_bytes // _SHARE_OF_PEAK
        if not self.run.has_begun and counters.live_bytes > self.cached.bytes_before + spare:
            # The program is about to free memory, as by `zero_grad` after the forward pass.
            return True
        if self.run.backlog() > _AMPLE_CYCLES * backends[CPU].target.parallelism:
            # Another op may have paused it.
            self.run.advance(self.entries)
            return True
        start, stop = self.entries, len(graph.entries)
        if not same(tuple(graph.entries[start:]), self.cached.entries[start:stop]):
            return False
        if (slots := self._feed(graph)) is None:
            return False
        self.entries, self.inputs = stop, len(graph.inputs)
        self.run.advance(stop, slots)
        return True

    @np.errstate(over="ignore")
    def _feed(self, graph: LazyGraph) -> list[int] | None:
        """Fill in the new inputs, and give their slots. None if the plan could read out of bounds.

        Wrong values are harmless: a kernel stays in bounds whatever its indices are.
        """
        slots, pinned = [], self.cached.pinned
        for number, (buffer, offset) in enumerate(graph.inputs[self.inputs :], self.inputs):
            if (slot := self.slots.get(number)) is not None:
                if buffer.literal is not None or (slot in pinned and pinned[slot] != buffer.nbytes):
                    return None
                self.run.memories[slot] = buffer.memory
                self.run.offsets[slot] = 0 if slot in pinned else offset * buffer.dtype.itemsize
                slots.append(slot)
            elif number in self.literals:
                vector, place = self.literals[number]
                if buffer.literal is None or buffer.dtype.numpy != vector.dtype:
                    return None
                vector[place] = buffer.literal
        return slots
