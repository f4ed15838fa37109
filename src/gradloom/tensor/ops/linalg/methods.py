"""The linear algebra that PyTorch has outside `linalg`, often with other arguments."""

from __future__ import annotations

from typing import NamedTuple

from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import Tensor, method, require_tensor
from gradloom.tensor.ops.linalg import factorizations, products, solving, spectra
from gradloom.tensor.ops.linalg.factorizations import (
    QRFactors,
    cholesky_inverse,
    cholesky_solve,
    geqrf,
    lu_unpack,
    ormqr,
)
from gradloom.tensor.ops.linalg.products import matrix_exp, matrix_power
from gradloom.tensor.ops.linalg.routine import adjoint, full_precision
from gradloom.tensor.ops.linalg.solving import det, logdet, slogdet
from gradloom.tensor.ops.sampling import randn

__all__ = [
    "chain_matmul", "cholesky", "cholesky_inverse", "cholesky_solve", "cross", "det", "geqrf",
    "inverse", "logdet", "lu", "lu_solve", "lu_unpack", "matrix_exp", "matrix_power", "orgqr",
    "ormqr", "pca_lowrank", "pinverse", "qr", "slogdet", "svd", "svd_lowrank", "triangular_solve",
]  # fmt: skip


class SingularColumns(NamedTuple):
    U: Tensor
    S: Tensor
    V: Tensor


class TriangularSolution(NamedTuple):
    solution: Tensor
    cloned_coefficient: Tensor


@method
def inverse(input: Tensor) -> Tensor:
    """As `linalg.inv`."""
    return solving.inv(input)


@method
def pinverse(input: Tensor, rcond: float = 1e-15) -> Tensor:
    """As `linalg.pinv`, with another default."""
    return spectra.pinv(input, rcond)


@method
def cholesky(input: Tensor, upper: bool = False) -> Tensor:
    """As `linalg.cholesky`."""
    return factorizations.cholesky(input, upper=upper)


@method
def qr(input: Tensor, some: bool = True) -> QRFactors:
    """As `linalg.qr`. `Q` is square unless `some`."""
    return factorizations.qr(input, "reduced" if some else "complete")


@method
def orgqr(input: Tensor, input2: Tensor) -> Tensor:
    """As `linalg.householder_product`."""
    return factorizations.householder_product(input, input2)


@method
def lu(A: Tensor, pivot: bool = True, get_infos: bool = False) -> tuple[Tensor, ...]:
    """As `linalg.lu_factor`, or `lu_factor_ex` with `get_infos`."""
    return factorizations.lu_factor_ex(A, pivot=pivot)[: 3 if get_infos else 2]


@method
def lu_solve(input: Tensor, LU_data: Tensor, LU_pivots: Tensor) -> Tensor:
    """As `linalg.lu_solve`, with the right-hand side first."""
    return factorizations.lu_solve(LU_data, LU_pivots, input)


@method
def triangular_solve(
    input: Tensor,
    A: Tensor,
    upper: bool = True,
    transpose: bool = False,
    unitriangular: bool = False,
) -> TriangularSolution:
    """As `linalg.solve_triangular`, with the right-hand side first. It also returns a copy of A."""
    a = A.mT if transpose else A
    x = solving.solve_triangular(a, input, upper=upper != transpose, unitriangular=unitriangular)
    return TriangularSolution(x, A.expand(*x.shape[:-2], -1, -1).clone())


@method
def svd(input: Tensor, some: bool = True, compute_uv: bool = True) -> SingularColumns:
    """As `linalg.svd`, but it returns `V` and not its transpose, and is reduced by default."""
    if compute_uv:
        u, values, vh = spectra.svd(input, not some)
        return SingularColumns(u, values, adjoint(vh))
    values = spectra.svdvals(input)
    u, v = (input.new_zeros(*input.shape[:-2], size, size) for size in input.shape[-2:])
    return SingularColumns(u, values, v)


@method
def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """As `linalg.cross`, by default along the first dimension of size 3."""
    require_tensor("cross", input, other)
    if dim is None:
        dim = input.shape.index(3) if 3 in input.shape else -1
    return products.cross(input, other, dim=dim)


def chain_matmul(*matrices: Tensor) -> Tensor:
    """As `linalg.multi_dot`."""
    return matrices[0].clone() if len(matrices) == 1 else products.multi_dot(matrices)


@full_precision
def svd_lowrank(
    A: Tensor, q: int | None = 6, niter: int | None = 2, M: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor]:
    """About `svd(A - M)` to rank `q`, from a random subspace and `niter` power iterations."""
    require_tensor("svd_lowrank", A)
    if A.ndim < 2:
        raise ShapeError(f"svd_lowrank: expected [..., rows, columns], got shape {list(A.shape)}")
    a = A if M is None else A - M
    probe = randn(a.shape[-1], 6 if q is None else q, dtype=a.dtype, device=a.device)
    basis = qr(a @ probe).Q
    for _ in range(2 if niter is None else niter):
        basis = qr(a @ qr(adjoint(a) @ basis).Q).Q
    u, values, v = svd(adjoint(adjoint(a) @ basis))
    return basis @ u, values, v


def pca_lowrank(
    A: Tensor, q: int | None = None, center: bool = True, niter: int = 2
) -> tuple[Tensor, Tensor, Tensor]:
    """`svd_lowrank` of rows of samples. The columns of `V` are the principal directions."""
    require_tensor("pca_lowrank", A)
    most = min(A.shape[-2:])
    if not 0 <= (q := min(6, most) if q is None else q) <= most or niter < 0:
        raise ValueError(
            f"pca_lowrank: expected a q from 0 to {most} and a niter from 0, got {q} and {niter}"
        )
    return svd_lowrank(A, q, niter, A.mean(-2, keepdim=True) if center else None)
