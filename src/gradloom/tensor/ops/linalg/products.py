"""Powers and exponentials of matrices, and products of vectors."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import cache

from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import Tensor, axis_of, method, require_tensor
from gradloom.tensor.ops.joining import cat, stack
from gradloom.tensor.ops.linalg import lapack
from gradloom.tensor.ops.linalg.routine import (
    MatrixOp,
    adjoint,
    conjugate,
    full_precision,
    identity,
    require_matrices,
)
from gradloom.tensor.ops.linalg.solving import inv
from gradloom.tensor.primitive import Grads


class _MatrixExp(MatrixOp):
    compute = staticmethod(lapack.matrix_exp)

    def gradients(self, grads: Grads, *saved: Tensor) -> Grads:
        """A corner of the exponential of `[[A^H, grad], [0, A^H]]`."""
        a, size = adjoint(saved[0]), saved[0].shape[-1]
        blocks = cat([cat([a, grads[0]], -1), cat([a.new_zeros(a.shape), a], -1)], -2)
        return (matrix_exp(blocks)[..., :size, size:],)


@method
@full_precision
def matrix_exp(input: Tensor) -> Tensor:
    """The sum of `matrix_power(input, n) / n!` over all n."""
    require_tensor("matrix_exp", input)
    require_matrices("matrix_exp", wide := input.to(input.dtype.compute), square=True)
    return _MatrixExp("matrix_exp").apply(wide)[0].to(input.dtype)


@method
def matrix_power(input: Tensor, n: int) -> Tensor:
    """The product of `n` copies of each matrix, or of its inverse if `n` is negative."""
    require_tensor("matrix_power", input)
    if input.ndim < 2 or input.shape[-1] != input.shape[-2]:
        raise ShapeError(f"matrix_power: expected [..., n, n], got shape {list(input.shape)}")
    if not (n := operator.index(n)):
        return identity(input, input.shape[-1]).expand(input.shape).clone()
    result = base = inv(input) if n < 0 else input.clone()
    for bit in f"{abs(n):b}"[1:]:
        result = result @ result @ base if bit == "1" else result @ result
    return result


def multi_dot(tensors: Sequence[Tensor]) -> Tensor:
    """The product of matrices, in the cheapest order. The first and the last may be vectors."""
    require_tensor("linalg.multi_dot", *tensors)
    ranks = [x.ndim for x in tensors]
    if len(ranks) < 2 or {*ranks[1:-1]} - {2} or {ranks[0], ranks[-1]} - {1, 2}:
        raise ShapeError(
            "linalg.multi_dot: expected two or more matrices, with vectors only at the ends, "
            f"got shapes {[list(x.shape) for x in tensors]}"
        )
    sizes = [x.shape[0] for x in tensors] + [tensors[-1].shape[-1] if ranks[-1] == 2 else 1]
    sizes[0] = sizes[0] if ranks[0] == 2 else 1

    @cache
    def cheapest(start: int, end: int) -> tuple[int, int]:
        """The cost of `tensors[start:end]`, and where to cut them."""
        costs = (
            (cheapest(start, n)[0] + cheapest(n, end)[0] + sizes[start] * sizes[n] * sizes[end], n)
            for n in range(start + 1, end)
        )
        return min(costs, default=(0, start))

    def product(start: int, end: int) -> Tensor:
        cut = cheapest(start, end)[1]
        return tensors[start] if cut == start else product(start, cut) @ product(cut, end)

    return product(0, len(tensors))


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product of vectors of three elements along `dim`."""
    require_tensor("cross", input, other)
    axis = axis_of("cross", dim, input.ndim, scalars=False)
    if input.ndim != other.ndim or (input.shape[axis], other.shape[axis]) != (3, 3):
        raise ShapeError(
            f"cross: expected tensors of one rank with 3 elements along dimension {dim}, "
            f"got shapes {list(input.shape)} and {list(other.shape)}"
        )
    a, b = input.unbind(axis), other.unbind(axis)
    return stack([a[i] * b[j] - a[j] * b[i] for i, j in ((1, 2), (2, 0), (0, 1))], axis)


def vecdot(x: Tensor, y: Tensor, *, dim: int = -1) -> Tensor:
    """The sum of `conj(x) * y` along `dim`."""
    require_tensor("linalg.vecdot", x, y)
    return (conjugate(x) * y).sum(dim)


def vander(x: Tensor, *, N: int | None = None) -> Tensor:
    """The powers of `x` from 0 to `N - 1`, along a new last dimension."""
    require_tensor("linalg.vander", x)
    column = (x if x.ndim else x.unsqueeze(0)).unsqueeze(-1)
    if (count := column.shape[-2] if N is None else N) < 1:
        raise ShapeError(f"linalg.vander: expected at least one power, got {count}")
    return cat(
        [column.new_ones(column.shape), column.expand(*column.shape[:-1], count - 1)], -1
    ).cumprod(-1)


def diagonal(A: Tensor, *, offset: int = 0, dim1: int = -2, dim2: int = -1) -> Tensor:
    """A view of the diagonal of each matrix."""
    require_tensor("linalg.diagonal", A)
    return A.diagonal(offset, dim1, dim2)
