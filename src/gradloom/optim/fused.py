"""Runs a scalar update rule as one in-place pass over each parameter and its state.

Hyper-parameters and step counts are device values, so one kernel, and one recording of a compiled
step, serves every step of a schedule.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from itertools import count
from typing import Any

import numpy as np

from gradloom.graph.device import Device
from gradloom.graph.dtypes import DType, bool_, float16, float32
from gradloom.graph.expr import Expr, argument
from gradloom.graph.scalar import cast, where
from gradloom.graph.spec import ShapeError, dense
from gradloom.kernels.pointwise import lower_map
from gradloom.optim.optimizer import Optimizer, Options, Params
from gradloom.tensor.compile.trace import guard, varying_numbers
from gradloom.tensor.core import Tensor, wrap
from gradloom.tensor.dispatch import cell_of, constant, device_fault, from_host, update
from gradloom.tensor.mode import eagerly, enable_grad, no_grad
from gradloom.tensor.ops.pointwise import typed
from gradloom.tensor.ops.writes import converted, filled

State = dict[str, Any]


def _gated(new: Expr, old: Expr, gates: Iterable[tuple[DType, Expr]]) -> Expr:
    """`old` if a bool among the gates is false, or if the device's int32 fault is set."""
    for dtype, gate in gates:
        new = where(gate if dtype is bool_ else gate == 0, new, old)
    return new


@lru_cache
def _advance(gates: tuple[DType, ...]) -> tuple[Expr]:
    return (_gated(argument(0) + argument(1), argument(0), zip(gates, map(argument, count(2)))),)


class Rule:
    """`function(weight, grad, state, **settings)` returns one new weight and updates `state`.

    `state` names what is kept for each element, with its first value. With `counts_steps` the
    function also finds "step" there, which counts from 1. A setting that is a bool or None shapes
    the kernel; any other is a number that the kernel loads.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        state: dict[str, float],
        counts_steps: bool = False,
        **settings: Any,
    ) -> None:
        self.state, self.counts_steps = state, counts_steps
        flags, self.numbers = [], dict[str, float]()
        for name, value in settings.items():
            if value is None or type(value) is bool:
                flags.append((name, value))
            elif isinstance(value, Tensor):
                raise TypeError(
                    f"optimizer: expected a number for {name}, got a Tensor; "
                    "a new number takes effect in a compiled step too"
                )
            else:
                self.numbers[name] = float(value)
        self.structure = function, tuple(state), counts_steps, tuple(flags), tuple(self.numbers)


@lru_cache(maxsize=256)
def _formulas(
    structure: tuple[Any, ...], dtype: DType, extras: tuple[str, ...], gates: tuple[DType, ...]
) -> tuple[Expr, ...]:
    """One for each target: the parameter, its state and, for a half type, its master copy.

    The operands are the targets, the gradient, the step, the extras, the numbers and the gates.
    """
    function, names, counts_steps, flags, numbers = structure
    has_master = dtype.compute is not dtype
    old = [argument(n) for n in range(1 + len(names) + has_master)]
    others = map(argument, range(len(old), 64))
    grad, state = next(others), dict(zip(names, old[1:]))
    if counts_steps:
        state["step"] = cast(next(others), dtype.compute)
    settings = dict(zip((*extras, *numbers), others))
    # A master that no longer rounds to its parameter is stale: the parameter has been written.
    weight = where(cast(old[-1], dtype) == old[0], old[-1], old[0]) if has_master else old[0]
    weight = function(weight, grad, state, **dict(flags), **settings)
    new = [weight, *(state[name] for name in names), *[weight] * has_master]
    loaded = list(zip(gates, others))
    new = [_gated(after, before, loaded) for after, before in zip(new, old)]
    return tuple(typed(each, dtype, dtype.compute if n else dtype) for n, each in enumerate(new))


def _element(vector: Tensor, place: int) -> Tensor:
    """A 0-d view. Made inside a trace, it leaves the replay one input to bind instead of many."""
    device, dtype, _, _ = vector._spec
    return wrap(cell_of(vector), dense(device, dtype, ()), place)


@lru_cache(maxsize=64)
def _indicator(size: int, places: tuple[int, ...], device: Device) -> Tensor:
    with eagerly():
        return from_host(np.isin(np.arange(size), places).astype(np.float32), float32, device)


class _StepCounts:
    """How many steps each of a group's parameters has taken, on one device."""

    def __init__(self, parameter_count: int, device: Device) -> None:
        with eagerly():
            self.steps = filled(dense(device, float32, (parameter_count,)), 0)

    def adopt_step(self, place: int, state: State) -> None:
        """Make `state["step"]` a view of `steps`, if it is new, loaded or set by the user."""
        step = state.get("step")
        if not isinstance(step, Tensor) or step._cell is not self.steps._cell:
            with eagerly():
                taken = float(bool(state) if step is None else step)
                state["step"] = _element(self.steps, place).fill_(taken)

    def advance(self, places: list[int], gates: list[Tensor]) -> None:
        device, _, (size,), _ = self.steps._spec
        if len(places) == size:
            increment = constant(1, float32, device)
        else:
            increment = _indicator(size, tuple(places), device)
        formulas = _advance(tuple([gate.dtype for gate in gates]))
        update("count_steps", lower_map, formulas, [self.steps, increment, *gates], [self.steps])


def _state_tensor(op: str, parameter: Tensor, state: State, name: str, first: float) -> Tensor:
    """`state[name]`: created if it is missing, and converted if the parameter has been."""
    value, (device, dtype, shape, _) = state.get(name), parameter._spec
    if value is not None and value._spec[:3] == (device, dtype.compute, shape):
        return value
    spec = parameter._spec.packed(dtype.compute)
    with eagerly(), no_grad():
        if value is None:
            state[name] = filled(spec, first)
        else:
            _require_shape(op, name, value, parameter)
            state[name] = converted(op, value.to(device=device), spec)
    return state[name]


