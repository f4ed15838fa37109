"""Copies from and to Python, NumPy and other libraries, and between types and devices."""

from __future__ import annotations

from typing import Any

import numpy as np

from gradloom.graph.device import CPU, Device
from gradloom.graph.dtypes import TENSOR_TYPES, DType, float32, float64
from gradloom.tensor.core import DTypeError, Tensor, method
from gradloom.tensor.dispatch import from_host, to_host
from gradloom.tensor.ops.writes import converted

__all__ = ["from_numpy", "tensor"]

_FROM_NUMPY = {dtype.numpy: dtype for dtype in TENSOR_TYPES}


def tensor(
    data: Any, *, dtype: DType | None = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    """A copy of an array or of nested lists. Python floats become float32 and integers int64."""
    if isinstance(data, Tensor):
        return data.detach().to(device=device, dtype=dtype, copy=True).requires_grad_(requires_grad)
    array = np.asarray(data)
    if dtype is None:
        dtype = _FROM_NUMPY.get(array.dtype)
        if dtype is None:
            raise DTypeError(f"tensor: no tensor type holds NumPy's {array.dtype}; pass dtype=")
        if dtype is float64 and not isinstance(data, np.ndarray | np.generic):
            dtype = float32
    result = from_host(array.astype(dtype.numpy, copy=False), dtype, Device(device or CPU))
    return result.requires_grad_() if requires_grad else result


def from_numpy(ndarray: np.ndarray) -> Tensor:
    return tensor(ndarray)


@method
def numpy(self: Tensor, *, force: bool = False) -> np.ndarray:
    return to_host("numpy()", self)


@method
def item(self: Tensor) -> Any:
    return to_host("item()", self).item()


@method
def to(self: Tensor, dtype: Any = None, device: Any = None, copy: bool = False) -> Tensor:
    dtype = dtype or self.dtype
    if dtype is self.dtype and not copy:
        return self
    return converted("to", self, self._spec.packed(dtype))
