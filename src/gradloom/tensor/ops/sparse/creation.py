"""Making sparse tensors, and what a dense tensor answers when it is taken for one."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradloom.graph import formats
from gradloom.graph.dtypes import DType, int64
from gradloom.graph.formats import sparse_coo, sparse_csr
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import DTypeError, Tensor, method, require_tensor
from gradloom.tensor.mode import mode
from gradloom.tensor.ops.exchange import as_tensor
from gradloom.tensor.ops.gathering import counting
from gradloom.tensor.ops.joining import stack
from gradloom.tensor.ops.logic import refuse_any
from gradloom.tensor.ops.lookup import check_range
from gradloom.tensor.ops.sorting import searchsorted
from gradloom.tensor.ops.sparse.algebra import HANDLERS, SparseTensor
from gradloom.tensor.ops.views import integers

__all__ = ["sparse_coo_tensor", "sparse_csr_tensor", "spmm"]


def _as_values(values: Any, dtype: DType | None, device: Any) -> Tensor:
    values = as_tensor(values, dtype=dtype, device=device)
    return values if mode.grad_enabled else values.detach()


def _as_indices(op: str, indices: Any, values: Tensor) -> Tensor:
    indices = as_tensor(indices, device=values.device)
    if indices.dtype.kind == "bool":
        raise DTypeError(f"{op}: expected integer indices, got {indices.dtype}")
    return indices.detach().to(int64)


def _checked(op: str, indices: Tensor, values: Tensor, size: Any) -> tuple[int, ...]:
    """The shape, once every coordinate is known to lie within it."""
    if indices.ndim != 2 or not len(indices) or indices.shape[1:] != values.shape[:1]:
        raise ShapeError(
            f"{op}: expected indices of [dimensions, count] and as many values, "
            f"got shapes {list(indices.shape)} and {list(values.shape)}"
        )
    if size is None:
        ends = (indices.amax(1) + 1).tolist() if len(values) else [0] * len(indices)
        size = (*ends, *values.shape[1:])
    shape = integers(op, [size])
    if len(shape) < len(indices) or shape[len(indices) :] != values.shape[1:] or min(shape) < 0:
        raise ShapeError(
            f"{op}: expected a size of {len(indices)} dimensions and then "
            f"{list(values.shape[1:])}, got {list(shape)}"
        )
    for row, limit in zip(indices, shape):
        check_range(op, row, 0, limit)
    return shape


def sparse_coo_tensor(
    indices: Any = None,
    values: Any = None,
    size: Sequence[int] | None = None,
    *,
    dtype: DType | None = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    check_invariants: bool | None = None,
    is_coalesced: bool | None = None,
) -> Tensor:
    """A sparse tensor with `values[n]` at the coordinates `indices[:, n]`. Repeats add up.

    With only a size, it stores nothing. Coordinates are always checked against the size.
    """
    if values is None:
        size = indices if size is None else size
        indices, values = [[]] * len(size), []
    values = _as_values(values, dtype, device)
    values = values if values.ndim else values.unsqueeze(0)
    indices = _as_indices(op := "sparse_coo_tensor", indices, values)
    shape = _checked(op, indices, values, size)
    made = SparseTensor(indices, values, shape, bool(is_coalesced), sparse_coo)
    return made.requires_grad_() if requires_grad else made


def sparse_csr_tensor(
    crow_indices: Any,
    col_indices: Any,
    values: Any,
    size: Sequence[int] | None = None,
    *,
    dtype: DType | None = None,
    device: Any = None,
    requires_grad: bool = False,
    pin_memory: bool = False,
    check_invariants: bool | None = None,
) -> Tensor:
    """A sparse matrix whose row `n` has the values from `crow_indices[n]` to the next row's."""
    op, values = "sparse_csr_tensor", _as_values(values, dtype, device)
    starts, columns = (_as_indices(op, x, values) for x in (crow_indices, col_indices))
    if (starts.ndim, values.ndim) != (1, 1) or columns.shape != values.shape or not len(starts):
        raise ShapeError(
            f"{op}: expected one matrix, with a column for each value, got shapes "
            f"{list(starts.shape)}, {list(columns.shape)} and {list(values.shape)}"
        )
    if size is None:
        size = len(starts) - 1, int(columns.max()) + 1 if len(columns) else 0
    if size[0] != len(starts) - 1:
        raise ShapeError(f"{op}: expected {size[0] + 1} crow_indices, got {len(starts)}")
    faults = (starts.diff() < 0).any() | (starts[0] != 0) | (starts[-1] != len(values))
    refuse_any(
        op,
        faults,
        ValueError,
        f"{op}: expected crow_indices that rise from 0 to the count of values",
    )
    indices = stack([searchsorted(starts, counting(values, len(values)), right=True) - 1, columns])
    made = SparseTensor(indices, values, _checked(op, indices, values, size), False, sparse_csr)
    return made.requires_grad_() if requires_grad else made


def spmm(input: Tensor, mat2: Tensor) -> Tensor:
    """As `mm`, which takes sparse matrices too."""
    require_tensor("spmm", input, mat2)
    return input.mm(mat2)


@method
def to_sparse(
    self: Tensor, sparse_dim: int | None = None, *, layout: formats.layout | None = None
) -> Tensor:
    """The elements that are not 0, with coordinates for the first `sparse_dim` dimensions."""
    if layout not in (None, sparse_coo, sparse_csr):
        raise ValueError(f"to_sparse: expected sparse_coo or sparse_csr as layout, got {layout}")
    if isinstance(self, SparseTensor):
        return self._in_layout(layout or sparse_coo)
    if not 0 < (count := self.ndim if sparse_dim is None else sparse_dim) <= self.ndim:
        raise ShapeError(
            f"to_sparse: expected from 1 to {self.ndim} sparse dimensions, got {count}"
        )
    indices = (self != 0).unsqueeze(-1).flatten(count).any(-1).nonzero().T.contiguous()
    made = SparseTensor(indices, self[tuple(indices)], self.shape, True, sparse_coo)
    return made._in_layout(layout or sparse_coo)


HANDLERS["to_sparse"] = to_sparse


@method
def to_sparse_coo(self: Tensor) -> Tensor:
    """As `to_sparse`."""
    return to_sparse(self)


@method
def to_sparse_csr(self: Tensor) -> Tensor:
    """The elements of a matrix that are not 0, row by row."""
    return to_sparse(self, layout=sparse_csr)


@method
def to_dense(
    self: Tensor, dtype: DType | None = None, *, masked_grad: bool | None = None
) -> Tensor:
    """Every element of a sparse tensor, or this tensor if it is dense already."""
    return self.to(dtype)


@method
def sparse_mask(self: Tensor, mask: Tensor) -> Tensor:
    """This tensor's elements at the coordinates of the sparse `mask`."""
    return HANDLERS["sparse_mask"](self, mask)


@method
def sparse_dim(self: Tensor) -> int:
    """How many leading dimensions have coordinates: none, in a dense tensor."""
    return 0


@method
def dense_dim(self: Tensor) -> int:
    """How many dimensions have no coordinates."""
    return self.ndim


def _is_sparse(self: Tensor) -> bool:
    """Whether the layout is `sparse_coo`."""
    return False


def _is_sparse_csr(self: Tensor) -> bool:
    """Whether the layout is `sparse_csr`."""
    return False


method(property(_is_sparse), "is_sparse")
method(property(_is_sparse_csr), "is_sparse_csr")
