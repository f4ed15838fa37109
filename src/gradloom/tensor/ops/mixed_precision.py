"""Running matrix work in half precision."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable
from typing import Any, Self

from gradloom.graph.device import Device
from gradloom.graph.dtypes import DType, bfloat16, float16, float32, float64
from gradloom.tensor.compile.trace import guard, refuse_replay
from gradloom.tensor.core import DTypeError, Tensor
from gradloom.tensor.mode import mode, switched
from gradloom.tensor.transforms.pytree import leaves, rebuilt

__all__ = [
    "autocast",
    "get_autocast_cpu_dtype",
    "get_autocast_dtype",
    "get_autocast_gpu_dtype",
    "is_autocast_cpu_enabled",
    "is_autocast_enabled",
    "set_autocast_dtype",
    "set_autocast_enabled",
]

Function = Callable[..., Any]
# `mode.autocast`: the type of matrix work or, where they differ, the CPU's and the GPUs'.
Casts = Any


class _Defaults(threading.local):
    types = bfloat16, float16


_defaults = _Defaults()


def _place(device_type: Any) -> int:
    return str(device_type) != "cpu"


def autocast_type(device_type: Any) -> DType | None:
    """The type of matrix work on that kind of device, if `autocast` has set one."""
    casts: Casts = mode.autocast
    return casts[_place(device_type)] if type(casts) is tuple else casts


def _casts(device_type: Any, dtype: DType | None) -> Casts:
    """The present ones, with `dtype` for that kind of device."""
    casts = [autocast_type("cpu"), autocast_type("cuda")]
    casts[_place(device_type)] = dtype
    return dtype if autocast._covers_all_devices or casts[0] is casts[1] else tuple(casts)


def _require_half(op: str, dtype: Any) -> None:
    if dtype not in (float16, bfloat16, float32):
        raise DTypeError(f"{op}: expected float16, bfloat16 or float32, got {dtype}")


class autocast:
    """Inside, matrix products, convolutions, attention and recurrent layers run in `dtype`.

    Parameters and their gradients keep their own type, and losses are float32. The default `dtype`
    is bfloat16 for `"cpu"` and float16 for a GPU. A context manager and a decorator.
    """

    # Without this, "cpu" switches only the CPU, and any other name only the GPUs.
    _covers_all_devices = True

    def __init__(
        self,
        device_type: str,
        dtype: DType | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        if enabled:
            Device(device_type)
            _require_half("autocast", dtype or float32)
        self.device, self._dtype, self._enabled = device_type, dtype, enabled
        self._outer: list[Casts] = []

    @property
    def fast_dtype(self) -> DType:
        return self._dtype or get_autocast_dtype(self.device)

    def _chosen(self) -> Casts:
        return _casts(self.device, self.fast_dtype if self._enabled else None)

    def __enter__(self) -> Self:
        self._outer.append(mode.autocast)
        mode.autocast = self._chosen()
        return self

    def __exit__(self, *exception: object) -> None:
        mode.autocast = self._outer.pop()

    def __call__(self, function: Function) -> Function:
        @functools.wraps(function)
        def call(*args: Any, **kwargs: Any) -> Any:
            with switched(autocast=self._chosen()):
                return function(*args, **kwargs)

        return call


def is_autocast_enabled(device_type: str | None = None) -> bool:
    """Whether `autocast` applies to that kind of device, by default a GPU."""
    return autocast_type(device_type) is not None


def get_autocast_dtype(device_type: str) -> DType:
    """The type that `autocast` has chosen for that kind of device, or would choose."""
    guard(_defaults, "the default type of autocast", lambda defaults: defaults.types)
    return autocast_type(device_type) or _defaults.types[_place(device_type)]


def set_autocast_enabled(device_type: Any, enabled: bool | None = None) -> None:
    """Switch `autocast` without a block. A bool alone stands for a GPU."""
    if enabled is None:
        device_type, enabled = "cuda", device_type
    mode.autocast = _casts(device_type, get_autocast_dtype(device_type) if enabled else None)


def set_autocast_dtype(device_type: str, dtype: DType) -> None:
    """Set this thread's default type for `autocast`, and the present one if it is on."""
    _require_half("set_autocast_dtype", dtype)
    refuse_replay("a replay would not set the type of autocast; set it outside")
    cpu, gpu = _defaults.types
    _defaults.types = (cpu, dtype) if _place(device_type) else (dtype, gpu)
    if is_autocast_enabled(device_type):
        mode.autocast = _casts(device_type, dtype)


def is_autocast_cpu_enabled() -> bool:
    """`is_autocast_enabled("cpu")`."""
    return is_autocast_enabled("cpu")


def get_autocast_cpu_dtype() -> DType:
    """`get_autocast_dtype("cpu")`."""
    return get_autocast_dtype("cpu")


def get_autocast_gpu_dtype() -> DType:
    """`get_autocast_dtype("cuda")`."""
    return get_autocast_dtype("cuda")


def is_autocast_available(device_type: str) -> bool:
    """Whether `autocast` takes this kind of device."""
    try:
        return Device(device_type).type != "meta"
    except (ValueError, RuntimeError):
        return False


def custom_fwd(
    fwd: Function | None = None, *, device_type: str = "cuda", cast_inputs: DType | None = None
) -> Any:
    """Decorates the `forward` of an `autograd.Function`, to go with `custom_bwd`.

    With `cast_inputs`, a call under `autocast` gets its floats in that type, and runs without it.
    """
    if fwd is None:
        return functools.partial(custom_fwd, device_type=device_type, cast_inputs=cast_inputs)

    def cast(x: Any) -> Any:
        is_float = isinstance(x, Tensor) and x.is_floating_point() and x.dtype is not float64
        return x.to(cast_inputs) if is_float and is_autocast_enabled(x.device.type) else x

    @functools.wraps(fwd)
    def call(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        ctx._autocast = mode.autocast
        if cast_inputs is not None and is_autocast_enabled(device_type):
            args, kwargs = rebuilt((args, kwargs), map(cast, leaves((args, kwargs))))
            ctx._autocast = _casts(device_type, None)
        with switched(autocast=ctx._autocast):
            return fwd(ctx, *args, **kwargs)

    return call


def custom_bwd(bwd: Function | None = None, *, device_type: str = "cuda") -> Any:
    """Decorates the `backward` of an `autograd.Function`, to run under its forward's `autocast`."""
    if bwd is None:
        return custom_bwd

    @functools.wraps(bwd)
    def call(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        with switched(autocast=ctx._autocast):
            return bwd(ctx, *args, **kwargs)

    return call
