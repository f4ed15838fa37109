"""From ids to vectors."""

from __future__ import annotations

from gradloom.graph.dtypes import int64
from gradloom.graph.scalar import where
from gradloom.graph.spec import ShapeError, Spec
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.ops.categorical import class_count
from gradloom.tensor.ops.gathering import counting
from gradloom.tensor.ops.lookup import TakeRows, check_range, require_ids, scatter_rows, take_rows
from gradloom.tensor.ops.pointwise import Elementwise
from gradloom.tensor.primitive import ComposedOp, Grads, LinearOp, Needs

__all__ = ["embedding", "one_hot"]

# The scatter passes over an id of -1.
_without = Elementwise("embedding_backward", lambda ids, padding: where(ids == padding, -1, ids))
_zero_where = Elementwise("embedding_backward", lambda mask, x: where(mask, 0, x), exempt=[0])


class _PaddedEmbedding(TakeRows):
    def __init__(self, table: Spec, ids: Spec, padding: int) -> None:
        super().__init__("embedding", table, ids)
        self.padding = padding

    def vjp(self, grad: Tensor, needs: Needs, ids: Tensor) -> Grads:
        return [_PaddedEmbeddingBackward(self.count, self.padding).apply(grad, ids), None]


class _PaddedEmbeddingBackward(ComposedOp, LinearOp):
    label = "embedding_backward"

    def __init__(self, count: int, padding: int) -> None:
        self.count, self.padding = count, padding

    def forward(self, rows: Tensor, ids: Tensor) -> Tensor:
        return scatter_rows(self.label, rows, _without(ids, self.padding), self.count)

    def vjp(self, table: Tensor, needs: Needs, ids: Tensor) -> Grads:
        taken = take_rows(self.label, table, ids)
        return [_zero_where(ids.unsqueeze(-1) == self.padding, taken), None]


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
    if padding_idx is None:
        return take_rows("embedding", weight, input)
    return _PaddedEmbedding(weight._spec, input._spec, padding_idx % rows).apply(weight, input)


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
