"""`Tensor`: a strided view of a shared cell, and its place in the autograd graph."""

from __future__ import annotations

from collections.abc import Callable
from math import prod
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeVar, overload

from gradloom.graph.device import Device
from gradloom.graph.dtypes import DType
from gradloom.graph.formats import (
    channels_last,
    contiguous_format,
    laid_out,
    memory_format,
    preserve_format,
)
from gradloom.graph.nodes import Buffer
from gradloom.graph.spec import Spec
from gradloom.tensor.mode import mode
from gradloom.tensor.signatures import TensorMethods

if TYPE_CHECKING:
    from gradloom.tensor.autograd.graph import GradNode

Member = TypeVar("Member", bound=Callable[..., Any] | property)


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

    @overload
    def __getitem__(self, index: SupportsIndex) -> int: ...
    @overload
    def __getitem__(self, index: slice) -> Size: ...
    def __getitem__(self, index: Any) -> Any:
        found = super().__getitem__(index)
        return Size(found) if isinstance(index, slice) else found

    def __add__(self, other: Any) -> Any:
        return Size((*self, *other)) if isinstance(other, tuple) else NotImplemented

    def __radd__(self, other: Any) -> Any:
        return Size((*other, *self)) if isinstance(other, tuple) else NotImplemented

    def __mul__(self, count: SupportsIndex) -> Size:
        return Size(super().__mul__(count))

    __rmul__ = __mul__

    def __repr__(self) -> str:
        return f"gradloom.Size({list(self)})"


# Each op attaches its own methods, with `method`. The base class shows them to type checkers.
class Tensor(TensorMethods):
    """An array on a device, with PyTorch's methods. Make one with `gl.tensor`, `gl.zeros` ..."""

    __slots__ = (
        *("__dict__", "__weakref__", "_cell", "_spec", "_offset", "_origin"),
        *("_node", "_slot", "_grad", "_base", "_base_node", "_frozen_leaf", "_retained_by"),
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
        # Set only on some: the node of a leaf while it is frozen, and the hooks of `retain_grad`.
        _frozen_leaf: GradNode
        _retained_by: dict[Any, Any]

        __torch_function__: Any
        _over_pairs: Any

    # So that NumPy leaves `array + tensor` to us.
    __array_priority__ = 1000
    __hash__ = object.__hash__

    @property
    def shape(self) -> Size:
        """The size of each dimension, as a tuple."""
        return Size(self._spec.shape)

    @property
    def dtype(self) -> DType:
        """The type of the elements, such as `gl.float32`."""
        return self._spec.dtype

    @property
    def device(self) -> Device:
        """Where the elements are kept, and where ops on them run."""
        return self._spec.device

    @property
    def ndim(self) -> int:
        """The number of dimensions: 0 for a scalar."""
        return len(self._spec.shape)

    @property
    def nbytes(self) -> int:
        """`numel() * element_size()`, even if a view repeats its elements."""
        return self._spec.numel * self._spec.dtype.itemsize

    @property
    def is_cuda(self) -> bool:
        """Whether the device is "cuda". It is False on a WebGPU device."""
        return self._spec.device.type == "cuda"

    @property
    def is_meta(self) -> bool:
        """Whether the device is "meta", where a tensor has a shape but no values."""
        return self._spec.device.type == "meta"

    def dim(self) -> int:
        """The number of dimensions, as `ndim`."""
        return len(self._spec.shape)

    @overload
    def size(self, dim: None = None) -> Size: ...
    @overload
    def size(self, dim: int) -> int: ...
    def size(self, dim: int | None = None) -> Any:
        """The shape or, with `dim`, the size of that dimension."""
        if dim is None:
            return Size(self._spec.shape)
        return self._spec.shape[axis_of("size", dim, self.ndim, scalars=False)]

    @overload
    def stride(self, dim: None = None) -> tuple[int, ...]: ...
    @overload
    def stride(self, dim: int) -> int: ...
    def stride(self, dim: int | None = None) -> Any:
        """How many elements apart neighbours lie in memory, along each dimension or `dim`."""
        strides = self._spec.strides
        return strides if dim is None else strides[axis_of("stride", dim, self.ndim, scalars=False)]

    def storage_offset(self) -> int:
        """How many elements into its memory this view starts."""
        if mode.trace is not None:
            mode.trace.pin(self)
        return self._offset

    def numel(self) -> int:
        """The number of elements: the product of the shape."""
        return prod(self._spec.shape)

    def element_size(self) -> int:
        """The bytes that one element takes."""
        return self._spec.dtype.itemsize

    def is_contiguous(self, memory_format: memory_format = contiguous_format) -> bool:
        """Whether the elements lie in row-major order or in `memory_format`, with no gaps."""
        spec = self._spec
        if memory_format in (contiguous_format, preserve_format):
            return spec.is_contiguous
        if len(spec.shape) != (4 if memory_format is channels_last else 5):
            return False
        wanted = laid_out("is_contiguous", spec, memory_format).strides
        return all(a == b or size == 1 for a, b, size in zip(spec.strides, wanted, spec.shape))

    def is_floating_point(self) -> bool:
        """Whether the type is float16, bfloat16, float32 or float64."""
        return self._spec.dtype.is_floating_point

    def __len__(self) -> int:
        if not self._spec.shape:
            raise TypeError("len: expected a tensor with at least one dimension, got a scalar")
        return self._spec.shape[0]


def wrap(cell: Cell, spec: Spec, offset: int = 0, kind: type[Tensor] = Tensor) -> Tensor:
    """A tensor with no history."""
    tensor = object.__new__(kind)
    tensor._cell, tensor._spec, tensor._offset = cell, spec, offset
    tensor._origin = cell.origin
    tensor._node = tensor._grad = tensor._base = None
    return tensor


def method(member: Member, *names: str) -> Member:
    """Attach a function or a property to `Tensor`, under its own name unless `names` are given."""
    # That module is built on this one.
    from gradloom.tensor.subclasses import attach

    for name in names or (member.__name__,):  # type: ignore[union-attr]
        attach(name, member)
    return member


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
