"""Multi-head attention and rotary embeddings."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from enum import Enum
from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.nn import functional as F
from gradloom.nn import init
from gradloom.nn.linear import NonDynamicallyQuantizableLinear
from gradloom.nn.module import Module
from gradloom.nn.parameter import new_parameter
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.layers import conventions
from gradloom.tensor.ops.layers.multihead import attend, projected_heads

__all__ = ["MultiheadAttention", "RotaryEmbedding", "SDPBackend", "sdpa_kernel"]

_NAME = "MultiheadAttention"


class SDPBackend(Enum):
    """The attention kernels that PyTorch chooses from."""

    ERROR, MATH, FLASH_ATTENTION, EFFICIENT_ATTENTION, CUDNN_ATTENTION, OVERRIDEABLE = range(-1, 5)


@contextmanager
def sdpa_kernel(
    backends: SDPBackend | Sequence[SDPBackend], set_priority: bool = False
) -> Iterator[None]:
    """A hint. A device has one attention kernel, which takes every argument and derivative."""
    listed = backends if isinstance(backends, Sequence) else [backends]
    if not all(isinstance(each, SDPBackend) for each in listed):
        raise TypeError(f"sdpa_kernel: expected an SDPBackend or a list of them, got {backends!r}")
    yield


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
        is_joint = self._qkv_same_embed_dim = self.kdim == self.vdim == embed_dim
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
        self.out_proj = NonDynamicallyQuantizableLinear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for weight in (self.in_proj_weight, *self._separate_weights()):
            if weight is not None:
                init.xavier_uniform_(weight)
        for bias in (self.in_proj_bias, self.out_proj.bias):
            if bias is not None:
                init.zeros_(bias)
        for token in (self.bias_k, self.bias_v):
            if token is not None:
                init.xavier_normal_(token)

    def _separate_weights(self) -> tuple[Any, ...]:
        return self.q_proj_weight, self.k_proj_weight, self.v_proj_weight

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
        matrices = self._separate_weights() if (joint := self.in_proj_weight) is None else joint
        projected = projected_heads(
            (query, key, value), matrices, self.in_proj_bias, self.num_heads, self.batch_first
        )
        extras, p = (self.bias_k, self.bias_v, self.add_zero_attn), self.dropout * self.training
        masks, wanted = (
            (attn_mask, key_padding_mask, is_causal),
            (need_weights, average_attn_weights),
        )
        out, weights = attend(projected, extras, *masks, p, *wanted, query.ndim == 3)
        out = out.movedim(2, 1 if self.batch_first else 0).reshape(query.shape)
        if conventions.attention_skips_out_proj:
            return F.linear(out, self.out_proj.weight, self.out_proj.bias), weights
        return self.out_proj(out), weights


class RotaryEmbedding(Module):
    """`F.rotary_embedding` on the first `dim` features of `[..., tokens, features]`."""

    def __init__(self, dim: int, base: float = 10000.0, interleaved: bool = False) -> None:
        super().__init__()
        self.dim, self.base, self.interleaved = dim, base, interleaved

    def forward(
        self, input: Tensor, positions: Tensor | None = None, offset: Tensor | int = 0
    ) -> Tensor:
        return F.rotary_embedding(
            input,
            positions,
            offset=offset,
            base=self.base,
            interleaved=self.interleaved,
            dim=self.dim,
        )

    def extra_repr(self) -> str:
        return f"{self.dim}, base={self.base}, interleaved={self.interleaved}"
