"""Questions about a tensor that read none of its elements, hints, and assertions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradloom.graph.spec import ShapeError, memory_order
from gradloom.tensor.core import Tensor, method
from gradloom.tensor.ops.logic import refuse_any

__all__ = ["get_device", "is_nonzero", "is_same_size", "is_signed", "typename"]


def _device_flag(name: str, holds: Callable[[str], bool]) -> None:
    def flag(self: Tensor) -> bool:
        return holds(str(self._spec.device).partition(":")[0])

    method(property(flag, doc=f'Whether the device is "{name}".'), f"is_{name}")


for _name in ("cpu", "ipu", "maia", "mtia", "vulkan", "xla", "xpu"):
    _device_flag(_name, _name.__eq__)
_device_flag("mps", "metal".__eq__)


def _never(self: Tensor) -> bool:
    """False: there are no tensors of this kind."""
    return False


def _itemsize(self: Tensor) -> int:
    """The bytes that one element takes."""
    return self._spec.dtype.itemsize


method(property(_never), "is_mkldnn", "is_nested", "is_quantized")
method(_never, "is_distributed", "is_pinned", "is_shared")
method(property(_itemsize), "itemsize")


@method
def get_device(input: Tensor) -> int:
    """The number of the GPU that holds `input`, or -1."""
    return -1 if input.device.type in ("cpu", "meta") else input.device.index or 0


@method
def is_signed(input: Tensor) -> bool:
    """Whether the type has negative numbers."""
    return input.dtype.is_signed


@method
def is_same_size(input: Tensor, other: Tensor) -> bool:
    """Whether the shapes are equal."""
    return input._spec.shape == other._spec.shape


@method
def is_nonzero(input: Tensor) -> bool:
    """`bool(input)`."""
    return bool(input)


@method
def dim_order(self: Tensor) -> tuple[int, ...]:
    """The dimensions as they lie in memory, outermost first."""
    return tuple(range(self.ndim)) if self.is_contiguous() else memory_order(self._spec.strides)


@method
def share_memory_(self: Tensor) -> Tensor:
    """A hint: threads share every tensor already. Another process gets a copy."""
    return self


@method
def record_stream(self: Tensor, stream: Any) -> None:
    """A hint, which changes nothing: a device runs its work in order."""


def typename(obj: Any) -> str:
    """The name of a tensor's type, or the full name of any other object or its class."""
    if isinstance(obj, Tensor):
        return obj.type()
    named = obj if hasattr(obj, "__qualname__") else type(obj)
    module = getattr(named, "__module__", None)
    return named.__qualname__ if module in (None, "builtins") else f"{module}.{named.__qualname__}"


def _assert(condition: Any, message: str) -> None:
    """`assert condition, message`."""
    if not condition:
        raise AssertionError(message)


def _assert_async(input: Tensor, assert_msg: str = "expected a true value, got 0") -> None:
    """Raise if the only element is 0. The check runs on the device, so it compiles."""
    if input.numel() != 1:
        raise ShapeError(f"_assert_async: expected one element, got shape {list(input.shape)}")
    refuse_any("assert", input == 0, RuntimeError, assert_msg.replace("{", "{{").replace("}", "}}"))
