"""Questions and settings that concern a whole device."""

from __future__ import annotations

import dataclasses
import operator
from typing import Any

from gradloom.backends import backends
from gradloom.backends.base import Counters
from gradloom.graph.device import CPU, Device
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.dispatch import flush
from gradloom.tensor.mode import Mode, mode
from gradloom.tensor.ops.conversion import device_named

__all__ = [
    "counters", "get_default_device", "get_num_threads", "set_default_device", "set_num_threads",
    "synchronize",
]  # fmt: skip


def counters(device: Any = None) -> Counters:
    """A snapshot of the bytes moved, launches made and memory held on `device`.

    Deferred work counts once it has run.
    """
    refuse_replay("a replay would not read the counters again; read them outside")
    return dataclasses.replace(backends[device_named(device)].counters)


def synchronize(device: Any = None) -> None:
    """Wait for all work on `device`, or on every device that is in use."""
    refuse_replay("a replay would not wait; call synchronize outside")
    flush()
    for backend in list(backends.values()) if device is None else [backends[device_named(device)]]:
        backend.synchronize()


def get_default_device() -> Device:
    """Where tensors and parameters are made unless `device=` says otherwise."""
    return mode.device


def set_default_device(device: Any) -> None:
    """Make new tensors and parameters on `device`, in every thread. None means the CPU."""
    refuse_replay("a replay would not set the default device; set it outside")
    backends[device := device_named(device, CPU)]
    Mode.device = device


def _enter(device: Device) -> Device:
    mode.outer_devices += (vars(mode).get("device"),)
    mode.device = device
    return device


def _exit(device: Device, *exception: object) -> None:
    *rest, outer = mode.outer_devices
    mode.outer_devices = tuple(rest)
    if outer is None:
        del mode.device
    else:
        mode.device = outer


Device._enter, Device._exit = _enter, _exit


def _host() -> Any:
    return backends[CPU]


def get_num_threads() -> int:
    """How many threads CPU kernels use."""
    return _host().pool.threads


def set_num_threads(threads: int) -> None:
    """Set how many threads CPU kernels use. No result depends on it."""
    refuse_replay("a replay would not set the number of threads; set it outside")
    _host().set_threads(operator.index(threads))
