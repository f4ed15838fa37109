"""Multi-head attention and rotary embeddings."""

from __future__ import annotations

import operator
from functools import reduce
from math import inf
from typing import Any

from gradloom.graph.dtypes import DType, bool_
from gradloom.graph.spec import ShapeError
from gradloom.nn import init
from gradloom.nn.linear import Linear
from gradloom.nn.module import Module
from gradloom.nn.parameter import new_parameter
from gradloom.tensor.core import DTypeError, Tensor, require_tensor
from gradloom.tensor.ops.arithmetic import where
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.layers.attention import attention_weights, scaled_dot_product_attention
from gradloom.tensor.ops.layers.dropout import dropout
from gradloom.tensor.ops.layers.rotary import rotary_embedding
from gradloom.tensor.ops.matmul import linear
from gradloom.tensor.ops.writes import filled

__all__ = ["MultiheadAttention", "RotaryEmbedding"]

_NAME = "MultiheadAttention"


def _checked_mask(name: str, mask: Tensor, *shapes: tuple[int, ...]) -> Tensor:
    require_tensor(_NAME, mask)
    if mask.dtype.kind == "int":
        raise DTypeError(f"{_NAME}: expected a boolean or floating {name}, got {mask.dtype}")
    if mask.shape not in shapes:
        expected = " or ".join(str(list(shape)) for shape in shapes)
        raise ShapeError(f"{_NAME}: expected {name} of {expected}, got {list(mask.shape)}")
    return mask


def _merged(masks: list[Tensor], dtype: DType, extra_keys: int) -> Tensor | None:
    """One mask for the attention op, to which True means the opposite. Extra keys are visible."""
    if not masks:
        return None
    if all(mask.dtype is bool_ for mask in masks):
        merged = ~reduce(operator.or_, masks)
    else:
        terms = ((where(m, -inf, 0.0) if m.dtype is bool_ else m).to(dtype.compute) for m in masks)
        merged = reduce(operator.add, terms)
    if not extra_keys:
        return merged
    visible = filled(merged._spec.like((*merged.shape[:-1], extra_keys)), merged.dtype is bool_)
    return cat([merged, visible], -1)


