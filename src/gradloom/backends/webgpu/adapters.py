"""The GPUs that wgpu finds, and what each may be asked for."""

from __future__ import annotations

import os
import threading
from dataclasses import dataclass
from functools import cache
from typing import Any

from gradloom.backends.gpu.forking import Driver, in_forked_children, never_finalise
from gradloom.graph.device import Device

# OpenGL is left out: it lacks most features, and only appears where a real driver is missing.
_DRIVERS = {"Vulkan": "vulkan", "Metal": "metal", "D3D12": "dx12"}
_KINDS = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}
# The software adapter of Windows does not always say that it is one.
_SOFTWARE_VENDOR_AND_DEVICE = 0x1414, 0x8C
_FEATURES = ("shader-f16", "shader-f64", "shader-int64", "subgroup")
# What every adapter must allow.
_PORTABLE_LIMITS = {
    "max-buffer-size": 256 << 20,
    "max-storage-buffer-binding-size": 128 << 20,
    "max-storage-buffers-per-shader-stage": 8,
    "min-storage-buffer-offset-alignment": 256,
    "min-uniform-buffer-offset-alignment": 256,
    "max-compute-invocations-per-workgroup": 256,
    "max-compute-workgroup-size-x": 256,
    "max-compute-workgroup-storage-size": 16 << 10,
    "max-compute-workgroups-per-dimension": 65535,
}
# A Metal kernel has 31 buffers of all kinds. wgpu keeps two, and our parameters take one.
_METAL_STORAGE_BUFFERS = 31 - 2 - 1
_DESKTOP_SETTINGS = {"XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME"}
_ADVICE = {
    "vulkan": "install your GPU's Vulkan driver (on Debian, mesa-vulkan-drivers and libvulkan1)",
    "metal": "Metal needs macOS",
    "dx12": "DX12 needs Windows",
    "webgpu": "install your GPU's Vulkan, Metal or DX12 driver",
}


@dataclass(frozen=True)
class Adapter:
    handle: Any
    limits: dict[str, int]
    features: tuple[str, ...]

    @property
    def driver(self) -> str:
        return _DRIVERS[self.handle.info["backend_type"]]

    @property
    def is_software(self) -> bool:
        info = self.handle.info
        identity = info["vendor_id"], info["device_id"]
        return info["adapter_type"] == "CPU" or identity == _SOFTWARE_VENDOR_AND_DEVICE

    @property
    def cuts_loops_short(self) -> bool:
        """Mesa's software driver silently ends a thread's loops after 65,535 turns in all."""
        return "llvmpipe" in self.handle.info["device"]

    @property
    def most_bindings(self) -> int:
        claimed = self.limits["max-storage-buffers-per-shader-stage"]
        return min(claimed, _METAL_STORAGE_BUFFERS) if self.driver == "metal" else claimed

    def portable(self) -> Adapter:
        """This adapter with no optional feature, and with the limits that all adapters meet."""
        return Adapter(self.handle, _PORTABLE_LIMITS, ())

    def describe(self) -> dict[str, str]:
        info, limits = self.handle.info, self.limits
        return {
            "adapter": info["device"] + " (software)" * self.is_software,
            "driver": f"{info['backend_type']} {info['description']}".strip(),
            "features": ", ".join(self.features) or "none",
            "largest buffer": f"{limits['max-buffer-size'] >> 20:,} MiB",
            "bindings": f"{self.most_bindings:,} "
            f"of {limits['max-storage-buffer-binding-size'] >> 20:,} MiB",
        }


_wgpu = Driver()
# One for each process, since a fork may copy a lock while another thread holds it.
_listing: dict[int, threading.Lock] = {}


@cache
def _all() -> list[Adapter]:
    _wgpu.require_own()
    _wgpu.start()
    if os.name == "posix" and not _DESKTOP_SETTINGS & os.environ.keys():
        # Mesa's layer that picks the display's GPU would print errors about the missing desktop.
        os.environ.setdefault("NODEVICE_SELECT", "1")
    import wgpu

    found = [
        Adapter(
            handle,
            {name: handle.limits[name] for name in _PORTABLE_LIMITS},
            tuple(name for name in _FEATURES if name in handle.features),
        )
        for handle in wgpu.gpu.enumerate_adapters_sync()
        if handle.info["backend_type"] in _DRIVERS
    ]
    in_forked_children(lambda: never_finalise(found))
    return sorted(
        found, key=lambda each: (each.is_software, _KINDS.get(each.handle.info["adapter_type"], 2))
    )


def adapters(kind: str = "webgpu") -> list[Adapter]:
    """Those of one driver, or of all: discrete GPUs first, and software last."""
    # Two threads that both listed them would get different handles for one adapter.
    with _listing.setdefault(os.getpid(), threading.Lock()):
        return [each for each in _all() if kind in ("webgpu", each.driver)]


def adapter_for(device: Device) -> Adapter:
    try:
        _wgpu.require_own()
    except RuntimeError as error:
        raise RuntimeError(f"device '{device}' is not available: {error}") from None
    found = adapters(device._kind)
    if not found:
        raise RuntimeError(f"device '{device}' is not available: {_ADVICE[device._kind]}")
    if (device.index or 0) >= len(found):
        raise RuntimeError(
            f"device '{device}' is not available: the last is {device._kind}:{len(found) - 1}; "
            "`gradloom devices` lists them"
        )
    return found[device.index or 0]
