"""Softmax as a layer, where `dim` may be left out."""

from __future__ import annotations

import warnings

from gradloom.graph.dtypes import DType
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.ops.creation import empty_like, zeros_like
from gradloom.tensor.ops.layers.fused import require_floats

__all__ = ["gumbel_softmax", "log_softmax", "softmax", "softmin"]


def _chosen_dim(op: str, input: Tensor, dim: int | None, stacklevel: int) -> int:
    require_tensor(op, input)
    if dim is None:
        dim = 0 if input.ndim in (0, 1, 3) else 1
        warnings.warn(
            f"{op}: no dim was given, so it is taken to be {dim}", stacklevel=stacklevel + 1
        )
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


def gumbel_softmax(
    logits: Tensor, tau: float | Tensor = 1, hard: bool = False, eps: float = 1e-10, dim: int = -1
) -> Tensor:
    """`softmax((logits + Gumbel noise) / tau)`: a draw of a class that has a gradient.

    With `hard` the result is one-hot, and keeps the soft gradient. `eps` is not needed.
    """
    require_floats("gumbel_softmax", logits=logits)
    noise = -empty_like(logits, dtype=logits.dtype.compute).exponential_().log()
    soft = ((logits + noise) / tau).softmax(dim).to(logits.dtype)
    if not hard:
        return soft
    return zeros_like(soft).scatter(dim, soft.argmax(dim, True), 1.0) + (soft - soft.detach())
