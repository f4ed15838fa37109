"""A GPU's driver has threads and locks that a fork does not copy, so a child would wait forever."""

from __future__ import annotations

import ctypes
import os
from collections.abc import Callable
from typing import NoReturn

_FORKED = (
    "this process was forked after its parent had started the GPU's driver; fork before the first "
    "use of a GPU, or start processes with multiprocessing.get_context('spawn')"
)


class Driver:
    """Remembers the process that started it."""

    def __init__(self) -> None:
        self._process: int | None = None

    def start(self) -> None:
        if self._process is None:
            self._process = os.getpid()
            in_forked_children(_skip_inherited_exit_handlers)

    def require_own(self) -> None:
        if self._process not in (None, os.getpid()):
            raise RuntimeError(_FORKED)


class Refusal:
    """In a forked child, it stands in for the lock that all work on a device takes."""

    def __init__(self, device: str) -> None:
        self._device = device

    def __enter__(self) -> NoReturn:
        raise RuntimeError(f"device '{self._device}' is not available: {_FORKED}")

    def __exit__(self, *_: object) -> None: ...


def _skip_inherited_exit_handlers() -> None:
    """Those of C, which run after Python's own. Mesa's joins threads that are gone, and crashes."""
    if hasattr(libc := ctypes.CDLL(None), "on_exit"):
        # The newest handler runs first, and is given the exit status.
        libc.on_exit(libc._exit, None)


def never_finalise(thing: object) -> None:
    """Not even at exit, when releasing it would wait for the driver."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))


def in_forked_children(action: Callable[[], object]) -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=action)
