"""NVIDIA GPUs."""

from __future__ import annotations

from typing import Any

from gradloom.backends import backends
from gradloom.backends.cuda.libraries import INSTALLED
from gradloom.tensor.ops import devices

__all__ = [
    "device_count", "empty_cache", "is_available", "manual_seed", "manual_seed_all", "synchronize",
]  # fmt: skip


def device_count() -> int:
    """How many GPUs can be used: 0 without the driver or the `cuda` extra, or below sm_75."""
    return INSTALLED.count_usable()


def is_available() -> bool:
    return device_count() > 0


def synchronize(device: Any = None) -> None:
    """Wait for all work on a CUDA device."""
    devices.synchronize("cuda" if device is None else device)


def manual_seed(seed: int) -> None:
    """Accepted and ignored: `gl.manual_seed` seeds the one generator that every device uses."""


manual_seed_all = manual_seed


def empty_cache() -> None:
    """Give the memory that no tensor uses back to the driver, for other programs."""
    opened: list[Any] = [each for device, each in list(backends.items()) if device._kind == "cuda"]
    for backend in opened:
        backend.allocator.release()
