"""gradloom: a fast deep-learning training framework in pure Python, with PyTorch's surface."""

import importlib as _importlib
import typing as _typing

# The docstrings of functions such as `exp`. Jedi takes a name's first import, and Pyright its last.
if _typing.TYPE_CHECKING:
    from gradloom.tensor.signatures import *

# These attach methods to `Tensor`, or a hook to Python.
import gradloom.tensor.autograd.methods
import gradloom.tensor.einops_backend
import gradloom.tensor.interrupts
import gradloom.tensor.ops.operators  # noqa: F401
from gradloom import autograd
from gradloom import random as random
from gradloom.graph.device import Device as device
from gradloom.graph.dtypes import DType as dtype
from gradloom.graph.dtypes import (
    bfloat16,
    complex64,
    complex128,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
)
from gradloom.graph.dtypes import bool_ as bool
from gradloom.graph.dtypes import complex64 as cfloat
from gradloom.graph.dtypes import complex128 as cdouble
from gradloom.graph.dtypes import int16 as short
from gradloom.io import load, save
from gradloom.tensor.autograd.anomaly import *
from gradloom.tensor.compile.compiled import compile
from gradloom.tensor.compile.trace import CompileError
from gradloom.tensor.conventions import publish as _publish
from gradloom.tensor.core import Size, Tensor
from gradloom.tensor.lazy.switch import *
from gradloom.tensor.mode import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    is_inference_mode_enabled,
    no_grad,
    set_grad_enabled,
)
from gradloom.tensor.ops.aliases import *
from gradloom.tensor.ops.arithmetic import *
from gradloom.tensor.ops.arrangements import *
from gradloom.tensor.ops.calculus import *
from gradloom.tensor.ops.categorical import *
from gradloom.tensor.ops.complex import *
from gradloom.tensor.ops.conversion import *
from gradloom.tensor.ops.creation import *
from gradloom.tensor.ops.devices import *
from gradloom.tensor.ops.distances import *
from gradloom.tensor.ops.division import *
from gradloom.tensor.ops.einsum import *
from gradloom.tensor.ops.elementary import *
from gradloom.tensor.ops.exchange import *
from gradloom.tensor.ops.extremes import *
from gradloom.tensor.ops.facts import *
from gradloom.tensor.ops.facts import _assert as _assert
from gradloom.tensor.ops.facts import _assert_async as _assert_async
from gradloom.tensor.ops.foreach import *
from gradloom.tensor.ops.gathering import *
from gradloom.tensor.ops.in_place import *
from gradloom.tensor.ops.indexing import *
from gradloom.tensor.ops.joining import *
from gradloom.tensor.ops.layers.toplevel import *
from gradloom.tensor.ops.linalg.methods import *
from gradloom.tensor.ops.logic import *
from gradloom.tensor.ops.masks import *
from gradloom.tensor.ops.matmul import *
from gradloom.tensor.ops.mixed_precision import *
from gradloom.tensor.ops.numerics import *
from gradloom.tensor.ops.printing import *
from gradloom.tensor.ops.products import *
from gradloom.tensor.ops.profiler import *
from gradloom.tensor.ops.quantiles import *
from gradloom.tensor.ops.random import *
from gradloom.tensor.ops.rearranging import *
from gradloom.tensor.ops.rebinding import *
from gradloom.tensor.ops.reductions import *
from gradloom.tensor.ops.rejection import *
from gradloom.tensor.ops.sampling import *
from gradloom.tensor.ops.scans import *
from gradloom.tensor.ops.scattering import *
from gradloom.tensor.ops.sets import *
from gradloom.tensor.ops.softmax import *
from gradloom.tensor.ops.softmax import _softmax_backward_data as _softmax_backward_data
from gradloom.tensor.ops.sorting import *
from gradloom.tensor.ops.sparse.creation import *
from gradloom.tensor.ops.special import *
from gradloom.tensor.ops.spectrograms import *
from gradloom.tensor.ops.statistics import *
from gradloom.tensor.ops.switches import *
from gradloom.tensor.ops.tensor_classes import *
from gradloom.tensor.ops.views import *
from gradloom.tensor.ops.writes import *
from gradloom.tensor.transforms.vmap import vmap

# `tensor` and its kin take any data, and no subclass has a say in them.
_publish(globals(), "as_tensor", "asarray", "is_tensor", "tensor", "typename")

