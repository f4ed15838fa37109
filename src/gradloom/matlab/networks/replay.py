"""Compiles a function for the shapes that come often, and runs it eagerly for the others."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import gradloom as gl
from gradloom.matlab.settings import choice
from gradloom.tensor.compile.compiled import CompiledFunction

ACCELERATION = "auto", choice("auto", "none")
# A trace costs about as much as this many eager calls lose.
CALLS_PER_TRACE = 6
_MAX_SHAPES = 256


class Replayer:
    """Calls `function(labels, tensors)`. Padded batches have many lengths, and some are rare.

    A shape is compiled after `patience` eager calls. With `at_once`, the first is not kept waiting.
    """

    def __init__(
        self, function: Callable[..., Any], acceleration: str, at_once: bool = False
    ) -> None:
        self.function, self.is_on, self.at_once = function, acceleration == "auto", at_once
        self.patience, self.calls = CALLS_PER_TRACE, Counter[Any]()
        self.compiled: dict[Any, Callable[..., Any]] = {}

    def __call__(self, labels: tuple[str, ...], tensors: Sequence[gl.Tensor]) -> Any:
        key = labels, *(tensor._spec for tensor in tensors)
        if (replay := self.compiled.get(key)) is not None:
            return replay(tensors)
        self.calls[key] += 1
        is_due = self.calls[key] > self.patience or (self.at_once and not self.compiled)
        if self.is_on and is_due and len(self.compiled) < _MAX_SHAPES:
            # As in MATLAB, "auto" silently does without where a layer or a loss reads values.
            replay = CompiledFunction(partial(self.function, labels), warns=False)
            return self.compiled.setdefault(key, replay)(tensors)
        return self.function(labels, tensors)
