"""Softmax as a layer, where `dim` may be left out."""

from __future__ import annotations

import warnings

from gradloom.graph.dtypes import DType
from gradloom.tensor.core import Tensor, require_tensor

__all__ = ["log_softmax", "softmax", "softmin"]


def _chosen_dim(op: str, input: Tensor, dim: int | None, stacklevel: int) -> int:
    require_tensor(op, input)
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1
        warnings.warn(f"{op}: no dim was given, so it is taken to be {dim}", stacklevel=stacklevel)
    return dim


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None
) -> Tensor:
    """`exp(input) / exp(input).sum(dim)`, without overflow."""
    dim = _chosen_dim("softmax", input, dim, _stacklevel)
    return input.softmax(dim, dtype)


def softmin(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None
) -> Tensor:
    """`softmax(-input)`."""
    dim = _chosen_dim("softmin", input, dim, _stacklevel)
    return (-input).softmax(dim, dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: DType | None = None
) -> Tensor:
    """`input - log(exp(input).sum(dim))`, without overflow."""
    dim = _chosen_dim("log_softmax", input, dim, _stacklevel)
    return input.log_softmax(dim, dtype)
