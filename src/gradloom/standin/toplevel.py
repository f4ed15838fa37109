"""The names in `torch` itself that gradloom has no use for."""

from __future__ import annotations

import re
from importlib import import_module
from types import ModuleType
from typing import Any

import gradloom as gl
from gradloom.standin import accelerator, finder
from gradloom.standin.storage import UntypedStorage
from gradloom.tensor.ops.conversion import device_named


class TorchVersion(str):
    """Compares by its numbers, with a string or a tuple."""

    __hash__ = str.__hash__

    @staticmethod
    def _numbers(version: Any) -> list[int]:
        text = ".".join(map(str, version)) if isinstance(version, tuple) else str(version)
        release = re.split(r"[^\d.]", text)[0]
        return [*map(int, re.findall(r"\d+", release)), 0, 0, 0][:3]

    def __eq__(self, other: object) -> bool:
        return self._numbers(self) == self._numbers(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __lt__(self, other: Any) -> bool:
        return self._numbers(self) < self._numbers(other)

    def __le__(self, other: Any) -> bool:
        return self._numbers(self) <= self._numbers(other)

    def __gt__(self, other: Any) -> bool:
        return not self <= other

    def __ge__(self, other: Any) -> bool:
        return not self < other


def check(condition: Any, message: Any = None, error: type[Exception] = RuntimeError) -> None:
    if not condition:
        raise error(message() if callable(message) else message or "Expected cond to be True")


def get_device_module(device: Any = None) -> ModuleType:
    where = accelerator.chosen() if device is None else device_named(device)
    return import_module(f"torch.{where.type}")


_hints = {"deterministic": False, "warn_only": False, "interop_threads": 1}


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Every op is deterministic anyway. The setting is only kept for whoever asks."""
    _hints.update(deterministic=mode, warn_only=warn_only)


_DEBUG_MODES: dict[Any, int] = {"default": 0, "warn": 1, "error": 2}


def set_deterministic_debug_mode(debug_mode: int | str) -> None:
    if (level := _DEBUG_MODES.get(debug_mode, debug_mode)) not in _DEBUG_MODES.values():
        raise RuntimeError(
            f"set_deterministic_debug_mode: expected one of {_DEBUG_MODES}, got {debug_mode!r}"
        )
    use_deterministic_algorithms(level != 0, warn_only=level == 1)


VERSION_TYPE = {"TorchVersion": TorchVersion}
VERSION = {
    "__version__": TorchVersion(finder.VERSION),
    **dict.fromkeys(("cuda", "hip", "rocm", "xpu")),
    "debug": False,
    "git_version": "",
}
NAMES = {
    "__version__": VERSION["__version__"],
    "_check": check,
    "_check_with": lambda error, condition, message=None: check(condition, message, error),
    "_check_tensor_all": lambda condition, message=None: check(condition.all(), message),
    "_check_tensor_all_with": lambda error, c, message=None: check(c.all(), message, error),
    "_check_is_size": lambda size, message=None, **limits: check(size >= 0, message),
    "range": lambda start, end, step=1, **options: gl.arange(
        start, end + step / 2, step, **options
    ),
    "sym_int": int,
    "sym_float": float,
    "sym_max": max,
    "sym_min": min,
    "sym_not": lambda value: not value,
    "get_device_module": get_device_module,
    "use_deterministic_algorithms": use_deterministic_algorithms,
    "are_deterministic_algorithms_enabled": lambda: _hints["deterministic"],
    "is_deterministic_algorithms_warn_only_enabled": lambda: _hints["warn_only"],
    "set_deterministic_debug_mode": set_deterministic_debug_mode,
    "get_deterministic_debug_mode": lambda: _hints["deterministic"] * (2 - _hints["warn_only"]),
    "legacy_contiguous_format": gl.contiguous_format,
    "dsmm": gl.spmm,
    "is_storage": lambda obj: isinstance(obj, UntypedStorage),
    "set_num_interop_threads": lambda threads: _hints.update(interop_threads=threads),
    "get_num_interop_threads": lambda: _hints["interop_threads"],
    "set_flush_denormal": lambda mode: False,
    "cond": lambda pred, true_fn, false_fn, operands=(): (true_fn if pred else false_fn)(*operands),
    "OutOfMemoryError": MemoryError,
    "Event": accelerator.Event,
    "Stream": accelerator.Stream,
}
TYPES = {
    "_int": int,
    "_float": float,
    "_bool": bool,
    "_str": str,
    "Number": int | float | bool,
    "_device": gl.device,
    "_dtype": gl.dtype,
    "_layout": gl.layout,
    "Tensor": gl.Tensor,
    "_size": gl.Size | list[int] | tuple[int, ...],
    "Device": gl.device | str | int | None,
}
