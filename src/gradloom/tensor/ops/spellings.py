"""The layers and in-place methods that PyTorch also offers as top-level functions."""

from __future__ import annotations

from collections.abc import Sequence

from gradloom.tensor.core import Tensor, method
from gradloom.tensor.ops import aliases, numerics, rebinding, special  # noqa: F401 (they attach methods)
from gradloom.tensor.ops.layers import norms
from gradloom.tensor.ops.layers.activations import celu, hardshrink, prelu, selu, threshold
from gradloom.tensor.ops.layers.bilinear import bilinear
from gradloom.tensor.ops.layers.convolution import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
)
from gradloom.tensor.ops.layers.dropout import dropout as _dropout
from gradloom.tensor.ops.layers.embedding import embedding as _embedding
from gradloom.tensor.ops.layers.norms import rms_norm
from gradloom.tensor.ops.layers.pixels import channel_shuffle, pixel_shuffle, pixel_unshuffle
from gradloom.tensor.ops.layers.pooling import (
    adaptive_avg_pool1d,
    avg_pool1d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)
from gradloom.tensor.ops.layers.similarity import cosine_similarity, pairwise_distance, pdist

__all__ = [
    "adaptive_avg_pool1d", "avg_pool1d", "batch_norm", "bilinear", "celu", "channel_shuffle",
    "conv1d", "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "cosine_similarity", "dropout", "embedding", "group_norm", "hardshrink", "layer_norm",
    "max_pool1d", "max_pool2d", "max_pool3d", "pairwise_distance", "pdist", "pixel_shuffle",
    "pixel_unshuffle", "prelu", "rms_norm", "selu", "threshold",
]  # fmt: skip

method(hardshrink)
method(prelu)

_IN_PLACE = """
    abs acos acosh addmv as_strided asin asinh atan atanh ceil clamp clamp_max clamp_min cos cosh
    deg2rad detach erf erfc exp exp2 expm1 fill floor frac gcd i0 index_put lcm ldexp log log10
    log1p log2 logit nan_to_num neg rad2deg reciprocal relu resize_as round rsqrt sigmoid sin sinc
    sinh sqrt square tan tanh trunc xlogy zero
    arccos arccosh arcsin arcsinh arctan arctanh clip fix negative
"""
for _name in _IN_PLACE.split():
    globals()[f"{_name}_"] = getattr(Tensor, f"{_name}_")
    __all__.append(f"{_name}_")


def dropout(input: Tensor, p: float, train: bool) -> Tensor:
    """`F.dropout`."""
    return _dropout(input, p, train)


def embedding(
    weight: Tensor,
    indices: Tensor,
    padding_idx: int = -1,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Tensor:
    """`F.embedding`, with the table first. A `padding_idx` of -1 means none."""
    padding = None if padding_idx < 0 else padding_idx
    return _embedding(indices, weight, padding, None, 2.0, scale_grad_by_freq, sparse)


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enable: bool = True,
) -> Tensor:
    """`F.layer_norm`. The last argument is a hint."""
    return norms.layer_norm(input, normalized_shape, weight, bias, eps)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
    cudnn_enabled: bool = True,
) -> Tensor:
    """`F.group_norm`. The last argument is a hint."""
    return norms.group_norm(input, num_groups, weight, bias, eps)


def batch_norm(
    input: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> Tensor:
    """`F.batch_norm`, with the parameters before the statistics. The last argument is a hint."""
    return norms.batch_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)
