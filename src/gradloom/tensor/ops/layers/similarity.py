"""Unit vectors, and the angles and distances between vectors."""

from __future__ import annotations

import numpy as np

from gradloom.graph.dtypes import int64, promote_types
from gradloom.graph.spec import ShapeError, broadcast_shapes
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.dispatch import from_host
from gradloom.tensor.ops.lookup import take_rows
from gradloom.tensor.ops.reductions import Dims

__all__ = ["cosine_similarity", "normalize", "pairwise_distance", "pdist"]


def normalize(
    input: Tensor, p: float = 2.0, dim: Dims = 1, eps: float = 1e-12, out: Tensor | None = None
) -> Tensor:
    """`input / max(norm(input, p, dim), eps)`, computed in at least float32."""
    require_tensor("normalize", input)
    wide = input.to(input.dtype.compute)
    unit = (wide / wide.norm(p, dim, True).clamp_min(eps)).to(input.dtype)
    return unit if out is None else out.copy_(unit)


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """`dot(x1, x2) / (max(|x1|, eps) * max(|x2|, eps))` along `dim` of the broadcast inputs."""
    require_tensor("cosine_similarity", x1, x2)
    shape = broadcast_shapes("cosine_similarity", [x1._spec.shape, x2._spec.shape])
    dtype = promote_types(x1.dtype, x2.dtype)
    a, b = (normalize(x.to(dtype.compute).expand(shape), 2, dim, eps) for x in (x1, x2))
    return (a * b).sum(dim).to(dtype)


def pairwise_distance(
    x1: Tensor, x2: Tensor, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False
) -> Tensor:
    """`norm(x1 - x2 + eps, p)` along the last dimension."""
    require_tensor("pairwise_distance", x1, x2)
    return (x1 - x2 + eps).norm(p, -1, keepdim)


def pdist(input: Tensor, p: float = 2.0) -> Tensor:
    """The `p`-norm distances between rows `i < j` of a matrix, in row-major order."""
    require_tensor("pdist", input)
    if input.ndim != 2 or p < 0:
        raise ShapeError(
            f"pdist: expected a matrix and a p of at least 0, got {list(input.shape)} and {p}"
        )
    pairs = from_host(np.array(np.triu_indices(len(input), 1), np.int64), int64, input.device)
    first, second = take_rows("pdist", input.to(input.dtype.compute), pairs)
    return (first - second).norm(p, 1).to(input.dtype)
