"""Reverse-mode differentiation, to any order."""

from gradloom.tensor.autograd.engine import backward, grad
from gradloom.tensor.autograd.function import Function

__all__ = ["Function", "backward", "grad"]
