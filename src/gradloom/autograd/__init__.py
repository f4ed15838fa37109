"""Reverse-mode differentiation, to any order."""

from gradloom.autograd import functional
from gradloom.tensor.autograd.engine import backward, grad
from gradloom.tensor.autograd.function import Function

__all__ = ["Function", "backward", "functional", "grad"]
