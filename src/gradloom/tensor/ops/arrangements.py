"""NumPy's shorthands for shapes, and tensors that list coordinates or combinations."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from itertools import accumulate
from math import prod
from typing import Any

from gradloom.graph import spec as specs
from gradloom.graph.dtypes import DType, int64
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import DTypeError, Size, Tensor, axis_of, method, require_tensor
from gradloom.tensor.ops.creation import arange, zeros
from gradloom.tensor.ops.gathering import counting
from gradloom.tensor.ops.joining import cat, split, stack, tensor_split
from gradloom.tensor.ops.lookup import take_rows
from gradloom.tensor.ops.rearranging import diag_embed, flip, meshgrid
from gradloom.tensor.ops.sorting import searchsorted
from gradloom.tensor.ops.views import integers

__all__ = [
    "atleast_1d", "atleast_2d", "atleast_3d", "block_diag", "broadcast_shapes", "cartesian_prod",
    "combinations", "diagflat", "dsplit", "dstack", "fliplr", "flipud", "hsplit", "nonzero_static",
    "rot90", "split_with_sizes", "tril_indices", "triu_indices", "unravel_index", "vander",
    "vsplit",
]  # fmt: skip


def _at_least(rank: int, given: tuple[Any, ...], padded: Callable[[Size], Sequence[int]]) -> Any:
    is_list = len(given) == 1 and isinstance(given[0], list | tuple)
    require_tensor(f"atleast_{rank}d", *(tensors := given[0] if is_list else given))
    views = tuple(x if x.ndim >= rank else x.view(padded(x.shape)) for x in tensors)
    return views[0] if len(given) == 1 and not is_list else views


def atleast_1d(*tensors: Any) -> Any:
    """Each tensor, with a scalar seen as `[1]`."""
    return _at_least(1, tensors, lambda shape: [1])


def atleast_2d(*tensors: Any) -> Any:
    """Each tensor, with a scalar or a vector seen as a row."""
    return _at_least(2, tensors, lambda shape: [1, shape.numel()])


def atleast_3d(*tensors: Any) -> Any:
    """Each tensor, with `[n]` seen as `[1, n, 1]` and `[m, n]` as `[m, n, 1]`."""
    return _at_least(3, tensors, lambda shape: [1, 1, *shape, 1][-3:])


def dstack(tensors: Sequence[Tensor]) -> Tensor:
    """Join along the third dimension, after `atleast_3d`."""
    return cat(atleast_3d(list(tensors)), 2)


def _split_evenly(op: str, x: Tensor, cuts: Any, axis: int, rank: int) -> tuple[Tensor, ...]:
    if x.ndim < rank:
        raise ShapeError(f"{op}: expected at least {rank} dimensions, got shape {list(x.shape)}")
    if not isinstance(cuts, Sequence) and (cuts < 1 or x.shape[axis] % cuts):
        raise ShapeError(f"{op}: expected a count that divides {x.shape[axis]}, got {cuts}")
    return tensor_split(x, cuts, axis)


@method
def hsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """`tensor_split` along the second dimension, or along a vector. A count must divide it."""
    return _split_evenly("hsplit", input, indices_or_sections, int(input.ndim > 1), 1)


@method
def vsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """`tensor_split` along the first dimension. A count must divide it."""
    return _split_evenly("vsplit", input, indices_or_sections, 0, 2)


@method
def dsplit(input: Tensor, indices_or_sections: int | Sequence[int]) -> tuple[Tensor, ...]:
    """`tensor_split` along the third dimension. A count must divide it."""
    return _split_evenly("dsplit", input, indices_or_sections, 2, 3)


@method
def split_with_sizes(input: Tensor, split_sizes: Sequence[int], dim: int = 0) -> tuple[Tensor, ...]:
    """Views of the sizes listed."""
    return split(input, list(split_sizes), dim)


@method
def fliplr(input: Tensor) -> Tensor:
    """`flip` along the second dimension."""
    return flip(input, axis_of("fliplr", 1, input.ndim, scalars=False))


@method
def flipud(input: Tensor) -> Tensor:
    """`flip` along the first dimension."""
    return flip(input, axis_of("flipud", 0, input.ndim, scalars=False))


@method
def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """A copy after `k` quarter turns, from the first of `dims` towards the second."""
    axes = [axis_of("rot90", dim, input.ndim, scalars=False) for dim in dims]
    if len(axes) != 2 or axes[0] == axes[1]:
        raise ShapeError(f"rot90: expected two different dimensions, got {list(dims)}")
    flipped = flip(input, [[], axes[1:], axes, axes[:1]][k % 4])
    return flipped.transpose(*axes) if k % 2 else flipped


@method
def diagflat(input: Tensor, offset: int = 0) -> Tensor:
    """The matrix with all elements of `input` on a diagonal."""
    return diag_embed(input.flatten(), offset)


def block_diag(*tensors: Tensor) -> Tensor:
    """The matrices corner to corner along a diagonal, among zeros. A vector is a row."""
    blocks = atleast_2d(tensors)
    if any(block.ndim > 2 for block in blocks):
        shapes = [list(block.shape) for block in tensors]
        raise ShapeError(f"block_diag: expected at most 2 dimensions each, got shapes {shapes}")
    *starts, width = accumulate((block.shape[1] for block in blocks), initial=0)
    rows = [
        cat([x.new_zeros(len(x), start), x, x.new_zeros(len(x), width - start - x.shape[1])], 1)
        for x, start in zip(blocks, starts)
    ]
    return cat(rows) if rows else zeros(1, 0)


def _require_vectors(op: str, *tensors: Tensor) -> None:
    require_tensor(op, *tensors)
    if any(x.ndim != 1 for x in tensors):
        raise ShapeError(f"{op}: expected vectors, got shapes {[list(x.shape) for x in tensors]}")


def cartesian_prod(*tensors: Tensor) -> Tensor:
    """A row for each way to take one element of every vector. One vector stays as it is."""
    _require_vectors("cartesian_prod", *tensors)
    return tensors[0] if len(tensors) == 1 else stack(meshgrid(tensors), -1).flatten(0, -2)


def _ragged(lengths: Tensor, total: int) -> tuple[Tensor, Tensor]:
    """The row and the column of each place in rows of `lengths`, which add up to `total`."""
    ends, places = lengths.cumsum(0), counting(lengths, total)
    rows = searchsorted(ends, places, right=True)
    return rows, places - take_rows("arange", ends - lengths, rows)


def combinations(input: Tensor, r: int = 2, with_replacement: bool = False) -> Tensor:
    """A row for each way to choose `r` elements of a vector, in the order of `itertools`."""
    _require_vectors("combinations", input)
    if r < 0:
        raise ValueError(f"combinations: expected an r of at least 0, got {r}")
    # Choosing without replacement is choosing with it among fewer, and adding 0, 1, 2 ...
    size = len(input) if with_replacement else max(len(input) - r + 1, 0)
    if not r or not size:
        return input[:0].view(0, r) if r else input[:0]
    ids = counting(input, size).unsqueeze(1)
    for chosen in range(1, r):
        rows, steps = _ragged(size - ids[:, -1], len(ids) * (size + chosen) // (chosen + 1))
        ids = take_rows("combinations", ids, rows)
        ids = cat([ids, ids[:, -1:] + steps.unsqueeze(1)], 1)
    return take_rows("combinations", input, ids if with_replacement else ids + counting(input, r))


def _left_of(op: str, row: int, col: int, offset: int, options: Any) -> tuple[Tensor, int]:
    """How many elements `[i, j]` of each row have `j - i < offset`, and how many in all."""
    if min(row, col) < 0:
        raise ShapeError(f"{op}: expected sizes of at least 0, got {row} and {col}")

    def triangle(side: int) -> int:
        return max(side, 0) * (side + 1) // 2

    # Rows grow by one from `offset`. Take away what is above the first, and what is past the edge.
    low, high = offset - 1, offset + row - 1
    total = triangle(high) - triangle(low) - triangle(high - col) + triangle(low - col)
    return (arange(row, **options | {"dtype": int64}) + offset).clamp(0, col), total


def _type_in(options: dict[str, Any]) -> DType:
    return options.get("dtype") or int64


def tril_indices(row: int, col: int, offset: int = 0, **options: Any) -> Tensor:
    """The rows and columns `[2, count]` of the elements that `tril` keeps of such a matrix."""
    return stack(_ragged(*_left_of("tril_indices", row, col, offset + 1, options))).to(
        _type_in(options)
    )


def triu_indices(row: int, col: int, offset: int = 0, **options: Any) -> Tensor:
    """The rows and columns `[2, count]` of the elements that `triu` keeps of such a matrix."""
    skipped, total = _left_of("triu_indices", row, col, offset, options)
    rows, steps = _ragged(col - skipped, row * col - total)
    return stack([rows, steps + take_rows("triu_indices", skipped, rows)]).to(_type_in(options))


def unravel_index(indices: Tensor, shape: int | Sequence[int]) -> tuple[Tensor, ...]:
    """For each dimension of `shape`, the coordinates of these places in the flattened tensor."""
    sizes = integers("unravel_index", (shape,))
    if indices.dtype.kind != "int":
        raise DTypeError(f"unravel_index: expected integers, got {indices.dtype}")
    if min(sizes, default=0) < 0:
        raise ShapeError(f"unravel_index: expected sizes of at least 0, got {list(sizes)}")
    return tuple(indices.long() // prod(sizes[n + 1 :]) % size for n, size in enumerate(sizes))


@method
def nonzero_static(input: Tensor, *, size: int, fill_value: int = -1) -> Tensor:
    """The first `size` rows of `nonzero`, and `fill_value` in those left over. It compiles."""
    if size < 0:
        raise ShapeError(f"nonzero_static: expected a size of at least 0, got {size}")
    if not (input.ndim and input.numel()):
        return input.new_full((size, input.ndim), fill_value, dtype=int64)
    places = searchsorted((input != 0).flatten().cumsum(0), counting(input, size), right=True)
    found = stack(unravel_index(places, input.shape), 1)
    return found.masked_fill((places == input.numel()).unsqueeze(1), fill_value)


def broadcast_shapes(*shapes: int | Sequence[int]) -> Size:
    """The shape that tensors of these shapes broadcast to."""
    given = [integers("broadcast_shapes", (shape,)) for shape in shapes]
    if any(size < 0 for shape in given for size in shape):
        raise ShapeError(f"broadcast_shapes: expected sizes of at least 0, got {given}")
    return Size(specs.broadcast_shapes("broadcast_shapes", given))


def vander(x: Tensor, N: int | None = None, increasing: bool = False) -> Tensor:
    """The powers of a vector as columns, from `N - 1` down to 0 or, if `increasing`, upwards."""
    _require_vectors("vander", x)
    count = len(x) if N is None else N
    powers = x.unsqueeze(1).expand(len(x), count).masked_fill(counting(x, count) == 0, 1).cumprod(1)
    return powers if increasing else powers.flip(1)
