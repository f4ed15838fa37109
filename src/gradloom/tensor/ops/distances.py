"""Differences between neighbours, and distances between points."""

from __future__ import annotations

from gradloom.graph.dtypes import bool_
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import Tensor, axis_of, method, require_tensor
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.limits import check_count

__all__ = ["cdist", "diff", "dist"]


@method
def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """`out[i] = x[i + 1] - x[i]` along `dim`, `n` times, for `x = [prepend, input, append]`."""
    require_tensor("diff", input)
    axis = axis_of("diff", dim, input.ndim, scalars=False)
    if n < 0:
        raise ValueError(f"diff: expected an order of at least 0, got {n}")
    if n == 0:
        return input.clone()
    parts = [part for part in (prepend, input, append) if part is not None]
    x = cat(parts, axis) if len(parts) > 1 else input
    check_count("diff", "differences", order := min(n, x.shape[axis]))
    for _ in range(order):
        later, earlier = (x.narrow(axis, start, x.shape[axis] - 1) for start in (1, 0))
        x = later ^ earlier if x.dtype is bool_ else later - earlier
    return x


@method
def dist(input: Tensor, other: Tensor, p: float = 2) -> Tensor:
    """`norm(input - other, p)`."""
    require_tensor("dist", input, other)
    return (input - other).norm(p)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str | None = None) -> Tensor:
    """The `p`-norm distances [..., m, n] between the rows of [..., m, d] and of [..., n, d].

    It forms every difference, which is exact for close points and takes m * n * d of memory.
    `compute_mode` is a hint.
    """
    require_tensor("cdist", x1, x2)
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise ShapeError(
            f"cdist: expected [..., m, d] and [..., n, d], "
            f"got {list(x1.shape)} and {list(x2.shape)}"
        )
    if p < 0:
        raise ValueError(f"cdist: expected a p of at least 0, got {p}")
    return (x1.unsqueeze(-2) - x2.unsqueeze(-3)).norm(p, -1)
