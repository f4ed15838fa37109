"""Where the user's code reads a tensor's sizes. `Tensor` is changed only while a trace runs."""

from __future__ import annotations

import sys
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import CodeType, FrameType
from typing import Any

from gradloom.tensor.core import Tensor

# A function, a line of it, and how many sizes that line has read before.
Read = tuple[CodeType, int, int]

_ACCESSORS = "shape", "size", "numel", "nelement", "__len__", "stride", "storage_offset", "nbytes"
# Code that works for whoever calls it.
_NEUTRAL = sys.stdlib_module_names | {"numpy"}
_OBSERVING = {f"{__package__}.{name}" for name in ("reads", "tracked", "decisions")}
_patching = threading.RLock()


def user_frame(through_accessors: bool = False) -> FrameType | None:
    """The user's frame that is reading or using a size, or None if gradloom itself is.

    Accessors such as `Size.numel` hand their result on to their own caller.
    """
    frame: FrameType | None = sys._getframe(1)
    while frame is not None:
        module = frame.f_globals.get("__name__", "")
        if (package := module.partition(".")[0]) == "gradloom":
            is_accessor = through_accessors and frame.f_code.co_name in _ACCESSORS
            if not is_accessor and module not in _OBSERVING:
                return None
        elif package not in _NEUTRAL:
            return frame
        frame = frame.f_back
    return None


@contextmanager
def replaced(owner: Any, name: str, value: Any) -> Iterator[None]:
    with _patching:
        original = vars(owner)[name]
        setattr(owner, name, value)
        try:
            yield
        finally:
            setattr(owner, name, original)


@contextmanager
def intercepting_reads(hand_out: Callable[[Read, int], Any]) -> Iterator[None]:
    """Inside, the user's code on this thread gets `hand_out(read, size)` in place of each size."""
    thread, counts = threading.get_ident(), Counter[tuple[CodeType, int]]()

    def one(frame: FrameType, size: int) -> Any:
        counts[line := (frame.f_code, frame.f_lineno)] += 1
        return hand_out((*line, counts[line]), size)

    def intercepted(accessor: Any) -> Any:
        if isinstance(accessor, property):
            return property(intercepted(accessor.fget))

        def read(*args: Any, **kwargs: Any) -> Any:
            found = accessor(*args, **kwargs)
            if threading.get_ident() != thread or not (frame := user_frame(through_accessors=True)):
                return found
            if isinstance(found, tuple):
                return type(found)([one(frame, size) for size in found])
            return one(frame, found)

        return read

    with _patching, ExitStack() as patches:
        for name in _ACCESSORS:
            patches.enter_context(replaced(Tensor, name, intercepted(vars(Tensor)[name])))
        yield
