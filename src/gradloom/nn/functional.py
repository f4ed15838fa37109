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
    "adaptive_max_pool2d", "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d",
    "batch_norm", "binary_cross_entropy", "binary_cross_entropy_with_logits", "celu", "conv1d",
    "conv2d", "conv3d", "conv_transpose1d", "conv_transpose2d", "conv_transpose3d",
    "cosine_similarity", "cross_entropy", "dropout", "dropout1d", "dropout2d", "dropout3d", "elu",
    "embedding", "gelu", "glu", "group_norm", "group_norm_backward", "group_norm_with_stats",
    "hardshrink", "hardsigmoid", "hardswish", "hardtanh", "huber_loss", "instance_norm",
    "interpolate", "kl_div", "l1_loss", "layer_norm", "leaky_relu", "linear",
    "linear_cross_entropy", "log_softmax", "logsigmoid", "max_pool1d", "max_pool2d", "max_pool3d",
    "mish", "mse_loss", "nll_loss", "normalize", "one_hot", "pad", "pairwise_distance",
    "pixel_shuffle", "pixel_unshuffle", "prelu", "relu", "relu6", "rms_norm", "rotary_embedding",
    "scaled_dot_product_attention", "selu", "sigmoid", "silu", "smooth_l1_loss", "softmax",
    "softmin", "softplus", "softshrink", "softsign", "tanh", "tanhshrink", "threshold",
]
# fmt: on
