"""The name of a place where tensors live."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, ClassVar

_TYPES = ("cpu", "webgpu", "vulkan", "metal", "dx12", "cuda", "meta")


class Device:
    """A device name such as `"cpu"` or `"cuda:1"`. Names of one device give the same object.

    `"cuda"` is `"cuda:0"`. `"auto"` is a real GPU if there is one, and otherwise the CPU.
    Tensors on `"meta"` have no elements, so ops on them work out only shapes and types.
    Inside `with device:`, this thread makes its new tensors and parameters there.
    """

    # Names that stand for another device, which is found when it is first asked for.
    _aliases: ClassVar[dict[str, Callable[[int], Device]]] = {}
    # Set by `tensor`, which keeps the default device.
    _enter: ClassVar[Callable[..., Device]]
    _exit: ClassVar[Callable[..., None]]
    _known: ClassVar[dict[tuple[str, int | None], Device]] = {}
    # What users are told, and what picks the backend. They differ for the target of an alias.
    type: str
    _kind: str
    index: int | None

    def __new__(cls, type: str | int | Device, index: int | None = None) -> Device:
        if isinstance(type, Device):
            return type if index is None else Device(type.type, index)
        if isinstance(type, int) and index is None:
            return Device("cuda", type)
        if type == "auto" and index is None:
            return cls._aliases["auto"](0)
        name, colon, number = str(type).partition(":")
        name = "metal" if name == "mps" else name
        if name not in _TYPES or (colon and (index is not None or not number.isdecimal())):
            raise ValueError(
                f"device: expected auto or one of {', '.join(_TYPES)}, with an optional ':index', "
                f"got {type!r}"
            )
        index = None if name in ("cpu", "meta") else int(number) if colon else index or 0
        if name in cls._aliases:
            return cls._aliases[name](index or 0)
        device = super().__new__(cls)
        device.type, device._kind, device.index = name, name, index
        return cls._known.setdefault((name, index), device)

    def __enter__(self) -> Device:
        return self._enter()

    def __exit__(self, *exception: object) -> None:
        self._exit()

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self.type, self.index)

    def __str__(self) -> str:
        return self.type if not self.index else f"{self.type}:{self.index}"

    def __repr__(self) -> str:
        index = "" if not self.index else f", index={self.index}"
        return f"device(type={self.type!r}{index})"


CPU, META = Device("cpu"), Device("meta")
