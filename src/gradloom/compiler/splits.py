"""A plan's launches, cut into what one device replays and what Python does in between."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import groupby
from typing import Any

from gradloom.backends import backends
from gradloom.backends.base import Executable, HeadStart, Places
from gradloom.graph.device import Device
from gradloom.kernels.host import HostCall, Transfer
from gradloom.kernels.launch import Launch


def _is_for_python(launch: Launch) -> bool:
    return isinstance(launch.function, (HostCall, Transfer))


def splits_of(launches: Sequence[Launch]) -> list[tuple[Device | None, list[Launch]]]:
    """Runs of launches on one device. Python takes those that have none."""
    runs = groupby(launches, lambda launch: None if _is_for_python(launch) else launch.device)
    return [(device, list(run)) for device, run in runs]


def build(launches: Sequence[Launch], places: Places, devices: list[Device] | None) -> Executable:
    """`devices` has the device of each slot, or is None if some slots may have no memory."""
    if launches and devices and len(set(devices)) == 1 and not any(map(_is_for_python, launches)):
        return backends[devices[0]].build(launches, places, len(devices))
    parts: list[Executable] = []
    start = 0
    for device, run in splits_of(launches):
        own = places[start : (start := start + len(run))]
        parts.append(_OnHost(run, own) if device is None else _OnDevice(device, run, own))
    return _InTurn(parts)


class _InTurn(Executable):
    def __init__(self, splits: Sequence[Executable]) -> None:
        self.splits = splits

    def run(self, memories: Sequence[Any], offsets: Sequence[int]) -> None:
        for split in self.splits:
            split.run(memories, offsets)

    def overlap(self) -> None:
        for split in self.splits:
            split.overlap()

    def head_start(self, slots: Sequence[int] | None = None) -> HeadStart | None:
        return self.splits[0].head_start() if len(self.splits) == 1 else None


class _OnDevice(Executable):
    """Hands a backend only the slots that its launches use."""

    def __init__(self, device: Device, launches: Sequence[Launch], places: Places) -> None:
        self.slots = sorted({slot for own in places for slot, _ in own})
        numbers = {slot: number for number, slot in enumerate(self.slots)}
        renumbered = [[(numbers[slot], start) for slot, start in own] for own in places]
        self.executable = backends[device].build(launches, renumbered, len(self.slots))

    def run(self, memories: Sequence[Any], offsets: Sequence[int]) -> None:
        slots = self.slots
        self.executable.run([memories[slot] for slot in slots], [offsets[slot] for slot in slots])

    def overlap(self) -> None:
        self.executable.overlap()

    def head_start(self, slots: Sequence[int] | None = None) -> HeadStart | None:
        return self.executable.head_start(self.slots)


class _OnHost(Executable):
    def __init__(self, launches: Sequence[Launch], places: Places) -> None:
        self.tasks = [
            (launch.function, list(zip(launch.pointers, own)))
            for launch, own in zip(launches, places)
        ]

    def run(self, memories: Sequence[Any], offsets: Sequence[int]) -> None:
        for task, operands in self.tasks:
            found = [
                (backends[each.buffer.device], memories[slot], offsets[slot] + start, each)
                for each, (slot, start) in operands
            ]
            if isinstance(task, HostCall):
                task.function(
                    *(
                        backend.view(memory, start, each.buffer.dtype, shape)
                        for (backend, memory, start, each), shape in zip(found, task.shapes)
                    )
                )
                continue
            (source, memory, start, each), (destination, out, place, _) = found
            data = source.read(memory, start, each.high * each.buffer.dtype.itemsize)
            destination.write(out, place, data)
