"""Stacks of NumPy matrices: LAPACK's routines, and those that NumPy does not expose.

A `status` is LAPACK's `info`: 0 for success, or else the place of the failure, counted from 1.
"""

from __future__ import annotations

from collections.abc import Callable
from math import comb, perm
from typing import Any

import numpy as np

Array = np.ndarray
SINGULAR = "expected an invertible matrix, got a singular one: diagonal element {} of U is zero"
INDEFINITE = "expected a positive-definite matrix; its minor of order {} is not positive-definite"


class LinAlgError(RuntimeError):
    """A matrix is singular or not positive-definite, or an iteration did not converge."""


def check(op: str | None, status: Array, problem: str) -> None:
    """Raise for the first failure, unless `op` is None."""
    if op is not None and status.any():
        place = int(np.flatnonzero(status)[0])
        where = f" (batch element {place})" * bool(status.ndim)
        raise LinAlgError(f"{op}: {problem.format(status.flat[place])}{where}")


def converging(op: str, function: Callable[..., Any], *args: Any, **options: Any) -> Any:
    try:
        return function(*args, **options)
    except np.linalg.LinAlgError:
        raise LinAlgError(
            f"{op}: failed to converge; expected finite values, and not too ill-conditioned"
        ) from None


def _adjoint(a: Array) -> Array:
    return a.swapaxes(-1, -2).conj()


def _diagonal(a: Array) -> Array:
    return a.diagonal(0, -2, -1)


def _first(faults: Array) -> Array:
    """The status, from a flag for each place."""
    return (~faults).cumprod(-1).sum(-1) * faults.any(-1) + faults.any(-1)


def solve_triangular(a: Array, b: Array, upper: bool, unit: bool) -> tuple[Array]:
    if upper:
        flipped = np.ascontiguousarray(a[..., ::-1, ::-1])
        return (solve_triangular(flipped, b[..., ::-1, :], False, unit)[0][..., ::-1, :],)
    _substitute(a, x := b.copy(), unit)
    return (x,)


def _substitute(lower: Array, x: Array, unit: bool) -> None:
    """In place. Halving leaves most of the work to matrix products."""
    if (size := lower.shape[-1]) > 1:
        half = size // 2
        _substitute(lower[..., :half, :half], x[..., :half, :], unit)
        x[..., half:, :] -= lower[..., half:, :half] @ x[..., :half, :]
        _substitute(lower[..., half:, half:], x[..., half:, :], unit)
    elif size and not unit:
        x /= lower


def lu_factor(a: Array, pivot: bool, op: str | None) -> tuple[Array, Array, Array]:
    """A column of L and a row of U at a time. Both share a matrix; pivots count from 1."""
    *batch, rows, columns = a.shape
    lu = a.reshape(count := int(np.prod(batch)), rows, columns).copy()
    pivots, each = np.empty((count, min(rows, columns)), np.int32), np.arange(count)
    for j in range(min(rows, columns)):
        lu[:, j:, j : j + 1] -= lu[:, j:, :j] @ lu[:, :j, j : j + 1]
        sizes = abs(lu[:, j:, j].real) + abs(lu[:, j:, j].imag)
        pivots[:, j] = best = j + sizes.argmax(1) * pivot
        lu[each, j], lu[each, best] = lu[each, best], lu[each, j]
        lu[:, j : j + 1, j + 1 :] -= lu[:, j : j + 1, :j] @ lu[:, :j, j + 1 :]
        lu[:, j + 1 :, j] /= np.where(lu[:, j, j] == 0, 1, lu[:, j, j])[:, None]
    factors = lu.reshape(a.shape)
    check(op, status := _first(_diagonal(factors) == 0), SINGULAR)
    return factors, pivots.reshape(*batch, min(rows, columns)) + 1, status


