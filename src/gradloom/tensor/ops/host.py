"""Work that NumPy does: LAPACK and FFTs. A GPU's operands visit the host, which is counted."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gradloom.backends import backends
from gradloom.graph.device import CPU, META, Device
from gradloom.graph.spec import Spec, dense
from gradloom.tensor.core import Tensor
from gradloom.tensor.dispatch import host_call, transferred


@dataclass(frozen=True)
class _Call:
    """Equal calls share a plan."""

    function: Callable[..., Sequence[Any]]
    options: tuple[Any, ...]
    input_count: int
    device: Device

    def __call__(self, *arrays: np.ndarray) -> None:
        if self.device is not CPU:
            backends[self.device].counters.host_fallbacks += 1
        inputs, outputs = arrays[: self.input_count], arrays[self.input_count :]
        with np.errstate(all="ignore"):
            for output, result in zip(outputs, self.function(*inputs, *self.options), strict=True):
                output[...] = result


def on_host(
    label: str,
    function: Callable[..., Sequence[Any]],
    inputs: Sequence[Tensor],
    specs: Sequence[Spec],
    *options: Any,
) -> list[Tensor]:
    """The arrays that `function(*arrays, *options)` returns, as tensors without history.

    They have the shapes and types of `specs`. The function leaves its arguments as they are, and
    the options are hashable. A replay calls it again.
    """
    device = inputs[0].device
    if other := next((x.device for x in inputs if x.device is not device), None):
        raise RuntimeError(f"{label}: expected tensors on one device, got {device} and {other}")
    host = META if device is META else CPU

    def moved(x: Tensor, to: Device) -> Tensor:
        return x if x.device is to else transferred(label, x, to)

    staged = [moved(x.detach().contiguous(), host) for x in inputs]
    results = [dense(host, spec.dtype, spec.shape) for spec in specs]
    call = _Call(function, options, len(inputs), device)
    return [moved(y, device) for y in host_call(label, call, staged, results)]
