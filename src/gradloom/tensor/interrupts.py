"""Ctrl-C: never lost, and held back while stopping would leave work half done."""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]
import _thread
import sys
import threading
from collections.abc import Callable
from typing import Any

_report_unraisable = sys.unraisablehook


class _Interrupt:
    """Presses Ctrl-C when it is dropped. That runs no Python, in which it could be lost again."""

    __del__ = _thread.interrupt_main


def _raise_again(unraisable: Any) -> object:
    """Python drops whatever a finaliser raises, and much of an eager loop is spent in those."""
    if unraisable.exc_type is KeyboardInterrupt:
        return _Interrupt()
    return _report_unraisable(unraisable)


sys.unraisablehook = _raise_again


def uninterrupted(work: Callable[[], object]) -> None:
    """`work()`, with a first Ctrl-C held back until it is done. A second one gets through."""
    # `signal` itself takes ten times as long, to look each handler up among its enumerations.
    previous, pressed = _signal.getsignal(_signal.SIGINT), False
    if not callable(previous) or threading.current_thread() is not threading.main_thread():
        work()
        return

    def note(*details: Any) -> None:
        nonlocal pressed
        if not (pressed := not pressed):
            previous(*details)

    try:
        _signal.signal(_signal.SIGINT, note)
        work()
    finally:
        _signal.signal(_signal.SIGINT, previous)
        if pressed:
            _thread.interrupt_main()