__version__ = "0.1.0"
long, int, float, double, half = int64, int32, float32, float64, float16
_LAZY = (
    *("amp", "backends", "cuda", "data", "distributions", "fft", "func", "linalg", "masked"),
    *("matlab", "models", "nn", "optim", "overrides", "parallel", "sparse", "special", "train"),
    *("utils", "vulkan"),
)

if _typing.TYPE_CHECKING:
    from gradloom import amp as amp
    from gradloom import backends as backends
    from gradloom import cuda as cuda
    from gradloom import data as data
    from gradloom import distributions as distributions
    from gradloom import fft as fft
    from gradloom import func as func
    from gradloom import linalg as linalg
    from gradloom import masked as masked
    from gradloom import matlab as matlab
    from gradloom import models as models
    from gradloom import nn as nn
    from gradloom import optim as optim
    from gradloom import overrides as overrides
    from gradloom import parallel as parallel
    from gradloom import sparse as sparse
    from gradloom import special as special
    from gradloom import train as train
    from gradloom import utils as utils
    from gradloom import vulkan as vulkan
    from gradloom.standin import stand_in
    from gradloom.tensor.signatures import *
else:

    def __getattr__(name: str) -> _typing.Any:
        if name in _LAZY:
            return _importlib.import_module(f"gradloom.{name}")
        if name == "stand_in":
            return _importlib.import_module("gradloom.standin").stand_in
        raise AttributeError(f"module 'gradloom' has no attribute {name!r}")


