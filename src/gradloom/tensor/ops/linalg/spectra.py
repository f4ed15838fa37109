"""Singular values and eigenvalues, and what follows from them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gradloom.graph.dtypes import int64
from gradloom.graph.spec import ShapeError, Spec
from gradloom.tensor.autograd.graph import tracks
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.arithmetic import where
from gradloom.tensor.ops.conversion import finfo
from gradloom.tensor.ops.linalg.lapack import Array, converging
from gradloom.tensor.ops.linalg.routine import (
    MatrixOp,
    adjoint,
    diagonal_of,
    full_precision,
    on_diagonal,
    or_zeros,
    require_matrices,
)
from gradloom.tensor.ops.linalg.solving import solve_ex
from gradloom.tensor.primitive import Grads

Tolerance = float | Tensor | None


class SingularFactors(NamedTuple):
    U: Tensor
    S: Tensor
    Vh: Tensor


class Eigenpairs(NamedTuple):
    eigenvalues: Tensor
    eigenvectors: Tensor


class LeastSquares(NamedTuple):
    solution: Tensor
    residuals: Tensor
    rank: Tensor
    singular_values: Tensor


def _over_gaps(x: Tensor, values: Tensor) -> Tensor:
    """`x[i, j] / (values[j] - values[i])`, and 0 on the diagonal."""
    diagonal = on_diagonal(x)
    return where(diagonal, 0, x / where(diagonal, 1, values.unsqueeze(-2) - values.unsqueeze(-1)))


def _values_spec(a: Spec) -> Spec:
    return a.like((*a.shape[:-2], min(a.shape[-2:])), a.dtype.to_real())


class _Values(MatrixOp):
    """Its options are the name of NumPy's function, and further arguments. It has no gradient."""

    @staticmethod
    def compute(*args: Any) -> Sequence[Array]:
        a, name, *options = args
        return (converging(f"linalg.{name}", getattr(np.linalg, name), a, *options),)

    def results(self, *inputs: Spec) -> Sequence[Spec]:
        return (_values_spec(inputs[0]),)


class _SVD(MatrixOp):
    @staticmethod
    def compute(*args: Any) -> Sequence[Array]:
        return converging("linalg.svd", np.linalg.svd, *args)

    def results(self, *inputs: Spec) -> Sequence[Spec]:
        *batch, rows, columns = (a := inputs[0]).shape
        left, right = (rows, columns) if self.options[0] else (min(rows, columns),) * 2
        return a.like((*batch, rows, left)), _values_spec(a), a.like((*batch, right, columns))

    def gradients(self, grads: Grads, *saved: Tensor) -> Grads:
        (a, u, values, vh), (to_u, to_values, to_vh) = saved, grads
        rank, across = values.shape[-1], values.unsqueeze(-2)
        u, vh = u[..., :rank], vh[..., :rank, :]
        middle = or_zeros(to_values, values).diag_embed().to(a.dtype)
        outside: Any = 0
        if to_u is not None:
            inner = adjoint(u) @ (to_u := to_u[..., :rank])
            turn = inner - adjoint(inner)
            middle = middle + _over_gaps(turn, values * values) * across
            if a.dtype.is_complex:
                middle = middle + (diagonal_of(turn) / (2 * values)).diag_embed()
            if a.shape[-2] > rank:
                outside = (to_u - u @ inner) / across @ vh
        if to_vh is not None:
            inner = (to_vh := to_vh[..., :rank, :]) @ adjoint(vh)
            middle = middle + across.mT * _over_gaps(adjoint(inner) - inner, values * values)
            if a.shape[-1] > rank:
                outside = u / across @ (to_vh - inner @ vh)
        return (u @ middle @ vh + outside,)


@full_precision
def svd(A: Tensor, full_matrices: bool = True, *, driver: str | None = None) -> SingularFactors:
    """`U @ diag(S) @ Vh = A`, with `S` descending. `U` and `Vh` are square if `full_matrices`."""
    require_matrices("linalg.svd", A)
    return SingularFactors(*_SVD("linalg.svd", bool(full_matrices)).apply(A))


@full_precision
def svdvals(A: Tensor, *, driver: str | None = None) -> Tensor:
    """The singular values, descending."""
    require_matrices("linalg.svdvals", A)
    return svd(A, False).S if tracks(A) else _Values("linalg.svdvals", "svdvals").run(A)[0]


