"""Weights that keep a form as they train: normalised, of spectral norm 1, or orthogonal."""

from __future__ import annotations

from functools import partial
from typing import Any

from gradloom import linalg
from gradloom.nn.module import Module
from gradloom.nn.utils.parametrize import AnyModule, register_parametrization
from gradloom.nn.utils.rescaling import (
    as_matrix,
    first_vectors,
    norm_except_dim,
    output_axis,
    power_iteration,
    tensor_named,
    unit,
    with_norm,
)
from gradloom.tensor.core import Tensor
from gradloom.tensor.mode import no_grad
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.linalg.factorizations import geqrf

__all__ = ["orthogonal", "spectral_norm", "weight_norm"]


class _WeightNorm(Module):
    def __init__(self, dim: int | None = 0) -> None:
        super().__init__()
        self.dim = -1 if dim is None else dim

    def forward(self, weight_g: Tensor, weight_v: Tensor) -> Tensor:
        return with_norm(weight_v, weight_g, self.dim)

    def right_inverse(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return norm_except_dim(weight, 2, self.dim), weight


def _rename_old_keys(name: str, state: dict[str, Any], prefix: str, *_: Any) -> None:
    keys = f"{prefix}{name}_g", f"{prefix}{name}_v"
    if all(key in state for key in keys):
        for number, key in enumerate(keys):
            state[f"{prefix}parametrizations.{name}.original{number}"] = state.pop(key)


def weight_norm(module: AnyModule, name: str = "weight", dim: int | None = 0) -> AnyModule:
    """Train the tensor as `g * v / |v|`, with a norm for each index of `dim`, or one for None.

    The module also loads the keys of the older `nn.utils.weight_norm`.
    """
    register_parametrization(module, name, _WeightNorm(dim), unsafe=True)
    module._register_load_state_dict_pre_hook(partial(_rename_old_keys, name))
    return module


class _SpectralNorm(Module):
    def __init__(
        self, weight: Tensor, n_power_iterations: int = 1, dim: int = 0, eps: float = 1e-12
    ) -> None:
        super().__init__()
        self.n_power_iterations, self.dim, self.eps = n_power_iterations, dim, eps
        if weight.ndim > 1:
            matrix = as_matrix(weight, dim)
            for name, vector in zip(("_u", "_v"), first_vectors(matrix, n_power_iterations, eps)):
                self.register_buffer(name, vector)
            power_iteration(matrix.t(), self._v, self._u, 15, eps)

    def forward(self, weight: Tensor) -> Tensor:
        if weight.ndim == 1:
            return unit(weight, self.eps)
        matrix = as_matrix(weight, self.dim)
        if self.training:
            power_iteration(matrix.t(), self._v, self._u, self.n_power_iterations, self.eps)
        return weight / self._u.dot(matrix @ self._v)

    def right_inverse(self, value: Tensor) -> Tensor:
        return value


def spectral_norm(
    module: AnyModule,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> AnyModule:
    """Divide the tensor, as a matrix with the rows `dim`, by its largest singular value.

    Each read in training improves the estimate by `n_power_iterations` steps.
    """
    weight, dim = tensor_named("spectral_norm", module, name), output_axis(module, dim)
    return register_parametrization(
        module, name, _SpectralNorm(weight, n_power_iterations, dim, eps)
    )


def _identity(like: Tensor) -> Tensor:
    eye = like.new_zeros(like.shape)
    eye.diagonal(0, -2, -1).fill_(1)
    return eye


def _orthonormal(tall: Tensor) -> Tensor:
    q, r = linalg.qr(tall)
    return q * r.diagonal(0, -2, -1).sgn().unsqueeze(-2)


class _Orthogonal(Module):
    def __init__(self, weight: Tensor, orthogonal_map: str, *, use_trivialization: bool) -> None:
        super().__init__()
        self.shape, self.orthogonal_map = weight.shape, orthogonal_map
        if use_trivialization:
            self.register_buffer("base", None)

    def forward(self, X: Tensor) -> Tensor:
        if is_wide := X.shape[-2] < X.shape[-1]:
            X = X.mT
        *batch, rows, columns = X.shape
        if self.orthogonal_map == "householder":
            below = X.tril(-1)
            q = linalg.householder_product(below, 2 / (1 + below.square().sum(-2)))
            # The diagonal holds each column's sign, and is not trained.
            q = q * X.diagonal(0, -2, -1).int().unsqueeze(-2)
        else:
            lower = cat([X.tril(), X.new_zeros(*batch, rows, rows - columns)], -1)
            skew = lower - lower.mT.conj()
            if self.orthogonal_map == "matrix_exp":
                q = linalg.matrix_exp(skew)[..., :columns]
            else:
                eye = _identity(skew)
                q = linalg.solve(eye - skew / 2, eye + skew / 2)[..., :columns]
        q = self.base @ q if hasattr(self, "base") else q
        return q.mT if is_wide else q

    @no_grad()
    def right_inverse(self, Q: Tensor) -> Tensor:
        if Q.shape != self.shape:
            raise ValueError(f"orthogonal: expected shape {list(self.shape)}, got {list(Q.shape)}")
        tall = Q.mT if (is_wide := Q.shape[-2] < Q.shape[-1]) else Q
        if hasattr(self, "base"):
            # The value goes into the base, filled up to a square, and the map starts as identity.
            *batch, rows, columns = tall.shape
            filler = tall.new_empty(*batch, rows, rows - columns).normal_()
            self.base = _orthonormal(cat([tall, filler], -1))
            return -_identity(Q)
        if self.orthogonal_map != "householder":
            raise NotImplementedError("orthogonal: assigning needs use_trivialization=True")
        reflectors, factors = geqrf(tall)
        # LAPACK skips a reflection that is not needed, where `forward` always makes one.
        signs = reflectors.diagonal(0, -2, -1)
        signs.copy_(signs.sign().where(factors != 0, -signs.sign()))
        return reflectors.mT if is_wide else reflectors


def orthogonal(
    module: AnyModule,
    name: str = "weight",
    orthogonal_map: str | None = None,
    *,
    use_trivialization: bool = True,
) -> AnyModule:
    """Keep the rows or the columns of a matrix, whichever are fewer, orthonormal.

    `orthogonal_map` is "matrix_exp" (the default for a square), "cayley" or "householder". With
    `use_trivialization`, the map turns a fixed orthogonal base, which training starts from.
    """
    if (weight := tensor_named("orthogonal", module, name)).ndim < 2:
        raise ValueError(f"orthogonal: expected matrices, got shape {list(weight.shape)}")
    is_complex = weight.dtype.is_complex
    if orthogonal_map is None:
        is_square = weight.shape[-1] == weight.shape[-2]
        orthogonal_map = "matrix_exp" if is_square or is_complex else "householder"
    if orthogonal_map not in (maps := ["matrix_exp", "cayley", "householder"][: 3 - is_complex]):
        raise ValueError(f"orthogonal: expected a map in {maps}, got {orthogonal_map!r}")
    step = _Orthogonal(weight, orthogonal_map, use_trivialization=use_trivialization)
    return register_parametrization(module, name, step, unsafe=True)
