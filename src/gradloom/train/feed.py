"""The place in the training data, and the random state that goes with it."""

from __future__ import annotations

import random
from collections.abc import Iterable, Iterator
from itertools import islice
from typing import Any

import numpy as np

from gradloom.tensor.ops.random import default_generator


def random_state() -> dict[str, Any]:
    """Python's and NumPy's global generators count too: datasets augment with them."""
    version, words, spare = random.getstate()
    return {
        "gradloom": default_generator.get_state(),
        "python": (version, np.array(words, np.uint32), spare),
        "numpy": np.random.get_state(legacy=False),
    }


def restore_random_state(state: dict[str, Any]) -> None:
    default_generator.set_state(state["gradloom"])
    version, words, spare = state["python"]
    random.setstate((version, tuple(words.tolist()), spare))
    np.random.set_state(state["numpy"])


class Feed:
    """Hands out the batches of one epoch after another."""

    def __init__(self, batches: Iterable[Any], epochs: int | None) -> None:
        self.batches: Any = batches
        self.epochs = epochs
        self.epoch = self.taken = 0
        self._resumes_itself = hasattr(batches, "load_state_dict")
        self._iterator: Iterator[Any] | None = None
        self._epoch_random_state: dict[str, Any] | None = None

    def take(self, count: int) -> list[Any]:
        """The next `count` batches: fewer at the end of an epoch, and none after the last."""
        while self.epochs is None or self.epoch < self.epochs:
            if self._iterator is None:
                self._epoch_random_state = None if self._resumes_itself else random_state()
                self._iterator = iter(self.batches)
            group = list(islice(self._iterator, count))
            self.taken += len(group)
            if not self.taken:
                hint = "; an iterator can be read only once" if self.epoch else ""
                raise ValueError(f"Trainer.fit: epoch {self.epoch + 1} has no batches{hint}")
            if len(group) < count:
                self.epoch, self.taken, self._iterator = self.epoch + 1, 0, None
            if group:
                return group
        return []

    def state_dict(self) -> dict[str, Any]:
        return {
            "epoch": self.epoch,
            "taken": self.taken,
            "loader": self.batches.state_dict() if self._resumes_itself else None,
            "epoch_random": self._epoch_random_state,
            "random": random_state(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if self._resumes_itself != (state["loader"] is not None):
            raise ValueError("the batches are of another kind than the run's")
        self.epoch, self.taken = state["epoch"], state["taken"]
        if self._resumes_itself:
            self.batches.load_state_dict(state["loader"])
        elif self.taken:
            # From the epoch's own random state, so that a shuffle comes out as it did.
            self._epoch_random_state = state["epoch_random"]
            restore_random_state(state["epoch_random"])
            self._iterator = iter(self.batches)
            if (found := sum(1 for _ in islice(self._iterator, self.taken))) < self.taken:
                raise ValueError(f"the run had read {self.taken} batches, but there are {found}")
        restore_random_state(state["random"])
