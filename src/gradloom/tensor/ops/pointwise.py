"""Elementwise ops from scalar formulas: one launch forward, and one for each gradient."""

from __future__ import annotations

import numbers
from collections.abc import Callable, Sequence
from functools import lru_cache, reduce
from typing import Any, Literal
from weakref import WeakSet

import numpy as np

from gradloom.graph import complex as complex_formulas
from gradloom.graph.derivative import derivative, without_derivatives
from gradloom.graph.device import CPU
from gradloom.graph.dtypes import (
    DType,
    bool_,
    can_cast,
    float64,
    int64,
    promote_types,
)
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
from gradloom.tensor.batching import aligned, live_levels, stacked
from gradloom.tensor.core import DTypeError, Tensor, kind_of
from gradloom.tensor.dispatch import constant, launch
from gradloom.tensor.mode import Mode, mode
from gradloom.tensor.primitive import Grads, Needs, Primitive, record

_NUMBER_TYPES = {bool, int, float, complex}
# The names of the elementwise ops that take complex numbers. Under such a name, or under one of its
# formulas, is any other formula that they then use.
on_complex: dict[Any, Callable[..., Any] | None] = {}
# Their caches depend on the default type.
_elementwise_ops: WeakSet[Elementwise] = WeakSet()


def as_number(op: str, value: Any) -> Any:
    """A Python or NumPy scalar as a bool, int, float or complex."""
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


def type_of_number(kind: type) -> DType:
    """The tensor type that a Python number of this class gets."""
    if kind is complex:
        return mode.dtype.to_complex()
    return {bool: bool_, int: int64, float: mode.dtype}[kind]


def change_default_type(dtype: DType) -> None:
    if dtype is not Mode.dtype:
        Mode.dtype = dtype
        for op in list(_elementwise_ops):
            op.forget()


def common_type(forms: Sequence[Spec | type]) -> DType:
    """PyTorch's promotion: 0-d tensors, then numbers, count only if they are of a higher kind."""
    tensors = [form for form in forms if isinstance(form, Spec)]
    tiers = (
        [spec.dtype for spec in tensors if spec.shape],
        [spec.dtype for spec in tensors if not spec.shape],
        [type_of_number(form) for form in forms if not isinstance(form, Spec)],
    )
    first, *others = (reduce(promote_types, tier, bool_) for tier in tiers if tier)
    for other in others:
        if not can_cast(other, first):
            first = first.to_complex() if first.is_floating_point else other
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
    "float" (integers get the default type) or "bool". `kinds` are the element kinds that it takes.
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
        self.forget()
        _elementwise_ops.add(self)

    def forget(self) -> None:
        # By the operands' specs, or a number's type: the op, and the type to give to numbers.
        self.prepared: Callable[..., tuple[Any, Any]] = lru_cache(maxsize=1024)(self._prepare)
        self._typed = lru_cache(maxsize=256)(self._type)

    def __call__(self, *operands: Any, **options: Any) -> Tensor:
        forms: list[Any] = []
        for x in operands:
            forms.append(x._spec if isinstance(x, Tensor) else type(as_number(self.name, x)))
        op, number_type = self.prepared(*forms, **options)
        if number_type is None:
            return op.apply(*operands)
        tensors = []
        for x in operands:
            tensors.append(x if isinstance(x, Tensor) else constant(x, number_type, op.spec.device))
        return op.apply(*tensors)

    def binary(self, a: Any, b: Any) -> Tensor:
        """`self(a, b)`, sooner."""
        if isinstance(a, Tensor):
            if isinstance(b, Tensor):
                return self.prepared(a._spec, b._spec)[0].apply(a, b)
            if type(b) in _NUMBER_TYPES:
                op, number_type = self.prepared(a._spec, type(b))
                return op.apply(a, constant(b, number_type, op.spec.device))
        return self(a, b)

    def _prepare(self, *forms: Any, **options: Any) -> tuple[Any, Any]:
        specs = [form for form in forms if isinstance(form, Spec)]
        if not specs:
            raise TypeError(f"{self.name}: expected at least one Tensor, got only numbers")
        # Of a shape, only whether it has axes bears on the formula.
        kinds = [x.like((1,) * bool(x.shape)) if isinstance(x, Spec) else x for x in forms]
        formula, number_type = self._typed(*kinds, **options)
        device = next((spec.device for spec in specs if spec.device is not CPU), CPU)
        if strays := [n for n, x in enumerate(forms) if device is not CPU and _is_host_scalar(x)]:
            moved = list(forms)
            for n in strays:
                # The GPU may lack float64.
                dtype, narrower = forms[n].dtype, number_type.to_real()
                if dtype.to_real() is float64 and narrower.is_floating_point:
                    dtype = narrower.to_complex() if dtype.is_complex else narrower
                moved[n] = dense(device, dtype, ())
            inner, number_type = self.prepared(*moved, **options)
            return _AfterMoving(inner, {n: moved[n] for n in strays}), number_type
        spec = result_spec(self.name, specs, formula.attribute)
        operands = [x if isinstance(x, Spec) else spec.like((), number_type) for x in forms]
        op = Map(self.name, formula, spec, *operands)
        return op, number_type if len(specs) < len(forms) else None

    def _type(self, *forms: Any, **options: Any) -> tuple[Expr, DType]:
        dtype = common_type([form for n, form in enumerate(forms) if n not in self.exempt])
        formula = self.formula
        if dtype.is_complex:
            if self.name not in on_complex:
                raise complex_formulas.refusal(self.name, dtype)
            formula = on_complex.get(formula) or on_complex[self.name] or formula
        elif dtype.kind not in self.kinds:
            expected = " or ".join(self.kinds)
            raise DTypeError(f"{self.name}: expected a tensor of {expected} type, got {dtype}")
        if self.result == "float" and not dtype.is_inexact:
            dtype = mode.dtype
        # Numbers keep their precision beside half types, except in a comparison.
        number_type = dtype if self.result == "bool" and dtype.is_floating_point else dtype.compute
        arguments = [
            argument(n)
            if n in self.exempt or not isinstance(form, Spec) or form.dtype is dtype
            else cast(argument(n), dtype if form.shape else number_type)
            for n, form in enumerate(forms)
        ]
        result = bool_ if self.result == "bool" else dtype
        if dtype.is_complex:
            result = result.to_real() if self.name in ("abs", "angle") else result
            number_type = number_type if complex in forms else number_type.to_real()
        return typed(formula(*arguments, **options), dtype, result), number_type


