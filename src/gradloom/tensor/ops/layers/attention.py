"""Scaled dot-product attention."""

from __future__ import annotations

from collections.abc import Sequence
from functools import lru_cache
from math import inf, lcm
from typing import Any

from gradloom.graph import scalar as s
from gradloom.graph.dtypes import bool_, float32
from gradloom.graph.expr import Expr
from gradloom.graph.spec import Shape, ShapeError, Spec, broadcast_shapes, dense, memory_order
from gradloom.kernels.attention import lower_attention, lower_attention_backward
from gradloom.tensor.autograd.fused import FusedOp
from gradloom.tensor.autograd.graph import tracks
from gradloom.tensor.core import DTypeError, Tensor, require_tensor
from gradloom.tensor.dispatch import constant, launch, positions
from gradloom.tensor.ops.arithmetic import where
from gradloom.tensor.ops.matmul import autocast, product
from gradloom.tensor.ops.pointwise import Elementwise
from gradloom.tensor.ops.random import keeps
from gradloom.tensor.ops.reductions import reduce_formula
from gradloom.tensor.ops.sampling import random_operands
from gradloom.tensor.ops.writes import cast_to
from gradloom.tensor.primitive import Grads, Needs

__all__ = ["scaled_dot_product_attention"]

_NAME = "scaled_dot_product_attention"


def _keep(position: Expr, counter: Expr, p: Expr) -> Expr:
    """What dropout multiplies a weight by."""
    return s.where(keeps(position, counter, s.cast(p, float32)), 1 / (1 - p), 0)


_dropped = Elementwise("dropout", lambda x, *drawn: x * _keep(*drawn), exempt=(1, 2, 3))
_causal = Elementwise(
    "attention", lambda x, row, column: s.where(column > row, -inf, x), exempt=(1, 2)
)
_shifted_exp = Elementwise("attention", lambda x, top: s.exp(x - s.where(top == -inf, 0, top)))
_share = Elementwise("attention", lambda x, total: x / s.where(total == 0, 1, total))


def attention_weights(
    query: Tensor, key: Tensor, mask: Tensor | None, scale: float, causal: bool
) -> Tensor:
    """The whole matrix of weights in the compute type, from primitives."""
    dtype, device = query.dtype.compute, query.device
    scores = product("attention", query.to(dtype), key.to(dtype).mT) * scale
    if mask is not None:
        scores = where(mask, scores, -inf) if mask.dtype is bool_ else scores + mask
    if causal:
        rows, columns = scores.shape[-2:]
        scores = _causal(scores, positions(device, (rows, 1)), positions(device, (columns,)))
    top = reduce_formula("attention", "max", cast_to(dtype), [scores], (scores.ndim - 1,), True)
    exponentials = _shifted_exp(scores, top)
    return _share(exponentials, exponentials.sum(-1, keepdim=True))


def _with_heads(x: Tensor, heads: int) -> Tensor:
    """With each head repeated, so that there are `heads` of them."""
    *batch, present, tokens, features = x.shape
    if present == heads:
        return x
    repeated = x.unsqueeze(-3).expand(*batch, present, heads // present, tokens, features)
    return repeated.flatten(-4, -3)


@lru_cache(maxsize=1024)
def _laid_out_like(model: Spec, features: int | None = None) -> Spec:
    """Dense, with the heads and tokens in the order that `model` has them and adjacent features."""
    *leading, own = model.shape
    order = (*memory_order(model.strides[:-1]), len(leading))
    return dense(
        model.device, model.dtype, (*leading, own if features is None else features), order
    )


class _FusedAttention(FusedOp):
    """The inputs are the query, the key, the value, the mask, and three operands of dropout."""

    label = "attention"

    def __init__(self, query: Spec, key: Spec, scale: float, causal: bool) -> None:
        self.scale, self.causal, self.attributes = scale, causal, (scale, causal, _keep)
        self.scores = query.like((*query.shape[:-1], key.shape[-2]), query.dtype.compute)

    def definition(self, *inputs: Any) -> list[Tensor]:
        query, key, value, mask, *drawn = inputs
        key, value = (_with_heads(x, query.shape[-3]) for x in (key, value))
        weights = attention_weights(query, key, mask, self.scale, self.causal)
        weights = weights if drawn[0] is None else _dropped(weights, *drawn)
        return [product(self.label, weights, value.to(self.scores.dtype)).to(query.dtype)]

    def _operands(self, inputs: Sequence[Any]) -> list[Any]:
        spread = (None if x is None else x.detach().expand(self.scores.shape) for x in inputs[3:])
        return [*inputs[:3], *spread]

    def forward(self, *inputs: Any) -> list[Any]:
        query, value = inputs[0]._spec, inputs[2]._spec
        statistics = self.scores.like((*query.shape[:-2], 2, query.shape[-2]))
        specs = _laid_out_like(query, value.shape[-1]), statistics if tracks(*inputs) else None
        return launch(self.label, lower_attention, self.attributes, self._operands(inputs), specs)

    def kept(self, results: Sequence[Any]) -> Sequence[Any]:
        return results

    def backward(self, grad: Tensor, needs: Needs, *saved: Any) -> Grads:
        *inputs, out, statistics = saved
        wanted = [*(_laid_out_like(x._spec) for x in inputs[:3]), self.scores]
        gradients = launch(
            self.backward_label,
            lower_attention_backward,
            self.attributes,
            [*self._operands(inputs), out, statistics, grad],
            [each if need else None for each, need in zip(wanted, needs)],
        )
        return [*gradients, None, None, None]


def fused_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None,
    drawn: Sequence[Any] | None,
    causal: bool,
    scale: float,
) -> Tensor:
    """For operands of one batch shape, where each key head serves a run of query heads.

    `drawn` has dropout's positions, counter and probability.
    """
    op = _FusedAttention(query._spec, key._spec, scale, causal)
    is_empty = not (op.scores.numel and query.numel() and value.numel())
    inputs = query, key, value, mask, *(drawn or [None] * 3)
    return (op.definition if is_empty else op.apply)(*inputs)[0]


