"""Helpers for writing a distribution."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from numbers import Real
from typing import Any, Generic, TypeVar

import gradloom as gl
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import Tensor, kind_of

__all__ = [
    "broadcast_all", "clamp_probs", "euler_constant", "lazy_property", "logits_to_probs",
    "probs_to_logits", "tril_matrix_to_vec", "vec_to_tril_matrix",
]  # fmt: skip

euler_constant = 0.5772156649015329
Value = TypeVar("Value")


class lazy_property(Generic[Value]):
    """An attribute that is computed when it is first read, with gradients even under `no_grad`."""

    def __init__(self, wrapped: Callable[[Any], Value]) -> None:
        self.wrapped, self.__doc__ = wrapped, wrapped.__doc__

    def __get__(self, instance: Any, owner: type | None = None) -> Value:
        if instance is None:
            return self  # type: ignore[return-value]
        with gl.enable_grad():
            setattr(instance, self.wrapped.__name__, value := self.wrapped(instance))
        return value


def as_tensors(*values: Any) -> list[Tensor]:
    """Numbers take the device of the first tensor, and its type if that is floating."""
    like = next((x for x in values if isinstance(x, Tensor)), None)
    device = None if like is None else like.device
    dtype = like.dtype if like is not None and like.is_floating_point() else gl.get_default_dtype()
    for x in values:
        if not isinstance(x, Tensor | Real):
            raise ValueError(f"distributions: expected a Tensor or a number, got {kind_of(x)}")
    return [
        x if isinstance(x, Tensor) else gl.full((), x, dtype=dtype, device=device) for x in values
    ]


def broadcast_all(*values: Any) -> tuple[Tensor, ...]:
    """Tensors and numbers, as tensors of one shape."""
    tensors = as_tensors(*values)
    alike = all(x.shape == tensors[0].shape for x in tensors)
    return tuple(tensors) if alike else gl.broadcast_tensors(*tensors)


def clamp_probs(probs: Tensor) -> Tensor:
    """Keep probabilities a rounding error away from 0 and 1."""
    eps = gl.finfo(probs.dtype).eps
    return probs.clamp(eps, 1 - eps)


def logits_to_probs(logits: Tensor, is_binary: bool = False) -> Tensor:
    """The softmax along the last dimension, or the sigmoid if `is_binary`."""
    return logits.sigmoid() if is_binary else logits.softmax(-1)


def probs_to_logits(probs: Tensor, is_binary: bool = False) -> Tensor:
    """The logarithms of the probabilities, or of their odds if `is_binary`. They are finite."""
    probs = clamp_probs(probs)
    return probs.log() - (-probs).log1p() if is_binary else probs.log()


def _triangle(op: str, size: int, diag: int, like: Tensor) -> Tensor:
    """Where a lower triangle lies in a flattened matrix."""
    if not -size <= diag < size:
        raise ValueError(f"{op}: expected a diag in [{-size}, {size - 1}], got {diag}")
    places = [i * size + j for i in range(size) for j in range(min(size, i + diag + 1))]
    return gl.tensor(places, dtype=gl.int64, device=like.device)


def tril_matrix_to_vec(mat: Tensor, diag: int = 0) -> Tensor:
    """The elements on and below the diagonal `diag`, row by row."""
    return mat.flatten(-2).index_select(
        -1, _triangle("tril_matrix_to_vec", mat.shape[-1], diag, mat)
    )


def triangle_side(op: str, count: int) -> int:
    """The rows of a triangle of `count` elements."""
    if (side := math.isqrt(2 * count)) * (side + 1) != 2 * count:
        raise ShapeError(f"{op}: expected the elements of a triangle, such as 3 or 6, got {count}")
    return side


def vec_to_tril_matrix(vec: Tensor, diag: int = 0) -> Tensor:
    """The inverse of `tril_matrix_to_vec`, with zeros elsewhere."""
    size = (
        triangle_side(op := "vec_to_tril_matrix", vec.shape[-1] + max(diag, 0) * (diag + 1) // 2)
        - diag
    )
    flat = vec.new_zeros(*vec.shape[:-1], size * size)
    return flat.index_copy(-1, _triangle(op, size, diag, vec), vec).unflatten(-1, (size, size))


def _sum_rightmost(value: Any, dim: int) -> Any:
    return value.sum(tuple(range(-dim, 0))) if dim else value


def _standard_normal(shape: Sequence[int], dtype: Any, device: Any) -> Tensor:
    return gl.randn(shape, dtype=dtype, device=device)


def log_beta(a: Tensor, b: Tensor) -> Tensor:
    return a.lgamma() + b.lgamma() - (a + b).lgamma()


def diagonal_of(matrices: Tensor) -> Tensor:
    return matrices.diagonal(0, -2, -1)
