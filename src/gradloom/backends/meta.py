"""The device of tensors that have a shape and a type, but no elements."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from gradloom.backends.base import Backend, Counters, Executable, Places
from gradloom.kernels.launch import Launch
from gradloom.kernels.target import Target

NO_VALUES = "a tensor on the meta device has no values; a module leaves it by to_empty()"


class _MetaTarget(Target):
    parallelism = 1

    def matmul(self, *_: Any) -> NoReturn:
        raise AssertionError("nothing is lowered for the meta device")


class MetaBackend(Backend):
    def __init__(self) -> None:
        self.target, self.counters = _MetaTarget(), Counters()

    def allocate(self, nbytes: int) -> Any:
        return self

    def upload(self, array: np.ndarray) -> Any:
        return self

    def write(self, memory: Any, start: int, data: np.ndarray) -> None:
        pass

    def read(self, memory: Any, start: int, nbytes: int) -> NoReturn:
        raise RuntimeError(NO_VALUES)

    def build(self, launches: Sequence[Launch], places: Places, slots: int) -> Executable:
        raise AssertionError("nothing is lowered for the meta device")

    def synchronize(self) -> None:
        pass

    def describe(self) -> dict[str, str]:
        return {}
