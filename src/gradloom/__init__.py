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
from gradloom.graph.dtypes import complex64, complex128
from gradloom.graph.dtypes import complex128 as cdouble
from gradloom.graph.dtypes import int8, int16
from gradloom.graph.dtypes import int16 as short
from gradloom.io import load, save
from gradloom.standin import stand_in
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
from gradloom.tensor.ops.indexing import *
from gradloom.tensor.ops.joining import *
from gradloom.tensor.ops.linalg.methods import *
from gradloom.tensor.ops.layers.toplevel import *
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
from gradloom.tensor.ops.sorting import *
from gradloom.tensor.ops.sparse.creation import *
from gradloom.tensor.ops.special import *
from gradloom.tensor.ops.spectrograms import *
from gradloom.tensor.ops.spellings import *
from gradloom.tensor.ops.statistics import *
from gradloom.tensor.ops.switches import *
from gradloom.tensor.ops.views import *
from gradloom.tensor.ops.writes import *
from gradloom.tensor.transforms.vmap import vmap

# `tensor` and its kin take any data, and no subclass has a say in them.
_publish(globals(), "as_tensor", "asarray", "is_tensor", "tensor", "typename")

__version__ = "0.1.0"
long, int, float, double, half = int64, int32, float32, float64, float16
_LAZY = (
    *("amp", "backends", "cuda", "data", "distributions", "fft", "func", "linalg", "matlab"),
    *("models", "nn", "optim", "overrides", "parallel", "sparse", "special", "train", "utils", "vulkan"),
)

if _typing.TYPE_CHECKING:
    from gradloom import amp as amp
    from gradloom import backends as backends
    from gradloom import cuda as cuda
    from gradloom import data as data
    from gradloom import func as func
    from gradloom import linalg as linalg
    from gradloom import matlab as matlab
    from gradloom import models as models
    from gradloom import nn as nn
    from gradloom import optim as optim
    from gradloom import parallel as parallel
    from gradloom import train as train
    from gradloom import utils as utils
    from gradloom import vulkan as vulkan
    from gradloom.tensor.signatures import *
else:

    def __getattr__(name: str) -> _typing.Any:
        if name in _LAZY:
            return _importlib.import_module(f"gradloom.{name}")
        raise AttributeError(f"module 'gradloom' has no attribute {name!r}")


