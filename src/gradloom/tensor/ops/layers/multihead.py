"""Multi-head attention, with its projections."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from functools import reduce
from math import inf
from typing import Any

from gradloom.graph.dtypes import DType, bool_
from gradloom.graph.spec import ShapeError
from gradloom.tensor.core import DTypeError, Tensor, require_tensor
from gradloom.tensor.ops.arithmetic import where
from gradloom.tensor.ops.joining import cat
from gradloom.tensor.ops.layers.attention import attention_weights, scaled_dot_product_attention
from gradloom.tensor.ops.layers.dropout import dropout
from gradloom.tensor.ops.matmul import linear
from gradloom.tensor.ops.writes import filled

__all__ = ["multi_head_attention_forward"]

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


def _check(inputs: Sequence[Tensor], sizes: tuple[int, ...], batch_axis: int) -> None:
    require_tensor(_NAME, *inputs)
    query, key, value = inputs
    if not (
        query.ndim == key.ndim == value.ndim in (2, 3)
        and (query.shape[-1], key.shape[-1], value.shape[-1]) == sizes
        and key.shape[:-1] == value.shape[:-1]
        and (query.ndim == 2 or query.shape[batch_axis] == key.shape[batch_axis])
    ):
        raise ShapeError(
            f"{_NAME}: expected query, key and value of one batch, with {list(sizes)} features "
            f"and a value for each key, got {[list(x.shape) for x in inputs]}"
        )


def _as_heads(x: Tensor, heads: int, batch_first: bool) -> Tensor:
    """A view as `[batch, heads, tokens, features]`."""
    x = x.unsqueeze(0) if x.ndim == 2 else x if batch_first else x.transpose(0, 1)
    return x.unflatten(2, (heads, x.shape[2] // heads)).transpose(1, 2)


def projected_heads(
    inputs: Sequence[Tensor], weights: Any, bias: Tensor | None, heads: int, batch_first: bool
) -> list[Tensor]:
    """The query, key and value as heads. `weights` is one matrix for all, or a tuple of three."""
    is_joint = isinstance(weights, Tensor)
    matrices = [weights] * 3 if is_joint else weights
    require_tensor(_NAME, *matrices)
    _check(inputs, tuple(each.shape[-1] for each in matrices), int(not batch_first))
    if is_joint and inputs[0] is inputs[1] is inputs[2]:
        parts: Any = linear(inputs[0], weights, bias).chunk(3, -1)
    else:
        biases = (None,) * 3 if bias is None else bias.chunk(3)
        parts = map(linear, inputs, weights.chunk(3) if is_joint else weights, biases)
    return [_as_heads(x, heads, batch_first) for x in parts]


def _extended(x: Tensor, bias: Tensor | None, add_zero: bool) -> Tensor:
    """With a learnt token and a token of zeros, if they are asked for."""
    token, parts = x._spec.like((*x.shape[:2], 1, x.shape[3])), [x]
    if bias is not None:
        parts.append(_as_heads(bias.to(x.dtype), x.shape[1], True).expand(token.shape))
    if add_zero:
        parts.append(filled(token, 0))
    return cat(parts, 2) if len(parts) > 1 else x


def attend(
    projected: Sequence[Tensor],
    extras: tuple[Tensor | None, Tensor | None, bool],
    attn_mask: Tensor | None,
    key_padding_mask: Tensor | None,
    is_causal: bool,
    dropout_p: float,
    need_weights: bool,
    average_weights: bool,
    is_batched: bool,
) -> tuple[Tensor, Tensor | None]:
    """Each head's result, and the weights. `extras` are `bias_k`, `bias_v`, `add_zero_attn`."""
    (q, k, v), (bias_k, bias_v, add_zero), masks = projected, extras, []
    (batch, heads, queries, features), keys = q.shape, k.shape[2]
    if attn_mask is not None:
        shapes = (queries, keys), (batch * heads, queries, keys)
        mask = _checked_mask("attn_mask", attn_mask, *shapes)
        is_causal = is_causal and key_padding_mask is None and not need_weights
        if not is_causal:
            masks.append(mask.unflatten(0, (batch, heads)) if mask.ndim == 3 else mask)
    if key_padding_mask is not None:
        shape = (batch, keys) if is_batched else (keys,)
        mask = _checked_mask("key_padding_mask", key_padding_mask, shape)
        masks.append(mask.view(batch, 1, 1, keys))
    k, v = _extended(k, bias_k, add_zero), _extended(v, bias_v, add_zero)
    merged = _merged(masks, q.dtype, k.shape[2] - keys)
    if not need_weights:
        return scaled_dot_product_attention(q, k, v, merged, dropout_p, is_causal), None
    weights = attention_weights(q, k, merged, features**-0.5, is_causal)
    weights = dropout(weights, dropout_p).to(v.dtype)
    shown = weights.mean(1) if average_weights else weights
    return weights @ v, shown if is_batched else shown.squeeze(0)


def multi_head_attention_forward(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Tensor | None,
    in_proj_bias: Tensor | None,
    bias_k: Tensor | None,
    bias_v: Tensor | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Tensor,
    out_proj_bias: Tensor | None,
    training: bool = True,
    key_padding_mask: Tensor | None = None,
    need_weights: bool = True,
    attn_mask: Tensor | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Tensor | None = None,
    k_proj_weight: Tensor | None = None,
    v_proj_weight: Tensor | None = None,
    static_k: Tensor | None = None,
    static_v: Tensor | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Tensor, Tensor | None]:
    """`nn.MultiheadAttention` as a function, with tokens before the batch.

    `static_k` and `static_v`, of `[batch * heads, S, features]`, replace the projected ones.
    """
    require_tensor(_NAME, query)
    if query.shape[-1:] != (embed_dim_to_check,) or num_heads < 1 or embed_dim_to_check % num_heads:
        raise ShapeError(
            f"{_NAME}: expected a query of {embed_dim_to_check} features, which {num_heads} heads "
            f"divide, got {list(query.shape)}"
        )
    separate = q_proj_weight, k_proj_weight, v_proj_weight
    matrices = separate if use_separate_proj_weight else in_proj_weight
    q, *others = projected_heads((query, key, value), matrices, in_proj_bias, num_heads, False)
    k, v = (
        x if static is None else static.unflatten(0, q.shape[:2])
        for x, static in zip(others, (static_k, static_v))
    )
    extras, masks = (bias_k, bias_v, add_zero_attn), (attn_mask, key_padding_mask, is_causal)
    options: Any = need_weights, average_attn_weights, query.ndim == 3
    out, weights = attend((q, k, v), extras, *masks, dropout_p if training else 0.0, *options)
    return linear(out.movedim(2, 0).reshape(query.shape), out_proj_weight, out_proj_bias), weights
