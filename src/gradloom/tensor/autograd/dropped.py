"""Saved tensors that were let go, and come back when backward asks for them."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import Any, Protocol

from gradloom.tensor.autograd.graph import GradNode, Saved
from gradloom.tensor.core import Tensor

# Where a saved tensor is held: a list, and a position in it.
Place = tuple[list[Any], int]


class Source(Protocol):
    # What it holds on to in place of the values that it makes.
    kept: list[Saved]

    def make(self, key: Any) -> Tensor: ...


class Dropped(Saved):
    """Takes the place of a `Saved`, with the same history but no value."""

    __slots__ = ("key", "source")

    def __init__(self, saved: Saved, source: Source, key: Any) -> None:
        self.node, self.slot, self.source, self.key = saved.node, saved.slot, source, key

    def unpack(self, owner: GradNode) -> Tensor:
        self.value = value_of(self)
        try:
            return super().unpack(owner)
        finally:
            del self.value


def value_of(saved: Saved) -> Tensor:
    return saved.source.make(saved.key) if isinstance(saved, Dropped) else saved.value


def places_of_values(nodes: Iterable[GradNode]) -> Iterator[Place]:
    """Every saved tensor that still has its value, those kept for dropped ones included."""
    lists: list[list[Any]] = [node.saved for node in nodes if node.saved]
    sources = set()
    for entries in lists:
        for index, saved in enumerate(entries):
            if type(saved) is Saved:
                yield entries, index
            elif saved is not None and saved.source not in sources:
                sources.add(saved.source)
                lists.append(saved.source.kept)
