"""Linear systems, inverses and determinants."""

from __future__ import annotations

from collections.abc import Sequence
from math import nan, prod
from typing import Any, NamedTuple

import numpy as np

from gradloom.graph.dtypes import int32
from gradloom.graph.spec import ShapeError, Spec, broadcast_shapes
from gradloom.tensor.core import Tensor, method
from gradloom.tensor.ops.arithmetic import where
from gradloom.tensor.ops.linalg import lapack
from gradloom.tensor.ops.linalg.routine import (
    MatrixOp,
    adjoint,
    conjugate,
    full_precision,
    identity,
    require_matrices,
)
from gradloom.tensor.primitive import Grads


class Solution(NamedTuple):
    result: Tensor
    info: Tensor


class Inverse(NamedTuple):
    inverse: Tensor
    info: Tensor


class LogDeterminant(NamedTuple):
    sign: Tensor
    logabsdet: Tensor


class _Solve(MatrixOp):
    compute = staticmethod(lapack.solve)

    def results(self, *inputs: Spec) -> Sequence[Spec]:
        return inputs[1], inputs[0].like(inputs[0].shape[:-2], int32)

    def gradients(self, grads: Grads, *saved: Tensor) -> Grads:
        a, _, x, _ = saved
        to_b, _ = _Solve(self.backward_label, None).apply(adjoint(a), grads[0])
        return -to_b @ adjoint(x), to_b


class _SolveTriangular(MatrixOp):
    compute = staticmethod(lapack.solve_triangular)

    def results(self, *inputs: Spec) -> Sequence[Spec]:
        return inputs[1:]

    def gradients(self, grads: Grads, *saved: Tensor) -> Grads:
        (a, _, x), (upper, unit) = saved, self.options
        (to_b,) = _SolveTriangular(self.backward_label, not upper, unit).apply(adjoint(a), grads[0])
        to_a = -to_b @ adjoint(x)
        return to_a.triu(int(unit)) if upper else to_a.tril(-int(unit)), to_b


def _solved(op: MatrixOp, a: Tensor, b: Tensor, left: bool) -> list[Tensor]:
    """The right-hand sides that share a matrix become its columns, so it is factorised once."""
    if b.ndim < 2 or b.shape[-2 if left else -1] != a.shape[-1]:
        raise ShapeError(
            f"{op.label}: expected a B of {a.shape[-1]} {'rows' if left else 'columns'} "
            f"for an A of shape {list(a.shape)}, got shape {list(b.shape)}"
        )
    a, b = (a, b) if left else (a.mT, b.mT)
    batch = broadcast_shapes(op.label, [a._spec.shape[:-2], b._spec.shape[:-2]])
    own = (1,) * (len(batch) + 2 - a.ndim) + a._spec.shape[:-2]
    shared = [n for n, size in enumerate(batch) if own[n] != size]
    kept, ends = [own[n] for n in range(len(own)) if n not in shared], list(range(-len(shared), 0))
    moved = b.expand(*batch, *b.shape[-2:]).movedim(shared, ends)
    x, *status = op.apply(a.reshape(*kept, *a.shape[-2:]), moved.flatten(len(kept) + 1))
    x = x.reshape(moved.shape).movedim(ends, shared)
    return [(x if left else x.mT).contiguous(), *(each.reshape(a.shape[:-2]) for each in status)]


@full_precision
def _solve(op: str, a: Tensor, b: Tensor, left: bool, check: bool) -> Solution:
    require_matrices(op, a, b, square=True)
    is_vector = left and (b.ndim == 1 or b.shape == a.shape[:-1])
    routine = _Solve(op, op if check else None)
    x, status = _solved(routine, a, b.unsqueeze(-1) if is_vector else b, left)
    return Solution(x.squeeze(-1) if is_vector else x, status)


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:
    """The `X` with `A @ X = B`, or `X @ A = B` if not `left`. `B` may be vectors."""
    return _solve("linalg.solve", A, B, left, True).result


def solve_ex(A: Tensor, B: Tensor, *, left: bool = True, check_errors: bool = False) -> Solution:
    """As `solve`, with a status that is not 0 where `A` is singular."""
    return _solve("linalg.solve_ex", A, B, left, check_errors)


