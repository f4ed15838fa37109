"""Element types and how they combine."""

from functools import cached_property
from typing import Any, Literal

import numpy as np


class DType:
    """An element type. There is one object per type, so compare with `is` or `==`."""

    def __init__(
        self, name: str, kind: Literal["bool", "int", "float"], itemsize: int, compute: Any = None
    ) -> None:
        self.name = name
        self.kind = kind
        self.itemsize = itemsize
        self.is_floating_point = kind == "float"
        # Narrow types are storage only: arithmetic on them happens in this type.
        self.compute: DType = compute or self

    @cached_property
    def numpy(self) -> np.dtype[Any]:
        if self is bfloat16:
            # Only now, because this import takes longer than all of gradloom's.
            import ml_dtypes

            return np.dtype(ml_dtypes.bfloat16)
        return np.dtype("int64" if self is position else self.name)

    def __repr__(self) -> str:
        return f"gradloom.{self.name}"

    def __reduce__(self) -> tuple[Any, ...]:
        return named, (self.name,)


float64 = DType("float64", "float", 8)
float32 = DType("float32", "float", 4)
float16 = DType("float16", "float", 2, float32)
bfloat16 = DType("bfloat16", "float", 2, float32)
int64 = DType("int64", "int", 8)
int32 = DType("int32", "int", 4)
uint8 = DType("uint8", "int", 1, int32)
bool_ = DType("bool", "bool", 1)

# Inside kernels only, for bit manipulation.
uint32 = DType("uint32", "int", 4)
# A buffer of this type has no memory: loading an element gives its own offset.
position = DType("position", "int", 8, int64)

TENSOR_TYPES = (float64, float32, float16, bfloat16, int64, int32, uint8, bool_)
_WIDENING = (bool_, uint8, int32, uint32, position, int64, float16, bfloat16, float32, float64)
_BY_NAME = {dtype.name: dtype for dtype in _WIDENING}
_RANK = {dtype: rank for rank, dtype in enumerate(_WIDENING)}


def named(name: str) -> DType:
    return _BY_NAME[name]


def promote_types(a: DType, b: DType) -> DType:
    """The smallest type that holds both, by PyTorch's rules."""
    if {a, b} == {float16, bfloat16}:
        return float32
    widest = a if _RANK[a] >= _RANK[b] else b
    return int64 if widest is position else widest


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The values that nothing of this type is below and above."""
    if dtype.kind == "int":
        info = np.iinfo(dtype.numpy)
        return int(info.min), int(info.max)
    return (False, True) if dtype is bool_ else (-np.inf, np.inf)