def _is_host_scalar(form: Spec | type) -> bool:
    return isinstance(form, Spec) and form.device is CPU and not form.shape


class _AfterMoving:
    """`op`, once the 0-d CPU tensors among its operands have joined the others on their device."""

    def __init__(self, op: Map, moves: dict[int, Spec]) -> None:
        self.op, self.spec, self.moves = op, op.spec, moves

    def apply(self, *operands: Tensor) -> Tensor:
        moved = list(operands)
        for place, spec in self.moves.items():
            moved[place] = operands[place].to(spec.device, spec.dtype)
        return self.op.apply(*moved)


def elementwise(*args: Any, **options: Any) -> Callable[[Callable[..., Any]], Elementwise]:
    """`Elementwise` as a decorator."""
    return lambda formula: Elementwise(formula.__name__.strip("_"), formula, *args, **options)


@lru_cache(maxsize=4096)
def _executable(formula: Expr) -> tuple[Expr]:
    return (without_derivatives(formula),)


class Map(Primitive):
    """`formula` of operands that broadcast to `spec`. Each derivative is a formula too."""

    lowering = lower_map

    def __init__(self, label: str, formula: Expr, spec: Spec, *operands: Spec) -> None:
        self.label, self.formula, self.spec, self.operands = label, formula, spec, operands
        self.attributes, self.specs = _executable(formula), (spec,)
        # For each operand that has needed it: what its slope reads, among the operands and result.
        self._reads: dict[int, tuple[int, ...]] = {}
        # By operand and gradient's spec: the op for that slope, or None if it is 1.
        self._slopes: dict[tuple[int, Spec], Map | None] = {}

    def apply(self, *operands: Any) -> Tensor:
        if live_levels:
            out = self.run(*operands)
        else:
            (out,) = launch(self.label, lower_map, self.attributes, operands, self.specs)
        for x in operands:
            if x._node is not None or x._base is not None:
                return record(self, out, operands) if mode.grad_enabled else out
        return out

    def save(self, needs: Needs, output: Tensor, inputs: Sequence[Any]) -> Sequence[Any]:
        saved: list[Any] = []
        count = len(inputs)
        for place in range(count):
            if needs[place]:
                if (reads := self._reads.get(place)) is None:
                    reads = self._reads[place] = self._slope(place)[1]
                for n in reads:
                    saved = saved or [None] * (count + 1)
                    saved[n] = inputs[n] if n < count else output
        return saved

    def _slope(self, place: int, forward: bool = False) -> tuple[Expr | None, tuple[int, ...]]:
        types = tuple(each.dtype for each in self.operands)
        if not any(dtype.is_complex for dtype in (self.spec.dtype, *types)):
            return _slope(self.formula, len(types), place)
        if complex_formulas.is_holomorphic(self.formula):
            slope, reads = _slope(self.formula, len(types), place)
            return slope if slope is None or forward else complex_formulas.as_gradient(slope), reads
        found = complex_formulas.slopes(self.label, self.formula, types, place)
        return found.forward if forward else found.backward, found.reads

    def _slope_op(
        self, label: str, place: int, change: Spec, dtype: DType, forward: bool = False
    ) -> Map | None:
        slope, reads = self._slope(place, forward)
        if slope is None:
            return None
        specs = [change, *((*self.operands, self.spec)[n] for n in reads)]
        return Map(label, cast(slope, dtype), result_spec(label, specs, dtype), *specs)

    def vjp(self, grad: Tensor, needs: Needs, *saved: Any) -> Grads:
        grads: list[Any] = []
        for place in range(len(needs)):
            if not needs[place]:
                grads.append(None)
                continue
            try:
                op = self._slopes[place, grad._spec]
            except KeyError:
                dtype = _slope_type(self.operands[place], self.spec)
                op = self._slope_op(self.backward_label, place, grad._spec, dtype)
                self._slopes[place, grad._spec] = op
            if op is None:
                grads.append(grad)
                continue
            operands = [grad]
            for n in self._reads[place]:
                operands.append(saved[n])
            grads.append(op.apply(*operands))
        return grads

    def jvp(self, tangents: Grads, *saved: Any) -> Tensor:
        terms, dtype = [], self.spec.dtype
        for place, tangent in enumerate(tangents):
            if tangent is not None:
                op = self._slope_op(self.label, place, tangent._spec, dtype, forward=True)
                read = [saved[n] for n in self._reads[place]]
                terms.append(tangent.to(dtype) if op is None else op.apply(tangent, *read))
        return sum(terms[1:], terms[0])

    def batch(self, *operands: Any) -> Tensor:
        op = Map(self.label, self.formula, stacked(self.spec, len(operands[0])))
        return op.run(*[aligned(x, len(self.spec.shape)) for x in operands])


