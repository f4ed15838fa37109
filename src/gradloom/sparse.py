"""Functions of sparse tensors, under the names of `torch.sparse`."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from gradloom.graph.dtypes import DType, float32, float64, int32, int64
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.ops.sparse.algebra import require_sparse, sampled_addmm, sparse_product
from gradloom.tensor.ops.sparse.algebra import sparse_addmm as addmm
from gradloom.tensor.ops.sparse.algebra import sparse_log_softmax as log_softmax
from gradloom.tensor.ops.sparse.algebra import sparse_softmax as softmax
from gradloom.tensor.ops.sparse.algebra import sparse_sum as sum
from gradloom.tensor.ops.sparse.creation import sparse_coo_tensor

__all__ = [
    "DoubleTensor", "FloatTensor", "IntTensor", "LongTensor", "addmm", "log_softmax", "mm",
    "sampled_addmm", "softmax", "sum",
]  # fmt: skip


def mm(mat1: Tensor, mat2: Tensor, reduce: str = "sum") -> Tensor:
    """`mat1 @ mat2`, which is sparse if both are. `reduce` may also be "mean", "amax" or "amin"."""
    require_tensor("sparse.mm", mat1, mat2)
    if reduce == "sum":
        return mat1 @ mat2
    reduce = {"max": "amax", "min": "amin"}.get(reduce, reduce)
    if reduce not in ("mean", "amax", "amin"):
        raise ValueError(f"sparse.mm: expected sum, mean, amax or amin as reduce, got {reduce!r}")
    return sparse_product(
        require_sparse("sparse.mm", mat1).to_sparse_csr(), mat2.to_dense(), reduce
    )


def _constructor(name: str, dtype: DType) -> Callable[..., Tensor]:
    def construct(*args: Any, device: Any = None) -> Tensor:
        given = (args,) if args and isinstance(args[0], int) else args
        return sparse_coo_tensor(*given, dtype=dtype, device=device)

    construct.__name__ = construct.__qualname__ = name
    construct.__doc__ = f"`sparse_coo_tensor` of {dtype.name}, from sizes or its own arguments."
    return construct


FloatTensor, DoubleTensor = (
    _constructor("FloatTensor", float32),
    _constructor("DoubleTensor", float64),
)
IntTensor, LongTensor = _constructor("IntTensor", int32), _constructor("LongTensor", int64)