# fmt: off
__all__ = [
    "BoolTensor",
    "ByteTensor",
    "CompileError",
    "DoubleTensor",
    "FloatTensor",
    "Generator",
    "HalfTensor",
    "IntTensor",
    "LongTensor",
    "Size",
    "Tensor",
    "abs",
    "absolute",
    "acos",
    "acosh",
    "add",
    "addcdiv",
    "addcmul",
    "addmm",
    "all",
    "allclose",
    "amax",
    "amin",
    "any",
    "arange",
    "arccos",
    "arcsin",
    "arctan",
    "arctan2",
    "argmax",
    "argmin",
    "argsort",
    "argwhere",
    "as_strided",
    "as_tensor",
    "asin",
    "asinh",
    "atan",
    "atan2",
    "atanh",
    "autocast",
    "autograd",
    "baddbmm",
    "bernoulli",
    "bfloat16",
    "bincount",
    "bitwise_and",
    "bitwise_left_shift",
    "bitwise_not",
    "bitwise_or",
    "bitwise_right_shift",
    "bitwise_xor",
    "bmm",
    "bool",
    "broadcast_tensors",
    "broadcast_to",
    "bucketize",
    "cat",
    "cdist",
    "ceil",
    "channels_last",
    "channels_last_3d",
    "chunk",
    "clamp",
    "clamp_max",
    "clamp_min",
    "clip",
    "clone",
    "column_stack",
    "compile",
    "concat",
    "concatenate",
    "contiguous_format",
    "copysign",
    "cos",
    "cosh",
    "count_nonzero",
    "counters",
    "cumprod",
    "cumsum",
    "default_generator",
    "defer",
    "deg2rad",
    "device",
    "diag",
    "diag_embed",
    "diagonal",
    "diff",
    "dist",
    "div",
    "divide",
    "dot",
    "double",
    "dtype",
    "e",
    "einsum",
    "empty",
    "empty_like",
    "enable_grad",
    "eq",
    "equal",
    "erf",
    "erfinv",
    "exp",
    "exp2",
    "expm1",
    "eye",
    "finfo",
    "flatten",
    "flip",
    "float",
    "float16",
    "float32",
    "float64",
    "floor",
    "floor_divide",
    "fmod",
    "frac",
    "from_dlpack",
    "from_numpy",
    "full",
    "full_like",
    "gather",
    "ge",
    "get_default_device",
    "get_default_dtype",
    "get_num_threads",
    "get_rng_state",
    "greater",
    "greater_equal",
    "gt",
    "half",
    "hstack",
    "iinfo",
    "index_add",
    "index_copy",
    "index_fill",
    "index_put",
    "index_select",
    "inf",
    "inference_mode",
    "initial_seed",
    "int",
    "int32",
    "int64",
    "is_autocast_enabled",
    "is_deferred",
    "is_floating_point",
    "is_grad_enabled",
    "is_tensor",
    "isclose",
    "isfinite",
    "isinf",
    "isnan",
    "isneginf",
    "isposinf",
    "kthvalue",
    "le",
    "lerp",
    "less",
    "less_equal",
    "linspace",
    "load",
    "log",
    "log1p",
    "log2",
    "log10",
    "log_softmax",
    "logaddexp",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "logit",
    "logspace",
    "logsumexp",
    "long",
    "lt",
    "manual_seed",
    "masked_fill",
    "masked_select",
    "matmul",
    "max",
    "maximum",
    "mean",
    "median",
    "memory_format",
    "meshgrid",
    "min",
    "minimum",
    "mm",
    "moveaxis",
    "movedim",
    "mul",
    "multinomial",
    "multiply",
    "mv",
    "nan",
    "nan_to_num",
    "nanmean",
    "nansum",
    "narrow",
    "ne",
    "neg",
    "negative",
    "newaxis",
    "no_grad",
    "nonzero",
    "norm",
    "normal",
    "not_equal",
    "numel",
    "ones",
    "ones_like",
    "outer",
    "permute",
    "pi",
    "pow",
    "preserve_format",
    "prod",
    "profile",
    "promote_types",
    "rad2deg",
    "rand",
    "rand_like",
    "randint",
    "randint_like",
    "randn",
    "randn_like",
    "randperm",
    "ravel",
    "reciprocal",
    "relu",
    "remainder",
    "repeat_interleave",
    "reshape",
    "result_type",
    "roll",
    "round",
    "rsqrt",
    "save",
    "scatter",
    "scatter_add",
    "searchsorted",
    "seed",
    "select",
    "set_default_device",
    "set_deferred",
    "set_float32_matmul_precision",
    "set_grad_enabled",
    "set_num_threads",
    "set_printoptions",
    "set_rng_state",
    "sigmoid",
    "sign",
    "sin",
    "sinh",
    "softmax",
    "sort",
    "split",
    "sqrt",
    "square",
    "squeeze",
    "stack",
    "std",
    "std_mean",
    "sub",
    "subtract",
    "sum",
    "swapaxes",
    "synchronize",
    "t",
    "take",
    "take_along_dim",
    "tan",
    "tanh",
    "tensor",
    "tensor_split",
    "tile",
    "topk",
    "trace",
    "transpose",
    "tril",
    "triu",
    "true_divide",
    "trunc",
    "uint8",
    "unbind",
    "unflatten",
    "unique",
    "unsqueeze",
    "use_deterministic_algorithms",
    "var",
    "var_mean",
    "vmap",
    "vstack",
    "where",
    "xlogy",
    "zeros",
    "zeros_like",
]
# fmt: on
