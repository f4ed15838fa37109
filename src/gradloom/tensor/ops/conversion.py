"""Moves between types and devices, and facts about types."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import numpy as np

from gradloom.graph import dtypes
from gradloom.graph.device import CPU, Device
from gradloom.graph.dtypes import TENSOR_TYPES, DType, can_cast, promote_types
from gradloom.graph.formats import (
    channels_last,
    channels_last_3d,
    contiguous_format,
    laid_out,
    layout,
    memory_format,
    preserve_format,
    sparse_coo,
    sparse_csr,
    strided,
)
from gradloom.tensor.core import DTypeError, Tensor, method, require_tensor
from gradloom.tensor.dispatch import transferred
from gradloom.tensor.mode import mode
from gradloom.tensor.ops.pointwise import as_number, change_default_type, common_type
from gradloom.tensor.ops.writes import converted, retyping
from gradloom.tensor.primitive import Grads, LinearOp, Needs

__all__ = [
    "can_cast", "channels_last", "channels_last_3d", "contiguous_format", "finfo",
    "get_default_dtype", "iinfo", "is_complex", "is_floating_point", "is_signed", "layout",
    "memory_format", "numel", "preserve_format", "promote_types", "result_type",
    "set_default_dtype", "sparse_coo", "sparse_csr", "strided",
]  # fmt: skip

_PYTHON_TYPES = {
    bool: dtypes.bool_,
    int: dtypes.int64,
    float: dtypes.float64,
    complex: dtypes.complex128,
}
_TYPES: Any = DType, type
is_floating_point, numel = Tensor.is_floating_point, Tensor.numel


def checked_type(op: str, dtype: Any) -> DType:
    """`dtype` as a tensor type. Python's `bool`, `int` and `float` name the widest of a kind."""
    if isinstance(dtype, DType) and dtype in TENSOR_TYPES:
        if dtype.is_complex:
            dtypes.complex_types.add(dtype)
        return dtype
    if isinstance(dtype, type) and dtype in _PYTHON_TYPES:
        return checked_type(op, _PYTHON_TYPES[dtype])
    raise DTypeError(f"{op}: expected a dtype such as gl.float32, got {dtype!r}")


def device_named(device: Any, default: Device | None = None) -> Device:
    """The device that a `device=` argument means. A bare number is a CUDA device."""
    if device is None:
        return default or mode.device
    return Device("cuda", device) if isinstance(device, int) else Device(device)


def device_and_type(
    targets: Iterable[Any], device: Any = None, dtype: Any = None
) -> tuple[Device | None, Any]:
    """What the arguments of `Module.to` ask for."""
    for target in targets:
        if isinstance(target, Tensor):
            device, dtype = target.device, target.dtype
        elif isinstance(target, DType):
            dtype = target
        elif target is not None and not isinstance(target, bool):
            device = target
    return None if device is None else Device(device), dtype


class _Transfer(LinearOp):
    label = "to"

    def __init__(self, source: Device, destination: Device) -> None:
        self.source, self.destination = source, destination

    def forward(self, x: Tensor) -> Tensor:
        return transferred(self.label, x, self.destination)

    def vjp(self, grad: Tensor, needs: Needs) -> Grads:
        return [_Transfer(self.destination, self.source).apply(grad)]

    def batch(self, x: Tensor) -> Tensor:
        return self.run(x.contiguous())


@method
def to(
    self: Tensor,
    *targets: Any,
    device: Any = None,
    dtype: DType | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: memory_format | None = None,
    other: Tensor | None = None,
) -> Tensor:
    """This tensor in another type, on another device, or with both as another tensor has them.

    It is the same object if nothing changes, unless `copy` is set.
    """
    flags = []
    for target in targets if other is None else (other,):
        if isinstance(target, _TYPES):
            dtype = target
        elif isinstance(target, Tensor):
            device, dtype = target.device, target.dtype
        elif isinstance(target, bool):
            flags.append(target)
        elif target is not None:
            device = target
    copy = copy or flags[1:] == [True]
    spec = self._spec
    dtype = spec.dtype if dtype is None else checked_type("to", dtype)
    if device is not None and (device := device_named(device)) is not spec.device:
        # The GPU may lack float64, and would send it back to be converted.
        source = (
            to(self, dtype)
            if spec.device is CPU and spec.dtype.to_real() is dtypes.float64
            else self
        )
        return to(_Transfer(spec.device, device).apply(source), dtype, memory_format=memory_format)
    if memory_format not in (None, preserve_format):
        wanted = laid_out("to", spec, memory_format)
        if wanted.strides != spec.strides:
            return converted("to", self, wanted.packed(dtype))
    if dtype is not spec.dtype:
        return retyping(spec, dtype).apply(self)
    return converted("to", self, spec.packed()) if copy else self


