"""Products beyond `linear`: of two inputs at once, and with a matrix for each group of rows."""

from __future__ import annotations

import numpy as np

from gradloom.graph.device import META
from gradloom.graph.dtypes import DType
from gradloom.graph.spec import ShapeError
from gradloom.tensor.compile.trace import guarded_read
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.ops.joining import cat, stack
from gradloom.tensor.ops.lookup import require_ids
from gradloom.tensor.ops.matmul import check_factors, linear, product

__all__ = ["bilinear", "grouped_mm"]

_NAME = "grouped_mm"


def bilinear(input1: Tensor, input2: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`out[..., o] = input1 @ weight[o] @ input2 + bias[o]`, for a weight of `[out, in1, in2]`."""
    require_tensor("bilinear", input1, input2, weight)
    if (
        weight.ndim != 3
        or input1.shape[:-1] != input2.shape[:-1]
        or input1.shape[-1:] + input2.shape[-1:] != weight.shape[1:]
        or (bias is not None and bias.shape != weight.shape[:1])
    ):
        shapes = [list(x.shape) for x in (input1, input2, weight, bias) if x is not None]
        raise ShapeError(
            f"bilinear: expected [..., in1], [..., in2], [out, in1, in2] and [out], got {shapes}"
        )
    partial = linear(input2, weight.flatten(0, 1)).unflatten(-1, weight.shape[:2])
    out = (partial * input1.unsqueeze(-2)).sum(-1)
    return out if bias is None else out + bias


def _group_sizes(offs: Tensor, total: int) -> list[int]:
    """The size of each group, and then of what is left over."""
    if offs.device is META:
        return [0] * len(offs) + [total]
    ends = guarded_read(_NAME, offs, lambda array: tuple(array.tolist()))
    sizes = np.diff([0, *ends, total]).tolist()
    if min(sizes) < 0:
        raise ValueError(f"{_NAME}: expected offs that rise within [0, {total}], got {list(ends)}")
    return sizes


def _by_rows(a: Tensor, b: Tensor, offs: Tensor, bias: Tensor | None) -> Tensor:
    *groups, rest = a.split(_group_sizes(offs, len(a)))
    addends = [None] * len(b) if bias is None else bias.unbind()
    # Most of a model's experts may get no row. The first stays, so that there is a gradient.
    parts = [
        product(_NAME, rows, matrix, addend)
        for number, (rows, matrix, addend) in enumerate(zip(groups, b.unbind(), addends))
        if len(rows) or not number
    ]
    return cat([*parts, a.new_zeros(len(rest), b.shape[2])])


def grouped_mm(
    mat_a: Tensor,
    mat_b: Tensor,
    *,
    offs: Tensor | None = None,
    bias: Tensor | None = None,
    out_dtype: DType | None = None,
) -> Tensor:
    """A matrix product for each of `G` groups, as in a mixture of experts.

    `offs[g]` is where group `g` ends, and is read by the host. It cuts the rows of `[M, K]` against
    `[G, K, N]`, the columns of `[K, N]` against `[G, M, K]`, or the depth of two matrices, which
    gives `[G, M, N]`. Results past the last group are zeros. Two batches take no `offs`.
    `bias[g]` is added to the product of group `g`.
    """
    check_factors(_NAME, mat_a, mat_b, -2)
    ranks, dtype = (mat_a.ndim, mat_b.ndim), out_dtype or mat_a.dtype
    given = [x for x in (mat_a, mat_b, offs, bias) if x is not None]
    require_tensor(_NAME, *given)
    counts = {x.shape[:1] for x in given if x.ndim != 2 or x is bias}
    if (
        not {*ranks} <= {2, 3}
        or (ranks != (3, 3) if offs is None else ranks == (3, 3) or offs.ndim != 1)
        or len(counts) != 1
        or counts == {(0,)}
    ):
        raise ShapeError(
            f"{_NAME}: expected matrices or batches of them, offs unless both are batches, and one "
            f"positive count of groups, got shapes {[list(x.shape) for x in given]}"
        )
    a, b = mat_a.to(dtype), mat_b.to(dtype)
    if bias is not None:
        bias = bias.to(dtype).view(len(bias), *[1] * (3 - bias.ndim), *bias.shape[1:])
    if offs is None:
        return product(_NAME, a, b, bias)
    require_ids(_NAME, offs)
    if ranks == (2, 3):
        return _by_rows(a, b, offs, bias)
    if ranks == (3, 2):
        return _by_rows(b.mT, a.mT, offs, None if bias is None else bias.mT).mT.contiguous()
    sizes = _group_sizes(offs, len(b))
    out = stack([product(_NAME, *pair) for pair in zip(a.split(sizes, 1)[:-1], b.split(sizes))])
    return out if bias is None else out + bias
