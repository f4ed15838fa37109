"""Questions and settings that concern a whole device."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

from gradloom.backends import backends
from gradloom.backends.base import Counters
from gradloom.graph.device import CPU, Device
from gradloom.tensor.ops.conversion import device_named

__all__ = ["counters", "get_num_threads", "set_num_threads", "synchronize"]


def counters(device: Any = None) -> Counters:
    """A snapshot of the bytes moved, launches made and memory held on `device`."""
    return dataclasses.replace(backends[device_named(device)].counters)


def synchronize(device: Any = None) -> None:
    """Wait for all work on `device`, or on every device that is in use."""
    for backend in list(backends.values()) if device is None else [backends[device_named(device)]]:
        backend.synchronize()


def can_open(device: Device) -> bool:
    try:
        backends[device]
    except RuntimeError:
        return False
    return True


def _host() -> Any:
    return backends[CPU]


def get_num_threads() -> int:
    """How many threads CPU kernels use."""
    return _host().pool.threads


def set_num_threads(threads: int) -> None:
    """Set how many threads CPU kernels use. No result depends on it."""
    _host().set_threads(operator.index(threads))