class MultiheadAttention(Module):
    """Project queries, keys and values, attend in `num_heads` heads, and project the joined result.

    `query` is `[L, batch, embed_dim]`, `key` is `[S, batch, kdim]` and `value` is
    `[S, batch, vdim]`. `batch_first` swaps the first two axes, and `batch` may be left out.
    """

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        if min(embed_dim, num_heads) < 1 or embed_dim % num_heads:
            raise ValueError(
                f"{_NAME}: expected a positive embed_dim that num_heads divides, "
                f"got {embed_dim} and {num_heads}"
            )
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim, self.vdim = (embed_dim if size is None else size for size in (kdim, vdim))
        self.dropout, self.add_zero_attn, self.batch_first = dropout, add_zero_attn, batch_first
        is_joint = self.kdim == self.vdim == embed_dim
        for name, shape, exists in (
            ("q_proj_weight", (embed_dim, embed_dim), not is_joint),
            ("k_proj_weight", (embed_dim, self.kdim), not is_joint),
            ("v_proj_weight", (embed_dim, self.vdim), not is_joint),
            ("in_proj_weight", (3 * embed_dim, embed_dim), is_joint),
            ("in_proj_bias", (3 * embed_dim,), bias),
            ("bias_k", (1, 1, embed_dim), add_bias_kv),
            ("bias_v", (1, 1, embed_dim), add_bias_kv),
        ):
            parameter = new_parameter(_NAME, shape, device, dtype) if exists else None
            self.register_parameter(name, parameter)
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith("proj_weight"):
                init.xavier_uniform_(parameter)
            elif name.startswith("bias_"):
                init.xavier_normal_(parameter)
            elif name.endswith("bias"):
                init.zeros_(parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """The output and, with `need_weights`, the weights `[batch, (heads,) L, S]`.

        `key_padding_mask` is `[batch, S]`, and `attn_mask` is `[L, S]` or `[batch * heads, L, S]`.
        True hides a key, and a float is added to its score. `is_causal` says that `attn_mask` is
        the causal mask, which may then be left out. `need_weights=False` stores no scores.
        """
        self._check(query, key, value)
        is_batched = query.ndim == 3
        q, k, v = map(self._as_heads, self._projected(query, key, value))
        (batch, heads, queries, _), keys = q.shape, k.shape[2]
        masks = []
        if attn_mask is not None:
            mask = _checked_mask(
                "attn_mask", attn_mask, (queries, keys), (batch * heads, queries, keys)
            )
            is_causal = is_causal and key_padding_mask is None and not need_weights
            if not is_causal:
                masks.append(mask.unflatten(0, (batch, heads)) if mask.ndim == 3 else mask)
        if key_padding_mask is not None:
            shape = (batch, keys) if is_batched else (keys,)
            mask = _checked_mask("key_padding_mask", key_padding_mask, shape)
            masks.append(mask.view(batch, 1, 1, keys))
        k, v = self._extended(k, self.bias_k), self._extended(v, self.bias_v)
        merged = _merged(masks, q.dtype, k.shape[2] - keys)
        p, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            weights = attention_weights(q, k, merged, self.head_dim**-0.5, is_causal)
            weights = dropout(weights, p).to(v.dtype)
            out = weights @ v
            weights = weights.mean(1) if average_attn_weights else weights
            weights = weights if is_batched else weights.squeeze(0)
        else:
            out = scaled_dot_product_attention(q, k, v, merged, p, is_causal)
        out = out.movedim(2, 1 if self.batch_first else 0).reshape(query.shape)
        return self.out_proj(out), weights

    def _check(self, query: Tensor, key: Tensor, value: Tensor) -> None:
        require_tensor(_NAME, query, key, value)
        axis, sizes = int(not self.batch_first), (self.embed_dim, self.kdim, self.vdim)
        if not (
            query.ndim == key.ndim == value.ndim in (2, 3)
            and (query.shape[-1], key.shape[-1], value.shape[-1]) == sizes
            and key.shape[:-1] == value.shape[:-1]
            and (query.ndim == 2 or query.shape[axis] == key.shape[axis])
        ):
            raise ShapeError(
                f"{_NAME}: expected query, key and value of one batch, with {list(sizes)} features "
                f"and a value for each key, got {[list(x.shape) for x in (query, key, value)]}"
            )

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> Any:
        weight, bias = self.in_proj_weight, self.in_proj_bias
        if weight is None:
            weights = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        elif query is key is value:
            return linear(query, weight, bias).chunk(3, -1)
        else:
            weights = weight.chunk(3)
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        return map(linear, (query, key, value), weights, biases)

    def _as_heads(self, x: Tensor) -> Tensor:
        """A view as `[batch, heads, tokens, head_dim]`."""
        x = x.unsqueeze(0) if x.ndim == 2 else x if self.batch_first else x.transpose(0, 1)
        return x.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _extended(self, x: Tensor, bias: Tensor | None) -> Tensor:
        """With the tokens that `add_bias_kv` and `add_zero_attn` ask for."""
        token, parts = x._spec.like((*x.shape[:2], 1, self.head_dim)), [x]
        if bias is not None:
            parts.append(self._as_heads(bias.to(x.dtype)).expand(token.shape))
        if self.add_zero_attn:
            parts.append(filled(token, 0))
        return cat(parts, 2) if len(parts) > 1 else x

    def extra_repr(self) -> str:
        return f"embed_dim={self.embed_dim}, num_heads={self.num_heads}"


class RotaryEmbedding(Module):
    """`F.rotary_embedding` on the first `dim` features of `[..., tokens, features]`."""

    def __init__(self, dim: int, base: float = 10000.0, interleaved: bool = False) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved = dim, base, interleaved

    def forward(
        self, input: Tensor, positions: Tensor | None = None, offset: Tensor | int = 0
    ) -> Tensor:
        return rotary_embedding(
            input,
            positions,
            offset=offset,
            base=self.base,
            interleaved=self.interleaved,
            dim=self.dim,
        )

    def extra_repr(self) -> str:
        return f"{self.dim}, base={self.base}, interleaved={self.interleaved}"
