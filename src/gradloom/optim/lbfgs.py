"""Limited-memory BFGS."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property, partial
from typing import Any

from gradloom.graph.expr import argument
from gradloom.graph.scalar import cast
from gradloom.graph.spec import ShapeError
from gradloom.nn.parameter import refuse_shard
from gradloom.optim.curvature import History, dot, gather, pieces_of
from gradloom.optim.line_search import Probe, strong_wolfe
from gradloom.optim.optimizer import Optimizer, Options, Params, defaults_of, require_range
from gradloom.tensor.compile.compiled import CompiledFunction
from gradloom.tensor.compile.trace import refuse_replay
from gradloom.tensor.core import Tensor
from gradloom.tensor.mode import enable_grad, no_grad
from gradloom.tensor.ops.reductions import reduce_formula


def _scatter(vector: Tensor, parameters: list[Tensor]) -> None:
    for parameter, piece in pieces_of(vector, parameters):
        parameter.copy_(piece)


class LBFGS(Optimizer):
    """Quasi-Newton steps from the last `history_size` moves, for one group on one device.

    `step(closure)` takes up to `max_iter` of them, and about `max_eval` calls of the closure, which
    clears the gradients, runs backward and returns the loss. The closure may be compiled.
    `line_search_fn` is None, for steps of length `lr`, or "strong_wolfe".
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        max_eval = max_iter * 5 // 4 if max_eval is None else max_eval
        super().__init__(params, defaults_of(locals()))

    def add_param_group(self, param_group: Options) -> None:
        if self.param_groups:
            raise ValueError("LBFGS: expected one parameter group, got a second")
        super().add_param_group(param_group)

    def _check_group(self, group: Options) -> None:
        require_range("LBFGS", **{name: group[name] for name in ("lr", "history_size")})
        for parameter in group["params"]:
            refuse_shard("LBFGS", parameter)
        if (name := group["line_search_fn"]) not in (None, "strong_wolfe"):
            raise ValueError(f"LBFGS: expected line_search_fn None or 'strong_wolfe', got {name!r}")

    def _check_state(self, op: str, parameter: Tensor, state: Options) -> None:
        expected = sum(each.numel() for each in self._parameters())
        if "d" in state and (got := state["d"].numel()) != expected:
            raise ShapeError(f"{op}: expected state for {expected} elements, got {got}")

    # Compiled, since they touch every parameter in each call of the closure.
    _gather = cached_property(lambda self: CompiledFunction(gather))
    _scatter = cached_property(lambda self: CompiledFunction(_scatter))

    def __getstate__(self) -> Options:
        return {k: v for k, v in vars(self).items() if not isinstance(v, CompiledFunction)}

    def _evaluate(self, closure: Callable[[], Any], state: Options) -> tuple[Any, Tensor]:
        with enable_grad():
            loss = closure()
        if loss is None:
            raise TypeError("LBFGS.step: expected the closure to return the loss, got None")
        state["func_evals"] += 1
        grads = [p.new_zeros(p.shape) if p.grad is None else p.grad for p in self._parameters()]
        return loss, self._gather([grad.detach() for grad in grads])

    def _position(self, state: Options) -> Tensor:
        """The parameters as a vector, with the digits that a half type has rounded away."""
        parameters = self._parameters()
        if "master" not in state:
            return self._gather(parameters)
        pieces = pieces_of(state["master"], parameters)
        return gather([master.where(master.to(p.dtype) == p, p) for p, master in pieces])

    @no_grad()
    def step(self, closure: Callable[[], Any]) -> Any:
        """Return the loss from before the step."""
        refuse_replay("LBFGS.step() decides by the loss's value; compile its closure instead")
        (options,), parameters = self.param_groups, self._parameters()
        state = self.state[parameters[0]]
        state.update({name: state.get(name, 0) for name in ("func_evals", "n_iter")})
        last_eval, tolerance = (
            state["func_evals"] + options["max_eval"],
            options["tolerance_change"],
        )
        history = History(state, options["history_size"])
        first_loss, grad = self._evaluate(closure, state)
        loss, position = float(first_loss), self._position(state)

        def probe(origin: Tensor, direction: Tensor, length: float) -> Probe:
            self._scatter(origin.add(direction, alpha=length), parameters)
            loss, grad = self._evaluate(closure, state)
            return Probe(length, float(loss), dot(grad, direction), grad)

        for left in reversed(range(options["max_iter"])):
            if _largest(grad) <= options["tolerance_grad"]:
                break
            state["n_iter"] += 1
            length = options["lr"]
            if state["n_iter"] == 1:
                length *= min(1.0, 1 / grad.abs().sum().item())
            else:
                history.add(state["d"] * state["t"], grad - state["prev_flat_grad"])
            direction = history.direction(grad)
            state.update(d=direction, t=length, prev_flat_grad=grad)
            start = Probe(0.0, loss, dot(grad, direction), grad)
            if start.slope > -tolerance:
                break
            along, reach = partial(probe, position, direction), _largest(direction)
            if options["line_search_fn"]:
                budget = last_eval - state["func_evals"]
                end = strong_wolfe(along, start, length, budget, 1e-9 / reach)
            else:
                # The next call begins with the evaluation that would end this one.
                end = along(length) if left else start._replace(length=length)
            state["t"], loss, grad = end.length, end.loss, end.grad
            position = position.add(direction, alpha=end.length)
            if (
                state["func_evals"] >= last_eval
                or reach * end.length <= tolerance
                or abs(loss - start.loss) < tolerance
            ):
                break
        self._scatter(position, parameters)
        if any(parameter.dtype is not position.dtype for parameter in parameters):
            state["master"] = position
        return first_loss


def _largest(vector: Tensor) -> float:
    magnitude = cast(abs(argument(0)), vector.dtype)
    return reduce_formula("LBFGS", "max", magnitude, [vector], (0,), False).item()
