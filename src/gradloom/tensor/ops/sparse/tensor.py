"""The sparse tensor itself: its parts, its conversions, and how calls reach its own ops."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from math import prod
from typing import Any, NoReturn, TypeVar

from gradloom.graph.dtypes import int64
from gradloom.graph.formats import layout, sparse_coo, sparse_csr
from gradloom.graph.spec import ShapeError
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.core import Tensor, wrap
from gradloom.tensor.dispatch import empty
from gradloom.tensor.ops.gathering import counting
from gradloom.tensor.ops.joining import stack
from gradloom.tensor.ops.sorting import searchsorted
from gradloom.tensor.overriding import plain_torch_function

Function = TypeVar("Function", bound=Callable[..., Any])
# By the name of a function or a method: what runs when an operand is sparse.
HANDLERS: dict[str, Callable[..., Any]] = {}
# These read only the shape, the type and the device.
_FACTS = {
    *("get_device", "is_complex", "is_floating_point", "is_signed", "ndimension", "nelement"),
    *("new_empty", "new_full", "new_ones", "new_tensor", "new_zeros", "numel", "result_type"),
}


def handles(*names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        HANDLERS.update(dict.fromkeys(names, function))
        return function

    return register


def unsupported(op: str, what: str = "a sparse tensor") -> NotImplementedError:
    return NotImplementedError(f"{op}: expected a dense tensor, got {what}; call to_dense()")


class _NoOffset(int):
    """Every op uses its operands' offsets, so one that knows only dense tensors ends up here."""

    def _refuse(self, *_: Any) -> NoReturn:
        raise unsupported("this operation")

    __bool__ = __add__ = __radd__ = __mul__ = __rmul__ = _refuse


def flat_places(indices: Tensor, sizes: Sequence[int]) -> Tensor:
    """Each column of coordinates as one number, in row-major order."""
    if prod(sizes) >= 1 << 63:
        raise ShapeError(f"sparse: expected fewer than 2**63 places, got shape {list(sizes)}")
    places = indices.new_zeros(indices.shape[1])
    for row, size in zip(indices, sizes):
        places = places * size + row
    return places


def summed_into(count: int, places: Tensor, values: Tensor) -> Tensor:
    return values.new_zeros((count, *values.shape[1:])).index_add(0, places, values)


