"""When a run stops before its last step."""

from __future__ import annotations

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import KW_ONLY, dataclass
from typing import Any

from gradloom.nn.module import Module
from gradloom.tensor.core import Tensor


@dataclass(frozen=True)
class EarlyStopping:
    """Stop after `patience` validations in a row that fail to beat the best by `min_delta`.

    `metric` is `"val_loss"`, or `"val_"` and the name of one of the trainer's metrics.
    """

    patience: int
    _: KW_ONLY
    metric: str = "val_loss"
    maximize: bool = False
    min_delta: float = 0.0

    def __post_init__(self) -> None:
        if self.patience < 1 or not self.min_delta >= 0:
            raise ValueError(
                "EarlyStopping: expected patience >= 1 and min_delta >= 0, "
                f"got {self.patience} and {self.min_delta}"
            )


@dataclass
class Best:
    """The best validation so far, as a score that is better when lower."""

    score: float = float("inf")
    weights: dict[str, Tensor] | None = None
    misses: int = 0

    def observe(self, rule: EarlyStopping, record: dict[str, float], model: Module) -> None:
        score = -record[rule.metric] if rule.maximize else record[rule.metric]
        self.misses = 0 if score < self.score - rule.min_delta else self.misses + 1
        if score < self.score:
            self.score = score
            self.weights = {name: value.clone() for name, value in model.state_dict().items()}


@contextmanager
def deferred_interrupt() -> Iterator[threading.Event]:
    """Turn the first Ctrl-C into an event, so that no step is left half done."""
    pressed = threading.Event()

    def note(*_: Any) -> None:
        if pressed.is_set():
            raise KeyboardInterrupt
        pressed.set()

    if threading.current_thread() is not threading.main_thread():
        yield pressed
        return
    previous = signal.signal(signal.SIGINT, note)
    try:
        yield pressed
    finally:
        signal.signal(signal.SIGINT, signal.SIG_DFL if previous is None else previous)
