"""Mixed precision with PyTorch's defaults, which are for "cuda" and off where there is none."""

from __future__ import annotations

from typing import Any

from gradloom import amp
from gradloom.graph.dtypes import DType, bfloat16, float16
from gradloom.standin import accelerator


class GradScaler(amp.GradScaler):
    def __init__(
        self,
        device: str = "cuda",
        init_scale: float = 2.0**16,
        growth_factor: float = 2.0,
        backoff_factor: float = 0.5,
        growth_interval: int = 2000,
        enabled: bool = True,
    ) -> None:
        enabled = enabled and (device != "cuda" or accelerator.is_available())
        super().__init__(
            device, init_scale, growth_factor, backoff_factor, growth_interval, enabled
        )


def _for_one_device(device: str, default: DType) -> dict[str, Any]:
    """The older names, which take no device."""

    class autocast(amp.autocast):
        def __init__(self, enabled: bool = True, dtype: DType = default, **hints: bool) -> None:
            super().__init__(device, dtype, enabled, **hints)

    class DeviceScaler(GradScaler):
        def __init__(self, *args: Any, **options: Any) -> None:
            super().__init__(device, *args, **options)

    return {"autocast": autocast, "GradScaler": DeviceScaler}


NAMES = {"GradScaler": GradScaler}
CUDA, HOST = _for_one_device("cuda", float16), _for_one_device("cpu", bfloat16)
