"""Ops whose derivatives you write."""

from gradloom.tensor.autograd.function import Function, FunctionCtx, once_differentiable

__all__ = ["Function", "FunctionCtx", "once_differentiable"]
