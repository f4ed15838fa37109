"""Gradient clipping, parameters as a vector, and packed sequences."""

import importlib
from typing import Any

from gradloom.nn.utils.clip import (
    clip_grad_norm_,
    clip_grad_value_,
    clip_grads_with_norm_,
    get_total_norm,
)
from gradloom.nn.utils.vector import parameters_to_vector, vector_to_parameters

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "clip_grads_with_norm_",
    "get_total_norm",
    "parameters_to_vector",
    "vector_to_parameters",
]


def __getattr__(name: str) -> Any:
    if name == "rnn":
        return importlib.import_module(f"{__name__}.rnn")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
