"""Limits on gradients."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from functools import lru_cache, reduce
from math import inf, isfinite
from typing import Any

from gradloom.graph import scalar as s
from gradloom.graph.device import CPU, Device
from gradloom.graph.dtypes import DType, float32, promote_types
from gradloom.graph.expr import Expr, argument
from gradloom.graph.spec import dense
from gradloom.kernels.pointwise import lower_map
from gradloom.kernels.reduce import lower_reduce
from gradloom.nn.parameter import shard_of
from gradloom.tensor.core import Tensor, require_tensor, wrap
from gradloom.tensor.dispatch import empty, map_in_place, update
from gradloom.tensor.mode import no_grad
from gradloom.tensor.ops.pointwise import Elementwise, typed
from gradloom.tensor.ops.reductions import reduce_formula
from gradloom.tensor.ops.writes import cast_to, filled

_PRODUCT = (argument(0) * argument(1),)
_root = Elementwise("norm", lambda x, power: s.sqrt(x) if power == 2 else x ** (1 / power))
_shrinkage = Elementwise("clip_grad_norm_", lambda norm, top: s.at_most(top / (norm + 1e-6), 1.0))
_clamp = Elementwise("clip_grad_value_", lambda x, limit: s.clamp(x, -limit, limit))


def _with_gradients(op: str, parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    listed = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    require_tensor(op, *listed)
    return [each for each in dict.fromkeys(listed) if each.grad is not None]


def gradients_of(parameters: Iterable[Tensor]) -> list[Tensor]:
    return [grad for each in parameters if (grad := each.grad) is not None]


@lru_cache
def _term(power: float, dtype: DType) -> Expr:
    x = s.cast(argument(0), dtype)
    term = x * x if power == 2 else abs(x) if power in (1, inf) else abs(x) ** power
    return typed(term, dtype, dtype)


def _combined(op: str, formula: Expr, tensors: list[Tensor], device: Device) -> Tensor:
    """Reduce `formula` over all the elements of `tensors`, which are on `device`."""
    dtype = formula.attribute
    parts, scalar = empty(dense(device, dtype, (len(tensors),))), dense(device, dtype, ())
    for place, x in enumerate(tensors):
        attributes = formula, op, tuple(range(x.ndim))
        update("grad_norm", lower_reduce, attributes, [x], [wrap(parts._cell, scalar, place)])
    return reduce_formula("grad_norm", op, cast_to(dtype), [parts], (0,), False)


def total_norm(parameters: list[Tensor], grads: list[Tensor], power: float) -> Tensor:
    """The norm of `grads`, one for each parameter, as one vector, on the device of the first.

    A sharded parameter counts with the shards on all the ranks, and any other counts once.
    """
    if not parameters:
        return filled(dense(CPU, float32, ()), 0)
    op, home = "max" if power == inf else "add", parameters[0].device
    grads = [each.abs() if each._spec.dtype.is_complex else each for each in grads]
    dtype = reduce(promote_types, {each._spec.dtype.compute for each in grads})
    by_group: dict[Any, dict[Device, list[Tensor]]] = defaultdict(lambda: defaultdict(list))
    for each, grad in zip(parameters, grads):
        shard = shard_of(each)
        by_group[shard and shard.group][each._spec.device] += [grad] * (0 not in each._spec.shape)

    def joined(totals: list[Tensor]) -> Tensor:
        return reduce(lambda a, b: a.maximum(b) if power == inf else a + b, totals)

    def on_this_rank(by_device: dict[Device, list[Tensor]]) -> Tensor:
        term, places = _term(power, dtype), by_device.items()
        totals = [_combined(op, term, grads, device).to(home) for device, grads in places if grads]
        return joined(totals or [filled(dense(home, dtype, ()), 0)])

    totals = []
    for group, by_device in by_group.items():
        own = on_this_rank(by_device)
        totals.append(group.all_reduce(own, "max" if power == inf else "sum") if group else own)
    return joined(totals) if power in (1, inf) else _root(joined(totals), power=power)


def scale_in_place(label: str, grads: list[Tensor], factor: Tensor) -> None:
    """Multiply each of `grads` by the 0-d `factor`."""
    factors = {device: factor.to(device=device) for device in {x._spec.device for x in grads}}
    for grad in grads:
        if (spec := grad._spec).is_dense and not spec.dtype.is_complex:
            map_in_place(label, _PRODUCT, [grad, factors[spec.device]], grad)
        else:
            grad.mul_(factors[spec.device])


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: Any,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scale the gradients in place so that their joint norm is at most `max_norm`.

    Returns the norm from before, in at least float32. Sharded parameters count in whole, so every
    rank of their group must make the call.
    """
    if not isinstance(max_norm, Tensor) and not max_norm >= 0:
        raise ValueError(f"clip_grad_norm_: expected a max_norm of at least 0, got {max_norm}")
    listed = _with_gradients("clip_grad_norm_", parameters)
    grads = gradients_of(listed)
    norm = _checked_norm("clip_grad_norm_", listed, grads, norm_type, error_if_nonfinite)
    _shrink(listed, _shrinkage(norm, max_norm))
    return norm


def _shrink(parameters: list[Tensor], factor: Tensor) -> None:
    op, fusable = "clip_grad_norm_", []
    for each, grad in zip(parameters, gradients_of(parameters)):
        if (shard := shard_of(each)) is not None and hasattr(shard, "gatherer"):
            # Fused into the optimizer, it would be stored a second time, where memory is scarce.
            update(op, lower_map, _PRODUCT, [grad, factor.to(grad.device)], [grad])
        else:
            fusable.append(grad)
    scale_in_place(op, fusable, factor)


def _checked_norm(
    op: str, owners: list[Tensor], tensors: list[Tensor], norm_type: Any, must_be_finite: bool
) -> Tensor:
    if not (power := float(norm_type)) > 0:
        raise ValueError(f"{op}: expected a positive norm_type, got {norm_type}")
    norm = total_norm(owners, tensors, power)
    if must_be_finite and not isfinite(value := norm.item()):
        raise RuntimeError(f"{op}: expected a finite gradient norm, got {value}")
    return norm


@no_grad()
def get_total_norm(
    tensors: Tensor | Iterable[Tensor],
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """The norm of all of `tensors` as one vector, in at least float32."""
    listed = [tensors] if isinstance(tensors, Tensor) else list(tensors)
    require_tensor("get_total_norm", *listed)
    return _checked_norm("get_total_norm", listed, listed, norm_type, error_if_nonfinite)


@no_grad()
def clip_grads_with_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: Any,
    total_norm: Tensor,
    foreach: bool | None = None,
) -> None:
    """The second half of `clip_grad_norm_`, for a norm that is already known."""
    _shrink(_with_gradients("clip_grads_with_norm_", parameters), _shrinkage(total_norm, max_norm))


@no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Clamp each element of the gradients, in place, to `[-clip_value, clip_value]`."""
    if not clip_value >= 0:
        raise ValueError(f"clip_grad_value_: expected a limit of at least 0, got {clip_value}")
    for grad in gradients_of(_with_gradients("clip_grad_value_", parameters)):
        grad.copy_(_clamp(grad, clip_value))
