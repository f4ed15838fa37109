"""The named forms of the matrix product."""

from __future__ import annotations

from functools import reduce
from itertools import chain
from math import prod
from typing import Any

from gradloom.graph.spec import ShapeError, broadcast_shapes
from gradloom.tensor.core import DTypeError, Tensor, axis_of, method, require_tensor
from gradloom.tensor.ops.matmul import autocast, check_factors, matmul, product
from gradloom.tensor.ops.views import integers
from gradloom.tensor.ops.writes import in_place

__all__ = [
    "addbmm", "addmm", "addmv", "addr", "baddbmm", "bmm", "chain_matmul", "dot", "inner",
    "kron", "mm", "mv", "outer", "tensordot", "vdot",
]  # fmt: skip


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
def __rmatmul__(self: Tensor, other: Any) -> Tensor:
    """`matmul(other, self)`."""
    return matmul(other, self) if isinstance(other, Tensor) else NotImplemented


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
def vdot(input: Tensor, other: Tensor) -> Tensor:
    """`dot`, with `input` conjugated."""
    return dot(input.conj() if input.dtype.is_complex else input, other)


@method
def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """`out[i, j] = input[i] * vec2[j]`."""
    _require_ranks("outer", input, vec2, (1, 1))
    return input.unsqueeze(1) * vec2


def _scaled(addend: Tensor, beta: Any) -> Tensor:
    """A `beta` of zero ignores the input, NaN included."""
    return addend if beta == 1 else addend * beta if beta else addend.clone().zero_()


def _added(op: str, addend: Tensor, a: Tensor, b: Tensor, beta: Any, alpha: Any) -> Tensor:
    require_tensor(op, addend)
    (addend,), shape = autocast(addend), (*a.shape[:-1], b.shape[-1])
    if addend.dtype is not a.dtype:
        raise DTypeError(f"{op}: expected an input of {a.dtype}, got {addend.dtype}")
    if broadcast_shapes(op, [shape, addend._spec.shape]) != shape:
        raise ShapeError(
            f"{op}: expected an input that broadcasts to {list(shape)}, got {list(addend.shape)}"
        )
    scaled = _scaled(addend, beta)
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


@method
def addbmm(
    input: Tensor, batch1: Tensor, batch2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    """`beta * input + alpha * bmm(batch1, batch2).sum(0)`."""
    a, b = _factors("addbmm", batch1, batch2, (3, 3))
    return _added("addbmm", input, a.transpose(0, 1).flatten(1), b.flatten(0, 1), beta, alpha)


@method
def addmv(input: Tensor, mat: Tensor, vec: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`beta * input + alpha * mv(mat, vec)`."""
    a, b = _factors("addmv", mat, vec, (2, 1))
    return _added("addmv", input.unsqueeze(-1), a, b.unsqueeze(1), beta, alpha).squeeze(1)


@method
def addr(input: Tensor, vec1: Tensor, vec2: Tensor, *, beta: Any = 1, alpha: Any = 1) -> Tensor:
    """`beta * input + alpha * outer(vec1, vec2)`."""
    pairs = outer(vec1, vec2)
    return _scaled(input.expand(pairs.shape), beta).add(pairs, alpha=alpha)


for _function in (addbmm, addmm, addmv, addr, baddbmm):
    in_place(_function)


def chain_matmul(*matrices: Tensor) -> Tensor:
    """The product of the matrices."""
    if not matrices:
        raise ValueError("chain_matmul: expected at least one matrix")
    return reduce(mm, matrices[1:], matrices[0].clone())


def tensordot(a: Tensor, b: Tensor, dims: Any = 2) -> Tensor:
    """Sum the products over the last `dims` of `a` and the first of `b`, or over two lists."""
    dims = dims.tolist() if isinstance(dims, Tensor) and dims.numel() > 1 else dims
    if not isinstance(dims, list | tuple):
        if not 0 <= (count := int(dims)) <= min(a.ndim, b.ndim):
            raise ShapeError(f"tensordot: expected dims in [0, {min(a.ndim, b.ndim)}], got {count}")
        dims = [*range(-count, 0)], [*range(count)]
    left, right = (
        [axis_of("tensordot", dim, x.ndim, scalars=False) for dim in integers("tensordot", (its,))]
        for x, its in zip((a, b), dims, strict=True)
    )
    depths = [[x.shape[axis] for axis in axes] for x, axes in ((a, left), (b, right))]
    if len(left) != len(right) or any(m != n and 1 not in (m, n) for m, n in zip(*depths)):
        raise ShapeError(f"tensordot: expected equal sizes, got {depths[0]} and {depths[1]}")
    depth = broadcast_shapes("tensordot", [*map(tuple, depths)])
    a, b = a.movedim(left, [*range(-len(left), 0)]), b.movedim(right, [*range(len(right))])
    rows, columns = a.shape[: a.ndim - len(left)], b.shape[len(right) :]
    a = a.expand(rows + depth).reshape(prod(rows), prod(depth))
    b = b.expand(depth + columns).reshape(prod(depth), prod(columns))
    return product("tensordot", *_factors("tensordot", a, b, (2, 2))).view(rows + columns)


@method
def inner(input: Tensor, other: Tensor) -> Tensor:
    """Sum the products over the last dimension of each. With a scalar, just multiply."""
    if not (input.ndim and other.ndim):
        return input * other
    if input.shape[-1] != other.shape[-1]:
        raise ShapeError(
            f"inner: expected equal last sizes, got {list(input.shape)} and {list(other.shape)}"
        )
    return tensordot(input, other, ([-1], [-1]))


@method
def kron(input: Tensor, other: Tensor) -> Tensor:
    """The Kronecker product: a block `element * other` for each element of `input`."""
    rank = max(input.ndim, other.ndim)
    outers, inners = ((1,) * (rank - x.ndim) + x._spec.shape for x in (input, other))
    a = input.view([*chain(*((size, 1) for size in outers))])
    b = other.view([*chain(*((1, size) for size in inners))])
    return (a * b).reshape([m * n for m, n in zip(outers, inners)])
