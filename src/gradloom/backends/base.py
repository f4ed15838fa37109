"""What a device provides: memory, transfers and a way to run a list of launches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradloom.graph.dtypes import DType
from gradloom.graph.nodes import Buffer
from gradloom.graph.spec import Shape
from gradloom.kernels.launch import Launch
from gradloom.kernels.target import Target


@dataclass(slots=True)
class Counters:
    """What has happened on a device since the process started."""

    uploaded_bytes: int = 0
    downloaded_bytes: int = 0
    launches: int = 0
    host_fallbacks: int = 0
    live_bytes: int = 0
    peak_bytes: int = 0


class Event(NamedTuple):
    """A launch as it ran, in nanoseconds."""

    launch: Launch
    start: int
    duration: int


# Where something is while an executable runs: a slot, and the bytes into that slot's memory.
Place = tuple[int, int]
# For each launch, the place of each of its pointers.
Places = Sequence[Sequence[Place]]


class Executable(ABC):
    @abstractmethod
    def run(self, memories: Sequence[Any], offsets: Sequence[int]) -> None:
        """Run every launch. Slot `i` starts `offsets[i]` bytes into `memories[i]`."""

    def overlap(self) -> None:  # noqa: B027
        """It runs often, and a slot that it writes overlaps no other: launches may run at once."""

    def head_start(self, slots: Sequence[int] | None = None) -> HeadStart | None:
        """A run that begins in the background, if the device has such a thing.

        It takes its memories from the places `slots` of the lists that it is given.
        """
        return None


class HeadStart(Executable):
    """One run, whose first launches go ahead while Python works. After `stop`, `run` ends it."""

    launches: Sequence[Launch]

    @abstractmethod
    def give(self, slots: Iterable[int], memories: Sequence[Any], offsets: Sequence[int]) -> None:
        """Say where these slots are. `memories` is kept until it stops."""

    @abstractmethod
    def allow(self, count: int) -> None:
        """Let the first `count` launches run. All their slots have been given."""

    @abstractmethod
    def backlog(self) -> int:
        """The estimated cycles of the launches that are allowed and have not finished."""

    @abstractmethod
    def stop(self) -> bool:
        """Finish the launch in progress and no more. False if what was done has been lost."""


class Backend(ABC):
    target: Target
    counters: Counters
    # Whether a plan's temporaries can share one allocation.
    has_arena = True
    # While it is a list, launches are timed one by one and added to it.
    timeline: list[Event] | None = None

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """Uninitialised memory that is released with its last reference."""

    def allocate_arena(self, nbytes: int) -> Any:
        """As `allocate`, for memory that one run of a plan holds and then releases."""
        return self.allocate(nbytes)

    @abstractmethod
    def write(self, memory: Any, start: int, data: np.ndarray) -> None:
        """Copy flat bytes to a buffer that begins `start` bytes into `memory`, and count them."""

    @abstractmethod
    def read(self, memory: Any, start: int, nbytes: int) -> np.ndarray:
        """A host copy of flat bytes, which it counts."""

    def upload(self, array: np.ndarray) -> Any:
        """New memory that holds the elements of `array` in row-major order."""
        memory = self.allocate(array.nbytes)
        self.write(memory, 0, np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return memory

    def download(self, memory: Any, dtype: DType, start: int, count: int) -> np.ndarray:
        """A flat host copy of `count` elements."""
        return self.read(memory, start * dtype.itemsize, count * dtype.itemsize).view(dtype.numpy)

    def view(self, memory: Any, start: int, dtype: DType, shape: Shape) -> Any:
        """An array, of the device's own array library, that shares `memory` from byte `start`."""
        raise RuntimeError("host_call: expected tensors on cpu or cuda; move them with to()")

    @abstractmethod
    def build(self, launches: Sequence[Launch], places: Places, slots: int) -> Executable: ...

    def run_uncounted(self, launches: Sequence[Launch], given: dict[Buffer, Any]) -> None:
        """For a self-check: a profile, and the count of launches, are of the user's work alone."""
        buffers = {pointer.buffer: None for launch in launches for pointer in launch.pointers}
        slots = {buffer: slot for slot, buffer in enumerate(buffers)}
        memories = [given.get(buffer) or self.allocate(buffer.nbytes) for buffer in slots]
        places = [
            [(slots[buffer], at * buffer.dtype.itemsize) for buffer, at, *_ in launch.pointers]
            for launch in launches
        ]
        timeline, count, self.timeline = self.timeline, self.counters.launches, None
        try:
            self.build(launches, places, len(slots)).run(memories, [0] * len(slots))
        finally:
            self.timeline, self.counters.launches = timeline, count

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work that has been launched."""

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Facts about the device, for people to read."""
