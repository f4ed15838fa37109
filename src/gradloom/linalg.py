"""Norms, under the names of `torch.linalg`."""

from __future__ import annotations

from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.ops.reductions import Dims, reduced_axes

__all__ = ["norm", "vector_norm"]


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


def norm(
    input: Tensor,
    ord: Any = None,
    dim: Dims = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """A vector norm over one dimension, or the Frobenius norm over more."""
    require_tensor("linalg.norm", input)
    if ord not in (None, "fro") and len(reduced_axes("linalg.norm", dim, input.ndim)) != 1:
        raise ShapeError(
            f"linalg.norm: expected one dimension for ord={ord!r}, since the only matrix norm "
            f"offered is 'fro', got dim={dim} of shape {list(input.shape)}"
        )
    return input.norm(ord, dim, keepdim, dtype=dtype)
