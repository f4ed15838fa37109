"""Self-attention whose heads are spread over ranks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.graph.spec import ShapeError
from gradloom.nn.module import Module
from gradloom.parallel.group import Group, require_group
from gradloom.parallel.linear import ColumnParallelLinear, RowParallelLinear
from gradloom.parallel.random import drawing_part
from gradloom.parallel.regions import copy_to_region
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.ops.layers.attention import scaled_dot_product_attention


class HeadParallelAttention(Module):
    """Self-attention over `[..., length, embed_dim]`, with `heads[rank]` of the heads on each rank.

    `in_proj` makes queries, keys and values, and `out_proj` joins the heads. A rank may have no
    head; by default they are spread evenly. Dropout draws the masks that one process would.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        group: Group,
        dropout: float = 0.0,
        bias: bool = True,
        *,
        heads: Sequence[int] | None = None,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        require_group(op := type(self).__name__, group)
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(
                f"{op}: expected a positive embed_dim that num_heads divides, "
                f"got {embed_dim} and {num_heads}"
            )
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.group, self.heads, self.dropout = (
            group,
            group._widths_of(op, num_heads, heads),
            dropout,
        )
        widths = [count * self.head_dim for count in self.heads]
        options: Any = {"bias": bias, "widths": widths, "device": device, "dtype": dtype}
        self.in_proj = ColumnParallelLinear(embed_dim, 3 * embed_dim, group, parts=3, **options)
        self.out_proj = RowParallelLinear(embed_dim, embed_dim, group, **options)

    def forward(
        self, input: Tensor, attn_mask: Tensor | None = None, is_causal: bool = False
    ) -> Tensor:
        """`attn_mask` is that of `F.scaled_dot_product_attention`, for all the heads."""
        require_tensor(op := type(self).__name__, input)
        if input.ndim < 2:
            raise ShapeError(
                f"{op}: expected input of [..., length, {self.embed_dim}], got {list(input.shape)}"
            )
        first, count = sum(self.heads[: self.group.rank]), self.heads[self.group.rank]
        if attn_mask is not None:
            attn_mask = copy_to_region(attn_mask, self.group)
            if attn_mask.ndim > 2 and attn_mask.shape[-3] != 1:
                if attn_mask.shape[-3] != self.num_heads:
                    raise ShapeError(
                        f"{op}: expected a mask for 1 or {self.num_heads} heads, "
                        f"got shape {list(attn_mask.shape)}"
                    )
                attn_mask = attn_mask.narrow(-3, first, count)
        projected = self.in_proj(input).unflatten(-1, (3, count, self.head_dim))
        query, key, value = (each.transpose(-2, -3) for each in projected.unbind(-3))
        dropout = self.dropout if self.training else 0.0
        with drawing_part(query.ndim - 3, first, self.num_heads):
            y = scaled_dot_product_attention(query, key, value, attn_mask, dropout, is_causal)
        return self.out_proj(y.transpose(-2, -3).flatten(-2))