class _Eigh(MatrixOp):
    @staticmethod
    def compute(*args: Any) -> Sequence[Array]:
        return converging("linalg.eigh", np.linalg.eigh, *args)

    def results(self, *inputs: Spec) -> Sequence[Spec]:
        return _values_spec(inputs[0]), inputs[0]

    def gradients(self, grads: Grads, *saved: Tensor) -> Grads:
        (a, values, vectors), (to_values, to_vectors) = saved, grads
        middle = or_zeros(to_values, values).diag_embed().to(a.dtype)
        if to_vectors is not None:
            inner = adjoint(vectors) @ to_vectors
            middle = middle + _over_gaps(inner - adjoint(inner), values) / 2
        return (vectors @ middle @ adjoint(vectors),)


def _triangle(op: str, a: Tensor, name: str) -> str:
    require_matrices(op, a, square=True)
    if name not in ("L", "U", "l", "u"):
        raise ShapeError(f"{op}: expected 'L' or 'U' as UPLO, got {name!r}")
    return name.upper()


@full_precision
def eigh(A: Tensor, UPLO: str = "L") -> Eigenpairs:
    """The ascending eigenvalues of a Hermitian matrix, and its eigenvectors as columns.

    It reads the lower triangle, or the upper one with `UPLO="U"`.
    """
    return Eigenpairs(*_Eigh("linalg.eigh", _triangle("linalg.eigh", A, UPLO)).apply(A))


@full_precision
def eigvalsh(A: Tensor, UPLO: str = "L") -> Tensor:
    """The eigenvalues of `eigh`."""
    routine = _Values("linalg.eigvalsh", "eigvalsh", _triangle("linalg.eigvalsh", A, UPLO))
    return eigh(A, UPLO).eigenvalues if tracks(A) else routine.run(A)[0]


class _Eig(MatrixOp):
    @staticmethod
    def compute(*args: Any) -> Sequence[Array]:
        return converging("linalg.eig", np.linalg.eig, *args)

    def results(self, *inputs: Spec) -> Sequence[Spec]:
        dtype = (a := inputs[0]).dtype.to_complex()
        return a.like(a.shape[:-1], dtype), a.like(dtype=dtype)

    def gradients(self, grads: Grads, *saved: Tensor) -> Grads:
        (a, values, vectors), (to_values, to_vectors) = saved, grads
        middle, rows = or_zeros(to_values, values).diag_embed(), adjoint(vectors)
        if to_vectors is not None:
            inner = rows @ to_vectors
            # Each vector keeps a length of 1.
            inner = inner - rows @ (vectors * diagonal_of(inner).real.unsqueeze(-2))
            middle = middle + _over_gaps(inner, values.conj())
        grad = solve_ex(rows, middle @ rows).result
        return (grad if a.dtype.is_complex else grad.real,)


@full_precision
def eig(A: Tensor) -> Eigenpairs:
    """The eigenvalues of any square matrix, and its eigenvectors as columns. Both are complex."""
    require_matrices("linalg.eig", A, square=True)
    return Eigenpairs(*_Eig("linalg.eig").apply(A))


def eigvals(A: Tensor) -> Tensor:
    """The eigenvalues of `eig`."""
    return eig(A).eigenvalues


def _tolerances(a: Tensor, atol: Tolerance, rtol: Tolerance) -> list[Tensor]:
    """The absolute and the relative one, for each matrix, to broadcast with its singular values."""
    real = a.dtype.to_real()

    def spread(x: Any) -> Tensor:
        x = (
            x.detach().to(a.device, real)
            if isinstance(x, Tensor)
            else a.new_full((), x, dtype=real)
        )
        return x.expand(a.shape[:-2]).unsqueeze(-1)

    absolute, rounding = spread(0 if atol is None else atol), finfo(real).eps * max(a.shape[-2:])
    return [absolute, where(absolute > 0, 0, spread(rounding)) if rtol is None else spread(rtol)]


def _significant(sizes: Tensor, atol: Tensor, rtol: Tensor) -> Tensor:
    largest = sizes.amax(-1, keepdim=True) if sizes.shape[-1] else 0
    return sizes > atol.maximum(rtol * largest)


