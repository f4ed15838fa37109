"""`Tensor`: a strided view of a shared cell, and its place in the autograd graph."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from math import prod
from typing import TYPE_CHECKING, Any, TypeVar

from gradloom.graph.device import Device
from gradloom.graph.dtypes import DType
from gradloom.graph.nodes import Buffer
from gradloom.graph.spec import Spec
from gradloom.tensor.mode import mode

if TYPE_CHECKING:
    from gradloom.tensor.autograd.graph import GradNode

Function = TypeVar("Function", bound=Callable[..., Any])


class Cell:
    """What aliasing tensors share. Cells may share a buffer in turn, until one of them writes."""

    __slots__ = ("buffer", "claim", "origin")

    def __init__(self, buffer: Buffer, origin: object = None) -> None:
        self.buffer, self.claim = buffer, buffer.claim
        # Marks the latest trace that made or met it. New tensors on it take the mark along, which
        # tells them from the trace's inputs.
        self.origin = origin

    def hold(self, buffer: Buffer) -> None:
        self.buffer, self.claim = buffer, buffer.claim


class Size(tuple[int, ...]):
    """A tensor's shape."""

    __slots__ = ()

    def numel(self) -> int:
        return prod(self)

    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Size(found) if isinstance(index, slice) else found

    def __add__(self, other: Any) -> Any:
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __repr__(self) -> str:
        return f"gradloom.Size({list(self)})"


class Tensor:
    """An array on a device, with PyTorch's methods. Make one with `gl.tensor`, `gl.zeros` ..."""

    __slots__ = (
        *("__dict__", "__weakref__", "_cell", "_spec", "_offset", "_origin"),
        *("_node", "_slot", "_grad", "_base", "_base_node"),
    )
    _cell: Cell
    _spec: Spec
    _offset: int
    _origin: object
    _grad: Tensor | None
    # Hidden from `typing.get_type_hints`, which could not find `GradNode`.
    if TYPE_CHECKING:
        # The gradient goes to output `_slot` of `_node`. Read both through `graph.node_of`.
        _node: GradNode | None
        _slot: int
        # For a view, the tensor that owns the history, and that history when `_node` was made.
        _base: Tensor | None
        _base_node: GradNode | None

    # So that NumPy leaves `array + tensor` to us.
    __array_priority__ = 1000
    __hash__ = object.__hash__

    @property
    def shape(self) -> Size:
        return Size(self._spec.shape)

    @property
    def dtype(self) -> DType:
        return self._spec.dtype

    @property
    def device(self) -> Device:
        return self._spec.device

    @property
    def ndim(self) -> int:
        return len(self._spec.shape)

    @property
    def nbytes(self) -> int:
        return self._spec.numel * self._spec.dtype.itemsize

    @property
    def is_cuda(self) -> bool:
        return self._spec.device.type == "cuda"

    @property
    def is_meta(self) -> bool:
        return self._spec.device.type == "meta"

    def dim(self) -> int:
        return len(self._spec.shape)

    def size(self, dim: int | None = None) -> Any:
        if dim is None:
            return Size(self._spec.shape)
        return self._spec.shape[axis_of("size", dim, self.ndim, scalars=False)]

    def stride(self, dim: int | None = None) -> Any:
        strides = self._spec.strides
        return strides if dim is None else strides[axis_of("stride", dim, self.ndim, scalars=False)]

    def storage_offset(self) -> int:
        if mode.trace is not None:
            mode.trace.pin(self)
        return self._offset

    def numel(self) -> int:
        return prod(self._spec.shape)

    nelement = numel

    def element_size(self) -> int:
        return self._spec.dtype.itemsize

    def is_contiguous(self) -> bool:
        return self._spec.is_contiguous

    def is_floating_point(self) -> bool:
        return self._spec.dtype.is_floating_point

    def __len__(self) -> int:
        if not self._spec.shape:
            raise TypeError("len: expected a tensor with at least one dimension, got a scalar")
        return self._spec.shape[0]

    if TYPE_CHECKING:
        # Each op attaches its own methods, with `method`.
        def __init__(self, *args: Any) -> None: ...
        def __getattr__(self, name: str) -> Any: ...
        def __setattr__(self, name: str, value: Any) -> None: ...
        def __iter__(self) -> Iterator[Tensor]: ...
        def __getitem__(self, index: Any) -> Tensor: ...
        def __setitem__(self, index: Any, value: Any) -> None: ...
        def __float__(self) -> float: ...
        def __int__(self) -> int: ...
        def __neg__(self) -> Tensor: ...
        def __eq__(self, other: Any) -> Any: ...
        def __add__(self, other: Any) -> Tensor: ...

        __invert__ = __abs__ = __neg__
        __ne__ = __eq__
        __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = __add__
        __floordiv__ = __mod__ = __pow__ = __rpow__ = __matmul__ = __add__
        __and__ = __or__ = __xor__ = __lt__ = __le__ = __gt__ = __ge__ = __add__


def wrap(cell: Cell, spec: Spec, offset: int = 0, kind: type[Tensor] = Tensor) -> Tensor:
    """A tensor with no history."""
    tensor = object.__new__(kind)
    tensor._cell, tensor._spec, tensor._offset = cell, spec, offset
    tensor._origin = cell.origin
    tensor._node = tensor._grad = tensor._base = None
    return tensor


def method(function: Function, *names: str) -> Function:
    """Make `function` a method of `Tensor`, under its own name unless `names` are given."""
    for name in names or (function.__name__,):
        setattr(Tensor, name, function)
    return function


def axis_of(op: str, dim: int, rank: int, scalars: bool = True) -> int:
    """`dim` counted from the front. With `scalars`, rank 0 accepts 0 and -1."""
    limit = rank or int(scalars)
    if not hasattr(dim, "__index__"):
        raise TypeError(f"{op}: expected an integer dimension, got {dim!r}")
    if not limit:
        raise IndexError(f"{op}: expected a tensor with at least one dimension, got a scalar")
    if not -limit <= dim < limit:
        raise IndexError(f"{op}: expected a dimension in [{-limit}, {limit - 1}], got {dim}")
    return int(dim) % limit


def kind_of(value: Any) -> str:
    """The name of its class, for a message. Another library's `Tensor` gets that library's too."""
    kind = type(value)
    is_namesake = kind.__name__ in ("Tensor", "Parameter") and not isinstance(value, Tensor)
    return f"{kind.__module__}.{kind.__name__}" if is_namesake else kind.__name__


def require_tensor(op: str, *values: Any) -> None:
    for value in values:
        if not isinstance(value, Tensor):
            raise TypeError(f"{op}: expected a Tensor, got {kind_of(value)}")


class DTypeError(RuntimeError, TypeError):
    """An operand's element type does not suit the operation."""
