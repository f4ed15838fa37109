"""Sees to it that no Ctrl-C is lost."""

from __future__ import annotations

import _thread
import sys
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
