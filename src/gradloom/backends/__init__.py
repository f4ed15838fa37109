"""Devices: memory, launch, replay, code printing and the matrix tile."""

import importlib
import threading
from typing import Any

from gradloom.backends.base import Backend
from gradloom.backends.gpu.forking import Refusal, in_forked_children, never_finalise
from gradloom.backends.meta import MetaBackend
from gradloom.graph.device import CPU, META, Device


class _Backends(dict[Device, Backend]):
    """Opens a device when it is first used, or raises RuntimeError and says what to do."""

    _opening = threading.RLock()

    def __missing__(self, device: Device) -> Backend:
        if device is CPU:
            from gradloom.backends.cpu.backend import CpuBackend

            return self.setdefault(device, CpuBackend())
        if device is META:
            return self.setdefault(device, MetaBackend())
        with self._opening:
            return self.get(device) or self.setdefault(device, self._open_gpu(device))

    def _open_gpu(self, device: Device) -> Backend:
        if device._kind == "cuda":
            from gradloom.backends.cuda.backend import CudaBackend

            return CudaBackend(device.index or 0)
        from gradloom.backends.webgpu.adapters import adapter_for, adapters
        from gradloom.backends.webgpu.backend import WebGpuBackend

        adapter = adapter_for(device)
        # An adapter has two names, and one backend.
        pinned = Device(adapter.driver, adapters(adapter.driver).index(adapter))
        return WebGpuBackend(adapter, str(device)) if device is pinned else self[pinned]

    def disown_gpus(self) -> None:
        """Opening one again raises, and so does a cached plan that still holds its backend."""
        self._opening = threading.RLock()
        for device in [each for each in self if each not in (CPU, META)]:
            inherited: Any = self.pop(device)
            inherited.lock = Refusal(str(device))
            never_finalise(inherited)


backends = _Backends()
in_forked_children(backends.disown_gpus)


def can_open(device: Device) -> bool:
    try:
        backends[device]
    except RuntimeError:
        return False
    return True


def _best_device() -> Device:
    """A real GPU, and otherwise the CPU, which is far faster than a software adapter."""
    from gradloom.backends.webgpu.adapters import adapters

    if can_open(Device("cuda")):
        return Device("cuda")
    return next((Device(each.driver) for each in adapters() if not each.is_software), CPU)


Device._aliases["auto"] = lambda _: _best_device()


def __getattr__(name: str) -> Any:
    """PyTorch's `backends.cuda`, `backends.cudnn` and `backends.mps`."""
    if name in ("cuda", "cudnn", "mps"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
