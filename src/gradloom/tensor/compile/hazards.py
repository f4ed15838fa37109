"""Finds what a traced function did that its replay would silently leave out."""

from __future__ import annotations

import gc
import random
import sys
import threading
import time
from collections.abc import Callable, Collection, Sequence
from types import FrameType
from typing import Any

import numpy as np

from gradloom.tensor.compile.trace import compile_error, is_user_frame, user_line
from gradloom.tensor.core import Cell

# In seconds. A prefetching thread that draws as well falls silent once it is far enough ahead.
_PAUSES = (0.05, 0.2, 0.5)


def _numpy_state(generator: Any) -> Any:
    """None until the first draw, so that importing `numpy.random` does not count as one."""
    state: Any
    if isinstance(generator, np.random.Generator):
        state = generator.bit_generator.state
    else:
        state = generator.get_state(legacy=False)
    inner = state.pop("state")
    if inner.get("pos") == 623 and inner["key"][0] == 1 << 31:
        return None
    return [np.asarray(part).tolist() for part in (*inner.values(), *state.values())]


class HostGenerators:
    """Python's and NumPy's global generators, and any among the objects that a function uses."""

    def __init__(self, objects: Sequence[Any]) -> None:
        self._objects = objects
        self._before = self._state()

    def _state(self) -> list[Any]:
        own = [each for each in self._objects if type(each) is random.Random]
        states: list[Any] = [random.getstate(), *(each.getstate() for each in own)]
        # Looked up, since importing it takes longer than many a trace.
        if hasattr(module := sys.modules.get("numpy.random"), "get_state"):
            kinds = np.random.Generator, np.random.RandomState
            found = [module, *(each for each in self._objects if isinstance(each, kinds))]
            states += filter(None, map(_numpy_state, found))
        return states

    def _drawing_lines(self, run: Callable[[], Any]) -> list[str]:
        state, line = self._state(), user_line()
        lines: list[str] = []

        def watch(frame: FrameType, event: str, _: Any) -> Any:
            nonlocal state, line
            if not is_user_frame(frame) or frame.f_globals.get("__name__") == "random":
                return None
            if state != (state := self._state()):
                lines.append(line)
            line = user_line(frame)
            return watch

        previous = sys.gettrace()
        sys.settrace(watch)
        try:
            run()
        finally:
            sys.settrace(previous)
        return lines

    def refuse_draws(self, run_again: Callable[[], Any]) -> None:
        """If a generator has moved, run the function again, line by line, to say where."""
        if self._state() == self._before:
            return
        culprits = self._drawing_lines(run_again)
        # The function's own draws show in every run. Those of other threads come and go.
        for pause in _PAUSES if threading.active_count() > 1 else ():
            if culprits:
                time.sleep(pause)
                again = self._drawing_lines(run_again)
                culprits = [line for line in culprits if line in again]
        if culprits:
            raise compile_error(
                "a draw from a generator of Python or NumPy would be the same in every call; "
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