def _converter(name: str, dtype: DType) -> None:
    def convert(self: Tensor, *, memory_format: memory_format | None = None) -> Tensor:
        if self._spec.dtype is dtype and memory_format is None:
            return self
        return to(self, dtype, memory_format=memory_format)

    convert.__name__, convert.__doc__ = name, f"This tensor as {dtype.name}."
    method(convert)


for _name, _dtype in zip(
    (
        "double",
        "float",
        "half",
        "bfloat16",
        "long",
        "int",
        "short",
        "char",
        "byte",
        "bool",
        "cfloat",
        "cdouble",
    ),
    TENSOR_TYPES,
):
    _converter(_name, _dtype)


@method
def type_as(self: Tensor, other: Tensor) -> Tensor:
    """This tensor in the type of `other`, and on its device."""
    return to(self, other)


@method
def cpu(self: Tensor, memory_format: memory_format | None = None) -> Tensor:
    """A copy in the host's memory, or this tensor if it is there already."""
    return to(self, CPU, memory_format=memory_format)


@method
def cuda(
    self: Tensor,
    device: Any = None,
    non_blocking: bool = False,
    memory_format: memory_format | None = None,
) -> Tensor:
    """A copy on a CUDA device, or this tensor if it is there already."""
    return to(self, device="cuda" if device is None else device, memory_format=memory_format)


@method
def pin_memory(self: Tensor, device: Any = None) -> Tensor:
    """A hint, which changes nothing."""
    return self


@method
def is_complex(input: Tensor) -> bool:
    """Whether the type is complex64 or complex128."""
    require_tensor("is_complex", input)
    return input._spec.dtype.is_complex


@method
def is_signed(input: Tensor) -> bool:
    """Whether the type has negative values."""
    require_tensor("is_signed", input)
    return input._spec.dtype.is_signed


def _layout(self: Tensor) -> layout:
    """Which elements are stored: `gl.strided` means all of them."""
    return strided


method(property(_layout), "layout")


def get_default_dtype() -> DType:
    """The type of new floating tensors and of Python floats. It starts as float32."""
    return mode.dtype


def set_default_dtype(d: DType) -> None:
    """Set the type of new floating tensors and of Python floats, in every thread."""
    if not (isinstance(d, DType) and d.is_floating_point):
        raise DTypeError(f"set_default_dtype: expected a floating type, got {d!r}")
    if mode.trace is not None:
        mode.trace.refuse("a replay would not set the default type; set it outside")
    change_default_type(d)


def result_type(tensor: Any, other: Any) -> DType:
    """The type of `tensor + other`."""
    operands = (tensor, other)
    return common_type(
        [x._spec if isinstance(x, Tensor) else type(as_number("result_type", x)) for x in operands]
    )


def _bfloat16_info() -> Any:
    import ml_dtypes

    return ml_dtypes.finfo(ml_dtypes.bfloat16)


class finfo:
    """The limits of a floating type."""

    def __init__(self, type: DType | None = None) -> None:
        if not (dtype := checked_type("finfo", type or mode.dtype).to_real()).is_floating_point:
            raise DTypeError(f"finfo: expected a floating type, got {dtype}; use iinfo")
        info = np.finfo(dtype.numpy) if dtype is not dtypes.bfloat16 else _bfloat16_info()
        self.dtype, self.bits, self.eps = dtype.name, info.bits, float(info.eps)
        self.min, self.max = float(info.min), float(info.max)
        self.tiny = self.smallest_normal = float(info.smallest_normal)
        self.resolution = 10.0**-info.precision

    def __repr__(self) -> str:
        return f"finfo({', '.join(f'{name}={value}' for name, value in vars(self).items())})"


class iinfo:
    """The limits of an integer type."""

    def __init__(self, type: DType) -> None:
        if (dtype := checked_type("iinfo", type)).kind != "int":
            raise DTypeError(f"iinfo: expected an integer type, got {dtype}")
        self.dtype, self.bits = dtype.name, 8 * dtype.itemsize
        self.min, self.max = dtypes.extremes(dtype)

    def __repr__(self) -> str:
        return f"iinfo(min={self.min}, max={self.max}, dtype={self.dtype})"
