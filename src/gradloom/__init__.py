"""gradloom: a fast deep-learning training framework in pure Python, with PyTorch's surface."""

import importlib

import gradloom.tensor.autograd.methods
from gradloom import autograd
from gradloom._exports import gather
from gradloom.graph.device import Device as device
from gradloom.graph.dtypes import DType as dtype
from gradloom.graph.dtypes import bfloat16, float16, float32, float64, int32, int64, uint8
from gradloom.graph.dtypes import bool_ as bool
from gradloom.tensor.compile.compiled import compile
from gradloom.tensor.compile.trace import CompileError
from gradloom.tensor.core import Size, Tensor
from gradloom.tensor.mode import (
    enable_grad,
    inference_mode,
    is_grad_enabled,
    no_grad,
    set_grad_enabled,
)

long, int, float, double, half = int64, int32, float32, float64, float16
__all__ = gather("gradloom.tensor.ops", globals())
importlib.import_module("gradloom.nn")


def __getattr__(name):
    if name in ("save", "load"):
        return getattr(importlib.import_module("gradloom.io"), name)
    if name in (
        "linalg",
        "optim",
        "io",
        "data",
        "utils",
        "train",
        "models",
        "amp",
        "cuda",
        "vulkan",
    ):
        return importlib.import_module(f"gradloom.{name}")
    raise AttributeError(f"module 'gradloom' has no attribute {name!r}")
