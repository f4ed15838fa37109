"""Products, sums and rearrangements of sparse tensors."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, prod
from typing import Any

from gradloom.graph.dtypes import DType, promote_types
from gradloom.graph.formats import sparse_coo
from gradloom.graph.spec import ShapeError, broadcast_shapes
from gradloom.tensor.core import DTypeError, Tensor, axis_of, kind_of
from gradloom.tensor.ops.gathering import counting
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.lookup import check_range
from gradloom.tensor.ops.matmul import autocast
from gradloom.tensor.ops.reductions import Dims, reduced_axes
from gradloom.tensor.ops.sorting import searchsorted
from gradloom.tensor.ops.sparse.tensor import (
    HANDLERS,
    SparseTensor,
    flat_places,
    handles,
    summed_into,
    unsupported,
)
from gradloom.tensor.ops.views import integers


def require_sparse(op: str, x: Any) -> SparseTensor:
    if not isinstance(x, SparseTensor):
        raise TypeError(f"{op}: expected a sparse tensor, got a dense {kind_of(x)}")
    return x


def _unsorted(indices: Tensor, values: Tensor, shape: Sequence[int]) -> SparseTensor:
    return SparseTensor(indices, values, shape, False, sparse_coo)


def _sparse_axis(op: str, x: SparseTensor, dim: int) -> int:
    if (axis := axis_of(op, dim, x.ndim)) >= x.sparse_dim():
        raise NotImplementedError(f"{op}: expected a sparse dimension, got the dense one {dim}")
    return axis


def _converted(name: str, x: SparseTensor, *args: Any, **options: Any) -> Any:
    values = getattr(require_sparse(name, x)._entries, name)(*args, **options)
    return x if values is x._entries else x._with(values) if isinstance(values, Tensor) else values


def _mapped(name: str, x: SparseTensor, *args: Any, **options: Any) -> SparseTensor:
    """For a function that takes 0 to 0."""
    return _converted(name, require_sparse(name, x).coalesce(), *args, **options)


for _name in "bfloat16 bool cpu cuda double float half int long neg pin_memory".split():  # noqa: SIM905
    HANDLERS[_name] = partial(_converted, _name)
for _name in "abs ceil expm1 floor isinf isnan log1p relu round sign sin sqrt square tanh".split():  # noqa: SIM905
    HANDLERS[_name] = partial(_mapped, _name)


@handles("to", "type_as")
def _to(x: Tensor, *targets: Any, **options: Any) -> Tensor:
    plain = [each._entries if isinstance(each, SparseTensor) else each for each in targets]
    is_sparse = isinstance(x, SparseTensor)
    return _converted("to", x, *plain, **options) if is_sparse else x.to(*plain, **options)  # type: ignore[arg-type]


@handles("type")
def _type(x: SparseTensor, dtype: Any = None, **options: Any) -> Any:
    if dtype is None:
        return ".sparse.".join(x._entries.type().rsplit(".", 1))
    return _converted("type", x, dtype, **options)


@handles("zeros_like", "empty_like")
def _zeros_like(x: SparseTensor, **options: Any) -> SparseTensor:
    values = x._entries.new_zeros((0, *x._entries.shape[1:]), **options)
    return SparseTensor(x._coordinates[:, :0].to(values.device), values, x.shape, True, x.layout)


@handles("zero_")
def _zero(x: SparseTensor) -> Tensor:
    return x.copy_(_zeros_like(x))


@handles("any")
def _any(x: SparseTensor) -> Tensor:
    return x.coalesce()._entries.any()


@handles("norm")
def _norm(x: SparseTensor, p: Any = "fro") -> Tensor:
    if p != "fro" and (isinstance(p, str) or p < 0):
        raise unsupported("norm", f"a sparse one and the order {p!r}")
    return x.coalesce()._entries.norm(p)


@handles("dropout")
def _dropout(x: SparseTensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Any:
    if training and p:
        raise unsupported("dropout", "a sparse one, whose values() can be dropped")
    return x


@handles("pow")
def _power(x: SparseTensor, exponent: Any) -> SparseTensor:
    if isinstance(exponent, Tensor) or not exponent:
        raise unsupported("pow", "a sparse one and an exponent that is 0 or a tensor")
    return _mapped("pow", x, exponent)


@handles("transpose", "swapaxes")
def _transpose(x: SparseTensor, dim0: int, dim1: int) -> SparseTensor:
    order, (a, b) = list(range(x.ndim)), (_sparse_axis("transpose", x, n) for n in (dim0, dim1))
    order[a], order[b] = b, a
    return _permute(x, order)


@handles("permute")
def _permute(x: SparseTensor, *order: Any, dims: Any = None) -> SparseTensor:
    axes = [axis_of("permute", n, x.ndim) for n in integers("permute", order or [dims])]
    count = x.sparse_dim()
    if [*sorted(axes[:count]), *axes[count:]] != list(range(x.ndim)):
        raise ShapeError(f"permute: expected an order of the {count} sparse dimensions, got {axes}")
    indices = cat([x._coordinates[n : n + 1] for n in axes[:count]])
    swapped = _unsorted(indices, x._entries, [x.shape[n] for n in axes])
    if x.is_sparse:
        return swapped
    by_row = indices[0].argsort(stable=True)
    return SparseTensor(
        indices[:, by_row], x._entries[by_row], swapped.shape, x._is_merged, x.layout
    )


@handles("t")
def _t(x: SparseTensor) -> SparseTensor:
    if x.ndim > 2:
        raise ShapeError(f"t: expected at most two dimensions, got shape {list(x.shape)}")
    return _transpose(x, 0, -1)


@handles("unsqueeze")
def _unsqueeze(x: SparseTensor, dim: int) -> SparseTensor:
    axis, old = axis_of("unsqueeze", dim, x.ndim + 1), x._coordinates
    shape = (*x.shape[:axis], 1, *x.shape[axis:])
    if axis > len(old):
        return SparseTensor(
            old, x._entries.unsqueeze(axis - len(old) + 1), shape, x._is_merged, sparse_coo
        )
    indices = cat([old[:axis], old.new_zeros(1, x._nnz()), old[axis:]])
    return SparseTensor(indices, x._entries, shape, x._is_merged, sparse_coo)


def _with_row(indices: Tensor, axis: int, row: Tensor) -> Tensor:
    return cat([indices[:axis], row.unsqueeze(0), indices[axis + 1 :]])


@handles("cat", "concat", "concatenate")
def _cat(tensors: Sequence[SparseTensor], dim: int = 0) -> SparseTensor:
    axis, start, parts = _sparse_axis("cat", require_sparse("cat", tensors[0]), dim), 0, []
    before, after = tensors[0].shape[:axis], tensors[0].shape[axis + 1 :]
    for x in map(partial(require_sparse, "cat"), tensors):
        if (x.shape[:axis], x.shape[axis + 1 :]) != (before, after):
            shapes = [list(each.shape) for each in tensors]
            raise ShapeError(f"cat: expected shapes that differ only along {dim}, got {shapes}")
        parts.append(_with_row(x._coordinates, axis, x._coordinates[axis] + start))
        start += x.shape[axis]
    return _unsorted(cat(parts, 1), cat([x._entries for x in tensors]), (*before, start, *after))


@handles("stack")
def _stack(tensors: Sequence[SparseTensor], dim: int = 0) -> SparseTensor:
    return _cat([_unsqueeze(require_sparse("stack", x), dim) for x in tensors], dim)


def _equal_pairs(wanted: Tensor, keys: Tensor) -> tuple[Tensor, Tensor]:
    """Every `i` and `j` with `wanted[i] == keys[j]`."""
    ordered, order = keys.sort()
    starts = searchsorted(ordered, wanted)
    counts = searchsorted(ordered, wanted, right=True) - starts
    which = counting(wanted, len(wanted)).repeat_interleave(counts)
    return which, order[counting(wanted, len(which)) + (starts + counts - counts.cumsum(0))[which]]


@handles("index_select")
def _index_select(x: SparseTensor, dim: int, index: Tensor) -> SparseTensor:
    axis = _sparse_axis("index_select", require_sparse("index_select", x), dim)
    check_range("index_select", index, -(size := x.shape[axis]), size)
    slots, kept = _equal_pairs(index.long() % max(size, 1), x._coordinates[axis])
    shape = (*x.shape[:axis], len(index), *x.shape[axis + 1 :])
    return _unsorted(_with_row(x._coordinates[:, kept], axis, slots), x._entries[kept], shape)


@handles("select")
def _select(x: SparseTensor, dim: int, index: int) -> Tensor:
    return sparse_sum(_index_select(x, dim, x._coordinates.new_full((1,), index)), dim)


@handles("__getitem__")
def _item(x: SparseTensor, index: Any) -> Tensor:
    places = index if isinstance(index, tuple) else (index,)
    if not isinstance(x, SparseTensor) or not all(type(each) is int for each in places):
        raise unsupported("index", "a sparse one and an index that is not only integers")
    found: Any = x
    for place in places:
        found = found.select(0, place)
    return found


def _picked(dense: Tensor, mask: SparseTensor) -> Tensor:
    """The elements of `dense`, broadcast, at the coordinates of `mask`."""
    return dense.expand(mask.shape)[tuple(mask._coordinates)] if dense.ndim else dense


def _require_shape(op: str, other: Tensor, x: Tensor, broadcasts: bool = False) -> None:
    own = broadcast_shapes(op, [tuple(other.shape), tuple(x.shape)]) if broadcasts else other.shape
    if own != x.shape:
        raise ShapeError(
            f"{op}: expected the sparse shape {list(x.shape)}, got {list(other.shape)}"
        )


@handles("sparse_mask")
def _sparse_mask(dense: Tensor, mask: SparseTensor) -> SparseTensor:
    _require_shape("sparse_mask", dense, mask := require_sparse("sparse_mask", mask).coalesce())
    return mask._with(_picked(dense.to_dense(), mask))


@handles("mul", "multiply")
def _mul(a: Any, b: Any) -> SparseTensor:
    a, b = (a, b) if isinstance(a, SparseTensor) else (b, a)
    if not isinstance(b, Tensor):
        return a._with(a._entries * b)
    _require_shape("mul", b, a, broadcasts=not isinstance(b, SparseTensor))
    if not isinstance(b, SparseTensor):
        return a._with(a._entries * _picked(b, a))
    a, b = a.coalesce(), b.coalesce()
    i, j = _equal_pairs(*(flat_places(x._coordinates, x.shape[: x.sparse_dim()]) for x in (a, b)))
    return SparseTensor(
        a._coordinates[:, i], a._entries[i] * b._entries[j], a.shape, True, a.layout
    )


@handles("div", "divide", "true_divide")
def _div(a: Any, b: Any, *, rounding_mode: str | None = None) -> SparseTensor:
    if not isinstance(a, SparseTensor) or getattr(b, "ndim", 0) > 0:
        raise unsupported("div", "a sparse one and a divisor that is not one number")
    return (_mapped if rounding_mode else _converted)("div", a, b, rounding_mode=rounding_mode)


@handles("add")
def _add(a: Any, b: Any, *, alpha: Any = 1) -> Tensor:
    if not (isinstance(a, Tensor) and isinstance(b, Tensor)):
        raise unsupported("add", "a sparse one and a number")
    b = b if alpha == 1 else b * alpha
    if not (isinstance(a, SparseTensor) and isinstance(b, SparseTensor)):
        return a.to_dense() + b.to_dense()
    _require_shape("add", b, a)
    indices, values = cat([a._coordinates, b._coordinates], 1), cat([a._entries, b._entries])
    total = _unsorted(indices, values, a.shape)
    return (total.coalesce() if a.is_coalesced() and b.is_coalesced() else total)._in_layout(
        a.layout
    )


@handles("sub", "subtract")
def _sub(a: Any, b: Any, *, alpha: Any = 1) -> Tensor:
    return _add(a, b, alpha=-alpha)


def _in_place(name: str, x: Tensor, other: Any, **options: Any) -> Tensor:
    if not isinstance(x, SparseTensor):
        return getattr(x, f"{name}_")(other.to_dense(), **options)
    result = HANDLERS[name](x, other, **options)
    if name in ("mul", "div") and not (options or isinstance(other, SparseTensor)):
        x._entries.copy_(result._entries)
        return x
    return x.copy_(result)


HANDLERS |= {f"{name}_": partial(_in_place, name) for name in ("add", "sub", "mul", "div")}


def _kept_coordinates(x: SparseTensor, axes: Sequence[int]) -> Tensor:
    return cat(
        [
            x._coordinates[:0],
            *(x._coordinates[n : n + 1] for n in range(x.sparse_dim()) if n not in axes),
        ]
    )


def sparse_sum(input: Tensor, dim: Dims = None, dtype: DType | None = None) -> Tensor:
    """The sum over `dim`. It is dense once no sparse dimension is left."""
    x = require_sparse("sparse.sum", input)
    axes, count = reduced_axes("sparse.sum", dim, x.ndim), x.sparse_dim()
    # Over an added dimension too, so that the type is that of a sum even if no other is summed.
    own = [n - count + 1 for n in axes if n >= count]
    values = x._entries.unsqueeze(-1).sum((*own, -1), dtype=dtype)
    if not len(indices := _kept_coordinates(x, axes)):
        return values.sum(0)
    return _unsorted(
        indices, values, [size for n, size in enumerate(x.shape) if n not in axes]
    ).coalesce()


@handles("sum")
def _sum(
    x: SparseTensor, dim: Dims = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    total = sparse_sum(x, dim, dtype)
    if dim is None or not keepdim:
        return total
    for axis in sorted(reduced_axes("sum", dim, x.ndim)):
        total = total.unsqueeze(axis)
    return total.to_sparse(layout=x.layout)


def _normalised(
    op: str, input: Tensor, dim: int, dtype: DType | None, finish: Callable[..., Tensor]
) -> Tensor:
    x = require_sparse(op, input).coalesce()
    axis, count, values = axis_of(op, dim, x.ndim), x.sparse_dim(), x._entries.to(dtype)
    if axis >= count:
        return x._with(getattr(values, op.removeprefix("sparse."))(axis - count + 1))
    sizes = [size for n, size in enumerate(x.shape[:count]) if n != axis]
    groups = flat_places(_kept_coordinates(x, [axis]), sizes)
    if len(sizes) > 1:
        # There may be far more lines than values.
        groups, sizes = groups.unique(return_inverse=True)[1], [len(groups)]
    spread = groups.view(-1, *[1] * x.dense_dim()).expand_as(values)
    lowest = values.new_full((prod(sizes), *values.shape[1:]), -inf)
    shifted = values - lowest.scatter_reduce(0, spread, values.detach(), "amax")[groups]
    return x._with(finish(shifted, summed_into(prod(sizes), groups, shifted.exp())[groups]))


def sparse_softmax(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The softmax of the stored values along `dim`. The others count as `-inf`, and stay absent."""
    return _normalised("sparse.softmax", input, dim, dtype, lambda x, total: x.exp() / total)