@full_precision
def matrix_rank(
    A: Tensor,
    tol: Tolerance = None,
    hermitian: bool = False,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
) -> Tensor:
    """How many singular values exceed both `atol` and `rtol` times the largest."""
    require_matrices("linalg.matrix_rank", A, square=hermitian)
    sizes = eigvalsh(A.detach()).abs() if hermitian else svdvals(A.detach())
    return _significant(sizes, *_tolerances(A, *((atol, rtol) if tol is None else (tol, 0)))).sum(
        -1
    )


class _PseudoInverse(MatrixOp):
    """Its own gradient holds where singular values repeat, and that of `svd` does not."""

    @staticmethod
    def compute(*args: Any) -> Sequence[Array]:
        a, atol, rtol, hermitian = args
        u, values, vh = converging("linalg.pinv", np.linalg.svd, a, False, hermitian=hermitian)
        kept = values > np.maximum(atol, rtol * values.max(-1, keepdims=True, initial=0))
        scaled = u * np.where(kept, 1 / values, 0)[..., None, :]
        return ((scaled @ vh).swapaxes(-1, -2).conj(),)

    def results(self, *inputs: Spec) -> Sequence[Spec]:
        *batch, rows, columns = inputs[0].shape
        return (inputs[0].like((*batch, columns, rows)),)

    def gradients(self, grads: Grads, *saved: Tensor) -> Grads:
        a, inverse, grad = saved[0], saved[-1], grads[0]
        # Each product is ordered so as never to be square in the longer side.
        is_wide = a.shape[-2] < a.shape[-1]
        a, inverse, grad = (adjoint(x) if is_wide else x for x in (a, inverse, grad))
        back = adjoint(inverse)
        left, right = adjoint(grad) @ (inverse @ back), back @ (inverse @ adjoint(grad))
        total = left - a @ (inverse @ left) + right - right @ (inverse @ a) - back @ (grad @ back)
        return adjoint(total) if is_wide else total, None, None


@full_precision
def pinv(
    A: Tensor,
    rcond: Tolerance = None,
    hermitian: bool = False,
    *,
    atol: Tolerance = None,
    rtol: Tolerance = None,
) -> Tensor:
    """The Moore-Penrose inverse. It drops the singular values that `matrix_rank` does not count."""
    require_matrices("linalg.pinv", A, square=hermitian)
    tolerances = _tolerances(A, atol, rtol if rcond is None else rcond)
    return _PseudoInverse("linalg.pinv", bool(hermitian)).apply(A, *tolerances)[0]


@full_precision
def lstsq(
    A: Tensor, B: Tensor, rcond: float | None = None, *, driver: str | None = None
) -> LeastSquares:
    """The shortest `X` that brings `A @ X` closest to `B`.

    `driver` decides which other results are not empty: "gelsy" has the rank, "gels" the residuals,
    and "gelsd" and "gelss" have those and the singular values.
    """
    require_matrices("linalg.lstsq", A, B)
    if (driver := driver or "gelsy") not in ("gels", "gelsy", "gelsd", "gelss"):
        raise ShapeError(f"linalg.lstsq: expected gels, gelsy, gelsd or gelss, got {driver!r}")
    is_vector = B.ndim == 1 or B.shape == A.shape[:-1]
    b = B.unsqueeze(-1) if is_vector else B
    if b.ndim < 2 or b.shape[-2] != A.shape[-2]:
        raise ShapeError(
            f"linalg.lstsq: expected as many rows in B as in A, got shapes {list(A.shape)} "
            f"and {list(B.shape)}"
        )
    rcond = 0 if driver == "gels" else rcond if rcond is None or rcond >= 0 else finfo(A.dtype).eps
    x = pinv(A, rcond) @ b
    residuals = values = A.new_empty(0, dtype=A.dtype.to_real())
    rank, columns = A.new_empty(0, dtype=int64), A.shape[-1]
    if driver != "gels":
        sizes = svdvals(A.detach())
        rank = _significant(sizes, *_tolerances(A, None, rcond)).sum(-1).expand(x.shape[:-2])
        values = values if driver == "gelsy" else sizes.expand(*x.shape[:-2], -1)
    if (
        driver != "gelsy"
        and A.shape[-2] > columns
        and (driver == "gels" or (rank == columns).all())
    ):
        residuals = (A @ x - b).abs().square().sum(-2)
    return LeastSquares(x.squeeze(-1) if is_vector else x, residuals, rank, values)
