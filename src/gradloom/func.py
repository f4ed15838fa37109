"""Transforms of functions: batching and derivatives. They nest in any order."""

from gradloom.nn.stateless import (
    functional_call,
    replace_all_batch_norm_modules_,
    stack_module_state,
)
from gradloom.tensor.transforms.derivatives import (
    functionalize,
    grad,
    grad_and_value,
    hessian,
    jacfwd,
    jacrev,
    jvp,
    linearize,
    vjp,
)
from gradloom.tensor.transforms.vmap import vmap

__all__ = [
    "functional_call",
    "functionalize",
    "grad",
    "grad_and_value",
    "hessian",
    "jacfwd",
    "jacrev",
    "jvp",
    "linearize",
    "replace_all_batch_norm_modules_",
    "stack_module_state",
    "vjp",
    "vmap",
]
