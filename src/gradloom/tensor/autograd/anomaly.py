"""Anomaly detection: backward names the line of the forward pass that led it to a NaN."""

from __future__ import annotations

import warnings
from collections.abc import Sequence
from contextlib import ContextDecorator
from typing import Any

from gradloom.tensor.autograd.graph import GradNode, observers
from gradloom.tensor.batching import levels_of
from gradloom.tensor.compile.lines import user_line, with_line
from gradloom.tensor.compile.trace import guard, refuse_replay
from gradloom.tensor.core import Tensor

__all__ = ["is_anomaly_check_nan_enabled", "is_anomaly_enabled", "set_anomaly_enabled"]


class _Switches:
    """For all threads, as in PyTorch."""

    is_on, checks_nan = False, True


def _note_line(node: GradNode) -> None:
    node.line = user_line()


def _switch(is_on: bool, checks_nan: bool) -> tuple[bool, bool]:
    refuse_replay("a replay would not switch anomaly detection; switch it outside")
    before = _Switches.is_on, _Switches.checks_nan
    _Switches.is_on, _Switches.checks_nan = bool(is_on), bool(checks_nan)
    observers[:] = [_note_line] * bool(is_on)
    return before


def is_anomaly_enabled() -> bool:
    """Whether anomaly detection is on."""
    guard(_Switches, "anomaly detection", lambda each: (each.is_on, each.checks_nan))
    return _Switches.is_on


def is_anomaly_check_nan_enabled() -> bool:
    """Whether anomaly detection is on, and looks for NaN."""
    return is_anomaly_enabled() and _Switches.checks_nan


def set_anomaly_enabled(enabled: bool, check_nan: bool = True) -> None:
    """`autograd.set_detect_anomaly`, as a plain call."""
    _switch(enabled, check_nan)


class set_detect_anomaly:
    """Switch `detect_anomaly` now; as a context manager, switch it back at the end."""

    def __init__(self, mode: bool, check_nan: bool = True) -> None:
        self._before = _switch(mode, check_nan)

    def __enter__(self) -> None:
        pass

    def __exit__(self, *exception: object) -> None:
        _switch(*self._before)


class detect_anomaly(ContextDecorator):
    """Inside, backward raises at the first gradient with a NaN, and names the line of that op.

    Any other error in backward is preceded by a warning with that line. Both passes must be
    inside. Every gradient is read, so this is slow.
    """

    def __init__(self, check_nan: bool = True) -> None:
        self.check_nan, self._before = check_nan, list[tuple[bool, bool]]()

    def __enter__(self) -> None:
        self._before.append(_switch(True, self.check_nan))

    def __exit__(self, *exception: object) -> None:
        _switch(*self._before.pop())


def _with_origin(problem: str, node: GradNode) -> str:
    if (line := getattr(node, "line", None)) is None:
        return f"{problem}; turn anomaly detection on before the forward pass to see its line"
    return with_line(f"{problem}. Its forward call was", line)


def report_failure(node: GradNode) -> None:
    warnings.warn(_with_origin(f"Error detected in {node.name()}", node), stacklevel=2)


def check_gradients(node: GradNode, needs: Sequence[Any], grads: Sequence[Tensor | None]) -> None:
    if not _Switches.checks_nan:
        return
    refuse_replay("anomaly detection reads every gradient")
    for place, (needed, grad) in enumerate(zip(needs, grads)):
        if not needed or grad is None or grad.is_meta or levels_of(grad):
            continue
        if grad.detach().isnan().any().item():
            problem = f"Function '{node.name()}' returned nan values in its output {place}"
            raise RuntimeError(_with_origin(problem, node))
