"""PyTorch's older way to make and name tensors: `Tensor(2, 3)`, `FloatTensor`, `x.type()`."""

from __future__ import annotations

from typing import Any, overload

from gradloom.graph import dtypes
from gradloom.graph.dtypes import DType, float64, int64
from gradloom.graph.formats import strided
from gradloom.tensor.core import Size, Tensor, method, wrap
from gradloom.tensor.mode import mode
from gradloom.tensor.ops.conversion import checked_type, device_named, set_default_dtype
from gradloom.tensor.ops.creation import zeros
from gradloom.tensor.ops.devices import set_default_device
from gradloom.tensor.ops.exchange import tensor
from gradloom.tensor.ops.writes import batched_as

__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "DoubleTensor", "FloatTensor",
    "HalfTensor", "IntTensor", "LongTensor", "ShortTensor", "set_default_tensor_type",
]  # fmt: skip


def _constructed(dtype: DType, args: tuple[Any, ...], device: Any) -> Tensor:
    """From sizes or from data, as PyTorch's tensor classes take them."""
    if len(args) == 1 and not isinstance(args[0], int | Size) and hasattr(args[0], "__len__"):
        return tensor(args[0], dtype=dtype, device=device)
    return zeros(*args or (0,), dtype=dtype, device=device)


def _new(cls: type[Tensor], *args: Any, device: Any = None) -> Tensor:
    """Zeros of these sizes, or this data, in the default type. Prefer `gl.tensor`."""
    if len(args) == 1 and isinstance(data := args[0], Tensor):
        alias = data.view(data.shape)
        alias.__class__ = cls
        return alias
    plain = _constructed(mode.dtype, args, device)
    return wrap(plain._cell, plain._spec, 0, cls)


method(staticmethod(_new), "__new__")


@method
def new(self: Tensor, *args: Any, device: Any = None, size: Any = None) -> Tensor:
    """Zeros of these sizes, or this data, in this tensor's type and on its device."""
    if len(args) == 1 and isinstance(data := args[0], Tensor) and data.dtype is self.dtype:
        return data.view(data.shape)
    args = args if size is None else (Size(size),)
    return batched_as(_constructed(self.dtype, args, device_named(device, self.device)), self)


class TensorType(type):
    """The metaclass of `FloatTensor` and its kin, which are classes so that annotations work."""

    dtype: DType
    # Where its tensors are. None stands for anywhere, and makes them on the default device.
    device: Any = None
    layout = strided

    def __call__(cls, *args: Any, device: Any = None) -> Tensor:
        return _constructed(cls.dtype, args, cls.device if device is None else device)

    def __instancecheck__(cls, instance: Any) -> bool:
        if not (isinstance(instance, Tensor) and instance.dtype is cls.dtype):
            return False
        return cls.device is None or instance.device is device_named(cls.device)

    def __repr__(cls) -> str:
        return f"gradloom.{'cuda.' * (cls.device == 'cuda')}{cls.__name__}"


def tensor_type(name: str, dtype: DType, device: Any = None) -> TensorType:
    doc = f"Makes {dtype.name} tensors when called, and recognises them for `isinstance`."
    return TensorType(f"{name}Tensor", (), {"dtype": dtype, "device": device, "__doc__": doc})


DoubleTensor = tensor_type("Double", float64)
FloatTensor = tensor_type("Float", dtypes.float32)
HalfTensor = tensor_type("Half", dtypes.float16)
BFloat16Tensor = tensor_type("BFloat16", dtypes.bfloat16)
LongTensor = tensor_type("Long", int64)
IntTensor = tensor_type("Int", dtypes.int32)
ShortTensor = tensor_type("Short", dtypes.int16)
CharTensor = tensor_type("Char", dtypes.int8)
ByteTensor = tensor_type("Byte", dtypes.uint8)
BoolTensor = tensor_type("Bool", dtypes.bool_)
TENSOR_CLASSES = {
    each.dtype: each
    for each in (
        *(DoubleTensor, FloatTensor, HalfTensor, BFloat16Tensor),
        *(LongTensor, IntTensor, ShortTensor, CharTensor, ByteTensor, BoolTensor),
        tensor_type("ComplexFloat", dtypes.complex64),
        tensor_type("ComplexDouble", dtypes.complex128),
    )
}


def _type_and_device(op: str, kind: Any) -> tuple[DType, Any]:
    """Of a dtype, a class such as `FloatTensor`, or a name such as "torch.cuda.FloatTensor"."""
    if isinstance(kind, TensorType):
        return kind.dtype, kind.device
    if kind is Tensor:
        return mode.dtype, None
    if not isinstance(kind, str):
        return checked_type(op, kind), None
    *path, name = kind.split(".")
    for each in TENSOR_CLASSES.values():
        if each.__name__ == name and path[1:] in ([], ["cuda"]):
            return each.dtype, "cuda" if path[1:] else each.device
    raise ValueError(f"{op}: expected a name such as 'torch.FloatTensor', got {kind!r}")


def set_default_tensor_type(t: Any) -> None:
    """`set_default_dtype`, from a class such as `gl.DoubleTensor` or its name."""
    dtype, device = _type_and_device("set_default_tensor_type", t)
    set_default_dtype(dtype)
    if device is not None:
        set_default_device(device)


@overload
def _type(self: Tensor, dtype: None = None, non_blocking: bool = False) -> str: ...
@overload
def _type(self: Tensor, dtype: DType | type | str, non_blocking: bool = False) -> Tensor: ...
def _type(self: Tensor, dtype: Any = None, non_blocking: bool = False) -> Any:
    """This tensor in `dtype`, which may be a name, or without one the name of its type."""
    if dtype is None:
        kind = TENSOR_CLASSES[self.dtype]
        is_elsewhere = kind.device is not None and self.is_cuda
        return repr(kind).replace(".", ".cuda.") if is_elsewhere else repr(kind)
    dtype, device = _type_and_device("type", dtype)
    return self.to(device=device, dtype=dtype)


# A subclass's `__torch_function__` goes by the name.
_type.__name__ = "type"
method(_type, "type")
