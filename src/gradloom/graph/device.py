"""The name of a place where tensors live."""

from __future__ import annotations

from typing import Any, ClassVar

_TYPES = ("cpu", "webgpu", "vulkan", "metal", "dx12", "cuda")


class Device:
    """A device name such as `"cpu"` or `"cuda:1"`. Equal names give the same object."""

    _known: ClassVar[dict[tuple[str, int | None], Device]] = {}
    type: str
    index: int | None

    def __new__(cls, type: str | Device, index: int | None = None) -> Device:
        if isinstance(type, Device):
            return type if index is None else Device(type.type, index)
        name, colon, number = str(type).partition(":")
        name = "metal" if name == "mps" else name
        if name not in _TYPES or (colon and (index is not None or not number.isdecimal())):
            raise ValueError(
                f"device: expected one of {', '.join(_TYPES)}, with an optional ':index', "
                f"got {type!r}"
            )
        index = None if name == "cpu" else int(number) if colon else index
        device = super().__new__(cls)
        device.type, device.index = name, index
        return cls._known.setdefault((name, index), device)

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self.type, self.index)

    def __str__(self) -> str:
        return self.type if self.index is None else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        index = "" if self.index is None else f", index={self.index}"
        return f"device(type={self.type!r}{index})"


CPU = Device("cpu")
