"""The transformer's encoder and decoder. Shapes and masks are those of `MultiheadAttention`."""

from __future__ import annotations

from collections.abc import Callable
from copy import deepcopy
from math import inf
from typing import Any

from gradloom.graph.dtypes import DType
from gradloom.nn import functional as F
from gradloom.nn import init
from gradloom.nn.activations import GELU, ReLU
from gradloom.nn.attention import MultiheadAttention
from gradloom.nn.containers import ModuleList
from gradloom.nn.dropout import Dropout
from gradloom.nn.linear import Linear
from gradloom.nn.module import Module
from gradloom.nn.norms import LayerNorm
from gradloom.tensor.autograd.graph import tracks
from gradloom.tensor.core import Tensor
from gradloom.tensor.ops.creation import full
from gradloom.tensor.ops.layers import conventions
from gradloom.tensor.ops.limits import check_count
from gradloom.tensor.ops.mixed_precision import is_autocast_enabled

__all__ = [
    "Transformer",
    "TransformerDecoder",
    "TransformerDecoderLayer",
    "TransformerEncoder",
    "TransformerEncoderLayer",
]

Activation = str | Callable[[Tensor], Tensor]
_ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {"relu": F.relu, "gelu": F.gelu}


def activation_named(activation: str) -> Callable[[Tensor], Tensor]:
    if activation not in _ACTIVATIONS:
        raise ValueError(
            f"Transformer: expected the activation 'relu', 'gelu' or a function, got {activation!r}"
        )
    return _ACTIVATIONS[activation]


def copies_of(module: Module, N: int) -> ModuleList:
    return ModuleList(deepcopy(module) for _ in range(N))


class _Layer(Module):
    """Residual branches: one for each of `_attentions`, and then a feed-forward network."""

    _attentions: tuple[str, ...]

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        options: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}
        for name in self._attentions:
            attention = MultiheadAttention(
                d_model, nhead, dropout, batch_first=batch_first, **options
            )
            setattr(self, name, attention)
        self.linear1 = Linear(d_model, dim_feedforward, **options)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, **options)
        branches = range(1, len(self._attentions) + 2)
        for number in branches:
            setattr(self, f"norm{number}", LayerNorm(d_model, layer_norm_eps, **options))
        for number in branches:
            setattr(self, f"dropout{number}", Dropout(dropout))
        self.norm_first = norm_first
        self.activation = activation if callable(activation) else activation_named(activation)
        is_relu = self.activation is F.relu or isinstance(activation, ReLU)
        is_gelu = self.activation is F.gelu or isinstance(activation, GELU)
        self.activation_relu_or_gelu = is_relu + 2 * is_gelu

    def _residual(
        self, norm: Module, branch: Callable[..., Tensor], x: Tensor, *args: Any, **options: Any
    ) -> Tensor:
        if self.norm_first:
            return x + branch(norm(x), *args, **options)
        return norm(x + branch(x, *args, **options))

    # Subclasses override the branches under these names.
    def _sa_block(
        self, x: Tensor, attn_mask: Any, key_padding_mask: Any, is_causal: bool = False
    ) -> Tensor:
        return self.dropout1(
            _attended(self.self_attn, x, x, attn_mask, key_padding_mask, is_causal)
        )

    def _ff_block(self, x: Tensor) -> Tensor:
        dropout = self.dropout2 if len(self._attentions) == 1 else self.dropout3
        return dropout(self.linear2(self.dropout(self.activation(self.linear1(x)))))


def _attended(
    attention: Module, x: Tensor, source: Tensor, mask: Any, padding: Any, causal: bool
) -> Tensor:
    options = {"attn_mask": mask, "key_padding_mask": padding, "is_causal": causal}
    return attention(x, source, source, need_weights=False, **options)[0]


class TransformerEncoderLayer(_Layer):
    """Self-attention and a feed-forward network.

    Each is applied as `norm(x + f(x))` or, with `norm_first`, as `x + f(norm(x))`.
    """

    _attentions = ("self_attn",)

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        masks = src_mask, src_key_padding_mask
        x = self._residual(self.norm1, self._sa_block, src, *masks, is_causal=is_causal)
        return self._residual(self.norm2, self._ff_block, x)


class TransformerDecoderLayer(_Layer):
    """An encoder layer with attention to `memory` between its two branches."""

    _attentions = ("self_attn", "multihead_attn")

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool = False,
        memory_is_causal: bool = False,
    ) -> Tensor:
        x = self._residual(
            self.norm1, self._sa_block, tgt, tgt_mask, tgt_key_padding_mask, tgt_is_causal
        )
        masks = memory_mask, memory_key_padding_mask, memory_is_causal
        x = self._residual(self.norm2, self._mha_block, x, memory, *masks)
        return self._residual(self.norm3, self._ff_block, x)

    def _mha_block(
        self, x: Tensor, mem: Tensor, attn_mask: Any, key_padding_mask: Any, is_causal: bool = False
    ) -> Tensor:
        masks = attn_mask, key_padding_mask, is_causal
        return self.dropout2(_attended(self.multihead_attn, x, mem, *masks))


