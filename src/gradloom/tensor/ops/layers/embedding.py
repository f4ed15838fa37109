"""From ids to vectors."""

from __future__ import annotations

from gradloom.graph.derivative import with_derivative
from gradloom.graph.dtypes import int64
from gradloom.graph.scalar import where
from gradloom.graph.spec import ShapeError, Spec
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.mode import switched
from gradloom.tensor.ops.categorical import class_count
from gradloom.tensor.ops.gathering import counting, gather_along, scatter_along
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.logic import refuse_any
from gradloom.tensor.ops.lookup import TakeRows, check_range, require_ids, scatter_rows, take_rows
from gradloom.tensor.ops.pointwise import Elementwise
from gradloom.tensor.ops.sorting import searchsorted
from gradloom.tensor.primitive import ComposedOp, Grads, LinearOp, Needs

__all__ = ["embedding", "embedding_bag", "one_hot"]

# The scatter passes over an id of -1.
_without = Elementwise("embedding_backward", lambda ids, padding: where(ids == padding, -1, ids))
_zero_where = Elementwise("embedding_backward", lambda mask, x: where(mask, 0, x), exempt=[0])
_shrunk = Elementwise(
    "embedding", lambda x, norm, most: where(norm > most, x * (most / (norm + 1e-7)), x)
)
_gradient_over = Elementwise(
    "embedding", lambda x, count: with_derivative(x, (x, lambda d: d / count)), exempt=[1]
)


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
    With `max_norm`, rows that are looked up are first shrunk to that norm, in `weight` itself.
    `scale_grad_by_freq` divides a row's gradient by how often `input` names it. The gradient is
    dense, whatever `sparse` says.
    """
    require_tensor("embedding", input, weight)
    require_ids("embedding", input)
    if weight.ndim != 2:
        raise ShapeError(f"embedding: expected a weight of [rows, width], got {list(weight.shape)}")
    rows = len(weight)
    if padding_idx is not None and not -rows <= padding_idx < rows:
        raise IndexError(f"embedding: padding_idx {padding_idx} is out of range for {rows} rows")
    check_range("embedding", input, 0, rows, what="id")
    if max_norm is not None:
        with switched(grad_enabled=False):
            found = take_rows("embedding", weight, input)
            weight[input] = _shrunk(found, found.norm(norm_type, -1, True), max_norm)
    if padding_idx is None:
        out = take_rows("embedding", weight, input)
    else:
        out = _PaddedEmbedding(weight._spec, input._spec, padding_idx % rows).apply(weight, input)
    if scale_grad_by_freq:
        counts = take_rows("embedding", _counts(input, rows, out), input)
        out = _gradient_over(out, counts.unsqueeze(-1))
    return out


def _counts(ids: Tensor, size: int, like: Tensor) -> Tensor:
    """How often `ids` name each of `size` rows, in the compute type of `like`."""
    return scatter_rows("embedding", like.new_ones(ids.shape, dtype=like.dtype.compute), ids, size)


def _bags(op: str, input: Tensor, offsets: Tensor | None, closed: bool) -> tuple[Tensor, int]:
    """Each id's bag, and the count of bags. That count is the bag of an id that is in none."""
    places = counting(input, input.numel())
    if input.ndim == 2 and offsets is None:
        return places // max(input.shape[1], 1), len(input)
    if (
        input.ndim != 1
        or not isinstance(offsets, Tensor)
        or offsets.ndim != 1
        or len(offsets) < closed
    ):
        found = list(offsets.shape) if isinstance(offsets, Tensor) else offsets
        raise ShapeError(
            f"{op}: expected ids of [bags, length] without offsets, or vectors of ids and offsets, "
            f"got {list(input.shape)} and offsets of {found}"
        )
    require_ids(op, offsets)
    check_range(op, offsets, 0, len(input) + 1, what="offset")
    faults = cat([offsets[:1] != 0, offsets[1:] < offsets[:-1]])
    refuse_any(op, faults, ValueError, f"{op}: expected offsets that start at 0 and never fall")
    if not len(offsets):
        return places * 0, 0
    return searchsorted(offsets.to(int64), places, right=True) - 1, len(offsets) - closed


def _bag_maxima(op: str, rows: Tensor, bags: Tensor, count: int) -> Tensor:
    """Rows write their numbers into their bags, the largest last. An empty bag keeps a zero row."""
    order = rows.detach().argsort(dim=0, descending=True, stable=True).flip(0)
    nobody = bags.new_full((count, rows.shape[1]), len(rows))
    winners = scatter_along(op, nobody, 0, take_rows(op, bags, order), order, add=False)
    return gather_along(op, cat([rows, rows.new_zeros(1, rows.shape[1])]), 0, winners)


def embedding_bag(
    input: Tensor,
    weight: Tensor,
    offsets: Tensor | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Tensor | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Tensor:
    """The "sum", "mean" or "max" of the `embedding`s in each bag of ids, as `[bags, width]`.

    A bag is a row of `input`, or the part of a vector that starts at one of the `offsets`. With
    `include_last_offset` the last of those ends a bag. `padding_idx` is left out of its bag, and an
    empty bag gives zeros. `per_sample_weights` scale the terms of a sum.
    """
    op = "embedding_bag"
    require_tensor(op, input, weight)
    if mode not in (modes := ["sum"] if per_sample_weights is not None else ["sum", "mean", "max"]):
        weighted = " with per_sample_weights" * (per_sample_weights is not None)
        raise ValueError(f"{op}: expected a mode in {modes}{weighted}, got {mode!r}")
    bags, count = _bags(op, input, offsets, bool(include_last_offset))
    ids = input.flatten()
    rows = embedding(ids, weight, padding_idx, max_norm, norm_type, scale_grad_by_freq)
    if padding_idx is not None:
        bags = bags.masked_fill(ids == padding_idx % len(weight), count)
    if mode == "max":
        return _bag_maxima(op, rows, bags, count + 1)[:count].clone()
    rows = rows.to(weight.dtype.compute)
    if per_sample_weights is not None:
        require_tensor(op, per_sample_weights)
        if per_sample_weights.shape != input.shape:
            raise ShapeError(
                f"{op}: expected per_sample_weights of {list(input.shape)}, "
                f"got {list(per_sample_weights.shape)}"
            )
        rows = rows * per_sample_weights.flatten().unsqueeze(1)
    out = scatter_rows(op, rows, bags, count + 1)
    if mode == "mean":
        out = out / _counts(bags, count + 1, out).clamp_min(1).unsqueeze(1)
    return out[:count].to(weight.dtype).clone()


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
