"""The limit on counts that Python loops over, so that a mistaken one fails and does not hang."""

from __future__ import annotations

from gradloom.graph.spec import ShapeError

__all__: list[str] = []

MAX_COUNT = 2**20


def check_count(op: str, what: str, count: int) -> None:
    """Call it before making the first of `count` pieces, layers or the like."""
    if count > MAX_COUNT:
        raise ShapeError(f"{op}: expected at most {MAX_COUNT:,} {what}, got {count:,}")
