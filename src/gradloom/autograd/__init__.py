"""Reverse-mode differentiation, to any order."""

from gradloom.autograd import forward_ad, function, functional, graph
from gradloom.autograd.checking import GradcheckError, gradcheck, gradgradcheck
from gradloom.tensor.autograd.anomaly import detect_anomaly, set_detect_anomaly
from gradloom.tensor.autograd.engine import backward, grad
from gradloom.tensor.autograd.function import Function
from gradloom.tensor.autograd.methods import Variable
from gradloom.tensor.mode import enable_grad, inference_mode, no_grad, set_grad_enabled

__all__ = [
    "Function", "GradcheckError", "Variable", "backward", "detect_anomaly", "enable_grad",
    "forward_ad", "function", "functional", "grad", "gradcheck", "gradgradcheck", "graph",
    "inference_mode", "no_grad", "set_detect_anomaly", "set_grad_enabled",
]  # fmt: skip