# fmt: off
__all__ = [
    "BFloat16Tensor", "BoolTensor", "ByteTensor", "CharTensor", "CompileError", "DoubleTensor",
    "FloatTensor", "Generator", "HalfTensor", "IntTensor", "LongTensor", "ShortTensor", "Size",
    "Tensor", "_assert", "_assert_async", "_foreach_abs", "_foreach_abs_", "_foreach_acos",
    "_foreach_acos_", "_foreach_add", "_foreach_add_", "_foreach_addcdiv", "_foreach_addcdiv_",
    "_foreach_addcmul", "_foreach_addcmul_", "_foreach_asin", "_foreach_asin_", "_foreach_atan",
    "_foreach_atan_", "_foreach_ceil", "_foreach_ceil_", "_foreach_clamp_max",
    "_foreach_clamp_max_", "_foreach_clamp_min", "_foreach_clamp_min_", "_foreach_clone",
    "_foreach_copy_", "_foreach_cos", "_foreach_cos_", "_foreach_cosh", "_foreach_cosh_",
    "_foreach_div", "_foreach_div_", "_foreach_erf", "_foreach_erf_", "_foreach_erfc",
    "_foreach_erfc_", "_foreach_exp", "_foreach_exp_", "_foreach_expm1", "_foreach_expm1_",
    "_foreach_floor", "_foreach_floor_", "_foreach_frac", "_foreach_frac_", "_foreach_lerp",
    "_foreach_lerp_", "_foreach_lgamma", "_foreach_lgamma_", "_foreach_log", "_foreach_log1p",
    "_foreach_log1p_", "_foreach_log2", "_foreach_log2_", "_foreach_log10", "_foreach_log10_",
    "_foreach_log_", "_foreach_max", "_foreach_maximum", "_foreach_maximum_", "_foreach_minimum",
    "_foreach_minimum_", "_foreach_mm", "_foreach_mul", "_foreach_mul_", "_foreach_neg",
    "_foreach_neg_", "_foreach_norm", "_foreach_pow", "_foreach_pow_", "_foreach_powsum",
    "_foreach_reciprocal", "_foreach_reciprocal_", "_foreach_round", "_foreach_round_",
    "_foreach_rsqrt", "_foreach_rsqrt_", "_foreach_sigmoid", "_foreach_sigmoid_", "_foreach_sign",
    "_foreach_sign_", "_foreach_sin", "_foreach_sin_", "_foreach_sinh", "_foreach_sinh_",
    "_foreach_sqrt", "_foreach_sqrt_", "_foreach_sub", "_foreach_sub_", "_foreach_tan",
    "_foreach_tan_", "_foreach_tanh", "_foreach_tanh_", "_foreach_trunc", "_foreach_trunc_",
    "_foreach_zero_", "_softmax_backward_data", "abs", "abs_", "absolute", "acos", "acos_", "acosh",
    "acosh_", "adaptive_avg_pool1d", "add", "addbmm", "addcdiv", "addcmul", "addmm", "addmv",
    "addmv_", "addr", "adjoint", "all", "allclose", "alpha_dropout", "amax", "amin", "aminmax",
    "angle", "any", "arange", "arccos", "arccos_", "arccosh", "arccosh_", "arcsin", "arcsin_",
    "arcsinh", "arcsinh_", "arctan", "arctan2", "arctan_", "arctanh", "arctanh_", "argmax",
    "argmin", "argsort", "argwhere", "as_strided", "as_strided_", "as_strided_copy",
    "as_strided_scatter", "as_tensor", "asarray", "asin", "asin_", "asinh", "asinh_", "atan",
    "atan2", "atan_", "atanh", "atanh_", "atleast_1d", "atleast_2d", "atleast_3d", "autocast",
    "autograd", "avg_pool1d", "baddbmm", "bartlett_window", "batch_norm", "bernoulli", "bfloat16",
    "bilinear", "bincount", "binomial", "bitwise_and", "bitwise_left_shift", "bitwise_not",
    "bitwise_or", "bitwise_right_shift", "bitwise_xor", "blackman_window", "block_diag", "bmm",
    "bool", "broadcast_shapes", "broadcast_tensors", "broadcast_to", "bucketize", "can_cast",
    "cartesian_prod", "cat", "cdist", "cdouble", "ceil", "ceil_", "celu", "celu_", "cfloat",
    "chain_matmul", "channel_shuffle", "channels_last", "channels_last_3d", "cholesky",
    "cholesky_inverse", "cholesky_solve", "chunk", "clamp", "clamp_", "clamp_max", "clamp_max_",
    "clamp_min", "clamp_min_", "clip", "clip_", "clone", "column_stack", "combinations", "compile",
    "complex", "complex64", "complex128", "concat", "concatenate", "conj", "conj_physical",
    "conj_physical_", "contiguous_format", "conv1d", "conv2d", "conv3d", "conv_tbc",
    "conv_transpose1d", "conv_transpose2d", "conv_transpose3d", "copysign", "corrcoef", "cos",
    "cos_", "cosh", "cosh_", "cosine_similarity", "count_nonzero", "counters", "cov", "cross",
    "cummax", "cummin", "cumprod", "cumsum", "cumulative_trapezoid", "default_generator", "defer",
    "deg2rad", "deg2rad_", "det", "detach", "detach_", "detach_copy", "device", "diag",
    "diag_embed", "diagflat", "diagonal", "diagonal_copy", "diagonal_scatter", "diff", "digamma",
    "dist", "div", "divide", "dot", "double", "dropout", "dropout_", "dsplit", "dstack", "dtype",
    "e", "einsum", "embedding", "empty", "empty_like", "empty_strided", "enable_grad", "eq",
    "equal", "erf", "erf_", "erfc", "erfc_", "erfinv", "exp", "exp2", "exp2_", "exp_",
    "expand_copy", "expm1", "expm1_", "eye", "fill_", "finfo", "fix", "fix_", "flatten", "flip",
    "fliplr", "flipud", "float", "float16", "float32", "float64", "float_power", "floor", "floor_",
    "floor_divide", "fmax", "fmin", "fmod", "frac", "frac_", "frexp", "from_dlpack", "from_numpy",
    "frombuffer", "full", "full_like", "gather", "gcd", "gcd_", "ge", "geqrf", "ger",
    "get_autocast_cpu_dtype", "get_autocast_dtype", "get_autocast_gpu_dtype", "get_default_device",
    "get_default_dtype", "get_device", "get_float32_matmul_precision", "get_num_threads",
    "get_rng_state", "gradient", "greater", "greater_equal", "grid_sampler", "group_norm", "gt",
    "half", "hamming_window", "hann_window", "hardshrink", "heaviside", "histc", "histogram",
    "histogramdd", "hsplit", "hstack", "hypot", "i0", "i0_", "igamma", "igammac", "iinfo", "imag",
    "index_add", "index_copy", "index_fill", "index_put", "index_put_", "index_reduce",
    "index_select", "inf", "inference_mode", "initial_seed", "inner", "instance_norm", "int",
    "int8", "int16", "int32", "int64", "inverse", "is_anomaly_check_nan_enabled",
    "is_anomaly_enabled", "is_autocast_cpu_enabled", "is_autocast_enabled", "is_complex", "is_conj",
    "is_deferred", "is_floating_point", "is_grad_enabled", "is_inference_mode_enabled", "is_neg",
    "is_nonzero", "is_same_size", "is_signed", "is_tensor", "isclose", "isfinite", "isin", "isinf",
    "isnan", "isneginf", "isposinf", "isreal", "istft", "kaiser_window", "kron", "kthvalue",
    "layer_norm", "layout", "lcm", "lcm_", "ldexp", "ldexp_", "le", "lerp", "less", "less_equal",
    "lgamma", "linspace", "load", "log", "log1p", "log1p_", "log2", "log2_", "log10", "log10_",
    "log_", "log_softmax", "logaddexp", "logaddexp2", "logcumsumexp", "logdet", "logical_and",
    "logical_not", "logical_or", "logical_xor", "logit", "logit_", "logspace", "logsumexp", "long",
    "lt", "lu", "lu_solve", "lu_unpack", "manual_seed", "masked_fill", "masked_scatter",
    "masked_select", "matmul", "matrix_exp", "matrix_power", "max", "max_pool1d", "max_pool2d",
    "max_pool3d", "maximum", "mean", "median", "memory_format", "meshgrid", "min", "minimum", "mm",
    "mode", "moveaxis", "movedim", "msort", "mul", "multinomial", "multiply", "mv", "mvlgamma",
    "nan", "nan_to_num", "nan_to_num_", "nanmean", "nanmedian", "nanquantile", "nansum", "narrow",
    "narrow_copy", "ne", "neg", "neg_", "negative", "negative_", "newaxis", "nextafter", "no_grad",
    "nonzero", "nonzero_static", "norm", "normal", "not_equal", "numel", "ones", "ones_like",
    "orgqr", "ormqr", "outer", "pairwise_distance", "pca_lowrank", "pdist", "permute",
    "permute_copy", "pi", "pinverse", "pixel_shuffle", "pixel_unshuffle", "poisson", "polar",
    "polygamma", "positive", "pow", "prelu", "preserve_format", "prod", "profile", "promote_types",
    "put", "qr", "quantile", "rad2deg", "rad2deg_", "rand", "rand_like", "randint", "randint_like",
    "randn", "randn_like", "randperm", "ravel", "real", "reciprocal", "reciprocal_", "relu",
    "relu_", "remainder", "renorm", "repeat_interleave", "reshape", "resize_as_", "resolve_conj",
    "resolve_neg", "result_type", "rms_norm", "roll", "rot90", "round", "round_", "row_stack",
    "rrelu", "rrelu_", "rsqrt", "rsqrt_", "save", "scalar_tensor", "scatter", "scatter_add",
    "scatter_reduce", "searchsorted", "seed", "select", "select_copy", "select_scatter", "selu",
    "selu_", "set_anomaly_enabled", "set_autocast_dtype", "set_autocast_enabled",
    "set_default_device", "set_default_dtype", "set_default_tensor_type", "set_deferred",
    "set_float32_matmul_precision", "set_grad_enabled", "set_num_threads", "set_printoptions",
    "set_rng_state", "sgn", "short", "sigmoid", "sigmoid_", "sign", "signbit", "sin", "sin_",
    "sinc", "sinc_", "sinh", "sinh_", "slice_copy", "slice_scatter", "slogdet", "softmax", "sort",
    "sparse_coo", "sparse_coo_tensor", "sparse_csr", "sparse_csr_tensor", "split", "split_copy",
    "split_with_sizes", "split_with_sizes_copy", "spmm", "sqrt", "sqrt_", "square", "square_",
    "squeeze", "squeeze_copy", "stack", "stand_in", "std", "std_mean", "stft", "strided", "sub",
    "subtract", "sum", "svd", "svd_lowrank", "swapaxes", "swapdims", "synchronize", "t", "t_copy",
    "take", "take_along_dim", "tan", "tan_", "tanh", "tanh_", "tensor", "tensor_split", "tensordot",
    "threshold", "threshold_", "tile", "topk", "trace", "transpose", "transpose_copy", "trapezoid",
    "trapz", "triangular_solve", "tril", "tril_indices", "triu", "triu_indices", "true_divide",
    "trunc", "trunc_", "typename", "uint8", "unbind", "unbind_copy", "unflatten", "unfold_copy",
    "unique", "unique_consecutive", "unravel_index", "unsafe_chunk", "unsafe_split", "unsqueeze",
    "unsqueeze_copy", "use_deterministic_algorithms", "vander", "var", "var_mean", "vdot",
    "view_as_complex", "view_as_real", "view_copy", "vmap", "vsplit", "vstack", "where", "xlogy",
    "xlogy_", "zero_", "zeros", "zeros_like",
]
# fmt: on
