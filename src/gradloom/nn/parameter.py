"""Tensors that a module registers when they are assigned to it."""

from __future__ import annotations

from operator import index
from typing import Any, Self

from gradloom.graph.dtypes import DType
from gradloom.graph.spec import dense
from gradloom.tensor.core import Tensor, require_tensor, wrap
from gradloom.tensor.dispatch import cell_of, empty
from gradloom.tensor.ops.conversion import device_named, get_default_dtype
from gradloom.tensor.ops.sparse.tensor import SparseTensor
from gradloom.tensor.overriding import plain_torch_function

__all__ = ["Buffer", "Parameter"]


class Parameter(Tensor):
    """A leaf that a `Module` trains. It shares the elements of `data`."""

    __slots__ = ()
    __torch_function__ = plain_torch_function

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        if data is None:
            data = empty(dense(device_named(None), get_default_dtype(), (0,)))
        require_tensor("Parameter", data)
        if isinstance(data, SparseTensor):
            return _SparseParameter(data, requires_grad)
        parameter = wrap(cell_of(data), data._spec, data._offset, cls)
        return parameter.requires_grad_(requires_grad)  # type: ignore[return-value]

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        pass

    def __deepcopy__(self, memo: dict[int, Any]) -> Parameter:
        copy = Parameter.__new__(type(self), self.detach().clone(), self.requires_grad)
        return marked_like(copy, self)

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


class _SparseParameter(SparseTensor, Parameter):  # type: ignore[misc]
    """How some programs make a graph's matrix part of a module. No optimizer steps it."""

    def __new__(cls, data: SparseTensor, requires_grad: bool = True) -> Any:
        parts = data._indices(), data._values(), data.shape, data._is_merged, data.layout
        return SparseTensor.__new__(cls, *parts).requires_grad_(requires_grad)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return Parameter, (self.detach(), self.requires_grad)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return Parameter(self.detach().clone(), self.requires_grad)


class _BufferKind(type):
    def __instancecheck__(cls, instance: object) -> bool:
        is_marked = isinstance(instance, Tensor) and hasattr(instance, "_is_buffer")
        return (cls is Buffer and is_marked) or super().__instancecheck__(instance)


class Buffer(Tensor, metaclass=_BufferKind):
    """An alias of `data` that becomes a buffer when it is assigned to a `Module`."""

    __slots__ = ()
    __torch_function__ = plain_torch_function

    def __new__(cls, data: Tensor | None = None, *, persistent: bool = True) -> Any:
        if data is None:
            data = empty(dense(device_named(None), get_default_dtype(), (0,)))
        require_tensor("Buffer", data)
        buffer = data.detach().requires_grad_(data.requires_grad)
        vars(buffer).update(_is_buffer=True, persistent=persistent)
        return buffer


def shard_of(tensor: Tensor) -> Any:
    """The `parallel.shard.Shard` that says which part of a larger parameter this is, or None."""
    return vars(tensor).get("_shard")


def marked_like(parameter: Parameter, model: Tensor) -> Parameter:
    """`parameter`, which takes the place of `model`, as the same shard."""
    return parameter if (shard := shard_of(model)) is None else shard.mark(parameter)


def refuse_shard(op: str, tensor: Tensor) -> None:
    if shard_of(tensor) is not None:
        raise NotImplementedError(f"{op}: expected a whole parameter, got one rank's shard")


def new_parameter(
    layer: str, shape: tuple[int, ...], device: Any, dtype: DType | None
) -> Parameter:
    """An uninitialised parameter, from a layer's sizes and its `device` and `dtype` arguments."""
    if not all(hasattr(size, "__index__") for size in shape):
        raise TypeError(f"{layer}: expected integer sizes, got {list(shape)}")
    if any(size < 0 for size in shape):
        raise ValueError(f"{layer}: expected sizes of at least 0, got {list(shape)}")
    spec = dense(device_named(device), dtype or get_default_dtype(), tuple(map(index, shape)))
    return Parameter(empty(spec))
