"""Running matrix work in half precision."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, Self

from gradloom.graph.device import CPU, Device
from gradloom.graph.dtypes import DType, bfloat16, float16, float32
from gradloom.tensor.core import DTypeError
from gradloom.tensor.mode import mode, switched

__all__ = ["autocast", "is_autocast_enabled"]


class autocast:
    """Inside, matrix products, convolutions, attention and recurrent layers run in `dtype`.

    Parameters and their gradients keep their own type, and losses are float32. The default `dtype`
    is bfloat16 for `"cpu"` and float16 for a GPU. A context manager and a decorator.
    """

    def __init__(
        self,
        device_type: str,
        dtype: DType | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        default = bfloat16 if Device(device_type) is CPU else float16
        if enabled and dtype not in (None, float16, bfloat16, float32):
            raise DTypeError(f"autocast: expected float16, bfloat16 or float32, got {dtype}")
        self._dtype, self._default, self._enabled = dtype, default, enabled
        self._outer: list[DType | None] = []

    def _chosen(self) -> DType | None:
        return (self._dtype or mode.autocast or self._default) if self._enabled else None

    def __enter__(self) -> Self:
        self._outer.append(mode.autocast)
        mode.autocast = self._chosen()
        return self

    def __exit__(self, *exception: object) -> None:
        mode.autocast = self._outer.pop()

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with switched(autocast=self._chosen()):
                return function(*args, **kwargs)

        return call


def is_autocast_enabled(device_type: str | None = None) -> bool:
    return mode.autocast is not None
