"""Locks for state that the whole process shares."""

from __future__ import annotations

import os
import threading
from contextlib import AbstractContextManager, ExitStack

_PATIENCE_SECONDS = 0.01
_locks: list[threading.RLock] = []
_forking = threading.local()


def fork_safe_lock() -> AbstractContextManager[bool]:
    """A reentrant lock that a fork waits for, so that the child finds it free."""
    _locks.append(lock := threading.RLock())
    return lock


def _take_all() -> None:
    """All or none, since a thread that holds one of them may be waiting for another."""
    while True:
        with ExitStack() as taken:
            for lock in _locks:
                if not lock.acquire(timeout=_PATIENCE_SECONDS):
                    break
                taken.callback(lock.release)
            else:
                _forking.taken = taken.pop_all()
                return


def _release_all() -> None:
    _forking.taken.close()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_take_all, after_in_parent=_release_all, after_in_child=_release_all)