def sparse_log_softmax(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The logarithm of each value of `softmax`."""
    return _normalised("sparse.log_softmax", input, dim, dtype, lambda x, total: x - total.log())


def _times_dense(a: SparseTensor, b: Tensor, reduce: str) -> Tensor:
    """A batch of sparse matrices acts as one that has them along its diagonal."""
    rows, columns = a._coordinates[-2:]
    if a.ndim == 3:
        batch = a._coordinates[0]
        rows, columns, b = rows + batch * a.shape[1], columns + batch * a.shape[2], b.flatten(0, 1)
    values, b = autocast(a._entries, b)
    if values.dtype is not b.dtype:
        raise DTypeError(f"matmul: expected factors of one type, got {values.dtype} and {b.dtype}")
    wide, count = promote_types(b.dtype, b.dtype.compute), prod(a.shape[:-1])
    terms = b.index_select(0, columns).to(wide) * values.view(-1, *[1] * (b.ndim - 1))
    if reduce == "sum":
        total = summed_into(count, rows, terms)
    else:
        zeros, rows = terms.new_zeros(count, terms.shape[1]), rows.unsqueeze(1).expand_as(terms)
        total = zeros.scatter_reduce(0, rows, terms, reduce, include_self=False)
    return total.view(*a.shape[:-1], *b.shape[1:]).to(b.dtype)


@handles("matmul", "mm", "bmm", "mv", "spmm")
def sparse_product(a: Tensor, b: Tensor, reduce: str = "sum") -> Tensor:
    """`a @ b`, of which either or both are sparse."""
    sparse = [x for x in (a, b) if isinstance(x, SparseTensor)]
    is_batch = any(x.ndim == 3 for x in sparse)
    if (
        any(x.ndim not in (2, 3) or x.dense_dim() for x in sparse)
        or (is_batch and (len(sparse) == 2 or a.shape[:-2] != b.shape[:-2]))
        or not (a.ndim and b.ndim)
        or a.shape[-1] != b.shape[max(-2, -b.ndim)]
    ):
        raise ShapeError(
            "matmul: expected [rows, n] and [n, columns], or a sparse and a dense batch of them, "
            f"got shapes {list(a.shape)} and {list(b.shape)}"
        )
    if not isinstance(a, SparseTensor):
        flipped = _transpose(_unsorted(sparse[0]._coordinates, sparse[0]._entries, b.shape), -1, -2)
        return flipped @ a if a.ndim == 1 else (flipped @ a.mT).mT.contiguous()
    if isinstance(b, SparseTensor):
        i, j = _equal_pairs(a._coordinates[1], b._coordinates[0])
        indices = cat([a._coordinates[:1, i], b._coordinates[1:, j]])
        product = _unsorted(indices, a._entries[i] * b._entries[j], (a.shape[0], b.shape[1]))
        return product.coalesce()._in_layout(a.layout)
    if is_batch or b.ndim < 3:
        return _times_dense(a, b, reduce)
    return _times_dense(a, b.movedim(-2, 0), reduce).movedim(0, -2).contiguous()


@handles("addmm")
def sparse_addmm(
    mat: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    """`beta * mat + alpha * mm(mat1, mat2)`."""
    product = mat1 @ mat2 if alpha == 1 else mat1 @ mat2 * alpha
    return product + mat * beta if beta else product


def sampled_addmm(
    input: Tensor, mat1: Tensor, mat2: Tensor, *, beta: Any = 1, alpha: Any = 1
) -> Tensor:
    """`beta * input + alpha * mat1 @ mat2`, computed only where the sparse `input` has a value."""
    x = require_sparse("sparse.sampled_addmm", input).coalesce()
    shapes = [list(each.shape) for each in (x, mat1, mat2)]
    if x.sparse_dim() != 2 or shapes[1:] != [[len(x), len(mat2)], [len(mat2), *x.shape[1:]]]:
        raise ShapeError(
            f"sparse.sampled_addmm: expected [m, n], [m, k] and [k, n], got shapes {shapes}"
        )
    rows, columns = x._coordinates
    products = (mat1[rows] * mat2.T[columns]).sum(1) * alpha
    return x._with(products + x._entries * beta if beta else products)


@handles("linear")
def _linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    product = input @ weight.t()
    return product if bias is None else product + bias.to(product.dtype)