def _require_shape(op: str, name: str, value: Tensor, parameter: Tensor) -> None:
    if value.shape != parameter.shape:
        raise ShapeError(
            f"{op}: expected state {name!r} of its parameter's shape {list(parameter.shape)}, "
            f"got {list(value.shape)}"
        )


class FusedOptimizer(Optimizer):
    """An optimizer that states its `Rule`."""

    def __init__(self, params: Params, defaults: Options) -> None:
        super().__init__(params, defaults)
        self._counts: dict[tuple[Any, ...], _StepCounts] = {}
        self._gate: Tensor | None = None
        self._float16_scale: Tensor | None = None
        # Set by `parallel.shard_optimizer`: the rows of each parameter that this rank updates.
        self._partition: Any = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_counts": {}}

    def _rule(self, options: Options) -> Rule:
        raise NotImplementedError

    def _extras(
        self, grad: Tensor, state: State, numbers: dict[str, Tensor], options: Options
    ) -> dict[str, Tensor]:
        """Further settings of the rule, for work that is not elementwise."""
        return {}

    def _is_elementwise(self) -> bool:
        return type(self)._extras is FusedOptimizer._extras

    def _own_part(self, tensor: Tensor) -> Tensor:
        return tensor if self._partition is None else self._partition.part(tensor)

    def _structure(self, options: Options) -> Any:
        """All that a recording of the group's update takes as fixed."""
        return self._rule(options).structure

    def _check_state(self, op: str, parameter: Tensor, state: State) -> None:
        for name, value in state.items():
            if name != "step" and isinstance(value, Tensor):
                _require_shape(op, name, value, self._own_part(parameter))

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Update the parameters that have a gradient. `closure` recomputes and returns the loss."""
        loss = None
        if closure is not None:
            with enable_grad():
                loss = closure()
        for group in self.param_groups:
            self._step_group(group)
        guard(self, "the sharding of the optimizer", lambda optimizer: optimizer._partition)
        if self._partition is not None:
            self._partition.exchange(self._parameters())
        return loss

    @contextmanager
    def _gated(self, gate: Tensor, float16_scale: Tensor) -> Iterator[None]:
        """Inside, a step changes nothing unless the 0-d `gate` holds.

        It divides float16 gradients by `float16_scale`, which in their own type would underflow.
        """
        self._gate, self._float16_scale = gate, float16_scale
        try:
            yield
        finally:
            self._gate = self._float16_scale = None

    def _step_group(self, group: Options) -> None:
        rule, parameters = self._rule(group), group["params"]
        guard(group, "an option of the optimizer", self._structure)
        batches: dict[tuple[Device, DType], list[int]] = {}
        for place, parameter in enumerate(parameters):
            if parameter.grad is not None:
                device, dtype, _, _ = parameter._spec
                batches.setdefault((device, dtype.compute), []).append(place)
        for batch, places in batches.items():
            key = (*batch, rule.structure, *map(id, parameters))
            if key not in self._counts:
                self._counts[key] = _StepCounts(len(parameters), batch[0])
            numbers = varying_numbers(lambda: self._rule(group).numbers.values(), *batch[::-1])
            self._step_batch(
                self._counts[key], places, group, rule, dict(zip(rule.numbers, numbers))
            )

    def _step_batch(
        self,
        counts: _StepCounts,
        places: list[int],
        options: Options,
        rule: Rule,
        numbers: dict[str, Tensor],
    ) -> None:
        op, parameters = type(self).__name__, options["params"]
        device = counts.steps.device
        scaler_gate = None if self._gate is None else self._gate.to(device=device)
        gates = [gate for gate in (scaler_gate, device_fault(device)) if gate is not None]
        gate_types = tuple([gate.dtype for gate in gates])
        shared = [*numbers.values(), *gates]
        if rule.counts_steps:
            for place in places:
                counts.adopt_step(place, self.state[parameters[place]])
            counts.advance(places, gates)
        for place in places:
            parameter = parameters[place]
            grad, state, dtype = parameter.grad, self.state[parameter], parameter._spec.dtype
            if grad._spec.shape != parameter._spec.shape:
                _require_shape(op, "grad", grad, parameter)
            if self._float16_scale is not None and dtype is float16:
                grad = grad.detach().to(float32) / self._float16_scale.to(device=grad.device)
            parameter, grad = self._own_part(parameter), self._own_part(grad)
            kept = rule.state if dtype.compute is dtype else {**rule.state, "master": 0.0}
            targets = [parameter, *[_state_tensor(op, parameter, state, *k) for k in kept.items()]]
            step = [_element(counts.steps, place)] if rule.counts_steps else []
            extras = self._extras(grad, state, numbers, options)
            formulas = _formulas(rule.structure, dtype, tuple(extras), gate_types)
            operands = [*targets, grad, *step, *extras.values(), *shared]
            update(op, lower_map, formulas, operands, targets)


def descent_gradient(weight: Any, grad: Any, maximize: bool, weight_decay: Any) -> Any:
    """The gradient of what is minimised, L2 penalty included."""
    grad = -grad if maximize else grad
    return grad if weight_decay is None else grad + weight_decay * weight


def moving_average(average: Any, value: Any, rate: Any) -> Any:
    """`rate` is one minus the decay, taken on the host, where it keeps its digits."""
    return (1.0 - rate) * average + rate * value
