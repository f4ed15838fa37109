"""Finds what a traced function did that its replay would silently leave out."""

from __future__ import annotations

import gc
import random
import sys
from collections.abc import Callable, Collection
from types import FrameType
from typing import Any

from gradloom.tensor.compile.trace import compile_error, is_user_frame, user_line
from gradloom.tensor.core import Cell


def host_random_state() -> tuple[Any, ...]:
    numpy = sys.modules.get("numpy.random")
    state = numpy.get_state() if numpy else None
    return random.getstate(), state and (state[1].tobytes(), *state[2:])


def refuse_host_draws(before: tuple[Any, ...], run_again: Callable[[], Any]) -> None:
    """If a global generator has moved, run the function again, line by line, to say where."""
    state = host_random_state()
    if state == before:
        return
    line = user_line()
    culprits: list[str] = []

    def watch(frame: FrameType, event: str, _: Any) -> Any:
        nonlocal line
        if culprits or not is_user_frame(frame) or frame.f_globals.get("__name__") == "random":
            return None
        if host_random_state() != state:
            culprits.append(line)
        line = user_line(frame)
        return watch

    previous = sys.gettrace()
    sys.settrace(watch)
    try:
        run_again()
    finally:
        sys.settrace(previous)
    # Another thread's draws leave the second run without a culprit, or with one by chance.
    if culprits:
        raise compile_error(
            "a draw from Python's or NumPy's global generator would be the same in every call; "
            "use gl.rand and its relatives, or draw outside and pass a tensor",
            culprits[0],
        )


def refuse_escapes(alive: Collection[Cell]) -> None:
    if alive:
        gc.collect()
    for cell in alive:
        raise compile_error(
            "a tensor from this line outlives the call, where a replay could not put it; "
            "return it, or copy_() it into a tensor that already exists",
            cell.origin or user_line(),
        )
