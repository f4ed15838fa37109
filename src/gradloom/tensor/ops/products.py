"""The named forms of the matrix product."""

from __future__ import annotations

from typing import Any

from gradloom.graph.spec import ShapeError, broadcast_shapes
from gradloom.tensor.core import DTypeError, Tensor, method, require_tensor
from gradloom.tensor.ops.matmul import autocast, check_factors, matmul, product
from gradloom.tensor.ops.writes import in_place

__all__ = ["addmm", "baddbmm", "bmm", "dot", "mm", "mv", "outer"]


def _require_ranks(op: str, a: Tensor, b: Tensor, ranks: tuple[int, int]) -> None:
    require_tensor(op, a, b)
    if (a.ndim, b.ndim) != ranks or a.shape[:-2] != b.shape[:-2]:
        batch = " with one batch size" * (ranks[0] > 2)
        raise ShapeError(
            f"{op}: expected a {ranks[0]}-D and a {ranks[1]}-D tensor{batch}, "
            f"got shapes {list(a.shape)} and {list(b.shape)}"
        )


def _factors(op: str, a: Tensor, b: Tensor, ranks: tuple[int, int]) -> tuple[Tensor, Tensor]:
    _require_ranks(op, a, b, ranks)
    a, b = autocast(a, b)
    check_factors(op, a, b, -2)
    return a, b


@method
def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """`[m, k] @ [k, n]`."""
    return product("mm", *_factors("mm", input, mat2, (2, 2)))


@method
def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """`[batch, m, k] @ [batch, k, n]`."""
    return product("bmm", *_factors("bmm", input, mat2, (3, 3)))


@method
def mv(input: Tensor, vec: Tensor) -> Tensor:
    """`[m, k] @ [k]`."""
    return matmul(*_factors("mv", input, vec, (2, 1)))


@method
def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """`[k] @ [k]`."""
    return matmul(*_factors("dot", input, tensor, (1, 1)))


@method
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """`out[i, j] = input[i] * vec2[j]`."""
    _require_ranks("outer", input, vec2, (1, 1))
    return input.unsqueeze(1) * vec2


def _added(op: str, addend: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    require_tensor(op, addend)
    (addend,), shape = autocast(addend), (*a.shape[:-1], b.shape[-1])
    if addend.dtype is not a.dtype:
        raise DTypeError(f"{op}: expected an input of {a.dtype}, got {addend.dtype}")
    if broadcast_shapes(op, [shape, addend._spec.shape]) != shape:
        raise ShapeError(
            f"{op}: expected an input that broadcasts to {list(shape)}, got {list(addend.shape)}"
        )
    # A `beta` of zero ignores the input, NaN included.
    scaled = addend if beta == 1 else addend * beta if beta else addend.clone().zero_()
    return product(op, a, b, scaled) if alpha == 1 else scaled.add(product(op, a, b), alpha=alpha)


@method
def addmm(input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`beta * input + alpha * mm(mat1, mat2)`."""
    return _added("addmm", input, *_factors("addmm", mat1, mat2, (2, 2)), beta, alpha)


@method
def baddbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2)`."""
    return _added("baddbmm", input, *_factors("baddbmm", batch1, batch2, (3, 3)), beta, alpha)


in_place(addmm)
in_place(baddbmm)
