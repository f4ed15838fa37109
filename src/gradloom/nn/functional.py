"""Layers and losses as functions."""

from gradloom._exports import gather
from gradloom.tensor.ops.matmul import linear

__all__ = ["linear", *gather("gradloom.tensor.ops.layers", globals())]