class SparseTensor(Tensor):
    """A value for each column of coordinates. Repeated coordinates add up.

    The CSR layout has the same parts, in the order of the rows. Gradients flow through the values.
    """

    _coordinates: Tensor
    _entries: Tensor
    _layout: layout
    # Whether the coordinates are known to be sorted and distinct.
    _is_merged: bool

    def __new__(
        cls, indices: Tensor, values: Tensor, shape: Sequence[int], merged: bool, kind: layout
    ) -> SparseTensor:
        nothing = empty(values._spec.like(()))
        spec = nothing._spec.viewed(tuple(shape), (0,) * len(shape))
        self: Any = wrap(nothing._cell, spec, _NoOffset(), cls)
        # Aliases of its own, because `copy_` points them at other elements.
        self._coordinates = indices.detach()
        self._entries = values if values.requires_grad else values.detach()
        self._is_merged, self._layout = merged, kind
        return self

    def __init__(self, *parts: Any, **options: Any) -> None:
        pass

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        if (name := func.__name__) in _FACTS:
            return plain_torch_function(func, types, args, kwargs)
        own = vars(SparseTensor).get(name) if args and isinstance(args[0], cls) else None
        if (handler := own or HANDLERS.get(name)) is None or "out" in (kwargs or ()):
            raise unsupported(name)
        return handler(*args, **kwargs or {})

    def _with(self, values: Tensor) -> SparseTensor:
        """Other values at the same coordinates."""
        indices = self._coordinates.to(values.device)
        return SparseTensor(indices, values, self.shape, self._is_merged, self._layout)

    def _in_layout(self, kind: layout) -> SparseTensor:
        return self.to_sparse_csr() if kind is sparse_csr else self.to_sparse_coo()

    def _require(self, op: str, kind: layout) -> None:
        if self._layout is not kind:
            raise RuntimeError(f"{op}: expected the layout {kind}, got {self._layout}")

    layout = property(lambda self: self._layout)
    is_sparse = property(lambda self: self._layout is sparse_coo)
    is_sparse_csr = property(lambda self: self._layout is sparse_csr)
    is_leaf = property(lambda self: self._entries.is_leaf)
    grad_fn = property(lambda self: self._entries.grad_fn)
    T = mT = property(lambda self: self.t())

    def sparse_dim(self) -> int:
        """How many leading dimensions have coordinates."""
        return len(self._coordinates)

    def dense_dim(self) -> int:
        """How many dimensions each value has."""
        return self._entries.ndim - 1

    def _nnz(self) -> int:
        return len(self._entries)

    def _indices(self) -> Tensor:
        return self._coordinates.detach()

    def _values(self) -> Tensor:
        return self._entries.detach()

    def _coalesced_(self, coalesced: bool) -> SparseTensor:
        self._is_merged = coalesced
        return self

    def is_coalesced(self) -> bool:
        """Whether the coordinates are known to be sorted and distinct."""
        return self._is_merged or self._nnz() < 2

    def _require_coalesced(self, op: str) -> None:
        if self._layout is sparse_coo and not self.is_coalesced():
            raise RuntimeError(f"{op}: expected a coalesced tensor; call coalesce() first")

    def indices(self) -> Tensor:
        """The coordinates, as `[sparse_dim, count]`."""
        self._require("indices", sparse_coo)
        self._require_coalesced("indices")
        return self._indices()

    def values(self) -> Tensor:
        """The stored values, with their history."""
        self._require_coalesced("values")
        return self._entries.view(self._entries.shape)

    def crow_indices(self) -> Tensor:
        """Where each row's values start, and where the last one's end."""
        self._require("crow_indices", sparse_csr)
        return searchsorted(self._coordinates[0], counting(self._entries, self.shape[0] + 1))

    def col_indices(self) -> Tensor:
        """The column of each value."""
        self._require("col_indices", sparse_csr)
        return self._indices()[1]

    def coalesce(self) -> SparseTensor:
        """With its coordinates sorted, and the values of repeated ones added up."""
        if self.is_coalesced():
            return self
        sizes = self.shape[: self.sparse_dim()]
        places, slots = flat_places(self._coordinates, sizes).unique(return_inverse=True)
        indices = stack([places // prod(sizes[n + 1 :]) % size for n, size in enumerate(sizes)])
        values = summed_into(len(places), slots, self._entries)
        return SparseTensor(indices, values, self.shape, True, self._layout)

    def to_dense(self, dtype: Any = None, *, masked_grad: bool | None = None) -> Tensor:
        """Every element, with zeros where none is stored."""
        if masked_grad is False:
            raise NotImplementedError(
                "to_dense: only stored values have gradients; got masked_grad=False"
            )
        sizes = self.shape[: self.sparse_dim()]
        total = summed_into(prod(sizes), flat_places(self._coordinates, sizes), self._entries)
        return total.view(self.shape).to(dtype)

    def to_sparse_coo(self) -> SparseTensor:
        if self._layout is sparse_coo:
            return self
        return SparseTensor(
            self._coordinates, self._entries, self.shape, self._is_merged, sparse_coo
        ).coalesce()

    def to_sparse_csr(self) -> SparseTensor:
        if self._layout is sparse_csr:
            return self
        if (self.ndim, self.dense_dim()) != (2, 0):
            raise ShapeError(f"to_sparse_csr: expected one matrix, got shape {list(self.shape)}")
        merged = self.coalesce()
        return SparseTensor(merged._coordinates, merged._entries, self.shape, True, sparse_csr)

    def detach(self) -> SparseTensor:
        alias = self._with(self._entries.detach())
        if not self.requires_grad:
            alias._coordinates, alias._entries = self._coordinates, self._entries
        return alias

    def clone(self, *, memory_format: Any = None) -> SparseTensor:
        indices, values = self._coordinates.clone(), self._entries.clone()
        return SparseTensor(indices, values, self.shape, self._is_merged, self._layout)

    def copy_(self, src: Any, non_blocking: bool = False) -> SparseTensor:
        if not isinstance(src, SparseTensor) or src.shape != self.shape:
            raise ShapeError(f"copy_: expected a sparse tensor of shape {list(self.shape)}")
        if self.requires_grad or src.requires_grad:
            raise unsupported("copy_", "a sparse one that requires grad")
        refuse_replay("copy_ changes which elements a sparse tensor stores; do it outside")
        merged = src.coalesce()
        self._coordinates.data = merged._coordinates.to(self.device, int64, copy=True)
        self._entries.data = merged._entries.to(self.device, self.dtype, copy=True)
        return self._coalesced_(True)

    def requires_grad_(self, requires_grad: bool = True) -> SparseTensor:
        if requires_grad and not self.requires_grad:
            # Or `.grad` would count a repeated coordinate's gradient once for each of its values.
            merged = self.coalesce()
            self._coordinates, self._entries = merged._indices(), merged._values()
            self._is_merged = True
        self._entries.requires_grad_(requires_grad)
        return self

    requires_grad = property(lambda self: self._entries.requires_grad, requires_grad_)  # type: ignore[arg-type]

    @property
    def data(self) -> Tensor:
        """This tensor without its history."""
        return self.detach()

    @data.setter
    def data(self, new: Tensor) -> None:
        if not isinstance(new, SparseTensor):
            raise TypeError("data: expected a sparse tensor, got a dense one")
        refuse_replay("this replaces what a sparse tensor stores; do it outside")
        is_tracked = self.requires_grad
        self._cell, self._spec, self._layout = new._cell, new._spec, new._layout
        self._coordinates, self._entries = new._indices(), new._values()
        self._coalesced_(new._is_merged).requires_grad_(is_tracked)

    @property
    def grad(self) -> Tensor | None:
        """The gradient of the stored values, at their coordinates."""
        return None if self._entries.grad is None else self._with(self._entries.grad)

    @grad.setter
    def grad(self, grad: Tensor | None) -> None:
        if grad is not None:
            raise unsupported("grad")
        self._entries.grad = None

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        parts = self._coordinates, self._entries, tuple(self.shape), self._is_merged, self._layout
        return SparseTensor, parts

    def __copy__(self) -> SparseTensor:
        return self._with(self._entries)

    def __deepcopy__(self, memo: dict[int, Any]) -> SparseTensor:
        return SparseTensor(*copy.deepcopy(self.__reduce_ex__(None)[1], memo))

    def __repr__(self) -> str:
        parts: dict[str, Any] = {"indices": self._coordinates}
        if self.is_sparse_csr:
            parts = {"crow_indices": self.crow_indices(), "col_indices": self.col_indices()}
        lines = [
            f"{name}={x!r}".replace("\n", "\n" + " " * (len(name) + 8))
            for name, x in (*parts.items(), ("values", self._entries))
        ]
        facts = f"size={tuple(self.shape)}, nnz={self._nnz()}, layout={self._layout}"
        return "tensor(" + ",\n       ".join([*lines, facts]) + ")"

    def __format__(self, format_spec: str) -> str:
        return format(repr(self), format_spec)
