"""A run of a plan that begins before all its inputs are known.

It only reads the inputs, and writes memory of its own. So it can be dropped at any moment.
"""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from typing import Any

from gradloom.backends.base import HeadStart
from gradloom.compiler.linker import Stage
from gradloom.compiler.plan import Plan, Progress

# It cannot free inputs. So it goes no further than where the plan would have freed this much.
_MOST_HELD_BYTES = 1 << 20


class EarlyRun:
    """Whoever made it fills in `memories` and `offsets`, for the first `inputs` slots."""

    def __init__(self, plan: Plan, inputs: int) -> None:
        self.plan, self.inputs = plan, inputs
        self.memories: list[Any] = [None] * inputs + plan.initial
        self.offsets = [0] * len(self.memories)
        # The stage in progress, the number of its first launch, and its run once it has memory.
        self.stage = self.first = 0
        self.head_start: HeadStart | None = None
        # What the stages before it would have released.
        self.held: list[int] = []

    @property
    def has_begun(self) -> bool:
        return bool(self.head_start or self.stage)

    def backlog(self) -> int:
        return self.head_start.backlog() if self.head_start else 0

    def advance(self, nodes: int, new_slots: Iterable[int] = ()) -> None:
        """Allow the launches that come from the first `nodes`, whose inputs are all filled in."""
        count, memories = bisect_right(self.plan.node_counts, nodes), self.memories
        if self.head_start:
            self.head_start.give(new_slots, memories, self.offsets)
        while count > self.first and (head_start := self.head_start or self._begin_stage()):
            head_start.allow(count - self.first)
            following, releases = self.first + len(head_start.launches), self._stage.releases
            if count <= following or head_start.backlog():
                return
            held = self.held + [slot for slot in releases if slot < self.inputs]
            if sum(memories[slot].nbytes for slot in held if memories[slot]) > _MOST_HELD_BYTES:
                return
            if not head_start.stop():
                return
            head_start.run(memories, self.offsets)
            for slot in releases:
                memories[slot] = memories[slot] if slot < self.inputs else None
            self.stage += 1
            self.first, self.head_start, self.held = following, None, held

    @property
    def _stage(self) -> Stage:
        return self.plan.stages[self.stage]

    def _begin_stage(self) -> HeadStart | None:
        if head_start := self._stage.executable.head_start():
            self.head_start, memories = head_start, self.memories
            for slot, allocate, size in self._stage.allocations:
                memories[slot] = allocate(size)
            head_start.give(range(len(memories)), memories, self.offsets)
        return head_start

    def stop(self) -> Progress | None:
        """What is left to do, unless nothing was done or it was lost. It then keeps no memory."""
        is_useful = self.head_start.stop() if self.head_start else self.has_begun
        rest = self.memories[self.inputs :]
        self.memories.clear()
        if not is_useful:
            return None
        (allocations, executable, releases), *later = self.plan.stages[self.stage :]
        if self.head_start:
            allocations, executable = [], self.head_start
        return [Stage(allocations, executable, self.held + releases), *later], rest
