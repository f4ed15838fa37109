"""Layers and losses as functions."""

from gradloom.tensor.conventions import publish as _publish
from gradloom.tensor.ops.layers.activations import *
from gradloom.tensor.ops.layers.attention import *
from gradloom.tensor.ops.layers.bilinear import *
from gradloom.tensor.ops.layers.convolution import *
from gradloom.tensor.ops.layers.cross_entropy import *
from gradloom.tensor.ops.layers.ctc import *
from gradloom.tensor.ops.layers.dropout import *
from gradloom.tensor.ops.layers.embedding import *
from gradloom.tensor.ops.layers.grids import *
from gradloom.tensor.ops.layers.interpolation import *
from gradloom.tensor.ops.layers.losses import *
from gradloom.tensor.ops.layers.margins import *
from gradloom.tensor.ops.layers.multihead import *
from gradloom.tensor.ops.layers.norms import *
from gradloom.tensor.ops.layers.padding import *
from gradloom.tensor.ops.layers.patches import *
from gradloom.tensor.ops.layers.pixels import *
from gradloom.tensor.ops.layers.pooling import *
from gradloom.tensor.ops.layers.pooling_variants import *
from gradloom.tensor.ops.layers.rotary import *
from gradloom.tensor.ops.layers.similarity import *
from gradloom.tensor.ops.layers.softmax import *
from gradloom.tensor.ops.matmul import linear

_publish(globals())

# fmt: off
__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool1d_with_indices", "adaptive_max_pool2d", "adaptive_max_pool2d_with_indices",
    "adaptive_max_pool3d", "adaptive_max_pool3d_with_indices", "affine_grid", "alpha_dropout",
    "avg_pool1d", "avg_pool2d", "avg_pool3d", "batch_norm", "bilinear", "binary_cross_entropy",
    "binary_cross_entropy_with_logits", "celu", "celu_", "channel_shuffle", "conv1d", "conv2d",
    "conv3d", "conv_tbc", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "cosine_embedding_loss", "cosine_similarity", "cross_entropy", "ctc_loss", "dropout",
    "dropout1d", "dropout2d", "dropout3d", "elu", "elu_", "embedding", "embedding_bag",
    "feature_alpha_dropout", "fold", "fractional_max_pool2d", "fractional_max_pool2d_with_indices",
    "fractional_max_pool3d", "fractional_max_pool3d_with_indices", "gaussian_nll_loss", "gelu",
    "glu", "grid_sample", "group_norm", "group_norm_backward", "group_norm_with_stats",
    "grouped_mm", "gumbel_softmax", "hardshrink", "hardsigmoid", "hardswish", "hardtanh",
    "hardtanh_", "hinge_embedding_loss", "huber_loss", "instance_norm", "interpolate", "kl_div",
    "l1_loss", "layer_norm", "leaky_relu", "leaky_relu_", "linear", "linear_cross_entropy",
    "local_response_norm", "log_softmax", "logsigmoid", "lp_pool1d", "lp_pool2d", "lp_pool3d",
    "margin_ranking_loss", "max_pool1d", "max_pool1d_with_indices", "max_pool2d",
    "max_pool2d_with_indices", "max_pool3d", "max_pool3d_with_indices", "max_unpool1d",
    "max_unpool2d", "max_unpool3d", "mish", "mse_loss", "multi_head_attention_forward",
    "multi_margin_loss", "multilabel_margin_loss", "multilabel_soft_margin_loss",
    "native_channel_shuffle", "nll_loss", "normalize", "one_hot", "pad", "pairwise_distance",
    "pdist", "pixel_shuffle", "pixel_unshuffle", "poisson_nll_loss", "prelu", "relu", "relu6",
    "relu_", "rms_norm", "rotary_embedding", "rrelu", "rrelu_", "scaled_dot_product_attention",
    "selu", "selu_", "sigmoid", "silu", "smooth_l1_loss", "soft_margin_loss", "softmax", "softmin",
    "softplus", "softshrink", "softsign", "tanh", "tanhshrink", "threshold", "threshold_",
    "triplet_margin_loss", "triplet_margin_with_distance_loss", "unfold", "upsample",
    "upsample_bilinear", "upsample_nearest",
]
# fmt: on
