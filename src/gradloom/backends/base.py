"""What a device provides: memory, transfers and a way to run a list of launches."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gradloom.graph.dtypes import DType
from gradloom.graph.nodes import Buffer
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


class Place(NamedTuple):
    """Where a buffer is while an executable runs: bytes into one of the memories it is given."""

    slot: int
    offset: int = 0


class Executable(ABC):
    @abstractmethod
    def run(self, memories: Sequence[Any], offsets: Sequence[int]) -> None:
        """Run every launch. Slot `i` starts `offsets[i]` bytes into `memories[i]`."""


class Backend(ABC):
    target: Target
    counters: Counters
    # While it is a list, launches are timed one by one and added to it.
    timeline: list[Event] | None = None

    @abstractmethod
    def allocate(self, nbytes: int) -> Any:
        """Uninitialised memory that is released with its last reference."""

    @abstractmethod
    def upload(self, array: np.ndarray) -> Any:
        """New memory that holds the elements of `array` in row-major order."""

    @abstractmethod
    def download(self, memory: Any, dtype: DType, start: int, count: int) -> np.ndarray:
        """A flat host copy of `count` elements."""

    @abstractmethod
    def build(
        self, launches: Sequence[Launch], places: Mapping[Buffer, Place], slots: int
    ) -> Executable: ...

    @abstractmethod
    def synchronize(self) -> None:
        """Wait for all work that has been launched."""

    @abstractmethod
    def describe(self) -> dict[str, str]:
        """Facts about the device, for people to read."""
