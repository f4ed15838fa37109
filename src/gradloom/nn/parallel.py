"""PyTorch's wrapper for several GPUs, on one. `gradloom.parallel` uses several."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import chain
from typing import Any

from gradloom.nn.module import Module
from gradloom.tensor.core import Tensor
from gradloom.tensor.transforms.pytree import leaves, rebuilt

__all__ = ["DataParallel"]


class DataParallel(Module):
    """Calls `module` on the whole batch, which it moves to the module's device."""

    def __init__(
        self,
        module: Module,
        device_ids: Sequence[Any] | None = None,
        output_device: Any = None,
        dim: int = 0,
    ) -> None:
        super().__init__()
        self.module, self.device_ids = module, list(device_ids or ())
        self.output_device, self.dim = output_device, dim

    def forward(self, *inputs: Any, **kwargs: Any) -> Any:
        first = next(chain(self.module.parameters(), self.module.buffers()), None)
        if first is not None and first.device.type != "cpu":
            if len(self.device_ids) > 1:
                raise NotImplementedError(
                    f"DataParallel: expected one device, got {self.device_ids}; "
                    "gradloom.parallel trains on several"
                )
            given = inputs, kwargs
            moved = (x.to(first.device) if isinstance(x, Tensor) else x for x in leaves(given))
            inputs, kwargs = rebuilt(given, moved)
        return self.module(*inputs, **kwargs)