def row_order(pivots: Array, rows: int) -> tuple[Array]:
    """The rows of a matrix, in the order that its pivots' swaps leave them."""
    if ((pivots < 1) | (pivots > rows)).any():
        raise ValueError(f"lu: expected pivots from 1 to {rows}, as lu_factor gives them")
    swaps = pivots.reshape(count := int(np.prod(pivots.shape[:-1])), pivots.shape[-1]) - 1
    order, each = np.tile(np.arange(rows), (count, 1)), np.arange(count)
    for j, other in enumerate(swaps.T):
        order[each, j], order[each, other] = order[each, other], order[each, j]
    return (order.reshape(*pivots.shape[:-1], rows),)


def solve(a: Array, b: Array, op: str | None) -> tuple[Array, Any]:
    try:
        return np.linalg.solve(a, b), 0
    except np.linalg.LinAlgError:
        # NumPy does not say which matrix failed, nor where. LAPACK worked in double precision.
        lu, pivots, status = lu_factor(a.astype(np.result_type(a, np.float64)), True, None)
    # Another order of rounding may leave a tiny pivot where LAPACK met a zero.
    is_singular = np.linalg.slogdet(a).sign == 0
    check(op, status := np.where(status, status, is_singular * a.shape[-1]), SINGULAR)
    ordered = np.take_along_axis(b, row_order(pivots, a.shape[-1])[0][..., None], -2)
    (halfway,) = solve_triangular(lu, ordered, upper=False, unit=True)
    return solve_triangular(lu, halfway, upper=True, unit=False)[0], status


def cholesky(a: Array, op: str | None) -> tuple[Array, Any]:
    try:
        if not np.isnan(_diagonal(lower := np.linalg.cholesky(a))).any():
            return lower, 0
    except np.linalg.LinAlgError:
        pass
    # Again, a column at a time, to learn which matrices failed, and where.
    lower = np.tril(a)
    for j in range(a.shape[-1]):
        column = lower[..., j:, j : j + 1]
        column -= lower[..., j:, :j] @ _adjoint(lower[..., j : j + 1, :j])
        column /= np.sqrt(column[..., :1, :].real)
    status = _first(np.isnan(_diagonal(lower)))
    check(op, status, INDEFINITE)
    return lower, status


def cofactors(a: Array) -> tuple[Array]:
    """The determinant's gradient, which exists at a singular matrix too."""
    determinants = np.linalg.det(a)
    if (determinants != 0).all():
        return (_adjoint(determinants[..., None, None] * np.linalg.inv(a)),)
    u, values, vh = converging("det", np.linalg.svd, a)
    others = np.where(np.eye(a.shape[-1], dtype=bool), 1, values[..., None, :]).prod(-1)
    return (np.linalg.det(u @ vh).conj()[..., None, None] * (u * others[..., None, :]) @ vh,)


def matrix_exp(a: Array) -> tuple[Array]:
    """Padé's approximant of degree 13, for a matrix that is halved until its norm is below 4."""
    a = a.astype(np.result_type(a, np.float64))
    norms = abs(a).sum(-2, keepdims=True).max(-1, keepdims=True, initial=0)
    halvings = np.maximum(np.frexp(norms)[1] - 2, 0)
    a = np.where(np.isfinite(norms), a * 0.5**halvings, 0)
    square, eye = a @ a, np.eye(a.shape[-1])
    weights = [comb(13, n) / perm(26, n) for n in range(14)]
    even, odd = weights[12] * eye, weights[13] * eye
    for n in range(10, -1, -2):
        even, odd = even @ square + weights[n] * eye, odd @ square + weights[n + 1] * eye
    odd = odd @ a
    result = np.linalg.solve(even - odd, even + odd)
    for done in range(halvings.max(initial=0)):
        result = np.where(done < halvings, result @ result, result)
    return (np.where(np.isfinite(norms), result, np.nan),)


def reflectors(a: Array) -> tuple[Array, Array]:
    packed, scales = np.linalg.qr(a, "raw")
    return packed.swapaxes(-1, -2), scales
