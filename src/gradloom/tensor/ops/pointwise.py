"""Elementwise ops from scalar formulas: one launch forward, and one for each gradient."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any, Literal

import numpy as np

from gradloom.graph.derivative import derivative, without_derivatives
from gradloom.graph.dtypes import DType, bool_, float32, int64, promote_types
from gradloom.graph.expr import (
    Expr,
    argument,
    arguments_used,
    as_expr,
    literal,
    substitute,
    walk,
)
from gradloom.graph.scalar import cast
from gradloom.graph.spec import Spec, broadcast, broadcast_shapes, dense, memory_order
from gradloom.kernels.pointwise import lower_map
from gradloom.tensor.autograd.graph import node_of, record, tracks
from gradloom.tensor.core import DTypeError, Tensor, kind_of
from gradloom.tensor.dispatch import constant, launch

_KINDS = {"bool": 0, "int": 1, "float": 2}
_NUMBER_TYPES = {bool: bool_, int: int64, float: float32}


def as_number(op: str, value: Any) -> Any:
    """A Python or NumPy scalar as a bool, int or float."""
    if type(value) in _NUMBER_TYPES:
        return value
    if isinstance(value, np.generic) and type(number := value.item()) in _NUMBER_TYPES:
        return number
    if isinstance(value, numbers.Real):
        return int(value) if isinstance(value, numbers.Integral) else float(value)
    if isinstance(value, Tensor):
        raise TypeError(f"{op}: expected a number, got a Tensor; read it with item()")
    hint = "; convert it with gl.from_numpy" * isinstance(value, np.ndarray)
    raise TypeError(f"{op}: expected a Tensor or a number, got {kind_of(value)}{hint}")


def common_type(forms: Sequence[Spec | type]) -> DType:
    """PyTorch's promotion: 0-d tensors, then numbers, count only if they are of a higher kind."""
    tensors = [form for form in forms if isinstance(form, Spec)]
    tiers = (
        [spec.dtype for spec in tensors if spec.shape],
        [spec.dtype for spec in tensors if not spec.shape],
        [_NUMBER_TYPES[form] for form in forms if not isinstance(form, Spec)],
    )
    first, *others = (reduce(promote_types, tier, bool_) for tier in tiers if tier)
    for other in others:
        first = other if _KINDS[other.kind] > _KINDS[first.kind] else first
    return first


def result_spec(op: str, specs: Sequence[Spec], dtype: DType) -> Spec:
    """Broadcast, with the axes in the memory order of the first operand that has them all."""
    shape = broadcast_shapes(op, [spec.shape for spec in specs])
    strides = [broadcast(spec, shape).strides for spec in specs]
    full = (each for each in strides if all(step or n == 1 for step, n in zip(each, shape)))
    leader = next(full, None)
    if leader is None or dense(specs[0].device, dtype, shape).viewed(shape, leader).is_contiguous:
        return dense(specs[0].device, dtype, shape)
    return dense(specs[0].device, dtype, shape, memory_order(leader))


def typed(formula: Expr | float, dtype: DType, result: DType) -> Expr:
    """`formula` with its float literals in the precision of `dtype`, cast to `result`."""
    formula = as_expr(formula)
    precise = {
        expr: literal(expr.attribute[0], dtype.compute)
        for expr in walk((formula,))
        if expr.op == "literal" and type(expr.attribute[0]) is float and expr.attribute[1] is None
    }
    return cast(substitute([formula], precise if dtype.is_floating_point else {})[0], result)


class Elementwise:
    """An op that is `formula` for each element of its broadcast operands, tensors or numbers.

    Operands are promoted to one type, bar those whose positions are `exempt`. `result` is "same",
    "float" (integers become float32) or "bool". `kinds` are the element kinds that it accepts.
    The gradient is derived from the formula; see `graph.derivative.with_derivative` to state one.
    Keyword arguments of a call are passed to `formula` as they are, and compile a kernel each.
    """

    def __init__(
        self,
        name: str,
        formula: Callable[..., Any],
        result: Literal["same", "float", "bool"] = "same",
        kinds: Sequence[str] = ("bool", "int", "float"),
        exempt: Sequence[int] = (),
    ) -> None:
        self.name, self.formula, self.result = name, formula, result
        self.kinds, self.exempt = kinds, exempt
        self._prepared = lru_cache(maxsize=1024)(self._prepare)

    def __call__(self, *operands: Any, **options: Any) -> Tensor:
        forms: list[Any] = [
            x._spec if isinstance(x, Tensor) else type(as_number(self.name, x)) for x in operands
        ]
        formula, spec, number_type = self._prepared(*forms, **options)
        if number_type is not None:
            operands = tuple(
                x if isinstance(x, Tensor) else constant(x, number_type, spec.device)
                for x in operands
            )
        return apply_formula(self.name, formula, spec, operands)

    def _prepare(self, *forms: Any, **options: Any) -> tuple[Expr, Spec, DType | None]:
        specs = [form for form in forms if isinstance(form, Spec)]
        if not specs:
            raise TypeError(f"{self.name}: expected at least one Tensor, got only numbers")
        dtype = common_type([form for n, form in enumerate(forms) if n not in self.exempt])
        if dtype.kind not in self.kinds:
            expected = " or ".join(self.kinds)
            raise DTypeError(f"{self.name}: expected a tensor of {expected} type, got {dtype}")
        if self.result == "float" and not dtype.is_floating_point:
            dtype = float32
        # Numbers keep their precision beside half types, except in a comparison.
        number_type = dtype if self.result == "bool" and dtype.is_floating_point else dtype.compute
        arguments = [
            argument(n)
            if n in self.exempt or not isinstance(form, Spec) or form.dtype is dtype
            else cast(argument(n), dtype if form.shape else number_type)
            for n, form in enumerate(forms)
        ]
        result = bool_ if self.result == "bool" else dtype
        formula = typed(self.formula(*arguments, **options), dtype, result)
        spec = result_spec(self.name, specs, result)
        return formula, spec, number_type if len(specs) < len(forms) else None