@full_precision
def solve_triangular(
    A: Tensor, B: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    """As `solve`, reading one triangle of `A`. `unitriangular` takes its diagonal for ones."""
    require_matrices(op := "linalg.solve_triangular", A, B, square=True)
    routine = _SolveTriangular(op, bool(upper) == bool(left), bool(unitriangular))
    return _solved(routine, A, B, left)[0]


@full_precision
def _inverse(op: str, a: Tensor, check: bool) -> Inverse:
    require_matrices(op, a, square=True)
    ones = identity(a, a.shape[-1]).expand(a.shape)
    return Inverse(*_Solve(op, op if check else None).apply(a, ones))


def inv(A: Tensor) -> Tensor:
    """The inverse of each matrix. A singular one raises `LinAlgError`."""
    return _inverse("linalg.inv", A, True).inverse


def inv_ex(A: Tensor, *, check_errors: bool = False) -> Inverse:
    """As `inv`, with a status that is not 0 where `A` is singular."""
    return _inverse("linalg.inv_ex", A, check_errors)


def tensorinv(A: Tensor, ind: int = 2) -> Tensor:
    """The inverse of `A` as a matrix whose rows are its first `ind` dimensions."""
    rows, columns = A.shape[:ind], A.shape[ind:]
    if ind < 1 or prod(rows) != prod(columns):
        raise ShapeError(
            "linalg.tensorinv: expected as many elements in the first `ind` dimensions as in "
            f"the others, got ind={ind} and shape {list(A.shape)}"
        )
    return inv(A.reshape(prod(rows), prod(rows))).reshape(columns + rows)


def tensorsolve(A: Tensor, B: Tensor, dims: Sequence[int] | None = None) -> Tensor:
    """The `X` with `tensordot(A, X, X.ndim) = B`, once `dims` of `A` have moved to its end."""
    a = A.movedim(tuple(dims), tuple(range(-len(dims), 0))) if dims else A
    if a.shape[: B.ndim] != B.shape or prod(shape := a.shape[B.ndim :]) != B.numel():
        raise ShapeError(
            "linalg.tensorsolve: expected an A with the shape of B and then as many elements "
            f"again, got shapes {list(a.shape)} and {list(B.shape)}"
        )
    return solve(a.reshape(B.numel(), B.numel()), B.flatten()).reshape(shape)


def _as_matrices(numbers: Tensor) -> Tensor:
    return numbers[..., None, None]


class _Determinant(MatrixOp):
    @staticmethod
    def compute(*arrays: Any) -> Sequence[Any]:
        return (np.linalg.det(*arrays),)

    def results(self, *inputs: Spec) -> Sequence[Spec]:
        return (inputs[0].like(inputs[0].shape[:-2]),)

    def gradients(self, grads: Grads, *saved: Tensor) -> Grads:
        return (_as_matrices(grads[0]) * _Cofactors(self.backward_label).apply(saved[0])[0],)


class _Cofactors(MatrixOp):
    compute = staticmethod(lapack.cofactors)

    def gradients(self, grads: Grads, *saved: Tensor) -> Grads:
        (a, cofactors), grad = saved, conjugate(grads[0])
        inverse = adjoint(inv_ex(a).inverse)
        along = (grad * cofactors).sum((-2, -1), keepdim=True)
        return (along * inverse - cofactors @ grad.mT @ inverse,)


class _LogDeterminant(MatrixOp):
    compute = staticmethod(np.linalg.slogdet)

    def results(self, *inputs: Spec) -> Sequence[Spec]:
        (a,) = inputs
        return a.like(a.shape[:-2]), a.like(a.shape[:-2], a.dtype.to_real())

    def gradients(self, grads: Grads, *saved: Tensor) -> Grads:
        (a, sign, size), (to_sign, scale) = saved, grads
        scale = size.new_zeros(size.shape) if scale is None else scale
        if a.dtype.is_complex and to_sign is not None:
            scale = scale + 1j * (to_sign * sign.conj()).imag
        return (_as_matrices(scale) * adjoint(inv_ex(a).inverse),)


@method
@full_precision
def det(input: Tensor) -> Tensor:
    """The determinant of each matrix."""
    require_matrices("det", input, square=True)
    return _Determinant("det").apply(input)[0]


@method
@full_precision
def slogdet(input: Tensor) -> LogDeterminant:
    """The determinant's sign, and the logarithm of its size."""
    require_matrices("slogdet", input, square=True)
    return LogDeterminant(*_LogDeterminant("slogdet").apply(input))


@method
def logdet(input: Tensor) -> Tensor:
    """The logarithm of the determinant, which is NaN where that is negative."""
    sign, size = slogdet(input)
    return size + sign.log() if sign.dtype.is_complex else size + where(sign < 0, nan, 0.0)
