"""The graph: nodes that read buffers and define new ones."""

from __future__ import annotations

from dataclasses import dataclass
from sys import getrefcount
from types import SimpleNamespace
from typing import Any, NamedTuple

from gradloom.graph.device import Device
from gradloom.graph.dtypes import DType
from gradloom.graph.spec import Spec


class Buffer:
    """A flat array. In a graph each buffer is written once, by one node."""

    __slots__ = (
        *("__weakref__", "_pin", "claim", "device", "dtype", "graph", "literal"),
        *("memory", "number", "replaces", "size"),
    )
    # Its place among the pending buffers of `graph`.
    number: int

    def __init__(
        self,
        device: Device,
        dtype: DType,
        size: int,
        memory: Any = None,
        replaces: Buffer | None = None,
    ) -> None:
        self.device = device
        self.dtype = dtype
        self.size = size
        # The backend's allocation; None while the buffer is only a name in a graph.
        self.memory = memory
        # An update in place: this buffer starts with that one's contents, and may take its memory.
        self.replaces = replaces
        # The lazy graph that has yet to give it memory, if any.
        self.graph: Any = None
        # The Python number that a one-element constant holds.
        self.literal: float | None = None
        # Whatever needs the present contents refers to this, so that Python does the counting.
        self.claim = object()

    @property
    def holders(self) -> int:
        """How many need the present contents. A write to a shared buffer copies it first."""
        return getrefcount(self.claim) - _UNCLAIMED

    def pin(self) -> None:
        """Keep the present contents for as long as the buffer lives."""
        self._pin = self.claim

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize


# What `getrefcount` says of an attribute that nothing else refers to.
_UNCLAIMED = (lambda owner: getrefcount(owner.claim))(SimpleNamespace(claim=object()))


def claimed(buffers: list[Buffer]) -> list[Buffer]:
    """Those that have `holders`."""
    return [buffer for buffer in buffers if getrefcount(buffer.claim) > _UNCLAIMED]


class Ref(NamedTuple):
    """A strided view of a buffer."""

    buffer: Buffer
    spec: Spec
    offset: int = 0


@dataclass(frozen=True, eq=False)
class Node:
    """One operation. `op` is its lowering in `kernels/`; None marks an absent operand."""

    op: Any
    attributes: tuple[Any, ...]
    inputs: tuple[Ref | None, ...]
    outputs: tuple[Ref | None, ...]
    # What the user called, for `explain()` and the profiler.
    label: str
    # Shared by nodes that repeat earlier work on purpose. They merge only with each other.
    barrier: object = None