_map = lru_cache(maxsize=4096)(Map)


def apply_formula(label: str, formula: Expr, spec: Spec, operands: Sequence[Tensor]) -> Tensor:
    """A new tensor of `spec`, to which the operands broadcast. `formula` ends in a cast."""
    return _map(label, formula, spec, *[x._spec for x in operands]).apply(*operands)


def run_formula(label: str, formula: Expr, spec: Spec, operands: Sequence[Tensor]) -> Tensor:
    """As `apply_formula`, without history."""
    return _map(label, formula, spec).run(*operands)


def joined(re: Tensor, im: Tensor) -> Tensor:
    """The complex numbers with these parts, which are of one type."""
    return of_two_parts("complex", complex_formulas.pair(argument(0), argument(1)), re, im)


def of_two_parts(label: str, formula: Expr, a: Tensor, b: Tensor) -> Tensor:
    dtype = a.dtype.to_complex()
    spec = result_spec(label, [a._spec, b._spec], dtype)
    return apply_formula(label, cast(formula, dtype), spec, [a, b])


def _slope_type(operand: Spec, result: Spec) -> DType:
    """The slopes of a broadcast operand are summed before they are rounded to its own type."""
    if operand.dtype is result.dtype or operand.shape == result.shape:
        return operand.dtype
    return promote_types(operand.dtype, result.dtype)


@lru_cache(maxsize=4096)
def _slope(formula: Expr, count: int, place: int) -> tuple[Expr | None, tuple[int, ...]]:
    """A change times the slope for operand `place`, or None if that is 1; and what it reads.

    Its arguments are the change, and then what it reads of the `count` operands and the result.
    """
    result, change = argument(count), argument(count + 1)
    if (slope := derivative(formula, place, change)) is None:
        return as_expr(0.0), ()
    value = formula.args[0]
    (slope,) = substitute([slope], {value: result} if value.args and value.op != "cast" else {})
    if _is_just(slope, change):
        return None, ()
    reads = tuple(sorted(set(arguments_used([slope])) - {count + 1}))
    renumbered = {argument(old): argument(new) for new, old in enumerate((count + 1, *reads))}
    return substitute([slope], renumbered)[0], reads


def _is_just(expr: Expr, leaf: Expr) -> bool:
    while expr.op == "cast":
        expr = expr.args[0]
    return expr is leaf
