"""The backward graph, and what it saves."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradloom.tensor.autograd.graph import GradNode, Packing
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.core import Tensor
from gradloom.tensor.mode import mode

__all__ = ["Node", "save_on_cpu", "saved_tensors_hooks"]

Node = GradNode


class saved_tensors_hooks:
    """Inside, an op keeps `pack_hook(tensor)` for backward, which gets `unpack_hook` of that.

    The hooks do not apply inside a checkpoint or `vmap`. A compiled function runs deferred.
    """

    def __init__(
        self, pack_hook: Callable[[Tensor], Any], unpack_hook: Callable[[Any], Tensor]
    ) -> None:
        self.pack_hook, self.unpack_hook = pack_hook, unpack_hook
        self._outer: list[tuple[object, ...]] = []

    def __enter__(self) -> None:
        refuse_replay("a replay would not call the hooks of saved tensors")
        self._outer.append(mode.transforms)
        mode.transforms = *mode.transforms, Packing(self.pack_hook, self.unpack_hook)

    def __exit__(self, *exception: object) -> None:
        mode.transforms = self._outer.pop()


class save_on_cpu(saved_tensors_hooks):
    """Inside, what backward needs waits on the CPU. The arguments are hints."""

    def __init__(self, pin_memory: bool = False, device_type: str = "cuda") -> None:
        super().__init__(lambda x: (x.cpu(), x.device), lambda packed: packed[0].to(packed[1]))