def elementwise(*args: Any, **options: Any) -> Callable[[Callable[..., Any]], Elementwise]:
    """`Elementwise` as a decorator."""
    return lambda formula: Elementwise(formula.__name__.strip("_"), formula, *args, **options)


@lru_cache(maxsize=4096)
def _executable(formula: Expr) -> tuple[Expr]:
    return (without_derivatives(formula),)


def apply_formula(label: str, formula: Expr, spec: Spec, operands: Sequence[Tensor]) -> Tensor:
    """A new tensor of `spec`, to which the operands broadcast. `formula` ends in a cast."""
    (out,) = launch(label, lower_map, _executable(formula), operands, (spec,))
    if not spec.dtype.is_floating_point or not tracks(*operands):
        return out
    tracked = tuple([node_of(x) and _slope_type(x._spec, spec) for x in operands])
    rule, kept = _gradient(label, formula, tracked)
    available = (*operands, out)
    return record(label, out, operands, rule, [available[n] for n in kept])


def _slope_type(operand: Spec, result: Spec) -> DType:
    """The slopes of a broadcast operand are summed before they are rounded to its own type."""
    if operand.dtype is result.dtype or operand.shape == result.shape:
        return operand.dtype
    return promote_types(operand.dtype, result.dtype)


@lru_cache(maxsize=4096)
def _gradient(label: str, formula: Expr, tracked: tuple[DType | None, ...]) -> tuple[Any, Any]:
    """The rule, and which of the operands and the result it needs saved."""
    result, change = argument(len(tracked)), argument(len(tracked) + 1)
    value = formula.args[0]
    known = {value: result} if value.args and value.op != "cast" else {}
    slopes: list[Any] = []
    for number, dtype in enumerate(tracked):
        slope = None if dtype is None else derivative(formula, number, change)
        slopes.append(None if slope is None else substitute([slope], known)[0])
    used = [arguments_used([slope]) if slope is not None else [] for slope in slopes]
    kept = sorted({n for each in used for n in each} - {change.attribute})
    places = {n: place for place, n in enumerate([change.attribute, *kept])}
    steps: list[Any] = []
    for dtype, slope, numbers_used in zip(tracked, slopes, used):
        reads = sorted({change.attribute, *numbers_used}, key=places.__getitem__)
        renumbered = {argument(n): argument(place) for place, n in enumerate(reads)}
        if dtype is None or (slope is not None and _is_just(slope, change)):
            steps.append(None)
        else:
            (slope,) = substitute([as_expr(0.0 if slope is None else slope)], renumbered)
            steps.append((cast(slope, dtype), [places[n] for n in reads]))
    name = label if label.endswith("backward") else f"{label}_backward"

    def rule(grad: Tensor, needs: tuple[bool, ...], *saved: Tensor) -> list[Tensor | None]:
        grads: list[Tensor | None] = []
        for need, step in zip(needs, steps):
            if not need or step is None:
                grads.append(grad if need else None)
                continue
            operands = [(grad, *saved)[place] for place in step[1]]
            spec = _gradient_spec(step[0].attribute, *[x._spec for x in operands])
            grads.append(apply_formula(name, step[0], spec, operands))
        return grads

    return rule, kept


def _is_just(expr: Expr, leaf: Expr) -> bool:
    while expr.op == "cast":
        expr = expr.args[0]
    return expr is leaf


@lru_cache(maxsize=4096)
def _gradient_spec(dtype: DType, *specs: Spec) -> Spec:
    return result_spec("backward", specs, dtype)
