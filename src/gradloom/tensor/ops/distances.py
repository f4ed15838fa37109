"""Differences between neighbours, and distances between points."""

from __future__ import annotations

from math import inf

from gradloom.graph.device import CPU
from gradloom.graph.dtypes import bool_, float32, float64
from gradloom.graph.expr import Expr
from gradloom.graph.scalar import sqrt, where
from gradloom.graph.spec import ShapeError, broadcast_shapes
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


# PyTorch takes a product from this many rows on. With fewer features, it would save nothing.
_MANY_ROWS, _MANY_FEATURES = 26, 8


@elementwise()
def _distance(product: Expr, first: Expr, second: Expr, rounding: Expr) -> Expr:
    """From two rows' product and squared norms. A square within their `rounding` counts as 0."""
    norms = first + second
    square = where(norms == inf, inf, norms - 2 * product)
    is_zero = (square <= norms * rounding) & (norms < inf)
    return where(is_zero, 0, sqrt(where(is_zero, 1, square)))


def _by_product(x1: Tensor, x2: Tensor) -> Tensor:
    a, b = x1.to(float64), x2.to(float64)
    # An offset that all the rows share would take the digits of their differences.
    centre = b.detach().mean(-2, keepdim=True).nan_to_num(0, 0, 0)
    a, b = a - centre, (b - centre).mT
    squares = (a * a).sum(-1, keepdim=True), (b * b).sum(-2, keepdim=True)
    return _distance(a @ b, *squares, x1.shape[-1] * 2.0**-52).to(x1.dtype)


def cdist(x1: Tensor, x2: Tensor, p: float = 2.0, compute_mode: str | None = None) -> Tensor:
    """The `p`-norm distances [..., m, n] between the rows of [..., m, d] and of [..., n, d].

    On the CPU, Euclidean distances between many rows come from a matrix product in float64, and
    are 0 if under `2e-8 * sqrt(d)` of the rows' distance from the mean of `x2`. Other distances,
    those in float64, and all with `compute_mode="donot_use_mm_for_euclid_dist"` form every
    difference, which takes m * n * d of memory.
    """
    require_tensor("cdist", x1, x2)
    if min(x1.ndim, x2.ndim) < 2 or x1.shape[-1] != x2.shape[-1]:
        raise ShapeError(
            f"cdist: expected [..., m, d] and [..., n, d], "
            f"got {list(x1.shape)} and {list(x2.shape)}"
        )
    if p < 0:
        raise ValueError(f"cdist: expected a p of at least 0, got {p}")
    broadcast_shapes("cdist", [x1._spec.shape[:-2], x2._spec.shape[:-2]])
    is_many = max(x1.shape[-2], x2.shape[-2]) >= _MANY_ROWS and x1.shape[-1] >= _MANY_FEATURES
    is_narrow = x1.dtype is x2.dtype and x1.dtype.compute is float32 and x1.device is CPU
    if p == 2 and is_many and is_narrow and compute_mode != "donot_use_mm_for_euclid_dist":
        return _by_product(x1, x2)
    return (x1.unsqueeze(-2) - x2.unsqueeze(-3)).norm(p, -1)
