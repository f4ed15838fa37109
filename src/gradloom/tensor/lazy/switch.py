"""Turning deferred execution on and off."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import contextmanager

from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.dispatch import flush
from gradloom.tensor.lazy.graph import LazyGraph
from gradloom.tensor.mode import Mode, mode

__all__ = ["defer", "is_deferred", "set_deferred"]


@contextmanager
def defer() -> Iterator[None]:
    """Inside, ops are recorded, and run fused when a value is needed or the block ends.

    Python runs every time, so any program gives its eager result, up to rounding. It is a context
    manager and a decorator, and holds for this thread.
    """
    if mode.graph is not None:
        yield
        return
    graph, was_set = LazyGraph(), Mode.new_graph
    try:
        mode.graph = graph
        yield
    finally:
        # A `set_deferred(True)` in the block outlasts it.
        if was_set or not Mode.new_graph:
            mode.graph = None
        graph.flush()


def set_deferred(enabled: bool) -> None:
    """As `defer`, from now on, for this thread and those that start later."""
    refuse_replay("a replay would not call set_deferred; call it outside")
    flush()
    Mode.new_graph = LazyGraph if enabled else None
    mode.graph = (mode.graph or LazyGraph()) if enabled else None


def is_deferred() -> bool:
    """Whether this thread records ops, to run them later."""
    return mode.graph is not None


if os.environ.get("GRADLOOM_DEFER") == "1":
    set_deferred(True)
