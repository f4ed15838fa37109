"""Norms of vectors and matrices."""

from __future__ import annotations

from math import inf
from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import Tensor, axis_of, require_tensor
from gradloom.tensor.ops.arithmetic import where
from gradloom.tensor.ops.linalg.routine import require_matrices
from gradloom.tensor.ops.linalg.solving import inv_ex
from gradloom.tensor.ops.linalg.spectra import svdvals
from gradloom.tensor.ops.reductions import Dims, reduced_axes


def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """`sum(|x| ** ord) ** (1 / ord)` over `dim`."""
    require_tensor("linalg.vector_norm", x)
    return x.norm(ord, dim, keepdim, dtype=dtype)


def matrix_norm(
    input: Tensor,
    ord: Any = "fro",
    dim: Any = (-2, -1),
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The norm "fro" or "nuc", or the largest column sum (1), row sum (inf) or singular value (2).

    A negative `ord` takes the smallest.
    """
    require_tensor(op := "linalg.matrix_norm", input)
    if input.ndim < 2 or len(axes := [axis_of(op, n, input.ndim) for n in dim]) != 2:
        raise ShapeError(f"{op}: expected two dimensions, got {dim} of shape {list(input.shape)}")
    x = (input if dtype is None else input.to(dtype)).movedim(axes, (-2, -1))
    if ord == "fro":
        size = x.norm(2, (-2, -1))
    elif ord == "nuc":
        size = svdvals(x).sum(-1)
    elif ord in (1, -1, 2, -2, inf, -inf):
        sizes = svdvals(x) if abs(ord) == 2 else x.norm(1, -2 if abs(ord) == 1 else -1)
        size = sizes.amin(-1) if ord < 0 else sizes.amax(-1) if sizes.shape[-1] else sizes.sum(-1)
    else:
        raise ShapeError(f"{op}: expected 'fro', 'nuc', 1, 2, inf or their negatives, got {ord!r}")
    return size.unsqueeze(min(axes)).unsqueeze(max(axes)) if keepdim else size


def norm(
    input: Tensor,
    ord: Any = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """`vector_norm` over one dimension or `matrix_norm` over two; by default, of all elements."""
    require_tensor("linalg.norm", input)
    if ord in (None, "fro") or (ord != "nuc" and len(reduced_axes("norm", dim, input.ndim)) < 2):
        return input.norm(ord, dim, keepdim, dtype=dtype)
    dims = range(input.ndim) if dim is None else (dim,) if isinstance(dim, int) else dim
    return matrix_norm(input, ord, tuple(dims), keepdim, dtype=dtype)


def cond(A: Tensor, p: Any = None) -> Tensor:
    """The condition number: the norm of `A` times that of its inverse, by default with `p=2`."""
    require_matrices("linalg.cond", A, square=p not in (None, 2, -2))
    if p in (None, 2, -2):
        if not (values := svdvals(A)).shape[-1]:
            return values.sum(-1)
        return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    inverse, status = inv_ex(A)
    inverse = where(status[..., None, None] == 0, inverse, 0)
    return where(status == 0, matrix_norm(A, p) * matrix_norm(inverse, p), inf)
