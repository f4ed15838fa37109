"""Transforms of functions: batching and derivatives. They nest in any order."""

from gradloom.nn.stateless import functional_call, stack_module_state
from gradloom.tensor.transforms.derivatives import (
    grad,
    grad_and_value,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    vjp,
)
from gradloom.tensor.transforms.vmap import vmap

__all__ = [
    "functional_call",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "stack_module_state",
    "vjp",
    "vmap",
]
