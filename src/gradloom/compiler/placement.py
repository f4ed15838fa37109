"""In what order the devices take their steps, so that a plan has few splits."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from heapq import heappop, heappush

from gradloom.compiler.steps import Step
from gradloom.graph.device import CPU
from gradloom.kernels.host import lower_host_call, lower_transfer


def in_few_splits(steps: Sequence[Step]) -> list[Step]:
    """The steps, with each device running for as long as it can. None crosses a host call."""
    if len({step.template.outline.device for step in steps}) < 2:
        return list(steps)
    ordered: list[Step] = []
    start = 0
    for number, step in enumerate(steps):
        if step.op is lower_host_call:
            ordered += [*_by_device(steps[start:number]), step]
            start = number + 1
    return [*ordered, *_by_device(steps[start:])]


def _prerequisites(steps: Sequence[Step]) -> Iterator[set[int]]:
    writer: dict[int, int] = {}
    readers: defaultdict[int, list[int]] = defaultdict(list)
    last_effect: list[int] = []
    for number, step in enumerate(steps):
        earlier = {writer[buffer] for buffer in step.reads if buffer in writer}
        earlier.update(reader for buffer in step.updates for reader in readers[buffer])
        yield earlier.union(last_effect) if step.op.effect or step.updates else earlier
        last_effect = [number] if step.op.effect else last_effect
        writer.update(dict.fromkeys(step.writes, number))
        for buffer in step.loads:
            readers[buffer].append(number)


def _by_device(steps: Sequence[Step]) -> Iterator[Step]:
    """The host goes first, then transfers, so that a GPU has all its inputs when it starts."""

    def turn(step: Step) -> tuple[int, str]:
        if step.op is lower_transfer:
            return 1, ""
        device = step.template.outline.device
        return 0 if device is CPU else 2, str(device)

    waiting = list(_prerequisites(steps))
    followers = defaultdict(list)
    ready: defaultdict[tuple[int, str], list[int]] = defaultdict(list)

    def release(number: int) -> None:
        heappush(ready[turn(steps[number])], number)

    for number, earlier in enumerate(waiting):
        for each in earlier:
            followers[each].append(number)
        if not earlier:
            release(number)
    while ready:
        current = min(ready)
        while ready[current]:
            yield steps[done := heappop(ready[current])]
            for number in followers[done]:
                waiting[number].remove(done)
                if not waiting[number]:
                    release(number)
        del ready[current]