@lru_cache(maxsize=1024)
def _leading_shapes(query: Spec, key: Spec, value: Spec, gqa: bool) -> tuple[Shape, Shape]:
    """The batch and the heads that the query is brought to, and those for the key and the value."""
    if not (query.dtype is key.dtype is value.dtype and query.dtype.is_floating_point):
        raise DTypeError(
            f"{_NAME}: expected query, key and value of one floating type, "
            f"got {query.dtype}, {key.dtype} and {value.dtype}"
        )
    q, k, v = shapes = query.shape, key.shape, value.shape
    if min(map(len, shapes)) < 2 or q[-1] != k[-1] or k[-2] != v[-2]:
        raise ShapeError(
            f"{_NAME}: expected shapes [..., L, E], [..., S, E] and [..., S, Ev], "
            f"got {list(q)}, {list(k)} and {list(v)}"
        )
    leading = [shape[:-2] or (1,) for shape in shapes]
    heads, *others = (shape[-1] for shape in leading)
    key_heads = lcm(*others)
    if gqa and key_heads:
        if heads % key_heads:
            raise ShapeError(
                f"{_NAME}: expected the key's and the value's heads to divide the query's {heads}, "
                f"got {others[0]} and {others[1]}"
            )
        leading = [(*shape[:-1], heads) for shape in leading]
    common = broadcast_shapes(_NAME, leading)
    return common, (*common[:-1], key_heads)


def _check_mask(mask: Tensor, query: Tensor, scores: Shape) -> None:
    require_tensor(_NAME, mask)
    if mask.dtype not in (bool_, query.dtype, float32):
        raise DTypeError(
            f"{_NAME}: expected a mask of bool, float32 or the query's type, got {mask.dtype}"
        )
    if broadcast_shapes(_NAME, [mask._spec.shape, scores]) != scores:
        raise ShapeError(
            f"{_NAME}: expected a mask that broadcasts to {list(scores)}, got {list(mask.shape)}"
        )


def _brought_to(x: Tensor, leading: Shape) -> Tensor:
    shape = x._spec.shape
    if shape[:-2] == leading:
        return x
    return _with_heads(x.expand(*leading[:-1], *(1, *shape)[-3:]), leading[-1])


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`, without storing the scores.

    `query` is `[..., heads, L, E]`, `key` is `[..., heads, S, E]`, `value` is `[..., heads, S, Ev]`
    and the result is `[..., heads, L, Ev]`. `scale` defaults to `1 / sqrt(E)`. With `enable_gqa`,
    the query may have several heads for each of the key's and the value's.

    `attn_mask` broadcasts to `[..., heads, L, S]`. A boolean one is True where a query may look.
    With `is_causal`, query `i` sees keys `0` to `i` at most. A query that sees no key gives zeros.
    """
    require_tensor(_NAME, query, key, value)
    query, key, value = autocast(query, key, value)
    leading, for_keys = _leading_shapes(query._spec, key._spec, value._spec, bool(enable_gqa))
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"{_NAME}: expected dropout_p in [0, 1], got {dropout_p}")
    has_heads = max(query.ndim, key.ndim, value.ndim) > 2
    if attn_mask is not None:
        _check_mask(attn_mask, query, (*leading * has_heads, query.size(-2), key.size(-2)))
    scale = max(query._spec.shape[-1], 1) ** -0.5 if scale is None else float(scale)
    operands = _brought_to(query, leading), _brought_to(key, for_keys), _brought_to(value, for_keys)
    drawn = None
    if dropout_p:
        p = constant(float(dropout_p), query.dtype.compute, query.device)
        drawn = *random_operands(query.device, (*leading, query.size(-2), key.size(-2))), p
    out = fused_attention(*operands, attn_mask, drawn, bool(is_causal), scale)
    return out if has_heads else out.squeeze(0)
