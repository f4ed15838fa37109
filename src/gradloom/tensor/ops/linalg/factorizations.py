"""Cholesky, LU and QR factors, and what is solved with them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradloom.graph.dtypes import int32, int64
from gradloom.graph.spec import ShapeError, Spec
from gradloom.tensor.core import DTypeError, Tensor, method
from gradloom.tensor.ops.arithmetic import where
from gradloom.tensor.ops.creation import arange
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.linalg import lapack
from gradloom.tensor.ops.linalg.routine import (
    MatrixOp,
    adjoint,
    full_precision,
    identity,
    on_diagonal,
    or_zeros,
    require_matrices,
)
from gradloom.tensor.ops.linalg.routine import adjoint as _adjoint
from gradloom.tensor.ops.linalg.solving import solve_triangular
from gradloom.tensor.primitive import Grads


class CholeskyFactor(NamedTuple):
    L: Tensor
    info: Tensor


class PackedLU(NamedTuple):
    LU: Tensor
    pivots: Tensor


class PackedLUWithStatus(NamedTuple):
    LU: Tensor
    pivots: Tensor
    info: Tensor


class LUFactors(NamedTuple):
    P: Tensor
    L: Tensor
    U: Tensor


class QRFactors(NamedTuple):
    Q: Tensor
    R: Tensor


class Reflectors(NamedTuple):
    a: Tensor
    tau: Tensor


def _hermitian_from_lower(x: Tensor) -> Tensor:
    half = where(on_diagonal(x), x / 2, x.tril())
    return half + adjoint(half)


class _Cholesky(MatrixOp):
    compute = staticmethod(lapack.cholesky)

    def results(self, *inputs: Spec) -> Sequence[Spec]:
        return inputs[0], inputs[0].like(inputs[0].shape[:-2], int32)

    def gradients(self, grads: Grads, *saved: Tensor) -> Grads:
        lower = saved[1]
        middle = _hermitian_from_lower(adjoint(lower) @ grads[0]) / 2
        halfway = solve_triangular(adjoint(lower), middle, upper=True)
        return (solve_triangular(lower, halfway, upper=False, left=False),)


@full_precision
def _cholesky(op: str, a: Tensor, upper: bool, check: bool) -> CholeskyFactor:
    require_matrices(op, a, square=True)
    lower, status = _Cholesky(op, op if check else None).apply(adjoint(a) if upper else a)
    return CholeskyFactor(adjoint(lower) if upper else lower, status)


def cholesky(A: Tensor, *, upper: bool = False) -> Tensor:
    """The lower triangular `L` with `L @ L.mH = A`. An `A` with none raises `LinAlgError`."""
    return _cholesky("linalg.cholesky", A, upper, True).L


def cholesky_ex(A: Tensor, *, upper: bool = False, check_errors: bool = False) -> CholeskyFactor:
    """As `cholesky`, with a status that is not 0 where `A` is not positive-definite."""
    return _cholesky("linalg.cholesky_ex", A, upper, check_errors)


@method
def cholesky_solve(input: Tensor, input2: Tensor, upper: bool = False) -> Tensor:
    """The `X` with `A @ X = input`, where `input2` is the Cholesky factor of `A`."""
    require_matrices("cholesky_solve", input2, input, square=True)
    lower = adjoint(input2) if upper else input2
    return solve_triangular(adjoint(lower), solve_triangular(lower, input, upper=False), upper=True)


@method
def cholesky_inverse(input: Tensor, upper: bool = False) -> Tensor:
    """The inverse of the matrix whose Cholesky factor is `input`."""
    require_matrices("cholesky_inverse", input, square=True)
    return cholesky_solve(identity(input, input.shape[-1]), input, upper)


class _RowOrder(MatrixOp):
    compute = staticmethod(lapack.row_order)

    def results(self, *inputs: Spec) -> Sequence[Spec]:
        return (inputs[0].like((*inputs[0].shape[:-1], *self.options), int64),)


@method
def lu_unpack(
    LU_data: Tensor, LU_pivots: Tensor, unpack_data: bool = True, unpack_pivots: bool = True
) -> LUFactors:
    """The matrices `P`, `L` and `U`, from what `linalg.lu_factor` returns."""
    require_matrices("lu_unpack", LU_data)
    rows, rank = LU_data.shape[-2], min(LU_data.shape[-2:])
    swap = lower = upper = LU_data.new_empty(0)
    if unpack_pivots:
        if LU_pivots.dtype is not int32 or LU_pivots.shape != (*LU_data.shape[:-2], rank):
            raise DTypeError(
                f"lu_unpack: expected int32 pivots of shape {[*LU_data.shape[:-2], rank]}, "
                f"got {LU_pivots.dtype} of shape {list(LU_pivots.shape)}"
            )
        (order,) = _RowOrder("lu_unpack", rows).run(LU_pivots)
        swap = (arange(rows, device=order.device)[:, None] == order[..., None, :]).to(LU_data.dtype)
    if unpack_data:
        lower = LU_data[..., :rank].tril(-1) + identity(LU_data, rows, rank)
        upper = LU_data[..., :rank, :].triu()
    return LUFactors(swap, lower, upper)


class _LU(MatrixOp):
    compute = staticmethod(lapack.lu_factor)

    def results(self, *inputs: Spec) -> Sequence[Spec]:
        batch, rank = (a := inputs[0]).shape[:-2], min(a.shape[-2:])
        return a, a.like((*batch, rank), int32), a.like(batch, int32)

    def gradients(self, grads: Grads, *saved: Tensor) -> Grads:
        (swap, lower, upper), grad = lu_unpack(saved[1], saved[2]), grads[0]
        rank, lower, upper = min(grad.shape[-2:]), adjoint(lower), adjoint(upper)

        def by_lower(x: Tensor) -> Tensor:
            return solve_triangular(lower[..., :rank], x, upper=True, unitriangular=True)

        def by_upper(x: Tensor) -> Tensor:
            return solve_triangular(upper[..., :rank, :], x, upper=False, left=False)

        # The rows or columns past the leading square depend on its factors too.
        square = grad[..., :rank, :rank]
        below, beside = by_upper(grad[..., rank:, :rank]), by_lower(grad[..., :rank, rank:])
        to_lower = (square - beside @ upper[..., rank:, :]).tril(-1)
        to_upper = (square - lower[..., rank:] @ below).triu()
        middle = (lower[..., :rank] @ to_lower).tril(-1) + (to_upper @ upper[..., :rank, :]).triu()
        square = by_lower(by_upper(middle))
        return (swap @ (cat([square, below], -2) if below.numel() else cat([square, beside], -1)),)


@full_precision
def _lu(op: str, a: Tensor, pivot: bool, check: bool) -> PackedLUWithStatus:
    require_matrices(op, a)
    return PackedLUWithStatus(*_LU(op, bool(pivot), op if check else None).apply(a))


def lu_factor(A: Tensor, *, pivot: bool = True) -> PackedLU:
    """`L` and `U` in one matrix, and the rows that were swapped, for `lu_solve`."""
    return PackedLU(*_lu("linalg.lu_factor", A, pivot, True)[:2])


def lu_factor_ex(
    A: Tensor, *, pivot: bool = True, check_errors: bool = False
) -> PackedLUWithStatus:
    """As `lu_factor`, with a status that is not 0 where `A` is singular."""
    return _lu("linalg.lu_factor_ex", A, pivot, check_errors)


def lu(A: Tensor, *, pivot: bool = True) -> LUFactors:
    """A permutation, a lower and an upper triangle, with `P @ L @ U = A`."""
    factors, pivots, _ = _lu("linalg.lu", A, pivot, False)
    return lu_unpack(factors, pivots, unpack_pivots=pivot)


@full_precision
def lu_solve(
    LU: Tensor, pivots: Tensor, B: Tensor, *, left: bool = True, adjoint: bool = False
) -> Tensor:
    """As `solve`, for the matrix that `lu_factor` has factorised or for its `adjoint`."""
    require_matrices("linalg.lu_solve", LU, B, square=True)
    if not left:
        return _adjoint(lu_solve(LU, pivots, _adjoint(B), adjoint=not adjoint))
    swap = lu_unpack(LU, pivots, unpack_data=False).P
    if adjoint:
        halfway = solve_triangular(_adjoint(LU), B, upper=False)
        return swap @ solve_triangular(_adjoint(LU), halfway, upper=True, unitriangular=True)
    halfway = solve_triangular(LU, swap.mT @ B, upper=False, unitriangular=True)
    return solve_triangular(LU, halfway, upper=True)


class _QR(MatrixOp):
    compute = staticmethod(np.linalg.qr)

    def results(self, *inputs: Spec) -> Sequence[Spec]:
        *batch, rows, columns = (a := inputs[0]).shape
        inner = rows if self.options == ("complete",) else min(rows, columns)
        return a.like((*batch, rows, inner)), a.like((*batch, inner, columns))

    def gradients(self, grads: Grads, *saved: Tensor) -> Grads:
        a, q, r = saved
        if (rank := q.shape[-1]) > a.shape[-1]:
            raise RuntimeError("linalg.qr: a tall matrix has no gradient in the mode 'complete'")
        to_q, to_r = map(or_zeros, grads, (q, r))
        # The columns past the leading square are just turned by Q.
        to_q, square = to_q + a[..., rank:] @ adjoint(to_r[..., rank:]), r[..., :rank]
        middle = _hermitian_from_lower(square @ adjoint(to_r[..., :rank]) - adjoint(to_q) @ q)
        first = solve_triangular(adjoint(square), to_q + q @ middle, upper=False, left=False)
        return (cat([first, q @ to_r[..., rank:]], -1),)


@full_precision
def qr(A: Tensor, mode: str = "reduced") -> QRFactors:
    """Orthonormal columns and an upper triangle, with `Q @ R = A`.

    The mode "complete" makes `Q` square, and "r" leaves it empty.
    """
    require_matrices("linalg.qr", A)
    if mode not in ("reduced", "complete", "r"):
        raise ShapeError(f"linalg.qr: expected 'reduced', 'complete' or 'r' as mode, got {mode!r}")
    q, r = _QR("linalg.qr", "reduced" if mode == "r" else mode).apply(A)
    return QRFactors(A.new_empty(0) if mode == "r" else q, r)


class _Reflectors(MatrixOp):
    compute = staticmethod(lapack.reflectors)

    def results(self, *inputs: Spec) -> Sequence[Spec]:
        return (a := inputs[0]), a.like((*a.shape[:-2], min(a.shape[-2:])))


@method
@full_precision
def geqrf(input: Tensor) -> Reflectors:
    """`R` with the reflections of `Q` below it, and their scales, for `householder_product`."""
    require_matrices("geqrf", input)
    return Reflectors(*_Reflectors("geqrf").apply(input))


def _reflected(op: str, a: Tensor, tau: Tensor, columns: int) -> Tensor:
    """The first `columns` of the product of all `I - tau v v^H`, as `I - V T V^H`."""
    if not tau.ndim or tau.shape[:-1] != a.shape[:-2] or tau.shape[-1] > min(a.shape[-2:]):
        raise ShapeError(
            f"{op}: expected at most one scale for each column of shape {list(a.shape)}, "
            f"got shape {list(tau.shape)}"
        )
    rows, count, scales = a.shape[-2], tau.shape[-1], tau.unsqueeze(-1)
    vectors = a[..., :count].tril(-1) + identity(a, rows, count)
    overlaps, top = scales * (adjoint(vectors) @ vectors), adjoint(vectors[..., :columns, :])
    weights = solve_triangular(overlaps, scales * top, upper=True, unitriangular=True)
    return identity(a, rows, columns) - vectors @ weights


@full_precision
def householder_product(A: Tensor, tau: Tensor) -> Tensor:
    """The first columns of the product of the reflections that lie below the diagonal of `A`."""
    require_matrices(op := "linalg.householder_product", A, tau)
    if A.shape[-2] < A.shape[-1]:
        raise ShapeError(f"{op}: expected no more columns than rows, got shape {list(A.shape)}")
    return _reflected(op, A, tau, A.shape[-1])


@method
@full_precision
def ormqr(
    input: Tensor, input2: Tensor, input3: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    """`input3` times the square `Q` of the reflections `input` with the scales `input2`."""
    require_matrices("ormqr", input, input2, input3)
    q: Any = _reflected("ormqr", input, input2, input.shape[-2])
    q = adjoint(q) if transpose else q
    return q @ input3 if left else input3 @ q
