"""Whether the user's Python decides anything by a dynamic size.

Traces at some sizes say nothing of a branch that only other sizes take. So the model is traced once
more with `Tracked` sizes. If it only computes with them and passes them to ops, it takes that same
path at every size.
"""

from __future__ import annotations

import dis
import inspect
import operator
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from gradloom.io.onnx.errors import Unfaithful
from gradloom.io.onnx.lockstep import divergence
from gradloom.io.onnx.reads import Read, user_frame
from gradloom.io.onnx.subject import Shapes, Subject, Traced
from gradloom.io.onnx.tracked import (
    TEXT,
    Function,
    Samples,
    Tracked,
    plain,
    sampled,
    tracking_builtins,
    varies,
)
from gradloom.tensor.compile.lines import is_user_frame, user_line

# For each dynamic axis that the model accepts with one element: its size in each trace, and the
# shapes of the trace in which it alone has one.
Axes = Sequence[tuple[Samples, Shapes]]


class _Decided(BaseException):
    """Stops the model, whatever errors it handles."""


class _Run:
    """One trace with tracked sizes. The comparison numbered `flipped` gets the wrong outcome."""

    def __init__(
        self,
        traces: Mapping[Shapes, Traced],
        axes: Axes,
        fixed: Samples | None = None,
        flipped: int | None = None,
    ) -> None:
        self.traces, self.axes, self.fixed, self.flipped = traces, axes, fixed, flipped
        self.is_running = False
        # The line of each comparison whose other outcome has yet to be tried.
        self.comparisons: list[str] = []
        # The axes that were compared only to tell one element from more.
        self.singled_out: dict[Shapes, Samples] = {}

    @property
    def has_flipped(self) -> bool:
        return self.flipped is not None and len(self.comparisons) > self.flipped

    def trace(self, subject: Subject, shapes: Shapes) -> Traced:
        readers = {code for traced in self.traces.values() for code, _, _ in traced.reads}
        modules = [module for code in readers if (module := inspect.getmodule(code))]
        self.is_running = True
        try:
            with tracking_builtins(modules):
                return subject.trace(shapes, self.hand_out)
        finally:
            self.is_running = False

    def hand_out(self, read: Read, size: int) -> Any:
        samples = {key: each.reads[read] for key, each in self.traces.items() if read in each.reads}
        # Off the usual path there are too few traces to show how a size varies.
        is_known = not self.has_flipped and (not self.fixed or len(samples) == len(self.traces))
        if is_known and not varies(samples):
            return size
        if self.fixed and samples and samples.items() <= self.fixed.items():
            return size
        return Tracked(size, samples, self, is_size=is_known)

    def use(self, how: str) -> None:
        # An error's message may well show the size.
        if not (self.has_flipped and how == TEXT):
            raise _Decided(f"Python {how} at {user_line(user_frame())}")

    def compare(self, op: Function, a: Tracked, b: Any) -> bool:
        outcome = bool(op(a.value, plain(b)))
        if self.has_flipped:
            self.use("compares it")
        if a.is_size and self._is_settled(op, a, b):
            return outcome
        self.comparisons.append(user_line(user_frame()))
        return outcome != self.has_flipped

    def _is_settled(self, op: Function, size: Tracked, other: Any) -> bool:
        """Whether the outcome is the same at all sizes, or at all but 1, which is checked apart."""
        if type(other) is Tracked:
            # The file, too, takes these two for one size.
            return other.is_size and all(sampled(operator.eq, size, other).values())
        if other < 1 or (other == 1 and op in (operator.lt, operator.ge)):
            return not varies(sampled(op, size, other))
        if other == 1 or (other == 2 and op in (operator.lt, operator.ge)):
            for samples, shapes in self.axes:
                if size.samples.items() <= samples.items():
                    self.singled_out[shapes] = samples
                    return True
        return False


def _is_raised_by_user(error: Exception) -> bool:
    """By `raise` or `assert`. An op's error may only mean that the sizes do not suit the branch."""
    last = error.__traceback__
    while last is not None and last.tb_next is not None:
        last = last.tb_next
    if last is None:
        return False
    instruction = last.tb_frame.f_code.co_code[last.tb_lasti]
    return is_user_frame(last.tb_frame) and dis.opname[instruction] == "RAISE_VARARGS"


def _only_rejects(subject: Subject, shapes: Shapes, run: _Run) -> bool:
    """Whether the model raises after the flipped comparison, as a check on its input does."""
    outer = sys.exception()
    try:
        run.trace(subject, shapes)
    except _Decided:
        return False
    except Exception as error:
        return error.__context__ is outer and _is_raised_by_user(error)
    return False


def refuse_decisions(
    subject: Subject,
    traces: Mapping[Shapes, Traced],
    shapes: Shapes,
    axes: Axes,
    fixed: Samples | None = None,
) -> None:
    """Raise if the path taken at `shapes` depends on a size that differs among `traces`.

    The size that has the samples `fixed` is left out.
    """
    if not traces[shapes].reads:
        return
    run = _Run(traces, axes, fixed)
    try:
        fork = divergence(run.trace(subject, shapes), traces[shapes])
    except _Decided as decided:
        raise Unfaithful(decided.args[0]) from None
    except Exception as error:
        raise Unfaithful(f"what Python does with it cannot be followed ({error!r})") from None
    if fork:
        raise Unfaithful(f"what Python does with it cannot be followed, from {fork} on")
    for number, line in enumerate(run.comparisons):
        if not _only_rejects(subject, shapes, _Run(traces, axes, fixed, flipped=number)):
            raise Unfaithful(f"Python branches on it at {line}")
    for single, samples in run.singled_out.items():
        refuse_decisions(subject, traces, single, [], fixed=samples)
