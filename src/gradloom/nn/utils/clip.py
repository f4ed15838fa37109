"""Limits on gradients."""

from __future__ import annotations

from collections.abc import Iterable
from functools import lru_cache, reduce
from math import inf, isfinite
from typing import Any

from gradloom.graph import scalar as s
from gradloom.graph.device import CPU
from gradloom.graph.dtypes import DType, float32, promote_types
from gradloom.graph.expr import Expr, argument
from gradloom.graph.spec import dense
from gradloom.tensor.core import Tensor, require_tensor
from gradloom.tensor.mode import no_grad
from gradloom.tensor.ops.joining import stack
from gradloom.tensor.ops.pointwise import Elementwise, typed
from gradloom.tensor.ops.reductions import reduce_formula
from gradloom.tensor.ops.writes import filled

_root = Elementwise("norm", lambda x, power: s.sqrt(x) if power == 2 else x ** (1 / power))
_shrinkage = Elementwise("clip_grad_norm_", lambda norm, top: s.at_most(top / (norm + 1e-6), 1.0))
_clamp = Elementwise("clip_grad_value_", lambda x, limit: s.clamp(x, -limit, limit))


def _gradients(op: str, parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    require_tensor(op, *listed)
    return [grad for each in dict.fromkeys(listed) if (grad := each.grad) is not None]


@lru_cache
def _term(power: float, dtype: DType) -> Expr:
    x = s.cast(argument(0), dtype)
    term = x * x if power == 2 else abs(x) if power in (1, inf) else abs(x) ** power
    return typed(term, dtype, dtype)


def _reduced(op: str, formula: Expr, x: Tensor) -> Tensor:
    return reduce_formula("grad_norm", op, formula, [x], tuple(range(x.ndim)), False)


def _total_norm(grads: list[Tensor], power: float) -> Tensor:
    if not grads:
        return filled(dense(CPU, float32, ()), 0)
    op, device = "max" if power == inf else "add", grads[0].device
    dtype = reduce(promote_types, {grad.dtype.compute for grad in grads})
    parts = [_reduced(op, _term(power, dtype), grad).to(device=device) for grad in grads]
    total = _reduced(op, s.cast(argument(0), dtype), stack(parts))
    return total if power in (1, inf) else _root(total, power=power)


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: Any,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients in place so that their joint norm is at most `max_norm`.

    Returns the norm from before, in at least float32.
    """
    if not (power := float(norm_type)) > 0:
        raise ValueError(f"clip_grad_norm_: expected a positive norm_type, got {norm_type}")
    if not isinstance(max_norm, Tensor) and not max_norm >= 0:
        raise ValueError(f"clip_grad_norm_: expected a max_norm of at least 0, got {max_norm}")
    grads = [grad for grad in _gradients("clip_grad_norm_", parameters) if grad.numel()]
    norm = _total_norm(grads, power)
    if error_if_nonfinite and not isfinite(value := norm.item()):
        raise RuntimeError(f"clip_grad_norm_: expected a finite gradient norm, got {value}")
    factor = _shrinkage(norm, max_norm)
    for grad in grads:
        grad.mul_(factor.to(device=grad.device))
    return norm


@no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Clamp each element of the gradients, in place, to `[-clip_value, clip_value]`."""
    if not clip_value >= 0:
        raise ValueError(f"clip_grad_value_: expected a limit of at least 0, got {clip_value}")
    for grad in _gradients("clip_grad_value_", parameters):
        grad.copy_(_clamp(grad, clip_value))
