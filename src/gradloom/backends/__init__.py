"""Devices: memory, launch, replay, code printing and the matrix tile."""

from gradloom.backends.base import Backend
from gradloom.graph.device import CPU, Device


class _Backends(dict[Device, Backend]):
    """Opens a device when it is first used."""

    def __missing__(self, device: Device) -> Backend:
        if device is not CPU:
            raise RuntimeError(f"device '{device}' is not available: this release runs on 'cpu'")
        from gradloom.backends.cpu.backend import CpuBackend

        return self.setdefault(device, CpuBackend())


backends = _Backends()
