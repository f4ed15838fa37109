"""Element types and how they combine."""

from functools import cached_property
from typing import Any, Literal

import numpy as np

Kind = Literal["bool", "int", "float", "complex"]
# From the narrowest. A value can be stored in a type of its own kind or of a later one.
KINDS = ("bool", "int", "float", "complex")


class DType:
    """An element type. There is one object per type, so compare with `is` or `==`."""

    def __init__(self, name: str, kind: Kind, itemsize: int, compute: Any = None) -> None:
        self.name = name
        self.kind = kind
        self.itemsize = itemsize
        self.is_floating_point, self.is_complex = kind == "float", kind == "complex"
        self.is_signed = kind != "bool" and not name.startswith("u")
        # Whether tensors of this type can have gradients.
        self.is_inexact = kind in ("float", "complex")
        # Narrow types are storage only: arithmetic on them happens in this type.
        self.compute: DType = compute or self

    def to_real(self) -> "DType":
        """The type of a complex number's parts. Any other type is itself."""
        return {complex64: float32, complex128: float64}.get(self, self)

    def to_complex(self) -> "DType":
        """The smallest complex type that holds this floating type."""
        if not self.is_inexact:
            raise RuntimeError(f"to_complex: expected a floating or complex type, got {self}")
        return complex128 if self.to_real() is float64 else complex64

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
int16 = DType("int16", "int", 2, int32)
int8 = DType("int8", "int", 1, int32)
uint8 = DType("uint8", "int", 1, int32)
bool_ = DType("bool", "bool", 1)
# No buffer or kernel has these types: such a tensor lies in a floating buffer, as pairs.
complex128 = DType("complex128", "complex", 16)
complex64 = DType("complex64", "complex", 8)

# Inside kernels only, for bit manipulation.
uint32 = DType("uint32", "int", 4)
# A buffer of this type has no memory: loading an element gives its own offset.
position = DType("position", "int", 8, int64)

TENSOR_TYPES = (
    *(float64, float32, float16, bfloat16, int64, int32, int16, int8, uint8, bool_),
    *(complex64, complex128),
)
_WIDENING = (
    *(bool_, uint8, int8, int16, int32, uint32, position, int64),
    *(float16, bfloat16, float32, float64, complex64, complex128),
)
# The pairs of which neither holds the other.
_MIXED = {(float16, bfloat16): float32, (uint8, int8): int16, (float64, complex64): complex128}
# The complex types that the program has used. While there is none, no op looks for one.
complex_types: set[DType] = set()
_BY_NAME = {dtype.name: dtype for dtype in _WIDENING}
_RANK = {dtype: rank for rank, dtype in enumerate(_WIDENING)}


def named(name: str) -> DType:
    return _BY_NAME[name]


def promote_types(a: DType, b: DType) -> DType:
    """The smallest type that holds both, by PyTorch's rules."""
    narrow, wide = (b, a) if _RANK[a] >= _RANK[b] else (a, b)
    return int64 if wide is position else _MIXED.get((narrow, wide), wide)


def can_cast(from_: DType, to: DType) -> bool:
    """Whether an in-place op may store a result of the type `from_` in a tensor of `to`."""
    return KINDS.index(from_.kind) <= KINDS.index(to.kind)


def extremes(dtype: DType) -> tuple[Any, Any]:
    """The values that nothing of this type is below and above."""
    if dtype.kind == "int":
        info = np.iinfo(dtype.numpy)
        return int(info.min), int(info.max)
    return (False, True) if dtype is bool_ else (-np.inf, np.inf)
