"""From ids to vectors."""

from __future__ import annotations

from typing import Any

from gradloom.graph.dtypes import int64
from gradloom.graph.scalar import where
from gradloom.graph.spec import ShapeError
from gradloom.tensor.autograd.graph import record, tracks
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.mode import switched
from gradloom.tensor.ops.categorical import class_count
from gradloom.tensor.ops.gathering import counting
from gradloom.tensor.ops.lookup import check_range, require_ids, scatter_rows, take_rows
from gradloom.tensor.ops.pointwise import Elementwise

__all__ = ["embedding", "one_hot"]

# The scatter passes over an id of -1.
_without = Elementwise("embedding_backward", lambda ids, padding: where(ids == padding, -1, ids))
_zero_where = Elementwise("embedding_backward", lambda mask, x: where(mask, 0, x), exempt=[0])


def embedding(
    input: Tensor,
    weight: Tensor,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """`weight[input]`: ids of any shape and a table of `[rows, width]` give `[..., width]`.

    An id outside `[0, rows)` raises `IndexError`. The row `padding_idx` gets no gradient.
    """
    require_tensor("embedding", input, weight)
    require_ids("embedding", input)
    if weight.ndim != 2:
        raise ShapeError(f"embedding: expected a weight of [rows, width], got {list(weight.shape)}")
    if max_norm is not None or scale_grad_by_freq or sparse:
        raise NotImplementedError(
            "embedding: expected max_norm=None, scale_grad_by_freq=False and sparse=False, "
            f"got {max_norm}, {scale_grad_by_freq} and {sparse}"
        )
    rows = len(weight)
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise IndexError(f"embedding: padding_idx {padding_idx} is out of range for {rows} rows")
    check_range("embedding", input, 0, rows, what="id")
    if padding_idx is None or not tracks(weight):
        return take_rows("embedding", weight, input)
    with switched(grad_enabled=False):
        out = take_rows("embedding", weight, input)
    return record("embedding", out, [weight], _rule_with_padding(rows, padding_idx % rows), [input])


def _rule_with_padding(rows: int, padding: int) -> Any:
    def rule(grad: Tensor, needs: Any, ids: Tensor) -> list[Tensor]:
        with switched(grad_enabled=False):
            table = scatter_rows("embedding_backward", grad, _without(ids, padding), rows)
        return [record("embedding_backward", table, [grad], transposed, [ids])]

    def transposed(table: Tensor, needs: Any, ids: Tensor) -> list[Tensor]:
        taken = take_rows("embedding_backward", table, ids)
        return [_zero_where(ids.unsqueeze(-1) == padding, taken)]

    return rule


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """Ids of any shape give int64 `[..., num_classes]`. By default the largest id is the last."""
    require_tensor("one_hot", tensor)
    require_ids("one_hot", tensor)
    if num_classes == -1:
        num_classes = class_count("one_hot without num_classes", tensor)
    if num_classes < 1:
        raise ShapeError(f"one_hot: expected at least one class, got {num_classes}")
    check_range("one_hot", tensor, 0, num_classes, what="class")
    return (tensor.unsqueeze(-1) == counting(tensor, num_classes)).to(int64)
