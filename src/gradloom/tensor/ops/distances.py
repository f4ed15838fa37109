"""Differences between neighbours, and distances between points."""

from __future__ import annotations

from math import inf

from gradloom.graph.device import CPU
from gradloom.graph.dtypes import bool_, float32, float64
from gradloom.graph.expr import Expr
from gradloom.graph.scalar import sqrt, where
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import Tensor, axis_of, method, require_tensor
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.limits import check_count
from gradloom.tensor.ops.pointwise import elementwise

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


# With fewer, a product saves nothing.
_FEW_ROWS, _FEW_FEATURES = 25, 8


@elementwise()
def _distance(product: Expr, first: Expr, second: Expr) -> Expr:
    """From two rows' product and their squared norms. Rounding must not part equal rows."""
    square = first + second - 2 * product
    is_zero = (square <= (first + second) * 2.0**-48) & (square < inf)
    return where(is_zero, 0, sqrt(where(is_zero, 1, square)))


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str | None = None) -> Tensor:
    """The `p`-norm distances [..., m, n] between the rows of [..., m, d] and of [..., n, d].

    On the CPU, Euclidean distances between many rows come from a matrix product in float64, and
    those under 1e-7 of the rows' norms are 0. Other distances, those in float64, and all with
    `compute_mode="donot_use_mm_for_euclid_dist"` form every difference, in m * n * d of memory.
    """
    require_tensor("cdist", x1, x2)
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise ShapeError(
            f"cdist: expected [..., m, d] and [..., n, d], "
            f"got {list(x1.shape)} and {list(x2.shape)}"
        )
    if p < 0:
        raise ValueError(f"cdist: expected a p of at least 0, got {p}")
    is_many = max(x1.shape[-2], x2.shape[-2]) > _FEW_ROWS and x1.shape[-1] >= _FEW_FEATURES
    is_narrow = x1.dtype is x2.dtype and x1.dtype.compute is float32 and x1.device is CPU
    if p == 2 and is_many and is_narrow and compute_mode != "donot_use_mm_for_euclid_dist":
        a, b = x1.to(float64), x2.to(float64).mT
        squares = (a * a).sum(-1, keepdim=True), (b * b).sum(-2, keepdim=True)
        return _distance(a @ b, *squares).to(x1.dtype)
    return (x1.unsqueeze(-2) - x2.unsqueeze(-3)).norm(p, -1)