class _Stack(Module):
    def __init__(self, layer: Module, num_layers: int, norm: Module | None) -> None:
        super().__init__()
        check_count(type(self).__name__, "layers", num_layers)
        self.layers = copies_of(layer, num_layers)
        self.num_layers, self.norm = num_layers, norm

    def _through_layers(
        self, x: Tensor, *args: Any, zeroed: Tensor | None = None, **kwargs: Any
    ) -> Tensor:
        for layer in self.layers:
            x = layer(x, *args, **kwargs)
        x = x if zeroed is None else x.masked_fill(zeroed.unsqueeze(-1), 0)
        return x if self.norm is None else self.norm(x)


def _has_fast_path(layer: Module) -> bool:
    """Whether PyTorch would run a stack of this layer on sequences without their padding."""
    return (
        isinstance(layer, TransformerEncoderLayer)
        and not layer.norm_first
        and bool(layer.activation_relu_or_gelu)
        and layer.norm1.eps == layer.norm2.eps
        and (attention := layer.self_attn).batch_first
        and attention._qkv_same_embed_dim
        and attention.in_proj_bias is not None
        and attention.num_heads % 2 == 0
    )


class TransformerEncoder(_Stack):
    """`num_layers` copies of `encoder_layer`, and then `norm`. The last two arguments are hints."""

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__(encoder_layer, num_layers, norm)
        self.enable_nested_tensor, self.mask_check = enable_nested_tensor, mask_check
        self.use_nested_tensor = enable_nested_tensor and _has_fast_path(encoder_layer)

    def _zeroed(self, src: Tensor, padding: Tensor) -> Tensor | None:
        """The positions that PyTorch's fast path leaves at zero, if it would be taken."""
        first = self.layers[0]
        if not self.use_nested_tensor or first.training or src.ndim != 3:
            return None
        if is_autocast_enabled(src.device.type) or tracks(src, *first.parameters()):
            return None
        padding = padding.bool()
        return padding & (padding[:, 1:] >= padding[:, :-1]).all()

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding, zeroed = src_key_padding_mask, None
        if conventions.encoder_zeroes_padding and mask is None and padding is not None:
            zeroed = self._zeroed(src, padding)
        return self._through_layers(
            src,
            src_mask=mask,
            src_key_padding_mask=padding,
            is_causal=bool(is_causal),
            zeroed=zeroed,
        )


class TransformerDecoder(_Stack):
    """`num_layers` copies of `decoder_layer`, and then `norm`."""

    def __init__(self, decoder_layer: Module, num_layers: int, norm: Module | None = None) -> None:
        super().__init__(decoder_layer, num_layers, norm)

    def forward(
        self,
        tgt: Tensor,
        memory: Tensor,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        return self._through_layers(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=bool(tgt_is_causal),
            memory_is_causal=memory_is_causal,
        )


class Transformer(Module):
    """An encoder of `src`, and a decoder of `tgt` that attends to the encoder's output."""

    def __init__(
        self,
        d_model: int = 512,
        nhead: int = 8,
        num_encoder_layers: int = 6,
        num_decoder_layers: int = 6,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: Activation = "relu",
        custom_encoder: Module | None = None,
        custom_decoder: Module | None = None,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: Any = None,
        dtype: DType | None = None,
    ) -> None:
        super().__init__()
        check_count("Transformer", "layers", max(num_encoder_layers, num_decoder_layers))
        options: dict[str, Any] = {"bias": bias, "device": device, "dtype": dtype}

        def built(custom: Module | None, stack: type, kind: type[_Layer], count: int) -> Any:
            if custom is not None:
                return custom
            sizes = d_model, nhead, dim_feedforward
            layer = kind(
                *sizes, dropout, activation, layer_norm_eps, batch_first, norm_first, **options
            )
            return stack(layer, count, LayerNorm(d_model, layer_norm_eps, **options))

        self.encoder = built(
            custom_encoder, TransformerEncoder, TransformerEncoderLayer, num_encoder_layers
        )
        self.decoder = built(
            custom_decoder, TransformerDecoder, TransformerDecoderLayer, num_decoder_layers
        )
        self.d_model, self.nhead, self.batch_first = d_model, nhead, batch_first
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for parameter in self.parameters():
            if parameter.ndim > 1:
                init.xavier_uniform_(parameter)

    def forward(
        self,
        src: Tensor,
        tgt: Tensor,
        src_mask: Tensor | None = None,
        tgt_mask: Tensor | None = None,
        memory_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        tgt_key_padding_mask: Tensor | None = None,
        memory_key_padding_mask: Tensor | None = None,
        src_is_causal: bool | None = None,
        tgt_is_causal: bool | None = None,
        memory_is_causal: bool = False,
    ) -> Tensor:
        memory = self.encoder(
            src, mask=src_mask, src_key_padding_mask=src_key_padding_mask, is_causal=src_is_causal
        )
        return self.decoder(
            tgt,
            memory,
            tgt_mask=tgt_mask,
            memory_mask=memory_mask,
            tgt_key_padding_mask=tgt_key_padding_mask,
            memory_key_padding_mask=memory_key_padding_mask,
            tgt_is_causal=tgt_is_causal,
            memory_is_causal=memory_is_causal,
        )

    @staticmethod
    def generate_square_subsequent_mask(
        sz: int, device: Any = None, dtype: DType | None = None
    ) -> Tensor:
        """The additive causal mask: `-inf` above the diagonal and 0 elsewhere."""
        return full((sz, sz), -inf, dtype=dtype, device=device).triu(1)
